"""Where the documents of a packed row start. A negative id is padding.

An op turns a start into a transition of zero, and padding into a token that neither writes, decays
nor reads. Its implementations then never see segments.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

NO_SEGMENT = -1
# exp(-128) is zero in float32, so stronger gates act the same, and running sums stay finite.
RESET_GATE = -128.0
_FASTEST_RATE = -1e30


def document_starts(
    segment_ids: Int[Array, "B T"], previous_id: Int[Array, " B"] | None = None
) -> tuple[Bool[Array, "B T"], Int[Array, " B"]]:
    """Marks each real token whose id differs from that of the last real token before it.

    Args:
      segment_ids: an id for each token.
      previous_id: the id of the last real token of an earlier call. Where it is negative or
        not given, the first real token continues whatever came before.

    Returns:
      The marks, and the id to pass as `previous_id` to the next call.
    """
    batch, length = segment_ids.shape
    if previous_id is None:
        previous_id = jnp.full(batch, NO_SEGMENT, jnp.int32)
    ids = jnp.concatenate([previous_id[:, None], segment_ids.astype(jnp.int32)], axis=1)
    last_real = jax.lax.cummax(jnp.where(ids >= 0, jnp.arange(length + 1)[None], 0), axis=1)
    latest = jnp.take_along_axis(ids, last_real, axis=1)
    before = latest[:, :-1]
    return (latest[:, 1:] != before) & (before >= 0), latest[:, -1]


def at_starts(segment_ids: Int[Array, "B T"] | None, x: Array, value: ArrayLike) -> Array:
    """`x`, with `value` at each token that opens a document."""
    return x if segment_ids is None else _fill(document_starts(segment_ids)[0], x, value)


def at_padding(segment_ids: Int[Array, "B T"] | None, x: Array, value: ArrayLike = 0) -> Array:
    """`x`, with `value` in place of whatever its padding holds."""
    return x if segment_ids is None else _fill(segment_ids < 0, x, value)


def log_gates(segment_ids: Int[Array, "B T"] | None, g: Float[Array, "B T ..."]) -> Array:
    """Finite float32 gates, which reset the state at a start and keep it over padding."""
    g = g.astype(jnp.float32)
    g = jnp.where(g < RESET_GATE, RESET_GATE, g)  # `maximum` would keep a float for its gradient.
    return at_padding(segment_ids, at_starts(segment_ids, g, RESET_GATE))


def finite_rates(rates: Array) -> Array:
    """In float32. Padding has a step of zero, and its product with a rate must be zero too."""
    return jnp.maximum(rates.astype(jnp.float32), _FASTEST_RATE)


def _fill(marked: Bool[Array, "B T"], x: Array, value: ArrayLike) -> Array:
    marked = marked.reshape(*marked.shape, *[1] * (x.ndim - 2))
    return jnp.where(marked, jnp.broadcast_to(jnp.asarray(value, x.dtype), x.shape), x)
