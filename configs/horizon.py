"""The deterministic horizon of three small models: answering at once, by a trace, and by a tool."""

import typing

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks
from hybrid_jax.tasks.traced import Arm


def get_config() -> SweepConfig:
    # Attention gets the delta rule's convolution, so that each can see a move beside its number.
    attention = mixers.AttentionConfig(heads=2, conv_size=4)
    delta = mixers.GatedDeltaNetConfig(heads=2, max_decay_rate=1.0)
    patterns = {
        "transformer": (attention, attention),
        "gated_deltanet": (delta, delta),
        "hybrid": (attention, delta),
    }
    block = BlockConfig(mlp_expansion=2)
    return SweepConfig(
        tasks=tuple(
            tasks.AutomatonRun(
                alias=f"automaton_{arm}",
                arm=arm,
                states=4,
                curriculum=(2, 4, 8, 16),
                test_difficulties=(1, 2, 3, 4, 6, 8, 12, 16),
            )
            for arm in typing.get_args(Arm)
        ),
        models={name: ModelConfig(width=32, layers=x, block=block) for name, x in patterns.items()},
        learning_rates=(3e-3, 1e-2),
        train=TrainConfig(
            steps=2000, batch_size=16, eval_every=100, test_examples=128, checkpoint_every=2000
        ),
    )
