"""Sweeps that start from a checkpoint, and the models that sweeps leave."""

import dataclasses
import math
import pathlib

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import hybrid_jax
from hybrid_jax import ConfigError, SweepConfig, TrainConfig, load_pretrained, tasks
from hybrid_jax.sweep.plan import plan
from hybrid_jax.tasks.base import Split
from hybrid_jax.training import data
from tests.pretrained.test_hugging_face import edited, forward
from tests.tasks.test_text import on

STORED = pathlib.Path(__file__).parents[1] / "sweeps/format_1"


def with_room_for_bytes(folder):
    def grown(stored):
        rng, names = np.random.default_rng(0), ("model.embed_tokens.weight", "lm_head.weight")
        return stored | {name: rng.normal(size=(260, 16)).astype(np.float32) for name in names}

    return edited(folder, "llama", {"vocab_size": 260}, grown)


def bits_per_byte(model, task):
    """Each part of a document goes through the model alone."""
    rows = data.examples(task, 0, Split.TEST, 0, 32, task.extent(Split.TEST, 32).examples)
    nats = count = 0
    for tokens, labels in zip(rows.tokens, rows.labels, strict=True):
        for part in np.split(np.arange(32), np.flatnonzero(tokens == 256)):
            logits = forward(model, np.pad(tokens[part], (0, 32 - len(part)))[None])[0]
            scores = np.asarray(jax.nn.log_softmax(logits))
            nats -= sum(scores[n, label] for n, label in enumerate(labels[part]) if label >= 0)
            count += sum(0 <= label < 256 for label in labels[part])
    return nats / count / math.log(2)


def test_fine_tuning_on_packed_text_and_opening_the_result(tmp_path):
    source, workdir = with_room_for_bytes(tmp_path), tmp_path / "sweep"
    task = on(tmp_path, documents="lines")
    config = SweepConfig(
        tasks=(task,),
        models={"tuned": hybrid_jax.pretrained_config(source).override("dtype", "float32")},
        seeds=(0,),
        learning_rates=(1e-12, 3e-2),
        train=TrainConfig(steps=10, warmup_steps=0, batch_size=4, validation_examples=4),
    )
    assert hybrid_jax.run_sweep(config, workdir) == 0
    hybrid_jax.write_report(workdir)
    still, tuned = pd.read_csv(workdir / "results.csv").itertuples()
    assert still.bits_per_byte == pytest.approx(bits_per_byte(load_pretrained(source), task), 1e-4)
    assert tuned.bits_per_byte == pytest.approx(bits_per_byte(load_pretrained(workdir), task), 1e-4)
    assert tuned.selected
    assert tuned.bits_per_byte < 0.7 * still.bits_per_byte
    assert f"{tuned.bits_per_byte:.3f}" in (workdir / "report.html").read_text()

    other = load_pretrained(workdir, learning_rate=1e-12).head.kernel[...]
    np.testing.assert_allclose(other.T, load_file(source / "model.safetensors")["lm_head.weight"])
    edited(
        tmp_path,
        "llama",
        {"vocab_size": 260},
        lambda _: {name: 2 * x for name, x in load_file(source / "model.safetensors").items()},
    )
    with pytest.raises(ConfigError, match=r"model\.weights was"):
        hybrid_jax.run_sweep(config, workdir)


def test_a_model_must_fit_its_checkpoint_and_the_task(tmp_path):
    model = hybrid_jax.pretrained_config(edited(tmp_path, "mamba"))
    config = SweepConfig(tasks=(tasks.Parity(),), models={"m": model.override("width", 8)})
    with pytest.raises(ConfigError, match=r"differs from .* in blocks\.0"):
        plan(config)
    with pytest.raises(ConfigError, match="257 tokens, and the checkpoint 24"):
        plan(dataclasses.replace(config, tasks=(on(tmp_path),), models={"m": model}))


def test_an_unknown_run_is_named():
    with pytest.raises(ConfigError, match="Unknown seed 99"):
        load_pretrained(STORED, seed=99)
    with pytest.raises(ConfigError, match="Unknown column 'sede'"):
        load_pretrained(STORED, sede=0)
