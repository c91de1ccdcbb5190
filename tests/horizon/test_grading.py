"""From a chat model's text to a grade, and from files to a report."""

import itertools
import json
import typing

import numpy as np
import pandas as pd
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_jax import horizon, tasks
from hybrid_jax.horizon import prompts
from hybrid_jax.tasks.traced import Answer, Problem, Step
from tests.tasks.test_puzzles import TASKS

SWAPS = tasks.AdjacentSwaps(size=3, curriculum=3, test_difficulties=3)
REVERSAL = Problem((0, 1, 2), ((1,), (0,), (1,)))
CHAIN = tasks.ArithmeticChain()
TEN_ADDITIONS = Problem((0,) * 6, ((0, 1),) * 10)

# A line of a trace, and what may close it.
STYLES = [
    ("Step {n}: {move} -> {state}\n", "Answer: {state}"),
    (
        "**Step {n}:** `{move}` → `{state}`\r\n",
        "\r\n**Final Answer:** **{state}**. Hope this helps!",
    ),
    (
        "{n}. Apply {move}.\n   - The state becomes {state}\n\n",
        "So the answer is\n$$\\boxed{{{state}}}$$",
    ),
    ("| {n} | {move} | {state} |\n", ""),
    ("- {move} => {state}\n", '```json\n{{"answer": "{state}"}}\n```'),
    (
        "### Step {n}\n{move} \\rightarrow {state}\n",
        "The final state is {state}. I checked it 2 times.",
    ),
]


def graded(task, problem, text):
    return horizon.grade(task, problem, horizon.parse_answer(task, text))


def written(task, problem, line, closing):
    states = list(map(task.state_text, task.replay(*problem)[1:]))
    steps = enumerate(zip(map(task.move_text, problem.moves), states, strict=True), 1)
    lines = (line.format(n=n, move=move, state=state) for n, (move, state) in steps)
    return "".join(lines) + closing.format(state=states[-1])


@pytest.mark.parametrize(("line", "closing"), STYLES)
@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_a_right_trace_in_any_style(task, line, closing):
    for problem in task.problems(np.random.default_rng(0), 5, 12):
        text = "<think>Step 1: S7 -> 5</think>Sure!\n\n" + written(task, problem, line, closing)
        assert graded(task, problem, text) == ("right", None, 1, 1, 1), text


@pytest.mark.parametrize(
    ("task", "text", "state"),
    [
        (CHAIN, "It is 1,234 modulo 1000000.", (0, 0, 1, 2, 3, 4)),
        (CHAIN, "Answer: 42 (mod 10^6)", (0, 0, 0, 0, 4, 2)),
        (CHAIN, " 000042\n", (0, 0, 0, 0, 4, 2)),
        (tasks.AutomatonRun(), "It ends in state $S_{3}$.", (3,)),
        (tasks.AutomatonRun(), "answer: S1\nNo, wait. Answer: s２", (2,)),
        (tasks.CircuitTrace(bits=4), "Answer: 0 1 1 0", (0, 1, 1, 0)),
        (tasks.VariableTrace(variables=2), 'Answer: {"b": 7, "a": 1}', (1, 7)),
        (CHAIN, "The answer is:\n\n```\n42\n```", (0, 0, 0, 0, 4, 2)),
        (CHAIN, "Answer\n\n42", (0, 0, 0, 0, 4, 2)),
        (CHAIN, "In Python:\n```python\ndef f():\n    return 'Answer: 7'\nstate = 12", None),
        (CHAIN, 'I must end with "Answer: <state>"\nStart: 12', None),
        (CHAIN, "I cannot answer that.\n\nStart: 12", None),
        (CHAIN, "Answer:\xa0\x1b[32m42\x1b[0m", (0, 0, 0, 0, 4, 2)),
        (CHAIN, "I cannot do this in 3 steps.", None),
        (tasks.CircuitTrace(bits=4), "Answer: 011", None),
    ],
)
def test_results_in_loose_forms(task, text, state):
    assert horizon.parse_answer(task, text).final == state


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_echoing_the_prompt_scores_nothing(task):
    for problem in task.problems(np.random.default_rng(0), 20, 3):
        assert graded(task, problem, horizon.prompt_text(task, problem)).outcome == "unparsed"


@pytest.mark.parametrize(
    ("text", "outcome", "first_error"),
    [
        ("Answer: [3, 2, 1]", "unparsed", None),
        ("Step 1: swap 1 2 -> [3, 2, 1]", "capability", 1),
        ("Step 1: swap 1 3 -> [3, 2, 1]", "capability", 1),
        ("Answer: swap(1, 2), swap positions 2 and 3, 1 <-> 2", "right", None),
        ("swap 1 2; swap 1 2; swap 2 3; swap 1 2; swap 2 3", "right", None),
        ("swap 2 3, swap 1 2, swap 2 3, swap 3 4", "wrong", 4),
        ("1. swap 1 2 -> [2, 1, 3]", "preference", None),
    ],
)
def test_a_plan_is_judged_by_its_own_moves(text, outcome, first_error):
    assert graded(SWAPS, REVERSAL, text)[:2] == (outcome, first_error)


def counted(*numbers):
    steps = [Step(None, tuple(map(int, f"{x:06}"))) for x in numbers]
    return horizon.grade(CHAIN, TEN_ADDITIONS, Answer(steps, steps[-1].state))


def test_losing_the_state_differs_from_stopping_early():
    assert counted(1, 2) == ("preference", None, 3 / 11, 1, 3 / 11)
    assert counted(1, *range(52, 61)) == ("capability", 2, 2 / 20, 2 / 11, 2 / 11)
    assert counted(*range(1, 10), 99) == ("capability", 10, 10 / 12, 10 / 11, 10 / 11)


@pytest.fixture
def posed(command, tmp_path):
    path = tmp_path / "prompts.jsonl"
    flags = "--task=arithmetic_chain", "--task.test_difficulties=1,2,4", "--count=4"
    assert command("horizon", *flags, f"--prompts={path}")[0] == 0
    return path


def test_a_file_of_answers_is_scored_and_the_unparsed_are_shown(command, posed, tmp_path):
    texts = {name: written(*x, *STYLES[0]) for name, x in prompts.read(epath.Path(posed)).items()}
    *early, unsure, lost, wrong, _ = texts
    rows = {x: texts[x] for x in early} | {unsure: "=No <b>idea", lost: None, wrong: "Answer: 1"}
    answers = tmp_path / "chat.jsonl"
    answers.write_text("\n".join(json.dumps({"id": k, "answer": x}) for k, x in rows.items()))
    code, output, _ = command("horizon", f"--prompts={posed}", f"--answers={answers}")
    assert code == 0
    assert "| arithmetic_chain, trace, chat | 1.00 | 1.00 | 0.00 |" in output
    assert "2 of 11 answers could not be parsed" in output
    assert f"    {unsure}: '=No <b>idea'" in output
    assert "1 of 12 prompts have no answer" in output
    table = pd.read_csv(tmp_path / "chat_scores/horizon.csv", index_col="id")
    assert table.outcome.tolist() == ["right"] * 8 + ["unparsed"] * 2 + ["wrong"]
    assert table.answer[unsure] == "'=No <b>idea"


def test_files_that_do_not_belong_together_are_refused(command, posed, tmp_path):
    before, answers = posed.read_bytes(), tmp_path / "chat.csv"
    code, _, error = command("horizon", "--task=circuit_trace", f"--prompts={posed}")
    assert (code, posed.read_bytes()) == (2, before)
    assert "holds something else" in error
    answers.write_text("id,answer\nother,3\n")
    score = "horizon", f"--prompts={posed}", f"--answers={answers}"
    assert "line 2: the id 'other' is not in" in command(*score)[2]
    posed.write_bytes(before.replace(b'"format": 1', b'"format": 2'))
    assert "format version 2" in command(*score)[2]


TRACE = "Step 1: multiply by 3 -> 3720\n"


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("Answer: 3720\nThis took 2 steps.", "right"),
        ("Answer: 3720 after 1 multiplication", "right"),
        ("Answer: 3720\nThis answer took 2 tries.", "right"),
        ("Answer: 3720\nThe answer is correct after 2 checks.", "right"),
        ("Answer: 1240 * 3 = 3720", "right"),
        ("The final value after 1 move is 3720.0", "right"),
        (r"\boxed{3{,}720}", "right"),
        (r"The answer is $\boxed{3\,720}$ (checked 2 times)", "right"),
        ("<answer>3720</answer> 2", "right"),
        ("<THINK>Answer: 1</THINK>Answer: 3720", "right"),
        ("Answer: 9999\nCheck: 1240 * 3 = 3720", "wrong"),
        ("Answer: 9999 (but 1240 * 3 = 3720)", "wrong"),
        ("Answer: 9999, since 1240 * 3 is 3720", "wrong"),
        ("Answer: 3720.5", "wrong"),
        ("Answer: -3720", "wrong"),
        (TRACE + "Answer: 3720.5", "capability"),
        (TRACE + "Answer: 9999 or 3720", "unparsed"),
        (TRACE + "Answer: 3720/2", "unparsed"),
        ("<think>maybe the answer is 3720, but let me", "unparsed"),
        ("<think>" + "Hmm. " * 300_000 + "</think>Answer: 3720", "right"),
    ],
    ids=lambda x: x[:50],
)
def test_stated_answer_is_graded(text, outcome):
    (move,) = (
        x for x in itertools.product(range(3), range(10)) if CHAIN.move_text(x) == "multiply by 3"
    )
    assert graded(CHAIN, Problem((0, 0, 1, 2, 4, 0), (move,)), text).outcome == outcome


@pytest.mark.parametrize(
    ("task", "text", "state"),
    [
        (tasks.AutomatonRun(), "Answer: S3\nIt came from S1.", (3,)),
        (tasks.AutomatonRun(), "Answer: S3, not S1", (3,)),
        (tasks.CircuitTrace(bits=4), "Answer: 0110\nStart: 1111", (0, 1, 1, 0)),
        (tasks.CircuitTrace(bits=4), "Step 1: -> 0110\nAnswer: 011", None),
        (tasks.VariableTrace(variables=2), "Answer:\na = 1\nb = 7", (1, 7)),
        (tasks.VariableTrace(variables=2), "Answer: a=1, b=7\nCheck: a=2, b=3", (1, 7)),
    ],
)
def test_remark_after_the_answer_is_ignored(task, text, state):
    assert horizon.parse_answer(task, text).final == state


def test_plan_in_the_notation_of_the_paper_or_with_a_remark():
    trace = (
        "Step 1: swap_12 -> [0, 2, 1]\nStep 2: swap_01 -> [2, 0, 1]\nStep 3: swap_12 -> [2, 1, 0]"
    )
    assert graded(SWAPS, REVERSAL, trace) == ("right", None, 1, 1, 1)
    answer = "Answer: swap 1 2\nswap 2 3\nswap 1 2\nOne could also start with swap 2 3."
    assert graded(SWAPS, REVERSAL, answer).outcome == "right"
    steps = horizon.parse_answer(tasks.AdjacentSwaps(size=12), r"swap_910, swap\_{1011}").steps
    assert [step.move for step in steps] == [(9,), (10,)]


FRAGMENTS = ["Answer:", "\\boxed{", "Step 1:", "->", "swap_", "swap ", "<think>", "\n", " ", "S"]
FRAGMENTS += ["0", "12", "9" * 40, "-", ".", ",", "=", "a", "²", "٣", "mod "]


@settings(max_examples=300)
@given(st.sampled_from(TASKS), st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_no_text_makes_the_grader_raise(task, text):
    (problem,) = task.problems(np.random.default_rng(0), 1, 2)
    assert graded(task, problem, text).outcome in typing.get_args(horizon.grading.Outcome)


def test_report_accepts_malformed_answers_and_separates_problem_sizes(command, tmp_path):
    lines = []
    for bits in (4, 12):
        flags = "--task=circuit_trace", f"--task.bits={bits}", "--task.test_difficulties=1,2"
        command("horizon", *flags, "--count=2", f"--prompts={tmp_path}/{bits}.jsonl")
        lines += (tmp_path / f"{bits}.jsonl").read_text().splitlines()
    (tmp_path / "all.jsonl").write_text("\n".join(lines))
    texts = ["x" * (2**20 + 1), "\ud83d", "\0", [0, 1], {"a": 1}, 1e300, True, "$5_$"]
    rows = ({"id": json.loads(x)["id"], "answer": y} for x, y in zip(lines, texts, strict=True))
    (answers := tmp_path / "budget_$5_to_$10.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, output, _ = command("horizon", f"--prompts={tmp_path}/all.jsonl", f"--answers={answers}")
    assert code == 0
    assert "8 of 8 answers could not be parsed" in output
    assert all(f"| circuit_trace, bits={bits}, trace, budget" in output for bits in (4, 12))
