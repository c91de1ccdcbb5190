"""A needle in a haystack against size, for 2 CPU cores."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns, tasks


def get_config() -> SweepConfig:
    widths = (16, 24)
    models = patterns.function_composition(widths, window=20)
    # The control: whether the window is what the transformer lacks.
    models["transformer_no_window"] = patterns.function_composition(widths)["transformer"]
    return dataclasses.replace(
        load_config("selective_copy"),
        tasks=(tasks.Needle(),),
        models={
            name: tuple(model.override("embedding_dropout", 0) for model in sizes)
            for name, sizes in models.items()
        },
        learning_rates=(3e-3, 1e-2),
    )
