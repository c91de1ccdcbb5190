"""A needle in a haystack against size, with the function-composition paper's recipe."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, tasks


def get_config() -> SweepConfig:
    return dataclasses.replace(load_config("selective_copy_paper"), tasks=(tasks.Needle(),))
