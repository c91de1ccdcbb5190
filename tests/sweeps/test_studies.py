"""The shipped configs, and the scripts that set their results beside the papers'."""

import dataclasses
import functools
import pathlib
import runpy

import numpy as np
import pandas as pd
import pytest

from hybrid_jax import MeshConfig, load_config, tasks, write_report
from hybrid_jax.report import study
from hybrid_jax.report.results import Results
from hybrid_jax.sweep import loading
from hybrid_jax.sweep.folder import SweepFolder
from hybrid_jax.sweep.plan import plan
from hybrid_jax.training import data, mesh, program

EXPERIMENTS = pathlib.Path(__file__).parents[2] / "experiments"
PAPERS = [name for name in loading.shipped_configs() if name.endswith("_paper")]
STUDIES = [name.removesuffix("_paper") for name in PAPERS]


@functools.cache
def sample_of(name, count=2):
    """The jobs of the first task and models, at their first sizes."""
    config = load_config(name)
    models = {x: y[:count] if isinstance(y, tuple) else y for x, y in config.models.items()}
    config = config.override("tasks", config.tasks[0].name)
    return plan(dataclasses.replace(config, models=dict(list(models.items())[:count])))


@pytest.fixture
def script(monkeypatch):
    """Loads a study's script, which may import its neighbours."""
    monkeypatch.syspath_prepend(EXPERIMENTS)
    return lambda name: runpy.run_path(EXPERIMENTS / f"{name}.py")


def stored(folder, jobs, accuracy):
    """A finished folder with made-up scores."""
    folder = SweepFolder(folder)
    for job in jobs:
        folder.register(job.record, [member.id for member in job.members])
        for member in job.members:
            score = accuracy(job, member)
            result = {"status": "ok", "resumed_from": 0, "device": "none", "validation_loss": 1}
            result["tests"] = [{"accuracy": score, "overlap": 0}] * len(job.record["levels"])
            folder.save_result(job.cell.id, member.id, member._asdict() | result)
    return Results.read(folder)


@pytest.mark.parametrize("name", loading.shipped_configs())
def test_a_config_builds(name):
    assert load_config(name).sizes()


@pytest.mark.parametrize("name", STUDIES)
def test_a_studys_script_shows_its_sweep(name, script, tmp_path):
    results = stored(tmp_path, sample_of(name, 1), lambda job, member: 0.25 * member.seed)
    texts, figure = script(name)["compare"](results)
    assert f"| {results.runs.model[0]}" in texts[0]
    assert " 0.25 (" in texts[0]
    assert figure.startswith(b"\x89PNG")


def test_tables_and_report_of_several_sizes(tmp_path):
    def accuracy(job, member):
        return {"transformer": 0.08, "mamba": 0.02}[job.model_name] * job.cell.model.width

    rows = stored(tmp_path, sample_of("selective_copy"), accuracy).hardest
    assert study.table(rows, "width").splitlines()[2:] == [
        "| transformer | 0.64 | 0.96 |",
        "| mamba | 0.16 | 0.24 |",
        "| best shortcut | 0.26 | 0.26 |",
    ]
    assert study.smallest_to_reach(rows, 0.9).splitlines()[2:] == [
        "| transformer | 3,000 (1.0×) |",
        "| mamba | over 4,920 (1.6×) |",
    ]
    assert write_report(tmp_path).summary().name[0] == "transformer (1,488)"


def test_the_least_depth_is_the_first_whose_mean_passes(script):
    scores = {  # By length and depth, for two seeds.
        4: {1: (0.95, 0.95), 2: (0.5, 0.5)},
        8: {1: (1.0, 0.7), 2: (0.85, 1.0)},
        16: {1: (0.1, 0.1), 2: (0.9, 0.9)},
    }
    rows = pd.DataFrame(
        {"task": "A5", "model": "mamba", "length": length, "depth": depth, "accuracy": accuracy}
        for length, by_depth in scores.items()
        for depth, seeds in by_depth.items()
        for accuracy in seeds
    )
    depths = script("word_problems")["least_depths"](rows)
    np.testing.assert_array_equal(depths[["length", "depth"]], [[4, 1], [8, 2], [16, np.nan]])


def test_a_table_by_bin_takes_the_size_that_validation_chose():
    rows = pd.DataFrame(
        [
            ("mamba", "narrow", 0.9, 50, 0.9),
            ("mamba", "narrow", 0.9, 100, 0.2),
            ("mamba", "wide", 0.8, 50, 1.0),
            ("mamba", "wide", 0.8, 100, 1.0),
            ("lstm", "only", 1.0, 50, 1.0),
            ("lstm", "only", 1.0, 100, 0.7),
        ],
        columns=["model", "cell", "validation_accuracy", "difficulty", "accuracy"],
    ).assign(task="dyck_1", baseline=0.1)
    published = {"dyck_1": {"mamba": (1, 0.49, 0.1), "transformer": (1, 1, 1)}}
    (table, _), _ = study.by_bin(rows, published, "")
    assert table.splitlines()[2:] == [
        "| dyck_1, 50 | 0.90 [1.00] | 1.00 | 0.10 |",
        "| dyck_1, 100 | 0.20 [0.49] | 0.70 | 0.10 |",
    ]


def test_the_papers_languages_all_have_a_task_and_published_scores(script):
    names = {task.name for task in load_config("formal_languages_paper").tasks}
    assert len(names) == 27
    assert names == set(script("formal_languages")["_PUBLISHED"])


def test_a_windows_ceiling_runs_from_the_shortcut_to_one(script):
    ceiling = script("copy_windows")["ceiling"]
    task = tasks.SelectiveCopy(number_share=0.03)
    assert ceiling(task, 100, 1) == pytest.approx(task.baseline(100), abs=0.01)
    assert ceiling(task, 100, 100) == 1
    # On a long row, the latest number is within 20 tokens with this chance.
    near = 1 - 0.97**20
    assert ceiling(task, 2000, 20) == pytest.approx(near + (1 - near) * 0.25, abs=0.02)


@pytest.mark.thorough
@pytest.mark.parametrize("name", PAPERS)
def test_a_papers_config_plans_in_full_and_its_largest_models_take_a_step(name):
    """The largest hybrid, or without one, the largest model of each mixer."""
    jobs = plan(load_config(name))
    mixed = [job for job in jobs if len({x.name for x in job.cell.model.layers}) > 1]
    by_size = sorted(mixed or jobs, key=lambda job: job.record["parameters"])
    largest = {bool(mixed) or job.cell.model.layers[0].name: job.cell for job in by_size}
    for cell in largest.values():
        assert_takes_a_step(cell)


def assert_takes_a_step(cell):
    devices = mesh.build(MeshConfig(ensemble=1, data=1), 1, 2)
    compiled = program.Program(cell.model, 1.0, 0.99, devices, None, serial=True)
    stream = data.Stream(0, cell.task.curriculum[0])
    tokens, labels, _ = data.ensemble_batch(cell.task, [stream], data.Split.TRAIN, 0, 2)
    rows = program.Rows(tokens, labels, np.zeros((1, 2), np.uint32))
    controls = program.Controls(*np.full((2, 1), 1e-4, np.float32), np.ones(1, bool))
    state = compiled.step(compiled.init(np.zeros(1, np.uint32)), rows, controls)
    assert not state.diverged[0]
    assert 0 < state.loss_sum[0] < 2 * np.log(cell.task.label_count)
