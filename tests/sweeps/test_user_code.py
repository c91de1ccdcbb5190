"""A result belongs to the code and the data that produced it."""

import dataclasses
import itertools
import os
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from hybrid_jax import (
    ConfigError,
    check_mixer,
    load_config,
    load_pretrained,
    mixers,
    run_sweep,
    tasks,
)
from hybrid_jax.sweep.plan import plan
from hybrid_jax.training import data
from hybrid_jax.training.cell import Member
from tests.sweeps import kills, toy
from tests.sweeps.test_training import parameters, train

CONFIG = toy.get_config().override("seeds", 0).override("learning_rates", 5e-2)
CONFIG = CONFIG.override("tasks.curriculum", 4).override("tasks.test_difficulties", 4)
CONFIG = CONFIG.override("train.steps", 10)
GAIN = 1.0


def scale_output(y):
    return GAIN * y


@dataclasses.dataclass(frozen=True, kw_only=True)
class BufferedConfig(mixers.MixerConfig):
    dropout_rate: float = 0.3
    counts_calls: bool = False
    name = "buffered"

    def build(self, width, *, dtype, rngs):
        return Buffered(self, width, rngs)


class Buffered(mixers.Mixer):
    """An Elman layer with a constant, a permutation, a plain array and dropout."""

    def __init__(self, config, width, rngs):
        super().__init__(width)
        self.counts_calls = config.counts_calls
        self.inner = mixers.ElmanConfig().build(width, dtype=jnp.float32, rngs=rngs)
        self.decay = nnx.Variable(jnp.full((1, 1, width), 0.9))
        self.order = nnx.Variable(jax.random.permutation(rngs.params(), width))
        self.signs = jnp.where(jnp.arange(width) % 2, 1.0, -1.0)
        self.dropout = nnx.Dropout(config.dropout_rate, rngs=rngs)

    def init_memory(self, batch_size, max_length):
        return self.inner.init_memory(batch_size, max_length)

    def mix(self, x, memory, layout):
        if self.counts_calls:
            self.decay[...] += 1
        y, memory = self.inner.mix(x[..., self.order[...]], memory, layout)
        return scale_output(self.dropout(y) * self.decay[...] * self.signs[None, None]), memory


def use_mixer(**options):
    return CONFIG.override("models.shift.layers", (BufferedConfig(**options),))


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    assert run_sweep(use_mixer(), directory) == 0
    return directory


def test_buffers_are_not_trained_and_loaded_model_has_no_dropout(trained_directory):
    model = load_pretrained(trained_directory)
    mixer = model.blocks[0].mixer
    np.testing.assert_array_equal(mixer.decay[...], np.full((1, 1, 8), 0.9, np.float32))
    np.testing.assert_array_equal(mixer.signs, [-1, 1] * 4)
    assert sorted(mixer.order[...].tolist()) == list(range(8))
    assert mixer.order[...].dtype == np.int32
    np.testing.assert_array_equal(model([[1, 2, 3]]), model([[1, 2, 3]]))


@pytest.mark.thorough
def test_dropout_acts_in_training_and_is_independent_of_batch_split_and_resume(tmp_path):
    def train_member(name, dropout_rate=0.3, **options):
        config = use_mixer(dropout_rate=dropout_rate)
        options |= {"task": config.tasks[0].override("curriculum", 64), "steps": 10}
        members = [Member(0, 1e-2, 0.0, "constant")]
        return parameters(
            train(tmp_path / name, members, model=config.models["shift"], **options), 0
        )

    expected = train_member("whole")
    assert np.abs(train_member("plain", dropout_rate=0.0) - expected).max() > 1e-3
    np.testing.assert_allclose(train_member("split", cores=2), expected, atol=1e-4)
    train_member("resumed", stop_at=4)
    np.testing.assert_array_equal(train_member("resumed", resume_from=4), expected)


@pytest.mark.thorough
def test_check_mixer_accepts_buffers_and_dropout():
    check_mixer(BufferedConfig(), width=8)


def test_assignment_to_a_buffer_is_refused():
    with pytest.raises(ConfigError, match=r"assigns to blocks\.0\.mixer\.decay"):
        plan(use_mixer(counts_calls=True))
    with pytest.raises(AssertionError, match="assigns to decay"):
        check_mixer(BufferedConfig(counts_calls=True))


def test_edit_to_a_constant_of_a_mixer_is_refused_by_name(trained_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(trained_directory, tmp_path / "sweep")
    assert run_sweep(use_mixer(), directory) == 0
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 1.001)
    with pytest.raises(ConfigError, match=r"the code of BufferedConfig in layer 0 .* changed"):
        run_sweep(use_mixer(), directory)
    (cell_directory,) = directory.glob("cells/*")
    shutil.rmtree(cell_directory)
    run_sweep(use_mixer(), directory)
    (old,), (new,) = kills.results(trained_directory), kills.results(directory)
    assert old["parameters_checksum"] != new["parameters_checksum"]  # It was compiled again.


def test_edit_to_one_test_label_is_refused_by_name(trained_directory, monkeypatch):
    draw_block = toy.Previous.draw_block

    def draw_edited_block(self, place, difficulty):
        block = draw_block(self, place, difficulty)
        if place.split == data.Split.TEST and place.block == 3:
            block.labels[3, -1] ^= 1
        return block

    monkeypatch.setattr(toy.Previous, "draw_block", draw_edited_block)
    with pytest.raises(ConfigError, match="the test examples of seed 0 at difficulty 4 changed"):
        run_sweep(use_mixer(), trained_directory)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("labels", 4, "label_count=4: a train example has the label 4"),
        ("labels", -2, "the label -2"),
        ("labels", 1.5, "the label 1.5"),
        ("tokens", 9, "vocab_size=4: a train example has the token 9"),
    ],
)
def test_rare_invalid_value_fails_the_run_by_name(
    tmp_path, monkeypatch, capfd, field, value, message
):
    draw_block = toy.Previous.draw_block

    def draw_invalid_block(self, place, difficulty):
        block = draw_block(self, place, difficulty)
        if place.step == 7:
            block = block._replace(**{field: getattr(block, field).astype(type(value))})
            getattr(block, field)[0, -1] = value
        return block

    monkeypatch.setattr(toy.Previous, "draw_block", draw_invalid_block)
    assert run_sweep(CONFIG, tmp_path) == 1
    (result,) = kills.results(tmp_path)
    assert result["status"] == "failed"
    assert message in result["error"]
    assert "Traceback" not in capfd.readouterr().err + result["error"]


def test_each_plan_reads_the_data_files_again(tmp_path):
    table, text = tmp_path / "rows.csv", tmp_path / "book.txt"
    config = CONFIG.override("tasks", (tasks.FileTask(path=table), tasks.Text(path=text)))
    definitions = []
    for length in (3, 4):
        words = [" ".join(x) for x in itertools.product("abcdefgh", repeat=length)]
        table.write_text("\n".join(["input,target", *(f"{x},{x[0]}" for x in words)]))
        text.write_text("\n".join(words))
        definitions.append([job.cell.definition["task"] for job in plan(config)])
    (old_table, old_text), (new_table, new_text) = definitions
    assert old_table["rows"] != new_table["rows"]
    assert old_text["tokens"] != new_text["tokens"]


def test_config_and_sibling_module_are_read_again_within_one_second(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for value in (16, 32):
        sources = {
            "sibling_options.py": f"STEPS = {value}",
            "config.py": "from sibling_options import STEPS\nfrom tests.sweeps import toy\n"
            "def get_config():\n"
            f"  return toy.get_config().override('seeds', {value}).override('train.steps', STEPS)",
        }
        for name, source in sources.items():
            (tmp_path / name).write_text(source)
            os.utime(tmp_path / name, (1_700_000_000,) * 2)
        config = load_config(str(tmp_path / "config.py"))
        assert (config.seeds, config.train.steps) == ((value,), value)


def test_syntax_error_names_its_line(tmp_path):
    (tmp_path / "config.py").write_text("\n" * 16 + "width = = 3")
    with pytest.raises(ConfigError, match=r"SyntaxError.*line 17"):
        load_config(str(tmp_path / "config.py"))


def test_oversized_model_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ConfigError, match=r"training needs at least 17,59\d\.\d GB"):
        run_sweep(CONFIG.override("models.shift.width", 2**20), tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_nondeterministic_generator_is_refused(monkeypatch):
    sample, stateful_rng = toy.Previous.sample, np.random.default_rng(0)
    monkeypatch.setattr(
        toy.Previous,
        "sample",
        lambda self, _, *x, **options: sample(self, stateful_rng, *x, **options),
    )
    with pytest.raises(ConfigError, match="other examples for the same seed"):
        plan(CONFIG)
