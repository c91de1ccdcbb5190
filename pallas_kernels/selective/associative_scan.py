"""`selective_scan` as a parallel scan over tokens. It holds every token's state."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.diagonal.associative_scan import diagonal_scan
from pallas_kernels.xla import layouts


def selective_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    resets: Array | None,
    initial_state: Array | None,
) -> tuple[Array, Array]:
    dt = dt.astype(jnp.float32)
    g = dt[..., None] * A[None, None] + (0 if resets is None else resets[..., None, None])
    state = layouts.state_or_zeros(initial_state, (len(x), *A.shape), x)
    h, state = diagonal_scan(jnp.exp(g), (dt * x)[..., None] * B[:, :, None], state)
    return jnp.sum(h * C[:, :, None], axis=-1).astype(x.dtype), state
