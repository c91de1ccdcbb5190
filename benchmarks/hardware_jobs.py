"""The jobs of the hardware check that are not timings. Each runs in a worker process."""

import functools
import json
import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import pytest

import hybrid_jax
import pallas_kernels as pk
from benchmarks.work import Outcome
from hybrid_jax.checks import doctor, oracles, passes
from hybrid_jax.checks.cases import Case
from hybrid_jax.sweep import loading

MIN_QUICKSTART_ACCURACY = 0.95
_REPEAT_COUNTS = {"cpu": 2, "gpu": 200, "tpu": 200}
_PYTEST_FLAGS = ("-q", "--thorough", "--tb=short", "-p", "no:cacheprovider")


class _TestRecorder:
    """A pytest plugin that keeps the collected node ids and each report."""

    def __init__(self) -> None:
        self.node_ids: list[str] = []
        self.reports: list[Any] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.node_ids = [item.nodeid for item in session.items]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)


def collect_tests(arguments: tuple[str, ...]) -> Outcome:
    """The node ids that pytest selects for these arguments, as `Outcome.arrays`."""
    recorder = _TestRecorder()
    if status := pytest.main([*_PYTEST_FLAGS, "--collect-only", *arguments], [recorder]):
        raise RuntimeError(f"pytest could not collect {arguments}: {status!r}.")
    return Outcome(arrays=recorder.node_ids)


def run_test(node_id: str) -> Outcome:
    recorder = _TestRecorder()
    status = pytest.main([*_PYTEST_FLAGS, node_id], [recorder])
    if status == pytest.ExitCode.OK:
        return Outcome(note="skipped" if any(x.skipped for x in recorder.reports) else "")
    log = "\n".join(report.longreprtext for report in recorder.reports if report.failed)
    errors = [line[1:].strip() for line in log.splitlines() if line.startswith("E ")]
    return Outcome(note=errors[0] if errors else repr(status), failed=True, log=log)


def compute_oracle(case: Case) -> Outcome:
    return Outcome(arrays=oracles.expected(case))


def repeat_kernel(job: tuple[Case, pk.Implementation]) -> Outcome:
    """Runs both passes many times on the same inputs. A race makes the results differ."""
    case, implementation = job
    platform = jax.default_backend()
    arrays, segment_ids = passes.on_device(case)
    function = functools.partial(doctor.recurrence, case, implementation)
    function = functools.partial(function, interpret=platform == "cpu")
    compiled = passes.compile_both_passes(function, arrays, segment_ids)
    compare = jax.jit(functools.partial(jax.tree.map, jnp.array_equal))
    first, repeat_count = compiled(arrays, segment_ids), _REPEAT_COUNTS[platform]
    for index in range(repeat_count):
        is_equal = jax.device_get(compare(first, compiled(arrays, segment_ids)))
        if changed := [name for name in first if not is_equal[name]]:
            note = f"{', '.join(changed)} changed or is NaN in repeat {index + 1}"
            return Outcome(note=note, failed=True)
    return Outcome(note=f"{repeat_count} repeats are bitwise equal")


def train_quickstart_cell(step_count: int | None) -> Outcome:
    """Trains `hybrid` on state-based recall. With a `step_count`, the accuracy is not checked."""
    config = loading.load_config("quickstart").override("tasks", "state_based_recall")
    config = config.override("models", {"hybrid": config.models["hybrid"]})
    if step_count is not None:
        config = config.override("train.warmup_steps", 1).override("train.steps", step_count)
    with tempfile.TemporaryDirectory() as directory:
        hybrid_jax.run_sweep(config, directory)
        (path,) = pathlib.Path(directory).rglob("result.json")
        result = json.loads(path.read_bytes())
    if result["status"] != "ok":
        return Outcome(note=f"{result['status']}: {result.get('error', '')}", failed=True)
    accuracies = {test["difficulty"]: test["accuracy"] for test in result["tests"]}
    scores = ", ".join(f"{accuracy:.3f} at {size}" for size, accuracy in accuracies.items())
    dtype = config.sizes()[0][1].compute_dtype
    note = f"{dtype} on {result['kernel']['implementation']}: {scores}"
    is_too_low = step_count is None and min(accuracies.values()) < MIN_QUICKSTART_ACCURACY
    return Outcome(note=note, failed=is_too_low, log=json.dumps(result) if is_too_low else "")
