"""Causal attention on a TPU, through JAX's splash kernel."""

import functools
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array

from pallas_kernels.xla.layouts import pad_time

_BLOCK_SIZES = (512, 256, 128)
_MAX_PADDING_FRACTION = 1 / 8
_MAX_BLOCK_ELEMENTS = 512 * 256  # Of q, k or v, so that both passes fit the default VMEM limit.


class _CausalMask(splash.LocalMask):
    """Evaluates only the blocks on its edges. Evaluating all takes time quadratic in length."""

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, columns = (range(size)[part] for size, part in zip(self.shape, index, strict=True))
        min_age, max_age = rows[0] + self.offset - columns[-1], rows[-1] + self.offset - columns[0]
        age_limit = max_age if self.window_size[0] is None else self.window_size[0]
        if max_age < 0 or min_age > age_limit:
            return _get_uniform_block(len(rows), len(columns), False)
        if min_age >= 0 and max_age <= age_limit:
            return _get_uniform_block(len(rows), len(columns), True)
        return super().__getitem__(index)


@functools.cache
def _get_uniform_block(row_count: int, column_count: int, is_visible: bool) -> np.ndarray:
    return np.full((row_count, column_count), is_visible)


def choose_block_size(length: int, head_size: int, window: int | None) -> int:
    """The largest that adds little padding, and is not mostly outside the window."""
    for size in _BLOCK_SIZES:
        adds_little = -length % size <= max(
            -length % _BLOCK_SIZES[-1], length * _MAX_PADDING_FRACTION
        )
        if adds_little and size * head_size <= _MAX_BLOCK_ELEMENTS and size <= (window or size):
            return size
    return _BLOCK_SIZES[-1]


def attend(
    q: Array,
    keys: tuple[Array, Array, Array | None],
    first: int,
    window: int | None,
    *,
    interpret: bool = False,
) -> Array:
    """`keys` are k, v and their segment ids. The queries are of the tokens from `first` on."""
    _, length, heads, head_size = q.shape
    block_size = choose_block_size(length, head_size, window)
    row_count = length + -length % block_size
    column_count = row_count + first + -first % block_size
    mask = _CausalMask((row_count, column_count), (window - 1 if window else None, 0), first)
    names = ("q", "kv", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    block_sizes: dict[str, Any] = {f"block_{name}": block_size for name in names}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**block_sizes),
        interpret=interpret,
    )
    q = pad_time(q * head_size**-0.5, row_count)
    k, v, ids = jax.tree.map(lambda x: pad_time(x, column_count), keys)
    if ids is not None:
        ids = splash.SegmentIds(ids[:, first : first + row_count], ids)
    o = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)), ids)
    return o.swapaxes(1, 2)[:, :length]
