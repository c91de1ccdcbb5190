"""`diagonal_scan` as a loop over the tokens of all chunks side by side.

A row is cut only as far as it takes to fill the device, since chunks need a pass of their own to
find the states that enter them. The backward pass is the same recurrence in reverse.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from pallas_kernels import devices
from pallas_kernels.xla import carries, layouts

_ACCELERATOR_STEP = 2**22  # Elements that a step should have, to pay for starting it.
_SHORTEST_CHUNK = 8

_Chunks = Inexact[Array, "B chunks C ..."]


def chunks_for(platform: str, length: int, step_size: int) -> int:
    wanted = _ACCELERATOR_STEP // step_size
    if platform == "cpu" or wanted < 4:  # Fewer do not make up for the extra pass.
        return 1
    return min(wanted, math.ceil(length / _SHORTEST_CHUNK))


def diagonal_scan(a: Array, b: Array, state: Array) -> tuple[Array, Array]:
    batch, length, *channels = a.shape
    chunks = chunks_for(devices.get_platform(), length, state.size)
    size = math.ceil(length / chunks)
    split = (layouts.pad_time(x, chunks * size).reshape(batch, chunks, size, -1) for x in (a, b))
    h = _states(*split, state.reshape(batch, -1)).reshape(batch, -1, *channels)
    return h[:, :length], h[:, length - 1]


@jax.custom_vjp
def _states(a: _Chunks, b: _Chunks, state: Array) -> _Chunks:
    return _forward(a, b, state)[0]


def _forward(a: _Chunks, b: _Chunks, state: Array) -> tuple[_Chunks, Any]:
    def step(h: Array, at: Callable[[Array], Array]) -> tuple[Array, Array]:
        h = at(a) * h + at(b)
        return h, h

    h, _ = _run(step, a, state, reverse=False)
    return h, (a, h, state)


def _backward(saved: Any, d_h: _Chunks) -> tuple[_Chunks, _Chunks, Array]:
    a, h, state = saved

    def step(d_next: Array, at: Callable[[Array], Array]) -> tuple[Array, Array]:
        d_b = d_next + at(d_h)
        return at(a) * d_b, d_b

    d_b, d_state = _run(step, a, jnp.zeros_like(state), reverse=True)
    before = jnp.concatenate([state[:, None], jax.lax.collapse(h, 1, 3)[:, :-1]], axis=1)
    return d_b * before.reshape(h.shape), d_b, d_state


_states.defvjp(_forward, _backward)


def _run(step: Callable[..., Any], a: _Chunks, state: Array, reverse: bool) -> tuple[Array, Array]:
    """The outputs and the last state of `step`, which scales its state by `a` and adds to it."""

    def body(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        at = functools.partial(_at, index)
        h, output = step(carry[0], at)
        return (h, jax.lax.dynamic_update_index_in_dim(carry[1], output, index, 2)), None

    def loop(entering: Array) -> tuple[Array, Array]:
        start = entering, jnp.zeros_like(a)
        return jax.lax.scan(body, start, jnp.arange(a.shape[2]), reverse=reverse)[0]

    entering = state[:, None]
    if a.shape[1] > 1:
        factors, writes = jnp.prod(a, axis=2), loop(jnp.zeros_like(a[:, :, 0]))[0]
        carry = carries.for_platform(devices.get_platform())
        met, _ = carry(factors.swapaxes(0, 1), writes.swapaxes(0, 1), state, reverse)
        entering = met.swapaxes(0, 1)
    leaving, outputs = loop(entering)
    return outputs, leaving[:, 0 if reverse else -1]


def _at(index: Array, x: _Chunks) -> Array:
    return jax.lax.dynamic_index_in_dim(x, index, 2, False, allow_negative_indices=False)
