"""The benchmark's own logic. No test depends on a timing, or on a peer."""

import sys

import jax
import pytest

import pallas_kernels as pk
from benchmarks import contenders, ours, tables, work
from hybrid_jax.checks.cases import DeltaCase, SelectiveCase
from hybrid_jax.checks.timing import Cost
from hybrid_jax.training import data

CASE = DeltaCase(1, 20, 1, 8, 8, "float32")


@pytest.fixture(scope="module")
def outcome():
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return ours.run_chunked(CASE)._replace(cost=Cost(0.002, 1.0, 10**6))


def scaled(outcome, factor):
    return outcome._replace(arrays=jax.tree.map(lambda x: x * factor, outcome.arrays))


def compare(our_outcome, peer):
    return tables.compare([CASE], {"hybrid-jax": [our_outcome], "peer": [peer]}, 1e9, "float32")


def test_a_peer_that_agrees_gets_a_ratio(outcome):
    (own, peer), faults = compare(outcome, outcome._replace(cost=Cost(0.005)))
    assert (faults, peer["× ours"], own["Peak MB"]) == ([], "2.50", "1.0")
    assert float(own["× floor"]) == pytest.approx(0.002e9 / CASE.floor_bytes, abs=0.1)
    assert float(own["Gradient error"]) < 1e-5


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_disagreement_is_a_fault_and_so_is_a_shared_error(outcome, factor):
    wrong = scaled(outcome, factor)
    assert "peer, 1×20×1×8: o disagrees" in compare(outcome, wrong)[1]
    assert "hybrid-jax, 1×20×1×8: o is past its limit" in compare(wrong, wrong)[1]


def test_a_peer_is_found_in_an_interpreter_that_has_it():
    assert contenders.find("jax", (sys.executable,)) == (sys.executable, jax.__version__)
    assert contenders.find("no-such-peer", (sys.executable,)) is None


@pytest.mark.thorough
def test_generation_is_timed():
    assert "parameters" in ours.run(work.Generate(1, 8, 64, "llama", 1, 4)).note


def test_the_accelerators_sweep_has_the_stated_length():
    (sweep,) = work.suite("gpu").sweep
    config = ours.sweep_config(sweep)
    assert data.padded_length(config.tasks[0], data.probe(config.tasks[0]).train) == 256
    assert len(list(config.grid())) == 30


@pytest.mark.parametrize("platform", ["cpu", "gpu", "rehearsal"])
def test_every_op_has_work(platform):
    by_part = work.suite(platform).ops
    assert by_part.keys() == set(work.OP_PARTS)
    assert {case.op for part in by_part.values() for case in part} == pk.OPS.keys()


@pytest.mark.parametrize(
    "job",
    [
        work.Layer(1, 8, 8),
        pytest.param(work.Step(2, 8, 8), marks=pytest.mark.thorough),
        work.AnyMixer(1, 8, 8, "elman"),
        SelectiveCase(1, 8, 4, 2, 1, "float32"),
    ],
    ids=lambda job: type(job).__name__,
)
def test_our_other_interfaces_run(job):
    assert ours.run(job).cost.peak_bytes > 0
