"""What a layer does when `shard_map` has split its features or its rows across devices."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

import pallas_kernels as pk
from pallas_kernels.sequence_shards import Op

# For each array argument of an op, its axis of heads.
_HEAD_AXES: dict[str, tuple[int | None, ...]] = {
    "gated_delta_rule": (2, 2, 2, 2, 2),
    "delta_product": (2, 3, 3, 2, 3),
    "dplr": (2, 2, 2, 2, 2, 2),
    "ssd": (2, 2, 0, 2, 2),
    "selective_scan": (2, 2, 0, None, None),
    "diagonal_scan": (2, 2),
    "matrix_scan": (2, 2),
}


class Axes(NamedTuple):
    """The mesh axes that split features and time, if any."""

    features: str | None = None
    time: str | None = None


_axes = jax.make_user_context(default_value=Axes())


def using(axes: Axes) -> contextlib.AbstractContextManager[None]:
    return _axes(axes)


def axes() -> Axes:
    return _axes.value


def count(axis_name: str | None) -> int:
    return jax.lax.axis_size(axis_name) if axis_name else 1


def own_part(x: Array, axis_name: str | None, axis: int) -> Array:
    if axis_name is None:
        return x
    size = x.shape[axis] // count(axis_name)
    return jax.lax.dynamic_slice_in_dim(x, size * jax.lax.axis_index(axis_name), size, axis)


def joined(x: Array, axis_name: str | None, axis: int) -> Array:
    return jax.lax.all_gather(x, axis_name, axis=axis % x.ndim, tiled=True) if axis_name else x


def from_earlier_shard(x: Array) -> Array:
    """Zeros in the first."""
    name = axes().time
    return jax.lax.ppermute(x, name, [(n, n + 1) for n in range(count(name) - 1)])


def own_heads(arrays: tuple[Any, ...], head_axes: tuple[int | None, ...]) -> list[Any] | None:
    """This device's heads of each array, unless they do not divide. A lone head is shared."""
    name, pairs = axes().features, list(zip(arrays, head_axes, strict=True))
    sizes = [1 if x is None or axis is None else x.shape[axis] for x, axis in pairs]
    if name is None or max(sizes) == 1 or any(x > 1 and x % count(name) for x in sizes):
        return None
    return [
        own_part(x, name, axis) if size > 1 and axis is not None else x
        for (x, axis), size in zip(pairs, sizes, strict=True)
    ]


def on_shards(op: Op) -> Op:
    """The op on this device's heads and tokens. The output has every head."""
    features, time = axes()
    if not (features or time):
        return op
    along_time = pk.over_sequence_shards(op, time) if time else op

    def run(*arrays: Any, initial_state: Array | None, **options: Any) -> tuple[Array, Array]:
        if (own := own_heads(arrays, _HEAD_AXES[op.__name__])) is None:
            return along_time(*arrays, initial_state=initial_state, **options)
        start = None if initial_state is None else own_part(initial_state, features, 1)
        y, state = along_time(*own, initial_state=start, **options)
        return joined(y, features, 2), joined(state, features, 1)

    return run


def padded_for_shards(x: Array, value: int, least: int) -> Array:
    """Whole rows, lengthened so that each shard gets as many tokens, and at least `least`."""
    shards, length = count(axes().time), x.shape[1]
    if shards == 1:
        return x
    extra = shards * max(least, -(-length // shards)) - length
    return jnp.pad(x, [(0, 0), (0, extra)], constant_values=value)
