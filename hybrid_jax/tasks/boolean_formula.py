"""Evaluating Boolean formulas (Merrill, Li et al., arXiv 2604.03444, corollary 3.1)."""

import dataclasses
from typing import Annotated

import numpy as np

from hybrid_jax.options import Count, Range
from hybrid_jax.tasks import rendering
from hybrid_jax.tasks.base import NO_LABEL, Batch
from hybrid_jax.tasks.counted import CountedTask
from hybrid_jax.tasks.counters import prefix_arities

_SYMBOLS = "01&|~_"
_AND, _OR, _NOT, _BLANK = range(2, 6)
_CUE_TOKENS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class BooleanFormula(CountedTask):
    """Is this formula of AND, OR and NOT, in Polish notation, true? The difficulty is its length.

    Attributes:
      padding: blanks between the formula and its answer, as a multiple of its length.
    """

    name = "boolean_formula"
    curriculum: tuple[Count, ...] = (4, 8, 16, 32)
    test_difficulties: tuple[Count, ...] = (8, 16, 32, 64)
    padding: Annotated[float, Range("from 0 to 64", lambda x: 0 <= x <= 64)] = 0.0

    @property
    def vocab_size(self) -> int:
        return len(_SYMBOLS)

    @property
    def label_count(self) -> int:
        return 2

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        arities = prefix_arities(rng, np.full(size, difficulty), 2)
        formulas = np.where(arities == 1, _NOT, arities + rng.integers(2, size=arities.shape))
        blanks = round(self.padding * difficulty)
        tokens = np.pad(formulas, [(0, 0), (0, blanks)], constant_values=_BLANK)
        labels = np.full_like(tokens, NO_LABEL)
        labels[:, -1] = _values(formulas, arities)
        return Batch(tokens, labels, formulas)

    def cues(self, tokens: np.ndarray) -> np.ndarray:
        """The first tokens, which often settle the answer."""
        first = tokens[:, :_CUE_TOKENS]
        cue = first @ len(_SYMBOLS) ** np.arange(first.shape[1])
        return np.broadcast_to(cue[:, None], tokens.shape)

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        return rendering.aligned(tokens, labels, _SYMBOLS)


def _values(formulas: np.ndarray, arities: np.ndarray) -> np.ndarray:
    """From the right, on a stack."""
    rows, tops = np.arange(len(formulas)), np.cumsum(1 - arities[:, ::-1], axis=1)
    stack = np.zeros((tops.max() + 2, len(formulas)), int)
    # By token, and the stack's entries at the new top and above it.
    results = np.array(
        [[[0, 0], [0, 0]], [[1, 1], [1, 1]], [[0, 0], [0, 1]], [[0, 1], [1, 1]], [[1, 1], [0, 0]]]
    )
    for token, top in zip(formulas.T[::-1], tops.T, strict=True):
        stack[top, rows] = results[token, stack[top, rows], stack[top + 1, rows]]
    return stack[1]
