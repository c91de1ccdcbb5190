"""Selective copy with rare numbers: accuracy against state, over a fine grid of windows."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, patterns, tasks


def get_config() -> SweepConfig:
    # Without dropout, only the window or the state can lose a number.
    models = {
        name: model.override("embedding_dropout", 0)
        for name, (model,) in patterns.function_composition([24]).items()
    }
    windows, states = (5, 10, 15, 20, 30, 40, 60, 100), (1, 2, 4, 8, 16, 32, 64)
    sizes = {
        name: tuple(model.override("layers.attention.window", n) for n in windows)
        if name != "mamba"
        else tuple(model.override("layers.state_size", n) for n in states)
        for name, model in models.items()
    }
    return dataclasses.replace(
        load_config("selective_copy_paper"),
        tasks=(tasks.SelectiveCopy(number_share=0.03),),
        models=sizes,
    )
