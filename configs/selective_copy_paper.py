"""Selective copy against size, with the function-composition paper's grid and recipe."""

import numpy as np

from hybrid_jax import SweepConfig, TrainConfig, patterns, tasks


def get_config() -> SweepConfig:
    return SweepConfig(
        tasks=(tasks.SelectiveCopy(),),
        models=patterns.function_composition(
            (4, 8, 12, 16, 20, 24, 32), window=20, published_init=True
        ),
        seeds=tuple(range(11)),
        learning_rates=tuple(float(f"{rate:.2g}") for rate in np.logspace(-4, 0, 9)),
        weight_decays=(0.1,),
        schedules=("linear",),
        train=TrainConfig(
            steps=4000,
            batch_size=8,
            warmup_steps=100,
            adam_b2=0.999,
            eval_every=250,
            stop_accuracy=None,
            validation_examples=128,
            checkpoint_every=2000,
        ),
    )
