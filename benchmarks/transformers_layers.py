"""transformers' layers, with the sizes that our mixers of these names have by default."""

from typing import Any

from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.mamba2 import modeling_mamba2 as mamba2

NAMES = ("mamba", "mamba2", "kda")


def build(name: str, width: int, **options: Any) -> Any:
    if name == "mamba":
        return mamba.MambaMixer(mamba.MambaConfig(hidden_size=width, **options), layer_idx=0)
    if name == "mamba2":
        sizes = {"num_heads": 2 * width // 64, "head_dim": 64, "n_groups": 1}
        config = mamba2.Mamba2Config(hidden_size=width, **sizes | options)
        return mamba2.Mamba2Mixer(config, layer_idx=0)
    sizes = {"linear_num_heads": 4, "linear_head_dim": width // 4}
    config = kimi.KimiLinearConfig(hidden_size=width, **sizes | options)
    layer = kimi.KimiLinearDeltaAttention(config, layer_idx=0)
    kimi.KimiLinearPreTrainedModel(config)._init_weights(layer.forget_gate)
    return layer
