"""Data streams, the curriculum and the ensemble step."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from etils import epath
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from hybrid_jax import ConfigError, HybridLM, MeshConfig, TrainConfig, tasks
from hybrid_jax.training import data, mesh, program
from hybrid_jax.training.cell import Cell, Member
from hybrid_jax.training.data import Split, Stream
from hybrid_jax.training.ensemble import Ensemble
from tests.sweeps import toy

CONFIG = toy.get_config()
TASK, MODEL = CONFIG.tasks[0], CONFIG.models["shift"]
SLOW, FAST = Member(0, 1e-4, 0.0, "constant"), Member(1, 5e-2, 0.1, "cosine")


def train(
    folder,
    members,
    serial=True,
    cores=None,
    stop_at=None,
    resume_from=0,
    task=TASK,
    model=MODEL,
    **changes,
):
    cell = Cell(task, model, dataclasses.replace(CONFIG.train, **changes))
    devices = mesh.build(MeshConfig(ensemble=1, data=1), len(members), cell.train.batch_size)
    compiled = program.shared(
        program.Program(
            cell.model, cell.train.clip_norm, cell.train.adam_b2, devices, None, serial, cores
        )
    )
    folders = {member: epath.Path(folder) / member.id for member in members}
    ensemble = Ensemble(cell, compiled, folders, resume_from)
    assert ensemble.run(lambda ensemble: ensemble.step != stop_at) == (stop_at is None)
    return ensemble


def parameters(ensemble, index):
    return np.concatenate([np.ravel(x[index]) for x in jax.tree.leaves(ensemble.state.parameters)])


def test_streams_are_pure_and_separate():
    def draw(seed=0, split=Split.TRAIN, step=0, size=64):
        return data.examples(TASK, seed, split, step, 40, size).tokens

    np.testing.assert_array_equal(draw()[:40], draw(size=40))
    others = [
        draw(),
        draw(seed=1),
        draw(step=1),
        draw(split=Split.VALIDATION),
        draw(split=Split.TEST),
    ]
    assert len(np.unique(np.concatenate(others), axis=0)) == 5 * 64


@given(st.integers(1, 10**6))
def test_padding_is_slight(length):
    assert length <= data.padded_length(TASK, length) <= max(length + 31, 1.25 * length)
    assert length <= data.padded_length(toy.Previous(curriculum=2), length) < length + 8


def test_lengths_fall_in_few_buckets():
    assert len({data.padded_length(TASK, length) for length in range(1, 4097)}) == 24


@given(steps=st.integers(1, 500), eval_every=st.integers(1, 100), stages=st.integers(1, 9))
def test_every_run_trains_at_the_last_stage(steps, eval_every, stages):
    config = TrainConfig(steps=steps, eval_every=eval_every)
    due = [config.stage_due(step, stages) for step in range(0, steps, eval_every)]
    assert due == sorted(due)
    assert due[-1] == stages - 1


def test_schedules_match_optax():
    config = TrainConfig(steps=110, warmup_steps=10)
    steps = np.arange(100)
    expected = {
        "constant": np.ones(100),
        "cosine": optax.cosine_decay_schedule(1, 100)(steps),
        "linear": optax.linear_schedule(1, 0, 100)(steps),
        "trapezoid": optax.linear_schedule(1, 0, 20, transition_begin=80)(steps),
    }
    for schedule, factors in expected.items():
        actual = [config.rate_factor(schedule, step) for step in range(110)]
        np.testing.assert_allclose(actual, [*np.arange(1, 11) / 10, *factors], atol=1e-6)


def test_a_run_equals_a_plain_adamw_loop(tmp_path):
    member = Member(3, 1e-2, 0.5, "constant")
    ensemble = train(tmp_path, [member], steps=5, warmup_steps=0, clip_norm=0.3, adam_b2=0.9)

    config = Cell(TASK, MODEL, CONFIG.train).model
    model = jax.jit(lambda: HybridLM(config, rngs=nnx.Rngs(3)))()
    matrices = lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)  # noqa: E731
    optimizer = optax.chain(
        optax.clip_by_global_norm(0.3), optax.adamw(1e-2, b2=0.9, weight_decay=0.5, mask=matrices)
    )

    @jax.jit
    def step(model, state, tokens, labels):
        def loss(model):
            logits = model(tokens)[:, -1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels[:, -1]).mean()

        updates, state = optimizer.update(jax.grad(loss)(model), state, model)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for index in range(5):
        model, state = step(model, state, *data.examples(TASK, 3, Split.TRAIN, index, 40, 16)[:2])
    expected = np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.state(model))])
    np.testing.assert_allclose(parameters(ensemble, 0), expected, atol=1e-5)


@pytest.mark.parametrize("serial", [True, False], ids=["serial", "vmap"])
def test_a_member_equals_the_same_run_alone(tmp_path, serial):
    exploding = Member(0, 1e30, 0.1, "constant")
    together = train(tmp_path / "together", [SLOW, exploding, FAST], serial)
    slow, diverged, fast = together.results()
    assert diverged["status"] == "diverged"
    assert [test["accuracy"] for test in diverged["tests"]] == [0, 0]

    # One advances on merit and stops early; the other is moved on by the deadlines.
    assert [point["stage"] for point in slow["curve"]] == [1, 1, 1, 2, 2, 3]
    assert fast["curve"][-1]["step"] < 60
    assert [test["accuracy"] for test in fast["tests"]] == [1, 1]
    for index, member, result in [(0, SLOW, slow), (2, FAST, fast)]:
        alone = train(tmp_path / "alone", [member])
        np.testing.assert_allclose(parameters(together, index), parameters(alone, 0), atol=1e-4)
        assert alone.results()[0]["tests"] == result["tests"]


def test_curriculum_options(tmp_path):
    options = {"advance_accuracy": None, "stop_accuracy": None, "stage_deadlines": (0.1, 0.5)}
    curve = train(tmp_path, [FAST], **options).progress[0].curve
    assert [point["stage"] for point in curve] == [1, 2, 2, 3, 3, 3]


def test_a_resumed_run_is_bit_identical(tmp_path):
    whole = train(tmp_path / "whole", [SLOW], checkpoint_every=25)
    assert sorted(x.name for x in (tmp_path / "whole" / SLOW.id).iterdir()) == ["50", "60"]
    train(tmp_path / "cut", [SLOW], stop_at=37)
    resumed = train(tmp_path / "cut", [SLOW], resume_from=37)
    np.testing.assert_array_equal(parameters(resumed, 0), parameters(whole, 0))
    assert resumed.results()[0] == whole.results()[0] | {"resumed_from": 37}


def test_overlap_is_the_share_of_test_examples_seen_in_training(tmp_path):
    (result,) = train(tmp_path, [SLOW], steps=2, eval_every=1, batch_size=16).results()
    seen = {tuple(x) for x in data.examples(TASK, 0, Split.TRAIN, 0, 2, 16).tokens}
    test = data.examples(TASK, 0, Split.TEST, 0, 2, 100).tokens
    expected = np.mean([tuple(x) in seen for x in test])
    assert 0 < expected < 1
    assert [test["overlap"] for test in result["tests"]] == [expected, 0]


def test_an_example_without_labels_is_not_scored(tmp_path):
    class Sparse(toy.Previous):
        def sample(self, rng, size, difficulty, *, training):
            tokens, labels, _ = super().sample(rng, size, difficulty, training=training)
            labels[: size * 3 // 4] = tasks.NO_LABEL
            return tasks.Batch(tokens, labels)

    (result,) = train(tmp_path, [SLOW], task=Sparse(), steps=1, validation_examples=800).results()
    assert 0.1 < result["validation_accuracy"] < 0.4
    assert 200 * result["validation_accuracy"] == pytest.approx(
        round(200 * result["validation_accuracy"])
    )


def test_overlap_ignores_the_queries_of_a_program():
    streams = [Stream(0, 3)]
    train, test = (
        set(data.ensemble_batch(tasks.Recall(), streams, split, 0, 200).fingerprints[0])
        for split in (Split.TRAIN, Split.TEST)
    )
    assert train == test
    assert len(test) == 2**3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x + 1, y), "tokens outside vocab_size=4"),
        (lambda x, y: (x, y + 4), "labels outside label_count=4"),
        (lambda x, y: (x, y[:, 1:]), "one shape"),
        (lambda x, y: (x, np.full_like(y, -1)), "no labels"),
    ],
)
def test_a_faulty_generator_is_named(spoil, message):
    class Faulty(toy.Previous):
        def sample(self, *arguments, **options):
            return tasks.Batch(*spoil(*super().sample(*arguments, **options)[:2]))

    with pytest.raises(ConfigError, match=message):
        data.probe(Faulty())


def test_cores_that_share_a_batch_give_the_result_of_one(tmp_path):
    one, several = (train(tmp_path / str(n), [SLOW], cores=n, steps=5) for n in (None, 3))
    tokens, labels, _ = data.ensemble_batch(TASK, [Stream(0, 40)], Split.TEST, 0, 16)
    rows = program.Rows(tokens, labels)
    assert len(several.program.evaluate(several.state, rows, np.ones(1, bool))) == 2
    np.testing.assert_allclose(parameters(several, 0), parameters(one, 0), atol=1e-6)
    (expected,), (actual,) = one.results(), several.results()
    assert actual["tests"] == expected["tests"]
    assert actual["curve"][-1]["loss"] == pytest.approx(expected["curve"][-1]["loss"], rel=1e-5)


def test_dropout_changes_training_alone_and_survives_sharing_and_resuming(tmp_path):
    options = {"model": MODEL.override("embedding_dropout", 0.5), "steps": 5}
    whole = train(tmp_path / "whole", [FAST], **options)
    train(tmp_path / "cut", [FAST], cores=3, stop_at=2, **options)
    resumed = train(tmp_path / "cut", [FAST], cores=3, resume_from=2, **options)
    plain = train(tmp_path / "plain", [FAST], steps=5)
    np.testing.assert_allclose(parameters(resumed, 0), parameters(whole, 0), atol=1e-5)
    assert np.abs(parameters(plain, 0) - parameters(whole, 0)).max() > 1e-2
    plain.state = whole.state
    assert plain.results()[0]["validation_loss"] == whole.results()[0]["validation_loss"]


@pytest.mark.parametrize("per_token", [False, True])
def test_an_example_scores_all_or_nothing_or_its_share(tmp_path, per_token):
    class Everywhere(toy.Previous):
        def sample(self, rng, size, difficulty, *, training):
            tokens, labels, _ = super().sample(rng, size, difficulty, training=training)
            if not training:  # Half the examples get two more labels, of which one is wrong.
                labels[::2, 1], labels[::2, 2] = tokens[::2, 0], (tokens[::2, 1] + 1) % 4
            return tasks.Batch(tokens, labels)

    task = Everywhere(curriculum=(4, 40), test_difficulties=40, per_token=per_token)
    (result,) = train(tmp_path, [FAST], task=task).results()
    assert result["tests"][0]["accuracy"] == pytest.approx(5 / 6 if per_token else 1 / 2)
