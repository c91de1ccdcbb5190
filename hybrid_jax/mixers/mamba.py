"""Mamba (Gu and Dao, 2023), also with signed gates (Grazzi et al., 2024)."""

import dataclasses
import functools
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
from hybrid_jax.options import Count, Natural, Positive, added

# The published layers keep PyTorch's default: uniform within ±1/√inputs.
PROJECTION_INIT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateSpaceConfig(MixerConfig):
    """The options that Mamba and Mamba-2 share.

    Attributes:
      expansion: channels over the model's width.
      use_bias: add biases to the input and output projections.
      conv_bias: add one to the convolution.
    """

    expansion: Count = 2
    use_bias: bool = False
    conv_bias: bool = True
    conv_size: Natural = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class MambaConfig(StateSpaceConfig):
    """A selective state-space layer: each token decides what every channel keeps and writes.

    Attributes:
      state_size: for each channel.
      step_rank: of the map to the step sizes; `ceil(width / 16)` by default.
      negative_eigenvalues: the gate is `2 exp(dt A) - 1`, in (-1, 1), instead of `exp(dt A)`.
      normalize_selection: RMS norms on the inputs to dt, B and C, as in Jamba.
      initial_step: where every step size starts; by default, spread from 0.001 to 0.1.
    """

    name = "mamba"
    state_size: Count = 16
    step_rank: Count | None = None
    negative_eigenvalues: bool = False
    normalize_selection: bool = False
    initial_step: Positive | None = added(None)

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "Mamba":
        return Mamba(width, self, dtype=dtype, rngs=rngs)

    def rank(self, width: int) -> int:
        return self.step_rank or math.ceil(width / 16)

    def traits(self) -> list[str]:
        return [recurrence.eigenvalues(self.negative_eigenvalues), *super().traits()]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SignedMambaConfig(MambaConfig):
    """Mamba with gates in (-1, 1), which can count modulo 2."""

    name = "signed_mamba"
    negative_eigenvalues: bool = True


class Mamba(RecurrentMixer):
    state_axes = "dd"

    def __init__(
        self, width: int, config: MambaConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        channels, size = config.expansion * width, config.state_size
        super().__init__(width, (channels, size))
        self.config, self.rank = config, config.rank(width)
        linear = functools.partial(layers.linear, init=PROJECTION_INIT, dtype=dtype, rngs=rngs)

        self.input = linear(width, channels, use_bias=config.use_bias)
        self.output_gate = linear(width, channels, use_bias=config.use_bias)
        self.conv = ShortConvolution(
            channels, config.conv_size, use_bias=config.conv_bias, dtype=dtype, rngs=rngs
        )
        self.selection = linear(channels, self.rank + 2 * size)
        if config.normalize_selection:
            norms = (nnx.RMSNorm(n, epsilon=1e-6, rngs=rngs) for n in (self.rank, size, size))
            self.selection_norms = nnx.List(norms)
        # bfloat16 would blur the sum with a bias near -7.
        self.step = linear(self.rank, channels, dtype=jnp.float32)
        self.step_bias = recurrence.step_bias(recurrence.uniform(rngs, channels))
        if step := config.initial_step:
            self.step_bias[...] = jnp.full(
                channels, step + math.log(-math.expm1(-step)), jnp.float32
            )
        rates = jnp.tile(jnp.arange(1, size + 1, dtype=jnp.float32), channels)
        self.log_decay_rate = nnx.Param(jnp.log(rates))
        self.skip = nnx.Param(jnp.ones(channels, jnp.float32))
        self.output = linear(channels, width, closing=True, use_bias=config.use_bias)

    def mix(
        self, x: Float[Array, "B T width"], memory: RecurrentMemory | None, layout: Layout
    ) -> tuple[Array, RecurrentMemory]:
        u, history = self.convolve(self.input(x), memory, layout)
        u = jax.nn.silu(u)
        parts = jnp.split(self.selection(u), [self.rank, self.rank + self.config.state_size], -1)
        if self.config.normalize_selection:
            parts = [norm(part) for norm, part in zip(self.selection_norms, parts, strict=True)]
        step, B, C = parts
        dt = jax.nn.softplus(self.step(step) + layers.per_token(self.step_bias))
        A = -jnp.exp(self.log_decay_rate[...]).reshape(self.state_shape)

        if self.config.negative_eigenvalues:
            run = functools.partial(_signed_scan, A)
            y, state = self.in_pieces(run, (u, dt, B, C), memory, layout, A.size)
        else:
            y, state = parallel.on_shards(pk.selective_scan)(
                u, dt, A, B, C, **self.carried(memory, layout)
            )
        y = (y + layers.per_token(self.skip) * u) * jax.nn.silu(self.output_gate(x))
        return self.output(y), RecurrentMemory(state, history)


def _signed_scan(
    A: Array,
    x: Array,
    dt: Array,
    B: Array,
    C: Array,
    *,
    initial_state: Array | None,
    **options: Any,
) -> tuple[Array, Array]:
    """With the channels last, where they fill vector registers."""
    gates = 2 * jnp.exp(dt[:, :, None] * A.T[None, None]) - 1
    writes = (dt * x)[:, :, None] * B[..., None]
    state = None if initial_state is None else initial_state.mT
    h, state = parallel.on_shards(pk.diagonal_scan)(gates, writes, initial_state=state, **options)
    return jnp.sum(h * C[..., None], axis=2), state.mT
