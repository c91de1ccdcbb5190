"""`selective_scan` as a loop over tokens."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.xla import layouts, token_loop


def selective_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    resets: Array | None,
    initial_state: Array | None,
) -> tuple[Array, Array]:
    def step(state: Array, x: Array, dt: Array, B: Array, C: Array, reset: Array) -> tuple:
        decay = jnp.exp(dt[..., None] * A[None] + reset[:, None, None])
        state = decay * state + (dt * x)[..., None] * B[:, None]
        return state, jnp.sum(state * C[:, None], axis=-1)

    state = layouts.state_or_zeros(initial_state, (len(x), *A.shape), x)
    resets = jnp.zeros_like(B[..., 0]) if resets is None else resets
    y, state = token_loop.run(step, state, *(a.astype(jnp.float32) for a in (x, dt, B, C, resets)))
    return y.astype(x.dtype), state
