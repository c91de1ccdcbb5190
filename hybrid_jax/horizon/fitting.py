"""Fits accuracy against depth by maximum likelihood, and finds where it falls to a level."""

import dataclasses
import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from hybrid_jax.horizon import crossing, formulas

Curve = Literal["growing", "constant", "linear"]

_RESAMPLES = 1000
_TINY = 1e-9
_MOST_HAZARD = 1e4


@dataclasses.dataclass(frozen=True)
class Fit:
    """Accuracy is `chance + (1 - chance) s`, where at depth d, with `(a, b) = parameters`:

    | `curve` | s | |
    |---|---|---|
    | `growing` | exp(-a d - b d (d + 1) / 2) | a is the base error, b `growth / effective_length` |
    | `constant` | exp(-a d) | b is 0 |
    | `linear` | a - b d, within [0, 1] | |

    Attributes:
      aic: Akaike's criterion. On the same data, the curve with the lowest fits best.
      r_squared: the share of the variance of the depths' accuracies that the curve explains.
      horizon: where the measured accuracy crosses the success level, whatever the curve. It is
        infinite if that is past the deepest test.
      interval: 95% for `horizon`. Its ends are tested depths.
      curve_horizon: where the fitted curve crosses the success level.
      curve_interval: 95% for `curve_horizon` if the curve is right, from resampling the problems.
    """

    curve: Curve
    parameters: tuple[float, float]
    chance: float
    aic: float
    r_squared: float
    horizon: float
    interval: tuple[float, float]
    curve_horizon: float
    curve_interval: tuple[float, float] | None

    def accuracy(self, depths: ArrayLike) -> np.ndarray:
        return _accuracy(self.curve, self.parameters, np.asarray(depths, float), self.chance)


def fit(
    depths: ArrayLike,
    right: ArrayLike,
    tried: ArrayLike,
    curve: Curve = "growing",
    *,
    chance: float = 0.0,
    success_level: float = 0.5,
    resamples: int = _RESAMPLES,
) -> Fit:
    """At each depth, `right` of `tried` problems were solved."""
    depths, right, tried = np.broadcast_arrays(
        *(np.asarray(x, float) for x in (depths, right, tried))
    )
    if depths.ndim != 1 or len(np.unique(depths)) < 2 or depths.min() < 1:
        raise ValueError(f"A fit needs two or more depths, each at least 1; got {depths}.")
    if not ((right >= 0) & (right <= tried) & (tried > 0)).all():
        raise ValueError(f"Need 0 ≤ right ≤ tried and 0 < tried; got {right} of {tried}.")
    if not 0 <= chance < success_level < 1:
        raise ValueError(f"Need 0 ≤ chance < success_level < 1; got {chance} and {success_level}.")
    if curve not in ("growing", "constant", "linear"):
        raise ValueError(f"curve must be 'growing', 'constant' or 'linear'; got {curve!r}.")

    # In these units, each parameter changes the curve at the deepest test by about its size.
    deepest = depths.max()
    units = np.array([1, 1 / deepest] if curve == "linear" else [1 / deepest, 2 / deepest**2])
    bounds = [(0, _MOST_HAZARD), (0, 0 if curve == "constant" else _MOST_HAZARD)]

    def best(counts: np.ndarray, starts: list[np.ndarray]) -> optimize.OptimizeResult:
        def loss(scaled: np.ndarray) -> float:
            accuracy = _accuracy(curve, scaled * units, depths, chance).clip(_TINY, 1 - _TINY)
            wrong = special.xlog1py(tried - counts, -accuracy)
            return -float(np.sum(special.xlogy(counts, accuracy) + wrong))

        found = (optimize.minimize(loss, x, method=method, bounds=bounds) for x in starts)
        return min(found, key=lambda result: result.fun)

    def horizon(scaled: np.ndarray) -> float:
        a, b = scaled * units
        depth = _crossing(curve, a, b, (success_level - chance) / (1 - chance))
        return depth if depth <= deepest else math.inf

    # Where a curve lies flat at chance or at 1, a gradient says nothing.
    method, sizes = "Nelder-Mead", (0.1, 1.0, 10.0, 100.0)
    starts = [np.array([1 if curve == "linear" else x, x * (curve != "constant")]) for x in sizes]
    found, interval = best(right, starts), None
    if resamples:
        draws = np.random.default_rng(0).binomial(
            tried.astype(int), right / tried, (resamples, len(depths))
        )
        horizons = [horizon(best(counts, [found.x + 0.01 * starts[1]]).x) for counts in draws]
        low, high = np.quantile(horizons, [0.025, 0.975], method="inverted_cdf")
        interval = float(low), float(high)
    a, b = map(float, found.x * units)
    observed = right / tried
    residual = np.mean((observed - _accuracy(curve, (a, b), depths, chance)) ** 2)
    r_squared = float(1 - residual / observed.var()) if observed.var() else math.nan
    aic = 2 * found.fun + 2 * (1 if curve == "constant" else 2)
    measured = crossing.measure_crossing(depths, right, tried, success_level)
    return Fit(curve, (a, b), chance, aic, r_squared, *measured, horizon(found.x), interval)


def _accuracy(curve: Curve, parameters: ArrayLike, depths: np.ndarray, chance: float) -> np.ndarray:
    a, b = np.asarray(parameters)
    if curve == "linear":
        return chance + (1 - chance) * np.clip(a - b * depths, 0, 1)
    return chance + (1 - chance) * np.exp(-a * depths - b * depths * (depths + 1) / 2)


def _crossing(curve: Curve, a: float, b: float, level: float) -> float:
    if curve != "linear":  # Half of b joins a, because the formula has d² for d (d + 1).
        return formulas.deterministic_horizon(a + b / 2, b, 1, level)
    if a <= level:
        return 0.0
    return float((a - level) / b) if b else math.inf
