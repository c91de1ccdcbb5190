"""`ssd` as a parallel scan: each chunk scales its state, and adds to it."""

import math

from jaxtyping import Array

from pallas_kernels.state_space_dual import chunk
from pallas_kernels.xla import carries, layouts

_CHUNK_SIZE = 32


def ssd(
    x: Array, dt: Array, g: Array, B: Array, C: Array, initial_state: Array | None
) -> tuple[Array, Array]:
    state = layouts.state_or_zeros(initial_state, (len(x), *x.shape[2:], B.shape[-1]), x)
    count = math.ceil(x.shape[1] / _CHUNK_SIZE)
    padded = tuple(layouts.pad_time(a, count * _CHUNK_SIZE) for a in (x, dt, g, B, C))
    tokens = chunk.Tokens.of(count, padded)
    (state, y), _ = chunk.forward(carries.in_parallel, chunk.grouped(state, B.shape[2]), tokens)
    return y[:, : x.shape[1]].astype(x.dtype), chunk.ungrouped(state)
