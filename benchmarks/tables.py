"""Compares the contenders' outcomes, and writes them as Markdown."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks import work
from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.work import Outcome
from hybrid_jax.checks import accuracy, oracles
from hybrid_jax.checks.cases import Case

Outcomes = Mapping[str, Sequence[Outcome]]  # For each contender, an outcome for each job.
Row = dict[str, str]

_OUR_NAMES = {contender.name for contender in CONTENDERS if contender.ours}
# A layer rounds at several more points than the op.
_LAYER_LIMITS = {"float32": 1e-4, "bfloat16": 5e-2}


def markdown(rows: Iterable[Row]) -> str:
    rows = list(rows)
    columns = [x for x in dict.fromkeys(x for row in rows for x in row) if x != "Note"] + ["Note"]
    columns = [column for column in columns if any(row.get(column) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(x, "") for x in columns] for row in rows)]
    return "\n".join(
        "| " + " | ".join(x.replace("|", r"\|") for x in line) + " |" for line in lines
    )


def compare(
    jobs: Sequence[Any],
    outcomes: Outcomes,
    bytes_per_second: float,
    dtype: str,
    get_expected: Callable[[Case], oracles.Results] = oracles.expected,
) -> tuple[list[Row], list[str]]:
    """A row for each job and contender, and the faults that make this run unfit to quote."""
    rows, faults = [], []
    for index, job in enumerate(jobs):
        ours = outcomes[OURS.name][index]
        expected = get_expected(job) if isinstance(job, Case) else {}
        for name, results in outcomes.items():
            if (outcome := results[index]) == Outcome():
                continue
            row = {"Work": job.title, "Contender": name} | _costs(job, outcome, ours)
            problems = [outcome.note] if outcome.failed else []
            if outcome.cost and isinstance(job, Case):
                row["× floor"] = f"{outcome.cost.seconds * bytes_per_second / job.floor_bytes:.1f}"
                errors = accuracy.relative_errors(outcome.arrays["checked"], expected)
                row["Error"] = f"{accuracy.worst(errors, gradients=False):.1e}"
                row["Gradient error"] = f"{accuracy.worst(errors, gradients=True):.1e}"
                if name in _OUR_NAMES:
                    problems += [f"{x} is past its limit" for x in job.past_limit(errors)]
            if outcome is not ours and outcome.arrays and ours.arrays:
                gaps = accuracy.relative_errors(outcome.arrays["sampled"], ours.arrays["sampled"])
                row["Off ours by"] = f"{np.max(list(gaps.values())):.1e}"
                apart = [x for x, gap in gaps.items() if not gap <= _allowed_gap(job, x, dtype)]
                problems += [f"{x} disagrees" for x in apart]
            rows.append(row | {"Note": "; ".join(problems) or outcome.note})
            faults += [f"{name}, {job.title}: {problem}" for problem in problems]
    return rows, faults


def ratios(jobs: Sequence[Any], outcomes: Outcomes) -> list[Row]:
    """Each contender's time over ours, across the work that was chosen for speed."""
    rows = []
    for name, results in outcomes.items():
        found = [
            theirs.cost.seconds / ours.cost.seconds
            for job, ours, theirs in zip(jobs, outcomes[OURS.name], results, strict=True)
            if ours.cost and theirs.cost and not getattr(job, "state_tracking", False)
        ]
        if len(found) > 1 and name != OURS.name:
            mean = statistics.geometric_mean(found)
            summary = {"Geometric mean": mean, "Least": min(found), "Most": max(found)}
            rows.append({"Time over ours": name} | {k: f"{x:.2f}" for k, x in summary.items()})
    return rows


def _costs(job: Any, outcome: Outcome, ours: Outcome) -> Row:
    if not outcome.cost:
        return {}
    seconds, compile_seconds, peak_bytes, _ = outcome.cost
    speed = {"ms": f"{seconds * 1e3:,.{0 if seconds > 0.1 else 2}f}"}
    if isinstance(job, work.Sweep):
        speed = {"Runs an hour": f"{3600 / seconds:,.0f}"}
    if isinstance(job, work.Generate):
        speed = {"Tokens a second": f"{job.batch * job.new_tokens / seconds:,.0f}"}
    return speed | {
        "× ours": f"{seconds / ours.cost.seconds:.2f}" if ours.cost else "",
        "Peak MB": "" if peak_bytes is None else f"{peak_bytes / 1e6:,.1f}",
        "Compile, s": "" if compile_seconds is None else f"{compile_seconds:.1f}",
    }


def _allowed_gap(job: Any, name: str, dtype: str) -> float:
    if not isinstance(job, Case):
        return _LAYER_LIMITS[dtype]
    # Two results that are each within a limit are within twice that of each other. In state
    # tracking a peer may be far off, which is a finding and not a fault of the run.
    return math.inf if job.state_tracking else 2 * job.limit(name)
