"""Recall with decoding against size: 32 words and three layers. It needs an accelerator."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns, tasks


def get_config() -> SweepConfig:
    widths = (24, 48, 96, 192, 384, 768)
    return dataclasses.replace(
        load_config("selective_copy_paper"),
        tasks=(tasks.DecodingRecall(),),
        models=patterns.function_composition(widths, depth=3, published_init=True),
    )
