"""The backward kernel. It finds the states again from the forward pass's checkpoints.

For each chunk, last to first, one sweep finds the state that enters each run of 8 tokens. Then
each run, last to first, is played forwards into registers and differentiated. A run's terms are
added up during the next run's exponentials, which leave the other units idle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref
from pallas_kernels.selective.mosaic_gpu import chunks, recurrence, registers, sums
from pallas_kernels.selective.mosaic_gpu.plan import CHUNK, Block, Plan, launch
from pallas_kernels.selective.mosaic_gpu.recurrence import TO_ADVANCE, Operands
from pallas_kernels.selective.mosaic_gpu.registers import CHANNELS, PATCH_AXES, PATCHES, STATES
from pallas_kernels.selective.mosaic_gpu.sums import RUN, Exchange, Gradients

_STAGES = 2
_RUNS = CHUNK // RUN
_STATE_BUFFER = registers.Skewed(STATES * CHANNELS // registers.GROUPS, skew=16)


class _Carry(NamedTuple):
    d_state: Array
    d_A: Array
    x: Array  # This and dt belong to the run whose terms wait in the exchange.
    dt: Array


class _Replay(NamedTuple):
    tokens: list[Operands]
    decays: list[Array]
    states: list[Array]  # Before each token, and after the last.


def gradients(
    plan: Plan, operands: Operands, rates: Array, checkpoints: Array, d_leaving: Array
) -> tuple[Gradients[Array], Array, Array]:
    """The tokens' gradients; and for each block, its share of dA and its first state's gradient."""
    whole_chunks = plan.chunks * CHUNK  # The copies of shares are contiguous: see `Plan.length`.
    per_token = Gradients(
        jax.ShapeDtypeStruct(operands.x.shape, operands.x.dtype),
        jax.ShapeDtypeStruct(operands.dt.shape, operands.dt.dtype),
        jax.ShapeDtypeStruct((plan.rows, plan.bands, whole_chunks, 2 * STATES), jnp.float32),
    )
    widths = (CHANNELS, CHANNELS, 2 * STATES)
    scratch = {
        "loads": chunks.scratch(_STAGES, operands, checkpoints),
        "run_starts": _STATE_BUFFER.buffer(_RUNS),
        "exchange": Exchange.scratch(),
        "outgoing": Gradients._make(
            plgpu.SMEM((RUN, width), x.dtype) for width, x in zip(widths, per_token, strict=True)
        ),
    }
    inputs = (operands, rates, checkpoints, d_leaving)
    results = (per_token, plan.states_type, plan.states_type)
    return launch(plan, "backward", _kernel, inputs, results, scratch)


def _kernel(
    block: Block,
    inputs: tuple[Operands, Ref, Ref, Ref],
    results: tuple[Gradients[Ref], Ref, Ref],
    *,
    loads: tuple[Ref, list[Ref]],
    run_starts: Ref,
    exchange: Exchange,
    outgoing: Gradients[Ref],
) -> None:
    operands, rates_gmem, checkpoints, d_leaving = inputs
    per_token, d_A, d_entering = results
    rates = block.load_state(rates_gmem.at[block.band])

    def run_chunk(carry: _Carry, chunk: Array, loaded: Operands, checkpoint: Ref) -> _Carry:
        _find_run_starts(block, loaded, rates, checkpoint, run_starts)

        def run_back(step: Array, carry: _Carry) -> _Carry:
            index = _RUNS - 1 - step
            run = chunks.part(loaded, index * RUN, RUN)
            replay = _replay(block, run, rates, _STATE_BUFFER.view(run_starts, index))
            sums.hand_over(block, exchange.collect(block, carry.x, carry.dt), outgoing)
            carry = _differentiate(block, run, rates, replay, carry, exchange)
            _send(block, outgoing, per_token, chunk * CHUNK + (index + 1) * RUN)
            return carry

        return jax.lax.fori_loop(0, _RUNS, run_back, carry)

    carry = _Carry(
        block.load_state(block.own_state(d_leaving)),
        registers.zeros(PATCH_AXES, PATCHES),
        *map(sums.no_factor, (operands.x, operands.dt)),
    )
    carry = chunks.scan(block, run_chunk, carry, loads, operands, checkpoints, reverse=True)
    sums.hand_over(block, exchange.collect(block, carry.x, carry.dt), outgoing)
    _send(block, outgoing, per_token, block.first_chunk * CHUNK)
    block.own_state(d_A)[...] = carry.d_A
    block.own_state(d_entering)[...] = carry.d_state


def _find_run_starts(
    block: Block, loaded: Operands, rates: Array, checkpoint: Ref, run_starts: Ref
) -> None:
    """Each thread reads back only what it wrote, so this needs no barrier."""
    state = block.load_state(checkpoint)
    tokens = chunks.read(block, loaded.only(*TO_ADVANCE), 0, CHUNK - RUN)
    for run in range(_RUNS):
        block.store(_STATE_BUFFER.view(run_starts, run), state, PATCHES)
        for token in tokens[run * RUN : (run + 1) * RUN]:
            state = recurrence.advance(state, token, recurrence.decay(token, rates))


def _replay(block: Block, run: Operands, rates: Array, start: Ref) -> _Replay:
    states, decays = [block.load_state(start)], []
    tokens = chunks.read(block, run.only(*TO_ADVANCE), 0, RUN)
    for token in tokens:
        decays.append(recurrence.decay(token, rates))
        states.append(recurrence.advance(states[-1], token, decays[-1]))
    return _Replay(tokens, decays, states)


def _differentiate(
    block: Block, run: Operands, rates: Array, replay: _Replay, carry: _Carry, exchange: Exchange
) -> _Carry:
    """Posts the terms of each token of a run."""
    d_state, d_A = carry.d_state, carry.d_A
    d_ys = [token.d_y for token in chunks.read(block, run.only("d_y"), 0, RUN)]
    factors = sums.factor(block, run.x), sums.factor(block, run.dt)

    def token_at(t: int) -> Operands:
        (again,) = chunks.read(block, run.only("B", "C"), t, 1)  # No registers are left to keep B.
        return replay.tokens[t]._replace(B=again.B, C=again.C, d_y=d_ys[t])

    token = token_at(RUN - 1)
    for t in reversed(range(RUN)):
        d_state, d_A, terms = recurrence.retreat(
            d_state, d_A, token, rates, replay.decays[t], *replay.states[t : t + 2]
        )
        # ptxas keeps loads and stores in order. Taking turns spreads both over the arithmetic.
        if t:
            token = token_at(t - 1)
        exchange.post(block, t, terms)
    return _Carry(d_state, d_A, *factors)


def _send(block: Block, outgoing: Gradients[Ref], per_token: Gradients[Ref], start: Array) -> None:
    """Stores the run that starts at this token. Before the block's first run there is none."""
    plgpu.commit_smem()  # Also the barrier before `collect`.

    @pl.when(start < jnp.minimum((block.first_chunk + block.chunks) * CHUNK, block.plan.length))
    def _() -> None:
        for buffer, ref in zip(outgoing[:2], per_token[:2], strict=True):
            plgpu.copy_smem_to_gmem(buffer, block.tokens(ref, start, RUN), commit_group=False)
        shares = per_token.d_BC.at[block.row, block.band, pl.ds(start, RUN)]
        plgpu.copy_smem_to_gmem(outgoing.d_BC, shares)
