"""The function-composition tasks, against solvers that read the rendered text token by token."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_jax import ConfigError, tasks
from hybrid_jax.tasks import NO_LABEL
from hybrid_jax.training import data
from hybrid_jax.training.data import Split
from tests.tasks.reading import as_words


def draw(task, length=100, size=512, split=Split.TEST):
    return data.examples(task, 0, split, 0, length, size)


def solve_copy(task, words):
    back = None
    for at, word in enumerate(words):
        back = int(word) if word.isdigit() else back
        yield words[at - back] if back and at >= back else "."


def solve_decoding(task, words):
    register, followed = 0, {}
    for at, word in enumerate(words):
        if at:
            followed[words[at - 1]] = word
        if word.isdigit():
            register = (2 * register + int(word)) % task.words
        asked = task.bits == "scattered" or at == len(words) - 1
        yield followed.get(f"w{register}", ".") if asked else "."


def solve_multi_key(task, words):
    size, followed = task.key_length, {}
    for at, word in enumerate(words):
        if at >= size:
            followed[tuple(words[at - size : at])] = word
        yield followed.get(tuple(words[max(0, at + 1 - size) : at + 1]), ".")


def solve_needle(task, words):
    marker = words.index("*")
    assert marker < len(words) // 2
    assert (words.count("*"), words.index("?")) == (1, len(words) - 1)
    return ["."] * (marker + 1) + [words[marker + 1]] * (len(words) - marker - 1)


CASES = [
    (tasks.SelectiveCopy(), solve_copy),
    (tasks.SelectiveCopy(words=3, offsets=(12, 1), number_share=0.05, mixed=True), solve_copy),
    (tasks.DecodingRecall(), solve_decoding),
    (tasks.DecodingRecall(words=2, bit_share=0.6), solve_decoding),
    (tasks.DecodingRecall(words=8, bits="end"), solve_decoding),
    *((tasks.MultiKeyRecall(words=3, key_length=n), solve_multi_key) for n in (1, 2, 3)),
    (tasks.Needle(), solve_needle),
]


@pytest.mark.parametrize(("task", "solve"), CASES)
@settings(max_examples=15)
@given(extra=st.integers(0, 120), spread=st.integers(0, 9), seed=st.integers(0, 99))
def test_labels_match_a_solver(task, solve, extra, spread, seed):
    lengths = task.shortest + extra, task.shortest + extra + spread
    batch = task.sample(np.random.default_rng(seed), 4, lengths, training=True)
    for tokens, labels in zip(batch.tokens, batch.labels, strict=True):
        words, answers = as_words(task, tokens, labels)
        assert lengths[0] <= len(words) <= lengths[1]
        assert answers == list(solve(task, words))
        assert (labels[len(words) :] == NO_LABEL).all()


@pytest.mark.parametrize(
    ("task", "vocabulary", "scored"),
    [
        (tasks.SelectiveCopy(), 34, 92),
        (tasks.DecodingRecall(), 37, 63),
        (tasks.MultiKeyRecall(), 11, 48),
    ],
)
def test_sizes_are_the_published_ones(task, vocabulary, scored):
    assert task.vocab_size == vocabulary
    assert (draw(task).labels != NO_LABEL).sum(1).mean() == pytest.approx(scored, abs=1.5)


def vote(words):
    for at in range(len(words)):
        seen = [words[at - back] for back in range(5, 10) if at >= back]
        yield collections.Counter(seen).most_common(1)[0][0] if seen else None


@pytest.mark.parametrize(
    ("task", "shortcut", "chance"),
    [
        (tasks.SelectiveCopy(), vote, 1 / 31),
        (tasks.DecodingRecall(), lambda words: "1" * len(words), 1 / 34),
        (tasks.DecodingRecall(test_bit_share=0.6), lambda words: "1" * len(words), 1 / 34),
        (
            tasks.MultiKeyRecall(),
            lambda x: solve_multi_key(tasks.MultiKeyRecall(key_length=1), x),
            1 / 8,
        ),
        (tasks.Needle(), list, 1 / 100),
    ],
)
def test_baseline_is_the_shortcut_played_out(task, shortcut, chance):
    scores = []
    for tokens, labels, _ in zip(*draw(task), strict=True):
        words, answers = as_words(task, tokens, labels)
        pairs = zip(shortcut(words), answers, strict=True)
        scores += [np.mean(hits) for hits in [[x == y for x, y in pairs if y != "."]] if hits]
    assert task.chance(100) == chance
    assert task.baseline(100) == pytest.approx(np.mean(scores), abs=3 * np.std(scores) / 512**0.5)
    assert task.baseline(100) > 1.5 * chance


def test_copying_from_seven_back_scores_as_published():
    tokens, labels, _ = draw(tasks.SelectiveCopy(), size=2048)
    hits = (np.roll(tokens, 7, axis=1) == labels)[labels != NO_LABEL]
    assert hits.mean() == pytest.approx(0.226, abs=0.01)


@pytest.mark.parametrize(
    "task",
    [
        tasks.SelectiveCopy(number_share=0.5, test_number_share=0.1),
        tasks.DecodingRecall(bit_share=0.5, test_bit_share=0.1),
    ],
)
def test_only_the_test_split_is_shifted(task):
    shares = [(draw(task, split=split).tokens >= task.words).mean() for split in Split]
    assert shares == pytest.approx([0.5, 0.5, 0.1], abs=0.01)


def test_mixed_examples_are_rare_in_numbers_or_end_in_one():
    numbers = draw(tasks.SelectiveCopy(mixed=True), length=1000).tokens >= 26
    rare = numbers.mean(axis=1) < 0.1
    assert rare.mean() == pytest.approx(0.5, abs=0.07)
    assert (numbers[rare].mean(), numbers[~rare].mean()) == pytest.approx((0.03, 0.2), abs=0.005)
    assert numbers[~rare, -1].all()


def test_a_tail_is_scored_but_every_position_trains():
    task = tasks.Needle(tail=3)
    tokens, labels, _ = draw(task, (20, 50), split=Split.VALIDATION)
    lengths = (tokens != task.vocab_size - 1).sum(axis=1)
    assert set(lengths) == set(range(20, 51))
    assert (np.nonzero(labels != NO_LABEL)[1].reshape(-1, 3) == lengths[:, None] - [3, 2, 1]).all()
    assert ((draw(task, 20, split=Split.TRAIN).labels != NO_LABEL).sum(axis=1) >= 10).all()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (tasks.DecodingRecall, {"words": 26}, "power of two"),
        (tasks.DecodingRecall, {"bits": "end", "test_bit_share": 0.5}, "needs bits='scattered'"),
        (tasks.SelectiveCopy, {"offsets": (5, 5)}, "different numbers"),
        (tasks.SelectiveCopy, {"number_share": 0}, "above 0"),
        (tasks.SelectiveCopy, {"test_difficulties": 5}, "length from 6"),
        (tasks.Needle, {"curriculum": ((50, 20),)}, "shortest, longest"),
        (tasks.Needle, {"curriculum": 10**9}, "limit of 65536"),
        (tasks.MultiKeyRecall, {"key_length": 11}, "more than 2"),
        (tasks.MQAR, {"pairs": 17}, "length from 68"),
        (tasks.MQAR, {"vocabulary": 8}, "too few keys"),
    ],
)
def test_a_bad_option_is_named(task, options, message):
    with pytest.raises(ConfigError, match=message):
        task(**options)
