"""Eigenvalues and attention maps, and sweeps that start from a construction."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from rich.console import Console

import hybrid_jax
from hybrid_jax import BlockConfig, ConfigError, HybridLM, ModelConfig, mixers, tasks, theory
from hybrid_jax.mixers.layout import Cursor, Layout
from hybrid_jax.report import inspection
from hybrid_jax.report.results import Results
from hybrid_jax.sweep import stored
from hybrid_jax.sweep.folder import SweepFolder
from hybrid_jax.sweep.plan import plan
from hybrid_jax.theory import inside
from tests.sweeps import toy

RECURRENCES = [
    name
    for name, config in mixers.MixerConfig.members().items()
    if name != "attention" and config.__module__.startswith("hybrid_jax.")
]


def initialised(mixer):
    config = ModelConfig(vocab_size=4, width=8, layers=mixer, block=BlockConfig(mlp="none"))
    return nnx.jit(lambda: HybridLM(config, rngs=nnx.Rngs(0)))()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.thorough] * (x != "delta_product"))
        for x in RECURRENCES
        if theory.fitting.is_built_in(mixers.MixerConfig.named(x))
    ],
)
def test_eigenvalues_are_those_of_the_whole_jacobian(name):
    config = mixers.MixerConfig.named(name)
    small = {"state_size": 3, "heads": 2}
    for option in small.keys() & vars(config).keys():
        config = config.override(option, small[option])
    model, tokens = initialised(config), np.array([1, 3, 2])
    mixer, (x,) = model.blocks[0].mixer, inside._mixer_inputs(model, tokens[None])

    @jax.jit
    def jacobian():
        before = mixer(x[:, :2])[1]

        def advance(state):
            memory = before.memory._replace(state=state)
            return mixer(x[:, 2:], before._replace(memory=memory))[1].memory.state

        return jax.jacfwd(advance, holomorphic=name == "s4")(before.memory.state)

    size = np.prod(mixer.state_shape)
    expected = np.linalg.eigvals(np.asarray(jacobian()).reshape(size, size))
    distances = np.abs(theory.look_inside(model, tokens).eigenvalues[0][2][:, None] - expected)
    assert max(distances.min(axis=0).max(), distances.min(axis=1).max()) < 1e-4


def test_a_swap_shows_as_an_eigenvalue_of_minus_one():
    model = theory.construct("parity", "gated_deltanet").model
    eigenvalues = np.sort(theory.look_inside(model, [0, 1, 1, 0]).eigenvalues[0].real)
    np.testing.assert_allclose(eigenvalues, [[1, 1], [-1, 1], [-1, 1], [1, 1]], atol=1e-6)


def test_the_attention_maps_give_the_layers_output():
    model = initialised(mixers.AttentionConfig(heads=4, kv_heads=2, window=3, conv_size=2))
    tokens, mixer = np.array([0, 1, 2, 3, 3, 1]), model.blocks[0].mixer
    maps = theory.look_inside(model, tokens).attention[0]

    @jax.jit
    def both(x):
        values = mixer.project(x, None, Layout.of(Cursor.start(1), 6, None))[2][0].repeat(2, axis=1)
        mixed = jax.numpy.einsum("hqk,khd->qhd", maps, values, precision="highest")
        return mixer.output(mixed.reshape(1, 6, 8)), mixer(x)[0]

    np.testing.assert_allclose(*both(inside._mixer_inputs(model, tokens[None])[0]), atol=1e-5)


def sweep_config():
    """One step teaches nothing, so that each score shows where its run started."""
    names = {"exact": {"train.start": "construction"}}
    names["<i>noisy"] = names["exact"] | {"train.start_noise": 0.5}
    layers = mixers.SignedMambaConfig(state_size=1), mixers.AttentionConfig(heads=1)
    return hybrid_jax.SweepConfig(
        tasks=tuple(tasks.Parity(alias=x, curriculum=16, test_difficulties=16) for x in names),
        models={"hybrid": ModelConfig(width=4, layers=layers, block=BlockConfig(mlp="none"))},
        seeds=(0, 1),
        learning_rates=1e-3,
        train=hybrid_jax.TrainConfig(steps=1, validation_examples=32, test_examples=32),
        per_task=names,
    )


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    assert hybrid_jax.run_sweep(sweep_config(), folder) == 0
    return folder


def test_the_report_sets_the_prediction_beside_the_score(swept):
    console = Console(file=io.StringIO(), width=100)
    hybrid_jax.write_report(swept, console)
    rows = pd.read_csv(swept / "results.csv")
    assert set(rows.prediction) == {"expressible"}
    assert set(rows.status) == {"ok"}
    assert rows.validation_loss.max() > 100  # From a random start, that would be divergence.
    assert set(rows[rows.task == "exact"].accuracy) == {1}
    assert rows[rows.task != "exact"].accuracy.max() < 0.5
    page = (swept / "report.html").read_text()
    for text in (page, console.file.getvalue()):
        assert text.count("expressible but not learned") == 1
        assert text.count("started from the construction") == 2
    assert "One signed Mamba register" in page
    assert "<i>" not in page


def test_each_seed_has_its_own_noise_and_the_checkpoint_holds_it(swept):
    folder = SweepFolder(swept)
    results, kernels = Results.read(folder), {}
    for run in results.runs.itertuples():
        cell = stored.cell_of(run.cell, results.definitions[run.cell])
        model = stored.trained_model(folder, cell.model, run.run)
        weights = jax.tree.leaves(nnx.state(model.blocks[1].mixer))
        kernels[run.task, run.seed] = np.concatenate([np.ravel(x) for x in weights])
    assert np.abs(kernels["exact", 0]).max() < 1e-6
    assert kernels["<i>noisy", 0].std() == pytest.approx(0.5, abs=0.15)
    assert abs(np.corrcoef(kernels["<i>noisy", 0], kernels["<i>noisy", 1])[0, 1]) < 0.5


def test_inspect_plots_a_checkpoint(swept, command):
    code, out, _ = command("inspect", f"--workdir={swept}", "--task=exact", "--seed=1")
    paths = [line.rpartition(": ")[2] for line in out.splitlines()]
    assert (code, [x.rpartition("/")[2] for x in paths]) == (
        0,
        ["eigenvalues_1.png", "attention_1.png"],
    )
    assert all(open(x, "rb").read(4) == b"\x89PNG" for x in paths)  # noqa: SIM115
    for flag, message in {
        "--model=hybird": "Did you mean 'hybrid'",
        "--seed=5": "Unknown seed 5",
        "--difficulty=17": "tested up to difficulty 16",
    }.items():
        code, _, error = command("inspect", f"--workdir={swept}", flag)
        assert code == 2
        assert message in error


def test_a_changed_class_is_not_taken_for_the_stored_one():
    record = plan(toy.get_config())[0].record
    definition = record["definition"]
    assert stored.cell_of(record["id"], definition).task == toy.Previous()
    assert stored.cell_of("another", definition) is None
    gone = definition | {"task": definition["task"] | {"class": "Gone"}}
    assert stored.cell_of(record["id"], gone) is None


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("models.hybrid.width", 2, "exact / hybrid: .* needs width=3"),
        ("models.hybrid.layers", "mamba", "no construction for these layers"),
        ("models.hybrid.embedding_dropout", 0.1, "set embedding_dropout=0"),
        ("per_task", {"exact": {"train.start_noise": 0.1}}, "needs train.start=construction"),
    ],
)
def test_a_start_that_cannot_be_is_refused_in_planning(path, value, message):
    with pytest.raises(ConfigError, match=message):
        plan(sweep_config().override(path, value))


def test_title_with_dollar_signs_is_text():
    config = ModelConfig(vocab_size=4, width=8, layers=(mixers.AttentionConfig(),))
    model = HybridLM(config, rngs=nnx.Rngs(0))
    images = inspection.plot_inside(model, np.arange(4), ["$_$"] * 4, "budget_$5_to_$10 " * 9)
    assert images["attention"].startswith(b"\x89PNG")
