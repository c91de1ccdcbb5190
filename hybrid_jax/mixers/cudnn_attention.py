"""Attention on an NVIDIA GPU, through JAX's cuDNN call.

That call's backward pass takes only even lengths, so odd ones get one token of padding.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pallas_kernels import devices, partitioning
from pallas_kernels.xla.layouts import pad_time

_MASKED_SIGNATURE = partitioning.Signature(("B", "B", "B", "B"), ("B",))


def is_supported(q: Array) -> bool:
    """JAX traces and compiles a cuDNN call only with its GPU attached."""
    target, head_size = devices.get_target(q), q.shape[-1]
    capability = target.compute_capability
    if capability is None or devices.find_local_device(target.kind) is None:
        return False
    max_head_size = 256 if capability == (9, 0) else 128
    return capability >= (8, 0) and head_size % 8 == 0 and head_size <= max_head_size


def attend_causally(q: Array, k: Array, v: Array, window: int | None) -> Array:
    reach = None if window is None else (window - 1, 0)
    return _call_cudnn(q, k, v, is_causal=True, local_window_size=reach)


def attend_with_mask(
    q: Array, k: Array, v: Array, visible: Bool[Array, "B T S"], *, is_causal: bool
) -> Array:
    """With `is_causal`, the mask is square, and cuDNN skips the blocks above its diagonal."""
    # The padding query sees what the last one does, since a query that sees nothing is undefined.
    visible = jnp.pad(visible, [(0, 0), (0, q.shape[1] % 2), (0, 0)], mode="edge")
    visible = jnp.pad(visible, [(0, 0), (0, 0), (0, k.shape[1] % 2)])
    mask = jnp.broadcast_to(visible[:, None], (len(q), 1, *visible.shape[1:]))
    # JAX's own rule for `vmap` needs a mask for each head.
    attend = functools.partial(_attend_batch, is_causal)
    return partitioning.run_with_vmap_in_batch(attend, _MASKED_SIGNATURE, (q, k, v, mask))[0]


def _attend_batch(is_causal: bool, arrays: partitioning.Arrays) -> partitioning.Arrays:
    q, k, v, mask = arrays
    return (_call_cudnn(q, k, v, mask=mask, is_causal=is_causal),)


def _call_cudnn(q: Array, k: Array, v: Array, **options: Any) -> Array:
    padded = (pad_time(x, x.shape[1] + x.shape[1] % 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(*padded, implementation="cudnn", **options)[:, : q.shape[1]]
