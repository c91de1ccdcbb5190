"""The time mixing of RWKV-7 (Peng et al., 2025)."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import pallas_kernels as pk
from hybrid_jax import layers, parallel
from hybrid_jax.mixers.base import MixerConfig
from hybrid_jax.mixers.convolution import ShortConvolution, recent
from hybrid_jax.mixers.layout import Layout
from hybrid_jax.mixers.recurrence import RecurrentMemory, RecurrentMixer
from hybrid_jax.options import ConfigError, Count

# Each input is its own blend of a token and the one before. A lower power starts nearer the token.
_SHIFT_POWERS = {"q": 0.2, "decay": 0.9, "k": 0.7, "v": 0.7, "rate": 0.9, "gate": 0.2}
_NORM_EPSILON = 64e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class RWKV7Config(MixerConfig):
    """A delta rule that decays and erases each channel at its own rate, and writes another key.

    Attributes:
      heads: a divisor of the width.
      rank: of the maps to the decay and the erasing rate. The output gate has twice this.
    """

    name = "rwkv7"
    heads: Count = 4
    rank: Count = 32

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "RWKV7":
        return RWKV7(width, self, dtype=dtype, rngs=rngs)

    def traits(self) -> list[str]:
        return ["eigenvalues (-0.46, 1)", "token shift", *super().traits()]


class RWKV7(RecurrentMixer):
    """As the first layer of the published model, in its initial values too.

    Later layers there also blend in the first one's values, which a mixer on its own cannot see.
    """

    state_axes = "dm="

    def __init__(
        self, width: int, config: RWKV7Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        if width % config.heads:
            raise ConfigError(f"heads={config.heads} must divide width={width}.")
        size = width // config.heads
        super().__init__(width, (config.heads, size, size))
        linear = functools.partial(layers.linear, dtype=dtype, rngs=rngs)

        def vector(values: np.ndarray | float) -> nnx.Param:
            return nnx.Param(jnp.asarray(values * np.ones(width), jnp.float32).ravel())

        def bottleneck(rank: int, dtype: DTypeLike) -> nnx.List:
            gain = 0.1 * max(1, rank / width) ** 0.5
            down = linear(width, rank, init=nnx.initializers.zeros)
            return nnx.List(
                [down, linear(rank, width, init=nnx.initializers.orthogonal(gain), dtype=dtype)]
            )

        channel, powers = np.arange(width), np.array(list(_SHIFT_POWERS.values()))
        ramp, in_head = np.linspace(-0.5, 0.5, width), np.linspace(-1, 1, size)[channel % size]
        zigzag = in_head * np.abs(in_head)
        self.shift = vector(1 - (channel / width) ** powers[:, None])
        self.query, self.key, self.value = (
            linear(
                width, width, init=nnx.initializers.variance_scaling(x**2 / 3, "fan_in", "uniform")
            )
            for x in (0.5, 0.05, 0.5)
        )
        self.conv = ShortConvolution(3 * width, config.conv_size, dtype=dtype, rngs=rngs)
        self.decay = bottleneck(config.rank, jnp.float32)
        self.decay_bias = vector(6 * ramp - 2.5 + 2.5 * zigzag)
        self.rate = bottleneck(config.rank, jnp.float32)
        self.rate_bias = vector(0.4 * ramp - 0.19 + 0.3 * zigzag)
        self.gate = bottleneck(2 * config.rank, dtype)
        self.erase_scale, self.write_scale = vector(0.71 - 0.1 * ramp), vector(1.02)
        self.bonus = vector(-0.04)
        self.norm_scale, self.norm_bias = vector(1.0), vector(0.0)
        self.output = linear(width, width, init=nnx.initializers.zeros)

    def init_memory(self, batch_size: int, max_length: int) -> RecurrentMemory:
        state, history = super().init_memory(batch_size, max_length)
        return RecurrentMemory(
            state, (history, jnp.zeros((batch_size, 1, self.width), jnp.float32))
        )

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        history, last = memory.history if memory else (None, None)
        (before, x), last = recent(x.astype(jnp.float32), last, layout, 1)
        shares = jnp.split(layers.per_token(self.shift), len(_SHIFT_POWERS), axis=-1)
        blend = {
            n: x + share * (before - x) for n, share in zip(_SHIFT_POWERS, shares, strict=True)
        }

        qkv = self.query(blend["q"]), self.key(blend["k"]), self.value(blend["v"])
        mixed, history = self.conv(jnp.concatenate(qkv, axis=-1), history, layout)
        q, k, v = jnp.split(mixed, 3, axis=-1)
        decay = self.decay[1](jnp.tanh(self.decay[0](blend["decay"])))
        g = -math.exp(-0.5) * jax.nn.sigmoid(decay + layers.per_token(self.decay_bias))
        rate = self.rate[1](self.rate[0](blend["rate"]))
        rate = jax.nn.sigmoid(rate + layers.per_token(self.rate_bias))

        y, state = self._recur(q, k, v, g, rate, **self.carried(memory, layout))
        gate = self.gate[1](jax.nn.sigmoid(self.gate[0](blend["gate"])))
        return self.output(y * gate), RecurrentMemory(state, (history, last))

    def _recur(
        self, q: Array, k: Array, v: Array, g: Array, rate: Array, **carried: Any
    ) -> tuple[Array, Array]:
        erased = k * layers.per_token(self.erase_scale)
        k = (k * (1 + (rate - 1) * layers.per_token(self.write_scale))).astype(q.dtype)
        bonus = q * k * layers.per_token(self.bonus)
        q, k, v, g, rate, erased, bonus = (
            layers.split_heads(x, self.state_shape[0]) for x in (q, k, v, g, rate, erased, bonus)
        )
        erased *= jax.lax.rsqrt(jnp.sum(jnp.square(erased), axis=-1, keepdims=True) + 1e-12)
        o, state = parallel.on_shards(pk.dplr)(
            q, k, v, -erased, erased * rate, g, scale=1.0, **carried
        )
        o = o - jnp.mean(o, axis=-1, keepdims=True, dtype=jnp.float32)
        o *= jax.lax.rsqrt(jnp.mean(jnp.square(o), axis=-1, keepdims=True) + _NORM_EPSILON)
        o = layers.join_heads(o) * layers.per_token(self.norm_scale) + layers.per_token(
            self.norm_bias
        )
        return o + layers.join_heads(jnp.sum(bonus, axis=-1, keepdims=True) * v), state
