"""Recall with decoding, trained on lengths 20 to 50 and tested to 400, for 2 CPU cores."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns


def get_config() -> SweepConfig:
    small = load_config("decoding_recall")
    return dataclasses.replace(
        small,
        tasks=load_config("length_shift_paper").override("tasks.words", 8).tasks,
        per_task={},
        models=patterns.function_composition([32], depth=3),
    ).override("models", tuple(small.models))
