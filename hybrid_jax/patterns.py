"""The layer patterns of published hybrids, at any size and with dense MLPs.

Each takes the model's width, its number of blocks and its attention heads. Other keywords go to
`ModelConfig`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from hybrid_jax import mixers
from hybrid_jax.block import BlockConfig
from hybrid_jax.model import ModelConfig
from hybrid_jax.options import ConfigError

_Layer = tuple[mixers.MixerConfig, BlockConfig]


def olmo_hybrid(width: int, depth: int = 4, heads: int = 4, **options: Any) -> ModelConfig:
    """Three Gated DeltaNet blocks, then attention with no positions and norms after."""
    key_size = max(1, 3 * width // (4 * heads))
    delta = mixers.GatedDeltaNetConfig(heads=heads, key_size=key_size, value_size=2 * key_size)
    attention = mixers.AttentionConfig(heads=heads, positions="none")
    block = BlockConfig(norm_epsilon=1e-6, mlp_expansion=11008 / 3840)
    period = [(delta, block)] * 3 + [(attention, block.override("norm_placement", "after"))]
    return _repeated(period, width, depth, options)


def jamba(width: int, depth: int = 8, heads: int = 4, **options: Any) -> ModelConfig:
    """Mamba with normalised selection. The fifth block of each eight is attention."""
    block = BlockConfig(norm_epsilon=1e-6, mlp_expansion=3.5)
    mamba = mixers.MambaConfig(normalize_selection=True), block
    period = [mamba] * 4 + [(_grouped_attention(heads), block)] + [mamba] * 3
    return _repeated(period, width, depth, options)


def samba(
    width: int, depth: int = 2, heads: int = 4, window: int = 2048, **options: Any
) -> ModelConfig:
    """Mamba and sliding-window attention with rotary positions, by turns."""
    block = BlockConfig(mlp_expansion=8 / 3)
    attention = mixers.AttentionConfig(heads=heads, window=window)
    return _repeated([(mixers.MambaConfig(), block), (attention, block)], width, depth, options)


def nemotron_h(width: int, depth: int = 6, heads: int = 4, **options: Any) -> ModelConfig:
    """Mamba-2. The fifth block of each six is attention, and the block before it has no MLP."""
    block = BlockConfig(mlp="plain", mlp_activation="squared_relu", mlp_expansion=5.25)
    mamba = mixers.Mamba2Config(groups=_grouped_attention(heads).kv_heads or 1)
    period: list[_Layer] = [(mamba, block)] * 6
    period[3:5] = (mamba, block.override("mlp", "none")), (_grouped_attention(heads), block)
    config = _repeated(period, width, depth, options)
    if "block" in options:
        return config
    return config.override(f"block.{depth - 1}.mlp", "plain")


PATTERNS: dict[str, Callable[..., ModelConfig]] = {
    pattern.__name__: pattern for pattern in (olmo_hybrid, jamba, samba, nemotron_h)
}


def function_composition(
    widths: Sequence[int], depth: int = 2, window: int | None = None, published_init: bool = False
) -> dict[str, tuple[ModelConfig, ...]]:
    """The four models of Cooper et al. at each width. A hybrid of odd depth has more attention.

    With `published_init`, all weights start from N(0, 0.02²) and Mamba's steps from log 2.
    """
    alternating = [*(["mamba", "attention"] * depth)[: depth - 1], "attention"]
    orders = {
        "transformer": ["attention"] * depth,
        "mamba": ["mamba"] * depth,
        "hybrid_ssm_first": alternating,
        "hybrid_attention_first": alternating[::-1],
    }
    return {
        name: tuple(_mamba_and_neox(width, order, window, published_init) for width in widths)
        for name, order in orders.items()
    }


def _mamba_and_neox(
    width: int, order: Sequence[str], window: int | None, published_init: bool
) -> ModelConfig:
    pairs = math.ceil(width // 4 / 2)  # GPT-NeoX rotates a quarter, and rounds an odd count up.
    share = 0.25 if width % 8 == 0 else min(1, (2 * pairs + 0.5) / width)
    attention = mixers.AttentionConfig(heads=1, window=window, rotary_share=share, use_bias=True)
    neox = BlockConfig(
        norm="layer", parallel_residual=True, mlp="plain", mlp_expansion=2, mlp_bias=True
    )
    mamba = (
        mixers.MambaConfig(initial_step=math.log(2) if published_init else None),
        BlockConfig(mlp="none"),
    )
    period = [mamba if name == "mamba" else (attention, neox) for name in order]
    options = {"embedding_dropout": 0.1, "final_norm": "layer", "tie_embeddings": True}
    if published_init:
        options |= {"embedding_std": 0.02, "weight_std": 0.02}
    return _repeated(period, width, len(period), options)


def _grouped_attention(heads: int) -> mixers.AttentionConfig:
    kv_heads = heads // 4 if heads % 4 == 0 else heads
    return mixers.AttentionConfig(heads=heads, kv_heads=kv_heads, positions="none")


def _repeated(
    period: Sequence[_Layer], width: int, depth: int, options: dict[str, Any]
) -> ModelConfig:
    for block, (mixer, _) in enumerate(period, start=1):
        if isinstance(mixer, mixers.AttentionConfig) and depth < block:
            raise ConfigError(
                f"depth={depth} leaves out this pattern's attention, in block {block}."
            )
    layers, blocks = zip(*(period[index % len(period)] for index in range(depth)), strict=True)
    return dataclasses.replace(ModelConfig(width=width, layers=layers, block=blocks), **options)
