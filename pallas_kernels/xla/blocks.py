"""The outer loop of the chunked forms, with its backward pass.

It takes a block of tokens at a time, straight from the caller's layout, so that what a block
expands to stays small.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.xla.layouts import pad_time
from pallas_kernels.xla.schedules import Schedule

Arrays = tuple[Array, ...]


class Passes(NamedTuple):
    """What happens to one block.

    Attributes:
      forward: `(state, block) -> (state, output), saved`.
      backward: `(block, saved, (d_state, d_output)) -> d_state, d_block`.
    """

    forward: Callable[[Any, Arrays], tuple[tuple[Any, Array], Any]]
    backward: Callable[[Arrays, Any, tuple[Any, Array]], tuple[Any, Arrays]]


def scan(
    passes: Callable[[int], Passes], schedule: Schedule, state: Any, arrays: Arrays, like: Array
) -> tuple[Array, Any]:
    """The output, which is shaped as `like`, and the last state.

    `passes` is given the number of chunks in a block. An array may have several steps for each
    token of the output.
    """
    length = like.shape[1]
    blocks, chunks = schedule.cut(length)
    padded = blocks * chunks * schedule.chunk_size
    arrays = tuple(pad_time(x, x.shape[1] // length * padded) for x in arrays)
    blank = jnp.zeros_like(like, shape=(len(like), padded, *like.shape[2:]))
    state, output = _scan(passes(chunks), blocks, state, arrays, blank)
    return output[:, :length], state


def in_turn(state: Array, steps: Any, reverse: bool = False) -> tuple[Array, Any]:
    """`steps` is a callable pytree with a leading axis of chunks. Each takes the state in turn."""
    return jax.lax.scan(lambda state, step: step(state), state, steps, reverse=reverse)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(passes: Passes, blocks: int, state: Any, arrays: Arrays, blank: Array) -> Any:
    return _forward(passes, blocks, state, arrays, blank)[0]


def _forward(passes: Passes, blocks: int, state: Any, arrays: Arrays, blank: Array) -> Any:
    def step(carry: tuple[Any, Array], index: Array) -> Any:
        state, outputs = carry
        (state, output), saved = passes.forward(state, _take(arrays, blocks, index))
        return (state, _put(outputs, output.astype(outputs.dtype), index)), saved

    results, saved = jax.lax.scan(step, (state, blank), jnp.arange(blocks))
    return results, (arrays, saved)


def _backward(passes: Passes, blocks: int, residuals: Any, cotangents: tuple[Any, Array]) -> Any:
    (arrays, by_block), (d_state, d_outputs) = residuals, cotangents

    def step(carry: tuple[Any, Arrays], given: Any) -> Any:
        (d_state, d_arrays), (index, saved) = carry, given
        block, d_output = _take((arrays, d_outputs), blocks, index)
        d_state, d_block = passes.backward(block, saved, (d_state, d_output.astype(jnp.float32)))
        return (d_state, _put(d_arrays, d_block, index)), None

    start = d_state, tuple(map(jnp.zeros_like, arrays))
    return *jax.lax.scan(step, start, (jnp.arange(blocks), by_block), reverse=True)[0], None


_scan.defvjp(_forward, _backward)


def _take[T](arrays: T, blocks: int, index: Array) -> T:
    def take(x: Array) -> Array:
        size = x.shape[1] // blocks
        return jax.lax.dynamic_slice_in_dim(x, index * size, size, 1, allow_negative_indices=False)

    return jax.tree.map(take, arrays)


def _put[T](arrays: T, block: T, index: Array) -> T:
    def put(x: Array, part: Array) -> Array:
        start = index * part.shape[1]
        return jax.lax.dynamic_update_slice_in_dim(x, part, start, 1, allow_negative_indices=False)

    return jax.tree.map(put, arrays, block)
