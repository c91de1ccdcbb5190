"""The public `diagonal_scan`: validates, folds segments into gates, and dispatches."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int

from pallas_kernels import dispatch, segments, validation
from pallas_kernels.manual_axes import vary_like
from pallas_kernels.op_call import Choice, Implementation, OpCall
from pallas_kernels.partitioning import Signature

_DTYPES = (*validation.FLOAT_DTYPES, "complex64")


def diagonal_scan(
    a: Inexact[Array, "B T ..."],
    b: Inexact[Array, "B T ..."],
    *,
    initial_state: Inexact[Array, "B ..."] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    implementation: Implementation | None = None,
    interpret: bool = False,
) -> tuple[Inexact[Array, "B T ..."], Inexact[Array, "B ..."]]:
    """For each token, elementwise: `h = a h + b`.

    Args:
      a: gates, which may be zero, negative or complex.
      b: inputs, of the same shape.
      initial_state: the state before the first real token; zeros by default.
      segment_ids: as for `gated_delta_rule`.
      implementation: a named one runs or raises; `None` picks by device, dtype and shape.
      interpret: without effect, since this op has no Pallas kernel.

    Returns:
      Each token's `h` in the dtype of `b`, and the float32 state after the last real token.
      Both are complex64 if any argument is.
    """
    axes, channels = validation.Axes(), validation.any_axes(jnp.ndim(a) - 2)
    arrays = (
        axes.check("a", a, f"B T {channels}", _DTYPES),
        axes.check("b", b, f"B T {channels}", _DTYPES),
        axes.optional("initial_state", initial_state, f"B {channels}", _DTYPES),
        axes.segment_ids(segment_ids),
    )
    head = "H" if channels else ""
    signature = Signature((f"BT{head}", f"BT{head}", f"B{head}", "BT"), (f"BT{head}", f"B{head}"))
    return dispatch.run(OpCall("diagonal_scan", _run, signature), arrays, implementation, interpret)


def _run(arrays: tuple[Any, ...], choice: Choice) -> tuple[Array, Array]:
    a, b, state, ids = vary_like(arrays, arrays)
    is_complex = any(map(jnp.iscomplexobj, jax.tree.leaves(arrays)))
    wide, dtype = (jnp.complex64, jnp.complex64) if is_complex else (jnp.float32, b.dtype)
    a = segments.at_padding(ids, segments.at_starts(ids, a, 0), 1)
    state = jnp.zeros_like(b[:, 0]) if state is None else state
    operands = (x.astype(wide) for x in (a, segments.at_padding(ids, b), state))
    h, state = choice.load("diagonal", "diagonal_scan")(*operands)
    return segments.at_padding(ids, h).astype(dtype), state
