"""`matrix_scan` as a parallel scan over tokens."""

import jax
from jaxtyping import Array

from pallas_kernels.xla.products import dot


def matrix_scan(A: Array, b: Array, state: Array) -> tuple[Array, Array]:
    h = affine_scan(A, b[..., None], state[..., None], axis=1)[..., 0]
    return h, h[:, -1]


def affine_scan(transitions: Array, writes: Array, state: Array, axis: int) -> Array:
    """The state after each of the maps `S -> M S + E` along `axis`."""
    first = (slice(None),) * axis + (0,)
    writes = writes.at[first].add(dot(transitions[first], state))
    return jax.lax.associative_scan(_compose, (transitions, writes), axis=axis)[1]


def _compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    transition, write = (dot(later[0], x) for x in earlier)
    return transition, write + later[1]
