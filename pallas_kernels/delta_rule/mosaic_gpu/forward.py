"""The scans that carry the state forward: for the output, for a summary, and to replay states.

Each state warpgroup keeps 64 rows of Sᵀ in registers and works on transposes throughout, so that
the state and all that follows from it are left operands, which `wgmma` takes from registers.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu import chunk, scan, tiles
from pallas_kernels.delta_rule.mosaic_gpu.chunk import Operands
from pallas_kernels.delta_rule.mosaic_gpu.plan import CHUNK, Block, Plan
from pallas_kernels.delta_rule.mosaic_gpu.scan import Scan, Sequences, Step
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE, Ref
from pallas_kernels.delta_rule.mosaic_gpu.transfers import Either, send

# Under differentiation the forward pass keeps the states of a row's last chunks, which the replay
# then need not reach. This is the share that its budget of traffic allows.
_KEPT_SHARE = 1 / 13
_SHORT_ROW = 8  # Chunks. Keeping all their states costs less than another launch.


class History[T](NamedTuple):
    """The states that enter the chunks, transposed and in bfloat16."""

    replayed: T | None
    kept: T


def outputs(
    plan: Plan, sequences: Sequences[Array], initial: Array | None, *, keep_states: bool
) -> tuple[Array, Array, Array | None]:
    """The output, the final state, and if asked for `History.kept`."""
    types = (
        jax.ShapeDtypeStruct(sequences.values.shape, jnp.bfloat16),
        _saved_states(plan, plan.chunks - _first_kept(plan)) if keep_states else None,
    )
    scratch = _create_state_buffer(plan) if keep_states and _fits_state_buffer(plan) else ()
    kind = Scan("forward", _advance_with_output, score_parts=2 if plan.erases else 1)
    final, (o, kept) = scan.run(plan, kind, sequences, initial, outputs=types, scratch=scratch)
    return o, final, kept


def final_state(plan: Plan, sequences: Sequences[Array], initial: Array | None) -> Array:
    return scan.run(plan, Scan("summary", _advance), sequences._replace(q=None), initial)[0]


def replay(
    plan: Plan, sequences: Sequences[Array], initial: Array | None, kept: Array
) -> History[Array]:
    """Finds again the states that were not kept."""
    count = _first_kept(plan)
    if count == 0:
        return History(None, kept)
    _, replayed = scan.run(
        plan,
        Scan("replay", _advance_and_save, stop=count - 1),
        sequences._replace(q=None),
        initial,
        outputs=_saved_states(plan, count),
        scratch=_create_state_buffer(plan),
    )
    return History(replayed, kept)


def entering_state(block: Block, history: History[Ref], index: Array) -> Ref | Either:
    """Where the block's band of a chunk's state is."""
    first_kept = _first_kept(block.plan)
    kept = block.of_head(history.kept, index - first_kept, block.band_channels)
    if history.replayed is None:
        return kept
    replayed = block.of_head(history.replayed, index, block.band_channels)
    return Either(index < first_kept, replayed, kept)


def _first_kept(plan: Plan) -> int:
    return 0 if plan.chunks <= _SHORT_ROW else plan.chunks - math.ceil(plan.chunks * _KEPT_SHARE)


def _create_state_buffer(plan: Plan) -> pl.MemoryRef:
    return plan.buffer(plan.state_groups, TILE, plan.key_size)


def _fits_state_buffer(plan: Plan) -> bool:
    """Where the output scan fills shared memory, a kept state leaves through the tile of v."""
    return not plan.erases or plan.key_size % (2 * TILE) != 0


def _saved_states(plan: Plan, count: int) -> jax.ShapeDtypeStruct:
    return plan.per_head(count, plan.value_size, plan.key_size, dtype=jnp.bfloat16)


def _advance(step: Step, state: Array) -> Array:
    plan, x = step.block.plan, step.operands
    errors, _ = _errors_and_recall(plan, x, state, step.values)
    return _update(plan, x, state, errors)


def _advance_with_output(step: Step, state: Array) -> Array:
    block, plan, x = step.block, step.block.plan, step.operands
    (o_gmem, kept), channels = step.outputs, block.channels(step.group)
    checkpoint_index = step.chunk - _first_kept(plan)

    def keep_state(buffer: Ref) -> None:
        destination = block.of_head(kept, checkpoint_index, channels)
        pl.when(checkpoint_index >= 0)(lambda: _send_state(state, buffer, destination))

    if kept is not None and _fits_state_buffer(plan):
        keep_state(step.scratch.at[step.group])
    errors, (by_queries,) = _errors_and_recall(plan, x, state, step.values)
    tiles.store_matrix(step.values.T, _output(plan, x, by_queries, errors))
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(step.values, block.tokens(o_gmem, step.chunk, channels))
    if kept is not None and not _fits_state_buffer(plan):
        keep_state(step.values)
    state = _update(plan, x, state, errors)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The stage is about to be loaded again.
    return state


def _send_state(state: Array, buffer: Ref, destination: Ref) -> None:
    width = buffer.shape[1]
    for start in range(0, state.shape[1], width):
        send(state[:, start : start + width], buffer, destination.at[:, pl.ds(start, width)])


def _advance_and_save(step: Step, state: Array) -> Array:
    def save(state: Array, index: Array) -> None:
        destination = step.block.of_head(step.outputs, index, step.block.channels(step.group))
        send(state, step.scratch.at[step.group], destination)

    pl.when(step.chunk == 0)(lambda: save(state, step.chunk))
    leaving = _advance(step, state)
    save(leaving, step.chunk + 1)
    return leaving


def _errors_and_recall(
    plan: Plan, x: Operands, state: Array, values: Ref
) -> tuple[Array, list[Array]]:
    """Eᵀ, and (Q S)ᵀ if the scan has queries."""
    if not plan.erases:
        by_queries = [] if x.q is None else [plan.matmul((tiles.narrow(state), x.q.T))]
        return tiles.load_matrix(values.T), by_queries
    by_keys, *by_queries = _recall(plan, state, x.k, x.q)
    return chunk.errors(plan, x, by_keys, values), by_queries


def _recall(plan: Plan, state: Array, k: Ref, q: Ref | None) -> list[Array]:
    """(K S)ᵀ, from both parts of the state, and with queries (Q S)ᵀ, from its high part."""
    totals = [tiles.zeros(TILE, CHUNK)] * (1 if q is None else 2)
    for run in tiles.column_runs(plan.key_size):
        parts, keys = tiles.split(state[:, run]), k.at[:, run].T
        terms = [[(part, keys) for part in parts]]
        if q is not None:
            terms.append([(parts[0], q.at[:, run].T)])
        totals = plan.matmuls(*zip(terms, totals, strict=True))
    return totals


def _output(plan: Plan, x: Operands, recalled: Array, errors: Array) -> Array:
    from_state = tiles.scale_columns(recalled, tiles.load_per_column(x.factors.read))
    terms = tiles.split_terms(plan.operand_parts(errors), [part.T for part in x.scores])
    return plan.matmul(*terms, onto=from_state)


def _update(plan: Plan, x: Operands, state: Array, errors: Array) -> Array:
    writes = tiles.scale_columns(errors, tiles.load_per_column(x.factors.write))
    terms = [(part, x.k) for part in plan.operand_parts(writes)]
    return plan.matmul(*terms, onto=state * chunk.chunk_decay(x.gates))
