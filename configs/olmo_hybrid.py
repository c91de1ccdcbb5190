"""The quickstart with 3 seeds and 3 learning rates."""

import dataclasses

from hybrid_jax import SweepConfig, load_config


def get_config() -> SweepConfig:
    quickstart = load_config("quickstart")
    return dataclasses.replace(quickstart, seeds=(0, 1, 2), learning_rates=(1e-3, 3e-3, 1e-2))
