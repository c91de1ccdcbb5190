"""What the function-composition tasks share: lengths, shifts, scoring and baselines."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Annotated

import numpy as np

from hybrid_jax.options import ConfigError, Count, Range
from hybrid_jax.tasks import guessing, rendering
from hybrid_jax.tasks.base import NO_LABEL, Batch, Stage, Task
from hybrid_jax.tasks.positions import token_at

Words = Annotated[int, Range("from 2 to 65536", lambda x: 2 <= x <= 2**16)]

# Only the last is used, as padding. The others keep the published parameter counts.
_SPECIAL = ("<bos>", "<eos>", "<pad>")
_BASELINE_TOKENS = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaggingTask(Task):
    """Random tokens, each labelled with an earlier one. The difficulty is the length.

    Attributes:
      curriculum: a stage is a length, or a pair (shortest, longest) to draw lengths from.
      words: ordinary tokens. The task's own kinds come after them.
      tail: validation and tests score only this many last positions; `None` for all.
    """

    curriculum: tuple[Stage, ...] = (100,)
    test_difficulties: tuple[Count, ...] = (100,)
    per_token: bool = True
    words: Words
    tail: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for stage in (*self.curriculum, *self.test_difficulties):
            bounds = stage if isinstance(stage, tuple) else (stage, stage)
            if len(bounds) != 2 or not self.shortest <= bounds[0] <= bounds[1]:
                raise ConfigError(
                    f"{self.name} takes a length from {self.shortest}, or a pair "
                    f"(shortest, longest) of them; got {stage}."
                )

    @property
    def shortest(self) -> int:
        """The least length at which an example can have a label."""
        raise NotImplementedError

    @property
    def own_symbols(self) -> tuple[str, ...]:
        return ()

    @property
    def answer_count(self) -> int:
        """How many tokens can be a label."""
        return self.words + len(self.own_symbols)

    def draw_tokens(self, rng: np.random.Generator, last: np.ndarray, length: int) -> np.ndarray:
        """`[B,length]` tokens, given each row's last position as `[B,1]`."""
        return rng.integers(self.words, size=(len(last), length))

    def sources(self, tokens: np.ndarray) -> np.ndarray:
        """For each position, the one whose token is its label, or a negative number."""
        raise NotImplementedError

    def shortcuts(self, tokens: np.ndarray) -> Iterable[np.ndarray]:
        """The guesses of each cheap strategy."""
        raise NotImplementedError

    def is_query(self, position: np.ndarray, last: np.ndarray) -> np.ndarray:
        return position <= last

    @property
    def vocab_size(self) -> int:
        return self.words + len(self.own_symbols) + len(_SPECIAL)

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: Stage, *, training: bool
    ) -> Batch:
        shortest, longest = np.broadcast_to(difficulty, 2)
        last, position = rng.integers(shortest - 1, longest, (size, 1)), np.arange(longest)
        tokens = self.draw_tokens(rng, last, longest)
        scored = self.is_query(position, last)
        if self.tail and not training:
            scored &= position > last - self.tail
        labels = np.where(scored, token_at(tokens, self.sources(tokens)), NO_LABEL)
        return Batch(np.where(position <= last, tokens, self.vocab_size - 1), labels)

    def chance(self, difficulty: int) -> float:
        return _guessing_scores(self.tested, difficulty)[0]

    def baseline(self, difficulty: int) -> float:
        return max(_guessing_scores(self.tested, difficulty))

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        symbols = (*(f"w{index}" for index in range(self.words)), *self.own_symbols, *_SPECIAL)
        real = tokens != self.vocab_size - 1
        return rendering.aligned(tokens[real], labels[real], symbols)


@functools.lru_cache(maxsize=256)
def _guessing_scores(task: TaggingTask, length: int) -> list[float]:
    """Of a uniform guess, and then of each shortcut, on a fixed sample."""
    rng, size = np.random.default_rng(0), _BASELINE_TOKENS // length
    tokens, labels, _ = task.sample(rng, size, length, training=False)
    kept = (labels != NO_LABEL).any(axis=1)
    shortcuts = task.shortcuts(tokens[kept])
    return guessing.scores(labels[kept], task.answer_count, shortcuts, task.per_token)
