"""Problems as text for an outside model, and the file that holds them."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from hybrid_jax import options, storage
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks import tables
from hybrid_jax.tasks.traced import Problem, TracedTask

FORMAT_VERSION = 1
MAX_MOVES = 2**22  # In one file.


class Posed(NamedTuple):
    task: TracedTask
    problem: Problem


def prompt_text(task: TracedTask, problem: Problem) -> str:
    if task.arm == "tool":
        raise ConfigError(
            "Prompts are for the arms 'direct' and 'trace': a file cannot run a tool."
        )
    lines = [task.rules, f"Start: {task.state_text(problem.start)}"]
    if task.plans:
        lines += [f"Target: {task.state_text(task.replay(*problem)[-1])}"]
        goal, result = "Find moves that turn the start into the target.", "<moves>"
    else:
        lines += [f"Move {n}: {task.move_text(x)}" for n, x in enumerate(problem.moves, 1)]
        goal, result = "Find the state after all the moves.", "<state>"
    form = f'Reply only with "Answer: {result}".'
    if task.arm == "trace":
        form = 'For each move, write a line "Step <number>: <move> -> <state after it>".'
        form += "" if task.plans else f' End with "Answer: {result}".'
    return "\n".join([*lines, f"{goal} {form}"])


def write(path: epath.Path, task: TracedTask, count: int, seed: int) -> int:
    """`count` problems at each test depth. Returns how many that makes."""
    if count * sum(task.test_difficulties) > MAX_MOVES:
        raise ConfigError(f"These prompts are past the limit of {MAX_MOVES:,} moves in one file.")
    if path.suffix != ".jsonl":
        raise ConfigError(f"{path} must end in .jsonl.")
    content = "".join(json.dumps(row) + "\n" for row in _rows(task, count, seed))
    if path.exists() and (path.is_dir() or path.read_bytes() != content.encode()):
        raise ConfigError(
            f"{path} holds something else, which answers may need. Choose a new name."
        )
    storage.write_atomically(path, content.encode())
    return content.count("\n")


def read(path: epath.Path) -> dict[str, Posed]:
    """By id."""
    posed, tasks = {}, {}
    for line, values in tables.read(path, ["id", "format", "task", "start", "moves"]):
        name, version, settings, start, moves = values
        if version != FORMAT_VERSION:
            message = f"format version {version}, and this release reads {FORMAT_VERSION}."
            raise tables.fault(path, line, message)
        try:
            if (key := repr(settings)) not in tasks:
                fields = dict(settings)
                tasks[key] = TracedTask.members()[fields.pop("name")](**fields)
            problem = Problem(tuple(start), tuple(map(tuple, moves)))
            tasks[key].replay(*problem)
        except (ValueError, TypeError, LookupError) as error:
            raise tables.fault(path, line, f"not a problem as written here ({error}).") from error
        if str(name) in posed:
            raise tables.fault(path, line, f"the id {name!r} comes a second time.")
        posed[str(name)] = Posed(tasks[key], problem)
    return posed


def _rows(task: TracedTask, count: int, seed: int) -> Iterator[dict[str, Any]]:
    settings = options.describe(task) | {"name": type(task).name}
    del settings["class"]
    # Answers to another file's prompts then match no id.
    tag = f"{task.name}-{task.arm}-{options.digest([settings, count, seed])[:6]}"
    for depth in task.test_difficulties:
        problems = task.problems(np.random.default_rng([seed, depth]), count, depth)
        for index, problem in enumerate(problems):
            row = {"id": f"{tag}-{depth}-{index}", "prompt": prompt_text(task, problem)}
            yield row | {"format": FORMAT_VERSION, "task": settings} | problem._asdict()
