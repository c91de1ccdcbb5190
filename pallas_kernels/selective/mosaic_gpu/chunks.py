"""The loop over a block's chunks, with their operands loaded ahead of their use."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref
from pallas_kernels.delta_rule.mosaic_gpu.transfers import Stream
from pallas_kernels.selective.mosaic_gpu import registers
from pallas_kernels.selective.mosaic_gpu.plan import CHUNK, Block
from pallas_kernels.selective.mosaic_gpu.recurrence import PER_CHANNEL_OPERANDS, Operands
from pallas_kernels.selective.mosaic_gpu.registers import CHANNELS, STATES


def scratch(stages: int, operands: Operands, checkpoints: Array | None = None) -> Any:
    def buffer(array: Array, per_channel: bool) -> pl.MemoryRef:
        return plgpu.SMEM((stages, CHUNK, CHANNELS if per_channel else STATES), array.dtype)

    buffers = [x for x in _map(buffer, operands) if x is not None]
    if checkpoints is not None:
        buffers.append(plgpu.SMEM((stages, *checkpoints.shape[-2:]), checkpoints.dtype))
    return Stream.scratch(*buffers)


def scan[Carry](
    block: Block,
    body: Callable[..., Carry],
    carry: Carry,
    loads: Any,
    operands: Operands,
    checkpoints: Ref | None = None,
    *,
    reverse: bool = False,
) -> Carry:
    """Folds `body(carry, chunk_index, operands_smem[, checkpoint_smem])` over the chunks."""

    def sources(step: Array) -> list[Ref]:
        chunk = block.chunk_at(step, reverse=reverse)

        def tile(ref: Ref, per_channel: bool) -> Ref:
            if per_channel:
                return block.tokens(ref, chunk * CHUNK, CHUNK)
            return ref.at[block.row, pl.ds(chunk * CHUNK, CHUNK)]

        tiles = [x for x in _map(tile, operands) if x is not None]
        return tiles + (
            [] if checkpoints is None else [checkpoints.at[block.row, block.band, chunk]]
        )

    stream = Stream(sources, block.chunks, *loads)
    for step in range(stream.stages):
        stream.start(step)

    def run_step(step: Array, carry: Carry) -> Carry:
        buffers = iter(stream.wait(step))
        loaded = _map(lambda *_: next(buffers), operands)
        carry = body(carry, block.chunk_at(step, reverse=reverse), loaded, *buffers)
        plgpu.commit_smem()
        stream.start(step + stream.stages)
        return carry

    # Under `shard_map` on JAX 0.11, a loaded value is typed as varying and a computed one is not.
    carry = jax.tree.map(lambda x: x + 0, carry)
    return jax.lax.fori_loop(0, block.chunks, run_step, carry)


def part(loaded: Operands, start: Array, count: int) -> Operands:
    return _map(lambda ref, _: ref.at[pl.ds(start, count)], loaded)


def read(block: Block, loaded: Operands, start: int, count: int) -> list[Operands]:
    """Some tokens of a chunk, in float32 registers."""

    def load(ref: Ref, per_channel: bool) -> Array:
        axes = registers.CHANNEL_AXES if per_channel else registers.STATE_AXES
        layout = registers.PER_CHANNEL if per_channel else registers.PER_STATE
        return block.load(ref.at[pl.ds(start, count)], (count, *axes), layout).astype(jnp.float32)

    arrays = _map(load, loaded)
    return [jax.tree.map(lambda x, t=t: x[t], arrays) for t in range(count)]


def _map(function: Callable[[Any, bool], Any], operands: Operands) -> Operands:
    """`function(operand, whether it has a value for each channel)`, on those that are present."""
    fields = operands._asdict().items()
    return Operands._make(
        x if x is None else function(x, n in PER_CHANNEL_OPERANDS) for n, x in fields
    )
