"""The public delta rules: they validate, fold segments into gates, and dispatch."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import dispatch, hard_inputs, segments, validation
from pallas_kernels.manual_axes import vary_like
from pallas_kernels.op_call import Choice, Implementation, OpCall
from pallas_kernels.partitioning import Signature
from pallas_kernels.xla import layouts

MAX_FACTORS = 128
_PER_CHANNEL = "gated_delta_rule with a gate for each channel", dispatch.OPS["dplr"]
_SIGNATURE = Signature(("BTGK", "BTGK", "BTHV", "BTH", "BTH", "BHKV", "BT"), ("BTHV", "BHKV"))
_PRODUCT_SIGNATURE = _SIGNATURE._replace(
    arguments=("BTGK", "BTRGK", "BTRHV", "BTH", "BTRH", "BHKV", "BT")
)


def gated_delta_rule(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T HV V"],
    g: Float[Array, "B T HV"] | Float[Array, "B T HV K"] | None,
    beta: Float[Array, "B T HV"],
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Float[Array, "B HV K V"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    implementation: Implementation | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "B T HV V"], Float[Array, "B HV K V"]]:
    """For each token: `S = exp(g) S`, then `S += beta k (v - kᵀS)ᵀ`, then `o = scale qᵀS`.

    Args:
      q: queries.
      k: keys, in the dtype of `q`.
      v: values, in the dtype of `q`. Value head j reads key head `j // (HV // H)`.
      g: log of the decay, at most 0 and possibly -inf; `None` for no decay. With a gate for each
        key channel, as in KDA, the implementations are `reference` and `chunked`.
      beta: write strength in [0, 2]. Above 1, a unit key gives a negative eigenvalue.
      scale: a Python number that multiplies the output; `K ** -0.5` by default.
      normalize_qk: first map q and k through `x * rsqrt(sum(x²) + 1e-6)`.
      initial_state: the state before the first real token; zeros by default.
      segment_ids: the state resets at a token whose id differs from that of the last real
        token. A negative id is padding: its output is zero and the state passes over it.
      implementation: a named one runs or raises; `None` picks by device, dtype and shape.
      interpret: run a Pallas kernel in its CPU interpreter, with race detection.

    Returns:
      The output in the dtype of `v`, and the float32 state after the last real token.
    """
    axes, per_channel = validation.Axes(), g is not None and jnp.ndim(g) == 4
    q, k, v, beta = _check_tokens(axes, q, k, v, beta, "B T")
    g = axes.optional("g", g, "B T HV K" if per_channel else "B T HV")
    state = axes.optional("initial_state", initial_state, "B HV K V")
    arrays = q, k, v, g, beta, state, axes.segment_ids(segment_ids)
    call = OpCall("gated_delta_rule", _run, _SIGNATURE)
    form = _PER_CHANNEL if per_channel else None
    return _dispatch(call, arrays, scale, normalize_qk, implementation, interpret, form)


def delta_product(
    q: Float[Array, "B T H K"],
    k: Float[Array, "B T R H K"],
    v: Float[Array, "B T R HV V"],
    g: Float[Array, "B T HV"] | None,
    beta: Float[Array, "B T R HV"],
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Float[Array, "B HV K V"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
    implementation: Implementation | None = None,
    interpret: bool = False,
) -> tuple[Float[Array, "B T HV V"], Float[Array, "B HV K V"]]:
    """For each token: `S = exp(g) S`, R steps of `S += beta k (v - kᵀS)ᵀ`, then `o = scale qᵀS`.

    The transition is then a product of R generalised reflections. The arguments and results are
    those of `gated_delta_rule`, with an axis of factors in `k`, `v` and `beta`.
    """
    axes = validation.Axes()
    q, k, v, beta = _check_tokens(axes, q, k, v, beta, "B T R")
    if k.shape[2] > MAX_FACTORS:
        raise ValueError(f"k has R={k.shape[2]} factors, past the limit of {MAX_FACTORS}.")
    g = axes.optional("g", g, "B T HV")
    state = axes.optional("initial_state", initial_state, "B HV K V")
    arrays = q, k, v, g, beta, state, axes.segment_ids(segment_ids)
    call = OpCall("delta_product", _run_product, _PRODUCT_SIGNATURE)
    return _dispatch(call, arrays, scale, normalize_qk, implementation, interpret)


def _check_tokens(
    axes: validation.Axes, q: Array, k: Array, v: Array, beta: Array, steps: str
) -> tuple[Array, Array, Array, Array]:
    q = axes.check("q", q, "B T H K")
    k = axes.check("k", k, f"{steps} H K", [q.dtype.name])
    v = axes.check("v", v, f"{steps} HV V", [q.dtype.name])
    if v.shape[-2] % q.shape[-2]:
        raise ValueError(
            f"v has {v.shape[-2]} heads, not a multiple of the {q.shape[-2]} of q and k."
        )
    return q, k, v, axes.check("beta", beta, f"{steps} HV")


def _dispatch(
    call: OpCall,
    arrays: tuple[Any, ...],
    scale: float | None,
    normalize_qk: bool,
    implementation: Implementation | None,
    interpret: bool,
    form: Any = None,
) -> tuple[Array, Array]:
    q, _, v, *_ = arrays
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    call = call._replace(
        options=(("scale", scale), ("normalize_qk", bool(normalize_qk))),
        create_hard_inputs=hard_inputs.create_delta_rule_inputs,
    )
    reason = validation.check_matmul_inputs("q, k and v", q.dtype, K=q.shape[-1], V=v.shape[-1])
    return dispatch.run(
        call, arrays, implementation, interpret, unsupported_reason=reason, form=form
    )


def _run(
    arrays: tuple[Any, ...], scale: float, normalize_qk: bool, choice: Choice, factors: int = 1
) -> tuple[Array, Array]:
    # Under shard_map, this makes JAX sum the gradient of an operand that devices share.
    q, k, v, g, beta, state, ids = vary_like(arrays, arrays)
    g = segments.log_gates(ids, jnp.zeros_like(beta) if g is None else g)
    beta = segments.at_padding(ids, beta.astype(jnp.float32))
    state = None if state is None else state.astype(jnp.float32)
    options: dict[str, Any] = {"scale": scale, "normalize_qk": normalize_qk}
    if choice.implementation == "mosaic_gpu":
        # Its kernels clear the padding as they load, without a copy.
        options |= {"real": None if ids is None else ids >= 0, "factors": factors}
    elif ids is not None:
        q, k, v = (segments.at_padding(ids[:, :: k.shape[1] // x.shape[1]], x) for x in (q, k, v))
    return choice.load("delta_rule", "gated_delta_rule")(q, k, v, g, beta, state, **options)


def _run_product(
    arrays: tuple[Any, ...], scale: float, normalize_qk: bool, choice: Choice
) -> tuple[Array, Array]:
    """Each factor is a step of the delta rule. A token's first step decays, and its last reads."""
    q, k, v, g, beta, state, ids = arrays
    factors = k.shape[2]
    k, v, beta = (jax.lax.collapse(x, 1, 3) for x in (k, v, beta))
    g = None if g is None else layouts.spread(g, factors, 0)
    ids = None if ids is None else jnp.repeat(ids, factors, axis=1)
    steps = k, v, g, beta, state, ids
    if choice.implementation == "chunked":  # It alone skips the steps that do not read.
        return _run((q, *steps), scale, normalize_qk, choice)
    q = layouts.spread(q, factors, factors - 1)
    o, state = _run((q, *steps), scale, normalize_qk, choice, factors)
    return jax.lax.slice_in_dim(o, factors - 1, None, factors, axis=1), state
