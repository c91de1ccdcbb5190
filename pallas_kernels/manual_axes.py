"""Keeps an op's arrays in step with `shard_map`'s record of what varies between devices."""

from typing import Any

import jax


def vary_like[T](arrays: T, others: Any) -> T:
    """Marks each array as varying over every mesh axis that one of `others` does."""

    def axes(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    every_axis = frozenset[str]().union(*map(axes, jax.tree.leaves(others)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(every_axis - axes(x))), to="varying"), arrays
    )


def is_tracking_variance() -> bool:
    """Whether this is traced inside a `shard_map` that has `check_vma` on."""
    names = jax.sharding.get_abstract_mesh().manual_axes
    return bool(names and jax.typeof(jax.lax.axis_index(names[0])).manual_axis_type.varying)
