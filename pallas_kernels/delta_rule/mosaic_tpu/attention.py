"""Linear attention with decay on one chunk, and its gradient: the algebra that every rule shares.

A rule decides what the tokens write, U. With S the entering state, G the running sum of g, and
D[i, j] = exp(G[i] - G[j]) for i >= j:

    O  = read * (exp(G) * Q S + (Q Kᵀ ⊙ D) U)
    S' = exp(G[last]) S + Kᵀ (exp(G[last] - G) * U)

Q Kᵀ is formed once for each key head, and most products with S once for each bundle.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_rule.mosaic_tpu.bundles import Bundles
from pallas_kernels.delta_rule.mosaic_tpu.rule import Tokens
from pallas_kernels.delta_rule.mosaic_tpu.tiles import (
    Parts,
    as_row,
    column_sums,
    indices,
    masked,
    matmul,
    repeated,
    rounded,
    row_sums,
    split,
    summed,
    transposed,
)


class Spans(NamedTuple):
    """Each head's gradients of the log decays, by where a decay starts and ends."""

    between_tokens: Array
    from_entry: Array
    to_exit: Array
    entry_to_exit: Array


class Gradients(NamedTuple):
    q: Array
    k: Array
    updates: Array
    state: Array
    spans: Spans


class Attention:
    """The decays and weights of a chunk.

    Args:
      tokens: as tiles.
      read: a factor of the outputs: a number, or a column for each head.
      to_parts: `split` or `rounded`, for the operands whose precision depends on the rule. Those
        that feed the carried state or a gate's gradient are always split.
    """

    def __init__(
        self, tokens: Tokens[Array], *, read: Array | float, to_parts: Callable[[Array], Parts]
    ) -> None:
        self.q, self.k, v, g, _ = tokens
        self.read, self.to_parts, self.heads = read, to_parts, len(g)
        count, length, width = v.shape
        self.bundles = Bundles(count, self.heads // count, width)
        self.row, self.column = row, column = indices((self.heads, length, length))

        log_decay = row_sums(masked(row >= column, g))
        log_ratio = log_decay - as_row(log_decay)
        self.decay = jnp.exp(jnp.where(row >= column, log_ratio, -jnp.inf))
        self.entry_decay = jnp.exp(log_decay)
        self.exit_decay = self.bundles.joined(jnp.exp(row_sums(masked(row < column, g))))
        # A row as wide as the state: Mosaic broadcasts along one tiled axis at a time.
        is_last = indices(v.shape)[0] == length - 1
        self.total_decay = column_sums(masked(is_last, self.bundles.joined(self.entry_decay)))

        qk = matmul(rounded(self.q), rounded(self.k), transpose_right=True)
        self.weights = self._for_heads(qk) * self.decay

    def forward(self, state: Array, updates: Array) -> tuple[Array, Array]:
        """Returns the outputs and the state that leaves the chunk."""
        joined, to_parts = self.bundles.joined, self.to_parts
        from_state = matmul(self._for_bundles(self.q), to_parts(state))
        from_chunk = matmul(to_parts(self.weights), self._parts_for_heads(to_parts(updates)))
        o = joined(self.read * self.entry_decay) * from_state + joined(self.read * from_chunk)
        written = matmul(self._for_bundles(transposed(self.k)), split(self.exit_decay * updates))
        return o, self.total_decay * state + written

    def backward(self, state: Array, updates: Array, d_o: Array, d_exit_state: Array) -> Gradients:
        """Returns the gradients, with U held as an input."""
        q, k, bundles, key_heads = self.q, self.k, self.bundles, len(self.k)
        d_exit_parts = split(d_exit_state)

        # Back to U.
        d_via_exit = self.exit_decay * matmul(self._for_bundles(k), d_exit_parts)
        d_via_outputs = matmul(
            self.to_parts(transposed(self.read * self.weights)), self._parts_for_heads(rounded(d_o))
        )
        d_updates = d_via_exit + bundles.joined(d_via_outputs)
        to_exit = bundles.row_sums(d_via_exit * updates)

        # Back to the entering state.
        d_o, read_entry = d_o.astype(jnp.float32), self.read * self.entry_decay
        d_kept = self.total_decay * d_exit_state
        d_qs = bundles.joined(read_entry) * d_o
        d_state = d_kept + matmul(self._for_bundles(transposed(q)), split(d_qs))
        entry_to_exit = bundles.row_sums(d_kept * state)

        # Back to Q and K: through the states, and then through Q Kᵀ.
        own_d_o = rounded(bundles.separated(d_o))
        d_q = read_entry * matmul(
            own_d_o, self._parts_for_heads(split(state)), transpose_right=True
        )
        from_entry = row_sums(d_q * self._for_heads(q).astype(jnp.float32))
        d_k = matmul(rounded(self.exit_decay * updates), d_exit_parts[:1], transpose_right=True)
        d_q, d_k = summed(d_q, key_heads), summed(d_k, key_heads)

        d_weights = self.read * matmul(
            own_d_o, self._parts_for_heads(split(updates)), transpose_right=True
        )
        d_qk = summed(d_weights * self.decay, key_heads)
        d_q += matmul(self.to_parts(d_qk), rounded(k))
        d_k += matmul(rounded(transposed(d_qk)), rounded(q))

        spans = Spans(d_weights * self.weights, from_entry, to_exit, entry_to_exit)
        return Gradients(d_q, d_k, d_updates, d_state, spans)

    def gate_gradient(self, spans: Spans) -> Array:
        """Sums, for each gate, the gradients of the log decays that span it.

        Going through the gradient of G would add and then subtract terms that do not span the
        gate, and under strong decay their rounding error dwarfs the answer.
        """
        between_tokens, from_entry, to_exit, entry_to_exit = spans
        is_before = self.row < self.column
        from_earlier = matmul(split(between_tokens), rounded(is_before.astype(jnp.float32)))
        spans_some = column_sums(jnp.where(is_before, to_exit, from_earlier + from_entry))
        spans_all = jnp.broadcast_to(entry_to_exit, (*entry_to_exit.shape[:2], is_before.shape[2]))
        return spans_some + column_sums(spans_all)

    def _for_heads(self, x: Array) -> Array:
        return repeated(x, self.heads)

    def _parts_for_heads(self, parts: Parts) -> Parts:
        return tuple(map(self._for_heads, parts))

    def _for_bundles(self, keys: Array) -> Parts:
        return (repeated(keys.astype(jnp.bfloat16), self.bundles.count),)
