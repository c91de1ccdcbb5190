"""`matrix_scan` as a loop over tokens."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.xla import token_loop


def matrix_scan(A: Array, b: Array, state: Array) -> tuple[Array, Array]:
    return token_loop.run(lambda h, A, b: (jnp.sum(A * h[..., None, :], -1) + b,) * 2, state, A, b)
