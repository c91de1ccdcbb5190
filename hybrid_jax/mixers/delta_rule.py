"""The layer that DeltaNet, Gated DeltaNet and DeltaProduct are cases of, and their options."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import pallas_kernels as pk
from hybrid_jax import layers, parallel
from hybrid_jax.mixers import recurrence
from hybrid_jax.mixers.base import MixerConfig
from hybrid_jax.mixers.convolution import ShortConvolution
from hybrid_jax.mixers.layout import Layout
from hybrid_jax.mixers.recurrence import RecurrentMemory, RecurrentMixer
from hybrid_jax.options import ConfigError, Count, Natural


class HeadShapes(NamedTuple):
    heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def state(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_size, self.value_size

    @property
    def keys(self) -> int:
        return self.heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaRuleConfig(MixerConfig):
    """The options of every delta-rule mixer.

    Attributes:
      heads: query and key heads.
      value_heads: a multiple of `heads`; equal to it by default.
      key_size: `width / heads` by default.
      value_size: `key_size` by default.
      negative_eigenvalues: beta ranges over (0, 2) instead of (0, 1).
      activation: apply SiLU to queries, keys and values.
    """

    heads: Count = 4
    value_heads: Count | None = None
    key_size: Count | None = None
    value_size: Count | None = None
    negative_eigenvalues: bool = True
    activation: bool = True
    conv_size: Natural = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_heads and self.value_heads % self.heads:
            raise ConfigError(
                f"value_heads={self.value_heads} must be a multiple of heads={self.heads}."
            )

    def head_shapes(self, width: int) -> HeadShapes:
        if self.key_size is None and width % self.heads:
            raise ConfigError(f"heads={self.heads} must divide width={width}, or set key_size.")
        key_size = self.key_size or width // self.heads
        value_heads = self.value_heads or self.heads
        return HeadShapes(self.heads, key_size, value_heads, self.value_size or key_size)

    def traits(self) -> list[str]:
        return [recurrence.eigenvalues(self.negative_eigenvalues), *super().traits()]

    def beta(self, logits: Array) -> Array:
        return jax.nn.sigmoid(logits) * (2 if self.negative_eigenvalues else 1)

    def split_qkv(self, qkv: Array, shapes: HeadShapes, factors: int = 1) -> list[Array]:
        qkv = jax.nn.silu(qkv) if self.activation else qkv
        return jnp.split(qkv, [shapes.keys, (1 + factors) * shapes.keys], axis=-1)


class DeltaRule(RecurrentMixer):
    """Projects to q, and to a k, v and beta for each factor; runs the op; normalises each head.

    With a `max_decay_rate`, the state decays by `g = -exp(log_decay_rate) softplus(x W +
    step_bias)`, and the output has a gate.
    """

    state_axes = "dm="

    def __init__(
        self,
        width: int,
        config: DeltaRuleConfig,
        factors: int,
        max_decay_rate: float | None,
        *,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.shapes, self.factors = config, config.head_shapes(width), factors
        super().__init__(width, self.shapes.state)
        self.gated = max_decay_rate is not None
        keys, values, value_heads = self.shapes.keys, self.shapes.values, self.shapes.value_heads
        channels = keys + factors * (keys + values)

        self.qkv = layers.linear(width, channels, dtype=dtype, rngs=rngs)
        self.conv = ShortConvolution(channels, config.conv_size, dtype=dtype, rngs=rngs)
        # bfloat16 logits would blur a beta near 2 and a decay near 1.
        logits = (self.gated + factors) * value_heads
        self.gates = layers.linear(width, logits, dtype=jnp.float32, rngs=rngs)
        if self.gated:
            self.output_gate = layers.linear(width, values, dtype=dtype, rngs=rngs)
        self.norm = nnx.RMSNorm(self.shapes.value_size, epsilon=1e-5, dtype=dtype, rngs=rngs)
        self.output = layers.linear(values, width, closing=True, dtype=dtype, rngs=rngs)
        if max_decay_rate is not None:
            rate, step = recurrence.uniform(rngs, 2, value_heads)
            self.log_decay_rate = nnx.Param(jnp.log(max_decay_rate * (1 - rate)))
            self.step_bias = recurrence.step_bias(step)

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        heads, _, value_heads, _ = self.shapes
        qkv, history = self.convolve(self.qkv(x), memory, layout)
        q, k, v = self.config.split_qkv(qkv, self.shapes, self.factors)

        step, strength = jnp.split(self.gates(x), [self.gated * value_heads], axis=-1)
        g = None
        if self.gated:
            rate = jnp.exp(layers.per_token(self.log_decay_rate))
            g = -rate * jax.nn.softplus(step + layers.per_token(self.step_bias))

        steps = (self.factors,) * (self.factors > 1)
        o, state = parallel.on_shards(pk.delta_product if steps else pk.gated_delta_rule)(
            layers.split_heads(q, heads),
            layers.split_heads(k, *steps, heads),
            layers.split_heads(v, *steps, value_heads),
            g,
            layers.split_heads(self.config.beta(strength), *steps),
            normalize_qk=True,
            **self.carried(memory, layout),
        )
        o = layers.join_heads(self.norm(o))
        if self.gated:
            o *= jax.nn.silu(self.output_gate(x))
        return self.output(o), RecurrentMemory(state, history)
