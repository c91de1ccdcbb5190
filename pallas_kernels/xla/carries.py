"""Two ways to run `h -> factor h + write` along the first axis, elementwise.

Each returns the `h` that every step met, and the last one.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array


class Carry(Protocol):
    def __call__(
        self, factors: Array, writes: Array, state: Array, reverse: bool = False
    ) -> tuple[Array, Array]: ...


def in_turn(
    factors: Array, writes: Array, state: Array, reverse: bool = False
) -> tuple[Array, Array]:
    state, met = jax.lax.scan(
        lambda h, step: (step[0] * h + step[1], h), state, (factors, writes), reverse=reverse
    )
    return met, state


def in_parallel(
    factors: Array, writes: Array, state: Array, reverse: bool = False
) -> tuple[Array, Array]:
    factors, writes = jax.lax.associative_scan(_compose, (factors, writes), reverse=reverse)
    after = factors * state[None] + writes
    if reverse:
        return jnp.concatenate([after[1:], state[None]]), after[0]
    return jnp.concatenate([state[None], after[:-1]]), after[-1]


def for_platform(platform: str) -> Carry:
    """Each step of a loop costs an accelerator a launch."""
    return in_turn if platform == "cpu" else in_parallel


def _compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]
