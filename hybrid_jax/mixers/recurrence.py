"""What the recurrent mixers share: a state of fixed size, and ways to carry it along a row."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from hybrid_jax import parallel
from hybrid_jax.mixers.base import Mixer
from hybrid_jax.mixers.convolution import ShortConvolution
from hybrid_jax.mixers.layout import Layout, where_rows
from pallas_kernels import devices
from pallas_kernels.manual_axes import vary_like
from pallas_kernels.xla.layouts import pad_time

_INITIAL_STEP_RANGE = (1e-3, 1e-1)
_CPU_PIECE, _ACCELERATOR_PIECE = 2**21, 2**26  # Elements to which a piece's tokens expand.
_SHORTEST_PIECE = 16


class RecurrentMemory(NamedTuple):
    state: Array
    history: Any  # Of the convolution.


class RecurrentMixer(Mixer):
    """A subclass sets `conv`, and gives the shape of one row's state.

    Attributes:
      state_axes: what a transition does along each axis of the state, for finding its eigenvalues:
        `m` mixes the entries, `d` differs between them, and `=` is the same. By default, all mix.
    """

    conv: ShortConvolution
    state_axes: ClassVar[str | None] = None

    def __init__(
        self, width: int, state_shape: tuple[int, ...], state_dtype: DTypeLike = jnp.float32
    ) -> None:
        super().__init__(width)
        self.state_shape, self.state_dtype = state_shape, state_dtype

    def init_memory(self, batch_size: int, max_length: int) -> RecurrentMemory:
        state = jnp.zeros((batch_size, *self.state_shape), self.state_dtype)
        return RecurrentMemory(state, self.conv.init_history(batch_size))

    def convolve(
        self, x: Array, memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, Any]:
        return self.conv(x, memory.history if memory else None, layout)

    def carried(self, memory: RecurrentMemory | None, layout: Layout) -> dict[str, Any]:
        """The arguments that make an op go on from `memory`."""
        state = layout.continued(memory.state) if memory else None
        return {"initial_state": state, "segment_ids": layout.segment_ids}

    def in_pieces(
        self,
        run: Callable[..., tuple[Array, Array]],
        arrays: tuple[Array, ...],
        memory: RecurrentMemory | None,
        layout: Layout,
        token_elements: int,
    ) -> tuple[Array, Array]:
        """`run(*arrays, initial_state=, segment_ids=)`, where each token expands to many elements.

        A long row goes piece by piece, and the backward pass expands each piece again.
        """
        batch, length = layout.real.shape
        capacity = _CPU_PIECE if devices.get_platform() == "cpu" else _ACCELERATOR_PIECE
        count = math.ceil(length / max(_SHORTEST_PIECE, capacity // (batch * token_elements)))
        if count == 1 or parallel.axes().time:
            return run(*arrays, **self.carried(memory, layout))

        def split(x: Array) -> Array:
            x = pad_time(x, count * math.ceil(length / count))
            return x.reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1)

        @jax.checkpoint
        def step(state: Array, piece: tuple[Array, ...]) -> tuple[Array, Array]:
            opens, real, document, *arrays = piece
            ids = jnp.where(real, document, -1) if layout.segmented or length % count else None
            state = where_rows(opens[:, 0], 0, state)
            return run(*arrays, initial_state=state, segment_ids=ids)[::-1]

        pieces = tuple(map(split, (layout.opens, layout.real, layout.document_start, *arrays)))
        state, y = jax.lax.scan(step, self._get_initial_carry(memory, batch, pieces), pieces)
        return jax.lax.collapse(y.swapaxes(0, 1), 1, 3)[:, :length], state

    def token_by_token(
        self,
        step: Callable[[Array, Array], tuple[Array, Array]],
        x: Array,
        memory: RecurrentMemory | None,
        layout: Layout,
    ) -> tuple[Array, Array]:
        """The outputs and the last state of any `step(state, token) -> (state, output)`."""

        def within_segments(before: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
            x, opens, real = token
            if not layout.segmented:
                return step(before, x)
            state, y = step(where_rows(opens, 0, before), x)
            return where_rows(real, state, before), y

        tokens = x.swapaxes(0, 1), layout.opens.T, layout.real.T
        carry = self._get_initial_carry(memory, len(x), tokens)
        state, y = jax.lax.scan(within_segments, carry, tokens)
        return y.swapaxes(0, 1), state

    def _get_initial_carry(
        self, memory: RecurrentMemory | None, batch_size: int, inputs: Any
    ) -> Array:
        """Under `shard_map`, it must vary over every mesh axis that a step's result does."""
        return vary_like((memory or self.init_memory(batch_size, 0)).state, (inputs, self))


def initial_steps(uniform: Array) -> Array:
    """Step sizes whose logs are uniform from 0.001 to 0.1, as S4 and its heirs start."""
    low, high = map(math.log, _INITIAL_STEP_RANGE)
    return jnp.exp(low + uniform * (high - low))


def step_bias(uniform: Array) -> nnx.Param:
    """What softplus maps to `initial_steps`."""
    return nnx.Param(jnp.log(jnp.expm1(initial_steps(uniform))))


def uniform(rngs: nnx.Rngs, *shape: int) -> Array:
    return jax.random.uniform(rngs.params(), shape, jnp.float32)


def eigenvalues(negative: bool) -> str:
    return f"eigenvalues ({-1 if negative else 0}, 1)"


def log_rates(uniform: Array) -> nnx.Param:
    """Of decay rates that are uniform from 1 to 16, as Mamba-2's start."""
    return nnx.Param(jnp.log(1 + 15 * uniform))
