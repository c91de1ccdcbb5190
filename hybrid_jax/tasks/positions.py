"""Looking back along rows of tokens."""

import numpy as np

from hybrid_jax.tasks.base import NO_LABEL


def latest(marked: np.ndarray) -> np.ndarray:
    """The last marked position up to each one, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(marked.shape[1]), -1), axis=1)


def token_at(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`NO_LABEL` where the position is negative."""
    positions = np.broadcast_to(positions, tokens.shape)
    return np.where(positions < 0, NO_LABEL, np.take_along_axis(tokens, positions.clip(0), 1))
