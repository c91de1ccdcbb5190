"""`ssd` as a scan over chunks, with its own backward pass."""

import functools
from typing import Any

import jax
from jaxtyping import Array

from pallas_kernels import devices
from pallas_kernels.state_space_dual import chunk
from pallas_kernels.xla import blocks, carries, layouts, schedules
from pallas_kernels.xla.blocks import Arrays
from pallas_kernels.xla.schedules import Schedule

_LONGEST_CPU_CHUNK = 32


def ssd(
    x: Array,
    dt: Array,
    g: Array,
    B: Array,
    C: Array,
    initial_state: Array | None,
    schedule: Schedule | None = None,
) -> tuple[Array, Array]:
    state = layouts.state_or_zeros(initial_state, (len(x), *x.shape[2:], B.shape[-1]), x)
    schedule = schedule or schedules.for_state(
        devices.get_platform(), x.shape[1], state.shape, _LONGEST_CPU_CHUNK, erases=False
    )
    state = chunk.grouped(state, B.shape[2])
    y, state = blocks.scan(_passes, schedule, state, (x, dt, g, B, C), x)
    return y, chunk.ungrouped(state)


def _passes(chunks: int) -> blocks.Passes:
    tokens_of = functools.partial(chunk.Tokens.of, chunks)
    carry = carries.for_platform(devices.get_platform())

    def forward(state: Array, block: Arrays) -> Any:
        return chunk.forward(carry, state, tokens_of(block))

    def backward(block: Arrays, saved: chunk.Saved, cotangents: tuple[Array, Array]) -> Any:
        (tokens, pullback), (d_state, d_y) = jax.vjp(tokens_of, block), cotangents
        d_y = chunk.split_heads(d_y, d_state.shape[1], chunks)
        d_state, d_tokens = chunk.backward(carry, tokens, saved, d_state, d_y)
        return d_state, *pullback(d_tokens)

    return blocks.Passes(forward, backward)
