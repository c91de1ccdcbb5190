"""Flax's Elman and LSTM cells as mixers. They are the controls of state-tracking studies."""

import abc
import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hybrid_jax import layers
from hybrid_jax.mixers.base import MixerConfig
from hybrid_jax.mixers.convolution import ShortConvolution
from hybrid_jax.mixers.layout import Layout
from hybrid_jax.mixers.recurrence import RecurrentMemory, RecurrentMixer
from hybrid_jax.options import Count


@dataclasses.dataclass(frozen=True, kw_only=True)
class CellConfig(MixerConfig):
    """The options of a mixer around a Flax cell.

    Attributes:
      state_size: the model's width by default.
    """

    state_size: Count | None = None

    def traits(self) -> list[str]:
        return ["nonlinear", *super().traits()]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElmanConfig(CellConfig):
    """The simple recurrent network: one matrix and a nonlinearity for each token.

    Attributes:
      activation: the nonlinearity.
    """

    name = "elman"
    activation: Literal["tanh", "relu"] = "tanh"

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "Elman":
        return Elman(width, self, dtype=dtype, rngs=rngs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTMConfig(CellConfig):
    """Long short-term memory: it can run a finite automaton, and also count."""

    name = "lstm"

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "LSTM":
        return LSTM(width, self, dtype=dtype, rngs=rngs)


class _CellMixer(RecurrentMixer):
    """A cell computes in float32, whatever the model's dtype."""

    def __init__(
        self, width: int, config: CellConfig, *parts: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.size = config.state_size or width
        super().__init__(width, (*parts, self.size))
        self.conv = ShortConvolution(width, config.conv_size, dtype=dtype, rngs=rngs)
        self.output = layers.linear(self.size, width, dtype=dtype, rngs=rngs)

    @abc.abstractmethod
    def step(self, state: Array, x: Array) -> tuple[Array, Array]: ...

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        x, history = self.convolve(x, memory, layout)
        with jax.default_matmul_precision("highest"):  # The cells take no precision of their own.
            h, state = self.token_by_token(self.step, x.astype(jnp.float32), memory, layout)
        return self.output(h), RecurrentMemory(state, history)


class Elman(_CellMixer):
    def __init__(
        self, width: int, config: ElmanConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        super().__init__(width, config, dtype=dtype, rngs=rngs)
        activation = getattr(jax.nn, config.activation)
        self.cell = nnx.SimpleCell(width, self.size, activation_fn=activation, rngs=rngs)

    def step(self, state: Array, x: Array) -> tuple[Array, Array]:
        return self.cell(state, x)


class LSTM(_CellMixer):
    def __init__(
        self, width: int, config: LSTMConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        super().__init__(width, config, 2, dtype=dtype, rngs=rngs)
        self.cell = nnx.OptimizedLSTMCell(width, self.size, rngs=rngs)

    def step(self, state: Array, x: Array) -> tuple[Array, Array]:
        parts, h = self.cell((state[:, 0], state[:, 1]), x)
        return jnp.stack(parts, axis=1), h
