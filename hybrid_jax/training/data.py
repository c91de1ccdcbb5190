"""Batches as pure functions of (seed, split, step, block, difficulty), prefetched by Grain."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import grain
import numpy as np

from hybrid_jax.lengths import bucket
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.base import BLOCK_SIZE, NO_LABEL, Batch, Place, Split, Stage, Task

_PREFETCH = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)


class Stream(NamedTuple):
    seed: int
    difficulty: Stage


class Examples(NamedTuple):
    """With a leading ensemble axis or without."""

    tokens: np.ndarray
    labels: np.ndarray
    fingerprints: np.ndarray


class Share(NamedTuple):
    """What one of several hosts draws of a batch, and the length on which they agree."""

    members: range
    rows: range
    length: int


class Lengths(NamedTuple):
    train: int  # The longest in training.
    test: int  # The longest in validation and testing.
    buckets: frozenset[int]  # Every padded length.


def examples(
    task: Task,
    seed: int,
    split: Split,
    step: int,
    difficulty: Stage,
    size: int,
    rows: range | None = None,
) -> Examples:
    """A batch of `size`, or only some of its rows."""
    rows = range(size) if rows is None else rows
    first, skipped = divmod(rows.start, BLOCK_SIZE)
    blocks = [
        task.draw_block(Place(seed, split, step, block, size), difficulty)
        for block in range(first, -(-rows.stop // BLOCK_SIZE))
    ]
    for block in blocks:
        _check_block(task, block, f"{task.name} at difficulty {difficulty}", split)
    if len({block.tokens.shape[1] for block in blocks}) > 1:
        blocks = _equally_long(blocks, task.vocab_size - 1)
    columns = zip(*((b.tokens, b.labels, _fingerprints(b)) for b in blocks), strict=True)
    return Examples(*(np.concatenate(x)[skipped : skipped + len(rows)] for x in columns))


def draw_blocks(
    task: Task, seed: int, split: Split, difficulty: Stage, count: int
) -> Iterator[tuple[range, Examples]]:
    """Yields the first `count` examples of step 0 with their rows, one block at a time."""
    for start in range(0, count, BLOCK_SIZE):
        rows = range(start, min(start + BLOCK_SIZE, count))
        yield rows, examples(task, seed, split, 0, difficulty, count, rows)


def ensemble_batch(
    task: Task,
    streams: Sequence[Stream],
    split: Split,
    step: int,
    size: int,
    share: Share | None = None,
    window: range | None = None,
) -> Examples:
    """A batch for each stream, padded to one length. Outside a host's share, it is blank.

    With `window`, only those rows are returned. It must contain the rows of `share`.
    """
    window = window or range(size)
    members, rows, length = share or (range(len(streams)), range(size), 0)
    own = {streams[index] for index in members}
    drawn = {s: examples(task, s.seed, split, step, s.difficulty, size, rows) for s in own}
    length = padded_length(task, length or max(batch.tokens.shape[1] for batch in drawn.values()))
    tokens = np.zeros((len(streams), len(window), length), np.int32)
    labels, fingerprints = np.full_like(tokens, NO_LABEL), np.zeros(tokens.shape[:2], np.uint64)
    for index in members:
        batch = drawn[streams[index]]
        target_rows = np.s_[index, rows.start - window.start : rows.stop - window.start]
        for whole, part in (tokens, batch.tokens), (labels, batch.labels):
            whole[target_rows][:, : part.shape[1]] = part
        fingerprints[target_rows] = batch.fingerprints
    return Examples(tokens, labels, fingerprints)


def draw_evaluation_batches(
    task: Task,
    streams: Sequence[Stream],
    split: Split,
    step: int,
    count: int,
    size: int,
    share: Share | None = None,
) -> Iterator[Examples]:
    """Yields `count` examples or more, in batches of `size`. Each is padded on its own."""
    total = count + -count % size
    drawn_count = size if share else math.lcm(size, BLOCK_SIZE)  # No block is drawn twice.
    members, own_rows, length = share or (range(len(streams)), range(drawn_count), 0)
    for start in range(0, total, drawn_count):
        rows = range(start + own_rows.start, min(start + own_rows.stop, total))
        window = range(start, min(start + drawn_count, total))
        drawn = ensemble_batch(
            task, streams, split, step, total, Share(members, rows, length), window
        )
        for offset in range(0, len(window), size):
            yield Examples(*(x[:, offset : offset + size] for x in drawn))


def training_batches(
    task: Task, streams: Sequence[Stream], steps: range, size: int, share: Share | None = None
) -> Iterable[Examples]:
    dataset = grain.MapDataset.range(steps.start, steps.stop)
    batches = dataset.map(
        lambda step: ensemble_batch(task, streams, Split.TRAIN, step, size, share)
    )
    return batches.to_iter_dataset(_PREFETCH)


def longest(task: Task, split: Split, difficulty: Stage) -> int:
    """No example is longer."""
    extent = task.extent(split, difficulty)
    return extent.longest if extent else examples(task, 0, split, 0, difficulty, 1).tokens.shape[1]


def padded_length(task: Task, length: int) -> int:
    """Lengths fall in a few buckets, so that stages share compiled programs."""
    return bucket(length) if len(task.curriculum) > 1 else length + -length % 8


def probe(task: Task) -> Lengths:
    """Checks a few examples of every difficulty, and returns their lengths."""

    def length(split: Split, difficulty: Stage) -> int:
        tokens, labels, _ = examples(task, 0, split, 0, difficulty, BLOCK_SIZE)
        where = f"{task.name} at difficulty {difficulty}"
        if len(tokens) != BLOCK_SIZE:
            raise ConfigError(f"{where} must give {BLOCK_SIZE} examples; got {len(tokens)}.")
        repeated = examples(task, 0, split, 0, difficulty, BLOCK_SIZE)
        if not all(map(np.array_equal, (tokens, labels), repeated)):
            raise ConfigError(
                f"{where} gives other examples for the same seed. Draw only from rng."
            )
        if (labels == NO_LABEL).all():
            raise ConfigError(f"{where} gives no labels.")
        return longest(task, split, difficulty)

    train = [length(Split.TRAIN, difficulty) for difficulty in task.curriculum]
    test = [length(Split.VALIDATION, difficulty) for difficulty in task.curriculum]
    test += [length(Split.TEST, difficulty) for difficulty in task.test_difficulties]
    return Lengths(max(train), max(test), frozenset(padded_length(task, x) for x in train + test))


def _check_block(task: Task, block: Batch, source: str, split: Split) -> None:
    """Compiled code cannot raise, and would turn a value that is out of range into NaN."""
    tokens, labels = np.asarray(block.tokens), np.asarray(block.labels)
    if tokens.ndim != 2 or tokens.shape != labels.shape:
        raise ConfigError(
            f"{source} must give tokens and labels of one shape [{BLOCK_SIZE}, T]; "
            f"got {tokens.shape} and {labels.shape}."
        )
    for kind, values, start, option in (
        ("token", tokens, 0, "vocab_size"),
        ("label", labels, NO_LABEL, "label_count"),
    ):
        is_valid = (values >= start) & (values < getattr(task, option))
        if values.dtype.kind == "f":
            is_valid &= values == np.floor(values)
        if not is_valid.all():
            raise ConfigError(
                f"{source} gives {kind}s outside {option}={getattr(task, option)}: a "
                f"{split.name.lower()} example has the {kind} {values[~is_valid][0]}."
            )


def _equally_long(blocks: list[Batch], padding: int) -> list[Batch]:
    length = max(block.tokens.shape[1] for block in blocks)

    def padded(x: np.ndarray, value: int) -> np.ndarray:
        return np.pad(x, [(0, 0), (0, length - x.shape[1])], constant_values=value)

    return [Batch(padded(x, padding), padded(y, NO_LABEL), content) for x, y, content in blocks]


def _fingerprints(batch: Batch) -> np.ndarray:
    """A 64-bit hash of each example's content: a random linear form, wrapping around."""
    content = (batch.tokens if batch.content is None else batch.content).astype(np.uint64)
    return (content + 1) @ np.asarray(np.random.PCG64(0).random_raw(content.shape[1]))
