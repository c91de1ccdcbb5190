"""RNN-SSM (Merrill, Petty and Sabharwal, 2024): a state-space layer with a nonlinear step."""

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
class RNNSSMConfig(MixerConfig):
    """A threshold inside the recurrence, so one layer can run any finite automaton.

    Attributes:
      state_size: the model's width by default.
      activation: `smooth` is tanh. `step` is its limit, 1 above zero and otherwise -1, which is
        exact at any length. Its own gradient is zero, so training uses that of tanh.
    """

    name = "rnn_ssm"
    state_size: Count | None = None
    activation: Literal["smooth", "step"] = "smooth"

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "RNNSSM":
        return RNNSSM(width, self, dtype=dtype, rngs=rngs)

    def traits(self) -> list[str]:
        return [f"nonlinear, {self.activation}", *super().traits()]


class RNNSSM(RecurrentMixer):
    """`h = activation(A h + B x + bias)` and `y = C h + D x`."""

    def __init__(
        self, width: int, config: RNNSSMConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        size = config.state_size or width
        super().__init__(width, (size,))
        self.config = config
        self.input = layers.linear(width, size, use_bias=True, dtype=dtype, rngs=rngs)
        self.conv = ShortConvolution(size, config.conv_size, dtype=dtype, rngs=rngs)
        orthogonal = nnx.initializers.orthogonal()
        self.transition = layers.linear(size, size, init=orthogonal, dtype=jnp.float32, rngs=rngs)
        self.output = layers.linear(size, width, dtype=dtype, rngs=rngs)
        self.skip = nnx.Param(jnp.ones(width, jnp.float32))

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        def step(state: Array, drive: Array) -> tuple[Array, Array]:
            total = self.transition(state) + drive
            state = jnp.tanh(total)
            if self.config.activation == "step":
                state = jnp.where(total > 0, 1, -1) + (state - jax.lax.stop_gradient(state))
            return state, state

        drive, history = self.convolve(self.input(x), memory, layout)
        h, state = self.token_by_token(step, drive, memory, layout)
        y = self.output(h)
        return y + (layers.per_token(self.skip) * x).astype(y.dtype), RecurrentMemory(
            state, history
        )
