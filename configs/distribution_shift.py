"""Recall with decoding, trained on other shares of bits than the test's 0.2, for 2 CPU cores."""

import dataclasses

from hybrid_jax import SweepConfig, load_config


def get_config() -> SweepConfig:
    paper = load_config("distribution_shift_paper").override("tasks.words", 8)
    kept = paper.override("tasks", ("bits_5", "bits_50", "bits_90")).tasks
    return dataclasses.replace(load_config("length_shift"), tasks=kept, learning_rates=(1e-2,))
