"""Multi-query associative recall."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_jax import tasks


@settings(max_examples=30)
@given(
    pairs=st.integers(1, 9), extra=st.integers(0, 40), filler=st.sampled_from(["zero", "random"])
)
def test_each_key_is_asked_once_and_labelled_with_its_value(pairs, extra, filler):
    task = tasks.MQAR(vocabulary=21, pairs=pairs, filler=filler)
    batch = task.sample(np.random.default_rng(extra), 8, 4 * pairs + extra, training=False)
    for tokens, labels in zip(batch.tokens.tolist(), batch.labels.tolist(), strict=True):
        table = dict(zip(tokens[: 2 * pairs : 2], tokens[1 : 2 * pairs : 2], strict=True))
        assert len(set(table.values())) == pairs
        assert 0 < min(table) <= max(table) < 10 <= min(table.values())
        for at in range(2 * pairs, len(tokens)):
            if labels[at] != tasks.NO_LABEL:
                assert (at % 2, table.pop(tokens[at])) == (0, labels[at])
            elif filler == "zero":
                assert tokens[at] == 0
        assert not table


@pytest.mark.parametrize("power", [0.01, 1.0])
def test_slots_are_drawn_as_numpy_draws_them_without_replacement(power):
    rng, weights = np.random.default_rng(0), np.arange(1, 9) ** (power - 1)
    expected = np.stack([rng.choice(8, 3, False, weights / weights.sum()) for _ in range(4000)])
    tokens, labels, _ = tasks.MQAR(pairs=3, power=power).sample(rng, 4000, 22, training=True)
    for pair in range(3):
        slots = (labels == tokens[:, 2 * pair + 1, None]).argmax(axis=1) // 2 - 3
        shares = (np.bincount(x, minlength=8) / 4000 for x in (slots, expected[:, pair]))
        np.testing.assert_allclose(*shares, atol=0.03)


def test_baseline_is_a_guess_among_the_listed_values():
    task = tasks.MQAR()
    tokens, labels, _ = task.sample(np.random.default_rng(0), 50, 128, training=False)
    assert (labels == tokens[:, 1:2])[labels >= 0].mean() == task.baseline(128) == 1 / 8
    assert task.chance(128) == 1 / 4096
    assert task.render(tokens[0], labels[0]).split()[1:3] == [
        f"k{tokens[0, 0]}",
        f"v{tokens[0, 1]}",
    ]
