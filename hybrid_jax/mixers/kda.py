"""Kimi Delta Attention (Kimi Team, 2025)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import pallas_kernels as pk
from hybrid_jax import layers, parallel
from hybrid_jax.mixers import recurrence
from hybrid_jax.mixers.convolution import ShortConvolution
from hybrid_jax.mixers.delta_rule import DeltaRuleConfig
from hybrid_jax.mixers.layout import Layout
from hybrid_jax.mixers.recurrence import RecurrentMemory, RecurrentMixer


@dataclasses.dataclass(frozen=True, kw_only=True)
class KDAConfig(DeltaRuleConfig):
    """The delta rule with a decay for each key channel, as in Kimi Linear."""

    name = "kda"
    negative_eigenvalues: bool = False

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "KDA":
        return KDA(width, self, dtype=dtype, rngs=rngs)


class KDA(RecurrentMixer):
    """The decay and the output gate each pass through a bottleneck of one value head's size."""

    state_axes = "dm="

    def __init__(
        self, width: int, config: KDAConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        self.config, self.shapes = config, config.head_shapes(width)
        super().__init__(width, self.shapes.state)
        _, key_size, value_heads, value_size = self.shapes
        channels, values = 2 * self.shapes.keys + self.shapes.values, self.shapes.values
        linear = functools.partial(layers.linear, dtype=dtype, rngs=rngs)

        self.qkv = linear(width, channels)
        self.conv = ShortConvolution(channels, config.conv_size, dtype=dtype, rngs=rngs)
        self.strength = linear(width, value_heads, dtype=jnp.float32)
        self.step_down = linear(width, value_size)
        self.step_up = linear(value_size, value_heads * key_size, dtype=jnp.float32)
        self.step_bias = recurrence.step_bias(recurrence.uniform(rngs, value_heads * key_size))
        self.log_decay_rate = recurrence.log_rates(recurrence.uniform(rngs, value_heads))
        self.gate_down, self.gate_up = linear(width, value_size), linear(value_size, values)
        self.norm = nnx.RMSNorm(value_size, epsilon=1e-5, dtype=dtype, rngs=rngs)
        self.output = linear(values, width, closing=True)

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        heads, _, value_heads, _ = self.shapes
        qkv, history = self.convolve(self.qkv(x), memory, layout)
        q, k, v = self.config.split_qkv(qkv, self.shapes)
        step = jax.nn.softplus(self.step_up(self.step_down(x)) + layers.per_token(self.step_bias))
        rate = jnp.exp(layers.per_token(self.log_decay_rate, value_heads, 1))
        o, state = parallel.on_shards(pk.gated_delta_rule)(
            layers.split_heads(q, heads),
            layers.split_heads(k, heads),
            layers.split_heads(v, value_heads),
            -rate * layers.split_heads(step, value_heads),
            self.config.beta(self.strength(x)),
            normalize_qk=True,
            **self.carried(memory, layout),
        )
        gate = jax.nn.sigmoid(self.gate_up(self.gate_down(x)))
        return self.output(layers.join_heads(self.norm(o)) * gate), RecurrentMemory(state, history)
