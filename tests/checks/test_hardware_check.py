"""The pool of workers, the hardware check on a CPU, and the wheels for an offline host."""

import json
import subprocess
import sys
import zipfile

import pytest

from benchmarks import download_wheels, hardware_plan, pool
from benchmarks.pool import Batch

MOCK = "tests.checks.mock_peer:run"


def test_a_crash_or_a_hang_loses_only_its_own_job():
    jobs = ["fine", "crash", "decline", "raise", "hang", "crash while timing", "fine"]
    outcomes = pool.run_batch(Batch("mock", MOCK, jobs, timeout_seconds=4))
    assert [x.failed for x in outcomes] == [False, True, False, True, True, True, False]
    notes = ["not this shape", "ValueError: illegal address", "Timeout after 4 s"]
    assert [outcome.note for outcome in outcomes[2:5]] == notes
    assert "Traceback" in outcomes[3].log


def test_jobs_past_the_deadline_fail():
    assert pool.run_batch(Batch("mock", MOCK, ["fine"] * 2), deadline=0) == [pool.PAST_DEADLINE] * 2


def test_other_workers_are_suspended_during_a_timing(tmp_path):
    batches = [Batch(x, MOCK, [(x, tmp_path)], timeout_seconds=60) for x in ("wait", "observe")]
    notes = {x.batch.name: x.outcome.note for x in pool.run_batches(batches, worker_count=2)}
    assert notes == {"observe": "stopped", "wait": "resumed"}


def test_every_op_with_a_hopper_kernel_is_timed():
    plan = hardware_plan.Plan("gpu", "mosaic_gpu")
    timed = {x.op for b in plan.create_batches("timing") if b.name == "hybrid-jax" for x in b.jobs}
    assert timed == {"gated_delta_rule", "delta_product", "ssd", "selective_scan", "attention"}


@pytest.mark.parametrize(
    "sections",
    ["attention", pytest.param(",".join(hardware_plan.SECTIONS), marks=pytest.mark.thorough)],
)
def test_a_rehearsal_passes_and_writes_its_results(tmp_path, sections, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-m", "benchmarks.hardware_check", f"--sections={sections}"]
    subprocess.run([*command, "--minutes=20", f"--output={tmp_path}/check.json"], check=True)
    report = json.loads((tmp_path / "check.json").read_bytes())
    assert (report["rehearsal"], report["errors"]) == (True, [])
    assert {job["name"] for job in report["jobs"]} >= set(sections.split(",")) - {"timing"}


def write_wheel(directory, name, version, *requirements):
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0")


def test_only_missing_and_outdated_wheels_are_downloaded(tmp_path, monkeypatch):
    index, output_directory = tmp_path / "index", tmp_path / "wheels"
    index.mkdir()
    output_directory.mkdir()
    others = "present", "jax==9", "unused; python_version >= '3.13'", "unused; extra == 'test'"
    write_wheel(index, "peer", "1", "outdated>=2,<3", *others)
    for version in ("2", "3"):
        write_wheel(index, "outdated", version)
    write_wheel(output_directory, "outdated", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    installed = {"present": "1", "outdated": "1", "jax": "0.11.2"}
    wheels = list(download_wheels.download_missing(["peer"], installed, output_directory, "3.12"))
    assert [x.name for x in wheels] == ["peer-1-py3-none-any.whl", "outdated-2-py3-none-any.whl"]
    assert set(output_directory.iterdir()) == set(wheels)
