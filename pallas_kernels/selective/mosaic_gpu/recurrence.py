"""One token's step, forwards and backwards, on a block's patches of states."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.selective.mosaic_gpu.registers import (
    for_every_channel,
    for_every_state,
    sum_own_channels,
    sum_own_states,
)

LOG2_E = math.log2(math.e)  # `rates` is A times this, as the chip's exponential has base 2.


class Operands[T](NamedTuple):
    """What varies from token to token. What a kernel does not read is None."""

    x: T
    dt: T
    B: T
    C: T
    resets: T  # Repeated for each state.
    d_y: T

    def only(self, *names: str) -> "Operands[Any]":
        return Operands(*(x if name in names else None for name, x in self._asdict().items()))


TO_ADVANCE = ("x", "dt", "B", "resets")
PER_CHANNEL_OPERANDS = ("x", "dt", "d_y")


class Terms(NamedTuple):
    """A thread's terms of the sums that make up one token's gradients."""

    d_input: Array  # Of `dt x`.
    d_exponent: Array  # Of dt through the decay, times `LOG2_E`.
    d_B: Array
    d_C: Array


def decay(token: Operands, rates: Array) -> Array:
    exponent = for_every_state(token.dt) * rates
    if token.resets is not None:
        exponent += for_every_channel(token.resets)
    return jnp.exp2(exponent)


def advance(state: Array, token: Operands, decay: Array) -> Array:
    return decay * state + for_every_state(token.dt * token.x) * for_every_channel(token.B)


def output(state: Array, token: Operands) -> Array:
    return jnp.sum(sum_own_states(state * for_every_channel(token.C)), axis=0)


def add_output_gradient(d_state: Array, token: Operands) -> Array:
    return d_state + for_every_state(token.d_y) * for_every_channel(token.C)


def retreat(
    d_state: Array,
    d_A: Array,
    token: Operands,
    rates: Array,
    decay: Array,
    before: Array,
    after: Array,
) -> tuple[Array, Array, Terms]:
    """Carries the gradients back over a token, given the states on either side of it."""
    d_after = add_output_gradient(d_state, token)
    d_before = decay * d_after
    d_exponent = d_before * before
    terms = Terms(
        d_input=sum_own_states(d_after * for_every_channel(token.B)),
        d_exponent=sum_own_states(d_exponent * rates),
        d_B=sum_own_channels(d_after * for_every_state(token.dt * token.x)),
        d_C=sum_own_channels(after * for_every_state(token.d_y)),
    )
    return d_before, d_A + d_exponent * for_every_state(token.dt), terms
