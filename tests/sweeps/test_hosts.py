"""Jobs of two real processes, on loopback."""

import socket

import numpy as np
import pytest

from hybrid_jax.training import data, hosts
from hybrid_jax.training.data import Share, Split, Stream
from tests.sweeps import kills, toy

STEPS = 100


def start_both(tmp_path, *flags, steps=STEPS, devices=1):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
    words = [*kills.arguments(tmp_path / "shared", steps), *cluster, *flags]
    count = {"JAX_NUM_CPU_DEVICES": str(devices)}
    return [kills.start([*words, f"--process={n}"], tmp_path / "cache", **count) for n in range(2)]


def has_saved(tmp_path):
    return lambda: sum(x.name.isdecimal() for x in kills.entries(tmp_path / "shared")) >= 2


def assert_as_on_one_host(command, tmp_path):
    assert command(*kills.arguments(tmp_path / "alone", STEPS))[0] == 0
    pairs = zip(*(kills.results(tmp_path / x) for x in ("shared", "alone")), strict=True)
    for shared, alone in pairs:
        assert (shared["processes"], shared["tests"]) == (2, alone["tests"])
        assert shared["curve"] == [pytest.approx(x, rel=1e-3) for x in alone["curve"]]


@pytest.mark.thorough
def test_when_one_process_dies_the_other_ends_and_the_rerun_finishes(command, tmp_path):
    leader, other = start_both(tmp_path)
    kills.wait_for(leader, has_saved(tmp_path))
    other.kill()
    leader.communicate(timeout=2 * hosts.PATIENCE_SECONDS)
    assert leader.returncode != 0
    kills.finish(other, -9)

    outputs = list(map(kills.finish, start_both(tmp_path, "--config.mesh.data=2")))
    assert ["Report:" in output for output in outputs] == [True, False]
    assert_as_on_one_host(command, tmp_path)


@pytest.mark.thorough
def test_when_the_leader_dies_the_other_ends(tmp_path):
    leader, other = start_both(tmp_path, steps=10**5)
    kills.wait_for(leader, has_saved(tmp_path))
    leader.kill()
    other.communicate(timeout=2 * hosts.PATIENCE_SECONDS)
    assert other.returncode != 0
    kills.finish(leader, -9)


def test_a_signal_to_one_stops_both_and_they_resume_with_a_split_model(command, tmp_path):
    leader, other = start_both(tmp_path)
    kills.wait_for(leader, lambda: kills.entries(tmp_path / "shared"))
    other.terminate()
    for job in (leader, other):
        assert "again to resume" in kills.finish(job, 130)
    for job in start_both(tmp_path, "--config.mesh.ensemble=1", "--config.mesh.fsdp=4", devices=2):
        kills.finish(job)
    assert_as_on_one_host(command, tmp_path)


def test_a_host_draws_only_its_own_blocks():
    drawn = []

    class Watched(toy.Previous):
        def draw_block(self, place, difficulty):
            drawn.append((place.seed, place.block))
            return super().draw_block(place, difficulty)

    arguments = Watched(), [Stream(0, 40), Stream(1, 3)], Split.TRAIN, 5, 128
    own = data.ensemble_batch(*arguments, Share(range(1, 2), range(48, 96), 40))
    assert drawn == [(1, 1), (1, 2)]
    for part, whole in zip(own, data.ensemble_batch(*arguments), strict=True):
        np.testing.assert_array_equal(part[1, 48:96], whole[1, 48:96])


def test_half_an_address_is_refused(command, tmp_path):
    code, _, error = command("sweep", "--config=smoke", f"--workdir={tmp_path}", "--processes=2")
    assert (code, "Give all of --coordinator" in error) == (2, True)
