"""Masks and inverses of a chunk's triangular matrices. Leading axes are batch axes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.xla.products import dot

_DENSE_INVERSE_SIZE = 16


def invert(lower: Float[Array, "... C C"]) -> Float[Array, "... C C"]:
    """The inverse of I + lower, by merging pairs of inverted diagonal blocks.

    The product (I - L)(I + L²)(I + L⁴)… is cheaper, but overflows on repeated keys at beta = 2.
    """
    size = lower.shape[-1]
    if size > _DENSE_INVERSE_SIZE and size % 2 == 0:
        half = size // 2
        first, second = invert(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
        corner = -dot(dot(second, lower[..., half:, :half]), first)
        return jnp.block([[first, jnp.zeros_like(corner)], [corner, second]])

    row, column = np.ogrid[:size, :size]

    def corners(block: int) -> Array:
        return keep((row // block) ^ (column // block) == 1, lower)

    inverse = _like(np.eye(size), lower) - corners(1)
    for level in range(1, (size - 1).bit_length()):
        left = dot(inverse, corners(2**level))
        inverse -= dot(left, inverse)
    return inverse


def strictly_lower(x: Array) -> Array:
    return keep(np.tri(x.shape[-1], k=-1), x)


def keep(mask: np.ndarray, x: Array) -> Array:
    return _like(mask, x) * x  # About twice as fast as a select on a CPU.


def _like(matrix: np.ndarray, x: Array) -> np.ndarray:
    return matrix.astype(np.float32)[(None,) * (x.ndim - 2)]
