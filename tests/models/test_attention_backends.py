"""Attention in blocks against one masked call, and how its cost grows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from hybrid_jax import mixers
from hybrid_jax.checks.accuracy import relative_error
from hybrid_jax.mixers import attention_backends, cudnn_attention, splash_attention


@pytest.fixture
def fused_backend(monkeypatch):
    """The chip's own. On a CPU, the cuDNN path, over a stand-in that has the same restrictions."""
    if jax.default_backend() != "cpu":
        yield
        return
    attend, calls = jax.nn.dot_product_attention, []

    def attend_as_cudnn(q, k, v, *, implementation=None, mask=None, **options):
        if implementation == "cudnn":
            assert q.shape[1] % 2 == k.shape[1] % 2 == 0
            assert mask is None or mask.shape == (len(q), 1, q.shape[1], k.shape[1])
            calls.append(q.shape)
        return attend(q, k, v, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend_as_cudnn)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cuda, default: cuda(*x))
    monkeypatch.setattr(cudnn_attention, "is_supported", lambda q: True)
    yield
    assert calls


def compute_both(backend, length, past, window, segmented, dtype="float32"):
    """The output and gradients of `backend` in `dtype`, and of one masked float32 call."""
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.normal(size=(2, past + length, n, 8)).astype(jnp.dtype(dtype)) for n in (4, 2, 2)
    )
    ids = np.sort(rng.integers(3 if segmented else 1, size=k.shape[:2], dtype=np.int32))
    age = np.arange(past, past + length)[:, None] - np.arange(past + length)
    visible = (age >= 0) & (age < (window or np.inf)) & (ids[:, past:, None] == ids[:, None])
    qkv = [x.astype(np.float32) for x in (q[:, past:], k, v)]

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(function, ids, *qkv):
        o, pullback = jax.vjp(lambda *qkv: function(*qkv, ids), *qkv)
        return o, *pullback(jnp.sin(o))

    def blocks(q, k, v, ids):
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        return backend(q, k, v, window, ids if segmented else None).astype(jnp.float32)

    def whole(q, k, v, visible):
        return jax.nn.dot_product_attention(q, k, v, mask=visible[:, None])

    with jax.default_matmul_precision("highest"):
        expected = both_passes(whole, visible, *qkv)
    return both_passes(blocks, ids, *qkv), expected


def check(backend, length, past, window, segmented=True):
    results = compute_both(backend, length, past, window, segmented)
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("length", "past", "window", "segmented"),
    [
        (150, 0, None, True),
        (270, 0, 100, False),
        (70, 0, 1, True),
        (150, 40, 40, True),
        (150, 3, 5, True),
        (20, 50, 50, True),
    ],
)
def test_blocks_equal_one_masked_call(length, past, window, segmented):
    check(attention_backends.causal, length, past, window, segmented)


@pytest.mark.fused_attention
@pytest.mark.parametrize(
    ("length", "past", "window", "segmented"),
    [
        (127, 0, None, False),
        (127, 0, None, True),
        (1, 0, None, False),
        (270, 0, 100, False),
        (271, 0, 99, True),
        (150, 41, 41, True),
        (20, 51, None, True),
        pytest.param(4301, 0, None, True, marks=pytest.mark.thorough),
    ],
)
def test_bfloat16_is_close_to_float32_attention(fused_backend, length, past, window, segmented):
    results = compute_both(attention_backends.causal, length, past, window, segmented, "bfloat16")
    for actual, expected in zip(*results, strict=True):
        assert np.linalg.norm(actual - expected) <= 2e-2 * max(np.linalg.norm(expected), 1)


@pytest.mark.fused_attention
@pytest.mark.parametrize("segmented", [False, True])
@pytest.mark.parametrize("in_axes", [(0, 0, 0, 0), (0, 0, 0, None), (0, None, None, None)], ids=str)
def test_bfloat16_under_vmap_and_shard_map(fused_backend, in_axes, segmented):
    rng = np.random.default_rng(0)
    qkv = rng.normal(size=(3, 3, 2, 97, 2, 16)).astype(jnp.bfloat16)
    ids = np.sort(rng.integers(3, size=(3, 2, 97), dtype=np.int32))
    arrays = [x if axis == 0 else x[0] for x, axis in zip((*qkv, ids), in_axes, strict=True)]

    @functools.partial(jax.jit, static_argnums=0)
    def run(dtype, *arrays):
        @jax.shard_map(mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
        def attend(q, k, v, ids):
            q, k, v = (x.astype(dtype) for x in (q, k, v))
            o = attention_backends.causal(q, k, v, None, ids if segmented else None)
            return o.astype(jnp.float32)

        o, pullback = jax.vjp(lambda *qkv: jax.vmap(attend, in_axes)(*qkv, arrays[3]), *arrays[:3])
        return o, *pullback(jnp.sin(o))

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("batch",))
    for actual, expected in zip(run("bfloat16", *arrays), run("float32", *arrays), strict=True):
        assert relative_error(actual, expected) < 2e-2


def test_blocks_taken_in_turn_equal_one_masked_call(monkeypatch):
    monkeypatch.setattr(attention_backends, "_XLA", attention_backends._XLA._replace(max_block=32))
    check(attention_backends.causal, 151, 30, None)


@pytest.mark.parametrize(
    ("length", "window", "band"),
    [(270, None, 2048), (270, 100, 110), (1000, None, 2048), (1000, 600, 2048)],
)
def test_splash_equals_one_masked_call(length, window, band, monkeypatch):
    monkeypatch.setattr(attention_backends, "_MIN_SPLASH_BAND", band)
    check(functools.partial(attention_backends.splash, interpret=True), length, 0, window)


@pytest.mark.parametrize(
    ("size", "length", "window"), [(16, 96, None), (64, 96, None), (128, 100_000, 500)]
)
def test_splash_lowers_for_tpu_in_an_ensemble(size, length, window):
    x = jax.ShapeDtypeStruct((3, 2, length, 4, size), jnp.bfloat16)
    loss = jax.grad(lambda *qkv: attention_backends.splash(*qkv, window, None).sum(), (0, 1, 2))
    lowered = jax.jit(jax.vmap(loss)).trace(x, x, x).lower(lowering_platforms=("tpu",))
    assert "splash_mha_dkv" in lowered.as_text()


def test_splash_evaluates_only_the_mask_blocks_on_the_diagonal(monkeypatch):
    evaluated = []
    get_block = splash_attention.splash.LocalMask.__getitem__
    monkeypatch.setattr(
        splash_attention.splash.LocalMask,
        "__getitem__",
        lambda mask, index: evaluated.append(index) or get_block(mask, index),
    )
    x = jax.ShapeDtypeStruct((1, 8192, 2, 128), jnp.bfloat16)
    jax.eval_shape(lambda x: attention_backends.splash(x, x, x, None, None), x)
    assert {(rows.start, rows.stop) for rows, columns in evaluated if rows == columns} == {
        (start, start + 512) for start in range(0, 8192, 512)
    }
    assert all(rows == columns for rows, columns in evaluated)


@pytest.mark.parametrize(
    ("length", "head_size", "window", "expected"),
    [
        (4096, 128, None, 512),
        (4095, 256, None, 512),
        (600, 64, None, 128),
        (768, 64, None, 256),
        (4096, 128, 300, 256),
        (96, 16, None, 128),
        (4096, 512, None, 256),
    ],
)
def test_splash_takes_large_blocks_that_waste_little(length, head_size, window, expected):
    assert splash_attention.choose_block_size(length, head_size, window) == expected


def compiled_mixer(length, window, cached):
    config = mixers.AttentionConfig(heads=1, window=window, positions="none")
    mixer = nnx.eval_shape(lambda: mixers.Attention(8, config, rngs=nnx.Rngs(0)))

    def loss(x, mixer):
        return mixer(x, mixer.init_state(1, length) if cached else None)[0].sum()

    x = jax.ShapeDtypeStruct((1, length, 8), jnp.float32)
    return jax.jit(jax.grad(loss)).lower(x, mixer).compile()


@pytest.mark.parametrize("cached", [False, True])
def test_a_window_costs_length_times_window(cached):
    short, long = (compiled_mixer(length, 64, cached) for length in (1024, 10240))
    assert long.cost_analysis()["flops"] < 11 * short.cost_analysis()["flops"]
    assert (
        long.memory_analysis().temp_size_in_bytes < 11 * short.memory_analysis().temp_size_in_bytes
    )


def test_full_attention_takes_linear_memory(monkeypatch):
    monkeypatch.setattr(attention_backends, "_MAX_CAUSAL_BLOCKS", 2)  # Quicker to compile.
    short, long = (
        compiled_mixer(length, None, False).memory_analysis() for length in (1024, 10240)
    )
    assert long.temp_size_in_bytes < 11 * short.temp_size_in_bytes
