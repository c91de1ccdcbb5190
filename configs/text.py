"""Pure and hybrid stacks on your own text, as bytes. Set --config.tasks.path."""

from hybrid_jax import ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    attention, delta = mixers.AttentionConfig(heads=2), mixers.GatedDeltaNetConfig(heads=2)
    patterns = {
        "transformer": (attention, attention),
        "gated_deltanet": (delta, delta),
        "hybrid": (delta, attention),
    }
    return SweepConfig(
        tasks=(tasks.Text(curriculum=(128,), test_difficulties=(128,)),),
        models={name: ModelConfig(width=64, layers=x) for name, x in patterns.items()},
        learning_rates=(3e-3, 1e-2),
        train=TrainConfig(steps=1000, batch_size=8, eval_every=250),
    )
