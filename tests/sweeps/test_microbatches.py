"""An example costs about its own length, and splitting a batch changes no result."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hybrid_jax import tasks
from hybrid_jax.tasks import NO_LABEL
from hybrid_jax.training import microbatches
from hybrid_jax.training.cell import Member
from hybrid_jax.training.program import Program
from tests.sweeps.test_training import parameters, train

LENGTHS = st.lists(st.sampled_from([0, 1, 6, 31, 33, 100, 700, 3000]), min_size=16, max_size=16)


@given(st.lists(LENGTHS, min_size=1, max_size=2), st.sampled_from([1, 2]))
def test_each_label_is_included_once_at_a_bounded_cost(lengths, row_multiple):
    lengths = np.array(lengths)
    ids = np.arange(lengths.size).reshape(*lengths.shape, 1)
    labels = np.where(np.arange(3008) == lengths[..., None] - 1, ids, NO_LABEL)
    parts = [x.gather_labels(labels) for x in microbatches.split_by_length(labels, row_multiple)]
    for member, expected in enumerate(labels):
        actual = np.concatenate([part[member][part[member] >= 0] for part in parts])
        assert sorted(actual) == sorted(expected[expected >= 0])
    assert {part.shape[1] for part in parts} <= {row_multiple, 16}
    assert sum(part[0].size for part in parts) <= 8 * np.maximum(lengths, 32).sum()


def test_long_row_lengthens_no_other_row_in_any_split(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [f"{' '.join(rng.choice(list('abcdefgh'), n))},{n % 2}" for n in [5, 6] * 23 + [500]]
    (path := tmp_path / "rows.csv").write_text("\n".join(["input,target", *rows]))
    task = tasks.FileTask(path=path, validation_path=path, test_path=path).prepared()
    members, shapes = [Member(seed, 1e-2, 0.0, "constant") for seed in range(2)], set()
    run_parts = Program._in_parts

    def record_shape(self, function, state, rows, active):
        shapes.add(rows.tokens.shape[1:])
        return run_parts(self, function, state, rows, active)

    monkeypatch.setattr(Program, "_in_parts", record_shape)
    split = train(tmp_path / "split", members, task=task, steps=6)
    actual = split.results()
    assert shapes == {(16, 32), (1, 504)}

    monkeypatch.setattr(tasks.FileTask, "is_ragged", False)
    padded = train(tmp_path / "padded", members, task=task, steps=6)
    for index, expected in enumerate(padded.results()):
        np.testing.assert_allclose(parameters(split, index), parameters(padded, index), atol=1e-5)
        assert actual[index]["tests"] == expected["tests"]
        assert expected["tests"][0]["test_examples"] == 47
