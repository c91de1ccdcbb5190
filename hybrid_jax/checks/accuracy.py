"""The measure of error, and how much of it is allowed."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike


def widened(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64)


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    actual, expected = widened(actual), widened(expected)
    if actual.shape != expected.shape:
        raise ValueError(f"Expected shape {expected.shape}; got {actual.shape}.")
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def relative_errors(
    actual: Mapping[str, ArrayLike], expected: Mapping[str, ArrayLike]
) -> dict[str, float]:
    return {name: relative_error(x, expected[name]) for name, x in actual.items()}


def limit(name: str, dtype: str, state_tracking: bool = False) -> float:
    """For the result of this name, against a float64 loop. A gradient's name starts with `d_`."""
    if dtype in ("float32", "complex64"):
        return 1e-3 if state_tracking else 1e-4
    return 2e-2 if state_tracking or name.startswith("d_") else 1e-2


def worst(errors: Mapping[str, float], *, gradients: bool) -> float:
    """Among the gradients, or among the other results. NaN if any is."""
    return float(np.max([x for name, x in errors.items() if name.startswith("d_") == gradients]))
