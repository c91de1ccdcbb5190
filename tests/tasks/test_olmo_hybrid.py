"""Each task against solvers that share nothing with its generator."""

import ast
import collections
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_jax.tasks import NO_LABEL, Recall, StateBasedRecall, StateTracking

TASKS = [StateTracking, Recall, StateBasedRecall]
FORMS = ["compact", "text"]


def draw(task, difficulty, size=8, training=False, seed=0):
    return task.sample(np.random.default_rng(seed), size, difficulty, training=training)


def execute(program):
    variables = {"bits": {}}
    exec(program, variables)
    return variables


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("task", TASKS)
@settings(max_examples=15)
@given(difficulty=st.integers(1, 128), training=st.booleans(), seed=st.integers(0, 2**32 - 1))
def test_python_confirms_every_assert(task, form, difficulty, training, seed):
    task = task(form=form)
    tokens, labels, _ = draw(task, difficulty, 4, training, seed)
    assert 0 <= tokens.min() <= tokens.max() < task.vocab_size
    assert labels.max() < task.label_count
    for row in zip(tokens, labels, strict=True):
        program = task.render(*row)
        variables = execute(program)
        statements = ast.parse(program).body
        assert isinstance(statements[-1], ast.Assert)
        assert len(variables["bits"]) == difficulty * task.has_bits
        swaps = [
            line.value.elts
            for line in statements
            if isinstance(line, ast.Assign) and len(getattr(line.value, "elts", ())) == 2
            if isinstance(line.value, ast.Tuple)
        ]
        assert len(swaps) == difficulty * task.has_variables
        assert all(first.id != second.id for first, second in swaps)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("task", TASKS)
def test_a_test_example_has_one_query_at_its_end(task, form):
    task = task(form=form)
    for tokens, labels in zip(*draw(task, 16)[:2], strict=True):
        (position,) = np.flatnonzero(labels != NO_LABEL)
        assert tokens[position] != 0
        assert not tokens[position + 1 :].any()
        assert task.render(tokens, labels).count("assert") == 1

        labels[position] += 1
        with pytest.raises((AssertionError, NameError)):
            execute(task.render(tokens, labels))


@pytest.mark.parametrize("form", FORMS)
def test_both_forms_have_a_length_that_the_seed_does_not_change(form):
    task = StateBasedRecall(form=form)
    assert len({draw(task, 20, 1, True, seed).tokens.shape for seed in range(10)}) == 1


def test_compact_form_has_a_position_for_each_statement():
    assert draw(StateBasedRecall(), 128).tokens.shape[1] == 128 + 5 + 128 + 1


def test_bits_and_pointers_share_the_factor_of_an_index():
    task = StateBasedRecall()
    factors = np.array(task.token_factors)
    assert len(set(task.token_factors)) == task.vocab_size
    tokens, labels, _ = draw(task, 16)
    variables = execute("\n".join(task.render(tokens[0], labels[0]).splitlines()[:21]))
    for offset, name in enumerate("abcde"):
        assert factors[tokens[0, 16 + offset], 1] == factors[tokens[0, variables[name]], 1]


def test_text_is_trained_on_every_next_token():
    tokens, labels, _ = draw(StateBasedRecall(form="text"), 16, training=True)
    np.testing.assert_array_equal(labels != NO_LABEL, tokens != 0)
    followed = tokens[:, 1:] != 0
    np.testing.assert_array_equal(labels[:, :-1][followed], tokens[:, 1:][followed])


def test_text_spaces_its_asserts_by_powers_of_two():
    task = StateBasedRecall(form="text")
    tokens, labels, _ = draw(task, 8, 2000, training=True)
    counts = collections.Counter(
        task.render(*row).count("assert") for row in zip(tokens, labels, strict=True)
    )
    # A fifth have no early assert by design, and a gap of 8 leaves room for none.
    shares = {count: n / 2000 for count, n in counts.items()}
    assert shares == pytest.approx({1: 0.4, 2: 0.2, 4: 0.2, 8: 0.2}, abs=0.03)


def test_extra_queries_set_the_number_of_labels():
    for share, expected in [(0.25, 33), (1.0, 129)]:
        labels = draw(Recall(extra_queries=share), 128, training=True).labels
        assert set((labels != NO_LABEL).sum(axis=1)) == {expected}


def shortcut_is_right(task, program):
    *lines, query = program.splitlines()
    start = execute("\n".join(line for line in lines if "," not in line))
    subject, answer = query.removeprefix("assert ").split(" == ")
    if isinstance(task, StateTracking):
        return start[subject] == int(answer)
    indices = start["bits"] if isinstance(task, Recall) else [start[name] for name in "abcde"]
    return round(np.mean([start["bits"][index] for index in indices])) == int(answer)


@pytest.mark.parametrize("difficulty", [2, 4, 16])
@pytest.mark.parametrize("task", TASKS)
def test_baseline_is_what_the_shortcut_scores(task, difficulty):
    task = task()
    tokens, labels, _ = draw(task, difficulty, 3000)
    programs = (task.render(*row) for row in zip(tokens, labels, strict=True))
    score = np.mean([shortcut_is_right(task, program) for program in programs])
    assert task.baseline(difficulty) == pytest.approx(score, abs=0.025)
    assert task.chance(difficulty) == 1 / len(np.unique(labels[:, -1]))


@pytest.mark.parametrize("task", TASKS)
def test_short_training_examples_are_filled_with_queries(task):
    tokens = draw(task(min_statements=40), 4, training=True).tokens
    assert tokens.shape[1] == 40
    assert tokens.all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("bits", "swaps"), [(16, 0), (4, 2)])
def test_a_stage_may_count_bits_and_swaps_apart(form, bits, swaps):
    task = StateBasedRecall(form=form)
    tokens, labels, _ = draw(task, (bits, swaps), training=True)
    program = task.render(tokens[0], labels[0])
    assert len(execute(program)["bits"]) == bits
    assert len(re.findall(r"^\w, \w = ", program, re.MULTILINE)) == swaps
    with pytest.raises(ValueError, match="recall has no stage"):
        draw(Recall(), (bits, swaps))
