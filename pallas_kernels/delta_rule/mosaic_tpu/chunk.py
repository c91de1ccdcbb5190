"""The gated delta rule on one chunk, and its gradient, as functions of VMEM tiles.

In the notation of `attention.py`, which does the rest, the tokens write

    U = T (write * V - erase * exp(G) * K S)
    T = inverse of (I + erase * strictly_lower(K Kᵀ ⊙ D))

Q and K are the raw inputs, so they are exact matmul operands. Their normalisers go into the
float32 columns write = beta / |k|, erase = beta / |k|² and read = scale / |q|.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.delta_rule.inputs import NORM_EPSILON
from pallas_kernels.delta_rule.mosaic_tpu.attention import Attention
from pallas_kernels.delta_rule.mosaic_tpu.rule import Tokens
from pallas_kernels.delta_rule.mosaic_tpu.tiles import (
    as_column,
    as_row,
    masked,
    matmul,
    repeated,
    rounded,
    row_sums,
    split,
    summed,
    transposed,
)
from pallas_kernels.delta_rule.mosaic_tpu.triangular import invert_unit_lower, solve_unit_triangular


class DeltaChunk:
    """A `rule.Chunk` whose bundles are single heads, each with its own copy of its q and k."""

    def __init__(self, tokens: Tokens[Array], *, scale: float, normalize_qk: bool) -> None:
        self.v, self.key_heads, self.normalize_qk = tokens.v, len(tokens.k), normalize_qk
        self.q, self.k = repeated(tokens.q, len(self.v)), repeated(tokens.k, len(self.v))
        self.q_normalizer, self.k_normalizer = self._normalizer(self.q), self._normalizer(self.k)
        self.write = as_column(tokens.beta) * self.k_normalizer
        self.erase = self.write * self.k_normalizer

        self.attention = attention = Attention(
            tokens._replace(q=self.q, k=self.k), read=scale * self.q_normalizer, to_parts=split
        )
        kk = matmul(rounded(self.k), rounded(self.k), transpose_right=True)
        self.overlap = masked(attention.row > attention.column, kk * attention.decay)
        self.system = self.erase * self.overlap

    def inverse(self) -> Array:
        """Returns T."""
        return invert_unit_lower(self.system)

    def forward(self, state: Array, inverse: Array | None) -> tuple[Array, Array]:
        assert inverse is not None
        _, updates = self._solve(state, inverse)
        return self.attention.forward(state, updates)

    def backward(
        self, state: Array, inverse: Array | None, d_o: Array, d_exit_state: Array
    ) -> tuple[Tokens[Array], Array]:
        """Operands are split wherever the result feeds the state or a sum that cancels."""
        assert inverse is not None
        q, k, attention = self.q, self.k, self.attention
        recalled, updates = self._solve(state, inverse)
        d_q, d_k, d_updates, d_state, spans = attention.backward(state, updates, d_o, d_exit_state)

        # Through the solve to the bracket that T multiplies, and from there to K S.
        d_bracket = solve_unit_triangular(transposed(self.system), transposed(inverse), d_updates)
        d_ks = -self.erase * attention.entry_decay * d_bracket
        d_state += matmul(rounded(transposed(k)), split(d_ks))
        d_k += matmul(rounded(d_ks), rounded(state), transpose_right=True)

        # Back to K Kᵀ. The gradient through the inverse is one outer product.
        d_system = -matmul(split(d_bracket), split(updates), transpose_right=True)
        d_kk = masked(attention.row > attention.column, self.erase * d_system * attention.decay)
        d_k += matmul(rounded(d_kk + transposed(d_kk)), rounded(k))

        d_write = row_sums(d_bracket * self.v.astype(jnp.float32))
        d_erase_via_state = -row_sums(d_bracket * recalled)
        d_erase = d_erase_via_state + row_sums(d_system * self.overlap)
        spans = spans._replace(
            between_tokens=spans.between_tokens + d_system * self.system,
            from_entry=spans.from_entry + self.erase * d_erase_via_state,
        )
        d_tokens = Tokens(
            q=summed(self._through_normalizer(d_q, q, self.q_normalizer), self.key_heads),
            k=summed(self._through_normalizer(d_k, k, self.k_normalizer), self.key_heads),
            v=self.write * d_bracket,
            g=attention.gate_gradient(spans),
            beta=as_row(self.k_normalizer * (d_write + self.k_normalizer * d_erase)),
        )
        return d_tokens, d_state

    def _solve(self, state: Array, inverse: Array) -> tuple[Array, Array]:
        """Returns what the keys recall from the entering state, exp(G) * K S, and U."""
        recalled = self.attention.entry_decay * matmul(rounded(self.k), split(state))
        bracket = self.write * self.v.astype(jnp.float32) - self.erase * recalled
        return recalled, solve_unit_triangular(self.system, inverse, bracket)

    def _normalizer(self, x: Array) -> Array | float:
        if not self.normalize_qk:
            return 1.0
        return lax.rsqrt(row_sums(jnp.square(x.astype(jnp.float32))) + NORM_EPSILON)

    def _through_normalizer(self, d_x: Array, x: Array, normalizer: Array | float) -> Array:
        """Completes a gradient that held the normaliser fixed."""
        if not self.normalize_qk:
            return d_x
        unit = normalizer * x.astype(jnp.float32)
        return d_x - unit * row_sums(unit * d_x)
