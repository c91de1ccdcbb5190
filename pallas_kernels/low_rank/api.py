"""The public `dplr`: validates, folds segments into gates, and dispatches."""

from typing import Any

from jaxtyping import Array, Float, Int

from pallas_kernels import dispatch, segments, validation
from pallas_kernels.manual_axes import vary_like
from pallas_kernels.op_call import Choice, Implementation, OpCall
from pallas_kernels.partitioning import Signature
from pallas_kernels.xla import layouts

_SIGNATURE = Signature((*["BTH"] * 6, "BH", "BT"), ("BTH", "BH"))


def dplr(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T H V"],
    a: Float[Array, "B T H K"],
    b: Float[Array, "B T H K"],
    g: Float[Array, "B T H K"],
    *,
    scale: float | None = None,
    initial_state: Float[Array, "B H K V"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    implementation: Implementation | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "B T H V"], Float[Array, "B H K V"]]:
    """For each token: `S = diag(exp(g)) S + b (aᵀS) + k vᵀ`, then `o = scale qᵀS`, as in RWKV-7.

    Args:
      q: queries.
      k: keys, in the dtype of `q`.
      v: values, in the dtype of `q`.
      a: reads the state from before the token's decay.
      b: where that reading is written.
      g: log of each key channel's decay, at most 0 and possibly -inf.
      scale: a Python number that multiplies the output; `K ** -0.5` by default.
      initial_state: the state before the first real token; zeros by default.
      segment_ids: as for `gated_delta_rule`.
      implementation: a named one runs or raises; `None` picks by device, dtype and shape.
      interpret: without effect, since this op has no Pallas kernel.

    Returns:
      The output in the dtype of `v`, and the float32 state after the last real token.
    """
    axes = validation.Axes()
    q = axes.check("q", q, "B T H K")
    arrays = (
        q,
        axes.check("k", k, "B T H K", [q.dtype.name]),
        axes.check("v", v, "B T H V", [q.dtype.name]),
        *(axes.check(name, x, "B T H K") for name, x in {"a": a, "b": b, "g": g}.items()),
        axes.optional("initial_state", initial_state, "B H K V"),
        axes.segment_ids(segment_ids),
    )
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    call = OpCall("dplr", _run, _SIGNATURE, options=(("scale", scale),))
    return dispatch.run(call, arrays, implementation, interpret)


def _run(arrays: tuple[Any, ...], scale: float, choice: Choice) -> tuple[Array, Array]:
    q, k, v, a, b, g, state, ids = vary_like(arrays, arrays)
    a = segments.at_starts(ids, a, 0)  # It reads before the gate can reset.
    q, k, v, a, b = (segments.at_padding(ids, x) for x in (q, k, v, a, b))
    batch, _, heads, key_size = q.shape
    state = layouts.state_or_zeros(state, (batch, heads, key_size, v.shape[-1]), v)
    g = segments.log_gates(ids, g)
    return choice.load("low_rank", "dplr")(q, k, v, a, b, g, state, scale=scale)
