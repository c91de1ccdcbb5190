"""The scans that carry the state's gradient back: for all the gradients, and for a summary.

State warpgroups find E, then dV and dS, on transposes as in the forward pass. The gradients of q, k
and the gates sum over value channels, so the chunk warpgroup forms them from shared memory: the
scores while the state warpgroups find E, dQ while they find dV, and the rest after them.
A plan that does not erase skips the first of these turns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu import (
    chunk,
    forward,
    gradients,
    inverse,
    padding,
    roles,
    scan,
    tiles,
)
from pallas_kernels.delta_rule.mosaic_gpu.chunk import Factors, Gates, Operands
from pallas_kernels.delta_rule.mosaic_gpu.gradients import Band, GateSums, Lane, ScalingSums
from pallas_kernels.delta_rule.mosaic_gpu.plan import CHUNK, Block, Plan, launch
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE, Ref
from pallas_kernels.delta_rule.mosaic_gpu.transfers import Stream, sending

_ERRORS = 0  # The state warpgroups' first phase, if the plan erases.


class Inputs[T](NamedTuple):
    sequences: scan.Sequences[T]
    history: forward.History[T]
    d_o: T
    d_final_state: T | None


class Outputs[T](NamedTuple):
    """Each band of each head has its own share of d_q and d_k, and for each lane of the gates'."""

    d_q: T
    d_k: T
    d_v: T
    d_g: T
    d_beta: T
    d_initial_state: T | None


class _Buffers[T](NamedTuple):
    scores: T
    transposed_inverse_low: list[T]  # Empty unless the plan erases.
    factors: T
    d_state: T
    by_channel: T  # E, if the plan erases, and dV then replaces v. Otherwise dV, since E is v.
    errors_low: list[T]  # Empty unless the plan erases, and `outgoing` is too narrow to hold it.
    d_chunk_decay: T
    sums: T
    scaling_sums: list[T]  # Empty unless the plan erases.
    outgoing: T


def initial_gradient(plan: Plan, sequences: scan.Sequences[Array], d_o: Array) -> Array:
    """The gradient of the initial state, through the outputs alone."""

    def retreat(step: scan.Step, d_state: Array) -> Array:
        d_v = gradients.value_gradient(plan, step.operands, tiles.narrow(d_state), step.values)
        return gradients.state_gradient(plan, step.operands, d_state, step.values, d_v)

    kind = scan.Scan("reverse_summary", retreat, score_parts=1, reverse=True)
    return scan.run(plan, kind, sequences._replace(values=d_o), None)[0]


def all_gradients(plan: Plan, inputs: Inputs[Array], *, of_initial_state: bool) -> Outputs[Array]:
    band, key_size, buffer = plan.band_size, plan.key_size, plan.buffer
    shares = (plan.rows, plan.chunks * CHUNK, plan.value_heads, plan.bands * key_size)
    gate_shares = plan.per_head(plan.lanes * plan.bands, plan.chunks, CHUNK, dtype=jnp.float32)
    outputs = Outputs(
        d_q=jax.ShapeDtypeStruct(shares, jnp.bfloat16),
        d_k=jax.ShapeDtypeStruct(shares, jnp.bfloat16),
        d_v=jax.ShapeDtypeStruct(inputs.d_o.shape, jnp.bfloat16),
        d_g=gate_shares,
        d_beta=gate_shares,
        d_initial_state=plan.state_type if of_initial_state else None,
    )
    key_stages = 1 if plan.wide_keys else 2
    keys = buffer(key_stages, CHUNK, key_size)
    tokens, state = buffer(1, CHUNK, band), buffer(1, band, key_size)
    early, late = _by_last_use(plan, tokens, buffer(1, CHUNK, CHUNK), state, tokens)
    scratch = {
        # Only the keys, which a step needs from start to end, have room for a second stage. The
        # other two streams wait in the L2 cache, and refill once the step is done with them.
        "loads": (
            Stream.scratch(keys, keys, chunk.lane_tables(plan, Gates._fields, key_stages)),
            Stream.scratch(*early),
            Stream.scratch(*late),
        ),
        "buffers": _Buffers(
            scores=buffer(plan.lanes * CHUNK, CHUNK),
            transposed_inverse_low=[buffer(CHUNK, CHUNK)] * plan.erases,
            factors=chunk.lane_tables(plan, Factors._fields),
            d_state=buffer(band, key_size),
            by_channel=buffer(CHUNK, band)
            if plan.erases
            else buffer(plan.state_groups, CHUNK, TILE),
            errors_low=[buffer(CHUNK, band)] if plan.erases and key_size < band else [],
            d_chunk_decay=chunk.table_buffer(range(plan.state_groups)),
            sums=chunk.lane_tables(plan, GateSums._fields),
            scaling_sums=[ScalingSums.create_buffer(plan)] if plan.erases else [],
            outgoing=buffer(CHUNK, key_size),
        ),
        "role_scratch": roles.scratch(plan),
    }
    grid = {"parts": plan.bands, "warpgroups": plan.warpgroups}
    return launch(plan, "backward", _kernel, inputs, outputs, scratch, **grid)


def _kernel(
    block: Block,
    inputs: Inputs[Ref],
    outputs: Outputs[Ref],
    *,
    loads: list[tuple[Ref, list[Ref]]],
    buffers: _Buffers[Ref],
    role_scratch: Any,
) -> None:
    plan = block.plan
    streams = key_stream, early_stream, late_stream = _streams(block, inputs, loads)
    outgoing, last_phase = buffers.outgoing, int(plan.erases)
    scaling_sums = ScalingSums.from_buffer(*buffers.scaling_sums) if plan.erases else None

    def operands(step: Array, lane: int | Array) -> tuple[Operands, Band]:
        """The band is that of all lanes."""
        q, k, gates = key_stream.loaded(step)
        d_o, *inverse_high, state, v = *early_stream.loaded(step), *late_stream.loaded(step)
        tables, parts = (gates, buffers.factors), inverse_high + buffers.transposed_inverse_low
        band = Band(state, v, d_o, buffers.by_channel, buffers.d_state, buffers.d_chunk_decay)
        if plan.erases:
            (errors_low,) = buffers.errors_low or [outgoing.at[:, : plan.band_size]]
            band = band._replace(errors=buffers.by_channel, errors_low=errors_low, d_v=v)
        return chunk.operands(plan, lane, (q, k), tables, [buffers.scores], parts), band

    def lane_at(step: Array, lane: int | Array) -> Lane:
        (x, band), sums = operands(step, lane), plan.lane_of(buffers.sums, lane)
        return Lane(x, band.lane(plan, lane), GateSums(*chunk.rows_of(sums)))

    def differentiate_chunk(handoff: roles.Handoff, step: Array) -> None:
        (x, band), index = operands(step, 0), plan.chunks - 1 - step
        lanes = [lane_at(step, lane) for lane in range(plan.lanes)]
        share = pl.ds(block.part * plan.key_size, plan.key_size)
        clear_padding = padding.clearer(block, inputs.sequences.padding_bits, index)

        key_stream.wait(step)
        clear_padding(x.q, x.k)
        query_norm = chunk.query_norm(plan, x.q)
        query_scale = plan.scale * query_norm
        for lane in lanes:
            chunk.store_factors(lane.x, query_scale)
        early_stream.wait(step)
        if plan.erases:
            inverse.unpack(x.inverse_high, x.transposed_inverse_low)
        *_, v = late_stream.wait(step)
        clear_padding(band.d_o, v)
        if plan.erases:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # `errors_low` may replace the last dK.
            handoff.release(step, _ERRORS)

        def through_scores(lane: Lane, is_last: bool | Array) -> tuple[Sequence[Array], Array]:
            qk = plan.matmul((x.q, x.k.T))  # Keeping it for the next lane would spill registers.
            weights = chunk.weights(lane.x.gates, query_scale, diagonal=True)
            chunk.store_scores(lane.x, qk, weights)
            pl.when(is_last)(lambda: handoff.release(step, last_phase))
            if plan.erases:
                handoff.reclaim(step, _ERRORS)
            return gradients.through_scores(plan, lane, qk, weights)

        def add_lane(number: Array, total: Array) -> Array:
            lane = lane_at(step, number)
            (d_qk,), pairs = through_scores(lane, number == plan.lanes - 1)
            gradients.sum_pairs(plan, lane, pairs, block.get_first_step(index))
            return total + d_qk

        if plan.erases:  # The pairs must wait for the share of the errors.
            d_qk, pairs = through_scores(lanes[0], True)
        else:
            zeros = tiles.narrow(tiles.zeros(CHUNK, CHUNK))
            d_qk = [jax.lax.fori_loop(0, plan.lanes, add_lane, zeros)]
        with sending(outgoing, block.tokens(outputs.d_q, index, share)):
            along = gradients.query_gradient(plan, lanes, d_qk, outgoing)
            if scaling_sums is not None:
                scaling_sums.output_dots[0] = along
            if plan.normalize_qk:
                gradients.through_norm(plan, outgoing, along, x.q, query_norm)

        handoff.reclaim(step, last_phase)
        if plan.erases:
            plgpu.copy_smem_to_gmem(band.d_v, block.tokens(outputs.d_v, index, block.band_channels))
        early_stream.start(step + 1)
        d_qk_buffer, d_kk_buffer = x.scores[0], x.transposed_inverse_low  # Free by now.
        tiles.store_matrix(d_qk_buffer, d_qk[0])
        if plan.erases:
            pairs = gradients.through_inverse(plan, lanes[0], pairs, d_kk_buffer)
            gradients.sum_pairs(plan, lanes[0], pairs, block.get_first_step(index))
        plgpu.commit_smem()

        # Entering also waits for that store of d_v, which the next load of v overwrites.
        with sending(outgoing, block.tokens(outputs.d_k, index, share)):
            along = gradients.key_gradient(plan, lanes, d_qk_buffer, d_kk_buffer, outgoing)
            plgpu.commit_smem()
            late_stream.start(step + 1)
            if plan.normalize_qk:
                key_norm = tiles.load_per_row(x.gates.key_norm)
                gradients.through_norm(plan, outgoing, along, x.k, key_norm)
        for number, lane in enumerate(lanes):
            place = number * plan.bands + block.part, index
            d_g, d_beta = gradients.gate_gradients(plan, lane, scaling_sums)
            block.of_head(outputs.d_g, *place)[...] = d_g
            block.of_head(outputs.d_beta, *place)[...] = d_beta
        plgpu.commit_smem()
        key_stream.start(step + key_stream.stages)

    def chunk_role(handoff: roles.Handoff) -> None:
        for stream in streams:
            for step in range(stream.stages):
                stream.start(step)
        pl.loop(0, plan.chunks)(lambda step: differentiate_chunk(handoff, tiles.opaque(step)))

    def prefetch(group: Array, step: Array) -> None:
        """The chunk warpgroup has no registers for more descriptors."""

        @pl.when(group == 0)
        def _() -> None:
            for stream in streams:
                if stream.stages == 1 and not plan.interpret:  # The interpreter has no cache.
                    stream.prefetch(step)

    def find_errors(group: Array, step: Array, d_state: Array) -> Array:
        prefetch(group, step + 1)
        (x, band), own = operands(step, group), tiles.tile_slice(group)
        recalled, values = plan.matmul((band.state.at[own], x.k.T)), band.d_v.at[:, own]
        parts = tiles.split(chunk.errors(plan, x, recalled, values))
        for buffer, part in zip((band.errors, band.errors_low), parts, strict=True):
            tiles.store_matrix(buffer.at[:, own].T, part)
        return d_state

    def retreat(group: Array, step: Array, d_state: Array) -> Array:
        if not plan.erases:
            prefetch(group, step + 1)
        (x, band), own = operands(step, group), tiles.tile_slice(group)
        tiles.store_matrix(band.d_state.at[own], d_state)
        plgpu.commit_smem()
        band.d_chunk_decay[group] = tiles.row_dots(d_state, band.state.at[own])
        d_o = band.d_o.at[:, own]
        d_v = gradients.value_gradient(plan, x, band.d_state.at[own], d_o)
        if scaling_sums is None:  # The chunk warpgroup has no use for dV.
            destination = block.tokens(outputs.d_v, plan.chunks - 1 - step, block.channels(group))
            with sending(band.d_v.at[group], destination):
                tiles.store_matrix(band.d_v.at[group].T, d_v)
            return gradients.state_gradient(plan, x, d_state, d_o, d_v)
        tile = band.d_v.at[:, own]
        v = tiles.load_narrow(tile)
        tiles.store_matrix(tile.T, d_v)
        scaling_sums.value_dots[group] = tiles.row_dots(v.astype(jnp.float32), tile)
        d_state = gradients.state_gradient(plan, x, d_state, d_o, d_v)
        scaling_sums.state_dots[group] = tiles.row_dots(d_state, band.state.at[own])
        return d_state

    phases, registers = ([find_errors, retreat], 160) if plan.erases else ([retreat], 144)
    states = inputs.d_final_state, outputs.d_initial_state
    state_role = roles.StateRole(phases, plan.chunks, *states, registers)
    roles.run(block, role_scratch, chunk_role, state_role)


def _streams(block: Block, inputs: Inputs[Ref], loads: list[tuple[Ref, list[Ref]]]) -> list[Stream]:
    sequences, last = inputs.sequences, block.plan.chunks - 1

    def keys(step: Array) -> list[Ref]:
        q, k = (block.key_tokens(ref, last - step) for ref in (sequences.q, sequences.k))
        return [q, k, block.of_head(sequences.gates, last - step)]

    def others(step: Array) -> tuple[list[Ref], list[Ref]]:
        index, packed = last - step, sequences.packed_inverse
        d_o, v = (
            block.tokens(x, index, block.band_channels) for x in (inputs.d_o, sequences.values)
        )
        state = forward.entering_state(block, inputs.history, index)
        packed = None if packed is None else block.of_head(packed, index)
        return _by_last_use(block.plan, d_o, packed, state, v)

    sources = keys, lambda step: others(step)[0], lambda step: others(step)[1]
    return [Stream(x, block.plan.chunks, *y) for x, y in zip(sources, loads, strict=True)]


def _by_last_use[T](
    plan: Plan, d_o: T, packed_inverse: T, state: T, v: T
) -> tuple[list[T], list[T]]:
    """The loads that a step is done with before it finds dK, and those that dK needs."""
    return ([d_o, packed_inverse], [state, v]) if plan.erases else ([d_o, state], [v])
