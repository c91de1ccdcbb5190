"""The loop of every `reference` form.

Their steps use products and sums, and no matmuls, which accelerators would round.
"""

from collections.abc import Callable

import jax
from jaxtyping import Array


def run(
    step: Callable[..., tuple[Array, Array]], state: Array, *arrays: Array
) -> tuple[Array, Array]:
    """The outputs and the last state, of `step(state, *token) -> (state, output)`."""
    tokens = tuple(x.swapaxes(0, 1) for x in arrays)
    body = jax.checkpoint(lambda state, token: step(state, *token))
    state, outputs = jax.lax.scan(body, state, tokens)
    return outputs.swapaxes(0, 1), state
