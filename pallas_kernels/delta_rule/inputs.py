"""Input handling that the XLA forms share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.xla import layouts
from pallas_kernels.xla.products import row_sums, scale_rows

NORM_EPSILON = 1e-6


def float32_heads(
    q: Array, k: Array, v: Array, *, scale: float, normalize_qk: bool
) -> tuple[Array, Array, Array]:
    """Normalised and scaled float32 inputs, with a query and a key for every value head.

    The heads are on axis 2, as they are both before and after `split_chunks`.
    """
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    if normalize_qk:
        q = scale_rows(q, jax.lax.rsqrt(row_sums(q * q) + NORM_EPSILON))
        # At beta = 2 an error in a key's norm grows with each repeat, and `row_sums` rounds more.
        k = scale_rows(k, jax.lax.rsqrt(jnp.sum(k * k, axis=-1) + NORM_EPSILON))
    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q * scale, k))
    return q, k, v


def compute_squared_key_norms(k: Array, v: Array, *, normalize_qk: bool) -> Array:
    """Of the keys that `float32_heads` returns, as they would be without its rounding."""
    norms = jnp.sum(jnp.square(k.astype(jnp.float32)), axis=-1)
    if normalize_qk:
        norms = 1 - NORM_EPSILON / (norms + NORM_EPSILON)
    return jax.lax.stop_gradient(jnp.repeat(norms, v.shape[2] // k.shape[2], axis=2))


def state_or_zeros(
    initial_state: Float[Array, "B HV K V"] | None,
    k: Float[Array, "B T H K"],
    v: Float[Array, "B T HV V"],
) -> Float[Array, "B HV K V"]:
    batch, _, heads, value_size = v.shape
    return layouts.state_or_zeros(initial_state, (batch, heads, k.shape[-1], value_size), v)
