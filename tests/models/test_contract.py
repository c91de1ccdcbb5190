"""Every mixer keeps the contract, and the check names what a faulty one breaks."""

import dataclasses

import jax.numpy as jnp
import pytest
from flax import nnx

from hybrid_jax import check_mixer, mixers
from hybrid_jax.mixers import MixerConfig, recurrence

BUILT_IN = {
    name: config
    for name, config in MixerConfig.members().items()
    if config.__module__.startswith("hybrid_jax")
}
# The smallest sizes that the papers use.
SMALLEST = {"heads": 1, "state_size": 1}


def smallest(config):
    fields = {field.name for field in dataclasses.fields(config)}
    return config(**{name: value for name, value in SMALLEST.items() if name in fields})


@pytest.mark.parametrize("name", BUILT_IN)
def test_contract(name):
    config = BUILT_IN[name]
    check_mixer(config(conv_size=config.conv_size or 3))


@pytest.mark.thorough
@pytest.mark.parametrize("name", BUILT_IN)
def test_contract_at_width_4_with_one_head_and_state_1(name):
    check_mixer(smallest(BUILT_IN[name]), width=4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "config",
    [
        mixers.AttentionConfig(window=5, positions="none"),
        mixers.AttentionConfig(positions="learned", kv_heads=2),
        mixers.MambaConfig(conv_size=0, normalize_selection=True, use_bias=True),
        mixers.Mamba2Config(conv_size=0, heads=4, groups=2),
        mixers.DeltaProductConfig(conv_size=0, factors=3, max_decay_rate=None, value_heads=8),
        mixers.RNNSSMConfig(activation="step"),
        mixers.IDS4Config(bounded=False, heads=2, state_size=3),
    ],
    ids=lambda config: config.name,
)
def test_contract_with_other_options(config):
    check_mixer(config)


def test_contract_in_pieces(monkeypatch):
    monkeypatch.setattr(recurrence, "_CPU_PIECE", 1)
    monkeypatch.setattr(recurrence, "_SHORTEST_PIECE", 5)
    check_mixer(mixers.IDS4Config(state_size=2), width=4)


class Faulty(mixers.Mixer):
    """Its output is the mean of the whole call, and one parameter is idle."""

    def __init__(self, width):
        super().__init__(width)
        self.scale, self.idle = nnx.Param(jnp.ones(())), nnx.Param(jnp.ones(()))

    def init_memory(self, batch_size, max_length):
        return None

    def mix(self, x, memory, layout):
        return jnp.broadcast_to(self.scale * x.mean(1, keepdims=True), x.shape), None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FaultyConfig(MixerConfig):
    def build(self, width, *, dtype, rngs):
        return Faulty(width)


def test_each_broken_promise_is_named():
    with pytest.raises(AssertionError) as raised:
        check_mixer(FaultyConfig())
    for fault in (
        "decoding differs",
        "changes earlier outputs",
        "packed documents differ",
        "chained through the state differ",
        "idle gets no finite gradient",
        "gradient of scale differs",
        "does not learn",
    ):
        assert fault in str(raised.value)
