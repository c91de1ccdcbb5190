"""Matrices and vectors in the register layout of `wgmma`, and products of them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

type Ref = Any  # A view of shared or global memory. Pallas exports no type that covers them all.
type Term = tuple[Array | Ref, Ref]  # A product's operands. Only the left may be in registers.

TILE = 64  # Rows of one `wgmma`.

MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
_TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED


def operand_buffer(*shape: int, line: int) -> pl.MemoryRef:
    """Shared memory that `wgmma` can read, transposed or not, in swizzled lines of 32 or 64."""
    tiling = plgpu.TilingTransform((8, line))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(2 * line)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=(tiling, swizzle))


def divide(index: int | Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` for an index that is not negative, without the code that corrects signs."""
    operands = jnp.int32(index), jnp.int32(divisor)
    return jax.lax.div(*operands), jax.lax.rem(*operands)


def opaque(index: int | Array) -> Array:
    """Stops LLVM from keeping what follows from an index in registers, all through a loop."""
    return jax.lax.optimization_barrier(jnp.int32(index))


def tile_slice(index: int | Array) -> pl.Slice:
    return pl.ds(index * TILE, TILE)


def column_runs(columns: int) -> list[slice]:
    """Runs of up to 64 columns. Work on a whole head at once would spill registers."""
    return [slice(start, min(start + TILE, columns)) for start in range(0, columns, TILE)]


def load_narrow(ref: Ref) -> Array:
    return plgpu.load(_addressed_here(ref), layout=MATRIX)


def load_matrix(ref: Ref) -> Array:
    return load_narrow(ref).astype(jnp.float32)


def store_matrix(ref: Ref, matrix: Array) -> None:
    _addressed_here(ref)[...] = narrow(matrix)


def load_transposed(ref: Ref) -> Array:
    """From global memory, which has no swizzle and may hold float32."""
    return plgpu.layout_cast(plgpu.load(ref.T, layout=_TRANSPOSED, optimized=False), MATRIX)


def store_transposed(ref: Ref, matrix: Array) -> None:
    ref.T[...] = plgpu.layout_cast(matrix, _TRANSPOSED)


def load_per_row(ref: Ref) -> Array:
    return plgpu.load(ref, layout=PER_ROW, optimized=False)


def load_per_column(ref: Ref) -> Array:
    return plgpu.load(ref, layout=PER_COLUMN, optimized=False)


def zeros(rows: int, columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), MATRIX)


def constant_per_row(value: float) -> Array:
    return plgpu.layout_cast(jnp.full(TILE, value, jnp.float32), PER_ROW)


def index_along(axis: int, columns: int = TILE) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE, columns), axis, layout=MATRIX)


def mask(test: Callable[[Array, Array], Array], columns: int = TILE) -> Array:
    """`test(row, column)` on a tile, from a strip whose indices take few registers."""
    # Without the barrier, LLVM hoists the whole mask out of the loop.
    row, column = jax.lax.optimization_barrier((index_along(0, 8), index_along(1, 8)))
    return jnp.concatenate([test(row, column + start) for start in range(0, columns, 8)], axis=1)


def spread(vector: Array, shape: Sequence[int], axis: int) -> Array:
    """A matrix that varies along `axis` alone."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, (axis,)), MATRIX)


def repeat_as_rows(vector: Ref) -> Array:
    return spread(load_per_column(vector), (TILE, TILE), 1)


def scale_rows(matrix: Array, factors: Array) -> Array:
    return matrix * spread(factors, matrix.shape, 0)


def scale_columns(matrix: Array, factors: Array) -> Array:
    return matrix * spread(factors, matrix.shape, 1)


def keep(mask: Array, matrix: Array) -> Array:
    return jax.lax.select(mask, matrix, jnp.zeros_like(matrix))


def diagonal(matrix: Array) -> Array:
    return jnp.sum(keep(mask(operator.eq), matrix), axis=1)


def row_dots(matrix: Array, ref: Ref) -> Array:
    runs = column_runs(matrix.shape[1])
    dots = (jnp.sum(matrix[:, run] * load_matrix(ref.at[:, run]), axis=1) for run in runs)
    return functools.reduce(operator.add, dots)


def narrow(matrix: Array) -> Array:
    return matrix.astype(jnp.bfloat16)


def round_bits(matrix: Array, offset: int | Array = 2**15) -> Array:
    """Rounds to values that bfloat16 holds: adds `offset` to the low bits, then drops them."""
    bits = jax.lax.bitcast_convert_type(matrix, jnp.int32)
    return jax.lax.bitcast_convert_type((bits + offset) & -(2**16), jnp.float32)


def split(matrix: Array) -> tuple[Array, Array]:
    """A high and a low bfloat16 part, whose sum keeps 16 bits of each entry."""
    high = round_bits(matrix)  # Widening a bfloat16 instead compiles to slower, hungrier code.
    return narrow(high), narrow(matrix - high)


def split_terms(left: Sequence[Array], right: Sequence[Ref]) -> list[Term]:
    """The product of two matrices in one or two parts, without that of their low parts."""
    return [(left[0], part) for part in right] + [(part, right[0]) for part in left[1:]]


def matmuls(sums: Sequence[tuple[Sequence[Term], Array | None]], *, interpret: bool) -> list[Array]:
    """For each `(terms, onto)`, `onto` plus the sum of the products, in float32.

    The sums share one wait, after which every operand is free.
    """
    totals = [
        zeros(terms[0][0].shape[0], terms[0][1].shape[1]) if onto is None else onto
        for terms, onto in sums
    ]
    products = [(index, *term) for index, (terms, _) in enumerate(sums) for term in terms]
    if interpret:
        # JAX 0.11.2 cannot interpret a `wgmma` that takes an operand or its initial value from
        # registers. Plain loads also show the operands to the race detector; `wgmma` does not.
        operands = {id(x): x for _, *term in products for x in term}
        loaded = {key: x[...] for key, x in operands.items()}  # Each load is a slow callback.
        for index, *term in products:
            left, right = (loaded[id(x)] for x in term)
            totals[index] += jnp.dot(left, right, preferred_element_type=jnp.float32)
        return totals

    def accumulate(accumulators: list[Ref]) -> None:
        for index, left, right in products:
            left = left if isinstance(left, Array) else _addressed_here(left)
            plgpu.wgmma(accumulators[index], left, _addressed_here(right))

    return pl.run_state(accumulate)([plgpu.ACC.init(total) for total in totals])


def _addressed_here(ref: Ref) -> Ref:
    """The same view, at an offset that LLVM cannot tell is zero.

    It would otherwise hoist each instruction's descriptor out of the loop, two registers apiece.
    """
    return ref.at[pl.ds(opaque(0) * TILE, ref.shape[0])]
