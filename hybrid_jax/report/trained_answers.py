"""Has the models of a sweep answer fresh problems, and scores them."""

import numpy as np
import pandas as pd
from etils import epath

from hybrid_jax.horizon import answering, formulas, grading
from hybrid_jax.horizon.grading import Grade
from hybrid_jax.mixers import AttentionConfig
from hybrid_jax.options import ConfigError
from hybrid_jax.report import horizons, study
from hybrid_jax.report.results import Results
from hybrid_jax.sweep import stored
from hybrid_jax.sweep.folder import SweepFolder
from hybrid_jax.tasks.base import Split
from hybrid_jax.tasks.traced import TracedTask
from hybrid_jax.training.cell import Cell


def score(workdir: epath.PathLike, count: int, seed: int) -> str:
    """Each seed of each selected setting gets `count` problems at each test depth."""
    folder = SweepFolder(workdir)
    results = Results.read(folder)
    capacities: dict[str, float] = {}
    rows = []
    for run in results.runs[results.runs.selected].itertuples():
        cell = stored.cell_of(run.cell, results.definitions[run.cell])
        if cell is None or not isinstance(task := cell.task, TracedTask):
            continue
        name = results.names[run.cell]
        capacities[name] = max(capacities.get(name, 0), _capacity_bits(cell))
        model = stored.trained_model(folder, cell.model, run.run) if run.status == "ok" else None
        # Tasks that differ only in their arms pose the same problems.
        shared = {"task": task.name, "model": name, "seed": run.seed, "arm": task.arm}
        shared["problems"] = repr(task.override("arm", "trace").override("alias", None))
        for split in (Split.VALIDATION, Split.TEST):
            problems = [
                problem
                for depth in task.test_difficulties
                for problem in task.problems(
                    np.random.default_rng([seed, run.seed, split, depth]), count, depth
                )
            ]
            answers = answering.answer(model, task, problems) if model else [None] * len(problems)
            for problem, answer in zip(problems, answers, strict=True):
                depth = len(problem.moves)
                grade = grading.grade(task, problem, answer) if answer else Grade("unparsed")
                row = {"split": split, "depth": depth, "chance": task.chance(depth)}
                rows.append(shared | row | grade._asdict())
    if not rows:
        raise ConfigError(f"{folder.path} holds no task with traces, as --config=horizon does.")

    grades = pd.DataFrame(rows)
    bounds = ", ".join(f"{name} {bits:,.0f}" for name, bits in capacities.items() if bits)
    remarks = [_delegation(grades), bounds and f"Attention's capacity bound, in bits: {bounds}."]
    tests = grades[grades.split == Split.TEST].drop(columns=["split", "problems"])
    return horizons.write(tests, folder.path, *filter(None, remarks))


def _delegation(grades: pd.DataFrame) -> str:
    """Answer alone up to the horizon on validation problems, and with the tool past it."""
    lines = {}
    for (_, model), arms in grades.groupby(["problems", "model"], sort=False):
        tests = arms[arms.split == Split.TEST].assign(right=lambda x: x.outcome == "right")
        if (tool := tests[tests.arm == "tool"]).empty:
            continue
        for task, own in arms[arms.arm != "tool"].groupby("task", sort=False):
            if not horizons.can_fit(own):
                continue
            horizon = horizons.fit(own[own.split == Split.VALIDATION]).horizon
            alone, helped = (
                x.groupby("depth").right.mean() for x in (tests[tests.task == task], tool)
            )
            past = alone.index > horizon
            scores = {"alone": alone, "by the rule": alone.mask(past, helped), "tool": helped}
            lines[f"{task}, {model}"] = (
                {"delegates past": horizons.depth_text(horizon)}
                | {name: f"{x.mean():.2f}" for name, x in scores.items()}
                | {"share delegated": f"{past.mean():.2f}"}
            )
    return (
        study.markdown(pd.DataFrame.from_dict(lines, orient="index"), "Delegation") if lines else ""
    )


def _capacity_bits(cell: Cell) -> float:
    """Of the widest attention layer, on the longest row."""
    model, length = cell.model, cell.lengths.test
    return max(
        formulas.attention_capacity_bits(
            x.heads,
            max(x.heads, min(length, x.window or length)),
            x.head_size or model.width // x.heads,
        )
        if isinstance(x, AttentionConfig)
        else 0
        for x in model.layers
    )
