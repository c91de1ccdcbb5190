"""Multi-key recall against size, with the function-composition paper's grid and recipe."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns, tasks


def get_config() -> SweepConfig:
    return dataclasses.replace(
        load_config("selective_copy_paper"),
        tasks=(tasks.MultiKeyRecall(),),
        models=patterns.function_composition((4, 8, 12, 16, 20, 24), published_init=True),
    )
