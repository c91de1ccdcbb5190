"""Multi-query associative recall, as zoology defines it (Arora et al., 2023)."""

import dataclasses
from typing import Annotated, Literal

import numpy as np

from hybrid_jax.options import ConfigError, Count, Positive, Range
from hybrid_jax.tasks import rendering
from hybrid_jax.tasks.base import NO_LABEL, Batch, Task

_TOKENS_FOR_EACH_PAIR = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class MQAR(Task):
    """Keys and values come in pairs. Each key then comes once more: what was its value?

    The difficulty is the length.

    Attributes:
      vocabulary: keys come from its lower half, without 0, and values from its upper half.
      pairs: in an example; one for each 16 tokens by default.
      power: the nth slot after the pairs holds a query with weight `n ** (power - 1)`.
      filler: the other tokens there, which are `random` or `zero`.
    """

    name = "mqar"
    curriculum: tuple[Count, ...] = (64,)
    test_difficulties: tuple[Count, ...] = (64,)
    per_token: bool = True
    vocabulary: Annotated[int, Range("from 4 to 2**20", lambda x: 4 <= x <= 2**20)] = 8192
    pairs: Count | None = None
    power: Positive = 0.01
    filler: Literal["random", "zero"] = "random"

    def __post_init__(self) -> None:
        super().__post_init__()
        for length in (*self.curriculum, *self.test_difficulties):
            pairs = self._pairs(length)
            if length < 4 * pairs:
                raise ConfigError(
                    f"{self.name} with {pairs} pairs takes a length from {4 * pairs}; got {length}."
                )
            if pairs >= self.vocabulary // 2:
                raise ConfigError(
                    f"vocabulary={self.vocabulary} has too few keys for {pairs} pairs."
                )

    @property
    def vocab_size(self) -> int:
        return self.vocabulary

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        pairs, half = self._pairs(difficulty), self.vocabulary // 2
        keys, values = (
            low + np.stack([rng.choice(high - low, pairs, replace=False) for _ in range(size)])
            for low, high in ((1, half), (half, self.vocabulary))
        )
        # Sorting by log weight plus Gumbel noise draws in turn without replacement.
        weights = (self.power - 1) * np.log1p(np.arange(difficulty // 2 - pairs))
        slots = np.argsort(-weights - rng.gumbel(size=(size, len(weights))), axis=1)[:, :pairs]

        tokens = rng.integers(
            self.vocabulary if self.filler == "random" else 1, size=(size, difficulty)
        )
        labels = np.full_like(tokens, NO_LABEL)
        tokens[:, : 2 * pairs : 2], tokens[:, 1 : 2 * pairs : 2] = keys, values
        np.put_along_axis(tokens, 2 * (pairs + slots), keys, axis=1)
        np.put_along_axis(labels, 2 * (pairs + slots), values, axis=1)
        return Batch(tokens, labels, tokens[:, : 2 * pairs])

    def chance(self, difficulty: int) -> float:
        return self._guessing(self.vocabulary - self.vocabulary // 2, difficulty)

    def baseline(self, difficulty: int) -> float:
        """Guess among the listed values."""
        return self._guessing(self._pairs(difficulty), difficulty)

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        half = self.vocabulary // 2
        symbols = ["_", *(f"{'k' if x < half else 'v'}{x}" for x in range(1, self.vocabulary))]
        return rendering.aligned(tokens, labels, symbols)

    def _pairs(self, length: int) -> int:
        return self.pairs or max(1, length // _TOKENS_FOR_EACH_PAIR)

    def _guessing(self, choices: int, length: int) -> float:
        return (1 / choices) ** (1 if self.per_token else self._pairs(length))
