"""Where each token stands in its row and in its document, across calls."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from hybrid_jax import parallel
from pallas_kernels import segments


class Cursor(NamedTuple):
    """What a row has seen so far. Padding is not counted."""

    seen: Int[Array, " B"]
    document_start: Int[Array, " B"]
    segment_id: Int[Array, " B"]

    @classmethod
    def start(cls, batch_size: int) -> Self:
        return cls(*(jnp.full(batch_size, x, jnp.int32) for x in (0, 0, segments.NO_SEGMENT)))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Describes a call whose real tokens all come before its padding.

    Attributes:
      index: how many real tokens of the row precede each token, earlier calls included.
      document_start: the index of the first token of each token's document.
      real: false on padding.
      before: the cursor at the start of the call.
      after: the cursor at its end.
      segmented: false if the call has no segment ids, and so no padding and no boundary.
    """

    index: Int[Array, "B T"]
    document_start: Int[Array, "B T"]
    real: Bool[Array, "B T"]
    before: Cursor
    after: Cursor
    segmented: bool

    @classmethod
    def of(cls, before: Cursor, length: int, segment_ids: Int[Array, "B T"] | None) -> Self:
        index = before.seen[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
        start = jnp.broadcast_to(before.document_start[:, None], index.shape)
        real, last_id = jnp.ones_like(index, bool), before.segment_id
        if segment_ids is not None:
            real = segment_ids >= 0
            starts, last_id = segments.document_starts(segment_ids, before.segment_id)
            start = jax.lax.cummax(jnp.where(starts, index, start), axis=1)
        after = Cursor(before.seen + real.sum(1, dtype=jnp.int32), start[:, -1], last_id)
        return cls(index, start, real, before, after, segmented=segment_ids is not None)

    def own_shard(self, axis_name: str) -> Self:
        """This device's tokens. The cursors stay those of whole rows."""
        names = "index", "document_start", "real"
        own = {name: parallel.own_part(getattr(self, name), axis_name, 1) for name in names}
        return dataclasses.replace(self, **own)  # type: ignore[arg-type]

    @property
    def position(self) -> Int[Array, "B T"]:
        """Each token's position in its document."""
        return self.index - self.document_start

    @property
    def segment_ids(self) -> Int[Array, "B T"] | None:
        """An id of its own for each document, and -1 on padding."""
        return jnp.where(self.real, self.document_start, -1) if self.segmented else None

    @property
    def opens(self) -> Bool[Array, "B T"]:
        """True at each token that ends an earlier document by opening its own."""
        return jnp.diff(self.document_start, prepend=self.before.document_start[:, None]) != 0

    def continued(self, state: Array) -> Array:
        """A recurrent state, zeroed in the rows where this call opens with a new document."""
        return where_rows(self.opens[:, 0], 0, state)


def where_rows(marked: Bool[Array, " B"], x: ArrayLike, y: Array) -> Array:
    return jnp.where(marked.reshape(-1, *[1] * (y.ndim - 1)), x, y)
