"""Mixers and patterns against what `make_fixtures.py` recorded of transformers."""

import json
import pathlib

import jax
import numpy as np
import pytest
from flax import nnx

from hybrid_jax import HybridLM, mixers, patterns
from hybrid_jax.checks.accuracy import relative_error

FOLDER = pathlib.Path(__file__).parent / "fixtures"
CONFIGS = {
    "mamba": mixers.MambaConfig(state_size=3, step_rank=2, use_bias=True),
    "mamba2": mixers.Mamba2Config(state_size=3, heads=4, groups=2),
    "kda": mixers.KDAConfig(heads=2, key_size=6),
}


def linear(theirs, name, rows=slice(None)):
    bias = {"bias": theirs[f"{name}.bias"][rows]} if f"{name}.bias" in theirs else {}
    return {"kernel": theirs[f"{name}.weight"][rows].T} | bias


def convolution(theirs):
    parts = linear(theirs, "conv1d")
    return parts | {"kernel": parts["kernel"][:, 0]}


def mamba(theirs):
    step = linear(theirs, "dt_proj")
    return {
        "input": linear(theirs, "in_proj", np.s_[:16]),
        "output_gate": linear(theirs, "in_proj", np.s_[16:]),
        "conv": convolution(theirs),
        "selection": linear(theirs, "x_proj"),
        "step_bias": step.pop("bias"),
        "step": step,
        "log_decay_rate": theirs["A_log"].ravel(),
        "skip": theirs["D"],
        "output": linear(theirs, "out_proj"),
    }


def mamba2(theirs):
    return {
        "output_gate": linear(theirs, "in_proj", np.s_[:16]),
        "input": linear(theirs, "in_proj", np.s_[16:-4]),
        "step": linear(theirs, "in_proj", np.s_[-4:]),
        "conv": convolution(theirs),
        "step_bias": theirs["dt_bias"],
        "log_decay_rate": theirs["A_log"],
        "skip": theirs["D"],
        "norm_scale": theirs["norm.weight"],
        "output": linear(theirs, "out_proj"),
    }


def kda(theirs):
    names = {"strength": "b", "gate_down": "g_a", "gate_up": "g_b", "output": "o"}
    names |= {"step_down": "forget_gate.f_a", "step_up": "forget_gate.f_b"}
    return {ours: linear(theirs, f"{name}_proj") for ours, name in names.items()} | {
        "qkv": {"kernel": np.hstack([theirs[f"{name}_proj.weight"].T for name in "qkv"])},
        "conv": convolution(theirs),
        "step_bias": theirs["forget_gate.dt_bias"],
        "log_decay_rate": theirs["forget_gate.A_log"].ravel(),
        "norm": {"scale": theirs["o_norm.weight"]},
    }


@pytest.mark.parametrize("translate", [mamba, mamba2, kda])
def test_values_and_gradients(translate):
    stored = np.load(FOLDER / f"{translate.__name__}.npz")
    weights, gradients = (
        translate({key.removeprefix(kind): stored[key] for key in stored if key.startswith(kind)})
        for kind in ("weights/", "gradients/")
    )
    config = CONFIGS[translate.__name__]
    graph = nnx.graphdef(nnx.eval_shape(lambda: config.build(8, dtype="float32", rngs=nnx.Rngs(0))))

    @jax.jit
    def both_passes(weights, x, d_y):
        y, pullback = jax.vjp(lambda weights, x: nnx.merge(graph, weights)(x)[0], weights, x)
        return y, *pullback(d_y)

    actual = both_passes(weights, stored["x"], stored["d_y"])
    errors = jax.tree.map(relative_error, actual, (stored["y"], gradients, stored["d_x"]))
    assert max(jax.tree.leaves(errors)) <= 1e-4, errors


@pytest.mark.parametrize(
    ("name", "sizes", "lacking"),
    [
        # Its attention also normalises queries and keys.
        ("olmo_hybrid", {"width": 3840, "depth": 32, "heads": 30, "vocab_size": 100352}, 16 * 3840),
        ("jamba", {"width": 4096, "depth": 32, "heads": 32, "vocab_size": 65536}, 0),
        ("nemotron_h", {"width": 4096, "depth": 28, "heads": 32, "vocab_size": 131072}, 0),
    ],
)
def test_a_pattern_at_its_published_size_has_as_many_parameters(name, sizes, lacking):
    config = patterns.PATTERNS[name](**sizes)
    model = nnx.eval_shape(lambda: HybridLM(config, rngs=nnx.Rngs(0)))
    counts = json.loads((FOLDER / "parameter_counts.json").read_text())
    assert model.parameter_count() == counts[name] - lacking
