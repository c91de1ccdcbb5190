"""The three tasks of Olmo Hybrid (Merrill, Li et al., arXiv 2604.03444, section 3)."""

import dataclasses
from typing import ClassVar, Literal

import numpy as np
from scipy import special

from hybrid_jax.options import ConfigError, Count, Natural, NonNegative
from hybrid_jax.tasks.base import Batch, Stage, Task
from hybrid_jax.tasks.compact_form import CompactForm
from hybrid_jax.tasks.programs import NO_QUERY, SWAPS, VARIABLES, Programs
from hybrid_jax.tasks.text_form import TextForm

_SHARE_WITHOUT_EARLY_QUERIES = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgramTask(Task):
    """A program that ends in a query. Training examples have earlier queries too.

    Attributes:
      form: `compact` has a position for each statement; `text` is the paper's Python text.
      extra_queries: in the compact form, queries added to a training example, as a multiple of
        the difficulty.
      min_statements: in the compact form, more queries fill a training example to this length.
        Swaps are first learned on short programs, and only if these have many labels.
    """

    has_bits: ClassVar[bool]
    has_variables: ClassVar[bool]
    form: Literal["compact", "text"] = "compact"
    extra_queries: NonNegative = 0.45
    min_statements: Natural = 32
    curriculum: tuple[Stage, ...] = (4, 8, 16, 32, 64, 128)
    test_difficulties: tuple[Count, ...] = (4, 8, 16, 32, 64, 128)

    def __post_init__(self) -> None:
        super().__post_init__()
        for stage in self.curriculum:
            self._counts(stage)  # It raises for a stage of the wrong form.

    @property
    def _largest(self) -> int:
        return max(max(self._counts(x)) for x in (*self.curriculum, *self.test_difficulties))

    @property
    def encoding(self) -> CompactForm | TextForm:
        if self.form == "text":
            return TextForm()
        return CompactForm(max(len(VARIABLES), self._largest))

    @property
    def vocab_size(self) -> int:
        return self.encoding.vocab_size

    @property
    def label_count(self) -> int:
        return self.encoding.label_count

    @property
    def token_factors(self) -> tuple[tuple[int, ...], ...] | None:
        return self.encoding.token_factors

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: Stage, *, training: bool
    ) -> Batch:
        bit_count, swap_count = self._counts(difficulty)
        variables = len(VARIABLES) * self.has_variables
        bits = rng.integers(2, size=(size, bit_count))
        swaps = rng.integers(len(SWAPS), size=(size, swap_count))
        if self.has_bits:
            values = rng.integers(bit_count, size=(size, variables))
        else:
            values = np.tile(np.arange(variables), (size, 1))
        times = np.full((size, 1), swap_count)
        if training:
            times = np.hstack([self._early_query_times(rng, size, bit_count, swap_count), times])
        targets = rng.integers(variables or bit_count, size=times.shape)
        programs = Programs(bits, values, swaps, times, targets)
        return Batch(*self.encoding.encode(programs, training), np.hstack([bits, values, swaps]))

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        return self.encoding.render(tokens, labels)

    def _counts(self, stage: Stage) -> tuple[int, int]:
        """Of bits and of swaps."""
        if not isinstance(stage, tuple):
            return stage * self.has_bits, stage * self.has_variables
        if not (self.has_bits and self.has_variables and len(stage) == 2 and stage[0]):
            raise ConfigError(
                f"{self.name} has no stage {stage}. A stage is a difficulty or, for "
                "state_based_recall, a pair (bits, swaps) with at least one bit."
            )
        return stage[0], stage[1]

    def _early_query_times(
        self, rng: np.random.Generator, size: int, bits: int, swaps: int
    ) -> np.ndarray:
        if self.form == "compact":
            others = bits + len(VARIABLES) * self.has_variables + swaps + 1
            count = max(round(self.extra_queries * max(bits, swaps)), self.min_statements - others)
            return rng.integers(swaps + 1, size=(size, count))
        gap = 2 ** rng.integers(max(swaps, 1).bit_length(), size=(size, 1))
        wanted = rng.random((size, 1)) >= _SHARE_WITHOUT_EARLY_QUERIES
        times = np.arange(1, swaps)
        return np.where(wanted & (times % gap == 0), times, NO_QUERY)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateTracking(ProgramTask):
    """Five variables start at 0 to 4 and are swapped n times. What does one of them hold?"""

    name = "state_tracking"
    has_bits, has_variables = False, True

    def chance(self, difficulty: int) -> float:
        return 1 / len(VARIABLES)

    def baseline(self, difficulty: int) -> float:
        """Ignore the swaps, and answer with the starting value."""
        return 0.2 + 0.8 * 0.5**difficulty


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recall(ProgramTask):
    """A list of m bits. What is the bit at one index?"""

    name = "recall"
    has_bits, has_variables = True, False

    def chance(self, difficulty: int) -> float:
        return 0.5

    def baseline(self, difficulty: int) -> float:
        """Ignore the index, and answer with the list's majority."""
        return float(_majority_accuracy(difficulty, np.array([0.5]))[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateBasedRecall(ProgramTask):
    """Five pointers into n bits are swapped n times. What is the bit at one of them?"""

    name = "state_based_recall"
    has_bits, has_variables = True, True
    # Lookups come before swaps: fewer seeds stall than when both are learned at once.
    curriculum: tuple[Stage, ...] = ((4, 0), (8, 0), (16, 0), (4, 2), 4, 8, 16, 32, 64, 128)

    def chance(self, difficulty: int) -> float:
        return 0.5

    def baseline(self, difficulty: int) -> float:
        """Ignore the swaps, and answer with the majority of the five bits pointed to."""
        share_of_ones = np.arange(difficulty + 1) / difficulty
        likelihood = _binomial(difficulty, np.array([0.5]))[0]
        return float(likelihood @ _majority_accuracy(len(VARIABLES), share_of_ones))


def _majority_accuracy(count: int, p: np.ndarray) -> np.ndarray:
    """How often one of `count` bits, each 1 with probability p, equals their majority."""
    ones = np.arange(count + 1)
    return _binomial(count, p) @ np.maximum(ones, count - ones) / count


def _binomial(count: int, p: np.ndarray) -> np.ndarray:
    ones, p = np.arange(count + 1), p[:, None]
    log_ways = -np.log1p(count) - special.betaln(ones + 1, count - ones + 1)
    return np.exp(log_ways + special.xlogy(ones, p) + special.xlog1py(count - ones, -p))
