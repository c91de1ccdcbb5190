"""The 27 languages of "The Expressive Capacity of State Space Models". It needs an accelerator."""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks

_DEPTHS = {"mamba_1_layer": 1, "mamba": 2, "mamba_3_layers": 3}


def get_config() -> SweepConfig:
    def bare(width: int, mixer: mixers.MixerConfig, depth: int = 2) -> ModelConfig:
        return ModelConfig(width=width, layers=(mixer,) * depth, block=BlockConfig(mlp="none"))

    def with_mlp(mixer: mixers.MixerConfig) -> ModelConfig:
        return ModelConfig(width=64, layers=(mixer,) * 2, block=BlockConfig(mlp="plain"))

    published = {
        name: tuple(bare(width, mixers.MambaConfig(), depth) for width in (16, 64, 128, 256))
        for name, depth in _DEPTHS.items()
    }
    added = {
        "transformer": with_mlp(mixers.AttentionConfig(positions="sinusoidal")),
        "transformer_no_positions": with_mlp(mixers.AttentionConfig(positions="none")),
        "signed_mamba": bare(64, mixers.SignedMambaConfig()),
        "gated_deltanet": with_mlp(mixers.GatedDeltaNetConfig(max_decay_rate=0.01)),
        "lstm": bare(64, mixers.LSTMConfig(), 1),
    }
    return SweepConfig(
        tasks=(
            *(language() for language in tasks.REGULAR.values()),
            tasks.Parity(curriculum=(50,), test_difficulties=(50, 100)),
            *(language() for language in tasks.COUNTERS.values()),
        ),
        models=published | added,
        learning_rates=(1e-5, 3e-5, 1e-4, 3e-4, 1e-3),
        weight_decays=(0.1,),
        schedules=("constant",),
        train=TrainConfig(
            steps=100 * 10_000 // 32,  # The paper's epochs and strings.
            adam_b2=0.999,
            eval_every=500,
            stop_accuracy=None,
            test_examples=2000,
            checkpoint_every=5000,
        ),
        per_task={name: {"train.batch_size": 10} for name in ("anbn", "anbncn", "anbncndn")},
    )
