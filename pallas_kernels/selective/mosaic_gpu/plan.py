"""How a call is cut into blocks, and how a kernel is launched over them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import gpu_launch
from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref, divide
from pallas_kernels.selective.mosaic_gpu import registers
from pallas_kernels.selective.mosaic_gpu.registers import CHANNELS, PATCH_AXES, PATCHES, Layout

CHUNK = 16  # Tokens that one copy loads, and between two states that the forward pass keeps.


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is static in a call."""

    rows: int
    # The last chunk may overhang a row: copies read zeros there, and write nothing. But Mosaic
    # clips a contiguous store only at the array's end, so rows of one band must be whole chunks.
    length: int
    bands: int  # Runs of 64 channels.
    piece_chunks: int  # The last piece of a row may have fewer.
    interpret: bool

    @property
    def chunks(self) -> int:
        return pl.cdiv(self.length, CHUNK)

    @property
    def pieces(self) -> int:
        return pl.cdiv(self.chunks, self.piece_chunks)

    @property
    def states_type(self) -> jax.ShapeDtypeStruct:
        """A state for each block."""
        return jax.ShapeDtypeStruct((self.rows, self.pieces, self.bands, *PATCH_AXES), jnp.float32)


class Block(NamedTuple):
    """Where one block of a kernel works, and its access to memory."""

    row: Array
    piece: Array
    band: Array
    plan: Plan

    @property
    def first_chunk(self) -> Array:
        return self.piece * self.plan.piece_chunks

    @property
    def chunks(self) -> Array:
        return jnp.minimum(self.plan.chunks - self.first_chunk, self.plan.piece_chunks)

    def chunk_at(self, step: int | Array, *, reverse: bool) -> Array:
        return self.first_chunk + (self.chunks - 1 - step if reverse else step)

    def tokens(self, ref: Ref, start: Array, count: int) -> Ref:
        """Of an array `[B,T,D]`."""
        return ref.at[self.row, pl.ds(start, count), pl.ds(self.band * CHANNELS, CHANNELS)]

    def own_state(self, ref: Ref) -> Ref:
        return ref.at[self.row, self.piece, self.band]

    def load_state(self, ref: Ref) -> Array:
        return self.load(ref, PATCH_AXES, PATCHES)

    def load(self, ref: Ref, shape: Sequence[int], layout: Layout) -> Array:
        return registers.load(ref, shape, layout, interpret=self.plan.interpret)

    def store(self, ref: Ref, array: Array, layout: Layout) -> None:
        registers.store(ref, array, layout, interpret=self.plan.interpret)


def launch(
    plan: Plan,
    name: str,
    body: Callable[..., None],
    inputs: Any,
    outputs: Any,
    scratch: Mapping[str, Any],
) -> Any:
    """Runs `body(block, inputs, outputs, **scratch)` for each band of each piece of each row."""

    def on_block(index: Array, *refs: Any, **scratch_refs: Ref) -> None:
        # Bands, which share B and C, are neighbours, so that the L2 cache can serve all but one.
        rest, band = divide(index, plan.bands)
        row, piece = divide(rest, plan.pieces)
        body(Block(row, piece, band, plan), *refs, **scratch_refs)

    return gpu_launch.launch(
        f"selective_scan_{name}",
        on_block,
        inputs,
        outputs,
        scratch,
        blocks=plan.rows * plan.pieces * plan.bands,
        warpgroups=1,
        interpret=plan.interpret,
    )
