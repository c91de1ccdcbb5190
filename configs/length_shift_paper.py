"""Lengths 20 to 50 in training and 400 in tests, at 100M parameters. It needs an accelerator."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns, tasks


def get_config() -> SweepConfig:
    lengths = (20, 50, 100, 200, 400)
    mean = tasks.DecodingRecall(curriculum=((20, 50),), test_difficulties=lengths)
    return dataclasses.replace(
        load_config("selective_copy_paper"),
        # The paper's mean over positions includes those that training reached. The tail does not.
        tasks=(mean, dataclasses.replace(mean, tail=20, alias="decoding_recall_tail")),
        models=patterns.function_composition([1024], depth=12, published_init=True),
        seeds=(0, 1, 2),
        learning_rates=(3e-5, 1e-4, 3e-4, 1e-3),
    ).override("models", ("transformer", "mamba", "hybrid_ssm_first"))
