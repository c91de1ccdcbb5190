import math

import numpy as np
import pytest
from scipy import special

from hybrid_jax import horizon
from hybrid_jax.horizon import crossing

PAPER = 0.02, 0.15, 150
DEPTHS = np.array([2, 5, 10, 15, 20, 30, 40, 50])


def test_formulas_at_the_papers_parameters():
    assert horizon.deterministic_horizon(*PAPER, 0.5) == pytest.approx(22.2646, abs=1e-4)
    assert horizon.success_bound(20, *PAPER) == pytest.approx(0.5434, abs=1e-4)
    assert horizon.success_probability(20, *PAPER) == pytest.approx(0.5380, abs=1e-4)
    assert horizon.attention_capacity_bits(96, 128_000, 128) == pytest.approx(11_275, abs=1)


def test_a_horizon_without_growth_or_without_errors():
    assert horizon.deterministic_horizon(0.1, 0, 1, 0.25) == pytest.approx(math.log(4) / 0.1)
    assert horizon.deterministic_horizon(0, 0, 1, 0.5) == math.inf
    with pytest.raises(ValueError, match="success_level"):
        horizon.deterministic_horizon(*PAPER, 1)


def simulated(base_error, slope, tried, chance=0.0):
    """Step by step. A run that went wrong still ends right by chance."""
    rng = np.random.default_rng(0)
    steps = (rng.random((tried, d)) > base_error + slope * np.arange(1, d + 1) for d in DEPTHS)
    return [np.sum(x.all(axis=1) | (rng.random(tried) < chance)) for x in steps]


@pytest.mark.parametrize("chance", [0, 0.25])
def test_the_fit_recovers_simulated_parameters(chance):
    right = simulated(0.02, 0.001, 20_000, chance)
    growing, *others = (
        horizon.fit(DEPTHS, right, 20_000, curve, chance=chance, resamples=0)
        for curve in ("growing", "constant", "linear")
    )
    assert growing.parameters == pytest.approx((0.02, 0.001), rel=0.1)
    assert growing.accuracy(growing.curve_horizon) == pytest.approx(0.5)
    assert growing.aic < min(other.aic for other in others) - 10


def test_the_simpler_curves_win_on_their_own_data():
    line = np.random.default_rng(0).binomial(5000, 0.9 - 0.015 * DEPTHS)
    for curve, right in {"constant": simulated(0.03, 0, 5000), "linear": line}.items():
        own, growing = (
            horizon.fit(DEPTHS, right, 5000, x, resamples=0) for x in (curve, "growing")
        )
        assert own.aic < growing.aic
    assert own.parameters == pytest.approx((0.9, 0.015), rel=0.03)


def test_the_curve_interval_holds_the_true_horizon_and_narrows_with_more_problems():
    few, many = (
        horizon.fit(DEPTHS, simulated(0.02, 0.001, n), n, resamples=60).curve_interval
        for n in (50, 800)
    )
    assert few[0] < 21.8 < few[1]
    assert many[0] < 21.8 < many[1]
    assert many[1] - many[0] < (few[1] - few[0]) / 2


def test_a_model_that_never_or_always_fails():
    perfect, hopeless = (horizon.fit(DEPTHS, right, 100, resamples=5) for right in (100, 0))
    assert (perfect.horizon, perfect.interval) == (math.inf, (math.inf, math.inf))
    assert (hopeless.horizon, hopeless.interval) == (1, (0, 2))
    assert hopeless.curve_horizon < 1
    assert horizon.fit(DEPTHS, simulated(0.005, 0, 500), 500, resamples=0).horizon == math.inf


def test_horizon_is_where_the_measured_accuracy_crosses_the_level():
    cliff = horizon.fit(np.arange(4, 29, 4), [20] * 6 + [0], 20, resamples=0)
    assert (cliff.horizon, cliff.interval) == (26, (24, 28))
    assert cliff.curve_horizon == math.inf
    assert horizon.fit([2, 4], [1, 0], 1, resamples=0).interval == (0, math.inf)


@pytest.mark.parametrize("tried", [5, 20, 200])
@pytest.mark.parametrize("steepness", [0.02, 0.2, 5])
@pytest.mark.parametrize("true_horizon", [10.1, 19.9])
def test_measured_interval_covers_the_true_horizon(true_horizon, steepness, tried):
    accuracy = special.expit(steepness * (true_horizon - DEPTHS))
    draws = np.random.default_rng(0).binomial(tried, accuracy, (200, len(DEPTHS)))
    counts = np.full(len(DEPTHS), tried)
    intervals = [crossing.measure_crossing(DEPTHS, right, counts, 0.5)[1] for right in draws]
    assert np.mean([low <= true_horizon <= high for low, high in intervals]) >= 0.95
