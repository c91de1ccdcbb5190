"""The decays within a chunk that has one gate for each token, and the gates' gradient."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.xla.products import dot, row_sums, transposed
from pallas_kernels.xla.triangular import keep


def gate_gradient(*, pairs: Array, entries: Array, exits: Array, through: Array) -> Array:
    """Gate t acts on every path that starts before token t and ends at or after it.

    Paths that cross no gate are left out rather than cancelled: under strong decay their
    rounding error alone would dwarf the gradient.
    """
    ends = entries + row_sums(pairs - transposed(pairs))
    from_here_on = np.tri(ends.shape[-1], dtype=np.float32)
    return through[..., None] + dot(ends, from_here_on) + dot(exits, 1 - from_here_on)


def decays(g: Float[Array, "... C"]) -> tuple[Float[Array, "... C C"], Float[Array, "... C 1"]]:
    """D and exp(G), from sums over just the gates between two tokens.

    A difference of running sums would lose every small gate that follows a huge one.
    """
    size = g.shape[-1]
    token, start, end = np.ogrid[:size, :size, :size]
    between = ((start < token) & (token <= end)).swapaxes(1, 2).reshape(size, -1)
    sums = dot(g, between.astype(np.float32))
    entry = dot(g, np.tri(size, dtype=np.float32).T)
    decay = keep(np.tri(size), jnp.exp(sums.reshape(*g.shape, size)))
    return decay, jnp.exp(entry)[..., None]
