"""The contract that every mixer keeps, and each mixer against a NumPy oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special

from hybrid_jax import ConfigError, mixers
from hybrid_jax.mixers import AttentionConfig, GatedDeltaNetConfig

WIDTH, LENGTH = 16, 21
CONFIGS = {
    "delta": GatedDeltaNetConfig(heads=2, value_heads=4, key_size=6, value_size=3),
    "delta_plain": GatedDeltaNetConfig(
        heads=2, conv_size=0, activation=False, negative_eigenvalues=False, max_decay_rate=0.1
    ),
    "rotary": AttentionConfig(heads=4, kv_heads=2, head_size=8, rotary_share=0.5, rotary_base=50),
    "window": AttentionConfig(heads=2, window=5, positions="none", conv_size=3),
    "learned": AttentionConfig(heads=1, positions="learned", max_positions=32, use_bias=True),
    "sinusoidal": AttentionConfig(heads=2, positions="sinusoidal", rotary_base=50),
}
X = np.random.default_rng(0).normal(size=(2, LENGTH, WIDTH)).astype(np.float32)
# Left and inner padding, a one-token document, an id that returns, and a document across padding.
IDS = np.array(
    [
        [-1] * 3 + [0] * 7 + [5] + [0] * 8 + [-1] * 2,
        [2] * 4 + [-1] * 2 + [2] * 5 + [-3] * 3 + [1] * 7,
    ]
)
DOCUMENTS = [
    (0, np.r_[3:10]),
    (0, np.r_[10]),
    (0, np.r_[11:19]),
    (1, np.r_[0:4, 6:11]),
    (1, np.r_[14:21]),
]

each_mixer = pytest.mark.parametrize("name", CONFIGS)
assert_close = functools.partial(np.testing.assert_allclose, atol=3e-5, rtol=1e-4)


@functools.cache
def build(name):
    """Every parameter is random, so that no zero or one hides a fault."""
    abstract = nnx.eval_shape(lambda: CONFIGS[name].build(WIDTH, dtype="float32", rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.3, x.shape), x.dtype), abstract)


@jax.jit
def call(mixer, x, state=None, segment_ids=None):
    return mixer(x, state, segment_ids)


def silu(x):
    return x * special.expit(x)


def oracle(name, x):
    """One document, `[T, width]`, in float64."""
    config = CONFIGS[name]
    weights = jax.tree.map(np.float64, nnx.to_pure_dict(nnx.state(build(name))))

    def linear(layer, x):
        return x @ weights[layer]["kernel"] + weights[layer].get("bias", 0)

    if "position_table" in weights:
        x = x + weights["position_table"]["embedding"][: len(x)]
    if getattr(config, "positions", None) == "sinusoidal":
        t, channel = np.indices(x.shape)
        angle = t / config.rotary_base ** (channel // 2 * 2 / WIDTH)
        x = x + np.where(channel % 2, np.cos(angle), np.sin(angle))
    qkv = linear("qkv", x)
    if config.conv_size:
        pairs = zip(qkv.T, weights["conv"]["kernel"].T, strict=True)
        qkv = np.stack([np.convolve(signal, taps[::-1])[: len(x)] for signal, taps in pairs], 1)
    if isinstance(config, AttentionConfig):
        return linear("output", attention_oracle(config, qkv))
    o = delta_oracle(config, weights, silu(qkv) if config.activation else qkv, linear("gates", x))
    return linear("output", o * silu(linear("output_gate", x)))


def attention_oracle(config, qkv):
    kv_heads = config.kv_heads or config.heads
    qkv = qkv.reshape(len(qkv), config.heads + 2 * kv_heads, -1)
    q, k, v = np.split(qkv, [config.heads, config.heads + kv_heads], axis=1)
    if config.positions == "rotary":
        half = int(config.rotary_share * q.shape[-1]) // 2
        angle = np.outer(np.arange(len(q)), config.rotary_base ** (-np.arange(half) / half))
        for x in (q, k):
            turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angle)[:, None]
            x[..., :half], x[..., half : 2 * half] = turned.real, turned.imag
    o = np.zeros_like(q)
    for t, head in np.ndindex(q.shape[:2]):
        seen = slice(max(0, t + 1 - (config.window or t + 1)), t + 1)
        shared = head * kv_heads // config.heads
        scores = k[seen, shared] @ q[t, head] / np.sqrt(q.shape[-1])
        o[t, head] = special.softmax(scores) @ v[seen, shared]
    return o.reshape(len(o), -1)


def delta_oracle(config, weights, qkv, gates):
    heads, key_size, value_heads, value_size = config.head_shapes(WIDTH)
    q, k, v = np.split(qkv, [heads * key_size, 2 * heads * key_size], axis=1)
    q, k = (x.reshape(len(x), heads, key_size) for x in (q, k))
    q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    v = v.reshape(len(v), value_heads, value_size)
    step = np.log1p(np.exp(gates[:, :value_heads] + weights["step_bias"]))
    decay = np.exp(-np.exp(weights["log_decay_rate"]) * step)
    beta = special.expit(gates[:, value_heads:]) * (1 + config.negative_eigenvalues)
    o = np.zeros_like(v)
    for head in range(value_heads):
        state, shared = np.zeros((key_size, value_size)), head * heads // value_heads
        for t in range(len(v)):
            key = k[t, shared]
            transition = decay[t, head] * (np.eye(key_size) - beta[t, head] * np.outer(key, key))
            state = transition @ state + beta[t, head] * np.outer(key, v[t, head])
            o[t, head] = q[t, shared] @ state / np.sqrt(key_size)
    o *= weights["norm"]["scale"] / np.sqrt((o**2).mean(-1, keepdims=True) + 1e-5)
    return o.reshape(len(o), -1)


def documents_alone(name):
    expected = np.zeros_like(X)
    for row, positions in DOCUMENTS:
        expected[row, positions] = oracle(name, X[row, positions])
    return expected


def chained(mixer, state, cuts, segment_ids=None):
    outputs = []
    for piece in np.split(np.arange(LENGTH), cuts):
        ids = None if segment_ids is None else segment_ids[:, piece]
        y, state = call(mixer, X[:, piece], state, ids)
        outputs.append(y)
    return jnp.concatenate(outputs, axis=1)


@each_mixer
def test_full_pass_and_decoding_match_the_oracle(name):
    mixer, expected = build(name), [oracle(name, row) for row in X]
    assert_close(call(mixer, X)[0], expected)
    assert_close(chained(mixer, mixer.init_state(2, LENGTH), range(1, LENGTH)), expected)


@each_mixer
def test_packed_documents_equal_each_alone_whatever_the_padding_holds(name):
    x = np.where(IDS[..., None] < 0, np.nan, X)
    assert_close(call(build(name), x, None, IDS)[0], documents_alone(name))


@each_mixer
def test_state_remembers_the_segment(name):
    # Pieces shorter than a convolution, cut on boundaries and inside padding.
    mixer = build(name)
    y = chained(mixer, mixer.init_state(2, 9), range(1, LENGTH), IDS)
    assert_close(y, documents_alone(name))


@each_mixer
def test_a_call_without_state_returns_one_to_go_on_from(name):
    assert_close(chained(build(name), None, [7, 14], IDS), documents_alone(name))


@pytest.mark.parametrize("name", ["delta", "window", "learned"])
def test_gradients_through_the_state_equal_those_of_one_call(name):
    def gradients(cuts):
        loss = jax.grad(lambda mixer: jnp.sum(jnp.sin(chained(mixer, None, cuts, IDS))))
        return jax.tree.leaves(jax.jit(loss)(build(name)))

    for whole, halves in zip(gradients([]), gradients([7]), strict=True):
        assert np.abs(whole).max() > 1e-4
        np.testing.assert_allclose(halves, whole, atol=1e-4 * np.abs(whole).max())


def test_state_bytes():
    assert build("delta").state_bytes(10**6) == 4 * (4 * 6 * 3 + 3 * (2 * 2 * 6 + 4 * 3))
    assert build("rotary").state_bytes(100) == 4 * 100 * 2 * 2 * 8
    assert build("window").state_bytes(100) == 4 * (5 * 2 * WIDTH + 2 * 3 * WIDTH)


def test_a_full_cache_never_drops_history_silently():
    mixer = build("rotary")
    _, state = call(mixer, X[:, :5], mixer.init_state(2, 4))
    assert np.isnan(call(mixer, X[:, 5:6], state)[0]).all()
    with pytest.raises(ValueError, match="max_length=4"):
        mixer(X[:, 5:6], state)


def test_learned_positions_refuse_a_longer_document():
    with pytest.raises(ConfigError, match="max_positions=32"):
        call(build("learned"), np.zeros((1, 33, WIDTH), np.float32))


@pytest.mark.parametrize("matching", [True, False])
def test_matching_init_gives_each_query_head_its_key_heads_weights(matching):
    config = AttentionConfig(heads=4, kv_heads=2, matching_init=matching)
    kernel = jax.jit(lambda: mixers.Attention(16, config, rngs=nnx.Rngs(0)).qkv.kernel[...])()
    heads = np.reshape(kernel, (16, 8, 4))
    assert np.array_equal(heads[:, :4], heads[:, [4, 4, 5, 5]]) == matching


def test_max_decay_rate_bounds_the_initial_rates():
    config = GatedDeltaNetConfig(heads=16, max_decay_rate=0.01)
    rates = jax.jit(lambda: mixers.GatedDeltaNet(16, config, rngs=nnx.Rngs(0)).log_decay_rate[...])
    assert 0.005 < np.exp(rates()).max() <= 0.01


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: build("delta")(X[..., :8]), r"x must have shape \[B, T, width=16\]"),
        (lambda: build("delta")(X, build("delta").init_state(3, 8)), "B=3"),
        (lambda: build("window")(X, None, IDS[:, :4]), "segment_ids must have shape"),
        (lambda: AttentionConfig(heads=4, kv_heads=3), "kv_heads=3"),
        (lambda: AttentionConfig(windw=4), "Did you mean 'window'"),
        (lambda: AttentionConfig(positions="rope"), "Valid: learned, none, rotary, sinusoidal"),
        (lambda: AttentionConfig(window=0), "window must be at least 1"),
        (lambda: GatedDeltaNetConfig(heads=2, value_heads=3), "value_heads=3"),
        (lambda: GatedDeltaNetConfig(heads=3).head_shapes(16), "heads=3 must divide width=16"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
