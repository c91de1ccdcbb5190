"""The one residual block: a mixer, then an MLP."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from hybrid_jax import layers
from hybrid_jax.explicit_axes import use_auto_axes
from hybrid_jax.mixers import MixerConfig, MixerState
from hybrid_jax.options import ConfigError, Options, Positive

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockConfig(Options):
    """The options of a residual block.

    Attributes:
      norm: RMS or layer norm.
      norm_placement: `before` is `x + f(norm(x))`; `after` is `x + norm(f(x))`, as in Olmo;
        `after_residual` is `norm(x + f(x))`, as in the first transformer.
      norm_epsilon: added to the variance.
      parallel_residual: the mixer and the MLP both read the block's input, as in GPT-NeoX.
      mlp: `gated` is `down(activation(gate(x)) up(x))`; `plain` is `down(activation(up(x)))`.
      mlp_expansion: the MLP's hidden size over the model's width.
      mlp_activation: the MLP's nonlinearity.
      mlp_bias: add biases in the MLP.
    """

    norm: Literal["rms", "layer"] = "rms"
    norm_placement: Literal["before", "after", "after_residual"] = "before"
    norm_epsilon: Positive = 1e-5
    parallel_residual: bool = False
    mlp: Literal["gated", "plain", "none"] = "gated"
    mlp_expansion: Positive = 4.0
    mlp_activation: Literal["silu", "gelu", "relu", "squared_relu"] = "silu"
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parallel_residual and self.norm_placement == "after_residual":
            raise ConfigError("parallel_residual needs norm_placement 'before' or 'after'.")

    def build_norm(self, width: int, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
        if self.norm == "rms":
            return nnx.RMSNorm(width, epsilon=self.norm_epsilon, rngs=rngs)
        return nnx.LayerNorm(width, epsilon=self.norm_epsilon, use_fast_variance=False, rngs=rngs)


class MLP(nnx.Module):
    def __init__(
        self, width: int, config: BlockConfig, *, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        hidden = max(1, round(width * config.mlp_expansion))
        linear = functools.partial(layers.linear, use_bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        self.activation = _ACTIVATIONS[config.mlp_activation]
        self.gate = linear(width, hidden) if config.mlp == "gated" else None
        self.up, self.down = linear(width, hidden), linear(hidden, width, closing=True)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        if self.gate is None:
            return self.down(self.activation(self.up(x, joined=False)))
        return self.down(self.activation(self.gate(x, joined=False)) * self.up(x, joined=False))


class Block(nnx.Module):
    """Sublayers compute in `dtype`; the residual stream and its norms stay in float32."""

    def __init__(
        self,
        width: int,
        mixer: MixerConfig,
        config: BlockConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.mixer = mixer.build(width, dtype=dtype, rngs=rngs)
        self.mixer_norm = config.build_norm(width, rngs)
        if config.mlp != "none":
            self.mlp = MLP(width, config, dtype=dtype, rngs=rngs)
            self.mlp_norm = config.build_norm(width, rngs)

    @use_auto_axes
    def __call__(
        self,
        x: Float[Array, "B T width"],
        state: MixerState | None = None,
        segment_ids: Int[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T width"], MixerState]:
        mixed, state = self.mixer(self._read(x, self.mixer_norm), state, segment_ids)
        y = self._add(x, mixed, self.mixer_norm)
        if self.config.mlp != "none":
            source = x if self.config.parallel_residual else y
            y = self._add(y, self.mlp(self._read(source, self.mlp_norm)), self.mlp_norm)
        return y, state

    def _read(self, x: Array, norm: nnx.RMSNorm | nnx.LayerNorm) -> Array:
        return norm(x) if self.config.norm_placement == "before" else x

    def _add(self, x: Array, update: Array, norm: nnx.RMSNorm | nnx.LayerNorm) -> Array:
        if self.config.norm_placement == "after":
            return x + norm(update)
        return norm(x + update) if self.config.norm_placement == "after_residual" else x + update
