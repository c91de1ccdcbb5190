"""Recall with decoding against size: 8 or 32 words and three layers, for 2 CPU cores."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns, tasks


def get_config() -> SweepConfig:
    return dataclasses.replace(
        load_config("selective_copy"),
        tasks=(tasks.DecodingRecall(words=8), tasks.DecodingRecall(alias="decoding_recall_32")),
        per_task={"decoding_recall_32": {"learning_rates": (1e-2,)}},
        models=patterns.function_composition((16, 32), depth=3),
        learning_rates=(3e-3, 1e-2),
    ).override("models", ("transformer", "mamba", "hybrid_ssm_first"))
