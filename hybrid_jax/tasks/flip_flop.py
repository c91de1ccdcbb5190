"""The flip-flop language (Liu et al., 2023)."""

import dataclasses
from typing import Annotated, Self

import numpy as np

from hybrid_jax.options import Count, Range
from hybrid_jax.tasks.languages import END, Language
from hybrid_jax.tasks.positions import latest, token_at

_Share = Annotated[float, Range("at least 0 and below 1", lambda x: 0 <= x < 1)]
_WRITE, _READ, _IGNORE = 2, 3, 4
_ANY_BIT, _INSTRUCTION = 2, 3  # Labels 0 and 1 are the bit that a read must give.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlipFlop(Language):
    """Instructions to write, read or ignore, each with a bit. A read gives the last bit written.

    Every string has the longest even length that the difficulty allows.

    Attributes:
      ignore_share: how often an instruction is to ignore: 0.98 is sparse, and 0.1 dense.
      test_ignore_share: the share in test examples, if it differs.
    """

    name = "flip_flop"
    curriculum: tuple[Count, ...] = (512,)
    test_difficulties: tuple[Count, ...] = (512,)
    ignore_share: _Share = 0.8
    test_ignore_share: _Share | None = None

    @property
    def symbols(self) -> str:
        return "01wri"

    @property
    def next_sets(self) -> list[str]:
        return ["0", "1", "01", "wri", "wri" + END]

    @property
    def tested(self) -> Self:
        if self.test_ignore_share is None:
            return self
        return dataclasses.replace(self, ignore_share=self.test_ignore_share)

    def has_length(self, lengths: np.ndarray) -> np.ndarray:
        return (lengths % 2 == 0) & (lengths >= 4)

    def lengths(self, difficulty: int, training: bool) -> np.ndarray:
        return super().lengths(difficulty, training=True)[-1:]

    def strings(
        self, rng: np.random.Generator, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = len(lengths), lengths.max() // 2
        bits, acts = rng.integers(2, size=(2, *shape))
        instructions = np.where(rng.random(shape) < self.ignore_share, _IGNORE, _WRITE + acts)
        instructions[:, 0], instructions[:, -1] = _WRITE, _READ
        reads = instructions == _READ
        bits = np.where(reads, token_at(bits, latest(instructions == _WRITE)), bits)
        pairs = (instructions, bits), (np.where(reads, bits, _ANY_BIT), _INSTRUCTION + reads)
        tokens, labels = (np.stack(pair, axis=2).reshape(len(lengths), -1) for pair in pairs)
        return tokens, labels

    def cues(self, tokens: np.ndarray) -> np.ndarray:
        """The token and the one before, which is the bit to read if it was just written."""
        return tokens + self.vocab_size * np.roll(tokens, 1, axis=1)
