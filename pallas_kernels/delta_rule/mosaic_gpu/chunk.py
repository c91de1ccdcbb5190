"""The algebra of one chunk, and the parts of it that both passes use.

Queries and keys stay exact bfloat16 operands: `scale` and `normalize_qk` act through a float32
factor for each token, m for its query and n for its key. With G the running sum of g,
D[i, j] = exp(G[i] - G[j]) for i ≥ j, b = beta n, and S the state that enters the chunk:

    T  = inverse of (I + strictly_lower(n[i] (K Kᵀ ⊙ D) b[j]))
    A  = m[i] (Q Kᵀ ⊙ D) b[j]                      the scores
    E  = T (V + erase K S)                         erase = -n exp(G)
    O  = read Q S + A E                            read  = m exp(G)
    S' = exp(G[last]) S + Kᵀ (write E)             write = b exp(G[last] - G)

Row i of E is the error that token i corrects: its value, less what the state held for its key.
A plan that does not erase has E = V, and needs neither T nor K S.
"""

import math
import operator
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.inputs import NORM_EPSILON
from pallas_kernels.delta_rule.mosaic_gpu import tiles
from pallas_kernels.delta_rule.mosaic_gpu.plan import CHUNK, Plan
from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref

LOG2_E = math.log2(math.e)


class Gates[T](NamedTuple):
    """The rows of a chunk's table of per-token scalars."""

    log_decay: T  # G, to base 2, which saves a product before each exponential.
    strength: T  # b
    key_norm: Any = None  # n. The last row of either table exists only if the plan erases.


class Factors[T](NamedTuple):
    """How each token meets the states that enter and leave its chunk."""

    read: T
    write: T
    erase: Any = None


class Operands(NamedTuple):
    """What a state warpgroup reads of its lane of a chunk, in shared memory."""

    q: Ref  # None in a scan that needs no queries.
    k: Ref
    gates: Gates[Ref]
    factors: Factors[Ref]
    scores: Sequence[Ref]  # The high part, then the low part if the kernel keeps it.
    inverse_high: Ref = None
    transposed_inverse_low: Ref = None


def operands(
    plan: Plan,
    lane: int | Array,
    keys: tuple[Ref | None, Ref],
    tables: tuple[Ref, Ref],
    scores: Sequence[Ref],
    inverse: Sequence[Ref],
) -> Operands:
    """From a chunk's buffers: q and k, the gates and factors, and the parts of A and of T."""
    gates, factors = (rows_of(plan.lane_of(table, lane)) for table in tables)
    scores = [plan.lane_of(part, lane) for part in scores]
    return Operands(*keys, Gates(*gates), Factors(*factors), scores, *inverse)


def lane_tables(plan: Plan, fields: Sequence[str], *stages: int) -> pl.MemoryRef:
    """Room for `Gates` or `Factors`, one lane after the other."""
    return table_buffer([*(fields if plan.erases else fields[:-1])] * plan.lanes, *stages)


def plain_gates(plan: Plan, g: Array, beta: Array) -> Array:
    """The tables of `Gates`, from XLA, for a plan that has no kernel for T to write them."""
    table = jnp.stack([jnp.cumsum(g, axis=3) * LOG2_E, beta], axis=3)
    table = table.reshape(plan.rows, plan.value_heads, plan.lanes, plan.chunks, -1, CHUNK)
    return jax.lax.collapse(table.swapaxes(2, 3), 3, 5)


def table_buffer(rows: Sized, *stages: int) -> pl.MemoryRef:
    return plgpu.SMEM((*stages, len(rows), CHUNK), jnp.float32)


def rows_of(table: Ref) -> list[Ref]:
    return [table.at[row] for row in range(table.shape[0])]


def store_rows(table: Ref, vectors: tuple[Array, ...]) -> None:
    for row, vector in enumerate(vectors):
        table[row] = vector


def inverse_norm(plan: Plan, squared_norm: Array) -> Array:
    if not plan.normalize_qk:
        return tiles.constant_per_row(1.0)
    return jax.lax.rsqrt(squared_norm + NORM_EPSILON)


def query_norm(plan: Plan, q: Ref) -> Array:
    if not plan.normalize_qk:
        return tiles.constant_per_row(1.0)
    return inverse_norm(plan, jnp.sum(jnp.square(tiles.load_matrix(q)), axis=1))


def weights(gates: Gates[Ref], row_scale: Array, *, diagonal: bool) -> Array:
    """`row_scale[i] D`, with or without the diagonal."""
    late = tiles.spread(tiles.load_per_row(gates.log_decay), (CHUNK, CHUNK), 0)
    early = tiles.repeat_as_rows(gates.log_decay)
    causal = tiles.mask(operator.ge if diagonal else operator.gt)
    return tiles.scale_rows(jnp.exp2(jnp.where(causal, late - early, -jnp.inf)), row_scale)


def chunk_decay(gates: Gates[Ref]) -> Array:
    return jnp.exp2(gates.log_decay[CHUNK - 1])


def store_factors(x: Operands, query_scale: Array | None) -> None:
    log_decay, strength = map(tiles.load_per_row, x.gates[:2])
    entry = jnp.exp2(log_decay)
    if x.factors.erase is not None:
        x.factors.erase[...] = -tiles.load_per_row(x.gates.key_norm) * entry
    x.factors.write[...] = strength * exit_decay(x.gates, log_decay)
    if query_scale is not None:
        x.factors.read[...] = query_scale * entry


def exit_decay(gates: Gates[Ref], log_decay: Array) -> Array:
    return jnp.exp2(gates.log_decay[CHUNK - 1] - log_decay)


def times_strength(matrix: Array, gates: Gates[Ref]) -> Array:
    return tiles.scale_columns(matrix, tiles.load_per_column(gates.strength))


def store_scores(x: Operands, qk: Array, weights: Array) -> None:
    scores = times_strength(qk * weights, x.gates)
    parts = tiles.split(scores) if len(x.scores) == 2 else (scores,)
    for buffer, part in zip(x.scores, parts, strict=True):
        tiles.store_matrix(buffer, part)


def errors(plan: Plan, x: Operands, recalled: Array, values: Ref) -> Array:
    """Eᵀ for 64 value channels, from (K S)ᵀ."""
    erased = tiles.scale_columns(recalled, tiles.load_per_column(x.factors.erase))
    residual = tiles.split(tiles.load_matrix(values.T) + erased)
    return plan.matmul(*tiles.split_terms(residual, (x.inverse_high.T, x.transposed_inverse_low)))
