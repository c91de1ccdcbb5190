"""Swaps of five things, as chess moves or as a story. `state_tracking` tells them as Python."""

import dataclasses
import functools
import itertools

import numpy as np

from hybrid_jax.options import Count
from hybrid_jax.tasks import groups, rendering
from hybrid_jax.tasks.base import NO_LABEL, Batch
from hybrid_jax.tasks.counted import CountedTask

# Pawns shield the white king from the queens, and its rook cannot reach the black one.
CHESS_START = "rqqqq2k/8/8/8/8/8/6PP/R6K w - - 0 1"
_FILES = "abcde"
_PEOPLE = ("baker", "pilot", "judge", "nurse", "tailor")
_OBJECTS = ("key", "ball", "coin", "map", "lamp")
_WORDS = (*_PEOPLE, *_OBJECTS, "has", "swaps", "with", "what", "?", ".", "<pad>")


@functools.cache
def _swaps() -> tuple[groups.Group, np.ndarray, np.ndarray]:
    """The group, the two slots of each swap, and what each element has in each slot."""
    group = groups.group("S5", ("swaps",))
    moved, held = (
        np.array([list(map(int, name)) for name in names])
        for names in (group.automaton.alphabet, group.elements)
    )
    return group, np.nonzero(moved != np.arange(5))[1].reshape(-1, 2), held


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SwapTask(CountedTask):
    curriculum: tuple[Count, ...] = (2, 4, 8, 16)
    test_difficulties: tuple[Count, ...] = (4, 8, 16, 32, 64)

    @property
    def label_count(self) -> int:
        return 5

    def chance(self, difficulty: int) -> float:
        return 0.2

    def baseline(self, difficulty: int) -> float:
        """Ignore the swaps, and answer as at the start."""
        return 0.2 + 0.8 * 0.5**difficulty

    def _play(self, rng: np.random.Generator, size: int, count: int) -> tuple[np.ndarray, ...]:
        """The swaps, and `[B,count,5]` what each slot holds after each."""
        group, pairs, held = _swaps()
        swaps = rng.integers(len(pairs), size=(size, count))
        return swaps, held[group.automaton.run(swaps)]


@functools.cache
def _moves() -> tuple[list[str], np.ndarray]:
    """Every move's name, and the 12 plies of each swap."""
    games = []
    for i, j in ((_FILES[a], _FILES[b]) for a, b in _swaps()[1]):
        black = f"{i}8{i}7 {j}8{j}6 {i}7{j}7 {j}6{i}6 {j}7{j}8 {i}6{i}8".split()
        games.append(list(itertools.chain(*zip(["a1b1", "b1a1"] * 3, black, strict=True))))
    names, plies = np.unique(games, return_inverse=True)
    return names.tolist(), plies


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chess(_SwapTask):
    """Black's rook and four queens trade places on the back rank. On which file is the rook?

    The difficulty counts swaps, each of 12 plies. Training asks after each, and a test at the end.
    """

    name = "chess"

    @property
    def symbols(self) -> list[str]:
        return _moves()[0]

    @property
    def vocab_size(self) -> int:
        return len(self.symbols)

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        swaps, held = self._play(rng, size, difficulty)
        tokens, asked = _moves()[1][swaps], np.s_[0 if training else -1 :]
        labels = np.full_like(tokens, NO_LABEL)
        labels[:, asked, -1] = held[:, asked].argmin(axis=2)
        return Batch(tokens.reshape(size, -1), labels.reshape(size, -1), swaps)

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        return rendering.aligned(tokens, labels, self.symbols, _FILES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntityTracking(_SwapTask):
    """Five people swap what they hold, in sentences. What does one of them have?

    The difficulty counts swaps. A test asks once. Training asks after a random share of the swaps.
    """

    name = "entity_tracking"

    @property
    def vocab_size(self) -> int:
        return len(_WORDS)

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        swaps, held = self._play(rng, size, difficulty)
        pairs = rng.permuted(_swaps()[1][swaps], axis=2)
        person = rng.integers(5, size=(*swaps.shape, 1))
        tokens = np.tile(_ids("baker swaps with baker . what has baker ?"), (*swaps.shape, 1))
        tokens[..., [0, 3, 7]] = np.concatenate([pairs, person], axis=2)
        labels = np.full_like(tokens, NO_LABEL)
        labels[..., -1:] = np.take_along_axis(held, person, axis=2)

        asked = rng.random(swaps.shape) < rng.random((size, 1)) * training
        asked[:, -1] = True
        kept = (asked[..., None] | (np.arange(9) < 5)).reshape(size, -1)
        order = np.argsort(~kept, axis=1, kind="stable")[
            :, : None if training else 5 * difficulty + 4
        ]
        opening = _ids(" ".join(f"{x} has {y} ." for x, y in zip(_PEOPLE, _OBJECTS, strict=True)))

        def told(first: np.ndarray, rest: np.ndarray, blank: int) -> np.ndarray:
            rest = np.take_along_axis(np.where(kept, rest.reshape(size, -1), blank), order, axis=1)
            return np.hstack([np.tile(first, (size, 1)), rest])

        unlabelled = np.full_like(opening, NO_LABEL)
        return Batch(
            told(opening, tokens, self.vocab_size - 1), told(unlabelled, labels, NO_LABEL), swaps
        )

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        words = (
            _WORDS[x] + ("" if y == NO_LABEL else f" → {_OBJECTS[y]}\n")
            for x, y in zip(tokens, labels, strict=True)
            if x != self.vocab_size - 1
        )
        return " ".join(words).replace(" .", ".\n").replace(" ?", "?").replace("\n ", "\n").strip()


def _ids(text: str) -> np.ndarray:
    return np.array([_WORDS.index(word) for word in text.split()])
