"""`selective_scan` as a scan over short chunks, with its own backward pass.

Only one chunk's states exist at a time: the backward pass finds them again from the state that
entered it. Within a chunk, time is the first axis and the channels are the last.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels import devices
from pallas_kernels.xla import blocks, carries, layouts
from pallas_kernels.xla.blocks import Arrays
from pallas_kernels.xla.products import dot, row_sums
from pallas_kernels.xla.schedules import Schedule

# States in a chunk: as many as stay in a CPU's cache, or as keep an accelerator busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**15, 2**25
_SHORTEST_CHUNK, _LONGEST_CHUNK = 8, 256
_LEAST_CHUNKS = 48  # The backward pass holds about ten arrays the size of a chunk's states.

_Carried = tuple[Float[Array, "B N D"], Float[Array, "N D"]]  # The state, and A for its gradient.


def chunk_size_for(platform: str, length: int, state_size: int) -> int:
    fitting = (_CPU_CHUNK if platform == "cpu" else _ACCELERATOR_CHUNK) // state_size
    size = max(_SHORTEST_CHUNK, min(fitting, _LONGEST_CHUNK, length // _LEAST_CHUNKS))
    return math.ceil(length / math.ceil(length / size))


def selective_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    resets: Array | None,
    initial_state: Array | None,
) -> tuple[Array, Array]:
    platform = devices.get_platform()
    state = layouts.state_or_zeros(initial_state, (len(x), *A.shape), x)
    schedule = Schedule(chunk_size_for(platform, x.shape[1], state.size), 1)
    passes = blocks.Passes(_forward, _backward)
    arrays = (x, dt, B, C) if resets is None else (x, dt, B, C, resets)
    y, (state, _) = blocks.scan(lambda _: passes, schedule, (state.mT, A.T), arrays, x)
    return y, state.mT


class _Chunk(NamedTuple):
    x: Float[Array, "C B D"]
    dt: Float[Array, "C B D"]
    B: Float[Array, "C B N"]
    C: Float[Array, "C B N"]
    decay: Float[Array, "C B N D"]
    kept: Float[Array, "C B N D"]  # Each state after its token's decay, and before its write.
    leaving: Float[Array, "B N D"]

    @classmethod
    def of(cls, carried: _Carried, block: Arrays) -> Self:
        state, A = carried
        x, dt, B, C, *resets = (a.swapaxes(0, 1).astype(jnp.float32) for a in block)
        g = dt[:, :, None] * A[None, None]
        decay = jnp.exp(g + resets[0][..., None, None] if resets else g)
        return cls(x, dt, B, C, decay, *_advance(decay, B, dt * x, state))


def _advance(decay: Array, B: Array, inputs: Array, state: Array) -> tuple[Array, Array]:
    """`kept` and `leaving`. On a CPU, each write is formed as it is used, and never stored."""
    if devices.get_platform() != "cpu":
        met, leaving = carries.in_parallel(decay, _outer(B, inputs), state)
        return decay * met, leaving

    def step(h: Array, token: Arrays) -> tuple[Array, Array]:
        return token[0] * h + _outer(*token[1:]), token[0] * h

    return jax.lax.scan(step, state, (decay, B, inputs))[::-1]


def _retreat(decay: Array, C: Array, d_y: Array, d_state: Array) -> tuple[Array, Array]:
    """The gradient of each token's state, and of the state that entered."""
    if devices.get_platform() != "cpu":
        d_read = _outer(C, d_y)
        d_next, d_state = carries.in_parallel(decay, decay * d_read, d_state, reverse=True)
        return d_next + d_read, d_state

    def step(d_next: Array, token: Arrays) -> tuple[Array, Array]:
        d_h = d_next + _outer(*token[1:])
        return token[0] * d_h, d_h

    return jax.lax.scan(step, d_state, (decay, C, d_y), reverse=True)[::-1]


def _forward(carried: _Carried, block: Arrays) -> Any:
    x, dt, B, C, _, kept, leaving = _Chunk.of(carried, block)
    y = _over_states(C, kept) + row_sums(B * C)[..., None] * dt * x
    return ((leaving, carried[1]), y.swapaxes(0, 1)), carried


def _backward(block: Arrays, carried: _Carried, cotangents: Any) -> Any:
    x, dt, B, C, decay, kept, _ = _Chunk.of(carried, block)
    (d_state, d_A), d_y = cotangents[0], cotangents[1].swapaxes(0, 1)
    d_h, d_state = _retreat(decay, C, d_y, d_state)
    d_write, d_g = _over_states(B, d_h), d_h * kept

    by_token = jax.lax.collapse(jax.lax.collapse(d_g * dt[:, :, None], 2), 0, 2)
    d_A += dot(np.ones(len(by_token), np.float32), by_token).reshape(d_A.shape)
    gradients = (
        d_write * dt,
        d_write * x + _over_states(jnp.ones_like(B), d_g * carried[1][None, None]),
        _over_channels(d_h, dt * x),
        _over_channels(kept, d_y) + row_sums(d_y * dt * x)[..., None] * B,
    )
    d_block = [d.swapaxes(0, 1).astype(a.dtype) for d, a in zip(gradients, block, strict=False)]
    return (d_state, d_A), (*d_block, *map(jnp.zeros_like, block[4:]))


def _outer(by_state: Array, by_channel: Array) -> Array:
    return by_state[..., None] * by_channel[..., None, :]


def _over_states(weights: Float[Array, "... N"], h: Float[Array, "... N D"]) -> Array:
    return dot(weights[..., None, :], h)[..., 0, :]


def _over_channels(h: Float[Array, "... N D"], weights: Float[Array, "... D"]) -> Array:
    return dot(h, weights[..., None])[..., 0]
