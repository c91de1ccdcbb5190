"""Checks and times the Pallas kernels and fused attention on the attached accelerator.

Run `python -m benchmarks.hardware_check --output=FILE` in a clone. It needs no network. On a CPU it
rehearses every section at small sizes. docs/speed.md has the method.
"""

import collections
import json
import os
import pathlib
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
from absl import app, flags

from benchmarks import contenders, hardware_plan, pool, tables, work
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.hardware_plan import ORACLE, SECTIONS
from hybrid_jax.checks.cases import Case

_OUTPUT = flags.DEFINE_string("output", None, "The JSON file for the results.", required=True)
_SECTIONS = flags.DEFINE_list("sections", list(SECTIONS), "The sections to run, in order.")
_MINUTES = flags.DEFINE_float("minutes", 7.5, "Jobs that are unfinished by then fail.", 0)
_WORKERS = flags.DEFINE_integer(
    "workers", os.cpu_count() or 1, "Processes that run in parallel.", 1
)
flags.register_validator(
    _SECTIONS, lambda names: set(names) <= set(SECTIONS), f"Valid: {', '.join(SECTIONS)}."
)

# Workers share one GPU, so none may reserve most of its memory.
_SHARED_DEVICE_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OMP_NUM_THREADS": "2",
    "OPENBLAS_NUM_THREADS": "2",
}


def main(argv: Sequence[str]) -> int:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    started = time.monotonic()
    os.environ.update(_SHARED_DEVICE_ENVIRONMENT)
    jax.config.update("jax_platforms", "cpu")  # The accelerator is for the workers.
    path = pathlib.Path(_OUTPUT.value)
    report: dict[str, Any] = {"jobs": []}
    _write_report(path, report)

    (device,) = pool.run_batch(pool.Batch(OURS.name, OURS.function, [work.Device()]))
    if not device.cost:
        sys.exit(f"The device does not work: {device.note}")
    facts = device.arrays | {"bytes_per_second": 2 * work.Device.size / device.cost.seconds}
    if facts["platform"] == "cpu":
        plan = hardware_plan.Plan("rehearsal", "mosaic_gpu")
    elif facts["kernel"]:
        plan = hardware_plan.Plan(facts["platform"], facts["kernel"])
    else:
        sys.exit(f"{facts['kind']} has no Pallas kernels. `hybrid-jax doctor` checks the others.")
    found = {x.distribution: contenders.find(x.distribution, plan.pythons) for x in CONTENDERS}
    versions = {name: location[1] for name, location in found.items() if location}
    report |= {"device": facts, "versions": versions, "rehearsal": plan.is_rehearsal}

    batches = [batch for name in _SECTIONS.value for batch in plan.create_batches(name)]
    # A TPU serves one process at a time.
    worker_count = 1 if plan.platform == "tpu" else _WORKERS.value
    deadline, results = started + 60 * _MINUTES.value, []
    for result in pool.run_batches(batches, worker_count=worker_count, deadline=deadline):
        results.append(result)
        report["jobs"].append(_describe_result(result))
        _write_report(path, report)

    rows, errors = _compare_timings(plan, results, facts["bytes_per_second"])
    errors += [
        f"{job['name']}, {job['job']}: {job['note']}" for job in report["jobs"] if job["failed"]
    ]
    errors = list(dict.fromkeys(errors))
    report |= {"timings": rows, "errors": errors, "seconds": time.monotonic() - started}
    _write_report(path, report)
    _print_summary(report)
    return int(bool(errors))


def _describe_result(result: pool.Result) -> dict[str, Any]:
    outcome, job = result.outcome, result.batch.jobs[result.job_index]
    job = job[0] if isinstance(job, tuple) else job
    return {
        "name": result.batch.name,
        "job": f"{job.op} {job.title}" if isinstance(job, Case) else str(job),
        "failed": outcome.failed,
        "note": outcome.note,
        "log": outcome.log,
        "job_seconds": round(result.seconds, 1),
        "cost": outcome.cost._asdict() if outcome.cost else None,
    }


def _compare_timings(
    plan: hardware_plan.Plan, results: Sequence[pool.Result], bytes_per_second: float
) -> tuple[list[tables.Row], list[str]]:
    """A row for each contender on each case whose oracle finished, and the errors among them."""
    outcomes: dict[str, dict[Any, work.Outcome]] = collections.defaultdict(dict)
    for batch, job_index, outcome, _ in results:
        outcomes[batch.name][batch.jobs[job_index]] = outcome
    expected = {case: x.arrays for case, x in outcomes[ORACLE].items() if not x.failed}
    all_rows, all_errors = [], []
    for case in plan.timed_cases:
        if case in expected:
            by_name = {x.name: [outcomes[x.name].get(case, work.Outcome())] for x in CONTENDERS}
            rows, errors = tables.compare(
                [case], by_name, bytes_per_second, case.dtype, expected.__getitem__
            )
            all_rows += [{"Op": case.op} | row for row in rows]
            all_errors += errors
    return all_rows, all_errors


def _write_report(path: pathlib.Path, report: dict[str, Any]) -> None:
    """Atomically, so that the file is valid whenever the command is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.tmp")
    temporary.write_text(json.dumps(report, indent=1, ensure_ascii=False), encoding="utf-8")
    temporary.replace(path)


def _print_summary(report: dict[str, Any]) -> None:
    print(f"{report['device']['kind']}, JAX {report['device']['jax']}, {report['seconds']:.0f} s")
    if report["rehearsal"]:
        print("This is a rehearsal: it checks the calls, and its times mean nothing.")
    if report["timings"]:
        print(f"\n{tables.markdown(report['timings'])}\n")
    for section in SECTIONS:
        if jobs := [job for job in report["jobs"] if job["name"] == section]:
            passed_count = sum(not job["failed"] for job in jobs)
            note = f" {jobs[0]['note']}" if len(jobs) == 1 else ""
            print(f"{section}: {passed_count} of {len(jobs)} jobs passed.{note}")
    for error in report["errors"]:
        print(f"Error: {error:.300}")


if __name__ == "__main__":
    app.run(main)
