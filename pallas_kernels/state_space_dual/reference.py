"""`ssd` as a loop over tokens."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.xla import layouts, token_loop


def ssd(
    x: Array, dt: Array, g: Array, B: Array, C: Array, initial_state: Array | None
) -> tuple[Array, Array]:
    state = layouts.state_or_zeros(initial_state, (len(x), *x.shape[2:], B.shape[-1]), x)
    y, state = token_loop.run(_step, state, *(a.astype(jnp.float32) for a in (x, dt, g, B, C)))
    return y.astype(x.dtype), state


def _step(state: Array, x: Array, dt: Array, g: Array, B: Array, C: Array) -> tuple[Array, Array]:
    B, C = (jnp.repeat(a, x.shape[1] // a.shape[1], axis=1)[:, :, None] for a in (B, C))
    state = jnp.exp(g)[..., None, None] * state + (dt[..., None] * x)[..., None] * B
    return state, jnp.sum(state * C, axis=-1)
