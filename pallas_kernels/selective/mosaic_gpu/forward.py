"""The forward kernel: the outputs, and the state that enters each chunk."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref
from pallas_kernels.delta_rule.mosaic_gpu.transfers import stage_of
from pallas_kernels.selective.mosaic_gpu import chunks, recurrence, registers
from pallas_kernels.selective.mosaic_gpu.plan import CHUNK, Block, Plan, launch
from pallas_kernels.selective.mosaic_gpu.recurrence import Operands
from pallas_kernels.selective.mosaic_gpu.registers import CHANNELS, PATCHES, PER_CHANNEL, STATES

STAGES = 4


def outputs(
    plan: Plan, operands: Operands, rates: Array, entering: Array, *, keep_states: bool
) -> tuple[Array, Array, Array | None]:
    """y, the state that leaves each piece, and the checkpoints for the backward pass."""
    y = jax.ShapeDtypeStruct(operands.x.shape, operands.x.dtype)
    kept = jax.ShapeDtypeStruct((plan.rows, plan.bands, plan.chunks, STATES, CHANNELS), jnp.float32)
    scratch = {
        "loads": chunks.scratch(STAGES, operands),
        "y_ring": plgpu.SMEM((2, CHUNK, CHANNELS), y.dtype),
        "checkpoint_ring": plgpu.SMEM((2, STATES, CHANNELS), kept.dtype),
    }
    results = (y, plan.states_type, kept if keep_states else None)
    return launch(plan, "forward", _kernel, (operands, rates, entering), results, scratch)


def _kernel(
    block: Block,
    inputs: tuple[Operands, Ref, Ref],
    results: tuple[Ref, Ref, Ref | None],
    *,
    loads: tuple[Ref, list[Ref]],
    y_ring: Ref,
    checkpoint_ring: Ref,
) -> None:
    operands, rates_gmem, entering = inputs
    y_gmem, leaving, checkpoints = results
    rates = block.load_state(rates_gmem.at[block.band])

    def run_chunk(state: Array, chunk: Array, loaded: Operands) -> Array:
        y_smem, checkpoint = stage_of(y_ring, chunk), stage_of(checkpoint_ring, chunk)
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        if checkpoints is not None:
            block.store(checkpoint, state, PATCHES)
        ys = []
        for token in chunks.read(block, loaded, 0, CHUNK):
            state = recurrence.advance(state, token, recurrence.decay(token, rates))
            ys.append(recurrence.output(state, token).astype(y_smem.dtype))
        block.store(y_smem, registers.stack(ys), PER_CHANNEL)
        plgpu.commit_smem()
        if checkpoints is not None:
            kept = checkpoints.at[block.row, block.band, chunk]
            plgpu.copy_smem_to_gmem(checkpoint, kept, commit_group=False)
        plgpu.copy_smem_to_gmem(y_smem, block.tokens(y_gmem, chunk * CHUNK, CHUNK))
        return state

    state = block.load_state(block.own_state(entering))
    block.own_state(leaving)[...] = chunks.scan(block, run_chunk, state, loads, operands)
