"""How a call is cut into blocks, and how a kernel is launched over them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import gpu_launch
from pallas_kernels.delta_rule.mosaic_gpu import tiles
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE, Ref, Term, divide

CHUNK = TILE  # Tokens that advance the state together.
MAX_NARROW_KEYS = 128


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is static in a call. V is a multiple of 64, and K of 32.

    Attributes:
      erases: whether a token corrects what the state holds for its key. In `ssd` it only adds.
      lanes: parts of a head's value channels that have gates of their own. With two, each state
        warpgroup has one, and the head stands for two of the caller's that share their keys.
      factors: consecutive steps that make one token. Only the first one's gate has a gradient.
      split_count: how many consecutive rows make one of the caller's.
    """

    rows: int  # Each piece of a split row counts as a row.
    chunks: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    scale: float
    normalize_qk: bool
    interpret: bool
    take_turns: bool  # One interpreted thread stands in for all the warpgroups of a scan.
    erases: bool = True
    lanes: int = 1
    factors: int = 1
    split_count: int = 1

    @property
    def wide_keys(self) -> bool:
        """Such keys leave less room, in shared memory and in registers."""
        return self.key_size > MAX_NARROW_KEYS

    @property
    def state_groups(self) -> int:
        """Warpgroups of a block that each carry the state of 64 value channels."""
        return 2 if self.value_size > TILE and not self.wide_keys else 1

    @property
    def warpgroups(self) -> int:
        return 1 if self.take_turns else self.state_groups + 1

    @property
    def band_size(self) -> int:
        """Value channels of one block."""
        return self.state_groups * TILE

    @property
    def bands(self) -> int:
        """The last band may overhang the head: copies read zeros there, and write nothing."""
        return pl.cdiv(self.value_size, self.band_size)

    @property
    def line(self) -> int:
        """Columns of a swizzled line. The operands of a `wgmma` must agree on it."""
        return TILE // 2 if self.key_size % TILE else TILE

    def lane_of(self, ref: Ref, lane: int | Array, axis: int = 0) -> Ref:
        """A lane's part of a buffer. State warpgroups that share a lane may pass their index."""
        if self.lanes == 1:
            return ref
        size = ref.shape[axis] // self.lanes
        return ref.at[*[slice(None)] * axis, pl.ds(lane * size, size)]

    def operand_parts(self, matrix: Array) -> tuple[Array, ...]:
        """Erasing feeds rounding errors back into the state, and only then needs a low part."""
        return tiles.split(matrix) if self.erases else (tiles.narrow(matrix),)

    def buffer(self, *shape: int) -> pl.MemoryRef:
        return tiles.operand_buffer(*shape, line=self.line)

    def per_head(self, *shape: int, dtype: jax.typing.DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows, self.value_heads, *shape), dtype)

    @property
    def state_type(self) -> jax.ShapeDtypeStruct:
        return self.per_head(self.key_size, self.value_size, dtype=jnp.float32)

    def matmul(self, *terms: Term, onto: Array | None = None) -> Array:
        return self.matmuls((terms, onto))[0]

    def matmuls(self, *sums: tuple[Sequence[Term], Array | None]) -> list[Array]:
        return tiles.matmuls(sums, interpret=self.interpret)


class Block(NamedTuple):
    """Where one block of a kernel works, and its views of global memory."""

    row: Array
    head: Array
    part: Array  # Which of the head's bands, or of its runs of chunks.
    plan: Plan

    def of_head(self, ref: Ref, *index: int | Array | pl.Slice | slice) -> Ref:
        return ref.at[self.row, self.head, *index]

    def tokens(self, ref: Ref, chunk: int | Array, channels: pl.Slice) -> Ref:
        return ref.at[self.row, tiles.tile_slice(chunk), self.head, channels]

    def key_tokens(self, ref: Ref, chunk: int | Array) -> Ref:
        key_head, _ = divide(self.head, self.plan.value_heads // self.plan.key_heads)
        return ref.at[self.row, tiles.tile_slice(chunk), key_head]

    def get_first_step(self, chunk: Array) -> Array:
        """The index of a chunk's first step in the caller's row."""
        _, split_index = divide(self.row, self.plan.split_count)
        return (split_index * self.plan.chunks + chunk) * CHUNK

    @property
    def band_channels(self) -> pl.Slice:
        return pl.ds(self.part * self.plan.band_size, self.plan.band_size)

    def channels(self, group: int | Array) -> pl.Slice:
        """The value channels of one state warpgroup."""
        return tiles.tile_slice(self.part * self.plan.state_groups + group)

    def in_head(self, group: Array) -> bool | Array:
        """False where the band overhangs. Loads and stores, unlike copies, must then keep off."""
        if self.plan.value_size % self.plan.band_size == 0:
            return True
        return self.channels(group).start < self.plan.value_size


def launch(
    plan: Plan,
    name: str,
    body: Callable[..., None],
    inputs: Any,
    outputs: Any,
    scratch: Mapping[str, Any],
    *,
    parts: int,
    warpgroups: int,
) -> Any:
    """Runs `body(block, inputs, outputs, **scratch)` on `parts` blocks for each value head."""

    def on_block(index: Array, *refs: Any, **scratch_refs: Ref) -> None:
        # Bands, which share keys, are neighbours, so that the L2 cache can serve all but one.
        rest, part = divide(index, parts)
        row, head = divide(rest, plan.value_heads)
        body(Block(row, head, part, plan), *refs, **scratch_refs)

    return gpu_launch.launch(
        f"{'gated_delta_rule' if plan.erases else 'ssd'}_{name}",
        on_block,
        inputs,
        outputs,
        scratch,
        blocks=plan.rows * plan.value_heads * parts,
        warpgroups=warpgroups,
        interpret=plan.interpret,
    )
