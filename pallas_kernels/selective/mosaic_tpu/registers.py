"""Moves one token's numbers between the rows and the columns of vector registers."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.tpu_launch import SUBLANES


def row(x: Array, index: int) -> Array:
    return lax.slice_in_dim(x, index, index + 1)


def lanes(shape: tuple[int, ...]) -> Array:
    """Returns the column of each entry of a matrix."""
    return lax.broadcasted_iota(jnp.int32, shape, 1)


def sublanes(shape: tuple[int, ...]) -> Array:
    """Returns the row of each entry of a matrix."""
    return lax.broadcasted_iota(jnp.int32, shape, 0)


def picked(is_wanted: Array, x: Array) -> Array:
    """Returns the one wanted entry of each row, as a column. Mosaic cannot index the lanes."""
    return jnp.where(is_wanted, x, 0.0).sum(axis=1, keepdims=True)


def with_row_sums(columns: Array, is_target: Array, x: Array) -> Array:
    """Replaces the target column by the sum of each row of `x`."""
    return jnp.where(is_target, x.sum(axis=1, keepdims=True), columns)


def folded(x: Array) -> Array:
    """Adds whole registers, which leaves eight rows with the same column sums."""
    return x.reshape(-1, SUBLANES, x.shape[1]).sum(axis=0)


def stacked_column_sums(matrices: Sequence[Array]) -> Array:
    """For eight matrices of eight rows, returns the one whose row i sums the rows of matrix i.

    Each round halves every sum's terms and interleaves two matrices. That takes 7 rotations of the
    sublanes, where eight separate sums take 24.
    """
    rows, shift = sublanes(matrices[0].shape), 1
    while len(matrices) > 1:
        is_first = (rows & shift) == 0
        matrices = [
            lax.select(is_first, first, second)
            + pltpu.roll(lax.select(is_first, second, first), shift, axis=0)
            for first, second in zip(matrices[::2], matrices[1::2], strict=True)
        ]
        shift *= 2
    return matrices[0]
