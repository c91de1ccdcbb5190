"""Whole sweeps with a gs:// work directory, against a stand-in for the store."""

import ast
import json
import re

import pytest

from hybrid_jax import run_sweep
from tests.sweeps import kills, object_store, toy

STEPS = 60


@pytest.fixture
def store(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kills, "COMMAND", object_store.CLIENT)
    with object_store.serve() as server:
        yield server
    assert [x.name for x in tmp_path.iterdir() if x.name not in ("cache", "local")] == []


def start_sweep(store):
    return kills.start(kills.arguments(object_store.WORKDIR, STEPS), "cache", **store.environment)


def kill_sweep_at(store, method, pattern):
    job = start_sweep(store)

    def intercept(actual_method, name):
        if actual_method == method and re.search(pattern, name):
            job.kill()
            return 503
        return None

    store.intercept = intercept
    kills.finish(job, -9)
    store.intercept = lambda method, name: None


def read_results(store):
    names = sorted(name for name in store.objects if name.endswith("result.json"))
    return [json.loads(store.objects[name].content) for name in names]


def compute_local_checksums(directory):
    config = toy.get_config()
    for option in kills.arguments(directory, STEPS)[3:]:
        path, text = option.removeprefix("--config.").split("=")
        config = config.override(path, ast.literal_eval(text))
    run_sweep(config, directory)
    return [result["parameters_checksum"] for result in kills.results(directory)]


def test_killed_sweep_resumes_from_the_last_committed_checkpoint(store, tmp_path):
    store.put("sweep/", b"")  # The marker that the web console creates for a new directory.
    kill_sweep_at(store, "write", r"checkpoints/40/commit_success")
    assert any("checkpoints/40/arrays" in name for name in store.objects)

    failures = []

    def fail_second_heartbeat(method, name):
        if method == "write" and "/jobs/" in name and name in store.objects and not failures:
            failures.append(name)
            return 400  # gcsfs does not retry this, and raises HttpError.
        return None

    store.intercept = fail_second_heartbeat
    output = kills.finish(start_sweep(store))
    assert failures
    assert "damaged" not in output
    assert "Traceback" not in output
    results = read_results(store)
    assert [x["resumed_from"] for x in results] == [20, 20]
    assert [x["parameters_checksum"] for x in results] == compute_local_checksums(
        tmp_path / "local"
    )
    assert {"sweep/report.html", "sweep/results.csv"} <= store.objects.keys()
    assert store.rate_limited_names == []


@pytest.mark.thorough
def test_interrupted_deletion_and_corrupt_checkpoint_lose_no_work(store, tmp_path):
    kill_sweep_at(store, "delete", r"checkpoints/20/arrays/")
    for name in [x for x in store.objects if re.search(r"checkpoints/60/arrays/.*/c/", x)]:
        store.put(name, bytes(len(store.objects[name].content)))
    output = kills.finish(start_sweep(store))
    assert "Traceback" not in output
    results = read_results(store)
    assert [x["resumed_from"] for x in results] == [40, 40]
    assert [x["parameters_checksum"] for x in results] == compute_local_checksums(
        tmp_path / "local"
    )
    assert not any("checkpoints/20/" in name for name in store.objects)


@pytest.mark.thorough
def test_refused_write_is_reported_without_a_traceback(store):
    store.intercept = lambda method, name: 400 if name.endswith("result.json") else None
    output = kills.finish(start_sweep(store), 1)
    assert "Could not write gs://bucket/sweep/cells/" in output
    assert "Traceback" not in output
