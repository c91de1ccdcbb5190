"""The one stack: embeddings, any pattern of layers, and an output map."""

import dataclasses
import itertools
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hybrid_jax import layers, parallel
from hybrid_jax.block import Block, BlockConfig
from hybrid_jax.explicit_axes import use_auto_axes
from hybrid_jax.mixers import MixerConfig, MixerState
from hybrid_jax.options import ConfigError, Count, Natural, Options, Positive, Range, added
from pallas_kernels import validation

ModelState = tuple[MixerState, ...]
_Rate = Annotated[float, Range("at least 0 and below 1", lambda x: 0 <= x < 1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Options):
    """The shape of a `HybridLM`.

    Attributes:
      vocab_size: input tokens. In a sweep, the task sets this and the next two.
      output_size: classes of the output; `vocab_size` by default.
      token_factors: for each token, the ids of the factors whose embeddings add up to its own.
      width: size of the residual stream.
      layers: a mixer for each block, from input to output.
      block: the options of every block, or of each one.
      embedding_std: of the initial embeddings. By default 1, so that the first sublayers do not
        drown them, or `width ** -0.5` if they are tied.
      weight_std: draws every linear layer's weights with this deviation, in place of each mixer's
        own initialisation. It is for reproducing papers that do so.
      embedding_dropout: the share of the embeddings' entries that training sets to zero.
      final_norm: the kind of norm before the output map; by default the last block's.
      tie_embeddings: score outputs against the input embeddings.
      dtype: what the matmuls compute in. `auto` is bfloat16 on accelerators and float32 on CPU.
        Parameters, recurrent states and logits are float32 either way.
      start_from: a Hugging Face checkpoint whose weights a sweep's runs start from.
    """

    vocab_size: Count = 256
    output_size: Count | None = None
    token_factors: tuple[tuple[Natural, ...], ...] | None = dataclasses.field(
        default=None, repr=False
    )
    width: Count
    layers: tuple[MixerConfig, ...]
    block: BlockConfig | tuple[BlockConfig, ...] = dataclasses.field(default_factory=BlockConfig)
    embedding_std: Positive | None = None
    weight_std: Positive | None = added(None)
    embedding_dropout: _Rate = added(0.0)
    final_norm: Literal["rms", "layer"] | None = added(None)
    tie_embeddings: bool = False
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    start_from: str | os.PathLike | None = added(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.layers:
            raise ConfigError("layers must hold at least one mixer.")
        if len(self.blocks) != len(self.layers):
            raise ConfigError(f"block has {len(self.blocks)} items for {len(self.layers)} layers.")
        if self.tie_embeddings and self.output_size not in (None, self.vocab_size):
            raise ConfigError(
                f"tie_embeddings needs outputs that are tokens, but output_size={self.output_size} "
                f"and vocab_size={self.vocab_size}."
            )
        factors = self.token_factors
        if factors and (len(factors) != self.vocab_size or len(set(map(len, factors))) != 1):
            raise ConfigError(f"token_factors must have {self.vocab_size} rows of one length.")

    @property
    def blocks(self) -> tuple[BlockConfig, ...]:
        return self.block if isinstance(self.block, tuple) else (self.block,) * len(self.layers)

    @property
    def compute_dtype(self) -> Literal["float32", "bfloat16"]:
        if self.dtype != "auto":
            return self.dtype
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"

    @property
    def label(self) -> str:
        """The stack in words, with each mixer's eigenvalue range and convolution."""
        runs = [
            f"{len(list(repeats))} × {mixer.name} ({', '.join(mixer.traits())})"
            for mixer, repeats in itertools.groupby(self.layers)
        ]
        origin = f"; starts from {os.fspath(self.start_from)}" if self.start_from else ""
        return f"width {self.width}: {', then '.join(runs)}{origin}"


class HybridLM(nnx.Module):
    """A causal sequence model. Training, prefill and decoding share one code path."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        width, dtype = config.width, jnp.dtype(config.compute_dtype)
        factors = config.token_factors
        rows = max(map(max, factors)) + 1 if factors else config.vocab_size
        std = config.embedding_std or (width**-0.5 if config.tie_embeddings else 1.0)
        init = nnx.initializers.normal(std)
        self.embedding = nnx.Embed(rows, width, embedding_init=init, rngs=rngs)
        self.blocks = nnx.List(
            Block(width, mixer, block, dtype=dtype, rngs=rngs)
            for mixer, block in zip(config.layers, config.blocks, strict=True)
        )
        last = config.blocks[-1]
        self.norm = BlockConfig(
            norm=config.final_norm or last.norm, norm_epsilon=last.norm_epsilon
        ).build_norm(width, rngs)
        if not config.tie_embeddings:
            outputs = config.output_size or config.vocab_size
            self.head = layers.linear(width, outputs, dtype=dtype, rngs=rngs)
        self.dtype = dtype
        if config.weight_std:
            draw = nnx.initializers.normal(config.weight_std)
            for _, layer in nnx.iter_graph(self):
                if isinstance(layer, nnx.Linear):
                    layer.kernel[...] = draw(rngs.params(), layer.kernel.shape, jnp.float32)

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        segment_ids: Int[Array, "B T"] | None = None,
        *,
        dropout_key: PRNGKeyArray | None = None,
    ) -> Float[Array, "B T outputs"]:
        """Dropout acts only with a key from `jax.random.key`, or one for each row."""
        return self.extend(tokens, None, segment_ids, dropout_key=dropout_key)[0]

    def init_state(self, batch_size: int, max_length: int) -> ModelState:
        """A state of fixed shape, with room for documents of up to `max_length` tokens."""
        return tuple(block.mixer.init_state(batch_size, max_length) for block in self.blocks)

    def extend(
        self,
        tokens: Int[Array, "B T"],
        state: ModelState | None,
        segment_ids: Int[Array, "B T"] | None = None,
        *,
        dropout_key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "B T outputs"], ModelState]:
        """The logits of `tokens` as a continuation of `state`, and the state after them."""
        x, state = self.features(tokens, state, segment_ids, dropout_key=dropout_key)
        return self.logits(x), state

    @use_auto_axes
    def features(
        self,
        tokens: Int[Array, "B T"],
        state: ModelState | None,
        segment_ids: Int[Array, "B T"] | None = None,
        *,
        dropout_key: PRNGKeyArray | None = None,
        wrap: Callable[[int, Block], Callable[..., Any]] = lambda index, block: block,
    ) -> tuple[Float[Array, "B T width"], ModelState]:
        """`extend` as far as the last block's output. `wrap` may stand in for each block."""
        tokens = self._checked(jnp.asarray(tokens), segment_ids)
        # Compiled code cannot raise, so a token outside the vocabulary gives NaN.
        x = self._token_table().at[tokens].get(mode="fill", wrap_negative_indices=False)
        x = x.astype(jnp.float32)
        if dropout_key is not None and self.config.embedding_dropout:
            x = layers.dropout(x, self.config.embedding_dropout, dropout_key)
        x, states = parallel.own_part(x, parallel.axes().time, 1), []
        pairs = zip(self.blocks, state or [None] * len(self.blocks), strict=True)
        for index, (block, before) in enumerate(pairs):
            x, after = wrap(index, block)(x, before, segment_ids)
            states.append(after)
        return x, tuple(states)

    @use_auto_axes
    def logits(self, features: Float[Array, "... width"]) -> Float[Array, "... outputs"]:
        tied = self.config.tie_embeddings
        return jnp.einsum(
            "...w,ow->...o" if tied else "...w,wo->...o",
            self.norm(features).astype(self.dtype),
            (self._token_table() if tied else self.head.kernel[...]).astype(self.dtype),
            precision=layers.precision_for(self.dtype),
            preferred_element_type=jnp.float32,
        )

    def parameter_count(self) -> int:
        return sum(x.size for x in jax.tree.leaves(nnx.state(self, nnx.Param)))

    def state_bytes(self, max_length: int) -> int:
        """The memory that one row carries between calls."""
        return sum(block.mixer.state_bytes(max_length) for block in self.blocks)

    def _checked(self, tokens: Array, segment_ids: Array | None) -> Array:
        axes = validation.Axes()
        axes.check("tokens", tokens, "B T", validation.INTEGER_DTYPES)
        if segment_ids is not None:
            axes.check("segment_ids", jnp.asarray(segment_ids), "B T", validation.INTEGER_DTYPES)
            tokens = jnp.where(jnp.asarray(segment_ids) < 0, 0, tokens)
        if not isinstance(tokens, jax.core.Tracer):
            # In NumPy, because inside a trace even a constant's minimum is traced.
            values = np.concatenate(
                [np.ravel(np.asarray(x.data)) for x in tokens.addressable_shards]
            )
            for token in (int(values.min()), int(values.max())):
                if not 0 <= token < self.config.vocab_size:
                    raise ValueError(
                        f"Token {token} is outside vocab_size={self.config.vocab_size}."
                    )
        return tokens

    def _token_table(self) -> Array:
        table, factors = self.embedding.embedding[...], self.config.token_factors
        return table[np.array(factors)].sum(axis=1) if factors else table
