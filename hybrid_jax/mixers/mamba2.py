"""Mamba-2 (Dao and Gu, 2024)."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import pallas_kernels as pk
from hybrid_jax import layers, parallel
from hybrid_jax.mixers import recurrence
from hybrid_jax.mixers.convolution import ShortConvolution
from hybrid_jax.mixers.layout import Layout
from hybrid_jax.mixers.mamba import PROJECTION_INIT, StateSpaceConfig
from hybrid_jax.mixers.recurrence import RecurrentMemory, RecurrentMixer
from hybrid_jax.options import ConfigError, Count, Positive, added

_USUAL_HEAD_SIZE = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2Config(StateSpaceConfig):
    """Mamba with one decay for each head: a larger state, computed by matrix products.

    Attributes:
      state_size: for each channel.
      heads: a divisor of the channels. By default heads have 64 channels, or the largest
        divisor of 64 that fits.
      groups: sets of heads that share B and C, and are normalised together.
      norm_epsilon: added to the variance in that norm.
    """

    name = "mamba2"
    state_size: Count = 128
    heads: Count | None = None
    groups: Count = 1
    norm_epsilon: Positive = added(1e-5)

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "Mamba2":
        return Mamba2(width, self, dtype=dtype, rngs=rngs)

    def traits(self) -> list[str]:
        return [recurrence.eigenvalues(False), *super().traits()]

    def get_state_shape(self, width: int) -> tuple[int, int, int]:
        """Heads, head size and state size."""
        channels = self.expansion * width
        head_size = math.gcd(math.ceil(channels / self.groups), _USUAL_HEAD_SIZE)
        heads = self.heads or channels // head_size
        if channels % heads or heads % self.groups:
            raise ConfigError(
                f"groups={self.groups} must divide heads={heads}, and that the {channels} channels."
            )
        return heads, channels // heads, self.state_size


class Mamba2(RecurrentMixer):
    state_axes = "d=="

    def __init__(
        self, width: int, config: Mamba2Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        heads, head_size, size = config.get_state_shape(width)
        super().__init__(width, (heads, head_size, size))
        self.config, channels = config, heads * head_size
        linear = functools.partial(
            layers.linear, use_bias=config.use_bias, init=PROJECTION_INIT, dtype=dtype, rngs=rngs
        )

        convolved = channels + 2 * config.groups * size
        self.input, self.output_gate = linear(width, convolved), linear(width, channels)
        self.conv = ShortConvolution(
            convolved, config.conv_size, use_bias=config.conv_bias, dtype=dtype, rngs=rngs
        )
        self.step = linear(width, heads, dtype=jnp.float32)
        self.step_bias = recurrence.step_bias(recurrence.uniform(rngs, heads))
        self.log_decay_rate = recurrence.log_rates(recurrence.uniform(rngs, heads))
        self.skip = nnx.Param(jnp.ones(heads, jnp.float32))
        self.norm_scale = nnx.Param(jnp.ones(channels, jnp.float32))
        self.output = linear(channels, width, closing=True)

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        (heads, head_size, size), groups = self.state_shape, self.config.groups
        mixed, history = self.convolve(self.input(x), memory, layout)
        channels = heads * head_size
        u, B, C = jnp.split(jax.nn.silu(mixed), [channels, channels + groups * size], axis=-1)
        u = layers.split_heads(u, heads)
        y, state = parallel.on_shards(pk.ssd)(
            u,
            jax.nn.softplus(self.step(x) + layers.per_token(self.step_bias)),
            -jnp.exp(self.log_decay_rate[...]),
            layers.split_heads(B, groups),
            layers.split_heads(C, groups),
            **self.carried(memory, layout),
        )
        y = layers.join_heads(y + layers.per_token(self.skip, heads, 1) * u)
        y = layers.split_heads(y * jax.nn.silu(self.output_gate(x)), groups)
        y *= jax.lax.rsqrt(
            jnp.mean(jnp.square(y), axis=-1, keepdims=True) + self.config.norm_epsilon
        )
        y = layers.join_heads(y) * layers.per_token(self.norm_scale)
        return self.output(y), RecurrentMemory(state, history)
