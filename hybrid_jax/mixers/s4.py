"""S4 in its diagonal form, S4D (Gu, Gupta, Goel and Ré, 2022)."""

import dataclasses
import math
from typing import Any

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
from hybrid_jax.options import Count


@dataclasses.dataclass(frozen=True, kw_only=True)
class S4Config(MixerConfig):
    """A time-invariant filter for each channel, as a sum of damped oscillations.

    Attributes:
      state_size: complex modes for each channel. Each stands for a conjugate pair.
    """

    name = "s4"
    state_size: Count = 32

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "S4":
        return S4(width, self, dtype=dtype, rngs=rngs)

    def traits(self) -> list[str]:
        return ["fixed complex eigenvalues", *super().traits()]


class S4(RecurrentMixer):
    """Mode n starts at `A = -1/2 + iπn`, with zero-order hold. GELU and a gated map follow."""

    state_axes = "dd"

    def __init__(
        self, width: int, config: S4Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        super().__init__(width, (config.state_size, width), jnp.complex64)
        modes = jnp.repeat(jnp.arange(config.state_size, dtype=jnp.float32), width)
        self.conv = ShortConvolution(width, config.conv_size, dtype=dtype, rngs=rngs)
        self.log_step = nnx.Param(
            jnp.log(recurrence.initial_steps(recurrence.uniform(rngs, width)))
        )
        self.log_decay_rate = nnx.Param(jnp.full_like(modes, math.log(0.5)))
        self.frequency = nnx.Param(math.pi * modes)
        real, imaginary = jax.random.normal(rngs.params(), (2, *self.state_shape)) * 0.5**0.5
        self.readout_real, self.readout_imaginary = nnx.Param(real), nnx.Param(imaginary)
        self.skip = nnx.Param(jax.random.normal(rngs.params(), (width,), jnp.float32))
        self.output = layers.linear(width, 2 * width, use_bias=True, dtype=dtype, rngs=rngs)

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        rate = jnp.exp(layers.per_token(self.log_decay_rate, *self.state_shape))
        A = jax.lax.complex(-rate, layers.per_token(self.frequency, *self.state_shape))
        exponent = jnp.exp(layers.per_token(self.log_step, 1, -1)) * A
        real, imaginary = (
            layers.per_token(part, *self.state_shape)
            for part in (self.readout_real, self.readout_imaginary)
        )

        def run(u: Array, **options: Any) -> tuple[Array, Array]:
            writes = jnp.expm1(exponent) / A * u[:, :, None]
            gates = jnp.broadcast_to(jnp.exp(exponent), writes.shape)
            h, state = parallel.on_shards(pk.diagonal_scan)(gates, writes, **options)
            return 2 * jnp.sum(h.real * real - h.imag * imaginary, axis=2), state

        u, history = self.convolve(x, memory, layout)
        y, state = self.in_pieces(run, (u,), memory, layout, 2 * A.size)
        y = jax.nn.gelu(y + layers.per_token(self.skip) * u, approximate=False)
        return jax.nn.glu(self.output(y)), RecurrentMemory(state, history)
