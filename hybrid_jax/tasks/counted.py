"""The base of tasks whose difficulty is a plain count, and shortcuts that are measured."""

import dataclasses
import functools

import numpy as np

from hybrid_jax.options import Count
from hybrid_jax.tasks import guessing
from hybrid_jax.tasks.base import NO_LABEL, Batch, Task

_SAMPLE_TOKENS, _LEAST_EXAMPLES, _MOST_EXAMPLES = 2**19, 32, 2**13


@dataclasses.dataclass(frozen=True, kw_only=True)
class CountedTask(Task):
    """By default, its shortcut looks up the commonest label for its `cues`."""

    curriculum: tuple[Count, ...]

    def cues(self, tokens: np.ndarray) -> np.ndarray:
        """For each position, a number that holds all that the shortcut may know."""
        return tokens

    def chance(self, difficulty: int) -> float:
        return _measured(self.tested, difficulty)[0]

    def baseline(self, difficulty: int) -> float:
        return max(_measured(self.tested, difficulty))


@functools.lru_cache(maxsize=256)
def _measured(task: CountedTask, difficulty: int) -> list[float]:
    """The scores of a uniform guess, and of a table that is filled from another sample."""
    rng = np.random.default_rng(0)
    size = int(np.clip(_SAMPLE_TOKENS // difficulty, _LEAST_EXAMPLES, _MOST_EXAMPLES))
    seen, (tokens, labels, _) = (task.sample(rng, size, difficulty, training=False) for _ in "ab")
    return guessing.scores(labels, task.label_count, [_lookup(task, seen, tokens)], task.per_token)


def _lookup(task: CountedTask, seen: Batch, tokens: np.ndarray) -> np.ndarray:
    scored = seen.labels != NO_LABEL
    cues, rows = np.unique(task.cues(seen.tokens)[scored], return_inverse=True)
    counts = np.zeros((len(cues), task.label_count), np.int32)
    np.add.at(counts, (rows, seen.labels[scored]), 1)
    nearest = np.searchsorted(cues, task.cues(tokens)).clip(max=len(cues) - 1)
    return counts.argmax(axis=1)[nearest]
