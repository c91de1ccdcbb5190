"""The gated delta rule as a parallel scan: each chunk acts on its state as S -> M S + E."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.delta_rule import chunk, inputs
from pallas_kernels.matrix.associative_scan import affine_scan
from pallas_kernels.xla import layouts

_CHUNK_SIZE = 16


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
) -> tuple[Array, Array]:
    dtype, length = v.dtype, v.shape[1]
    norms = inputs.compute_squared_key_norms(k, v, normalize_qk=normalize_qk)
    q, k, v = inputs.float32_heads(q, k, v, scale=scale, normalize_qk=normalize_qk)
    first = inputs.state_or_zeros(initial_state, k, v)
    count = math.ceil(length / _CHUNK_SIZE)
    padded = (layouts.pad_time(x, count * _CHUNK_SIZE) for x in (q, k, v, g, beta, norms))
    *arrays, norms = (layouts.split_chunks(x, count) for x in padded)
    tokens = chunk.Tokens(*arrays)
    mixing = chunk.mix(tokens, norms)
    advance = chunk.Advance.of(tokens, mixing)

    after = affine_scan(*_summarise(advance), first, axis=0)
    o = chunk.read(tokens, mixing, advance(jnp.concatenate([first[None], after[:-1]]))[1])
    return layouts.join_chunks(o)[:, :length].astype(dtype), after[-1]


def _summarise(advance: chunk.Advance) -> tuple[Array, Array]:
    """M is what a chunk with no values does to the identity; E is what it does to zero."""
    *leading, _, key_size = advance.k.shape
    identity = jnp.broadcast_to(
        jnp.eye(key_size, dtype=jnp.float32), (*leading, key_size, key_size)
    )
    zero = jnp.zeros((*leading, key_size, advance.v.shape[-1]), jnp.float32)
    transition, _ = advance._replace(v=jnp.zeros_like(advance.k))(identity)
    write, _ = advance(zero)
    return transition, write
