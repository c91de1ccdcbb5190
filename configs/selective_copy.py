"""Selective copy against size: a hybrid, its parents and its mirror image, for 2 CPU cores."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns


def get_config() -> SweepConfig:
    paper, widths = load_config("selective_copy_paper"), (8, 12, 16, 24)
    models = patterns.function_composition(widths, window=20, published_init=True)
    # The paper's small initial weights hold the transformer back.
    own_init = patterns.function_composition(widths, window=20)
    return dataclasses.replace(
        paper,
        models=models | {"transformer_own_init": own_init["transformer"]},
        seeds=(0, 1, 2),
        learning_rates=(3e-3, 1e-2, 3e-2),
        train=dataclasses.replace(paper.train, stop_accuracy=0.998),
    )
