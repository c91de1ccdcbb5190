"""Parity against counting, and its baseline against the shortcut played out."""

import itertools

import numpy as np
import pytest

from hybrid_jax.tasks import NO_LABEL, Parity


def sample(task, training, size=50, length=40):
    return task.sample(np.random.default_rng(0), size, length, training=training)


def test_labels_count_the_ones():
    tokens, labels, _ = sample(Parity(), training=False)
    for row, position in itertools.product(range(50), range(40)):
        assert labels[row, position] == list(tokens[row, : position + 1]).count(1) % 2


def test_only_training_labels_more_than_the_scored_position():
    task = Parity(scored="last")
    assert (sample(task, training=True).labels != NO_LABEL).all()
    assert np.flatnonzero((sample(task, training=False).labels != NO_LABEL).any(0)).tolist() == [39]


@pytest.mark.parametrize("scored", ["all", "last"])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_baseline_is_what_repeating_the_bit_scores(scored, length):
    task = Parity(scored=scored)
    tokens, labels, _ = sample(task, False, 20_000, length)
    right = np.all(tokens == labels, axis=1, where=labels != NO_LABEL)
    assert right.mean() == pytest.approx(task.baseline(length), abs=0.01)


def test_scores_per_token_have_their_own_chance_and_shortcut():
    task = Parity(per_token=True)
    tokens, labels, _ = task.sample(np.random.default_rng(0), 20_000, 5, training=False)
    assert task.chance(5) == 0.5
    assert task.baseline(5) == pytest.approx((tokens == labels).mean(), abs=0.01)
