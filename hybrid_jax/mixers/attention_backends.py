"""Calls the best of JAX's attention implementations for the platform."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hybrid_jax.mixers import cudnn_attention
from pallas_kernels import devices, differentiation, dispatch, manual_axes, partitioning

_MIN_BAND, _MIN_SPLASH_BAND = 32, 2048
_MAX_CAUSAL_BLOCKS = 8  # Each has its own shape, and so adds to the compile time.
_SIGNATURE = partitioning.Signature(("BTH", "BTG", "BTG", "BT"), ("BTH",))
_NO_FORWARD_MODE = (
    "Fused attention has no forward-mode derivative. "
    "Trace inside pallas_kernels.use_implementation('reference')."
)


class _Keys(NamedTuple):
    k: Array
    v: Array
    ids: Array | None


class _Backend(NamedTuple):
    """An `implementation` of `jax.nn.dot_product_attention`, and its queries for each call."""

    implementation: Literal["xla", "cudnn"]
    min_block: int
    max_block: int


# XLA holds a block's scores for every head. cuDNN holds only its mask.
_XLA, _CUDNN = _Backend("xla", 128, 256), _Backend("cudnn", 4096, 4096)


def causal(
    q: Float[Array, "B T H D"],
    k: Float[Array, "B past+T HK D"],
    v: Float[Array, "B past+T HK D"],
    window: int | None,
    segment_ids: Int[Array, "B past+T"] | None,
) -> Float[Array, "B T H D"]:
    """A token sees the tokens up to itself that have its id and lie within its window.

    The queries are those of the last T tokens. No more than `window` tokens precede them.
    """
    if window is not None and window >= k.shape[1]:
        window = None
    run_xla = functools.partial(_attend_in_blocks, _XLA, window)
    if _can_use_splash(q) and k.shape[1] == q.shape[1]:
        fused = {"tpu": functools.partial(_splash_on_shards, window)}
    elif _can_use_cudnn(q):
        fused = {"cuda": functools.partial(_attend_with_cudnn, window)}
    else:
        return run_xla(q, k, v, segment_ids)
    arrays = differentiation.forbid_forward_mode((q, k, v, segment_ids), _NO_FORWARD_MODE)
    return jax.lax.platform_dependent(*arrays, **fused, default=run_xla)


def from_token(
    q: Array, k: Array, v: Array, window: int | None, segment_ids: Array | None, first: Array
) -> Array:
    """`causal`, for the queries of the tokens from number `first` on."""
    backend = _CUDNN if _can_use_cudnn(q) else _XLA
    return _attend_in_turn(backend, q, _Keys(k, v, segment_ids), first, window)


def one_token(
    q: Float[Array, "B 1 H D"],
    k: Float[Array, "B slots HK D"],
    v: Float[Array, "B slots HK D"],
    visible: Bool[Array, "B slots"],
) -> Float[Array, "B 1 H D"]:
    """A decoding step, over keys in any order."""
    return _masked(q, k, v, visible[:, None])


def splash(
    q: Array,
    k: Array,
    v: Array,
    window: int | None,
    segment_ids: Array | None,
    interpret: bool = False,
) -> Array:
    """The kernel skips blocks outside the window, but only after the host has looked at each one.

    Long rows therefore go in bands, or tracing would take time quadratic in length.
    """
    from hybrid_jax.mixers import splash_attention  # Slow to import.

    attend = functools.partial(splash_attention.attend, interpret=interpret)
    keys = _Keys(k, v, segment_ids)
    if window is None or q.shape[1] <= 2 * max(window, _MIN_SPLASH_BAND):
        return attend(q, keys, 0, window)
    return _banded_blocks(attend, q, keys, window, _MIN_SPLASH_BAND)


def _splash_on_shards(window: int | None, *arrays: Array) -> Array:
    def run_shard(arrays: partitioning.Arrays) -> partitioning.Arrays:
        q, k, v, segment_ids = arrays
        return (splash(q, k, v, window, segment_ids),)

    return partitioning.run_on_auto_shards(run_shard, _SIGNATURE, arrays)[0]


def _can_fuse(q: Array) -> bool:
    """The fused kernels round their operands to 16 bits."""
    is_reference = dispatch.get_context_implementation("attention") == "reference"
    return q.dtype == jnp.bfloat16 and not is_reference


def _can_use_splash(q: Array) -> bool:
    """JAX's kernel does not declare how its results vary, which `check_vma` requires."""
    is_tpu = devices.get_target(q).platform == "tpu"
    return is_tpu and _can_fuse(q) and not manual_axes.is_tracking_variance()


def _can_use_cudnn(q: Array) -> bool:
    return _can_fuse(q) and cudnn_attention.is_supported(q)


def _attend_with_cudnn(
    window: int | None, q: Array, k: Array, v: Array, ids: Array | None
) -> Array:
    if ids is None and k.shape[1] == q.shape[1]:
        return cudnn_attention.attend_causally(q, k, v, window)
    return _attend_in_blocks(_CUDNN, window, q, k, v, ids)


def _attend_in_blocks(
    backend: _Backend, window: int | None, q: Array, k: Array, v: Array, ids: Array | None
) -> Array:
    if devices.get_platform() == "cpu" and k.shape[1] == q.shape[1]:
        # Or else XLA fuses the gradients' transposes into one slow loop.
        q, k, v = jax.lax.optimization_barrier((q, k, v))
    if window is None or q.shape[1] <= max(window, _MIN_BAND):
        return _triangular_blocks(backend, q, _Keys(k, v, ids), window)
    attend = functools.partial(_attend, backend)
    return _banded_blocks(attend, q, _Keys(k, v, ids), window, _MIN_BAND)


def _triangular_blocks(backend: _Backend, q: Array, keys: _Keys, window: int | None) -> Array:
    """Each block of queries meets only the keys up to its end, which halves the work."""
    length, past = q.shape[1], keys.k.shape[1] - q.shape[1]
    blocks = min(-(-length // backend.min_block), _MAX_CAUSAL_BLOCKS)
    size = -(-length // blocks)
    outputs = []
    for start in range(0, length, size):
        visible = jax.tree.map(lambda x, end=past + start + size: x[:, :end], keys)
        block = q[:, start : start + size]
        outputs.append(_attend_in_turn(backend, block, visible, past + start, window))
    return jnp.concatenate(outputs, axis=1)


def _banded_blocks(
    attend: Callable[..., Array], q: Array, keys: _Keys, window: int, least: int
) -> Array:
    """Each block of queries meets its own keys and a window before: length × window in all."""
    batch, length = q.shape[:2]
    size, past = max(window, least), keys.k.shape[1] - length
    padded = length + -length % size

    def blocks(x: Array) -> Array:
        return x[:, :padded].reshape(-1, size, *x.shape[2:])

    def with_previous(x: Array) -> Array:
        x = _pad_time(x, size - past, padded - length)
        return jnp.concatenate([blocks(x)[:, -window:], blocks(x[:, size:])], axis=1)

    # The zeros that pad the first block then match no real token.
    ids = jnp.ones(keys.k.shape[:2], jnp.int32) if keys.ids is None else keys.ids + 1
    keys = jax.tree.map(with_previous, keys._replace(ids=ids))
    o = attend(blocks(_pad_time(q, 0, padded - length)), keys, window, window)
    return o.reshape(batch, padded, *q.shape[2:])[:, :length]


def _attend_in_turn(
    backend: _Backend, q: Array, keys: _Keys, first: Array | int, window: int | None
) -> Array:
    """Holds one block's scores at a time, in both passes, so that memory is linear in length."""
    (batch, length, *rest), size = q.shape, backend.max_block
    if length <= size:
        return _attend(backend, q, keys, first, window)
    spare = -length % size
    keys = jax.tree.map(lambda x: _pad_time(x, 0, spare), keys)
    blocks = _pad_time(q, 0, spare).reshape(batch, -1, size, *rest).swapaxes(0, 1)
    firsts = first + size * jnp.arange(len(blocks))
    attend = jax.checkpoint(lambda x: _attend(backend, x[0], keys, x[1], window))
    return (
        jax.lax.map(attend, (blocks, firsts)).swapaxes(0, 1).reshape(batch, -1, *rest)[:, :length]
    )


def _attend(
    backend: _Backend, q: Array, keys: _Keys, first: Array | int, window: int | None
) -> Array:
    """The queries are those of the keys' tokens from number `first` on."""
    age = first + jnp.arange(q.shape[1])[None, :, None] - jnp.arange(keys.k.shape[1])[None, None]
    visible = age >= 0 if window is None else (age >= 0) & (age < window)
    if keys.ids is not None:
        own = jax.lax.dynamic_slice_in_dim(keys.ids, first, q.shape[1], axis=1)
        visible &= own[:, :, None] == keys.ids[:, None]
    if backend.implementation == "xla":
        return _masked(q, keys.k, keys.v, visible)
    is_causal = isinstance(first, int) and first == 0 and q.shape[1] == keys.k.shape[1]
    return cudnn_attention.attend_with_mask(q, keys.k, keys.v, visible, is_causal=is_causal)


def _masked(q: Array, k: Array, v: Array, visible: Array) -> Array:
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        return jax.nn.dot_product_attention(q, k, v, mask=visible[:, None])


def _pad_time(x: Array, before: int, after: int) -> Array:
    return jnp.pad(x, [(0, 0), (before, after)] + [(0, 0)] * (x.ndim - 2))
