"""Sweeps and their reports, through the Python interface."""

import dataclasses
import json
import re
import shutil

import pandas as pd
import pytest
from scipy import stats

import hybrid_jax
from hybrid_jax import ConfigError, run_sweep, write_report
from hybrid_jax.report.results import Results, wilson
from hybrid_jax.sweep.folder import SweepFolder
from hybrid_jax.sweep.plan import plan
from hybrid_jax.training.ensemble import Ensemble
from tests.sweeps import toy

CONFIG = toy.get_config()
ONE_RUN = CONFIG.override("seeds", 0).override("learning_rates", 5e-2)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    assert run_sweep(CONFIG, folder) == 0
    write_report(folder)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def snapshot(folder, pattern="*"):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def stored(folder):
    return [json.loads(content) for content in snapshot(folder, "result.json").values()]


def rewrite_results(folder, change):
    for path, content in snapshot(folder, "result.json").items():
        result = json.loads(content)
        del result["checksum"]
        path.write_text(json.dumps(result | change(result)))


def test_results_have_a_row_for_each_run_and_difficulty(finished):
    rows = pd.read_csv(finished / "results.csv")
    assert len(rows) == len(rows.drop_duplicates(["seed", "learning_rate", "difficulty"])) == 8
    assert list(rows.selected) == list(rows.learning_rate == 5e-2)
    assert (rows[rows.selected].accuracy == 1).all()
    assert (rows[~rows.selected].accuracy < 0.6).all()
    constants = rows[["task", "model", "parameters", "baseline", "status", "resumed_from"]]
    count = 4 * 8 + (8 * 8 + 8) + 8 + 8 + 8 * 4
    assert constants.drop_duplicates().values.tolist() == [
        ["previous", "shift", count, 0.25, "ok", 0]
    ]


def test_report_is_self_contained_and_warns_at_the_edge_of_the_grid(finished):
    page = (finished / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert page.count("<img") == 5
    assert "best rate is the grid&#39;s highest" in page
    assert "2 of 2" in page


def test_selection_reads_validation_alone(copy):
    rewrite_results(copy, lambda run: {"validation_accuracy": 1 - run["validation_accuracy"]})
    runs = Results.read(SweepFolder(copy)).runs
    assert set(runs[runs.selected].learning_rate) == {1e-4}


def test_wilson_interval_matches_scipy():
    for right in (0, 37, 100):
        expected = stats.binomtest(right, 100).proportion_ci(method="wilson")
        assert wilson(right / 100, 100) == pytest.approx(tuple(expected), abs=1e-12)


def test_a_grown_grid_trains_only_the_new_runs(copy):
    before = snapshot(copy, "result.json")
    run_sweep(CONFIG.override("seeds", (0, 1, 2, 3)).override("train.checkpoint_every", 99), copy)
    after = snapshot(copy, "result.json")
    assert len(after) == 8
    assert after.items() > before.items()


def test_an_ensemble_that_does_not_fit_is_split(finished, tmp_path):
    run_sweep(CONFIG.override("mesh.memory_gb", 1e-6).override("mesh.ensemble", 1), tmp_path)
    assert {run["ensemble"]["members"] for run in stored(finished)} == {4}
    assert {run["ensemble"]["members"] for run in stored(tmp_path)} == {1}
    split, whole = (Results.read(SweepFolder(x)).rows.accuracy for x in (tmp_path, finished))
    assert list(split) == list(whole)


def test_running_out_of_memory_halves_the_ensemble(tmp_path, monkeypatch):
    run = Ensemble.run

    def tight(ensemble, *hooks):
        if len(ensemble.members) > 1:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return run(ensemble, *hooks)

    monkeypatch.setattr(Ensemble, "run", tight)
    assert run_sweep(CONFIG.override("seeds", 0), tmp_path) == 0
    assert [run["status"] for run in stored(tmp_path)] == ["ok", "ok"]


def test_a_failed_cell_spares_the_rest_and_is_retried(tmp_path):
    broken = [True]

    class Fragile(toy.Previous):
        name = "fragile"

        def sample(self, rng, *arguments, **options):
            if broken and rng.bit_generator.seed_seq.entropy[2] == 5:
                raise OSError("<disk> is gone")
            return super().sample(rng, *arguments, **options)

    config = dataclasses.replace(ONE_RUN, tasks=(toy.Previous(), Fragile()))
    assert run_sweep(config, tmp_path) == 1
    runs = write_report(tmp_path).runs
    assert dict(zip(runs.task, runs.status, strict=True)) == {"previous": "ok", "fragile": "failed"}
    assert "&lt;disk&gt; is gone" in (tmp_path / "report.html").read_text()
    broken.clear()
    assert run_sweep(config, tmp_path) == 0
    assert [run["status"] for run in stored(tmp_path)] == ["ok", "ok"]


def test_names_stay_text(copy):
    name = "=SUM(1)<script>$\\frac$[/b]"
    run_sweep(dataclasses.replace(CONFIG, models={name: CONFIG.models["shift"]}), copy)
    write_report(copy)
    assert set(pd.read_csv(copy / "results.csv").model) == {f"'{name}"}
    assert "<script>" not in (copy / "report.html").read_text()


def test_a_name_may_cover_several_sizes(copy):
    sizes = tuple(CONFIG.models["shift"].override("width", width) for width in (8, 4))
    run_sweep(dataclasses.replace(ONE_RUN, models={"shift": sizes}), copy)
    summary = write_report(copy).summary()
    assert list(summary.model) == ["shift", "shift"]
    assert summary.parameters.nunique() == 2


def test_a_grid_of_windows_resumes_and_is_reported_by_state(tmp_path):
    def with_windows(*windows):
        model = CONFIG.models["shift"]
        layers = (hybrid_jax.mixers.AttentionConfig(heads=1, window=n) for n in windows)
        models = {"local": tuple(model.override("layers", x) for x in layers)}
        return dataclasses.replace(ONE_RUN.override("train.steps", 1), models=models)

    for windows in [(1,), (1, 2), (1, 2)]:
        assert run_sweep(with_windows(*windows), tmp_path) == 0
    assert list(write_report(tmp_path).summary().name) == ["local (64 B)", "local (128 B)"]
    assert (tmp_path / "report.html").read_text().count("<img") == 6


def test_variants_of_a_task_go_by_their_aliases():
    variants = tuple(toy.Previous(alias=name, curriculum=n) for name, n in [("a", 2), ("b", 3)])
    config = dataclasses.replace(CONFIG, tasks=variants, per_task={"b": {"train.steps": 5}})
    jobs = plan(config.override("tasks.b.curriculum", 4))
    found = [(x.record["task"], x.cell.task.curriculum, x.cell.train.steps) for x in jobs]
    assert found == [("a", (2,), 60), ("b", (4,), 5)]


def test_a_file_is_tested_on_each_of_its_rows_once(tmp_path):
    rows = [f"{x} {y} {z},_ {x} {y}" for x in "abc" for y in "abc" for z in "abc"]
    (tmp_path / "train.csv").write_text("\n".join(["input,target", *rows]))
    (tmp_path / "test.csv").write_text("\n".join(["input,target", "a b,_ b", *rows * 5]))
    paths = {"path": tmp_path / "train.csv", "test_path": tmp_path / "test.csv"}
    task = hybrid_jax.tasks.FileTask(**paths, targets="tags", test_difficulties=2)
    run_sweep(dataclasses.replace(ONE_RUN, tasks=task), tmp_path / "sweep")
    rows = write_report(tmp_path / "sweep").rows
    found = rows[["difficulty", "test_examples", "accuracy", "overlap"]].values.tolist()
    assert found == [[2, 1, 0, 0], [3, 135, 1, 24 / 27]]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("train.steps", 70, "train.steps was 60 and is now 70"),
        ("models.shift.block.norm", "layer", "model.block.norm was rms and is now layer"),
        ("tasks.previous.curriculum", (2, 4, 40), "task.curriculum.1 was 3 and is now 4"),
    ],
)
def test_a_folder_of_a_different_sweep_is_refused_untouched(copy, path, value, message):
    before = snapshot(copy)
    with pytest.raises(ConfigError, match=message):
        run_sweep(CONFIG.override(path, value), copy)
    assert snapshot(copy) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("thesis.tex", "", "other than a sweep: thesis.tex"),
        ("sweep.json", "{}", "not written by hybrid-jax"),
        ("sweep.json", "{", "damaged"),
        ("sweep.json", '{"hybrid_jax_format": 2}', "format version 2"),
    ],
)
def test_a_foreign_folder_is_refused_untouched(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=message):
        run_sweep(CONFIG, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_every_point_of_the_grid_is_a_different_run(tmp_path):
    config = CONFIG.override("seeds", 0).override("learning_rates", 1e-3)
    config = config.override("weight_decays", (0, 1)).override("schedules", ("cosine", "linear"))
    run_sweep(config.override("kernel", "reference"), tmp_path)
    assert len({run["validation_loss"] for run in stored(tmp_path)}) == 4
    # The record names what ran, and this mixer calls no op.
    assert {run["kernel"]["implementation"] for run in stored(tmp_path)} == {None}


def test_a_flag_overrides_what_a_task_sets_for_itself():
    paper = hybrid_jax.load_config("olmo_hybrid_paper")
    assert paper.for_task("recall").train.steps == 50_000
    changed = paper.override("train.steps", 7).override("tasks", "recall")
    assert changed.for_task("recall").train.steps == 7
    assert [task.form for task in changed.tasks] == ["text"]
