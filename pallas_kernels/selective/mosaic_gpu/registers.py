"""How a block's states lie in its registers, and moves between those and memory.

A block has 16 states of 64 channels, and each of its 128 threads a patch of 4 by 2. Arrays thus
have the axes `[G,S,P,L]`: state `4G + S` of channel `2P + L`. Threads differ in their group G and
their pair P, so a sum over S or L stays within a thread.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref

type Layout = Any  # Pallas exports no type for a layout with parameters.

STATES, CHANNELS = 16, 64
GROUPS, PAIRS = 4, 32
STATE_AXES, CHANNEL_AXES = (GROUPS, STATES // GROUPS), (PAIRS, CHANNELS // PAIRS)
PATCH_AXES = (*STATE_AXES, *CHANNEL_AXES)


def tiled(*tiles: tuple[int, ...], warps: int, lanes: tuple[int, ...]) -> Layout:
    """`warps` and `lanes` index the axes that the tiles leave. The last axis is the vector."""
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), (warps,), lanes, -1)


PATCHES = tiled((GROUPS, 1, PAIRS, 2), (8, 2), warps=-4, lanes=(-6, -2))
PER_CHANNEL = PATCHES.reduce((0, 1))
PER_STATE = PATCHES.reduce((2, 3))
CHANNEL_TERMS = PATCHES.reduce(1)
STATE_TERMS = PATCHES.reduce(3)


def zeros(shape: Sequence[int], layout: Layout, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), layout)


def for_every_state(per_channel: Array) -> Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(per_channel, PATCH_AXES, (2, 3)), PATCHES)


def for_every_channel(per_state: Array) -> Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(per_state, PATCH_AXES, (0, 1)), PATCHES)


def sum_own_states(patches: Array) -> Array:
    """One term after another, so that each addition fuses with the product that it adds."""
    terms = (patches[:, s : s + 1] for s in range(patches.shape[1]))
    return jnp.sum(functools.reduce(operator.add, terms), axis=1)


def sum_own_channels(patches: Array) -> Array:
    return jnp.sum(patches, axis=3)


def stack(arrays: Sequence[Array]) -> Array:
    return jax.lax.concatenate([x.reshape(1, *x.shape) for x in arrays], 0)


@dataclasses.dataclass(frozen=True)
class Skewed:
    """A float32 buffer with unused words after each group, which put groups in different banks."""

    words: int
    skew: int

    def buffer(self, *leading: int) -> pl.MemoryRef:
        return plgpu.SMEM((*leading, GROUPS, self.words + self.skew), jnp.float32)

    def view(self, ref: Ref, *index: int | Array | slice) -> Ref:
        """`index` covers all the leading axes."""
        return ref.at[*index, :, : self.words]


def load(ref: Ref, shape: Sequence[int], layout: Layout, *, interpret: bool) -> Array:
    """Reads `ref` as an array of `shape`."""
    if interpret:  # The interpreter cannot reshape a ref.
        return ref[...].reshape(shape)
    return plgpu.load(ref.reshape(*shape), layout=layout, optimized=False)


def store(ref: Ref, array: Array, layout: Layout, *, interpret: bool) -> None:
    """Writes to shared memory while the arithmetic goes on.

    An ordinary store stands between two barriers. After this one, the caller must pass a barrier
    before a thread reads what another wrote, and again before the next store.
    """
    if interpret:
        ref[...] = array.reshape(ref.shape)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def without_barriers(_: Any, memory: Any, fragments: Any) -> None:
        fragments.store_untiled(memory, optimized=False)

    without_barriers(ref.reshape(*array.shape), array)
