"""How the kernels tile their arrays over the grid (row, group of heads, chunk)."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.mosaic_tpu.rule import CHUNK, Rule, Step
from pallas_kernels.tpu_launch import LANES, SUBLANES, VMEM_BUDGET_BYTES, Operand, round_up

MAX_BUNDLES_PER_STEP = 8


@dataclasses.dataclass(frozen=True)
class Grid:
    """The sizes of a call, in whole chunks, and with keys and bundles that fill whole lanes."""

    rule: Rule
    batch: int
    chunks: int
    key_heads: int
    bundles: int
    heads_per_bundle: int
    key_size: int
    width: int

    @classmethod
    def covering(cls, rule: Rule, k_shape: Sequence[int], v_shape: Sequence[int]) -> "Grid":
        """Returns the smallest grid that holds keys and values of these shapes."""
        batch, length, key_heads, key_size = k_shape
        *_, heads, value_size = v_shape
        # The heads of a bundle read one key head.
        bundled = math.gcd(heads // key_heads, rule.largest_bundle)
        while bundled > 1 and bundled * value_size > LANES:
            bundled //= 2
        sizes = round_up(key_size, LANES), round_up(value_size, LANES)
        return cls(
            rule, batch, pl.cdiv(length, CHUNK), key_heads, heads // bundled, bundled, *sizes
        )

    @property
    def step(self) -> Step:
        """The most bundles that fit VMEM and use whole key heads, or a share of one."""
        sharing = self.bundles // self.key_heads
        steps = (
            Step(pl.cdiv(n, sharing), n, n * self.heads_per_bundle, self.key_size, self.width)
            for n in range(MAX_BUNDLES_PER_STEP, 0, -1)
            if self.bundles % n == 0 and (n % sharing == 0 or sharing % n == 0)
        )
        return next(step for step in steps if self.vmem_bytes(step) <= VMEM_BUDGET_BYTES)

    @property
    def groups(self) -> int:
        return self.bundles // self.step.bundles

    @property
    def groups_per_key_head(self) -> int:
        return self.groups * self.step.key_heads // self.key_heads

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.groups, self.chunks

    def vmem_bytes(self, step: Step) -> int:
        """A bound for the backward kernel, which needs more than the forward one."""
        keys, values = step.key_heads * CHUNK * step.key_size, step.bundles * CHUNK * step.width
        states, gates = step.bundles * step.key_size * step.width, step.heads * SUBLANES * CHUNK
        inverses = self.rule.has_inverse * step.heads * CHUNK * CHUNK
        blocks = 2 * (4 * keys + 3 * values) + 4 * (3 * states + inverses + 4 * gates)
        return 2 * blocks + 4 * self.rule.live_floats(step)  # Each block has two copies.

    def keys(self) -> Operand:
        """Queries or keys, [B, T, H * K]."""
        shared_by = self.groups_per_key_head
        return Operand(
            (self.batch, self.chunks * CHUNK, self.key_heads * self.key_size),
            jnp.bfloat16,
            (None, CHUNK, self.step.key_heads * self.key_size),
            lambda row, group, chunk: (row, chunk, jax.lax.div(group, jnp.int32(shared_by))),
        )

    def key_gradients(self) -> Operand:
        """Like keys, but groups that share a key head each write their own part of its gradient."""
        return self._per_token(self.step.key_heads * self.key_size)

    def values(self) -> Operand:
        """Values or outputs, [B, T, HV * V]."""
        return self._per_token(self.step.bundles * self.width)

    def gates(self) -> Operand:
        """A number for each token and head, with a chunk's tokens along the lanes."""
        return self.per_chunk(self.step.heads, 1, CHUNK)

    def per_chunk(self, *tile: int) -> Operand:
        """A tile for each step."""
        return Operand(
            (*self.shape, *tile),
            jnp.float32,
            (None, None, None, *tile),
            lambda row, group, chunk: (row, group, chunk, 0, 0, 0),
        )

    def state(self) -> Operand:
        """A state for each bundle. Its block ignores the chunk, so it stays in VMEM along a row."""
        tile = (self.step.bundles, self.key_size, self.width)
        return Operand(
            (self.batch, self.groups, *tile),
            jnp.float32,
            (None, None, *tile),
            lambda row, group, chunk: (row, group, 0, 0, 0),
        )

    def _per_token(self, width: int) -> Operand:
        return Operand(
            (self.batch, self.chunks * CHUNK, self.groups * width),
            jnp.bfloat16,
            (None, CHUNK, width),
            lambda row, group, chunk: (row, chunk, group),
        )
