"""State-based recall under other orders, recurrences and windows, for 2 CPU cores."""

import dataclasses

from hybrid_jax import SweepConfig, load_config, mixers, tasks


def get_config() -> SweepConfig:
    quickstart = load_config("quickstart")
    hybrid = dict(quickstart.sizes())["hybrid"]
    attention, delta = hybrid.layers
    # Like the delta rule here: 4 heads with states of 16 × 16, and no convolution.
    mamba2 = mixers.Mamba2Config(heads=4, state_size=16, expansion=1, conv_size=0)
    orders = {
        "attention_first": (attention, delta),
        "recurrence_first": (delta, attention),
        "interleaved": (delta, attention, delta, attention),
        "one_alternation": (delta, delta, delta, attention),
        "mamba2": (attention, mamba2),
        "window_16": (attention.override("window", 16), delta),
        "window_4": (attention.override("window", 4), delta),
    }
    stages = ((4, 0), (8, 0), (16, 0), (4, 2), 4, 8, 16, 32)
    return dataclasses.replace(
        quickstart,
        tasks=(tasks.StateBasedRecall(curriculum=stages, test_difficulties=(4, 8, 16, 32)),),
        models={name: hybrid.override("layers", layers) for name, layers in orders.items()},
        seeds=(0, 1, 2),
        per_task={},
    ).override("train.stage_deadlines", (0.1, 0.15, 0.22, 0.45, 0.55, 0.7, 0.82))
