"""Narrow heads share the lanes of one matrix, a bundle. These move between heads and bundles."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_rule.mosaic_tpu import tiles


@dataclasses.dataclass(frozen=True)
class Bundles:
    """`count` matrices of `width` lanes, each with `size` heads side by side."""

    count: int
    size: int
    width: int

    def joined(self, per_head: Array) -> Array:
        """Takes each head's lanes from its own matrix, or fills them from its own column."""
        if self.size == 1:
            return per_head
        members = per_head.reshape(self.count, self.size, *per_head.shape[1:])
        shape = (self.count, per_head.shape[1], self.width)
        result = members[:, 0]
        for member in range(1, self.size):
            result = jnp.where(self._lanes_of(member, shape), members[:, member], result)
        return result

    def separated(self, x: Array) -> Array:
        """Gives each head a copy of its bundle, with zeros in the other heads' lanes."""
        if self.size == 1:
            return x
        members = [tiles.masked(self._lanes_of(i, x.shape), x) for i in range(self.size)]
        return jnp.stack(members, axis=1).reshape(-1, *x.shape[1:])

    def row_sums(self, x: Array) -> Array:
        """Sums each row over each head's lanes, which gives a column for each head."""
        return tiles.row_sums(self.separated(x))

    def _lanes_of(self, member: int, shape: tuple[int, ...]) -> Array:
        lanes = self.width // self.size
        return (tiles.indices(shape)[1] & -lanes) == member * lanes
