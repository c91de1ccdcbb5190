"""Multi-key recall against size, for 2 CPU cores."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns, tasks


def get_config() -> SweepConfig:
    widths = (8, 12, 16, 20)
    models = patterns.function_composition(widths, published_init=True)
    own_init = patterns.function_composition(widths)
    return dataclasses.replace(
        load_config("selective_copy"),
        tasks=(tasks.MultiKeyRecall(),),
        models=models | {"transformer_own_init": own_init["transformer"]},
    )
