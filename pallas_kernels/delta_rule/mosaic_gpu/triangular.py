"""Inverts a unit lower triangular tile, by merging the inverses X of diagonal blocks in pairs.

A merge fills in each pair's lower left block, X22 coupling21 X11. Only the left operand of a
product needs to be a whole tile. The right operand and the result are *stacks*: the diagonal blocks
on top of each other, 16 or 32 columns wide, which saves most of the arithmetic.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu import tiles
from pallas_kernels.delta_rule.mosaic_gpu.plan import Plan
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE, Ref

_BLOCK = 16  # The rows that one warp holds. Masks of whole blocks cost almost nothing.
_LAST = _BLOCK - 1
STACK_WIDTHS = (_BLOCK, 2 * _BLOCK)

type _Parts = tuple[Array, ...]  # High and low.


def stack_buffer(width: int) -> pl.MemoryRef:
    """Holds both parts of a stack side by side."""
    return tiles.operand_buffer(TILE, 2 * width, line=2 * width)


def invert(plan: Plan, coupling: Array, buffers: Mapping[int, Ref]) -> Array:
    """The inverse of I - coupling, which is strictly lower triangular."""
    coupling_parts = tiles.split(coupling)

    def product(left: _Parts, stack: _Parts) -> Array:
        width = stack[0].shape[1]
        tiles.store_matrix(buffers[width], jnp.concatenate(stack, axis=1))
        plgpu.commit_smem()
        # Low times low counts here: with one repeated key its sign is the same in every entry.
        both = plan.matmul(*((part, buffers[width]) for part in left))
        return both[:, :width] + both[:, width:]

    def lower_left(stack: Array, couplings: _Parts, keep: Callable[[Array], Array]) -> Array:
        parts, width = tiles.split(stack), stack.shape[1]
        reach = keep(product(couplings, parts))
        repeated = tuple(jnp.concatenate([part] * (TILE // width), axis=1) for part in parts)
        diagonal = _keep_blocks(repeated, lambda row, column: row ^ column < width)
        return product(diagonal, tiles.split(reach))

    def merge_in_place(level: Array, stack: Array) -> Array:
        in_pair = tiles.mask(lambda row, column: _paired(row & _LAST, column, 1 << level), _BLOCK)
        return stack + lower_left(stack, within_blocks, lambda x: tiles.keep(in_pair, x))

    def merge_and_widen(stack: Array) -> Array:
        width = stack.shape[1]
        couplings = _keep_blocks(coupling_parts, lambda row, column: _paired(row, column, width))
        below = lower_left(stack, couplings, lambda x: x)
        second = tiles.mask(lambda row, _: row & width != 0, width)
        return jnp.concatenate([jnp.where(second, below, stack), tiles.keep(second, stack)], axis=1)

    within_blocks = _keep_blocks(coupling_parts, lambda row, column: row ^ column < _BLOCK)
    stack = jax.lax.fori_loop(1, _BLOCK.bit_length() - 1, merge_in_place, _pairs(coupling))
    return merge_and_widen(merge_and_widen(stack))


def _paired(row: Array, column: int | Array, size: int | Array) -> Array:
    """Whether the two indices lie in the different halves of one pair of blocks."""
    return (row ^ column) & -size == size


def _pairs(coupling: Array) -> Array:
    """The stack of the inverses of the 2 × 2 diagonal blocks."""
    stack = coupling[:, :_BLOCK]
    for start in range(_BLOCK, TILE, _BLOCK):
        reached = tiles.mask(lambda row, _, start=start: row >= start, _BLOCK)  # type: ignore[misc]
        stack = jnp.where(reached, coupling[:, start : start + _BLOCK], stack)
    stack = tiles.keep(tiles.mask(lambda row, column: (row & _LAST) ^ column == 1, _BLOCK), stack)
    return jnp.where(tiles.mask(lambda row, column: row & _LAST == column, _BLOCK), 1.0, stack)


def _keep_blocks(parts: _Parts, test: Callable[[Array, int], Array]) -> _Parts:
    """Zeroes the blocks that fail `test(row, first column)`. A product is cheaper than a select."""
    row, zeros = jax.lax.optimization_barrier(tiles.index_along(0, 8)), tiles.zeros(TILE, 8)
    strips = [jnp.where(test(row, start), 1.0, zeros) for start in range(0, TILE, _BLOCK)]
    kept = jnp.concatenate([tiles.narrow(strip) for strip in strips for _ in range(2)], axis=1)
    return tuple(part * kept for part in parts)
