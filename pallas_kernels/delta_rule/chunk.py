"""The algebra of one chunk, forward and backward. Leading axes are batch axes.

With entering state S, running gate sum G and D[i,j] = exp(G[i] - G[j]) for i ≥ j:

    T  = inverse of (I + strictly_lower(diag(beta) K Kᵀ ⊙ D))
    U  = T diag(beta) (V - exp(G) K S)
    O  = exp(G) Q S + (Q Kᵀ ⊙ D) U
    S' = exp(G[last]) S + Kᵀ (exp(G[last] - G) U)

A DeltaProduct token takes several steps, and only its last one reads. Q and O then have M rows, one
for each token, and all else has C.

Only `Advance` and `Retreat` must take the chunks in turn. The rest can take many at once.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.xla import layouts
from pallas_kernels.xla.decays import decays, gate_gradient
from pallas_kernels.xla.products import dot, row_sums, stack, transposed, unstack
from pallas_kernels.xla.triangular import invert, keep, strictly_lower


class Tokens(NamedTuple):
    q: Float[Array, "... M K"]
    k: Float[Array, "... C K"]
    v: Float[Array, "... C V"]
    g: Float[Array, "... C"]
    beta: Float[Array, "... C"]


class Mixing(NamedTuple):
    """How a chunk's tokens act on each other; none of it depends on the state."""

    decay: Float[Array, "... C C"]  # D
    entry: Float[Array, "... C 1"]  # exp(G)
    qk: Float[Array, "... M C"]  # Q Kᵀ ⊙ D
    kk: Float[Array, "... C C"]  # strictly_lower(K Kᵀ ⊙ D)
    inverse: Float[Array, "... C C"]  # T

    @property
    def exit(self) -> Float[Array, "... C 1"]:
        return self.decay[..., -1, :, None]

    @property
    def through(self) -> Float[Array, "... 1 1"]:
        return self.entry[..., -1:, :]

    @property
    def read_entry(self) -> Float[Array, "... M 1"]:
        return _at_reads(self.entry, self.qk)


class Writes(NamedTuple):
    """What a chunk does to the state that it meets."""

    state: Float[Array, "... K V"]  # S
    error: Float[Array, "... C V"]  # V - exp(G) K S
    update: Float[Array, "... C V"]  # U


def mix(tokens: Tokens, squared_key_norms: Float[Array, "... C"]) -> Mixing:
    q, k, _, g, beta = tokens
    decay, entry = decays(g)
    qk = dot(q, k.mT) * _at_reads(decay, q)
    # A repeated key repeats one rounding error throughout K Kᵀ, and at beta = 2 that error grows
    # with each token. The diagonal shows its size.
    products = dot(k, k.mT)
    diagonal = jax.lax.stop_gradient(jnp.diagonal(products, axis1=-2, axis2=-1))
    correction = (squared_key_norms - diagonal) / jnp.maximum(diagonal, 1)
    kk = strictly_lower((products + correction[..., None] * products) * decay)
    return Mixing(decay, entry, qk, kk, invert(beta[..., None] * kk))


class Advance(NamedTuple):
    """Carries the state across a chunk."""

    k: Float[Array, "... C K"]
    v: Float[Array, "... C V"]
    entry: Float[Array, "... C 1"]
    solve: Float[Array, "... C C"]
    exit_keys: Float[Array, "... K C"]

    @classmethod
    def of(cls, tokens: Tokens, mixing: Mixing) -> Self:
        solve = mixing.inverse * tokens.beta[..., None, :]
        return cls(tokens.k, tokens.v, mixing.entry, solve, transposed(mixing.exit * tokens.k))

    def __call__(self, state: Float[Array, "... K V"]) -> tuple[Array, Writes]:
        error = self.v - self.entry * dot(self.k, state)
        update = dot(self.solve, error)
        after = self.entry[..., -1:, :] * state + dot(self.exit_keys, update)
        return after, Writes(state, error, update)


def read(tokens: Tokens, mixing: Mixing, writes: Writes) -> Float[Array, "... M V"]:
    return mixing.read_entry * dot(tokens.q, writes.state) + dot(mixing.qk, writes.update)


class WriteGradients(NamedTuple):
    d_next: Float[Array, "... K V"]  # Of S'.
    d_write: Float[Array, "... C V"]  # Of diag(beta) (V - exp(G) K S).


class Retreat(NamedTuple):
    """Carries the state's gradient back across a chunk."""

    k: Float[Array, "... C K"]
    d_o: Float[Array, "... M V"]
    d_read: Float[Array, "... C V"]
    exit: Float[Array, "... C 1"]
    through: Float[Array, "... 1 1"]
    solve: Float[Array, "... C C"]
    readers: Float[Array, "... K M+C"]

    @classmethod
    def of(cls, tokens: Tokens, mixing: Mixing, d_o: Array) -> Self:
        q, k, _, _, beta = tokens
        d_read = dot(transposed(mixing.qk), d_o)
        readers = stack(mixing.read_entry * q, -beta[..., None] * mixing.entry * k)
        solve = transposed(mixing.inverse)
        return cls(k, d_o, d_read, mixing.exit, mixing.through, solve, transposed(readers))

    def __call__(self, d_next: Float[Array, "... K V"]) -> tuple[Array, WriteGradients]:
        d_write = dot(self.solve, self.d_read + self.exit * dot(self.k, d_next))
        d_state = self.through * d_next + dot(self.readers, stack(self.d_o, d_write))
        return d_state, WriteGradients(d_next, d_write)


def token_gradients(
    tokens: Tokens, mixing: Mixing, writes: Writes, d_writes: WriteGradients, d_o: Array
) -> Tokens:
    q, k, _, _, beta = tokens
    (state, error, update), (d_next, d_write) = writes, d_writes
    beta, d_both = beta[..., None], stack(d_o, d_write)

    d_qk, d_system = unstack(dot(d_both, update.mT), q.shape[-2])
    d_system = -strictly_lower(d_system)  # All that passes through the inverse.
    d_beta = row_sums(d_write * error) + row_sums(d_system * mixing.kk)
    d_kk = beta * d_system

    d_q_entry, d_k_entry = unstack(dot(d_both, state.mT), q.shape[-2])
    d_q_entry, d_k_entry = mixing.read_entry * d_q_entry, -beta * mixing.entry * d_k_entry
    d_k_exit = mixing.exit * dot(update, d_next.mT)
    d_q_scores, d_k_scores = d_qk * _at_reads(mixing.decay, q), d_kk * mixing.decay
    d_q = d_q_entry + dot(d_q_scores, k)
    d_k = d_k_entry + d_k_exit + dot(transposed(d_q_scores), q)
    d_k += dot(d_k_scores + transposed(d_k_scores), k)

    token = np.arange(k.shape[-2]) * q.shape[-2] // k.shape[-2]  # No gate parts a token's steps.
    d_g = gate_gradient(
        pairs=keep(token[:, None] > token, _to_steps(d_qk * mixing.qk, k) + d_kk * mixing.kk),
        entries=_to_steps(row_sums(q * d_q_entry)[..., None], k)[..., 0] + row_sums(k * d_k_entry),
        exits=row_sums(k * d_k_exit),
        through=mixing.through[..., 0, 0] * row_sums(jax.lax.collapse(state * d_next, -2)),
    )
    return Tokens(d_q, d_k, beta * d_write, d_g, d_beta)


def _at_reads(x: Float[Array, "... C n"], like: Float[Array, "... M m"]) -> Array:
    factors = x.shape[-2] // like.shape[-2]
    return jax.lax.slice_in_dim(x, factors - 1, None, factors, axis=-2)


def _to_steps(x: Float[Array, "... M n"], like: Float[Array, "... C m"]) -> Array:
    factors = like.shape[-2] // x.shape[-2]
    return layouts.spread(x, factors, factors - 1, axis=x.ndim - 2)
