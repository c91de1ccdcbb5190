"""The algebra of `ssd` on a run of chunks: the delta rule's, with nothing to erase or invert.

With entering state S, running gate sum G and D[i,j] = exp(G[i] - G[j]) for i ≥ j:

    Y  = exp(G) C S + (C Bᵀ ⊙ D) diag(dt) X
    S' = exp(G[last]) S + Bᵀ diag(dt exp(G[last] - G)) X

A group's heads lie side by side in S, so that one product serves them all. Axis letters: J heads
of a group, and `...` for chunks, rows and groups.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.xla import layouts
from pallas_kernels.xla.carries import Carry
from pallas_kernels.xla.decays import decays, gate_gradient
from pallas_kernels.xla.products import dot, row_sums, transposed
from pallas_kernels.xla.triangular import strictly_lower

State = Float[Array, "... N J P"]


class Tokens(NamedTuple):
    x: Float[Array, "... C J P"]
    dt: Float[Array, "... J C"]
    g: Float[Array, "... J C"]
    B: Float[Array, "... C N"]
    C: Float[Array, "... C N"]

    @classmethod
    def of(cls, chunks: int, arrays: tuple[Array, ...]) -> Self:
        x, dt, g, B, C = (a.astype(jnp.float32) for a in arrays)
        x, dt, g = (split_heads(a, B.shape[2], chunks) for a in (x, dt, g))
        return cls(x, dt.mT, g.mT, *(layouts.split_chunks(a, chunks) for a in (B, C)))


class Mixing(NamedTuple):
    decay: Float[Array, "... J C C"]  # D
    entry: Float[Array, "... C J 1"]  # exp(G)
    scores: Float[Array, "... 1 C C"]  # C Bᵀ

    @classmethod
    def of(cls, tokens: Tokens) -> Self:
        decay, entry = decays(tokens.g)
        return cls(decay, _by_head(entry), dot(tokens.C, tokens.B.mT)[..., None, :, :])

    @property
    def exit(self) -> Float[Array, "... J C"]:
        return self.decay[..., -1, :]

    @property
    def through(self) -> Float[Array, "... 1 J 1"]:
        return self.entry[..., -1:, :, :]


class Saved(NamedTuple):
    mixing: Mixing
    entering: State
    recalled: Float[Array, "... C J P"]  # C S


def split_heads(x: Float[Array, "B T H ..."], groups: int, chunks: int) -> Array:
    return layouts.split_chunks(x.reshape(*x.shape[:2], groups, -1, *x.shape[3:]), chunks)


def grouped(state: Float[Array, "B H P N"], groups: int) -> State:
    return jnp.moveaxis(state.reshape(len(state), groups, -1, *state.shape[2:]), -1, 2)


def ungrouped(state: State) -> Float[Array, "B H P N"]:
    return jax.lax.collapse(jnp.moveaxis(state, 2, -1), 1, 3)


def forward(carry: Carry, state: State, tokens: Tokens) -> tuple[tuple[State, Array], Saved]:
    x, dt, _, B, C = tokens
    mixing = Mixing.of(tokens)
    writes = _to_all_heads(transposed(B), (dt * mixing.exit).mT[..., None] * x)
    entering, state = carry(mixing.through, writes, state)
    recalled = _to_all_heads(C, entering)
    within = dot(mixing.scores * mixing.decay * dt[..., None, :], _by_head(x))
    y = layouts.join_chunks(mixing.entry * recalled + _by_head(within))
    return (state, jax.lax.collapse(y, 2, 4)), Saved(mixing, entering, recalled)


def backward(
    carry: Carry, tokens: Tokens, saved: Saved, d_state: State, d_y: Array
) -> tuple[State, Tokens]:
    (x, dt, _, B, C), (mixing, entering, recalled) = tokens, saved
    d_recalled = mixing.entry * d_y
    d_entering = _to_all_heads(transposed(C), d_recalled)
    d_next, d_state = carry(mixing.through, d_entering, d_state, reverse=True)

    written, d_written = (dt * mixing.exit).mT[..., None], _to_all_heads(B, d_next)
    weights = mixing.decay * dt[..., None, :]
    d_mixed = dot(_by_head(d_y), _by_head(x).mT)
    d_x = written * d_written + _by_head(dot(transposed(mixing.scores * weights), _by_head(d_y)))
    d_scores = jnp.sum(d_mixed * weights, axis=-3)
    d_B = _over_heads(written * x, d_next) + dot(transposed(d_scores), C)
    d_C = _over_heads(d_recalled, entering) + dot(d_scores, B)

    d_exits = mixing.exit * row_sums(d_written * x).mT
    d_pairs = d_mixed * mixing.scores * mixing.decay
    d_g = gate_gradient(
        pairs=strictly_lower(d_pairs * dt[..., None, :]),
        entries=row_sums(d_recalled * recalled).mT,
        exits=dt * d_exits,
        through=mixing.through[..., 0, :, 0] * jnp.sum(row_sums(entering * d_next), axis=-2),
    )
    return d_state, Tokens(d_x, d_exits + jnp.sum(d_pairs, axis=-2), d_g, d_B, d_C)


def _by_head(x: Array) -> Array:
    """Swaps the axes of tokens and heads, either way."""
    return x.swapaxes(-3, -2)


def _to_all_heads(left: Float[Array, "... a b"], right: Float[Array, "... b J P"]) -> Array:
    return dot(left, jax.lax.collapse(right, -2)).reshape(*left.shape[:-1], *right.shape[-2:])


def _over_heads(left: Float[Array, "... C J P"], state: State) -> Float[Array, "... C N"]:
    # Turned round, since the state is the larger one to transpose.
    return dot(jax.lax.collapse(state, -2), jax.lax.collapse(left, -2).mT).mT
