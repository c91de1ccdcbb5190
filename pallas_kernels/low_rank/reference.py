"""`dplr` as a loop over tokens."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.xla import token_loop


def dplr(
    q: Array, k: Array, v: Array, a: Array, b: Array, g: Array, state: Array, *, scale: float
) -> tuple[Array, Array]:
    o, state = token_loop.run(_step, state, *(x.astype(jnp.float32) for x in (v, q, k, a, b, g)))
    return (scale * o).astype(v.dtype), state


def _step(state: Array, v: Array, *keys: Array) -> tuple[Array, Array]:
    q, k, a, b, g = (x[..., None] for x in keys)
    recalled = jnp.sum(a * state, axis=-2, keepdims=True)
    state = jnp.exp(g) * state + b * recalled + k * v[..., None, :]
    return state, jnp.sum(q * state, axis=-2)
