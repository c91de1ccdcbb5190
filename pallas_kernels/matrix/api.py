"""The public `matrix_scan`: validates, folds segments into transitions, and dispatches."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import devices, dispatch, segments, validation
from pallas_kernels.manual_axes import vary_like
from pallas_kernels.op_call import Choice, Implementation, OpCall
from pallas_kernels.partitioning import Signature
from pallas_kernels.xla import layouts

# A parallel scan multiplies matrices where a loop multiplies vectors. It pays only while an
# accelerator would otherwise sit idle between short steps.
_PARALLEL_FROM_LENGTH, _PARALLEL_UP_TO_WORK = 64, 2**26


def matrix_scan(
    A: Float[Array, "B T ... N N"],
    b: Float[Array, "B T ... N"],
    *,
    initial_state: Float[Array, "B ... N"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    implementation: Implementation | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "B T ... N"], Float[Array, "B ... N"]]:
    """For each token: `h = A h + b`, as in IDS4.

    Args:
      A: transition matrices.
      b: inputs.
      initial_state: the state before the first real token; zeros by default.
      segment_ids: as for `gated_delta_rule`.
      implementation: a named one runs or raises; `None` picks by device, dtype and shape.
      interpret: without effect, since this op has no Pallas kernel.

    Returns:
      Each token's `h` in the dtype of `b`, and the float32 state after the last real token.
    """
    axes, heads = validation.Axes(), validation.any_axes(jnp.ndim(b) - 3)
    b = axes.check("b", b, f"B T {heads} N")
    arrays = (
        axes.check("A", A, f"B T {heads} N N"),
        b,
        axes.optional("initial_state", initial_state, f"B {heads} N"),
        axes.segment_ids(segment_ids),
    )
    length = b.shape[1]
    parallel = (
        devices.get_platform() != "cpu"
        and length >= _PARALLEL_FROM_LENGTH
        and b.size // length * b.shape[-1] ** 2 <= _PARALLEL_UP_TO_WORK
    )
    default: Implementation = "associative_scan" if parallel else "reference"
    head = "H" if heads else ""
    signature = Signature((f"BT{head}", f"BT{head}", f"B{head}", "BT"), (f"BT{head}", f"B{head}"))
    call = OpCall("matrix_scan", _run, signature)
    return dispatch.run(call, arrays, implementation, interpret, default=default)


def _run(arrays: tuple[Any, ...], choice: Choice) -> tuple[Array, Array]:
    A, b, state, ids = vary_like(arrays, arrays)
    A = segments.at_padding(ids, segments.at_starts(ids, A, 0), jnp.eye(b.shape[-1]))
    state = layouts.state_or_zeros(state, (len(b), *b.shape[2:]), b)
    operands = (x.astype(jnp.float32) for x in (A, segments.at_padding(ids, b), state))
    h, state = choice.load("matrix", "matrix_scan")(*operands)
    return segments.at_padding(ids, h).astype(b.dtype), state
