"""Adds up the threads' terms of a run's gradients, through shared memory.

Shuffles would cost two instructions for each term and halving. Here a term is written once and
read once, several to an instruction, by the thread that owns its sum.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref
from pallas_kernels.selective.mosaic_gpu import registers
from pallas_kernels.selective.mosaic_gpu.plan import Block
from pallas_kernels.selective.mosaic_gpu.recurrence import LOG2_E, Terms
from pallas_kernels.selective.mosaic_gpu.registers import (
    CHANNELS,
    GROUPS,
    PAIRS,
    STATE_AXES,
    Skewed,
)

RUN = 8  # Tokens whose states and decays fit in registers.

_OF_CHANNELS = Skewed(CHANNELS, skew=16)
_OF_STATES = Skewed(STATE_AXES[1] * PAIRS, skew=8)

# A thread adds up the groups' terms for four channels of one token.
_QUAD_AXES = (CHANNELS // 4, 4)
_OVER_GROUPS = registers.tiled((RUN, 1, *_QUAD_AXES), (2, 1, *_QUAD_AXES), warps=-8, lanes=(-4, -2))
# Two threads add up the pairs' terms for one state, so that their reads cover all the banks.
_OVER_PAIRS = registers.tiled(
    (4, 2, *STATE_AXES, PAIRS), (2, 8), (4,), warps=-8, lanes=(-7, -5, -6, -2)
)
_CHANNEL_SUMS, _STATE_SUMS = _OVER_GROUPS.reduce(1), _OVER_PAIRS.reduce(4)
_EVERY = slice(None)


class Gradients[T](NamedTuple):
    d_x: T
    d_dt: T
    d_BC: T  # One band's share of dB and dC, side by side.


class Exchange(NamedTuple):
    """Shared memory for the terms of one run."""

    of_channels: Ref
    of_states: Ref

    @staticmethod
    def scratch() -> "Exchange":
        return Exchange(_OF_CHANNELS.buffer(RUN, 2), _OF_STATES.buffer(RUN, 2))

    def post(self, block: Block, token: int, terms: Terms) -> None:
        block.store(
            _OF_CHANNELS.view(self.of_channels, token, _EVERY),
            registers.stack([terms.d_input, terms.d_exponent]),
            registers.CHANNEL_TERMS,
        )
        block.store(
            _OF_STATES.view(self.of_states, token, _EVERY),
            registers.stack([terms.d_B, terms.d_C]),
            registers.STATE_TERMS,
        )

    def collect(self, block: Block, x: Array, dt: Array) -> Gradients[Array]:
        """Takes the `factor`s x and dt of the run whose terms were posted."""

        def channel_sums(index: int) -> Array:
            terms = _OF_CHANNELS.view(self.of_channels, _EVERY, index)
            return jnp.sum(block.load(terms, (RUN, GROUPS, *_QUAD_AXES), _OVER_GROUPS), axis=1)

        d_input, d_exponent = channel_sums(0), channel_sums(1)
        terms = _OF_STATES.view(self.of_states, _EVERY, _EVERY)
        by_state = block.load(terms, (RUN, 2, *STATE_AXES, PAIRS), _OVER_PAIRS)
        d_x = d_input * dt.astype(jnp.float32)
        d_dt = d_input * x.astype(jnp.float32) + d_exponent * (1 / LOG2_E)
        return Gradients(d_x.astype(x.dtype), d_dt.astype(dt.dtype), jnp.sum(by_state, axis=4))


def hand_over(block: Block, gradients: Gradients[Array], outgoing: Gradients[Ref]) -> None:
    """Waits for the last copy out of `outgoing`, which is also the barrier before a `post`."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    layouts = (_CHANNEL_SUMS, _CHANNEL_SUMS, _STATE_SUMS)
    for buffer, gradient, layout in zip(outgoing, gradients, layouts, strict=True):
        block.store(buffer, gradient, layout)


def factor(block: Block, run: Ref) -> Array:
    """A run of x or dt, in the registers of the threads that own the sums."""
    return block.load(run, (RUN, *_QUAD_AXES), _CHANNEL_SUMS)


def no_factor(like: Ref) -> Array:
    return registers.zeros((RUN, *_QUAD_AXES), _CHANNEL_SUMS, like.dtype)
