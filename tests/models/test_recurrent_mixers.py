"""Recurrent mixers against NumPy loops over their papers' equations, and their initial values."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import erf, expit

from hybrid_jax import mixers
from hybrid_jax.checks.accuracy import relative_error
from tests.models.test_contract import BUILT_IN, smallest
from tests.models.test_mixers import silu

WIDTH, LENGTH = 8, 19


def linear(weights, x):
    return x @ weights["kernel"] + weights.get("bias", 0)


def softplus(x):
    return np.logaddexp(x, 0)


def rms_norm(x, scale, epsilon):
    return scale * x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon)


def unit(x, epsilon):
    return x / np.sqrt(np.sum(x**2, axis=-1, keepdims=True) + epsilon)


def delta_product(config, w, xs):
    heads, size, factors = config.heads, WIDTH // config.heads, getattr(config, "factors", 1)
    state = np.zeros((heads, size, size))
    for x in xs:
        q, *steps = silu(linear(w["qkv"], x)).reshape(-1, heads, size)
        logits = linear(w["gates"], x).reshape(-1, heads)
        if "step_bias" in w:
            rate = np.exp(w["log_decay_rate"]) * softplus(logits[0] + w["step_bias"])
            state *= np.exp(-rate)[:, None, None]
        for factor, head in np.ndindex(factors, heads):
            k, v = unit(steps[factor][head], 1e-6), steps[factors + factor][head]
            beta = 2 * expit(logits[factor - factors, head])
            state[head] = (np.eye(size) - beta * np.outer(k, k)) @ state[head] + beta * np.outer(
                k, v
            )
        o = np.einsum("hk,hkv->hv", unit(q, 1e-6), state) / size**0.5
        o = rms_norm(o, w["norm"]["scale"], 1e-5).ravel()
        yield linear(w["output"], o * silu(linear(w["output_gate"], x)) if "step_bias" in w else o)


def mamba(config, w, xs):
    A, h = -np.exp(w["log_decay_rate"]).reshape(-1, config.state_size), 0
    for x in xs:
        u = silu(linear(w["input"], x))
        parts = np.split(linear(w["selection"], u), [-2 * config.state_size, -config.state_size])
        if config.normalize_selection:
            parts = [
                rms_norm(x, w["selection_norms"][i]["scale"], 1e-6) for i, x in enumerate(parts)
            ]
        dt = softplus(linear(w["step"], parts[0]) + w["step_bias"])
        gate = np.exp(dt[:, None] * A)
        h = (2 * gate - 1 if config.negative_eigenvalues else gate) * h + np.outer(dt * u, parts[1])
        yield linear(
            w["output"], (h @ parts[2] + w["skip"] * u) * silu(linear(w["output_gate"], x))
        )


def s4(config, w, xs):
    """As a convolution with the filter of the continuous system, integrated over each step."""
    A = (-np.exp(w["log_decay_rate"]) + 1j * w["frequency"]).reshape(-1, WIDTH)
    times = np.arange(len(xs) + 1)[:, None, None] * np.exp(w["log_step"])
    readout = w["readout_real"] + 1j * w["readout_imaginary"]
    taps = 2 * np.sum(readout * np.diff(np.exp(times * A), axis=0) / A, axis=1).real
    for t, x in enumerate(xs):
        y = np.sum(taps[: t + 1] * xs[t::-1], axis=0) + w["skip"] * x
        value, gate = np.split(linear(w["output"], y * (1 + erf(y / 2**0.5)) / 2), 2)
        yield value * expit(gate)


def ids4(config, w, xs):
    h = np.zeros((config.heads, config.state_size, 1))
    for x in xs:
        A = linear(w["transition"], x).reshape(config.heads, config.state_size, -1)
        if config.bounded:
            A = A / np.linalg.norm(A, ord=1, axis=1, keepdims=True).clip(1)
        h = A @ h + linear(w["input"], x).reshape(h.shape)
        yield linear(w["output"], h.ravel()) + w["skip"] * x


def rnn_ssm(config, w, xs):
    h, activation = np.zeros(config.state_size), np.sign if config.activation == "step" else np.tanh
    for x in xs:
        h = activation(linear(w["transition"], h) + linear(w["input"], x))
        yield linear(w["output"], h) + w["skip"] * x


def elman(config, w, xs):
    h = np.zeros(config.state_size)
    for x in xs:
        h = linear(w["cell"]["dense_h"], h) + linear(w["cell"]["dense_i"], x)
        h = h.clip(0) if config.activation == "relu" else np.tanh(h)
        yield linear(w["output"], h)


def lstm(config, w, xs):
    c = h = np.zeros(config.state_size)
    for x in xs:
        i, f, g, o = np.split(linear(w["cell"]["dense_h"], h) + linear(w["cell"]["dense_i"], x), 4)
        c = expit(f) * c + expit(i) * np.tanh(g)
        h = expit(o) * np.tanh(c)
        yield linear(w["output"], h)


def rwkv7(config, w, xs):
    """With the paper's state, which has values along its rows."""
    size = WIDTH // config.heads
    states = np.zeros((config.heads, size, size))

    def bottleneck(name, x, activation=lambda x: x):
        return linear(w[name][1], activation(linear(w[name][0], x))) + w.get(f"{name}_bias", 0)

    for before, x in zip([0, *xs], xs, strict=False):
        x_r, x_w, x_k, x_v, x_a, x_g = x + w["shift"].reshape(6, -1) * (before - x)
        r, k, v = linear(w["query"], x_r), linear(w["key"], x_k), linear(w["value"], x_v)
        decay = np.exp(-np.exp(-0.5) * expit(bottleneck("decay", x_w, np.tanh)))
        a = expit(bottleneck("rate", x_a))
        removed, k = k * w["erase_scale"], k * (1 - w["write_scale"] + w["write_scale"] * a)
        y = np.zeros(WIDTH)
        for head, c in enumerate(np.split(np.arange(WIDTH), config.heads)):
            key = unit(removed[c], 0)
            transition = np.diag(decay[c]) - np.outer(key, a[c] * key)
            states[head] = states[head] @ transition + np.outer(v[c], k[c])
            read = states[head] @ r[c]
            y[c] = rms_norm(read - read.mean(), w["norm_scale"][c], 64e-5) + w["norm_bias"][c]
            y[c] += r[c] @ (w["bonus"][c] * k[c]) * v[c]
        yield linear(w["output"], y * bottleneck("gate", x_g, expit))


CASES = [
    (delta_product, mixers.DeltaProductConfig(heads=2, factors=3, conv_size=0)),
    (delta_product, mixers.DeltaNetConfig(heads=2, conv_size=0)),
    (mamba, mixers.SignedMambaConfig(state_size=3, conv_size=0, expansion=1)),
    (mamba, mixers.MambaConfig(state_size=3, conv_size=0, step_rank=2, normalize_selection=True)),
    (s4, mixers.S4Config(state_size=3)),
    (ids4, mixers.IDS4Config(heads=2, state_size=3)),
    (ids4, mixers.IDS4Config(state_size=2, bounded=False)),
    (rnn_ssm, mixers.RNNSSMConfig(state_size=5)),
    (rnn_ssm, mixers.RNNSSMConfig(state_size=5, activation="step")),
    (elman, mixers.ElmanConfig(state_size=5)),
    (elman, mixers.ElmanConfig(state_size=5, activation="relu")),
    (lstm, mixers.LSTMConfig(state_size=5)),
    (rwkv7, mixers.RWKV7Config(heads=2, rank=3)),
]


def abstract(config, width=WIDTH, dtype="float32"):
    return nnx.eval_shape(lambda: config.build(width, dtype=dtype, rngs=nnx.Rngs(0)))


def initial(config, width):
    return nnx.jit(lambda: config.build(width, dtype="float32", rngs=nnx.Rngs(0)))()


@pytest.mark.parametrize(("oracle", "config"), CASES, ids=lambda x: getattr(x, "name", ""))
def test_against_the_equations(oracle, config):
    rng = np.random.default_rng(0)
    mixer = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(x.dtype), abstract(config))
    x = rng.normal(size=(1, LENGTH, WIDTH)).astype(np.float32)
    weights = jax.tree.map(np.float64, nnx.to_pure_dict(nnx.state(mixer)))
    y, _ = jax.jit(lambda mixer: mixer(x))(mixer)
    assert relative_error(y[0], list(oracle(config, weights, np.float64(x[0])))) < 1e-4


@pytest.mark.parametrize("name", BUILT_IN)
def test_in_bfloat16_at_the_smallest_size_a_state_keeps_its_type(name):
    """As a compiled decoding loop needs."""
    mixer = abstract(dataclasses.replace(smallest(BUILT_IN[name]), conv_size=2), 4, "bfloat16")

    def step(mixer):
        state = mixer.init_state(2, 9)
        return state, *mixer(np.zeros((2, 3, 4), np.float32), state, np.zeros((2, 3), int))

    before, y, after = jax.eval_shape(step, mixer)
    assert (y.shape, y.dtype.name) == ((2, 3, 4), "bfloat16")
    assert jax.tree.leaves(after) == jax.tree.leaves(before)


@pytest.mark.parametrize(
    ("config", "floats"),
    [
        (mixers.MambaConfig(), 2 * WIDTH * (16 + 3)),
        (mixers.MambaConfig(conv_size=0, expansion=3, state_size=1), 3 * WIDTH),
        (mixers.Mamba2Config(state_size=5, groups=2), 2 * WIDTH * 5 + 3 * (2 * WIDTH + 4 * 5)),
        (mixers.RWKV7Config(heads=2), 2 * 4 * 4 + WIDTH),
        (mixers.S4Config(state_size=3), 2 * 3 * WIDTH),
        (mixers.IDS4Config(heads=2, state_size=3), 6),
        (mixers.LSTMConfig(), 2 * WIDTH),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_state_bytes(config, floats):
    assert abstract(config).state_bytes(10**6) == 4 * floats


def test_mamba_starts_as_published():
    mixer = initial(mixers.MambaConfig(), 64)
    steps = softplus(np.asarray(mixer.step_bias[...]))
    assert 1e-3 <= steps.min() < 2e-3 and 5e-2 < steps.max() <= 1e-1  # noqa: PT018
    rates = np.exp(mixer.log_decay_rate[...]).reshape(128, 16)
    np.testing.assert_allclose(rates, np.tile(np.arange(1, 17), (128, 1)), rtol=1e-6)
    assert 0.45 < np.abs(mixer.step.kernel[...]).max() <= 4**-0.5
    assert np.all(mixer.skip[...] == 1)


@pytest.mark.parametrize("name", ["mamba", "mamba2", "kda", "s4", "gated_deltanet"])
def test_rates_are_vectors_so_that_a_sweep_does_not_decay_them(name):
    assert len(abstract(BUILT_IN[name]()).log_decay_rate.get_value().shape) == 1


def test_conv_bias_can_be_left_out():
    assert abstract(mixers.MambaConfig()).conv.bias is not None
    assert abstract(mixers.MambaConfig(conv_bias=False)).conv.bias is None


def test_bounded_transitions_never_overflow():
    mixer = initial(mixers.IDS4Config(state_size=4), WIDTH)
    mixer.transition.bias[...] *= 50
    assert np.isfinite(jax.jit(lambda: mixer(np.ones((1, 1000, WIDTH), np.float32))[0])()).all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: mixers.Mamba2Config(heads=3), "heads=3, and that the 16 channels"),
        (lambda: mixers.Mamba2Config(heads=4, groups=3), "groups=3 must divide heads=4"),
        (lambda: mixers.Mamba2Config(groups=32), "groups=32 must divide"),
        (lambda: mixers.RWKV7Config(heads=3), "heads=3 must divide width=8"),
        (lambda: mixers.KDAConfig(heads=3), "heads=3 must divide width=8"),
        (lambda: mixers.DeltaProductConfig(factors=0), "factors must be from 1 to 128"),
    ],
)
def test_bad_options_are_named(config, message):
    with pytest.raises(ValueError, match=message):
        abstract(config())
