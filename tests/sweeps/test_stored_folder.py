"""A folder written in format 1 must open whole in every later release."""

import json
import pathlib
import shutil
import subprocess
import sys

import pytest

from hybrid_jax import load_config, load_pretrained, run_sweep, write_report
from tests.sweeps import toy

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/sweeps/format_1", tmp_path / "sweep")


def test_its_report_is_whole(folder):
    results = write_report(folder)
    assert (len(results.rows), len(results.curves), results.unfinished) == (8, 8, 0)
    assert set(results.rows.task) == {"state_based_recall"}


def test_its_sweep_counts_as_finished(folder):
    before = sorted(folder.rglob("*.json"))
    run_sweep(load_config("smoke").override("models.hybrid.dtype", "float32"), folder)
    assert sorted(folder.rglob("*.json")) == before
    assert not any(folder.rglob("checkpoints"))


def test_its_checkpoint_opens_and_resumes_to_the_stored_result(tmp_path):
    folder = shutil.copytree(ROOT / "tests/sweeps/format_1_checkpoint", tmp_path / "sweep")
    changes = {"seeds": 0, "learning_rates": 1e-2, "models.shift.dtype": "float32"}
    config = toy.get_config().override("train.stop_accuracy", None)
    for change in changes.items():
        config = config.override(*change)
    with pytest.warns(UserWarning, match="of step 60, was removed"):
        assert load_pretrained(folder)([[2, 1]])[0, -1].argmax() == 2
    (path,) = folder.rglob("result.json")
    stored = json.loads(path.read_text())
    path.unlink()
    assert run_sweep(config, folder) == 0
    resumed = json.loads(path.read_text())
    assert (resumed["resumed_from"], resumed["tests"]) == (40, stored["tests"])
    assert resumed["validation_loss"] == pytest.approx(stored["validation_loss"], rel=1e-3)


def test_the_experiment_sets_it_beside_the_paper(folder):
    script = [sys.executable, ROOT / "experiments/olmo_hybrid.py", f"--workdir={folder}"]
    output = subprocess.run(script, check=True, capture_output=True, text=True).stdout
    rows = write_report(folder).rows
    means = rows[rows.selected].groupby("difficulty").accuracy.mean()
    assert f"| hybrid | {means[4]:.2f} (1.00) | {means[8]:.2f} (1.00) |" in output
    assert "| best shortcut | 0.77 | 0.73 |" in output
    assert (folder / "olmo_hybrid.png").stat().st_size > 10_000
