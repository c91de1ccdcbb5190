"""Mixers and models inside a user's own JAX program: meshes, `shard_map` and closures."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hybrid_jax
from hybrid_jax import HybridLM, ModelConfig, mixers
from hybrid_jax.checks.accuracy import relative_error
from hybrid_jax.mixers import attention_backends
from hybrid_jax.pretrained import placement
from pallas_kernels import devices
from tests.models.test_contract import BUILT_IN

WIDTH = 16
SEGMENT_IDS = np.repeat([[0, 1, -1], [0, 0, 0]] * 2, [5, 6, 1], axis=1).astype(np.int32)
HYBRID = ModelConfig(vocab_size=12, width=WIDTH, layers=("gated_deltanet", "attention"))
TOKENS = np.random.default_rng(0).integers(12, size=SEGMENT_IDS.shape, dtype=np.int32)


def list_mixers(*default_names):
    return [
        pytest.param(name, marks=() if name in default_names else pytest.mark.thorough)
        for name in BUILT_IN
    ]


def build_mixer(name):
    config = mixers.MixerConfig.named(name)
    return nnx.jit(lambda: config.build(WIDTH, dtype=jnp.float32, rngs=nnx.Rngs(0)))()


def build_model(config=HYBRID):
    return nnx.jit(lambda: HybridLM(config, rngs=nnx.Rngs(0)))()


def assert_trees_close(actual, expected):
    actual, expected = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(tree))])
        for tree in (actual, expected)
    )
    assert relative_error(actual, expected) < 1e-5


def run_both_passes(call, module, x, segment_ids):
    def compute_loss(module):
        y = call(module, x, segment_ids)
        return jnp.sum(jnp.sin(y)), y

    return jax.grad(compute_loss, has_aux=True)(module)


def call_in_two_parts(mixer, x, segment_ids):
    early, state = mixer(x[:, :7], None, segment_ids[:, :7])
    return jnp.concatenate([early, mixer(x[:, 7:], state, segment_ids[:, 7:])[0]], axis=1)


def check_mixer_on_a_mesh(name, is_manual, is_executed):
    x = np.random.default_rng(0).normal(size=(*SEGMENT_IDS.shape, WIDTH)).astype(np.float32)
    config = mixers.MixerConfig.named(name)
    abstract = nnx.eval_shape(lambda: config.build(WIDTH, dtype=jnp.float32, rngs=nnx.Rngs(0)))
    mixer, call = build_mixer(name) if is_executed else abstract, call_in_two_parts
    if is_executed:
        expected = jax.jit(functools.partial(run_both_passes, call))(mixer, x, SEGMENT_IDS)
    if is_manual:
        call = jax.shard_map(call, in_specs=(P(), P("data"), P("data")), out_specs=P("data"))
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        arguments = mixer, *jax.device_put((x, SEGMENT_IDS), P("data"))
        traced = jax.jit(functools.partial(run_both_passes, call)).trace(*arguments)
        assert traced.jaxpr.out_avals[-1].sharding.spec[0] == "data"
        if is_executed:
            assert_trees_close(traced.lower().compile()(*arguments), expected)


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_mixer_traces_with_a_sharded_batch(run_on_four_devices, name, is_manual):
    run_on_four_devices(check_mixer_on_a_mesh, name, is_manual, False)


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.parametrize("name", list_mixers("lstm"))
def test_a_sharded_batch_changes_no_result(run_on_four_devices, name, is_manual):
    run_on_four_devices(check_mixer_on_a_mesh, name, is_manual, True)


def check_model_on_explicit_axes():
    model, run = build_model(), jax.jit(functools.partial(run_both_passes, HybridLM.__call__))
    expected = run(model, TOKENS, SEGMENT_IDS)
    expected_tokens = hybrid_jax.generate(model, TOKENS, 3)
    mesh = jax.make_mesh((2, 2), ("data", "model"))

    def shard_columns(x):
        return jax.device_put(x, NamedSharding(mesh, P(None, "model") if x.ndim == 2 else P()))

    model = jax.tree.map(shard_columns, model)
    batch = jax.device_put((TOKENS, SEGMENT_IDS), NamedSharding(mesh, P("data")))
    assert_trees_close(jax.jit(HybridLM.__call__)(model, *batch), expected[1])  # No context mesh.
    with jax.set_mesh(mesh):
        gradients, logits = run(model, *batch)
        assert hybrid_jax.generate(model, TOKENS, 3) == expected_tokens
    assert_trees_close((gradients, logits), expected)
    assert logits.sharding.spec[0] == "data"
    assert gradients.head.kernel[...].sharding.spec == P(None, "model")


def test_a_model_trains_and_generates_on_explicit_axes(run_on_four_devices):
    run_on_four_devices(check_model_on_explicit_axes)


class DropoutMixer(mixers.Mixer):
    def __init__(self):
        super().__init__(WIDTH)
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def init_memory(self, batch_size, max_length):
        return ()

    def mix(self, x, memory, layout):
        return self.dropout(x), ()


def check_eager_mixer_with_state():
    mixer, reference, x = DropoutMixer(), DropoutMixer(), np.ones((4, 3, WIDTH), np.float32)
    expected = [reference(x)[0] for _ in range(2)]
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        actual = [mixer(jax.device_put(x, P("data")))[0] for _ in range(2)]
    np.testing.assert_array_equal(actual, expected)
    assert (expected[0] != expected[1]).any()


def test_a_mixer_updates_its_variables_on_explicit_axes(run_on_four_devices):
    run_on_four_devices(check_eager_mixer_with_state)


def test_a_jitted_function_may_close_over_tokens():
    model, tokens = build_model(), jnp.asarray(TOKENS)
    assert_trees_close(
        jax.jit(lambda m: m(tokens))(model), jax.jit(HybridLM.__call__)(model, tokens)
    )
    invalid = tokens.at[0, 0].set(12)
    with pytest.raises(ValueError, match="Token 12 is outside vocab_size=12"):
        jax.jit(lambda m: m(invalid))(model)


def check_splash_on_shards():
    """Splash's interpreter makes no host callbacks, so it runs inside the compiler's callback."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    rng = np.random.default_rng(0)
    qkv = [rng.normal(size=(4, 12, heads, 8)).astype(np.float32) for heads in (4, 2, 2)]

    @functools.partial(jax.jit, static_argnums=0)
    def run(attend, *qkv):
        o, pullback = jax.vjp(lambda *qkv: attend(*qkv, SEGMENT_IDS), *qkv)
        return o, *pullback(jnp.sin(o))

    expected = run(lambda q, k, v, ids: attention_backends.causal(q, k, v, None, ids), *qkv)
    qkv = jax.device_put(qkv, NamedSharding(mesh, P("data", None, "model")))
    interpreted = functools.partial(attention_backends.splash, interpret=True)
    with mock.patch.object(attention_backends, "splash", interpreted):
        attend = functools.partial(attention_backends._splash_on_shards, None)
        compiled = run.lower(attend, *qkv).compile()
    assert_trees_close(compiled(*qkv), expected)
    assert "all-gather" not in compiled.as_text()


def test_splash_attention_runs_on_each_shard(run_on_four_devices):
    run_on_four_devices(check_splash_on_shards)


def lower_model_for_tpus(placement_name):
    config, mesh = HYBRID.override("dtype", "bfloat16"), jax.make_mesh((4,), ("data",))
    model, call = build_model(config), HybridLM.__call__
    batch = jax.device_put((TOKENS, SEGMENT_IDS), NamedSharding(mesh, P("data")))
    if placement_name == "load_pretrained":
        model = placement.assemble(config, placement.named(model), mesh, "bfloat16")
        batch = TOKENS, SEGMENT_IDS
    elif placement_name in ("shard_map", "unchecked_shard_map"):
        specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P("data")}
        call = jax.shard_map(call, mesh=mesh, **specs, check_vma=placement_name == "shard_map")
    with (
        mock.patch.object(devices, "get_target", return_value=devices.Target("tpu", "TPU v5")),
        mock.patch("pallas_kernels.verification.PROVEN", {("TPU v5", jax.__version__)}),
    ):
        traced = jax.jit(functools.partial(run_both_passes, call)).trace(model, *batch)
    jax.clear_caches()
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("placement_name", "call", "call_count"),
    [
        ("load_pretrained", "CustomSPMDPartitioning", 4),
        pytest.param("explicit", "CustomSPMDPartitioning", 4, marks=pytest.mark.thorough),
        ("shard_map", "tpu_custom_call", 2),
        pytest.param("unchecked_shard_map", "tpu_custom_call", 5, marks=pytest.mark.thorough),
    ],
)
def test_a_sharded_model_lowers_for_tpus(run_on_four_devices, placement_name, call, call_count):
    """Both passes of the delta rule are kernels, and without `check_vma` those of attention."""
    assert run_on_four_devices(lower_model_for_tpus, placement_name).count(f"@{call}") == call_count
