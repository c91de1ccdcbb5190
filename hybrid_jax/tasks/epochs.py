"""What the tasks on files share: an option for each split, and the order of a run's examples."""

from collections.abc import Sequence
from typing import Any

import grain

from hybrid_jax.tasks.base import BLOCK_SIZE, Place, Split

PATH_OPTIONS = {Split.TRAIN: "path", Split.VALIDATION: "validation_path", Split.TEST: "test_path"}


def block_of(rows: Sequence[Any], place: Place) -> tuple[list[Any], int]:
    """A block's rows, and its size. Training repeats shuffled epochs; other splits run out."""
    source, start = grain.MapDataset.source(rows), place.block * BLOCK_SIZE
    size = min(BLOCK_SIZE, place.batch_size - start)
    if place.split == Split.TRAIN:
        source = source.shuffle(place.seed).repeat()
        start += place.step * place.batch_size
    elif place.split == Split.VALIDATION:
        source = source.shuffle((place.seed + place.step) % 2**32)
    return [source[n] for n in range(start, min(start + size, len(source)))], size
