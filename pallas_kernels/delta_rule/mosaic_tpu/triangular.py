"""Unit triangular systems: an inverse by substitution and merging, and a solve that refines it.

Block-diagonal matrices are kept packed: their blocks side by side, [heads, block, size]. That
leaves no lane idle, and a packed matrix times an unpacked one is their packed product.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.mosaic_tpu import tiles

SUBSTITUTION_BLOCK = 16


def invert_unit_lower(lower: Array) -> Array:
    """Returns the inverse of I + lower, for a strictly lower-triangular float32 tile."""
    inverse = _invert_by_substitution(_pack(lower, SUBSTITUTION_BLOCK))
    while inverse.shape != lower.shape:
        inverse = _merge_pairs(inverse, lower)
    return inverse


def solve_unit_triangular(off_diagonal: Array, inverse: Array, right_side: Array) -> Array:
    """Solves (I + off_diagonal) x = right_side, given that matrix's inverse.

    With a repeated key the inverse's rounding errors repeat too, and add up over thousands of
    tokens. One step of refinement removes them, so the first guess can be coarse.
    """
    inverse_parts = tiles.split(inverse)
    (guess,) = tiles.rounded(tiles.matmul(inverse_parts, tiles.rounded(right_side)))
    solution = guess.astype(jnp.float32)
    residual = right_side - solution - tiles.matmul(tiles.split(off_diagonal), (guess,))
    return solution + tiles.matmul(inverse_parts, tiles.split(residual))


def _invert_by_substitution(packed_lower: Array) -> Array:
    """Inverts every packed block at once, in float32 on the vector unit."""
    _, block, size = packed_lower.shape
    row, column = tiles.indices(packed_lower.shape)
    inverse = (row == (column & (block - 1))).astype(jnp.float32)
    rows = packed_lower.reshape(-1, size)
    block_start = lax.broadcasted_iota(jnp.int32, rows.shape, 1) & -block
    for pivot in range(block - 1):
        factors = jnp.take_along_axis(
            rows, block_start + pivot, axis=1, mode="promise_in_bounds", wrap_negative_indices=False
        )
        inverse -= factors.reshape(inverse.shape) * inverse[:, pivot : pivot + 1]
    return inverse


def _merge_pairs(packed_inverse: Array, lower: Array) -> Array:
    """Doubles the blocks: neighbours X11 and X22 gain the lower-left corner -X22 L21 X11."""
    block = packed_inverse.shape[1]
    corners = tiles.masked(
        _in_blocks(lower.shape, 2 * block) & ~_in_blocks(lower.shape, block), lower
    )
    product = tiles.matmul(tiles.split(packed_inverse), tiles.split(corners))
    product = tiles.matmul(tiles.split(product), tiles.split(_unpack(packed_inverse)))
    _, column = tiles.indices(packed_inverse.shape)
    is_first = (column & block) == 0
    return jnp.concatenate(
        [tiles.masked(is_first, packed_inverse), jnp.where(is_first, -product, packed_inverse)],
        axis=1,
    )


def _in_blocks(shape: tuple[int, ...], block: int) -> Array:
    """Marks the diagonal blocks, whose size is a power of two."""
    row, column = tiles.indices(shape)
    return (row ^ column) < block


def _pack(matrix: Array, block: int) -> Array:
    heads, _, size = matrix.shape
    diagonal = tiles.masked(_in_blocks(matrix.shape, block), matrix)
    return diagonal.reshape(heads, -1, block, size).sum(axis=1)


def _unpack(packed: Array) -> Array:
    _, block, size = packed.shape
    copies = jnp.concatenate([packed] * (size // block), axis=1)
    return tiles.masked(_in_blocks(copies.shape, block), copies)
