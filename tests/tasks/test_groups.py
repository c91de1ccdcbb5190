"""Word problems against SymPy, the swaps' disguises against a board and a story, and arithmetic."""

import re

import chess
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sympy.combinatorics import Permutation, PermutationGroup

from hybrid_jax import ConfigError, tasks
from hybrid_jax.tasks import disguises
from tests.tasks.reading import examples


def as_permutation(group, name):
    """A product's factors move points of their own."""
    values = []
    for factor, part in zip(group.split("x"), name.split(":"), strict=True):
        size = int(factor[1:])
        own = [(n + int(part)) % size for n in range(size)] if factor[0] == "Z" else map(int, part)
        values += [len(values) + n for n in own]
    return Permutation(values)


@pytest.mark.parametrize(
    ("group", "generators", "order", "solvable"),
    [
        ("A5", (), 60, False),
        ("A4xZ5", (), 60, True),
        ("Z60", (), 60, True),
        ("S5", "swaps", 120, False),
        ("S7", (1023456, "1234560"), 5040, False),
        ("Z2xS3xZ3", ("1:102:0", "0:120:1"), 18, True),
    ],
)
def test_labels_are_sympys_products(group, generators, order, solvable):
    task = tasks.WordProblem(group=group, generators=generators)
    whole = PermutationGroup([as_permutation(group, x) for x in task.algebra.automaton.alphabet])
    assert (whole.order(), whole.is_solvable) == (order, solvable)
    for words, labels in examples(task, 12, 6):
        product = whole.identity
        for word, label in zip(words, labels, strict=True):
            product = as_permutation(group, word) * product  # SymPy applies the left one first.
            assert as_permutation(group, label) == product


@pytest.mark.parametrize("length", [1, 2, 3, 40])
def test_a_word_problems_baseline_is_the_best_guess_from_the_last_token(length):
    task = tasks.WordProblem(group="S4", generators="swaps", scored="last")
    tokens, labels, _ = task.sample(np.random.default_rng(0), 60_000, length, training=False)
    counts = np.zeros((6, 24))
    np.add.at(counts, (tokens[:, -1], labels[:, -1]), 1)
    assert task.baseline(length) == pytest.approx(counts.max(axis=1).sum() / 60_000, abs=0.007)
    assert (task.chance(length), (labels >= 0).sum()) == (1 / 24, 60_000)
    assert task.override("scored", "all").baseline(length) == pytest.approx(6.0 ** (1 - length))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "D4"}, "A group is Sn"),
        ({"group": "S99999999"}, "limit of 5040"),
        ({"group": "A2"}, "from 2 elements"),
        ({"generators": "swaps"}, "Only a symmetric group"),
        ({"generators": 10234}, "A5 has no element '10234'"),
        ({"generators": (12034, 12034)}, "repeats"),
        ({"curriculum": 10**6}, "limit of 65536"),
    ],
)
def test_a_bad_group_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        _ = tasks.WordProblem(**options).vocab_size


def test_a_groups_name_as_people_type_it():
    spellings = ("A4xZ5", "a_4 × z_5", "A4*Z5")
    assert len({tasks.WordProblem(group=x).algebra.elements for x in spellings}) == 1


@pytest.mark.parametrize("training", [True, False])
def test_chess_moves_are_legal_and_labels_find_the_rook(training):
    for moves, labels in examples(tasks.Chess(), 12, 8, training):
        board = chess.Board(disguises.CHESS_START)
        assert board.is_valid()
        for move, label in zip(moves, labels, strict=True):
            board.push_uci(move)  # Raises if it is illegal.
            (rook,) = board.pieces(chess.ROOK, chess.BLACK)
            assert label == "." or chess.square_name(rook) == f"{label}8"
        assert (len(moves), len(labels) - labels.count(".")) == (144, 12 if training else 1)


@pytest.mark.parametrize("training", [True, False])
def test_a_story_is_answered_rightly(training):
    task, questions = tasks.EntityTracking(), []
    batch = task.sample(np.random.default_rng(0), 50, 9, training=training)
    for tokens, labels in zip(batch.tokens, batch.labels, strict=True):
        story, has = task.render(tokens, labels), {}
        for line in story.splitlines():
            match re.findall(r"\w+", line):
                case ["what", "has", person, answer]:
                    assert has[person] == answer
                case [person, "has", thing]:
                    has[person] = thing
                case [one, "swaps", "with", other] if one != other:
                    has[one], has[other] = has[other], has[one]
                case _:
                    pytest.fail(line)
        assert story.count("swaps") == 9
        assert story.splitlines()[-1].startswith("what")
        questions.append(story.count("?"))
    assert (min(questions), max(questions)) == (1, 9 if training else 1)


@pytest.mark.parametrize("swaps", [1, 3])
def test_ignoring_the_swaps_scores_the_baseline(swaps):
    rng = np.random.default_rng(0)
    games = tasks.Chess().sample(rng, 20_000, swaps, training=False)
    stories = tasks.EntityTracking().sample(rng, 20_000, swaps, training=False)
    for right in (games.labels[:, -1] == 0, stories.labels[:, -1] == stories.tokens[:, -2]):
        assert right.mean() == pytest.approx(tasks.Chess().baseline(swaps), abs=0.01)


@settings(max_examples=40)
@given(length=st.integers(1, 60), modulus=st.sampled_from([2, 5, 12]), brackets=st.booleans())
def test_arithmetic_matches_python(length, modulus, brackets):
    task = tasks.ModularArithmetic(modulus=modulus, brackets=brackets)
    for words, labels in examples(task, length, 4, training=True):
        assert len(words) == length
        assert int(labels[-1]) == eval("".join(words).rstrip("=")) % modulus
        starts = [0]
        for at, word in enumerate(words):
            starts = [*starts, at + 1] if word == "(" else starts[:-1] if word == ")" else starts
            if word.isdigit() or word == ")":
                assert int(labels[at]) == eval("".join(words[starts[-1] : at + 1])) % modulus


def test_arithmetic_tests_one_label_and_has_brackets_only_if_asked():
    for brackets in (False, True):
        task = tasks.ModularArithmetic(brackets=brackets)
        for words, labels in examples(task, 80, 4):
            assert ("(" in words, labels.count(".")) == (brackets, 79)
        assert task.chance(80) == pytest.approx(0.2)
        assert 0.2 <= task.baseline(80) < 0.3


@settings(max_examples=40)
@given(length=st.integers(1, 80), padding=st.sampled_from([0, 0.5, 2]))
def test_formulas_match_a_recursive_evaluator(length, padding):
    def value(rest):
        word = next(rest)
        if word in "01":
            return word == "1"
        return (
            not value(rest) if word == "~" else {"&": min, "|": max}[word](value(rest), value(rest))
        )

    for words, labels in examples(tasks.BooleanFormula(padding=padding), length, 4):
        rest = iter(words)
        assert labels == ["."] * (len(words) - 1) + [str(int(value(rest)))]
        assert list(rest) == ["_"] * round(padding * length) == words[length:]


def test_formulas_are_balanced_but_their_start_gives_much_away():
    task = tasks.BooleanFormula()
    tokens, labels, _ = task.sample(np.random.default_rng(1), 5000, 32, training=False)
    assert labels[:, -1].mean() == pytest.approx(task.chance(32), abs=0.02)
    by_root = (labels[:, -1] == (tokens[:, 0] == 3)).mean()
    assert 0.6 < by_root < task.baseline(32) < 0.85
