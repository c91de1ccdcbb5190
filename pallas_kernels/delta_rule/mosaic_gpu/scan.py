"""The pipeline of every scan whose chunk warpgroup only loads and prepares.

A block takes one band of a head's value channels. While the state warpgroups take a step, the chunk
warpgroup prepares the next one, and the loads of the one after that are in flight.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu import chunk, inverse, padding, roles
from pallas_kernels.delta_rule.mosaic_gpu.chunk import Factors, Gates, Operands
from pallas_kernels.delta_rule.mosaic_gpu.plan import CHUNK, Block, Plan, launch
from pallas_kernels.delta_rule.mosaic_gpu.roles import TURNS_AHEAD
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE, Ref
from pallas_kernels.delta_rule.mosaic_gpu.transfers import Stream, stage_of

_STATE_REGISTERS = 192


class Sequences[T](NamedTuple):
    """What a scan reads chunk by chunk."""

    q: T | None
    k: T
    values: T  # v, or in a reverse scan the gradient of o.
    packed_inverse: T | None
    gates: T
    padding_bits: T | None


class Step(NamedTuple):
    """One state warpgroup's view of a step."""

    block: Block
    group: Array
    chunk: Array
    operands: Operands
    values: Ref  # Its own 64 channels, which it may overwrite.
    outputs: Any
    scratch: Any


class Scan(NamedTuple):
    """What sets one scan apart from the others."""

    name: str
    advance: Callable[[Step, Array], Array]  # (step, state) -> state
    score_parts: int = 0
    reverse: bool = False
    stop: int | None = None  # Takes only this many steps, and gives no final state.


class _Loads[T](NamedTuple):
    gates: T
    packed_inverse: list[T]  # Empty unless the plan erases.
    keys: list[T]  # k, then q if the scan has it.
    values: T  # A tile for each state warpgroup, since a store must be from contiguous memory.


class _Prepared[T](NamedTuple):
    factors: T
    scores: list[T]
    transposed_inverse_low: list[T]  # Empty unless the plan erases.


def run(
    plan: Plan,
    scan: Scan,
    sequences: Sequences[Array],
    initial: Array | None,
    *,
    outputs: Any = (),
    scratch: Any = (),
) -> tuple[Array, Any]:
    """The final state, and `outputs` filled in."""
    stages = TURNS_AHEAD if plan.wide_keys else TURNS_AHEAD + 1
    keys = plan.buffer(stages, CHUNK, plan.key_size)
    squares = plan.buffer(TURNS_AHEAD, plan.lanes * CHUNK, CHUNK)
    rings = _Loads(
        gates=chunk.lane_tables(plan, Gates._fields, stages),
        packed_inverse=[plan.buffer(stages, CHUNK, CHUNK)] * plan.erases,
        keys=[keys] if sequences.q is None else [keys, keys],
        values=plan.buffer(stages, plan.state_groups, CHUNK, TILE),
    )
    copies = 1 + plan.erases + len(rings.keys) + plan.state_groups
    all_scratch = {
        "loads": (plgpu.Barrier(num_arrivals=copies, num_barriers=stages), rings),
        "prepared": _Prepared(
            factors=chunk.lane_tables(plan, Factors._fields, TURNS_AHEAD),
            scores=[squares] * scan.score_parts,
            transposed_inverse_low=[squares] * plan.erases,
        ),
        "role_scratch": roles.scratch(plan),
        "own_scratch": scratch,
    }
    return launch(
        plan,
        scan.name,
        functools.partial(_kernel, scan),
        (sequences, initial),
        (None if scan.stop else plan.state_type, outputs),
        all_scratch,
        parts=plan.bands,
        warpgroups=plan.warpgroups,
    )


def _kernel(
    scan: Scan,
    block: Block,
    inputs: tuple[Sequences[Ref], Ref | None],
    outputs: tuple[Ref | None, Any],
    *,
    loads: tuple[Ref, _Loads[Ref]],
    prepared: _Prepared[Ref],
    role_scratch: Any,
    own_scratch: Any,
) -> None:
    (sequences, initial), (final, own_outputs) = inputs, outputs
    plan, (barrier, rings) = block.plan, loads
    steps, groups = scan.stop or plan.chunks, range(plan.state_groups)
    per_chunk = [x for x in (sequences.gates, sequences.packed_inverse) if x is not None]

    def chunk_at(step: Array) -> Array:
        return steps - 1 - step if scan.reverse else step

    def sources(step: Array) -> list[Ref]:
        index = chunk_at(step)
        return [
            *(block.of_head(x, index) for x in per_chunk),
            *(block.key_tokens(x, index) for x in (sequences.k, sequences.q) if x is not None),
            *(block.tokens(sequences.values, index, block.channels(group)) for group in groups),
        ]

    value_rings = [rings.values.at[:, group] for group in groups]
    buffers = [rings.gates, *rings.packed_inverse, *rings.keys, *value_rings]
    stream = Stream(sources, steps, barrier, buffers)
    lead = stream.stages - TURNS_AHEAD

    def operands(step: Array, lane: int | Array) -> Operands:
        def staged(*rings: Ref) -> list[Ref]:
            return [stage_of(ring, step) for ring in rings]

        gates, factors, k, *q = staged(rings.gates, prepared.factors, *rings.keys)
        keys, scores = (q[0] if q else None, k), staged(*prepared.scores)
        parts = staged(*rings.packed_inverse, *prepared.transposed_inverse_low)
        return chunk.operands(plan, lane, keys, (gates, factors), scores, parts)

    def chunk_role(handoff: roles.Handoff) -> None:
        for step in range(lead):
            stream.start(step)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            clear_padding = padding.clearer(block, sequences.padding_bits, chunk_at(step))
            pl.when(step >= TURNS_AHEAD)(lambda: handoff.reclaim(step - TURNS_AHEAD, 0))
            stream.start(step + lead)
            clear_padding(*stream.wait(step)[len(per_chunk) :])
            _prepare(plan, [operands(step, lane) for lane in range(plan.lanes)])
            handoff.release(step, 0)

        for step in range(steps)[-TURNS_AHEAD:]:
            handoff.reclaim(step, 0)

    def advance(group: Array, step: Array, state: Array) -> Array:
        values, x = stage_of(rings.values, step).at[group], operands(step, group)
        view = Step(block, group, chunk_at(step), x, values, own_outputs, own_scratch)
        return scan.advance(view, state)

    state_role = roles.StateRole([advance], steps, initial, final, _STATE_REGISTERS)
    roles.run(block, role_scratch, chunk_role, state_role)


def _prepare(plan: Plan, lanes: list[Operands]) -> None:
    first = lanes[0]
    query_scale = None if first.q is None else plan.scale * chunk.query_norm(plan, first.q)
    for x in lanes:
        chunk.store_factors(x, query_scale)
    if query_scale is not None:
        qk = plan.matmul((first.q, first.k.T))
        for x in lanes:
            chunk.store_scores(x, qk, chunk.weights(x.gates, query_scale, diagonal=True))
    if plan.erases:
        inverse.unpack(first.inverse_high, first.transposed_inverse_low)
