"""The gated delta rule as a scan over chunks, with its own backward pass.

Within a block of chunks, only the state goes chunk by chunk.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels import devices
from pallas_kernels.delta_rule import chunk, inputs
from pallas_kernels.low_rank import chunk as low_rank_chunk
from pallas_kernels.low_rank import chunked as low_rank
from pallas_kernels.xla import blocks, layouts, schedules
from pallas_kernels.xla.blocks import Arrays
from pallas_kernels.xla.products import scale_rows
from pallas_kernels.xla.schedules import Schedule


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    *,
    scale: float,
    normalize_qk: bool,
    schedule: Schedule | None = None,
) -> tuple[Array, Array]:
    """With fewer queries than keys, each query follows as many steps, as in DeltaProduct."""
    state = inputs.state_or_zeros(initial_state, k, v)
    heads = functools.partial(inputs.float32_heads, scale=scale, normalize_qk=normalize_qk)
    if g.ndim == 4:
        tokens = functools.partial(_as_low_rank, heads)
        return low_rank.scan(tokens, state, (v, q, k, g, beta), schedule)
    schedule = schedule or schedules.for_state(devices.get_platform(), v.shape[1], state.shape)
    length, passes = q.shape[1], functools.partial(_passes, heads, normalize_qk)
    schedule = schedule._replace(chunk_size=max(1, schedule.chunk_size * length // k.shape[1]))
    return blocks.scan(passes, schedule, state, (q, k, v, g, beta), v[:, :length])


def _as_low_rank(
    heads: Callable[..., Arrays], v: Array, q: Array, k: Array, g: Array, beta: Array
) -> low_rank_chunk.Tokens:
    q, k, v = heads(q, k, v)
    return low_rank_chunk.Tokens(q, scale_rows(k * jnp.exp(g), -beta), (k,), scale_rows(v, beta), g)


def _passes(heads: Callable[..., Arrays], normalize_qk: bool, chunks: int) -> blocks.Passes:
    def tokens_of(block: Arrays) -> chunk.Tokens:
        q, k, v, g, beta = (layouts.split_chunks(x, chunks) for x in block)
        q, k, v = heads(q, k, v)
        return chunk.Tokens(q, k, v, g, beta)

    def forward(state: Array, block: Arrays) -> Any:
        tokens = tokens_of(block)
        k = layouts.split_chunks(block[1], chunks)
        norms = inputs.compute_squared_key_norms(k, tokens.v, normalize_qk=normalize_qk)
        mixing = chunk.mix(tokens, norms)
        state, writes = blocks.in_turn(state, chunk.Advance.of(tokens, mixing))
        return (state, layouts.join_chunks(chunk.read(tokens, mixing, writes))), (mixing, writes)

    def backward(block: Arrays, saved: Any, cotangents: tuple[Array, Array]) -> Any:
        (mixing, writes), (d_state, d_o) = saved, cotangents
        tokens, pullback = jax.vjp(tokens_of, block)
        d_o = layouts.split_chunks(d_o, chunks)
        d_state, d_writes = blocks.in_turn(
            d_state, chunk.Retreat.of(tokens, mixing, d_o), reverse=True
        )
        return d_state, *pullback(chunk.token_gradients(tokens, mixing, writes, d_writes, d_o))

    return blocks.Passes(forward, backward)
