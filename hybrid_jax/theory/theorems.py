"""The results that a verdict of "not expressible" may rest on."""

from typing import NamedTuple

from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.automata import Cycle


class Theorem(NamedTuple):
    source: str
    statement: str
    assumptions: tuple[str, ...] = ()

    def __str__(self) -> str:
        assumed = f" It assumes {' and '.join(self.assumptions)}." if self.assumptions else ""
        return f"{self.source}: {self.statement}{assumed}"


class NotExpressibleError(ConfigError):
    """No weights exist for what was asked."""

    def __init__(self, theorem: Theorem, witness: Cycle) -> None:
        super().__init__(f"This language is not star-free: {witness}. {theorem}")
        self.theorem, self.witness = theorem, witness


STAR_FREE = Theorem(
    "Sarrof, Veitsman and Hahn (arXiv 2405.17394), theorems 2 and 4",
    "at any depth and width, diagonal recurrences with nonnegative gates follow a regular language "
    "at all lengths only if it is star-free, so they cannot count modulo anything, as parity does.",
    ("finite precision",),
)
NONNEGATIVE_EIGENVALUES = Theorem(
    "Grazzi et al. (arXiv 2411.12537), theorem 1",
    "at any depth and width, linear recurrences with only nonnegative eigenvalues cannot solve "
    "parity at all lengths, because on a run of one token their output becomes constant.",
    ("finite precision",),
)
THRESHOLD_CIRCUITS = Theorem(
    "Merrill, Petty and Sabharwal (arXiv 2404.08819), corollary 4.7, and Merrill, Li et al. "
    "(arXiv 2604.03444), lemma 1",
    "a fixed stack of attention and diagonal recurrences is in TC⁰, so it solves no NC¹-hard "
    "problem at all lengths.",
    ("TC⁰ ≠ NC¹", "precision logarithmic in the length"),
)
WINDOWS = Theorem(
    "Cooper et al. (arXiv 2603.08859), theorem 3.7",
    "windowed attention cannot tell apart two inputs that differ only further back than its "
    "windows add up to, so it gets one of them wrong.",
)
MEMORY = Theorem(
    "Merrill, Li et al. (arXiv 2604.03444), lemma 2, and Cooper et al. (arXiv 2603.08859), "
    "theorems 4.2 and 4.5",
    "a state must tell apart all beginnings that some ending can ask about, or else the model gets "
    "one of those inputs wrong.",
    ("finite precision",),
)
