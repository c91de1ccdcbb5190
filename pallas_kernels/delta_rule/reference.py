"""The gated delta rule as a loop over tokens."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.delta_rule import inputs
from pallas_kernels.xla import token_loop


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    *,
    scale: float,
    normalize_qk: bool,
) -> tuple[Array, Array]:
    dtype = v.dtype
    q, k, v = inputs.float32_heads(q, k, v, scale=scale, normalize_qk=normalize_qk)
    o, state = token_loop.run(_step, inputs.state_or_zeros(initial_state, k, v), q, k, v, g, beta)
    return o.astype(dtype), state


def _step(state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
    state = jnp.exp(g).reshape(*beta.shape, -1, 1) * state
    error = v - jnp.sum(k[..., None] * state, axis=-2)
    state += k[..., None] * (beta[..., None] * error)[..., None, :]
    return state, jnp.sum(q[..., None] * state, axis=-2)
