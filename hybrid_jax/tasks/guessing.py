"""Scores guesses on a sample as a model's answers are scored."""

from collections.abc import Iterable

import numpy as np

from hybrid_jax.tasks.base import NO_LABEL


def scores(
    labels: np.ndarray, choices: int, shortcuts: Iterable[np.ndarray], per_token: bool
) -> list[float]:
    """Of a uniform guess among `choices`, and then of each shortcut. Every row needs a label."""
    scored, uniform = labels != NO_LABEL, 1 / choices
    shares = [(guesses == labels).mean(axis=1, where=scored) for guesses in shortcuts]
    if per_token:
        return [uniform, *(float(share.mean()) for share in shares)]
    whole = uniform ** scored.sum(axis=1), *(share == 1 for share in shares)
    return [float(np.mean(x)) for x in whole]
