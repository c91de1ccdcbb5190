"""Parity: the simplest state-tracking task."""

import dataclasses
from typing import Literal

import numpy as np

from hybrid_jax.options import Count
from hybrid_jax.tasks.base import NO_LABEL, Batch, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parity(Task):
    """Say after each bit whether the ones so far are odd. The difficulty is the length.

    Attributes:
      scored: the positions that count in validation and testing. Training labels them all, and so
        covers every shorter length too.
    """

    name = "parity"
    curriculum: tuple[Count, ...] = (40,)
    test_difficulties: tuple[Count, ...] = (40, 64, 128, 256)
    scored: Literal["all", "last"] = "all"

    @property
    def vocab_size(self) -> int:
        return 2

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        bits = rng.integers(2, size=(size, difficulty), dtype=np.int32)
        labels = np.bitwise_xor.accumulate(bits, axis=1)
        if self.scored == "last" and not training:
            labels[:, :-1] = NO_LABEL
        return Batch(bits, labels)

    def chance(self, difficulty: int) -> float:
        return 0.5 if self.scored == "last" or self.per_token else 0.5**difficulty

    def baseline(self, difficulty: int) -> float:
        """Repeating the bit is right until a bit follows a one."""
        if self.per_token and self.scored == "all":
            return (difficulty + 1) / (2 * difficulty)
        return 0.5 ** (difficulty - 1 if self.scored == "all" else min(difficulty - 1, 1))
