"""Layers that mix information along the sequence. Each can be used in any NNX model."""

from hybrid_jax.mixers.attention import Attention, AttentionConfig
from hybrid_jax.mixers.base import Mixer, MixerConfig, MixerState
from hybrid_jax.mixers.delta_product import (
    DeltaNet,
    DeltaNetConfig,
    DeltaProduct,
    DeltaProductConfig,
)
from hybrid_jax.mixers.delta_rule import DeltaRuleConfig
from hybrid_jax.mixers.gated_deltanet import GatedDeltaNet, GatedDeltaNetConfig
from hybrid_jax.mixers.ids4 import IDS4, IDS4Config
from hybrid_jax.mixers.kda import KDA, KDAConfig
from hybrid_jax.mixers.layout import Layout
from hybrid_jax.mixers.mamba import Mamba, MambaConfig, SignedMambaConfig
from hybrid_jax.mixers.mamba2 import Mamba2, Mamba2Config
from hybrid_jax.mixers.rnn import LSTM, Elman, ElmanConfig, LSTMConfig
from hybrid_jax.mixers.rnn_ssm import RNNSSM, RNNSSMConfig
from hybrid_jax.mixers.rwkv7 import RWKV7, RWKV7Config
from hybrid_jax.mixers.s4 import S4, S4Config

# The mixers whose rows may be cut across devices.
SPLIT_ALONG_TIME = (
    AttentionConfig,
    DeltaRuleConfig,
    IDS4Config,
    MambaConfig,
    Mamba2Config,
    RWKV7Config,
    S4Config,
)

__all__ = [
    "IDS4",
    "KDA",
    "LSTM",
    "RNNSSM",
    "RWKV7",
    "S4",
    "SPLIT_ALONG_TIME",
    "Attention",
    "AttentionConfig",
    "DeltaNet",
    "DeltaNetConfig",
    "DeltaProduct",
    "DeltaProductConfig",
    "DeltaRuleConfig",
    "Elman",
    "ElmanConfig",
    "GatedDeltaNet",
    "GatedDeltaNetConfig",
    "IDS4Config",
    "KDAConfig",
    "LSTMConfig",
    "Layout",
    "Mamba",
    "Mamba2",
    "Mamba2Config",
    "MambaConfig",
    "Mixer",
    "MixerConfig",
    "MixerState",
    "RNNSSMConfig",
    "RWKV7Config",
    "S4Config",
    "SignedMambaConfig",
]
