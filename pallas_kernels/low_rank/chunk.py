"""The algebra of one chunk with a gate for each channel. Leading axes are batch axes.

Each token reads u = aᵀS from the state before its decay, and then writes b uᵀ + k vᵀ. A token
without k adds its v to u instead, which makes this the delta rule. With R the rows of q and then
of a, W those of b and then of k, and Z those of U and then of V:

    U  = inverse(I - scores[a, b]) (reads[a] S + scores[a, k] V)
    O  = reads[q] S + scores[q] Z
    S' = through S + writesᵀ Z

Only `Advance` and `Retreat` must take the chunks in turn.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.manual_axes import vary_like
from pallas_kernels.xla.products import dot, product, row_sums, stack, transposed, unstack
from pallas_kernels.xla.triangular import invert, keep


class Tokens(NamedTuple):
    q: Float[Array, "... C K"]
    a: Float[Array, "... C K"]
    writers: tuple[Float[Array, "... C K"], ...]  # b, and k if there is one.
    v: Float[Array, "... C V"]
    g: Float[Array, "... C K"]


class Mixing(NamedTuple):
    """How a chunk's tokens act on each other and on a state."""

    scores: Float[Array, "... R W"]
    reads: Float[Array, "... R K"]  # R, decayed from the chunk's start.
    writes: Float[Array, "... W K"]  # W, decayed to its end.
    through: Float[Array, "... K 1"]
    v: Float[Array, "... C V"]


def mix(tokens: Tokens) -> Mixing:
    """The decay between two tokens is split at the edge of the largest aligned block between them.

    Both factors are then at most 1, and all pairs with blocks of one size share a product.
    """
    q, a, writers, v, g = tokens
    size, decay = g.shape[-2], jnp.exp(g)
    readers = q * decay, a
    row, column = np.ogrid[:size, :size]
    halves = [2**level for level in range((size - 1).bit_length())]

    def decayed(vectors: tuple[Array, ...], factors: Array | float) -> Array:
        return stack(*(x * factors for x in vectors))

    def spanning(gates: np.ndarray) -> Array:
        table = jnp.broadcast_to(gates.astype(np.float32), (*g.shape[:-2], size, size))
        return jnp.exp(product(vary_like(table, g), g))

    own = [keep(np.eye(size), row_sums(q * x)[..., None]) for x in writers]
    scores = jnp.pad(jnp.concatenate(own, axis=-1), [(0, 0)] * (g.ndim - 2) + [(0, size), (0, 0)])
    for half in halves:
        later = row // half % 2 == 1
        to_edge = (row // half == column // half) & np.where(later, column < row, column > row)
        factors = spanning(to_edge) if half > 1 else 1.0
        pairs = product(decayed(readers, factors), decayed(writers, factors), False, True)
        scores += keep(
            np.tile(later & (column // half == row // half - 1), (2, len(writers))), pairs
        )

    entry = spanning(column < row)
    through = (entry[..., -1, :] * decay[..., -1, :])[..., None]
    return Mixing(
        scores, decayed(readers, entry), decayed(writers, spanning(column > row)), through, v
    )


def solver(mixing: Mixing) -> Float[Array, "... C C"]:
    size = mixing.v.shape[-2]
    return invert(-mixing.scores[..., size:, :size])


class Writes(NamedTuple):
    state: Float[Array, "... K V"]  # S
    values: Float[Array, "... W V"]  # Z


class Advance(NamedTuple):
    """Carries the state across a chunk, and gives its output."""

    mixing: Mixing
    solve: Float[Array, "... C C"]

    def __call__(self, state: Float[Array, "... K V"]) -> tuple[Array, tuple[Array, Writes]]:
        scores, reads, writes, through, v = self.mixing
        size = v.shape[-2]
        (by_q, by_a), (of_q, of_a) = unstack(dot(reads, state), size), unstack(scores, size)
        if writes.shape[-2] == size:
            values = dot(self.solve, by_a + v)
        else:
            values = stack(dot(self.solve, by_a + dot(of_a[..., size:], v)), v)
        after = through * state + dot(transposed(writes), values)
        return after, (by_q + dot(of_q, values), Writes(state, values))


class Retreat(NamedTuple):
    """Carries the state's gradient back across a chunk, and gives that of its `Mixing`."""

    advance: Advance
    written: Writes
    d_o: Float[Array, "... C V"]

    def __call__(self, d_next: Float[Array, "... K V"]) -> tuple[Array, Mixing]:
        ((scores, reads, writes, through, v), solve), (state, values), d_o = self
        size = v.shape[-2]
        of_q, of_a = unstack(scores, size)
        d_values = dot(transposed(of_q), d_o) + dot(writes, d_next)
        d_v = d_by_a = dot(transposed(solve), d_values[..., :size, :])
        if writes.shape[-2] > size:
            d_v = d_values[..., size:, :] + dot(transposed(of_a[..., size:]), d_by_a)
        d_read = stack(d_o, d_by_a)
        d_mixing = Mixing(
            scores=dot(d_read, values.mT),
            reads=dot(d_read, state.mT),
            writes=dot(values, d_next.mT),
            through=row_sums(state * d_next)[..., None],
            v=d_v,
        )
        return through * d_next + dot(transposed(reads), d_read), d_mixing
