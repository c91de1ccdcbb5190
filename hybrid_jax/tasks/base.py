"""What a task provides."""

import dataclasses
import enum
from typing import Any, NamedTuple, Self

import numpy as np

from hybrid_jax.options import ConfigError, Count, NamedOptions, Natural, added, describe

NO_LABEL = -1
BLOCK_SIZE = 32
MAX_DIFFICULTY = 2**16

# A difficulty, or several numbers whose meaning is the task's own.
Stage = Count | tuple[Natural, ...]


class Split(enum.IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


class Place(NamedTuple):
    """Where a block of examples stands in a run's data."""

    seed: int
    split: Split
    step: int
    block: int
    batch_size: int


class Extent(NamedTuple):
    """Of a finite set of examples."""

    examples: int
    longest: int


class Batch(NamedTuple):
    """Examples, padded on the right.

    Attributes:
      tokens: `[B,T]` inputs.
      labels: `[B,T]`, the class to predict at each position, or `NO_LABEL`.
      content: `[B,n]` integers that are equal when two examples pose the same problem, for
        measuring how much of the test set was seen in training. The tokens by default.
    """

    tokens: np.ndarray
    labels: np.ndarray
    content: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(NamedOptions):
    """A generator of labelled sequences.

    Attributes:
      curriculum: what `sample` gets as the difficulty of each training stage, in order.
      test_difficulties: where the trained model is tested.
      per_token: an example scores the share of its labels that are right, instead of 1 if all are.
      alias: a name in place of the class's, so that one sweep can hold several variants.
    """

    family = "task"
    curriculum: tuple[Stage, ...]
    test_difficulties: tuple[Count, ...]
    per_token: bool = added(False)
    alias: str | None = added(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alias:
            object.__setattr__(self, "name", self.alias)
        if not self.curriculum or not self.test_difficulties:
            raise ConfigError(f"{self.name} needs a curriculum and test_difficulties.")
        if len(set(self.test_difficulties)) < len(self.test_difficulties):
            raise ConfigError(f"test_difficulties repeats a value: {self.test_difficulties}.")
        for stage in (*self.curriculum, *self.test_difficulties):
            for value in stage if isinstance(stage, tuple) else (stage,):
                if isinstance(value, int) and value > MAX_DIFFICULTY:
                    raise ConfigError(
                        f"Difficulty {value} of {self.name} is past the limit of {MAX_DIFFICULTY}."
                    )

    @property
    def vocab_size(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define vocab_size.")

    @property
    def label_count(self) -> int:
        """How many classes the labels range over."""
        return self.vocab_size

    @property
    def token_factors(self) -> tuple[tuple[int, ...], ...] | None:
        """For each token, ids of the factors whose embeddings the model adds."""
        return None

    @property
    def separator(self) -> int | None:
        """The token that opens each segment, if rows are packed."""
        return None

    @property
    def is_ragged(self) -> bool:
        """Whether the examples of one difficulty may differ greatly in length."""
        return False

    def labels_per_byte(self, split: Split) -> float | None:
        """If the examples are text, so that the loss can be given in bits per byte."""
        return None

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: Any, *, training: bool
    ) -> Batch:
        """Draws `size` examples. Their padded length depends on the last two arguments alone."""
        raise NotImplementedError(f"{type(self).__name__} must define sample().")

    def draw_block(self, place: Place, difficulty: Stage) -> Batch:
        """The examples of a batch from number `place.block * BLOCK_SIZE` on."""
        seed, split, step, block, _ = place
        rng = np.random.default_rng([seed, split, step, block, *np.ravel(difficulty)])
        # Validation stays on the training distribution, so that selection cannot see a shift.
        task = self.tested if split == Split.TEST else self
        return task.sample(rng, BLOCK_SIZE, difficulty, training=split == Split.TRAIN)

    def draw_identifying_block(self, size: int) -> Batch:
        """Returns the examples whose digest is a part of a cell's id."""
        return self.draw_block(Place(0, Split.TRAIN, 0, 0, size), self.curriculum[-1])

    @property
    def tested(self) -> Self:
        """The task that the test examples come from."""
        return self

    def prepared(self) -> Self:
        """The task as a sweep runs it, once all its options are set. It reads files again."""
        return self

    def extent(self, split: Split, difficulty: Stage) -> Extent | None:
        """`None` if examples are drawn without end."""
        return None

    def definition(self) -> dict[str, Any]:
        """What decides the examples, as JSON data."""
        return describe(self)

    def chance(self, difficulty: int) -> float:
        """The accuracy of a uniform guess among the possible answers."""
        raise NotImplementedError(f"{type(self).__name__} must define chance().")

    def baseline(self, difficulty: int) -> float:
        """The accuracy of the best known shortcut that does not solve the task."""
        return self.chance(difficulty)

    def level(self, difficulty: int) -> dict[str, float]:
        """What a test's score is to be compared with."""
        return {"chance": self.chance(difficulty), "baseline": self.baseline(difficulty)}

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        """One example as a person reads it."""
        pairs = zip(tokens, labels, strict=True)
        return " ".join(f"{x}" if y == NO_LABEL else f"{x}→{y}" for x, y in pairs)
