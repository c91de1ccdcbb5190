"""Every mixer on parity, alone and before attention: trained to 40 bits, and tested to 256."""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    recurrences = (
        mixers.MambaConfig(state_size=4, expansion=1),
        mixers.SignedMambaConfig(state_size=4, expansion=1),
        mixers.Mamba2Config(state_size=8, expansion=1, heads=4),
        mixers.S4Config(state_size=4),
        mixers.DeltaNetConfig(),
        mixers.GatedDeltaNetConfig(max_decay_rate=0.01),
        mixers.DeltaProductConfig(max_decay_rate=None),
        mixers.KDAConfig(),
        mixers.RWKV7Config(rank=8),
        mixers.IDS4Config(heads=4, state_size=4),
        mixers.RNNSSMConfig(),
        mixers.ElmanConfig(),
        mixers.LSTMConfig(),
    )

    def stack(*layers: mixers.MixerConfig) -> ModelConfig:
        return ModelConfig(width=32, layers=layers, block=BlockConfig(mlp="plain", mlp_expansion=2))

    models = {"transformer": stack(mixers.AttentionConfig(), mixers.AttentionConfig())}
    for mixer in recurrences:
        models[mixer.name] = stack(mixer, mixer)
        # The recurrence knows the order, and positions past 40 would be new to attention.
        models[f"{mixer.name}_hybrid"] = stack(mixer, mixers.AttentionConfig(positions="none"))

    return SweepConfig(
        tasks=(tasks.Parity(curriculum=(8, 32, 40), scored="last"),),
        models=models,
        learning_rates=(1e-2, 3e-2),
        train=TrainConfig(
            steps=1000,
            batch_size=16,
            warmup_steps=30,
            adam_b2=0.95,
            eval_every=100,
            advance_accuracy=None,
            stage_deadlines=(0.3, 0.9),
            # Training on after a perfect score is what makes a gate exact enough for long rows.
            stop_accuracy=None,
            validation_examples=64,
            test_examples=256,
            checkpoint_every=1000,
        ),
    )
