"""The depth at which measured accuracy falls to a level, with no assumed curve."""

import math

import numpy as np
from scipy import optimize, stats

_TAIL_PROBABILITY = 0.025


def measure_crossing(
    depths: np.ndarray, right: np.ndarray, tried: np.ndarray, level: float
) -> tuple[float, tuple[float, float]]:
    """Returns the depth, and its 95% interval. Infinity stands for any depth past the deepest.

    The only assumption is that true accuracy, which is 1 at depth 0, does not rise with depth. The
    estimate interpolates the isotonic regression of the accuracies. The interval runs from the
    last depth that is significantly above `level` to the first that is significantly below it.
    Exact binomial tests go inwards from each end and stop at the first that is not significant, so
    they need no correction for their number.
    """
    depths, indices = np.unique(depths, return_inverse=True)
    right, tried = np.bincount(indices, right), np.bincount(indices, tried)
    accuracy = optimize.isotonic_regression(right / tried, weights=tried, increasing=False).x
    depths, accuracy = np.r_[0, depths, math.inf], np.r_[1, accuracy]
    estimate = math.inf
    if (accuracy <= level).any():
        after = int(np.argmax(accuracy <= level))
        pair = [after, after - 1]
        estimate = float(np.interp(level, accuracy[pair], depths[pair]))

    is_above = stats.binom.sf(right - 1, tried, level) <= _TAIL_PROBABILITY
    is_below = stats.binom.cdf(right, tried, level) <= _TAIL_PROBABILITY
    above_count, below_count = np.cumprod(is_above).sum(), np.cumprod(is_below[::-1]).sum()
    low = math.inf if is_above.all() else float(depths[above_count])
    return estimate, (low, float(depths[-1 - below_count]))
