"""What the formal languages share (Sarrof, Veitsman and Hahn, arXiv 2405.17394)."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from hybrid_jax.options import ConfigError, Count
from hybrid_jax.tasks import rendering
from hybrid_jax.tasks.base import NO_LABEL, Batch
from hybrid_jax.tasks.counted import CountedTask

END = "$"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Language(CountedTask):
    """Strings of a language. A label is the set of symbols that may come next, the end included.

    A difficulty is the longest length. Training draws from all lengths up to it, and a test from
    those above the next easier test.
    """

    curriculum: tuple[Count, ...] = (100,)
    test_difficulties: tuple[Count, ...] = (100, 150)

    @property
    def symbols(self) -> Sequence[str]:
        raise NotImplementedError

    @property
    def next_sets(self) -> Sequence[Sequence[str]]:
        """The meaning of each label."""
        raise NotImplementedError

    def has_length(self, lengths: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def strings(
        self, rng: np.random.Generator, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and labels, `[B,max(lengths)]`. What lies past a row's length is ignored."""
        raise NotImplementedError

    @property
    def vocab_size(self) -> int:
        return len(self.symbols) + 1

    @property
    def label_count(self) -> int:
        return len(self.next_sets)

    def lengths(self, difficulty: int, training: bool) -> np.ndarray:
        easier = [x for x in self.test_difficulties if x < difficulty and not training]
        lengths = np.arange(max(easier, default=0) + 1, difficulty + 1)
        if not (possible := lengths[self.has_length(lengths)]).size:
            raise ConfigError(f"{self.name} has no string of {lengths[0]} to {difficulty} symbols.")
        return possible

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        lengths = rng.choice(self.lengths(difficulty, training), size)
        real, margin = np.arange(difficulty) < lengths[:, None], difficulty - lengths.max()
        tokens, labels = (np.pad(x, [(0, 0), (0, margin)]) for x in self.strings(rng, lengths))
        # Padding adds nothing to a fingerprint, so that a string is known in any bin.
        content = np.where(real, tokens, -1)
        return Batch(
            np.where(real, tokens, len(self.symbols)), np.where(real, labels, NO_LABEL), content
        )

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        real, sets = tokens < len(self.symbols), ["".join(x) for x in self.next_sets]
        return rendering.aligned(tokens[real], labels[real], self.symbols, sets)


def define[T: Language](base: type[T], name: str, summary: str, **defaults: object) -> type[T]:
    """A named language: `base` with other defaults."""
    kinds = {field.name: field.type for field in dataclasses.fields(base)}
    return dataclasses.make_dataclass(
        name.title().replace("_", ""),
        [(option, kinds[option], dataclasses.field(default=x)) for option, x in defaults.items()],
        bases=(base,),
        namespace={"name": name, "__doc__": summary},
        frozen=True,
        kw_only=True,
        module=base.__module__,
    )


def bins(*longest: int) -> dict[str, tuple[int, ...]]:
    """Trained on the first."""
    return {"curriculum": longest[:1], "test_difficulties": longest}
