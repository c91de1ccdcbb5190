"""Scores a file of an outside model's answers."""

import pandas as pd
from etils import epath

from hybrid_jax.horizon import grading, parsing, prompts
from hybrid_jax.options import ConfigError, field_types
from hybrid_jax.report import horizons
from hybrid_jax.tasks import tables
from hybrid_jax.tasks.base import Task
from hybrid_jax.tasks.traced import TracedTask

_SHOWN, _EXCERPT = 5, 160


def score(prompts_path: epath.Path, answers_path: epath.Path, folder: epath.Path) -> str:
    """An answer that cannot be parsed is wrong. A prompt without an answer is left out."""
    posed, rows = prompts.read(prompts_path), {}
    titles = _name_tasks({x.task for x in posed.values()})
    for line, (name, text) in tables.read(answers_path, ["id", "answer"]):
        name = str(name).strip()
        if name not in posed or name in rows:
            fault = "comes a second time" if name in rows else f"is not in {prompts_path}"
            raise tables.fault(answers_path, line, f"the id {name!r} {fault}.")
        task, problem = posed[name]
        # JSON can hold half of a surrogate pair, which no file can be written with.
        text = "" if text is None else str(text).encode(errors="replace").decode()
        grade = grading.grade(task, problem, parsing.parse_answer(task, text))
        depth = len(problem.moves)
        row: dict[str, object] = {"id": name, "task": titles[task], "model": answers_path.stem}
        row |= {"seed": 0, "depth": depth, "chance": task.chance(depth)}
        rows[name] = row | grade._asdict() | {"answer": text}
    if not rows:
        raise ConfigError(f"{answers_path} holds no answer.")

    unparsed = [row for row in rows.values() if row["outcome"] == "unparsed"]
    remarks = [
        f"{len(unparsed):,} of {len(rows):,} answers could not be parsed, and count as wrong."
    ]
    if unparsed:
        remarks[0] += " horizon.csv has them all. The first:"
        # Indented and on one line, so that Markdown shows each as it is.
        shown = (f"    {x['id']}: {str(x['answer'])[:_EXCERPT]!r}" for x in unparsed[:_SHOWN])
        remarks.append("\n".join(shown))
    if missing := len(posed) - len(rows):
        remarks.append(f"{missing:,} of {len(posed):,} prompts have no answer, and are left out.")
    grades = pd.DataFrame([rows[name] for name in posed if name in rows])
    return horizons.write(grades, folder, *remarks)


def _name_tasks(tasks: set[TracedTask]) -> dict[TracedTask, str]:
    """Each title has a curve of its own, and names the options in which such tasks differ."""
    titles = {}
    for task in tasks:
        peers = [x for x in tasks if (x.name, x.arm) == (task.name, task.arm)]
        options = [
            f"{name}={getattr(task, name)}"
            for name in field_types(type(task))
            if name not in field_types(Task) and len({getattr(x, name, None) for x in peers}) > 1
        ]
        titles[task] = ", ".join([task.name, *options, task.arm])
    return titles
