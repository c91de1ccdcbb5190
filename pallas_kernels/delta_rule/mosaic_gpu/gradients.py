"""One chunk's gradients, from operands in shared memory.

In the notation of `chunk`, with dS the gradient of the state that leaves the chunk:

    dV = Tᵀ (Aᵀ dO + write K dS)
    dS ← exp(G[last]) dS + Qᵀ (read dO) + Kᵀ (erase dV)
    dQ = read dO Sᵀ + d(Q Kᵀ) K
    dK = erase dV Sᵀ + write E dSᵀ + d(Q Kᵀ)ᵀ Q + (d(K Kᵀ) + d(K Kᵀ)ᵀ) K

d(Q Kᵀ) follows from dA = dO Eᵀ, and d(K Kᵀ) from -dV Eᵀ, the gradient of the matrix that T inverts.
A plan that does not erase has T = I, and no term with `erase` or K Kᵀ. dQ and dK sum over lanes.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.mosaic_gpu import chunk, tiles
from pallas_kernels.delta_rule.mosaic_gpu.chunk import Operands
from pallas_kernels.delta_rule.mosaic_gpu.plan import Plan
from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref

# `_apply_scaling_identity` serves the tokens up to which a chunk has decayed by less than e^-4.
_MIN_IDENTITY_LOG_DECAY = -4 * chunk.LOG2_E


class GateSums[T](NamedTuple):
    """Sums for each token, from which the gradients of g and beta follow.

    Terms that would cancel are kept apart, because under strong decay they dwarf the rest.
    """

    as_reader: T  # Gradient of G, through the entering state and the chunk's earlier tokens.
    to_itself: T  # Gradient of b, through the token's own output and later factors.
    to_later: T  # Gradient of b, through the outputs and errors of the chunk's later tokens.
    to_exit: T  # Gradient of `write`.
    as_writer: Any = None  # If the plan erases: dV · E, which is b times the whole gradient of b.


class ScalingSums(NamedTuple):
    """The terms of `_apply_scaling_identity`. The last two have a row for each state warpgroup."""

    output_dots: Ref  # dO · O, for each token.
    value_dots: Ref  # dV · V, for each token.
    state_dots: Ref  # dS · S at the chunk's entry, for each value channel.

    @staticmethod
    def create_buffer(plan: Plan) -> pl.MemoryRef:
        """One for all three, since each buffer is padded to 1 KiB."""
        return chunk.table_buffer(range(1 + 2 * plan.state_groups))

    @classmethod
    def from_buffer(cls, table: Ref) -> Self:
        group_count = table.shape[0] // 2
        return cls(table.at[:1], table.at[1 : 1 + group_count], table.at[1 + group_count :])


class Band(NamedTuple):
    """A chunk's buffers that have an axis of value channels. The states are transposed."""

    state: Ref
    errors: Ref
    d_o: Ref
    d_v: Ref
    d_state: Ref
    d_chunk_decay: Ref  # Each channel's share, in a row for each state warpgroup.
    errors_low: Ref = None  # If the plan erases, until dQ is stored.

    def lane(self, plan: Plan, lane: int | Array) -> "Band":
        """`d_v` and `errors_low` stay whole: only a plan that erases, with one lane, reads them."""
        errors, d_o = (plan.lane_of(x, lane, axis=1) for x in (self.errors, self.d_o))
        state, d_state, d_chunk_decay = (
            plan.lane_of(x, lane) for x in (self.state, self.d_state, self.d_chunk_decay)
        )
        return Band(state, errors, d_o, self.d_v, d_state, d_chunk_decay, self.errors_low)


class Lane(NamedTuple):
    """All that the chunk warpgroup holds for one lane."""

    x: Operands
    band: Band
    sums: GateSums[Ref]


def value_gradient(plan: Plan, x: Operands, d_state: Array | Ref, d_o: Ref) -> Array:
    """dVᵀ for one state warpgroup's channels."""
    d_writes = plan.matmul((d_state, x.k.T))
    d_errors = tiles.scale_columns(d_writes, tiles.load_per_column(x.factors.write))
    d_errors = plan.matmul((d_o.T, x.scores[0]), onto=d_errors)
    if not plan.erases:
        return d_errors
    inverse = (x.inverse_high, x.transposed_inverse_low.T)
    return plan.matmul(*tiles.split_terms(tiles.split(d_errors), inverse))


def state_gradient(plan: Plan, x: Operands, d_state: Array, d_o: Ref, d_v: Array) -> Array:
    """Takes one state warpgroup's rows of dSᵀ from the chunk's exit to its entry."""
    d_state *= chunk.chunk_decay(x.gates)
    if plan.erases:
        erased = tiles.split(tiles.scale_columns(d_v, tiles.load_per_column(x.factors.erase)))
        d_state = plan.matmul(*((part, x.k) for part in erased), onto=d_state)
    read = tiles.scale_columns(tiles.load_matrix(d_o.T), tiles.load_per_column(x.factors.read))
    return plan.matmul((tiles.narrow(read), x.q), onto=d_state)


def through_scores(
    plan: Plan, lane: Lane, qk: Array, weights: Array
) -> tuple[tuple[Array, ...], Array]:
    """The parts of d(Q Kᵀ), and the gradient of b[j] through the output of each later token i.

    On similar keys at beta = 2, E alternates in sign and dQ's sum over it cancels. So E and d(Q Kᵀ)
    both have a low part here.
    """
    x, band, sums = lane
    error_parts = [part for part in (band.errors, band.errors_low) if part is not None]
    weighed = plan.matmul(*((band.d_o, part.T) for part in error_parts)) * weights
    pairs = weighed * qk
    sums.to_itself[...] = tiles.diagonal(pairs)
    sums.as_reader[...] = sums.to_exit[...] = tiles.constant_per_row(0.0)
    d_qk = plan.operand_parts(chunk.times_strength(weighed, x.gates))
    return d_qk, tiles.keep(tiles.mask(operator.gt), pairs)


def through_inverse(plan: Plan, lane: Lane, pairs: Array, out: Ref) -> Array:
    """Stores d(K Kᵀ), below the diagonal. Returns `pairs` with the errors' share."""
    x, band, sums = lane
    weighed = plan.matmul((band.d_v, band.errors.T))
    sums.as_writer[...] = tiles.diagonal(weighed)
    weighed *= chunk.weights(x.gates, -tiles.load_per_row(x.gates.key_norm), diagonal=False)
    tiles.store_matrix(out, chunk.times_strength(weighed, x.gates))
    return pairs + weighed * plan.matmul((x.k, x.k.T))


def sum_pairs(plan: Plan, lane: Lane, pairs: Array, first_step: Array) -> None:
    x, _, sums = lane
    if plan.factors > 1:
        # Pairs within a token cross no gate. Under strong decay their rounding hides the rest.
        within_token = tiles.mask(
            lambda row, column: row - column <= jax.lax.rem(first_step + row, plan.factors)
        )
        sums.to_later[...] = jnp.sum(tiles.keep(within_token, pairs), axis=0)
        _add(sums.to_itself, tiles.load_per_row(sums.to_later))
        pairs = tiles.keep(~within_token, pairs)
    # A column sum goes through a scratch buffer that warpgroups share: only one role may use it.
    sums.to_later[...] = jnp.sum(pairs, axis=0)
    _add(sums.as_reader, jnp.sum(chunk.times_strength(pairs, x.gates), axis=1))


def query_gradient(plan: Plan, lanes: Sequence[Lane], d_qk: Sequence[Array], out: Ref) -> Array:
    """Stores dQ, short of the path through the norm. Returns its dot product with each query."""
    first = lanes[0].x

    def through_state(lane: Lane, run: pl.Slice) -> Array:
        x, band, sums = lane
        reading = plan.matmul((band.d_o, band.state.at[:, run]))
        reading = tiles.scale_rows(reading, tiles.load_per_row(x.factors.read))
        _add(sums.as_reader, tiles.row_dots(reading, x.q.at[:, run]))
        return reading

    def of_run(run: pl.Slice) -> Array:
        d_q = functools.reduce(operator.add, (through_state(lane, run) for lane in lanes))
        return plan.matmul(*((part, first.k.at[:, run]) for part in d_qk), onto=d_q)

    return _store_runs(plan, of_run, out, first.q if plan.erases else None)


def key_gradient(plan: Plan, lanes: Sequence[Lane], d_qk: Ref, d_kk: Ref | None, out: Ref) -> Array:
    """The same for dK."""
    first = lanes[0].x

    def through_states(lane: Lane, run: pl.Slice) -> Array:
        x, band, sums = lane
        terms = [(band.errors, band.d_state), (band.d_v, band.state)][: 1 + plan.erases]
        writing, *erasing = plan.matmuls(*(([(a, b.at[:, run])], None) for a, b in terms))
        keys = tiles.load_matrix(x.k.at[:, run])
        written = jnp.sum(writing * keys, axis=1)
        d_k = tiles.scale_rows(writing, tiles.load_per_row(x.factors.write))
        if plan.erases:
            erased = tiles.scale_rows(erasing[0], tiles.load_per_row(x.factors.erase))
            d_k += erased
            _add(sums.as_reader, jnp.sum(erased * keys, axis=1))
        _add(sums.to_exit, written)
        return d_k

    def of_run(run: pl.Slice) -> Array:
        d_k = functools.reduce(operator.add, (through_states(lane, run) for lane in lanes))
        q, k = first.q.at[:, run], first.k.at[:, run]
        through_kk = [] if d_kk is None else [(d_kk, k), (d_kk.T, k)]
        return plan.matmul((d_qk.T, q), *through_kk, onto=d_k)

    return _store_runs(plan, of_run, out, first.k if plan.normalize_qk else None)


def _store_runs(
    plan: Plan, gradient_of: Callable[[pl.Slice], Array], out: Ref, vectors: Ref | None
) -> Array:
    def store(index: Array, along: Array) -> Array:
        run = _key_run(plan, index)
        gradient = gradient_of(run)
        if vectors is not None:
            along += tiles.row_dots(gradient, vectors.at[:, run])
        tiles.store_matrix(out.at[:, run], gradient)
        return along

    return jax.lax.fori_loop(0, plan.key_size // plan.line, store, tiles.constant_per_row(0.0))


def _key_run(plan: Plan, index: Array) -> pl.Slice:
    """Work on one line of key channels at a time has a bound on its registers."""
    return pl.ds(index * plan.line, plan.line)


def through_norm(
    plan: Plan, gradient: Ref, along: Array, vectors: Ref, inverse_norm: Array
) -> None:
    """Adds the path through a vector's own norm, which cancels the gradient along the vector."""
    factor = -along * inverse_norm * inverse_norm

    @pl.loop(0, plan.key_size // plan.line)
    def _(index: Array) -> None:
        run = _key_run(plan, index)
        tile = gradient.at[:, run]
        correction = tiles.scale_rows(tiles.load_matrix(vectors.at[:, run]), factor)
        tiles.store_matrix(tile, tiles.load_matrix(tile) + correction)


def gate_gradients(plan: Plan, lane: Lane, scaling: ScalingSums | None) -> tuple[Array, Array]:
    """The gradients of g and beta. Overwrites `sums`.

    A token's g scales whatever crosses it: from the entering state or an earlier token, to the
    leaving state or to this or a later token.
    """
    gates, band, sums = lane.x.gates, lane.band, lane.sums
    log_decay, strength = map(tiles.load_per_row, gates[:2])
    as_reader, to_itself, to_later, to_exit = map(tiles.load_per_row, sums[:4])
    to_exit *= chunk.exit_decay(gates, log_decay)
    d_beta = to_later + to_itself + to_exit
    if plan.erases:
        # As beta grows the three paths cancel ever more, and the quotient is the more accurate.
        key_norm, as_writer = map(tiles.load_per_row, (gates.key_norm, sums.as_writer))
        d_beta = key_norm * jax.lax.select(2 * strength > key_norm, as_writer / strength, d_beta)

    # Through shared memory, a vector moves from the rows of a tile to its columns.
    sums.as_reader[...] = as_reader - strength * to_later
    sums.to_exit[...] = strength * to_exit
    to_tokens, from_tokens = map(tiles.repeat_as_rows, (sums.as_reader, sums.to_exit))
    crossing = jax.lax.select(tiles.mask(operator.le), to_tokens, from_tokens)
    state_to_state = _repeat_total(band.d_chunk_decay)
    d_g = jnp.sum(crossing + chunk.chunk_decay(gates) * state_to_state, axis=1)
    if scaling is not None:
        has_weak_decay = log_decay > _MIN_IDENTITY_LOG_DECAY
        d_g = jax.lax.select(has_weak_decay, _apply_scaling_identity(scaling), d_g)
    return d_g, d_beta


def _apply_scaling_identity(sums: ScalingSums) -> Array:
    """The gradient of g, without the sums over pairs, which cancel on similar keys at beta = 2.

    Raising G[i] alone acts as scaling O[i] up and V[i] down, so dG[i] = dO[i]·O[i] - dV[i]·V[i].
    The gradient of the first g is dS·S, and each later one is that less the dG before it. Under
    strong decay that difference would cancel instead.
    """
    d_log_decay = _repeat_total(sums.output_dots) - _repeat_total(sums.value_dots)
    earlier = tiles.keep(tiles.mask(operator.gt), d_log_decay)
    return jnp.sum(_repeat_total(sums.state_dots) - earlier, axis=1)


def _repeat_total(table: Ref) -> Array:
    """A tile that has the sum of the table's rows in each row."""
    total = functools.reduce(operator.add, map(tiles.load_per_column, chunk.rows_of(table)))
    return tiles.spread(total, (tiles.TILE, tiles.TILE), 1)


def _add(total: Ref, vector: Array) -> None:
    total[...] = tiles.load_per_row(total) + vector
