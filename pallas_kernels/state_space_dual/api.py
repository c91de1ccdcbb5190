"""The public `ssd`: validates, folds segments into gates, and dispatches."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import dispatch, hard_inputs, segments, validation
from pallas_kernels.manual_axes import vary_like
from pallas_kernels.op_call import Choice, Implementation, OpCall
from pallas_kernels.partitioning import Signature

_SIGNATURE = Signature(("BTHP", "BTH", "H", "BTGN", "BTGN", "BHPN", "BT"), ("BTHP", "BHPN"))


def ssd(
    x: Float[Array, "B T H P"],
    dt: Float[Array, "B T H"],
    A: Float[Array, " H"],
    B: Float[Array, "B T G N"],
    C: Float[Array, "B T G N"],
    *,
    initial_state: Float[Array, "B H P N"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    implementation: Implementation | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "B T H P"], Float[Array, "B H P N"]]:
    """For each token: `h = exp(dt A) h + dt x Bᵀ`, then `y = h C`, as in Mamba-2.

    Args:
      x: inputs.
      dt: step sizes, at least 0. No softplus or bias is applied.
      A: each head's rate, at most 0 and possibly -inf.
      B: what is written, in the dtype of `x`. Head j uses group `j // (H // G)`.
      C: what is read, likewise.
      initial_state: the state before the first real token; zeros by default.
      segment_ids: as for `gated_delta_rule`.
      implementation: a named one runs or raises; `None` picks by device, dtype and shape.
      interpret: run a Pallas kernel in its CPU interpreter, with race detection.

    Returns:
      The output in the dtype of `x`, and the float32 state after the last real token.
    """
    axes = validation.Axes()
    x = axes.check("x", x, "B T H P")
    arrays = (
        x,
        axes.check("dt", dt, "B T H"),
        axes.check("A", A, "H"),
        axes.check("B", B, "B T G N", [x.dtype.name]),
        axes.check("C", C, "B T G N", [x.dtype.name]),
        axes.optional("initial_state", initial_state, "B H P N"),
        axes.segment_ids(segment_ids),
    )
    *_, heads, head_size = x.shape
    if heads % axes.sizes["G"]:
        raise ValueError(
            f"x has {heads} heads, not a multiple of the {axes.sizes['G']} groups of B and C."
        )
    call = OpCall("ssd", _run, _SIGNATURE, create_hard_inputs=hard_inputs.create_state_space_inputs)
    reason = validation.check_matmul_inputs("x, B and C", x.dtype, P=head_size, N=axes.sizes["N"])
    return dispatch.run(call, arrays, implementation, interpret, unsupported_reason=reason)


def _run(arrays: tuple[Any, ...], choice: Choice) -> tuple[Array, Array]:
    x, dt, A, B, C, state, ids = vary_like(arrays, arrays)
    dt = segments.at_padding(ids, dt.astype(jnp.float32))
    g = segments.log_gates(ids, dt * segments.finite_rates(A)[None, None])
    state = None if state is None else state.astype(jnp.float32)
    options = {}
    if ids is not None and choice.implementation == "mosaic_gpu":
        options["real"] = ids >= 0  # Its kernels clear the padding as they load, without a copy.
    else:
        x, B, C = (segments.at_padding(ids, array) for array in (x, B, C))
    return choice.load("state_space_dual", "ssd")(x, dt, g, B, C, state, **options)
