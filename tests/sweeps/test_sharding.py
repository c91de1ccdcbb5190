"""Every mesh axis, on simulated devices."""

import jax
import pytest

from hybrid_jax import ConfigError, MeshConfig, ModelConfig, mixers
from hybrid_jax.training import mesh
from tests.kernels.h100 import fresh_process
from tests.sweeps import devices
from tests.sweeps.devices import LENGTH

HYBRID = mixers.GatedDeltaNetConfig(heads=2), mixers.AttentionConfig(heads=2, window=40)
MIXED = {"fsdp": 2, "sequence": 2, "tensor": 2}
OTHERS = [{"ensemble": 2}, {"data": 4}, {"fsdp": 4}, {"tensor": 2}, {"sequence": 8}]
OTHERS += [{"ensemble": 2, "data": 2, "tensor": 2}, {"ensemble": 2, "fsdp": 2, "sequence": 2}]

# One head cannot be split. In Mamba-2, the norm also cancels the gradient of a lone head's skip.
SEVERAL_HEADS = {"mamba2": {"heads": 4, "groups": 2, "state_size": 8}, "ids4": {"heads": 2}}


def eight_devices():
    jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="module")
def compare():
    with fresh_process() as process:
        process.submit(eight_devices).result()
        yield lambda *arguments: process.submit(devices.compare, *arguments).result()


@pytest.mark.parametrize(
    "meshes", [OTHERS[-1:], pytest.param([MIXED, *OTHERS], marks=pytest.mark.thorough)], ids=len
)
def test_a_mesh_gives_the_loss_and_gradients_of_one_device(compare, meshes):
    for sizes, (error, share, collectives) in zip(meshes, compare(HYBRID, meshes), strict=True):
        assert error < 1e-5, sizes
        sharers = [sizes.get(name, 1) for name in ("ensemble", "fsdp", "tensor")]
        assert share == 1 / (sharers[0] * sharers[1] * sharers[2]), sizes
        assert collectives or sizes == {"ensemble": 2}
        assert not any(crosses for *_, crosses in collectives), sizes


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(
            config(**SEVERAL_HEADS.get(name, {})),
            id=name,
            marks=pytest.mark.thorough,
        )
        for name, config in mixers.MixerConfig.members().items()
        if issubclass(config, mixers.SPLIT_ALONG_TIME) and name != "attention"
    ],
)
def test_a_recurrence_exchanges_no_whole_sequence(compare, layer):
    ((error, _, collectives),) = compare((layer,), [{"sequence": 4, "tensor": 2}])
    assert error < 1e-5
    kinds = {kind for kind, *_ in collectives}
    assert "all-gather" in kinds
    assert ("collective-permute" in kinds) == bool(layer.conv_size or layer.name == "rwkv7")
    # A gather of the shards has either the whole length, or a leading axis of 4 and a shard's.
    for _, shapes, _ in collectives:
        assert not any(LENGTH in x or (x[:1] == (4,) and LENGTH // 4 in x) for x in shapes), shapes


@pytest.mark.thorough
def test_other_layers_split_too(compare):
    attention = mixers.AttentionConfig(heads=4, kv_heads=1, use_bias=False, qk_norm_epsilon=1e-6)
    ((error, _, collectives),) = compare((attention.override("conv_size", 9),), [{"sequence": 8}])
    assert error < 1e-5
    assert compare((attention,), [MIXED])[0][0] < 1e-5
    assert any(64 in shape or 72 in shape for _, shapes, _ in collectives for shape in shapes)
    cells = mixers.LSTMConfig(), mixers.RNNSSMConfig()
    assert compare(cells, [{"fsdp": 2, "tensor": 2}])[0][0] < 1e-5


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"data": 16}, "needs 16 devices, but there are 8 .* --config.mesh.data=8$"),
        ({"data": 3}, "must divide batch_size=16.* --config.mesh.data=4$"),
        ({"tensor": 4, "fsdp": 2}, "the 2 heads of attention.*fsdp=2 --config.mesh.tensor=2$"),
        ({"fsdp": 8}, "must divide width=12.* --config.mesh.fsdp=4$"),
        ({"sequence": 2}, "cannot split lstm.* --config.mesh.sequence=1$"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_one_that_would(monkeypatch, sizes, message):
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    model = ModelConfig(width=12, layers=(mixers.AttentionConfig(heads=2), mixers.LSTMConfig()))
    with pytest.raises(ConfigError, match=message):
        mesh.check(MeshConfig(**sizes), model, 16)
