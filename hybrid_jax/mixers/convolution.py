"""The short causal convolution that any mixer may apply after its input projection."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hybrid_jax import parallel
from hybrid_jax.mixers.layout import Layout


class ShortConvolution(nnx.Module):
    """One filter for each channel, never reaching across documents. Size 0 is the identity."""

    def __init__(
        self, channels: int, size: int, *, use_bias: bool = False, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.channels, self.size, self.dtype = channels, size, dtype
        if size:
            taps = jax.random.uniform(rngs.params(), (size, channels), jnp.float32, -1, 1)
            self.kernel = nnx.Param(taps * size**-0.5)
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32)) if size and use_bias else None

    def init_history(self, batch_size: int) -> Float[Array, "B past channels"] | None:
        if not self.size:
            return None
        return jnp.zeros((batch_size, self.size - 1, self.channels), self.dtype)

    def __call__(
        self, x: Float[Array, "B T channels"], history: Array | None, layout: Layout
    ) -> tuple[Float[Array, "B T channels"], Array | None]:
        if not self.size:
            return x, None
        windows, history = recent(x.astype(self.dtype), history, layout, self.size - 1)
        y = sum(shifted * self.kernel[...][None, None, tap] for tap, shifted in enumerate(windows))
        if self.bias is not None:
            y += self.bias[...][None, None]
        return jnp.asarray(y, x.dtype), history


def recent(
    x: Float[Array, "B T channels"], history: Array | None, layout: Layout, past: int
) -> tuple[list[Array], Float[Array, "B past channels"]]:
    """`x` as it was `past` tokens ago and at each step since, and the history for the next call.

    What lies before a token's document is zero.
    """
    if parallel.axes().time:
        history = parallel.from_earlier_shard(x[:, x.shape[1] - past :])
    if history is None:
        history = jnp.zeros_like(x, shape=(len(x), past, x.shape[-1]))
    else:
        # History from before a boundary outlives the call that had the segment ids.
        in_document = layout.position[:, :1] >= past - jnp.arange(past)[None]
        history = jnp.where(in_document[..., None], history, 0)
    joined = jnp.concatenate([history, x], axis=1)

    windows = [joined[:, tap : tap + x.shape[1]] for tap in range(past + 1)]
    if layout.segmented:
        inside = ((layout.position >= past - tap)[..., None] for tap in range(past + 1))
        windows = [jnp.where(kept, window, 0) for kept, window in zip(inside, windows, strict=True)]
    kept = (layout.after.seen - layout.before.seen)[:, None] + jnp.arange(past)[None]
    return windows, jnp.take_along_axis(joined, kept[..., None], axis=1)
