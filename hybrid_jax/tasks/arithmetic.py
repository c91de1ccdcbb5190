"""Modular arithmetic, with brackets or without."""

import dataclasses
from typing import Annotated

import numpy as np

from hybrid_jax.options import Count, Range
from hybrid_jax.tasks import rendering
from hybrid_jax.tasks.base import NO_LABEL, Batch
from hybrid_jax.tasks.counted import CountedTask

_SIGNS = "+-*()"
_PLUS, _MINUS, _TIMES, _OPEN, _CLOSE = range(5)
_BRACKET_SHARE = 0.4


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModularArithmetic(CountedTask):
    """The value of an expression of digits, +, - and ×. The difficulty is the length.

    Products come before sums. An even length ends in =. Training also labels each digit and closing
    bracket with the value so far of the bracket that it stands in.

    Attributes:
      modulus: also the number of digits.
      brackets: without them, a finite automaton can solve it.
    """

    name = "modular_arithmetic"
    curriculum: tuple[Count, ...] = (40,)
    test_difficulties: tuple[Count, ...] = (40, 64, 128, 256)
    modulus: Annotated[int, Range("from 2 to 1000", lambda x: 2 <= x <= 1000)] = 5
    brackets: bool = False

    @property
    def symbols(self) -> list[str]:
        return [*map(str, range(self.modulus)), *_SIGNS, "="]

    @property
    def vocab_size(self) -> int:
        return self.modulus + len(_SIGNS) + 1

    @property
    def label_count(self) -> int:
        return self.modulus

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        length, rows = difficulty - 1 + difficulty % 2, np.arange(size)
        digits = rng.integers(self.modulus, size=(length, size))
        operators = rng.integers(3, size=(length, size))
        wishes = (rng.random((length, size)) < _BRACKET_SHARE) & self.brackets
        # For each open bracket: the sum of its finished terms, and the factor of the next operand.
        sums, factors = np.zeros((2, length // 2 + 2, size), int)
        factors[0], depth, term = 1, np.zeros(size, int), np.zeros(size, int)
        after_operand = np.zeros(size, bool)
        tokens = np.full((size, difficulty), self.vocab_size - 1)
        labels, value = np.full_like(tokens, NO_LABEL), term

        for at in range(length):
            spare = length - at - depth
            opens = ~after_operand & wishes[at] & (spare >= 3)
            closes = after_operand & (depth > 0) & (wishes[at] | (spare < 2))
            joins, is_digit = after_operand & ~closes, ~after_operand & ~opens
            depth += opens.astype(int) - closes
            here, adds = (depth, rows), joins & (operators[at] != _TIMES)
            after_operand = is_digit | closes

            sign = np.where(operators[at] == _MINUS, -1, 1)
            sums[here] = np.where(opens, 0, np.where(adds, value, sums[here]))
            factors[here] = np.where(joins, np.where(adds, sign, term), factors[here])
            factors[depth[opens], rows[opens]] = 1
            term = factors[here] * np.where(closes, value, digits[at]) % self.modulus
            value = (sums[here] + term) % self.modulus

            signs = np.where(joins, operators[at], np.where(opens, _OPEN, _CLOSE))
            tokens[:, at] = np.where(is_digit, digits[at], self.modulus + signs)
            labels[:, at] = np.where(after_operand & training, value, NO_LABEL)
        labels[:, -1] = value
        return Batch(tokens, labels)

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        return rendering.aligned(tokens, labels, self.symbols)
