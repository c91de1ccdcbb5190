"""Attention's keys and values, in a ring buffer."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from hybrid_jax.mixers.layout import Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """A row's real token number n lies in slot `n % slots`."""

    keys: Float[Array, "B slots H D"]
    values: Float[Array, "B slots H D"]
    grows: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike, grows: bool = False) -> Self:
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), grows)

    @property
    def slots(self) -> int:
        return self.keys.shape[1]

    def numbers(self, count: Int[Array, " B"]) -> Int[Array, "B slots"]:
        """Of the token in each slot after `count` tokens. An empty slot has a negative one."""
        last = count[:, None] - 1
        return last - (last - jnp.arange(self.slots)[None]) % self.slots

    def oldest_first(self, count: Int[Array, " B"]) -> tuple[Int[Array, "B slots"], Array, Array]:
        """Those numbers in order, and copies of their keys and values."""
        index = count[:, None] - self.slots + jnp.arange(self.slots)[None]
        where = jnp.arange(len(count))[:, None], index % self.slots
        return index, self.keys[where], self.values[where]

    def resized(self, slots: int) -> Self:
        """With a fixed number of slots. If that differs, no token may have wrapped around yet."""
        widths = [(0, 0), (0, max(0, slots - self.slots)), (0, 0), (0, 0)]
        keys, values = (jnp.pad(x[:, :slots], widths) for x in (self.keys, self.values))
        return type(self)(keys, values, grows=False)

    def append(self, keys: Array, values: Array, layout: Layout) -> Self:
        extra = keys.shape[1] if self.grows else 0
        slots = self.slots + extra
        kept = layout.real & (layout.index >= layout.after.seen[:, None] - slots)
        where = jnp.arange(len(keys))[:, None], jnp.where(kept, layout.index % slots, slots)

        def write(old: Array, new: Array) -> Array:
            old = jnp.pad(old, [(0, 0), (0, extra), (0, 0), (0, 0)])
            return old.at[where].set(new, mode="drop")

        return type(self)(write(self.keys, keys), write(self.values, values), self.grows)
