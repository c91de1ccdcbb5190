"""The selection of a setting, and the interval over test examples."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hybrid_jax import run_sweep, tasks, write_report
from hybrid_jax.report import selection
from tests.sweeps import toy
from tests.sweeps.test_sweep import rewrite_results
from tests.tasks.test_overlap import create_words


def select_rate(scores):
    """`scores` maps (rate, seed) to a validation score."""
    rows = [("cell", rate, seed, score, 1.0) for (rate, seed), score in scores.items()]
    runs = pd.DataFrame(
        rows, columns=["cell", "rate", "seed", "validation_score", "validation_loss"]
    )
    (rate,) = runs[selection.select_runs(runs, ["rate"])].rate.unique()
    return rate


@pytest.mark.parametrize(
    "scores",
    [
        {(1, 0): 0.0, (1, 1): 0.0, (2, 0): 1.0},  # More seeds do not win.
        {(1, 0): 0.5, (1, 1): 1.0, (2, 0): 0.6},  # Nor does an easy seed that only one has.
        {(1, 0): 0.9, (2, 0): 1.0, (2, 1): 0.0, (3, 1): 0.0, (3, 0): 0.1},
        {(1, 0): 0.2, (2, 1): 0.7},
        {(1, 0): -np.inf, (1, 1): -1.0, (2, 0): -3.0, (2, 1): -3.0, (3, 0): -4.0},
    ],
)
def test_settings_are_compared_on_shared_seeds(scores):
    assert select_rate(scores) == 2


@given(st.lists(st.lists(st.integers(0, 64), min_size=3, max_size=3), min_size=1, max_size=5))
def test_full_grid_selects_the_best_mean(table):
    scores = {(r, s): x / 64 for r, row in enumerate(table) for s, x in enumerate(row)}
    assert sum(table[select_rate(scores)]) == max(map(sum, table))


def test_interval_counts_shared_test_rows_once_and_drawn_ones_for_each_seed(tmp_path, capsys):
    rows = [f"{' '.join(x)},{x[0]}" for x in itertools.product("abcd", repeat=4)]
    (tmp_path / "rows.csv").write_text("\n".join(["input,target", *rows]))
    generated = toy.Previous(curriculum=6, test_difficulties=6)
    config = toy.get_config().override("seeds", (0, 1, 2)).override("learning_rates", 1e-2)
    config = config.override("tasks", (tasks.FileTask(path=tmp_path / "rows.csv"), generated))
    run_sweep(config.override("train.steps", 5), tmp_path / "sweep")
    summary = write_report(tmp_path / "sweep").summary()
    for line, count in zip(summary.itertuples(), (26, 300), strict=True):
        # The ends of Wilson's interval are the proportions whose score test has p = 0.05.
        for end in (line.accuracy_low, line.accuracy_high):
            variance = stats.norm.ppf(0.975) ** 2 * end * (1 - end) / count
            assert (line.accuracy - end) ** 2 == pytest.approx(variance, abs=1e-12)
        assert line.accuracy_low < line.accuracy_high
    assert "unknown" not in capsys.readouterr().out


@pytest.mark.thorough
def test_report_states_excluded_text_and_unmeasured_overlap(tmp_path):
    chapter, directory = create_words(1500, 0), tmp_path / "sweep"
    (tmp_path / "book.txt").write_text(f"{chapter}\n\n{chapter}")
    config = toy.get_config().override("seeds", 0).override("learning_rates", 1e-2)
    config = config.override("tasks", (tasks.Text(path=tmp_path / "book.txt"),))
    run_sweep(config.override("train.steps", 2), directory)
    (row,) = write_report(directory).rows.itertuples()
    assert (row.overlap, row.excluded_training_text) == (0, pytest.approx(1 / 9, abs=0.001))
    assert "11.11% of the training text repeats" in (directory / "report.html").read_text()

    rewrite_results(directory, lambda result: {"excludes_held_out_text": False})
    assert write_report(directory).rows.overlap.isna().all()
    assert "text: not measured" in (directory / "report.html").read_text()
