"""Least depth against length on Z60 and A5, over four generators of each, for 2 CPU cores."""

from typing import Any

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks

# The whole groups' tables have 3,600 entries, and learning them would take most of the budget.
_GENERATORS: dict[str, tuple[str | int, ...]] = {
    "Z60": (1, 8, 27, 46),
    "A5": ("12340", "12034", "10324", "04321"),
}


def get_config() -> SweepConfig:
    layers = {
        "transformer": (mixers.AttentionConfig(positions="sinusoidal"), (1, 2, 4)),
        "s4": (mixers.S4Config(state_size=4), (1, 2, 4)),
        "mamba": (mixers.MambaConfig(state_size=4, expansion=1), (1, 2, 4)),
        "rnn": (mixers.ElmanConfig(state_size=128, activation="relu"), (1,)),
        # With four heads, one seed in three stalls on A5.
        "ids4": (mixers.IDS4Config(heads=8, state_size=4), (1,)),
    }
    # Every prefix has a label, so one run at the longest length answers for the shorter ones too.
    lengths: dict[str, Any] = {"curriculum": (16,), "test_difficulties": tuple(range(2, 17))}
    return SweepConfig(
        tasks=tuple(
            tasks.WordProblem(group=group, generators=generators, alias=group, **lengths)
            for group, generators in _GENERATORS.items()
        ),
        models={
            name: tuple(
                ModelConfig(width=32, layers=(mixer,) * depth, block=BlockConfig(mlp="plain"))
                for depth in depths
            )
            for name, (mixer, depths) in layers.items()
        },
        learning_rates=(1e-2,),
        train=TrainConfig(
            steps=5000,
            adam_b2=0.95,
            eval_every=100,
            stop_accuracy=0.99,
            test_examples=256,
            checkpoint_every=2500,
        ),
    )
