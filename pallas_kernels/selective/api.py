"""The public `selective_scan`: validates, folds segments into resets, and dispatches."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import dispatch, hard_inputs, segments, validation
from pallas_kernels.manual_axes import vary_like
from pallas_kernels.op_call import Choice, Implementation, OpCall
from pallas_kernels.partitioning import Signature

MAX_PALLAS_STATE_SIZE = 64
_SIGNATURE = Signature(("BTH", "BTH", "HN", "BTN", "BTN", "BHN", "BT"), ("BTH", "BHN"))


def selective_scan(
    x: Float[Array, "B T D"],
    dt: Float[Array, "B T D"],
    A: Float[Array, "D N"],
    B: Float[Array, "B T N"],
    C: Float[Array, "B T N"],
    *,
    initial_state: Float[Array, "B D N"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    implementation: Implementation | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "B T D"], Float[Array, "B D N"]]:
    """For each token: `h = exp(dt A) h + dt x Bᵀ`, then `y = h C`, as in Mamba.

    Args:
      x: inputs.
      dt: step sizes, at least 0. No softplus or bias is applied.
      A: the rate of each channel and state, at most 0 and possibly -inf.
      B: what is written.
      C: what is read.
      initial_state: the state before the first real token; zeros by default.
      segment_ids: as for `gated_delta_rule`.
      implementation: a named one runs or raises; `None` picks by device, dtype and shape.
      interpret: run a Pallas kernel in its CPU interpreter, with race detection.

    Returns:
      The output in the dtype of `x`, and the float32 state after the last real token.
    """
    axes = validation.Axes()
    arrays = (
        axes.check("x", x, "B T D"),
        axes.check("dt", dt, "B T D"),
        axes.check("A", A, "D N"),
        axes.check("B", B, "B T N"),
        axes.check("C", C, "B T N"),
        axes.optional("initial_state", initial_state, "B D N"),
        axes.segment_ids(segment_ids),
    )
    reason = None
    if axes.sizes["N"] > MAX_PALLAS_STATE_SIZE:
        reason = f"takes state sizes up to {MAX_PALLAS_STATE_SIZE}; got N={axes.sizes['N']}"
    call = OpCall(
        "selective_scan", _run, _SIGNATURE, create_hard_inputs=hard_inputs.create_state_space_inputs
    )
    return dispatch.run(call, arrays, implementation, interpret, unsupported_reason=reason)


def _run(arrays: tuple[Any, ...], choice: Choice) -> tuple[Array, Array]:
    """An implementation adds `resets`, which is 0 or -inf for each token, to `dt A`."""
    x, dt, A, B, C, state, ids = vary_like(arrays, arrays)
    x, dt, B, C = (segments.at_padding(ids, array) for array in (x, dt, B, C))
    B, C = B.astype(jnp.float32), C.astype(jnp.float32)
    state = None if state is None else state.astype(jnp.float32)
    resets = None
    if ids is not None:
        resets = segments.at_starts(ids, jnp.zeros_like(ids, jnp.float32), -jnp.inf)
    run = choice.load("selective", "selective_scan")
    return run(x, dt, segments.finite_rates(A), B, C, resets, state)
