"""Word problems (Merrill, Petty and Sabharwal, arXiv 2404.08819)."""

import dataclasses
from typing import Literal

import numpy as np

from hybrid_jax.options import Count
from hybrid_jax.tasks import groups, rendering
from hybrid_jax.tasks.base import NO_LABEL, Batch
from hybrid_jax.tasks.counted import CountedTask


@dataclasses.dataclass(frozen=True, kw_only=True)
class WordProblem(CountedTask):
    """Label each element of a group with the product so far. The difficulty is the length.

    Attributes:
      group: Sn, An, Zn or a product of them, such as `A4xZ5`.
      generators: the alphabet: every element by default, or `swaps`, or the elements named.
      scored: the positions that count in validation and testing. Training labels them all.
    """

    name = "word_problem"
    curriculum: tuple[Count, ...] = (20,)
    test_difficulties: tuple[Count, ...] = (20,)
    group: str = "A5"
    generators: tuple[str | int, ...] = ()
    scored: Literal["all", "last"] = "all"

    @property
    def algebra(self) -> groups.Group:
        return groups.group(self.group, self.generators)

    @property
    def vocab_size(self) -> int:
        return len(self.algebra.automaton.alphabet)

    @property
    def label_count(self) -> int:
        return len(self.algebra.elements)

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        tokens = rng.integers(self.vocab_size, size=(size, difficulty))
        labels = self.algebra.automaton.run(tokens)
        if self.scored == "last" and not training:
            labels[:, :-1] = NO_LABEL
        return Batch(tokens, labels)

    def chance(self, difficulty: int) -> float:
        whole = self.scored == "all" and not self.per_token
        return (1 / self.label_count) ** (difficulty if whole else 1)

    def baseline(self, difficulty: int) -> float:
        """Know the position and the token, and take the likeliest product before it."""
        if self.scored == "all" and not self.per_token:
            return (1 / self.vocab_size) ** (difficulty - 1)
        table, likeliest = self.algebra.automaton.transitions, [1.0]
        # Each column permutes the elements, so its inverse says where an element came from.
        sources, shares = np.argsort(table, axis=0), np.eye(1, len(table))[0]
        seen: set[int] = set()
        while len(likeliest) < difficulty:
            seen.add(hash(shares.round(12).tobytes()))
            shares = shares[sources].mean(axis=1)
            # The largest share never rises, so it is constant on a cycle.
            settled = hash(shares.round(12).tobytes()) in seen
            likeliest += [shares.max()] * (difficulty - len(likeliest) if settled else 1)
        return float(likeliest[-1] if self.scored == "last" else np.mean(likeliest))

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        elements, automaton = self.algebra
        return rendering.aligned(tokens, labels, automaton.alphabet, elements)
