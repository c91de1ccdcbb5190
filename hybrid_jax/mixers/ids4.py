"""Input-dependent S4 (Merrill, Petty and Sabharwal, 2024), also called WFA-SSM."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import pallas_kernels as pk
from hybrid_jax import layers, parallel
from hybrid_jax.mixers.base import MixerConfig
from hybrid_jax.mixers.convolution import ShortConvolution
from hybrid_jax.mixers.layout import Layout
from hybrid_jax.mixers.recurrence import RecurrentMemory, RecurrentMixer
from hybrid_jax.options import Count


@dataclasses.dataclass(frozen=True, kw_only=True)
class IDS4Config(MixerConfig):
    """Each token chooses a full transition matrix, so one layer can run any finite automaton.

    Attributes:
      heads: states that run side by side. The paper has one.
      state_size: of each.
      bounded: a column whose absolute sum passes 1 is scaled down to it, so that no product of
        transitions can overflow. An automaton's matrices pass unchanged. The paper has no bound.
    """

    name = "ids4"
    heads: Count = 1
    state_size: Count = 16
    bounded: bool = True

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "IDS4":
        return IDS4(width, self, dtype=dtype, rngs=rngs)

    def traits(self) -> list[str]:
        return [f"{'bounded' if self.bounded else 'unbounded'} matrices", *super().traits()]


class IDS4(RecurrentMixer):
    """`h = A(x) h + B x` and `y = C h + D x`, where A is affine in x and starts near identity."""

    state_axes = "dm"

    def __init__(
        self, width: int, config: IDS4Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        heads, size = config.heads, config.state_size
        super().__init__(width, (heads, size))
        self.config = config
        self.conv = ShortConvolution(width, config.conv_size, dtype=dtype, rngs=rngs)
        # Errors in a transition multiply along the row.
        small = nnx.initializers.variance_scaling(0.01 / size, "fan_in", "normal")
        self.transition = layers.linear(
            width, heads * size**2, use_bias=True, init=small, dtype=jnp.float32, rngs=rngs
        )
        self.transition.bias = nnx.Param(jnp.tile(jnp.eye(size, dtype=jnp.float32).ravel(), heads))
        self.input = layers.linear(width, heads * size, dtype=dtype, rngs=rngs)
        self.output = layers.linear(heads * size, width, dtype=dtype, rngs=rngs)
        self.skip = nnx.Param(jnp.ones(width, jnp.float32))

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        heads, size = self.state_shape

        def run(u: Array, **options: Any) -> tuple[Array, Array]:
            A = layers.split_heads(self.transition(u), heads, size)
            if self.config.bounded:
                A /= jnp.maximum(1, jnp.sum(jnp.abs(A), axis=-2, keepdims=True))
            return parallel.on_shards(pk.matrix_scan)(
                A, layers.split_heads(self.input(u), heads), **options
            )

        u, history = self.convolve(x, memory, layout)
        h, state = self.in_pieces(run, (u,), memory, layout, heads * size**2)
        y = self.output(layers.join_heads(h))
        return y + (layers.per_token(self.skip) * u).astype(y.dtype), RecurrentMemory(
            state, history
        )
