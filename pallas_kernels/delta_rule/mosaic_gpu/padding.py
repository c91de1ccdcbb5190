"""Zeroes padding in shared memory, whatever it holds, and only in the chunks that have any."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu import tiles
from pallas_kernels.delta_rule.mosaic_gpu.plan import CHUNK, Block
from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref

_WORD = 32


def pack(is_padding: Array) -> Array:
    """A bit for each token of each row: two words for a chunk."""
    flags = is_padding.reshape(len(is_padding), -1, CHUNK // _WORD, _WORD).astype(jnp.int32)
    return jnp.sum(flags << jax.lax.broadcasted_iota(jnp.int32, flags.shape, 3), 3, jnp.int32)


def clearer(block: Block, bits: Ref | None, chunk: Array) -> Callable[..., None]:
    """A function that clears buffers of a chunk's tokens. Make it before waiting for them."""
    if bits is None:
        return lambda *buffers: None
    early, late = bits[block.row, chunk, 0], bits[block.row, chunk, 1]
    width = block.plan.line

    def is_real(token: Array, _: Array) -> Array:
        word = jnp.where(token < _WORD, early, late)
        return (word >> (token & (_WORD - 1))) & 1 == 0

    def clear_line(buffer: Ref, index: Array) -> None:
        tile = buffer.at[:, pl.ds(index * width, width)]
        tiles.store_matrix(tile, tiles.keep(tiles.mask(is_real, width), tiles.load_narrow(tile)))

    def clear(*buffers: Ref) -> None:
        @pl.when(early | late != 0)
        def _() -> None:
            for buffer in buffers:
                pl.loop(0, buffer.shape[1] // width)(functools.partial(clear_line, buffer))
            plgpu.commit_smem()

    return clear
