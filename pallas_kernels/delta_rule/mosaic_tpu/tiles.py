"""Operations on VMEM tiles. A tile is a stack of matrices, one for each head of a grid step."""

import itertools

import jax.numpy as jnp
from jax import Array, lax

type Parts = tuple[Array, ...]
"""A matmul operand: bfloat16 tiles that add up to it, the largest first."""


def rounded(x: Array) -> Parts:
    """Keeps 8 significant bits, which is exact for the kernels' bfloat16 inputs."""
    return (x.astype(jnp.bfloat16),)


def split(x: Array) -> Parts:
    """Keeps 16 significant bits of a float32 tile, for twice the MXU passes."""
    high = x.astype(jnp.bfloat16)
    return high, (x - high.astype(jnp.float32)).astype(jnp.bfloat16)


def matmul(left: Parts, right: Parts, *, transpose_right: bool = False) -> Array:
    """Multiplies head by head, into float32, with an MXU pass for each pair of parts."""
    # Low times low is kept: with a repeated key those products share a sign and add up.
    pairs = list(itertools.product(left, right))
    right_axis = 2 if transpose_right else 1
    # One deep product, not a sum of shallow ones, fills the 256 rows of the newer MXUs.
    return lax.dot_general(
        jnp.concatenate([part for part, _ in pairs], axis=2),
        jnp.concatenate([part for _, part in pairs], axis=right_axis),
        (((2,), (right_axis,)), ((0,), (0,))),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def transposed(x: Array) -> Array:
    """Transposes each matrix in float32, as every TPU generation can."""
    return x.astype(jnp.float32).swapaxes(1, 2)


def indices(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns the row and the column of each entry of a tile."""
    return lax.broadcasted_iota(jnp.int32, shape, 1), lax.broadcasted_iota(jnp.int32, shape, 2)


def masked(keep: Array, x: Array) -> Array:
    """Zeroes a float32 tile outside a mask."""
    return lax.select(keep, jnp.broadcast_to(x, keep.shape), jnp.zeros(keep.shape, jnp.float32))


def row_sums(x: Array) -> Array:
    """Sums each row, which gives a column."""
    return x.sum(axis=2, keepdims=True)


def column_sums(x: Array) -> Array:
    """Sums each column, which gives a row."""
    return x.sum(axis=1, keepdims=True)


def as_column(row: Array) -> Array:
    """Turns [heads, 1, C] into [heads, C, 1]."""
    heads, _, size = row.shape
    return row_sums(masked(jnp.equal(*indices((heads, size, size))), row))


def as_row(column: Array) -> Array:
    """Turns [heads, C, 1] into [heads, 1, C]."""
    heads, size, _ = column.shape
    return column_sums(masked(jnp.equal(*indices((heads, size, size))), column))


def repeated(x: Array, count: int) -> Array:
    """Repeats each matrix in place, so that there are `count` in all."""
    if len(x) == count:
        return x
    return jnp.stack([matrix for i in range(len(x)) for matrix in [x[i]] * (count // len(x))])


def summed(x: Array, count: int) -> Array:
    """The transpose of `repeated`: adds up neighbours, so that `count` matrices are left."""
    return x if len(x) == count else x.reshape(count, -1, *x.shape[1:]).sum(axis=1)
