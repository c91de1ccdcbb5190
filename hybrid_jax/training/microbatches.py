"""Splits a batch whose rows differ in length, so that an example costs about its own length."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybrid_jax.tasks.base import NO_LABEL

_MIN_LENGTH = 32
_MAX_PADDING_RATIO = 4  # Of the padded positions in a batch to those of its examples.


class Microbatch(NamedTuple):
    """Some rows of each member's batch.

    Attributes:
      rows: `[members, n]` indices into the batch.
      is_included: `[members, n]`. A row for which this is false is only padding here.
      length: the number of positions to compute.
    """

    rows: np.ndarray
    is_included: np.ndarray
    length: int

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Returns these rows of an array with axes `[members, batch, ...]`."""
        members = np.arange(len(array))[:, None]
        return (array[..., : self.length] if array.ndim == 3 else array)[members, self.rows]

    def gather_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.where(self.is_included[..., None], self.gather(labels), NO_LABEL)


def split_by_length(labels: np.ndarray, row_multiple: int) -> Iterator[Microbatch]:
    """Yields at least one microbatch, and includes each labelled row in exactly one.

    Lengths are rounded up to a power of two. While the longest rows would cause too much padding,
    they run `row_multiple` at a time, and the remaining rows run as one batch of the full size.
    At most two shapes therefore compile for each length.

    Args:
      labels: `[members, batch, length]`. A row ends with its last label, as models are causal.
      row_multiple: the number of devices that share the rows of a microbatch.
    """
    _, batch_size, max_length = labels.shape
    is_labelled = labels != NO_LABEL
    ends = np.maximum(max_length - is_labelled[..., ::-1].argmax(axis=2), _MIN_LENGTH)
    lengths = np.minimum(2 ** np.ceil(np.log2(ends)).astype(int), max_length)
    lengths[~is_labelled.any(axis=2)] = 0
    while lengths.any():
        longest = int(lengths.max())
        needed = max(lengths.sum(axis=1).max(), batch_size * _MIN_LENGTH)
        if batch_size * longest <= _MAX_PADDING_RATIO * needed:
            break
        is_longest = lengths == longest
        order = np.argsort(~is_longest, axis=1, kind="stable")
        for start in range(0, is_longest.sum(axis=1).max(), row_multiple):
            rows = order[:, start : start + row_multiple]
            yield Microbatch(rows, np.take_along_axis(is_longest, rows, axis=1), longest)
        lengths[is_longest] = 0
    if lengths.any() or not is_labelled.any():
        rows = np.broadcast_to(np.arange(batch_size), lengths.shape)
        yield Microbatch(rows, lengths > 0, max(int(lengths.max()), min(_MIN_LENGTH, max_length)))
