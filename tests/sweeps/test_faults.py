"""Kills, damaged and full storage, and jobs that share a folder."""

import contextlib
import json
import os
import shutil
import signal
import time

import pytest
from etils import epath
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from hybrid_jax import ConfigError, run_sweep, write_report
from hybrid_jax.options import StorageError
from hybrid_jax.sweep import batches, claims
from hybrid_jax.sweep.folder import SweepFolder
from hybrid_jax.sweep.plan import plan
from tests.sweeps import kills, toy

resource = pytest.importorskip("resource")

CONFIG = toy.get_config().override("seeds", 0).override("train.checkpoint_every", 20)
CONFIG = CONFIG.override("train.stop_accuracy", None)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert run_sweep(CONFIG, folder) == 0
    return folder


@pytest.fixture
def unfinished(whole, tmp_path):
    """With checkpoints of steps 40 and 60, and no results."""
    folder = shutil.copytree(whole, tmp_path / "sweep")
    for path in folder.glob("cells/*/runs/*/result.json"):
        path.unlink()
    return folder


def resumed_from(folder):
    return [json.loads(x.read_text())["resumed_from"] for x in folder.rglob("result.json")]


def test_a_sweep_that_is_killed_ends_with_the_same_bits(tmp_path):
    kills.kill_and_compare(tmp_path, 2)


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ([[20, 40], [40, 60]], {40: [0, 1]}),
        ([[], [20]], {0: [0, 1]}),
        ([[], [400]], {0: [0], 400: [1]}),  # A new seed does not send the others back.
        ([[], [20, 40], [40, 60]], {0: [0], 40: [1, 2]}),
    ],
)
def test_a_member_one_checkpoint_ahead_rejoins_its_ensemble(saved, expected):
    assert batches.by_starting_step(dict(enumerate(saved)), 20) == expected


@pytest.mark.parametrize("files", ["*", "d/*"], ids=["all", "data"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(whole, unfinished, capsys, files):
    damaged = sorted(unfinished.glob("cells/*/runs/*/checkpoints/60"))[0]
    for path in (x for x in damaged.rglob(files) if x.is_file()):
        os.truncate(path, path.stat().st_size // 2)
    assert run_sweep(CONFIG, unfinished) == 0
    assert "step 60 is damaged, so its run goes back to step 40" in capsys.readouterr().err
    assert resumed_from(unfinished) == [40, 40]
    assert kills.results(unfinished) == kills.results(whole)


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_that_finds_no_room_stops_the_sweep_and_spares_the_last(whole, unfinished, capfd):
    for path in unfinished.glob("cells/*/runs/*/checkpoints/60"):
        shutil.rmtree(path)
    earlier = {x: x.read_bytes() for x in unfinished.glob("**/checkpoints/40/**/*") if x.is_file()}
    largest = max(map(len, earlier.values()))
    with pytest.raises(StorageError, match=r"Could not write .*60"), files_of_at_most(largest - 1):
        run_sweep(CONFIG, unfinished)
    assert {x: x.read_bytes() for x in earlier} == earlier
    assert run_sweep(CONFIG, unfinished) == 0
    assert resumed_from(unfinished) == [40, 40]
    assert kills.results(unfinished) == kills.results(whole)


def test_a_second_job_is_refused_the_runs_that_the_first_has(unfinished):
    (job,), folder = plan(CONFIG), SweepFolder(unfinished)
    with claims.Locks().claim(folder.run(job.cell.id, job.members[0].id)) as held:
        assert held
        assert run_sweep(CONFIG, unfinished) == 0
        assert len(kills.results(unfinished)) == 1
        with pytest.raises(ConfigError, match="Another job is training"):
            run_sweep(CONFIG, unfinished)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Its clock counts whole seconds."""
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0.2)
    return epath.Path(tmp_path)


def test_a_lease_keeps_others_out_until_it_is_given_up(store):
    with claims.Leases(store) as first, claims.Leases(store) as second:
        with first.claim(store / "run") as held, second.claim(store / "run") as too:
            assert (held, too) == (True, False)
        with second.claim(store / "run") as held:
            assert held
    assert not list((store / "jobs").iterdir())


def test_a_killed_jobs_lease_is_waited_out_and_a_late_job_stops_writing(store):
    for path in (store / "jobs/killed", store / "run/claims/killed"):
        path.parent.mkdir(parents=True)
        path.touch()
        os.utime(path, (0, time.time() - claims.LEASE_SECONDS + 1.5))
    with claims.Leases(store) as leases, leases.claim(store / "run") as held:
        assert held
        assert time.time() - (store / "jobs/killed").stat().mtime >= claims.LEASE_SECONDS
        leases.confirm()
        leases._lapsed = True
        with pytest.raises(StorageError, match="another job may have"):
            leases.confirm()


def test_shards_split_the_runs_and_merge_in_one_report(whole, tmp_path):
    run_sweep(CONFIG, tmp_path, shard=1, shards=2)
    assert write_report(tmp_path).unfinished == 1
    run_sweep(CONFIG, tmp_path, shard=0, shards=2)
    assert write_report(tmp_path).unfinished == 0
    assert [x["tests"] for x in kills.results(tmp_path)] == [
        x["tests"] for x in kills.results(whole)
    ]
    with pytest.raises(ConfigError, match="the 2 runs; got 0 and 3"):
        run_sweep(CONFIG, tmp_path, shards=3)


@pytest.mark.parametrize("shards", [1, 7])
def test_a_thousand_runs_go_in_ensembles_of_bounded_size(shards):
    (job,) = jobs = plan(CONFIG.override("seeds", range(500)))
    parts = [x.members for n in range(shards) for x in batches.of_shard(jobs, n, shards)]
    assert sum(parts, ()) == job.members
    assert 40 < min(map(len, parts)) <= max(map(len, parts)) <= 64


def test_tensorboard_reads_each_point_once_after_a_rerun(unfinished):
    for path in unfinished.glob("cells/*/runs/*/checkpoints/60"):
        shutil.rmtree(path)
    run_sweep(CONFIG, unfinished, profile=True)
    (run,) = unfinished.glob("tensorboard/previous/shift/seed_0_rate_0.05_*")
    events = [x for path in sorted(run.iterdir()) for x in LegacyEventFileLoader(str(path)).Load()]
    (curve,) = (x["curve"] for x in kills.results(unfinished) if x["learning_rate"] == 0.05)
    assert [x.step for x in events] == [x["step"] for x in curve]
    losses = [x.simple_value for e in events for x in e.summary.value if x.tag == "train/loss"]
    assert losses == pytest.approx([x["loss"] for x in curve])
    assert any(unfinished.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_the_folder_records_its_config_and_platform(whole):
    (config,) = (json.loads(x.read_text())["previous"] for x in whole.glob("configs/*.json"))
    assert (config["learning_rates"], config["train"]["steps"]) == ([1e-4, 5e-2], 60)
    result = kills.results(whole)[0]
    assert {"jax", "hybrid-jax"} <= result["versions"].keys()
    assert (result["processes"], result["kernel"]["implementation"]) == (1, None)


@pytest.mark.thorough
def test_ctrl_c_saves_and_says_how_to_resume(tmp_path):
    job = kills.start(kills.arguments(folder := tmp_path / "sweep", 10**5), tmp_path / "cache")
    kills.wait_for(job, lambda: kills.entries(folder))
    job.send_signal(signal.SIGINT)
    assert "Run the same command again to resume" in kills.finish(job, 130)
    assert all(x.name.isdecimal() for x in kills.entries(folder))
