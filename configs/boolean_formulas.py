"""Boolean formulas with and without padding, for a hybrid and its parents on 2 CPU cores."""

from typing import Any

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    attention, delta = mixers.AttentionConfig(), mixers.GatedDeltaNetConfig(heads=2)
    stacks = {
        "transformer": (attention, attention),
        "gated_deltanet": (delta, delta),
        # As in the proof: attention rewrites the formula, and the recurrence multiplies it out.
        "hybrid": (attention, delta),
        "lstm": (mixers.LSTMConfig(state_size=64),),
    }
    block = BlockConfig(mlp="plain", mlp_expansion=2)
    lengths: dict[str, Any] = {"curriculum": (12,), "test_difficulties": (12, 16, 24, 32)}
    return SweepConfig(
        tasks=(
            tasks.BooleanFormula(**lengths),
            tasks.BooleanFormula(**lengths, padding=1, alias="boolean_formula_padded"),
        ),
        models={name: ModelConfig(width=32, layers=x, block=block) for name, x in stacks.items()},
        learning_rates=(3e-3,),
        train=TrainConfig(
            steps=8000,
            eval_every=500,
            stop_accuracy=None,
            test_examples=1024,
            checkpoint_every=4000,
        ),
    )
