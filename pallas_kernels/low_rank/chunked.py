"""`dplr` as a scan over chunks, which the delta rule with a gate for each channel shares."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import devices
from pallas_kernels.low_rank import chunk
from pallas_kernels.xla import blocks, layouts, schedules
from pallas_kernels.xla.blocks import Arrays
from pallas_kernels.xla.schedules import Schedule

_LONGEST_CPU_CHUNK = 16


def dplr(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    g: Array,
    state: Array,
    *,
    scale: float,
    schedule: Schedule | None = None,
) -> tuple[Array, Array]:
    def tokens(v: Array, q: Array, k: Array, a: Array, b: Array, g: Array) -> chunk.Tokens:
        return chunk.Tokens(scale * q, a, (b, k), v, g)

    return scan(tokens, state, (v, q, k, a, b, g), schedule)


def scan(
    tokens: Callable[..., chunk.Tokens], state: Array, arrays: Arrays, schedule: Schedule | None
) -> tuple[Array, Array]:
    """`tokens` is given a block of `arrays`, in float32 and split into chunks. The first is v."""
    platform, length = devices.get_platform(), arrays[0].shape[1]
    schedule = schedule or schedules.for_state(platform, length, state.shape, _LONGEST_CPU_CHUNK)
    return blocks.scan(functools.partial(_passes, tokens), schedule, state, arrays, arrays[0])


def _passes(tokens: Callable[..., chunk.Tokens], chunks: int) -> blocks.Passes:
    def mix(block: Arrays) -> chunk.Mixing:
        return chunk.mix(
            tokens(*(layouts.split_chunks(x.astype(jnp.float32), chunks) for x in block))
        )

    def forward(state: Array, block: Arrays) -> Any:
        mixing = mix(block)
        solve = chunk.solver(mixing)
        state, (o, written) = blocks.in_turn(state, chunk.Advance(mixing, solve))
        return (state, layouts.join_chunks(o)), (mixing.scores, solve, written)

    def backward(block: Arrays, saved: Any, cotangents: tuple[Array, Array]) -> Any:
        (scores, solve, written), (d_state, d_o) = saved, cotangents
        mixing, pullback = jax.vjp(mix, block)
        advance = chunk.Advance(mixing._replace(scores=scores), solve)
        retreat = chunk.Retreat(advance, written, layouts.split_chunks(d_o, chunks))
        d_state, d_mixing = blocks.in_turn(d_state, retreat, reverse=True)
        return d_state, *pullback(d_mixing)

    return blocks.Passes(forward, backward)
