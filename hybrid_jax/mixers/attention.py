"""Causal softmax attention, full or over a sliding window, with a key-value cache."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from hybrid_jax import layers, parallel
from hybrid_jax.mixers import attention_backends
from hybrid_jax.mixers.base import Mixer, MixerConfig
from hybrid_jax.mixers.convolution import ShortConvolution
from hybrid_jax.mixers.kv_cache import KVCache
from hybrid_jax.mixers.layout import Layout
from hybrid_jax.options import ConfigError, Count, Positive, Share, added


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig(MixerConfig):
    """Causal softmax attention: exact recall, from a cache that grows with its window.

    Attributes:
      heads: query heads.
      kv_heads: key and value heads, a divisor of `heads`; equal to it by default.
      head_size: `width / heads` by default.
      window: a token sees itself and `window - 1` predecessors; `None` for all of them.
      positions: `learned` adds a table to this layer's input, and `sinusoidal` fixed waves.
      max_positions: rows of that table.
      rotary_base: the longest wavelength, rotary or sinusoidal, is about 2π times this.
      rotary_share: the share of each head's channels that rotate.
      use_bias: add biases to the projections.
      matching_init: each query projection starts equal to its key projection, so that a token
        attends from the first step to those that share a part of its embedding.
      qk_norm_epsilon: if set, queries and keys each pass an RMS norm over all heads, as in Olmo.
    """

    name = "attention"
    heads: Count = 4
    kv_heads: Count | None = None
    head_size: Count | None = None
    window: Count | None = None
    positions: Literal["rotary", "learned", "sinusoidal", "none"] = "rotary"
    max_positions: Count = 4096
    rotary_base: Positive = 10_000.0
    rotary_share: Share = 1.0
    use_bias: bool = False
    matching_init: bool = False
    qk_norm_epsilon: Positive | None = added(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_heads and self.heads % self.kv_heads:
            raise ConfigError(f"kv_heads={self.kv_heads} must divide heads={self.heads}.")

    def build(self, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "Attention":
        return Attention(width, self, dtype=dtype, rngs=rngs)

    def frequencies(self, head_size: int) -> np.ndarray:
        """Of each pair of rotating channels, in radians for each token."""
        half = int(head_size * self.rotary_share) // 2
        return self.rotary_base ** -np.linspace(0, 1, half, endpoint=False)

    def traits(self) -> list[str]:
        reach = f"window {self.window}" if self.window else "full"
        positions = "no" if self.positions == "none" else self.positions
        return [reach, f"{positions} positions", *super().traits()]


class AttentionMemory(NamedTuple):
    cache: KVCache
    history: Array | None


class Attention(Mixer):
    """Positions count from the start of each document."""

    def __init__(
        self, width: int, config: AttentionConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs
    ) -> None:
        super().__init__(width)
        if config.head_size is None and width % config.heads:
            raise ConfigError(f"heads={config.heads} must divide width={width}, or set head_size.")
        self.config, self.dtype = config, dtype
        self.kv_heads = config.kv_heads or config.heads
        self.head_size = config.head_size or width // config.heads
        channels = (config.heads + 2 * self.kv_heads) * self.head_size

        bias = config.use_bias
        self.qkv = layers.linear(width, channels, use_bias=bias, dtype=dtype, rngs=rngs)
        self.conv = ShortConvolution(channels, config.conv_size, dtype=dtype, rngs=rngs)
        if config.matching_init:
            kernel = self.qkv.kernel[...].reshape(width, -1, self.head_size)
            key_of_query = config.heads + np.arange(config.heads) * self.kv_heads // config.heads
            kernel = kernel.at[:, : config.heads].set(kernel[:, key_of_query])
            self.qkv.kernel[...] = kernel.reshape(width, channels)
        values = config.heads * self.head_size
        self.output = layers.linear(
            values, width, closing=True, use_bias=bias, dtype=dtype, rngs=rngs
        )
        if config.positions == "learned":
            self.position_table = nnx.Embed(config.max_positions, width, rngs=rngs)
        if epsilon := config.qk_norm_epsilon:
            self.query_norm, self.key_norm = (
                nnx.RMSNorm(heads * self.head_size, epsilon=epsilon, dtype=dtype, rngs=rngs)
                for heads in (config.heads, self.kv_heads)
            )

    def init_memory(self, batch_size: int, max_length: int) -> AttentionMemory:
        slots = min(max_length, self.config.window or max_length)
        cache = KVCache.empty((batch_size, slots, self.kv_heads, self.head_size), self.dtype)
        return AttentionMemory(cache, self.conv.init_history(batch_size))

    def with_room(self, memory: AttentionMemory, max_length: int) -> AttentionMemory:
        slots = min(max_length, self.config.window or max_length)
        return memory._replace(cache=memory.cache.resized(slots))

    def mix(
        self, x: Float[Array, "B T width"], memory: AttentionMemory | None, layout: Layout
    ) -> tuple[Array, AttentionMemory]:
        config = self.config
        q, k, v, history = self.project(x, memory, layout)
        if memory is None:
            o = self._attend(q, k, v, layout)
            # With no stated capacity, a full cache grows with each call.
            shape = (len(x), config.window or 0, *k.shape[2:])
            cache = KVCache.empty(shape, self.dtype, grows=config.window is None)
            cache = cache.append(k, v, layout)
        else:
            o, cache = self._attend_with_cache(q, k, v, memory.cache, layout)
        y = self.output(o.reshape(*x.shape[:2], -1))
        return y, AttentionMemory(cache, history)

    def project(
        self, x: Float[Array, "B T width"], memory: AttentionMemory | None, layout: Layout
    ) -> tuple[Array, Array, Array, Array | None]:
        """Queries, keys and values by head, and the convolution's history."""
        config = self.config
        if config.positions == "learned":
            x += self._learned_positions(layout, fresh=memory is None)
        elif config.positions == "sinusoidal":
            x += self._waves(layout.position, x.shape[-1]).astype(x.dtype)
        qkv, history = self.conv(self.qkv(x), memory.history if memory else None, layout)
        qkv = qkv.reshape(*x.shape[:2], -1, self.head_size)
        q, k, v = jnp.split(qkv, [config.heads, config.heads + self.kv_heads], axis=2)
        if config.qk_norm_epsilon:
            q = self.query_norm(layers.join_heads(q)).reshape(q.shape)
            k = self.key_norm(layers.join_heads(k)).reshape(k.shape)
        if config.positions == "rotary":
            q, k = (self._rotate(heads, layout.position) for heads in (q, k))
        return q, k, v, history

    def _attend(self, q: Array, k: Array, v: Array, layout: Layout) -> Array:
        """Over this call's tokens. Where devices share a row, each gathers its keys and values."""
        (features, time), own = parallel.axes(), parallel.own_heads((q, k, v), (2, 2, 2))
        q, k, v = own or (q, k, v)
        window, ids = self.config.window, layout.segment_ids
        if time:
            k, v, ids = jax.tree.map(lambda x: parallel.joined(x, time, 1), (k, v, ids))
            o = attention_backends.from_token(q, k, v, window, ids, layout.index[0, 0])
        else:
            o = attention_backends.causal(q, k, v, window, ids)
        return parallel.joined(o, features, 2) if own else o

    def _attend_with_cache(
        self, q: Array, k: Array, v: Array, cache: KVCache, layout: Layout
    ) -> tuple[Array, KVCache]:
        """The output, and the cache with these tokens in it."""
        seen, window, oldest = layout.before.seen, self.config.window, layout.document_start
        if window:
            oldest = jnp.maximum(oldest, layout.index - window + 1)
        after = cache.append(k, v, layout)
        if q.shape[1] == 1:  # A lone token reads itself from the cache, which is then never copied.
            seen, cache = layout.after.seen, after
            visible = cache.numbers(seen) >= oldest
            o = attention_backends.one_token(q, cache.keys, cache.values, visible)
        else:
            index, *cached = cache.oldest_first(seen)
            keys, values = (jnp.concatenate(x, axis=1) for x in zip(cached, (k, v), strict=True))
            ids = jnp.where(index >= oldest[:, :1], layout.document_start[:, :1], -1)
            ids = jnp.concatenate([ids, layout.document_start], axis=1)
            o = attention_backends.causal(q, keys, values, window, ids)
        evicted = layout.real & (oldest < (seen - cache.slots)[:, None])
        message = f"A document outgrew the state's max_length={cache.slots}."
        return _refuse(evicted, o, message), after

    def _learned_positions(self, layout: Layout, fresh: bool) -> Array:
        limit, length = self.config.max_positions, layout.index.shape[1]
        message = f"A document is longer than max_positions={limit}."
        if fresh and not layout.segmented and length > limit:
            raise ConfigError(message)
        position = jnp.where(layout.real, layout.position, 0)
        return _refuse(position >= limit, self.position_table(position), message)

    def _waves(self, position: Int[Array, "B T"], width: int) -> Float[Array, "B T width"]:
        """A sine, then a cosine, of each frequency, as in the first transformer."""
        frequencies = self.config.rotary_base ** -(np.arange(0, width, 2) / width)
        angle = position[..., None] * frequencies.astype(np.float32)[None, None]
        waves = jnp.stack([jnp.sin(angle), jnp.cos(angle)], axis=-1)
        return waves.reshape(*position.shape, -1)[..., :width]

    def _rotate(self, x: Float[Array, "B T H D"], position: Int[Array, "B T"]) -> Array:
        """Channel i pairs with channel i + half, as in GPT-NeoX and Llama."""
        frequencies = self.config.frequencies(self.head_size)
        half = len(frequencies)
        angle = position[..., None, None] * frequencies.astype(np.float32)[None, None, None]
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
        rotated = [first * cos - second * sin, second * cos + first * sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def _refuse(wrong: Bool[Array, "B T"], x: Array, message: str) -> Array:
    """Raises if any token is marked. Compiled code cannot raise, and gives those tokens NaN."""
    if not isinstance(wrong, jax.core.Tracer) and wrong.any():
        raise ValueError(message)
    return jnp.where(wrong.reshape(*wrong.shape, *[1] * (x.ndim - 2)), jnp.nan, x)
