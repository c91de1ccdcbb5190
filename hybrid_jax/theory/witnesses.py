"""Pairs of inputs that differ only near their start, and need different labels at their end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hybrid_jax import tasks
from hybrid_jax.tasks.olmo_hybrid import ProgramTask
from hybrid_jax.tasks.positions import token_at
from hybrid_jax.tasks.programs import SWAPS, VARIABLES, Programs
from hybrid_jax.tasks.tagging import TaggingTask
from hybrid_jax.theory import catalogue


class Pair(NamedTuple):
    """Two inputs that the task can pose at its hardest test.

    Attributes:
      tokens: `[2,T]`.
      labels: `[2]`, at the last position.
    """

    tokens: np.ndarray
    labels: np.ndarray

    @property
    def shared(self) -> int:
        """How many last tokens they have in common."""
        return int(np.argmax((self.tokens[0] != self.tokens[1])[::-1]))


def far_pair(task: tasks.Task) -> Pair | None:
    make = catalogue.entry_for(task, _PAIRS)
    pair = make and make(task, max(task.test_difficulties))
    return pair if pair and pair.labels.min() >= 0 and pair.labels[0] != pair.labels[1] else None


def _tagged(
    task: TaggingTask, length: int, starts: list[list[int]], fill: int, end: list[int]
) -> Pair:
    tokens = np.full((2, length), fill)
    tokens[:, length - len(end) :] = end
    tokens[:, : len(starts[0])] = starts
    return Pair(tokens, token_at(tokens, task.sources(tokens))[:, -1])


def _selective_copy(task: tasks.SelectiveCopy, length: int) -> Pair:
    """One number or another, and no more after it. With one offset, only the word can differ."""
    nearest, *others = np.argsort(task.offsets).tolist()
    end = [1] + [0] * task.offsets[nearest]
    if others and length > task.offsets[others[0]]:
        return _tagged(task, length, [[task.words + nearest], [task.words + others[0]]], 0, end)
    return _tagged(task, len(end), [[0], [1]], 0, [task.words + nearest])


def _decoding_recall(task: tasks.DecodingRecall, length: int) -> Pair | None:
    """The bits spell word 0, which comes first and never again."""
    end = [task.words] * (task.words.bit_length() - 1)
    if length < len(end) + 2:
        return None
    return _tagged(task, length, [[0, 1], [0, task.words - 1]], 1, end)


def _multi_key_recall(task: tasks.MultiKeyRecall, length: int) -> Pair | None:
    key = [1] * task.key_length
    if length < 2 * len(key) + 2:
        return None
    return _tagged(task, length, [[*key, 0], [*key, task.words - 1]], 0, key)


def _needle(task: tasks.Needle, length: int) -> Pair:
    return _tagged(task, length, [[task.words, 0], [task.words, 1]], 0, [task.words + 1])


def _product(task: tasks.Parity | tasks.WordProblem, length: int) -> Pair:
    tokens = np.zeros((2, length), int)
    tokens[1, 0] = task.vocab_size - 1
    return Pair(tokens, catalogue.machine(task).automaton.run(tokens)[:, -1])


def _flip_flop(task: tasks.FlipFlop, length: int) -> Pair:
    strings = (f"w{bit}{'i0' * (length // 2 - 2)}r" for bit in "01")
    return Pair(np.array([[*map(task.symbols.index, x)] for x in strings]), np.arange(2))


def _program(task: ProgramTask, count: int) -> Pair:
    """The first bit differs, or else the first swap. The query is about it."""
    bits = np.zeros((2, count * task.has_bits), int)
    values = np.tile(np.arange(len(VARIABLES) * task.has_variables) * (not task.has_bits), (2, 1))
    swaps = np.full((2, count * task.has_variables), len(SWAPS) - 1)
    (bits if task.has_bits else swaps)[:, 0] = 0, 1
    times = np.full((2, 1), swaps.shape[1])
    tokens, labels = task.encoding.encode(Programs(bits, values, swaps, times, 0 * times), False)
    asked = labels[0].argmax()
    return Pair(tokens[:, : asked + 1], labels[:, asked])


_PAIRS: dict[type, Callable[[Any, int], Pair | None]] = {
    tasks.SelectiveCopy: _selective_copy,
    tasks.DecodingRecall: _decoding_recall,
    tasks.MultiKeyRecall: _multi_key_recall,
    tasks.Needle: _needle,
    tasks.Parity: _product,
    tasks.WordProblem: _product,
    tasks.FlipFlop: _flip_flop,
    ProgramTask: _program,
}
