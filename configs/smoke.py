"""A tiny hybrid for a few steps, to check that everything runs."""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    layers = (mixers.GatedDeltaNetConfig(heads=2), mixers.AttentionConfig(heads=2))
    return SweepConfig(
        tasks=(tasks.StateBasedRecall(curriculum=(2, 4), test_difficulties=(4, 8)),),
        models={"hybrid": ModelConfig(width=16, layers=layers, block=BlockConfig(mlp_expansion=2))},
        seeds=(0, 1),
        learning_rates=(3e-3, 1e-2),
        train=TrainConfig(
            steps=20,
            batch_size=16,
            warmup_steps=4,
            eval_every=10,
            validation_examples=64,
            test_examples=512,
            checkpoint_every=100,
        ),
    )
