"""`diagonal_scan` as a parallel scan over tokens."""

from jaxtyping import Array

from pallas_kernels.xla import carries


def diagonal_scan(a: Array, b: Array, state: Array) -> tuple[Array, Array]:
    met, state = carries.in_parallel(a.swapaxes(0, 1), b.swapaxes(0, 1), state)
    return a * met.swapaxes(0, 1) + b, state
