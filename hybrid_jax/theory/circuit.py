"""A construction before it meets a model: features of tokens, a few steps, and logits."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from hybrid_jax.theory.signals import Signal
from hybrid_jax.theory.steps.base import Step


@dataclasses.dataclass
class Circuit:
    """Each step reads the residual stream, and adds to it.

    Attributes:
      summary: how it works, in a sentence or two.
      vocab_size: input tokens.
      token_factors: as in `ModelConfig`. Features are then given for factors, not for tokens.
      channels: of the stream, the constant among them.
      steps: in the order in which they run.
      logits: the right label leads by about 1.
    """

    summary: str
    vocab_size: int
    token_factors: tuple[tuple[int, ...], ...] | None = None
    channels: int = 1
    steps: list[Step] = dataclasses.field(default_factory=list)
    logits: Signal = dataclasses.field(init=False)
    _features: list[tuple[slice, np.ndarray]] = dataclasses.field(default_factory=list)

    @property
    def rows(self) -> int:
        """Of the embedding."""
        return int(np.max(self.token_factors)) + 1 if self.token_factors else self.vocab_size

    def fresh(self, count: int) -> Signal:
        """Channels that are zero until a step writes to them."""
        self.channels += count
        return Signal(np.eye(self.channels, count, count - self.channels))

    def embed(self, table: ArrayLike) -> Signal:
        """Channels that start as the token's row of `table`, or as zeros past its end."""
        table = np.asarray(table, float)
        table = table.reshape(len(table), -1)
        self._features.append((slice(self.channels, self.channels + table.shape[1]), table))
        return self.fresh(table.shape[1])

    def marks(self, rows: ArrayLike) -> Signal:
        """1 for the tokens, or the factors, that are listed."""
        return self.embed(np.isin(np.arange(self.rows), rows))

    def embedding(self) -> np.ndarray:
        """`[rows, channels]`, without the constant."""
        embedding = np.zeros((self.rows, self.channels))
        for channels, table in self._features:
            embedding[: len(table), channels] = table
        return embedding

    @property
    def can_be_tied(self) -> bool:
        """Whether the logits are the embeddings' products with some of the stream's channels."""
        read = sorted(self.logits.channels)
        weights = self.logits.matrix[read].T
        return not self.token_factors and np.array_equal(self.embedding()[:, read], weights)
