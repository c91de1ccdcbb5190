"""The tasks with traces, against solvers that read only their prompts' text."""

import itertools
import re

import numpy as np
import pytest

from hybrid_jax import ConfigError, horizon, tasks
from hybrid_jax.tasks import NO_LABEL, traced

TASKS = [
    tasks.AdjacentSwaps(),
    tasks.AutomatonRun(),
    tasks.ArithmeticChain(),
    tasks.CircuitTrace(),
    tasks.VariableTrace(),
]


def automaton(prompt, start, moves):
    for move in moves:
        row = re.search(rf"On {move[-1]}: .*", prompt)[0]
        start = re.search(rf"{start} goes to (S\d+)", row)[1]
    return start


def arithmetic(prompt, start, moves):
    for move in moves:
        start = f"({start} {dict(a='+', s='-', m='*')[move[0]]} {move[-1]})"
    return str(eval(start) % 10**6)


def circuit(prompt, start, moves):
    wires = {f"x{n}": int(bit) for n, bit in enumerate(start, 1)}
    program = "\n".join(moves).replace("XOR", "^").replace("AND", "&").replace("NOT", "1 -")
    exec(program, {}, wires)
    return "".join(map(str, wires.values()))


def variables(prompt, start, moves):
    values = dict(zip("abcd", eval(start), strict=True))
    exec("\n".join(moves), {}, values)
    return str(list(values.values()))


@pytest.mark.parametrize(
    ("task", "solve"),
    list(zip(TASKS[1:], [automaton, arithmetic, circuit, variables], strict=True)),
)
def test_the_final_state_is_what_the_prompt_leads_to(task, solve):
    for problem in task.problems(np.random.default_rng(0), 30, 25):
        prompt = horizon.prompt_text(task, problem)
        start, *moves = re.findall(r"^(?:Start|Move \d+): (.*)", prompt, re.MULTILINE)
        assert task.state_text(task.replay(*problem)[-1]) == solve(prompt, start, moves)


@pytest.mark.parametrize("depth", [1, 9, 28])
def test_a_target_needs_as_many_swaps_as_its_depth(depth):
    task = tasks.AdjacentSwaps()
    for problem in task.problems(np.random.default_rng(0), 30, depth):
        items = list(problem.start)
        for (at,) in problem.moves:
            items[at], items[at + 1] = items[at + 1], items[at]
        assert f"Target: {[x + 1 for x in items]}" in horizon.prompt_text(task, problem)
        assert sum(x > y for x, y in itertools.combinations(items, 2)) == depth


@pytest.mark.parametrize("arm", ["direct", "trace", "tool"])
@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_the_labels_are_a_right_answer_to_the_prompt(task, arm):
    task = task.override("arm", arm)
    problems = task.problems(np.random.default_rng(1), 1, 6)
    rng = np.random.default_rng(1)  # A lone depth takes no draw, so this poses the same problem.
    (tokens,), (labels,), _ = task.sample(rng, 1, 6, training=False)
    prompt, row = task.prompt(problems[0]), [*tokens.tolist(), labels[-1]]
    assert row[: len(prompt)] == prompt
    written = row[len(prompt) :]
    assert horizon.grade(task, problems[0], task.read(written)).outcome == "right"
    reply = task.solve([*prompt, traced.CALL]) if arm == "tool" else []
    assert written[1 : 1 + len(reply)] == reply
    assert labels[labels != NO_LABEL].tolist() == [written[0], *written[1 + len(reply) :]]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_training_has_every_depth_with_a_right_trace(task):
    tokens, labels, _ = task.sample(np.random.default_rng(0), 64, 4, training=True)
    depths = set()
    for row, own in zip(tokens.tolist(), labels, strict=True):
        steps = task.read(own[own != NO_LABEL]).steps
        start = tuple(x - task.vocab_size + task.state_shape[1] for x in row[: task.state_shape[0]])
        problem = traced.Problem(start, tuple(step.move for step in steps))
        assert task.prompt(problem) == row[: row.index(traced.GO) + 1]
        assert [step.state for step in steps] == task.replay(*problem)[1:]
        depths.add(len(steps))
    assert depths == {1, 2, 3, 4}


def test_the_shortcut_ignores_the_moves():
    task = tasks.CircuitTrace()
    problems = task.problems(np.random.default_rng(5), 1000, 1)
    kept = np.mean([task.replay(*problem)[-1] == problem.start for problem in problems])
    assert task.baseline(1) == pytest.approx(kept, abs=0.06)


def test_a_depth_that_no_permutation_has_is_refused():
    with pytest.raises(ConfigError, match="4 items need at most 6 swaps"):
        tasks.AdjacentSwaps(size=4)
