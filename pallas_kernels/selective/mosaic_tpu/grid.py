"""How the kernels tile their arrays over the grid (row, group of channels, chunk)."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.tpu_launch import LANES, SUBLANES, Operand, round_up

# With 16 states this makes each carried array 8 vector registers, so that all of them fit at once.
MAX_WIDTH = 4 * LANES
_BFLOAT16_ROWS = 2 * SUBLANES


@dataclasses.dataclass(frozen=True)
class Grid:
    """The padded sizes of a call. A step takes `width` channels through `chunk_length` tokens."""

    batch: int
    groups: int
    chunks: int
    width: int
    chunk_length: int
    state_size: int

    @classmethod
    def covering(cls, x_shape: Sequence[int], state_size: int) -> "Grid":
        """Returns the grid with the fewest steps, and among those the least padding."""
        batch, length, channels = x_shape
        groups, chunks = pl.cdiv(channels, MAX_WIDTH), pl.cdiv(length, LANES)
        width = round_up(pl.cdiv(channels, groups), LANES)
        chunk_length = round_up(pl.cdiv(length, chunks), _BFLOAT16_ROWS)
        return cls(batch, groups, chunks, width, chunk_length, round_up(state_size, SUBLANES))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.groups, self.chunks

    @property
    def length(self) -> int:
        return self.chunks * self.chunk_length

    @property
    def channels(self) -> int:
        return self.groups * self.width

    @property
    def updates_per_step(self) -> int:
        return self.chunk_length * self.state_size * self.width

    @property
    def vmem_bytes(self) -> int:
        """A bound for the backward kernel on float32 inputs, which needs the most."""
        tokens, state = self.chunk_length * self.width, self.state_size * self.width
        blocks = 5 * tokens + 5 * state + (4 * self.state_size + SUBLANES) * LANES
        scratch = 6 * tokens + self.updates_per_step
        live_values = 2 * tokens + 24 * state + 32 * SUBLANES * self.width
        return 4 * (2 * blocks + scratch + live_values)  # Each block has two copies.

    def tokens(self, dtype: DTypeLike) -> Operand:
        """A number for each token and channel, [B, T, D]."""
        return Operand(
            (self.batch, self.length, self.channels),
            dtype,
            (None, self.chunk_length, self.width),
            lambda row, group, chunk: (row, chunk, group),
        )

    def columns(self, rows: int) -> Operand:
        """A column for each token, which every channel reads. A chunk's tokens take the lanes."""
        return Operand(
            (self.batch, self.chunks, rows, LANES),
            jnp.float32,
            (None, None, rows, LANES),
            lambda row, group, chunk: (row, chunk, 0, 0),
        )

    def column_gradients(self) -> Operand:
        """Like columns, but each group of channels writes its own part of the sum."""
        return self._per_step(LANES)

    def rates(self) -> Operand:
        """A, as [N, D]."""
        return Operand(
            (self.state_size, self.channels),
            jnp.float32,
            (self.state_size, self.width),
            lambda row, group, chunk: (0, group),
        )

    def state(self) -> Operand:
        """[B, N, D]. Its block ignores the chunk, so it stays in VMEM along a row."""
        return Operand(
            (self.batch, self.state_size, self.channels),
            jnp.float32,
            (None, self.state_size, self.width),
            lambda row, group, chunk: (row, 0, group),
        )

    def saved_states(self) -> Operand:
        """The state that enters each chunk."""
        return self._per_step(self.width)

    def _per_step(self, lanes: int) -> Operand:
        return Operand(
            (*self.shape, self.state_size, lanes),
            jnp.float32,
            (None, None, None, self.state_size, lanes),
            lambda row, group, chunk: (row, group, chunk, 0, 0),
        )
