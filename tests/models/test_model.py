import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special

from hybrid_jax import BlockConfig, HybridLM, ModelConfig, mixers
from hybrid_jax.block import Block

LAYERS = (mixers.GatedDeltaNetConfig(heads=2), mixers.AttentionConfig(heads=2))
CONFIG = ModelConfig(vocab_size=11, width=16, layers=LAYERS, dtype="float32")
TOKENS = np.random.default_rng(0).integers(11, size=(2, 20))

forward = jax.jit(HybridLM.__call__)
extend = jax.jit(HybridLM.extend)


def randomised(make):
    rng = np.random.default_rng(1)
    abstract = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.3, x.shape), x.dtype), abstract)


def build(**changes):
    return randomised(lambda rngs: HybridLM(dataclasses.replace(CONFIG, **changes), rngs=rngs))


def test_prefill_then_several_tokens_then_one_at_a_time_equals_the_full_pass():
    model = build()
    state, pieces = model.init_state(2, 20), []
    for tokens in np.split(TOKENS, [7, 14, 15, 16, 17, 18, 19], axis=1):
        logits, state = extend(model, tokens, state)
        pieces.append(logits)
    np.testing.assert_allclose(np.hstack(pieces), forward(model, TOKENS), atol=2e-5)


def test_left_padding_may_hold_any_token():
    model = build()
    padded = np.pad(TOKENS, [(0, 0), (3, 0)], constant_values=-100)
    logits = forward(model, padded, np.where(padded < 0, -1, 0))
    np.testing.assert_allclose(logits[:, 3:], forward(model, TOKENS), atol=2e-5)


def test_mixed_precision_keeps_float32_parameters_states_and_logits():
    model = build(dtype="bfloat16")
    logits, (delta, attention) = extend(model, TOKENS, None)
    assert {x.dtype.name for x in jax.tree.leaves((model, logits, delta.memory.state))} == {
        "float32"
    }
    assert attention.memory.cache.keys.dtype == jnp.bfloat16
    exact = forward(build(), TOKENS)
    assert 1e-4 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < 3e-2


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "float32"), ("gpu", "bfloat16")])
def test_automatic_dtype(monkeypatch, platform, dtype):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert ModelConfig(width=16, layers=LAYERS).compute_dtype == dtype


def test_factors_add_and_tied_embeddings_score_against_their_sums():
    factors = [(token % 3, 3 + token // 3) for token in range(11)]
    options = {"layers": LAYERS[1:], "tie_embeddings": True}
    factored = build(token_factors=factors, **options)
    table = factored.embedding.embedding[...][np.array(factors)].sum(axis=1)

    plain = build(layers=LAYERS[1:])
    plain.blocks, plain.norm = factored.blocks, factored.norm
    plain.embedding.embedding[...], plain.head.kernel[...] = table, table.T
    np.testing.assert_allclose(forward(factored, TOKENS), forward(plain, TOKENS), atol=1e-5)
    assert plain.parameter_count() - factored.parameter_count() == (11 + 11 - 7) * 16


def test_embedding_std():
    def std(**changes):
        config = dataclasses.replace(CONFIG, vocab_size=500, layers=LAYERS[1:], **changes)
        return jax.jit(lambda: HybridLM(config, rngs=nnx.Rngs(0)).embedding.embedding[...].std())()

    stds = [std(), std(tie_embeddings=True), std(embedding_std=0.02)]
    np.testing.assert_allclose(stds, [1, 0.25, 0.02], rtol=0.05)


def test_each_layer_may_have_its_own_block():
    model = build(block=(BlockConfig(mlp="none"), BlockConfig(mlp_expansion=3)), output_size=2)
    assert not hasattr(model.blocks[0], "mlp")
    assert model.blocks[1].mlp.up.kernel.shape == (16, 48)
    assert jax.eval_shape(forward, model, TOKENS).shape == (2, 20, 2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": "layer", "norm_epsilon": 0.5, "parallel_residual": True, "mlp": "plain"},
        {"norm_placement": "after", "mlp_activation": "gelu", "mlp_bias": True},
        {"norm_placement": "after_residual", "mlp_activation": "relu"},
        {"mlp": "none"},
    ],
    ids=str,
)
def test_block_matches_its_formula(options):
    config = BlockConfig(**options)
    block = randomised(lambda rngs: Block(16, LAYERS[1], config, rngs=rngs))
    weights = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(block)))
    x = np.random.default_rng(2).normal(size=(2, 5, 16)).astype(np.float32)

    def norm(name, x):
        x = x - x.mean(-1, keepdims=True) * (config.norm == "layer")
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_epsilon)
        return x * weights[name]["scale"] + (weights[name]["bias"] if config.norm == "layer" else 0)

    def mlp(x):
        def linear(name, x):
            layer = weights["mlp"][name]
            return x @ layer["kernel"] + (layer["bias"] if config.mlp_bias else 0)

        gate = {"silu": special.expit, "gelu": special.ndtr, "relu": lambda x: x > 0}
        hidden = linear("gate" if config.mlp == "gated" else "up", x)
        hidden = hidden * gate[config.mlp_activation](hidden)
        return linear("down", hidden * linear("up", x) if config.mlp == "gated" else hidden)

    def sublayer(function, name, source, residual):
        if config.norm_placement == "before":
            return residual + function(norm(name, source))
        if config.norm_placement == "after":
            return residual + norm(name, function(source))
        return norm(name, residual + function(source))

    first_output = jax.jit(lambda layer, x: layer(x)[0])
    y = sublayer(lambda x: np.asarray(first_output(block.mixer, x)), "mixer_norm", x, x)
    if config.mlp != "none":
        y = sublayer(mlp, "mlp_norm", x if config.parallel_residual else y, y)
    np.testing.assert_allclose(first_output(block, x), y, atol=2e-5)


def test_label_shows_eigenvalues_and_convolution():
    layers = (mixers.GatedDeltaNetConfig(negative_eigenvalues=False),) * 3 + LAYERS[1:]
    assert ModelConfig(width=8, layers=layers).label == (
        "width 8: 3 × gated_deltanet (eigenvalues (0, 1), conv 4), "
        "then 1 × attention (full, rotary positions, no conv)"
    )


@pytest.mark.parametrize("token", [-1, 11])
def test_a_token_outside_the_vocabulary_is_never_read_as_another(token):
    model, tokens = build(layers=LAYERS[1:]), np.array([[token]])
    with pytest.raises(ValueError, match=f"Token {token} is outside vocab_size=11"):
        model(tokens)
    assert np.isnan(forward(model, tokens)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": ()}, "at least one mixer"),
        ({"layers": ["atention"]}, "Did you mean 'attention'"),
        ({"layers": [mixers.AttentionConfig]}, "must be of type MixerConfig"),
        ({"width": 16.0}, "width must be of type int"),
        ({"block": (BlockConfig(),)}, "1 items for 2 layers"),
        ({"tie_embeddings": True, "output_size": 2}, "tie_embeddings"),
        ({"token_factors": [(0,)]}, "11 rows"),
    ],
)
def test_bad_config_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(CONFIG, **changes)


def test_a_published_initialisation_replaces_each_mixers_own():
    layers = mixers.MambaConfig(initial_step=0.7), mixers.AttentionConfig()
    config = ModelConfig(width=32, layers=layers, weight_std=0.02, dtype="float32")
    model = nnx.jit(lambda: HybridLM(config, rngs=nnx.Rngs(0)))()
    mamba, attention = (block.mixer for block in model.blocks)
    for layer in (mamba.input, attention.qkv, model.blocks[1].mlp.down, model.head):
        assert np.std(layer.kernel[...]) == pytest.approx(0.02, rel=0.1)
    np.testing.assert_allclose(jax.nn.softplus(mamba.step_bias[...]), 0.7, rtol=1e-6)
