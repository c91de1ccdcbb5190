"""Verdicts, the lower bounds behind them, and `hybrid-jax explain`."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pytest
from flax import nnx

from hybrid_jax import (
    BlockConfig,
    ConfigError,
    HybridLM,
    ModelConfig,
    mixers,
    patterns,
    tasks,
    theory,
)
from hybrid_jax.theory import bounds, theorems, witnesses
from tests.sweeps import toy

GROWING, TESTED = "not expressible as inputs grow", "not expressible at the tested sizes"
NONNEGATIVE = mixers.GatedDeltaNetConfig(negative_eigenvalues=False)
THREE_FACTORS = mixers.DeltaProductConfig(negative_eigenvalues=False, factors=3)
TASK_MODULES = {f"hybrid_jax.tasks.{x}" for x in vars(tasks) if x != "from_file"}
LOOKUP = mixers.AttentionConfig(heads=1)
PAPER = patterns.function_composition((12, 16), window=20)


def stack(*layers, width=64, **options):
    return ModelConfig(width=width, layers=layers, **options)


def windows(*sizes, conv_size=0):
    layers = (mixers.AttentionConfig(heads=1, window=x, conv_size=conv_size) for x in sizes)
    return stack(*layers, width=8, block=BlockConfig(mlp="none"))


def initialised(config):
    return nnx.jit(lambda: HybridLM(config, rngs=nnx.Rngs(0)))()


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlwaysEven(tasks.Parity):
    unhashable: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def sample(self, rng, size, difficulty, *, training):
        return tasks.Batch(*np.zeros((2, size, difficulty), int))


@pytest.mark.parametrize(
    ("task", "model", "headline", "theorem"),
    [
        ("parity", "signed_mamba", "expressible", None),
        ("parity", "mamba,mamba2", GROWING, theorems.STAR_FREE),
        (
            "parity",
            stack(NONNEGATIVE, mixers.KDAConfig()),
            GROWING,
            theorems.NONNEGATIVE_EIGENVALUES,
        ),
        # Parity is in TC⁰, and these have negative or complex eigenvalues, or attention.
        *(("parity", x, "unknown", None) for x in ("attention", "mamba,attention", "rwkv7", "s4")),
        ("parity", stack(THREE_FACTORS), "unknown", None),
        ("tomita_4", "mamba", "expressible", None),
        ("d_4", "mamba", "unknown", None),
        ("abab_star", "mamba", GROWING, theorems.STAR_FREE),
        ("abab_star", stack(NONNEGATIVE), "unknown", None),
        ("word_problem", "attention,signed_mamba,s4", GROWING, theorems.THRESHOLD_CIRCUITS),
        ("word_problem", "ids4", "expressible", None),
        ("word_problem", "gated_deltanet", "unknown", None),
        (tasks.WordProblem(group="A4xZ5"), "attention", "unknown", None),
        (tasks.WordProblem(group="S5", generators="12340"), "attention", "unknown", None),
        ("boolean_formula", "attention", GROWING, theorems.THRESHOLD_CIRCUITS),
        ("boolean_formula", "attention,gated_deltanet", "unknown", None),
        ("state_based_recall", "attention", GROWING, theorems.THRESHOLD_CIRCUITS),
        ("state_based_recall", "gated_deltanet", GROWING, theorems.MEMORY),
        ("state_based_recall", stack("gated_deltanet", LOOKUP), "expressible", None),
        ("state_based_recall", stack("gated_deltanet", LOOKUP, width=32), "unknown", None),
        (tasks.StateTracking(form="text"), stack(NONNEGATIVE), "unknown", None),
        ("recall", stack(mixers.ElmanConfig(state_size=3)), TESTED, theorems.MEMORY),
        ("recall", stack(mixers.ElmanConfig(state_size=4)), GROWING, theorems.MEMORY),
        ("selective_copy", PAPER["hybrid_ssm_first"][1], "expressible", None),
        ("selective_copy", PAPER["hybrid_ssm_first"][0], "unknown", None),
        ("selective_copy", PAPER["mamba"][1], "unknown", None),
        ("selective_copy", PAPER["transformer"][1], TESTED, theorems.WINDOWS),
        ("selective_copy", windows(50, 50), TESTED, theorems.WINDOWS),
        ("selective_copy", windows(50, 51), "unknown", None),
        ("selective_copy", windows(50, 50, conv_size=2), "unknown", None),
        ("selective_copy", stack(mixers.ElmanConfig(state_size=1)), TESTED, theorems.MEMORY),
        ("mqar", "attention,attention", "unknown", None),
        (AlwaysEven(), "mamba", "unknown", None),
        ("parity", stack("signed_mamba", toy.ShiftConfig()), "unknown", None),
    ],
)
def test_verdicts(task, model, headline, theorem):
    prediction = theory.predict(task, model)
    assert (prediction.headline, prediction.theorems) == (headline, (theorem,) if theorem else ())
    assert all(word in str(prediction) for word in (theorem.assumptions if theorem else ()))


@pytest.mark.parametrize(
    "name", [name for name, x in tasks.Task.members().items() if x.__module__ in TASK_MODULES]
)
def test_no_task_has_both_a_construction_and_a_bound_for_one_model(name):
    task = tasks.Task.named(name)
    for circuit in theory.catalogue.circuits(task)[0]:
        config = theory.fitting.least_fit(circuit, theory.catalogue.longest(task)).config
        found = bounds.findings(theory.demands.demands(task), config)
        assert not [finding for finding in found if finding.scope]
    assert theory.predict(task, "mamba2").verdict != "expressible"


@pytest.mark.parametrize(
    "task",
    [
        tasks.SelectiveCopy(),
        tasks.SelectiveCopy(offsets=40),
        tasks.DecodingRecall(),
        tasks.DecodingRecall(bits="end"),
        tasks.Needle(),
        tasks.Parity(),
        tasks.WordProblem(),
        tasks.FlipFlop(),
        tasks.Recall(),
        tasks.StateTracking(),
        tasks.StateBasedRecall(),
    ],
    ids=lambda task: task.name,
)
@pytest.mark.thorough
def test_a_model_that_solves_the_task_gives_the_pair_its_labels(task):
    pair = witnesses.far_pair(task)
    assert list(theory.construct(task).predict(pair.tokens)[:, -1]) == list(pair.labels)


@pytest.mark.thorough
def test_windows_confuse_two_inputs_just_as_far_as_they_reach():
    task = tasks.SelectiveCopy(test_difficulties=24)
    config = windows(9, 13, conv_size=2).override("vocab_size", task.vocab_size)
    tokens, labels, logits = theory.confuse_windows(initialised(config), task)
    offsets = [task.offsets[row[0] - task.words] for row in tokens]
    assert (tokens[:, 1:] < task.words).all()
    assert [row[-1 - n] for row, n in zip(tokens, offsets, strict=True)] == list(labels)
    assert labels[0] != labels[1]
    assert (logits[0] == logits[1]).all()

    wider = initialised(config.override("layers.0.window", 10))
    assert np.ptp(nnx.jit(HybridLM.__call__)(wider, tokens)[:, -1], axis=0).any()
    with pytest.raises(ConfigError, match="reach over 24 tokens"):
        theory.confuse_windows(wider, task)
    with pytest.raises(ConfigError, match="must be a recurrence"):
        theory.run_of_ones(wider)


def test_a_nonnegative_state_stops_on_a_run_of_ones_and_a_signed_one_does_not():
    mamba = mixers.MambaConfig(state_size=2)
    run = theory.run_of_ones(initialised(stack(mamba, mamba, width=4, vocab_size=2)))
    assert 10 < run.settled_after < 30_000
    assert len(set(run.labels[run.settled_after :])) == 1

    signed = theory.run_of_ones(theory.construct("parity", "signed_mamba").model)
    assert signed.settled_after is None
    assert (signed.labels == np.arange(1, 2**15 + 1) % 2).all()


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("--task=parity --model=mamba", [f"parity / mamba: {GROWING}", "'1' * k", "2405.17394"]),
        ("--task=selective_copy --model=mamba,attention", [": expressible", "window 10"]),
        (
            "--task=selective_copy --model=mamba,attention --model.layers.attention.window=8",
            [": unknown", "needs layers.1.window=10"],
        ),
        ("--task=word_problem --task.group=S5 --model=attention", ["TC⁰ ≠ NC¹"]),
        ("--task=recall", ["expressible by attention", "129 tokens", "128 bits"]),
        ("--config=quickstart --model=hybrid --task=recall", ["recall / hybrid: expressible"]),
        ("--config=smoke", ["state_based_recall / hybrid: unknown", "needs width=28"]),
    ],
)
def test_explain(command, arguments, phrases):
    code, out, _ = command("explain", *arguments.split())
    assert code == 0
    assert all(phrase in " ".join(out.split()) for phrase in phrases), out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model=mamba", "--task is required"),
        ("--task=parity --model=mambo", "Did you mean 'mamba'"),
        ("--task=parity --model.width=3", "needs --model"),
        ("--task=parity --model=attention --model.width=3", "heads=4 must divide width=3"),
        ("--config=smoke --model=hybird", "Did you mean 'hybrid'"),
        ("--task=regex --task.expression=(a --model=ids4", "is malformed"),
    ],
)
def test_a_mistake_in_explain_is_named(command, arguments, message):
    code, _, error = command("explain", *arguments.split())
    assert code == 2
    assert message in error
