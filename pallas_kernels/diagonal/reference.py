"""`diagonal_scan` as a loop over tokens."""

from jaxtyping import Array

from pallas_kernels.xla import token_loop


def diagonal_scan(a: Array, b: Array, state: Array) -> tuple[Array, Array]:
    return token_loop.run(lambda h, a, b: (a * h + b,) * 2, state, a, b)
