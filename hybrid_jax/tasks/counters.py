"""Languages that need counters or a stack."""

import dataclasses
import string
from typing import Annotated

import numpy as np

from hybrid_jax.options import Count, Range
from hybrid_jax.tasks.languages import END, Language, bins, define

_Kinds = Annotated[int, Range("from 1 to 12", lambda x: 1 <= x <= 12)]
_OPERATORS = "~&?45678"


def _brackets(kinds: int) -> tuple[str, str]:
    """The opening and the closing ones. Past four kinds, a capital opens and its letter closes."""
    return ("([{<" + string.ascii_uppercase)[:kinds], (")]}>" + string.ascii_lowercase)[:kinds]


def _depths(rng: np.random.Generator, lengths: np.ndarray, limit: int) -> np.ndarray:
    """A fair walk from depth 0 back to 0, which turns at 0 and `limit`, and where it must."""
    walk = np.zeros((lengths.max() + 1, len(lengths)), int)
    for at, rises in enumerate(rng.random((len(walk) - 1, len(lengths))) < 0.5):
        room = walk[at] < np.minimum(limit, lengths - at - 1)
        walk[at + 1] = walk[at] + np.where((walk[at] == 0) | (rises & room), 1, -1)
    return walk[1:].T


@dataclasses.dataclass(frozen=True, kw_only=True)
class Brackets(Language):
    """A language of matched pairs.

    Attributes:
      kinds: of bracket.
    """

    kinds: _Kinds

    @property
    def symbols(self) -> str:
        return "".join(_brackets(self.kinds))

    def has_length(self, lengths: np.ndarray) -> np.ndarray:
        return lengths % 2 == 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shuffle(Brackets):
    """Brackets that balance within each kind, however the kinds interleave."""

    @property
    def next_sets(self) -> list[str]:
        opening, closing = _brackets(self.kinds)
        closers = (
            [x for n, x in enumerate(closing) if mask >> n & 1] for mask in range(2**self.kinds)
        )
        return [opening + ("".join(x) or END) for x in closers]

    def strings(
        self, rng: np.random.Generator, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        opens = np.diff(_depths(rng, lengths, lengths.max()), prepend=0) > 0
        rows, unclosed = np.arange(len(lengths)), np.zeros((len(lengths), self.kinds), int)
        tokens, labels, place = (
            np.empty_like(opens, int),
            np.empty_like(opens, int),
            1 << np.arange(self.kinds),
        )
        for at, noise in enumerate(rng.random((opens.shape[1], *unclosed.shape))):
            kind = (noise + ((unclosed > 0) | opens[:, at, None])).argmax(axis=1)
            unclosed[rows, kind] += 2 * opens[:, at] - 1
            tokens[:, at], labels[:, at] = kind, (unclosed > 0) @ place
        return tokens + self.kinds * ~opens, labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundedDyck(Brackets):
    """Well-nested brackets of several kinds, up to a depth.

    Attributes:
      depth: the most that are open at once.
    """

    name = "bounded_dyck"
    curriculum: tuple[Count, ...] = (700,)
    test_difficulties: tuple[Count, ...] = (700, 1400)
    kinds: _Kinds = 8
    depth: Count = 10

    @property
    def next_sets(self) -> list[str]:
        opening, closing = _brackets(self.kinds)
        return [opening + END, *(opening + x for x in closing), *closing]

    def strings(
        self, rng: np.random.Generator, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        depth = _depths(rng, lengths, self.depth)
        opens, kinds = np.diff(depth, prepend=0) > 0, rng.integers(self.kinds, size=depth.shape)
        # The top of the stack is the bracket that last opened to this depth.
        by_depth = np.argsort(depth, axis=1, kind="stable")
        opened = np.take_along_axis(opens, by_depth, axis=1) * np.arange(depth.shape[1])
        source = np.take_along_axis(by_depth, np.maximum.accumulate(opened, axis=1), axis=1)
        top = np.empty_like(kinds)
        np.put_along_axis(top, by_depth, np.take_along_axis(kinds, source, axis=1), axis=1)
        tokens = np.where(opens, kinds, self.kinds + np.roll(top, 1, axis=1))
        return tokens, np.where(depth == 0, 0, 1 + top + self.kinds * (depth == self.depth))


def prefix_arities(rng: np.random.Generator, lengths: np.ndarray, most: int) -> np.ndarray:
    """The arity of each token of an expression in prefix notation; 0 for an operand.

    Operators come as often as keeps the number of missing operands level.
    """
    shape, missing = (lengths.max(), len(lengths)), np.ones(len(lengths), int)
    arities = rng.integers(1, most + 1, shape)
    for at, wanted in enumerate(rng.random(shape) < 2 / (most + 1)):
        left = lengths - at - 1
        fitting = np.minimum(arities[at], left - missing + 1).clip(0)
        arities[at] = fitting * (wanted | (missing == 1))
        missing += arities[at] - 1
    return arities.T


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefixExpression(Language):
    """Well-formed Boolean expressions in prefix notation. Only the syntax is asked for.

    Attributes:
      arity: there is an operator for each number of operands up to this.
    """

    arity: Annotated[int, Range("from 1 to 8", lambda x: 1 <= x <= len(_OPERATORS))]

    @property
    def symbols(self) -> str:
        return "01" + _OPERATORS[: self.arity]

    @property
    def next_sets(self) -> list[str]:
        return [END, self.symbols]

    def has_length(self, lengths: np.ndarray) -> np.ndarray:
        return lengths > 0

    def strings(
        self, rng: np.random.Generator, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        arities = prefix_arities(rng, lengths, self.arity)
        tokens = np.where(arities > 0, arities + 1, rng.integers(2, size=arities.shape))
        return tokens, (np.arange(arities.shape[1]) < lengths[:, None] - 1).astype(int)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EqualRuns(Language):
    """A run of each letter in turn, all of one length.

    Attributes:
      letters: how many.
    """

    letters: Annotated[int, Range("from 2 to 26", lambda x: 2 <= x <= 26)]

    @property
    def symbols(self) -> str:
        return string.ascii_lowercase[: self.letters]

    @property
    def next_sets(self) -> list[str]:
        return ["ab", *self.symbols[1:], END]

    def has_length(self, lengths: np.ndarray) -> np.ndarray:
        return lengths % self.letters == 0

    def strings(
        self, rng: np.random.Generator, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        letters = np.arange(lengths.max() + 1) // (lengths[:, None] // self.letters)
        return letters[:, :-1], np.where(letters[:, :-1] == 0, 0, letters[:, 1:])


COUNTERS = {
    task.name: task
    for task in (
        define(Shuffle, "dyck_1", "Balanced brackets of one kind.", kinds=1, **bins(50, 100, 150)),
        *(
            define(
                Shuffle, f"shuffle_{n}", f"{n} kinds of bracket, each balanced.", kinds=n, **lengths
            )
            for n, lengths in (
                (2, bins(50, 100, 150)),
                (4, bins(100, 150, 200)),
                (6, bins(100, 150, 200)),
            )
        ),
        *(
            define(
                PrefixExpression,
                f"boolean_{n}",
                f"Prefix expressions with up to {n} operands each.",
                arity=n,
                **bins(50, 100, 150),
            )
            for n in (3, 5)
        ),
        define(EqualRuns, "anbn", "aⁿbⁿ.", letters=2, **bins(200, 400, 600)),
        define(EqualRuns, "anbncn", "aⁿbⁿcⁿ.", letters=3, **bins(450, 900, 1350)),
        define(EqualRuns, "anbncndn", "aⁿbⁿcⁿdⁿ.", letters=4, **bins(800, 1600, 2400)),
    )
}
