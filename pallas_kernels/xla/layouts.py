"""Moves between the callers' `[B,T,...]` and chunks of tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from pallas_kernels.manual_axes import vary_like


def state_or_zeros(initial_state: Array | None, shape: tuple[int, ...], like: Array) -> Array:
    """The float32 state. Under `shard_map` it varies as `like` does."""
    if initial_state is None:
        return vary_like(jnp.zeros(shape, jnp.float32), like)
    return initial_state.astype(jnp.float32)


def pad_time(x: Array, length: int) -> Array:
    """A token of zeros leaves the state as it is."""
    return jnp.pad(x, [(0, 0), (0, length - x.shape[1])] + [(0, 0)] * (x.ndim - 2))


def split_chunks(x: Shaped[Array, "B T H ..."], count: int) -> Shaped[Array, "chunks B H C ..."]:
    batch, _, *rest = x.shape
    return jnp.moveaxis(x.reshape(batch, count, -1, *rest), (1, 3), (0, 2))


def join_chunks(x: Shaped[Array, "chunks B H C ..."]) -> Shaped[Array, "B T H ..."]:
    _, batch, heads, _, *rest = x.shape
    return jnp.moveaxis(x, (0, 2), (1, 3)).reshape(batch, -1, heads, *rest)


def spread(x: Array, steps: int, step: int, axis: int = 1) -> Array:
    """Gives each token `steps` places along `axis`. All but place `step` are zero."""
    gaps = [(0, 0, 0)] * x.ndim
    gaps[axis] = step, steps - 1 - step, steps - 1
    return jax.lax.pad(x, jnp.zeros_like(x, shape=()), gaps)
