"""Eight formal languages, trained to length 50 and tested to 100, for 2 CPU cores."""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks

_LANGUAGES = (
    *("tomita_4", "zero_then_twos", "d_3"),  # Star-free.
    *("parity", "aa_star", "tomita_5"),  # Regular, and not star-free.
    *("dyck_1", "anbn"),  # They need a counter.
)


def get_config() -> SweepConfig:
    kinds = tasks.REGULAR | tasks.COUNTERS | {"parity": tasks.Parity}
    bare, with_mlp = BlockConfig(mlp="none"), BlockConfig(mlp="plain", mlp_expansion=2)
    attention = mixers.AttentionConfig(heads=2, positions="sinusoidal")
    stacks = {
        "transformer": ((attention,) * 2, with_mlp),
        "transformer_no_positions": ((attention.override("positions", "none"),) * 2, with_mlp),
        "mamba": ((mixers.MambaConfig(state_size=4),) * 2, bare),
        "signed_mamba": ((mixers.SignedMambaConfig(state_size=4),) * 2, bare),
        "gated_deltanet": (
            (mixers.GatedDeltaNetConfig(heads=2, max_decay_rate=0.01),) * 2,
            with_mlp,
        ),
        "lstm": ((mixers.LSTMConfig(state_size=32),), bare),
    }
    return SweepConfig(
        tasks=tuple(kinds[x](curriculum=(50,), test_difficulties=(50, 100)) for x in _LANGUAGES),
        models={
            name: ModelConfig(width=16, layers=layers, block=block)
            for name, (layers, block) in stacks.items()
        },
        learning_rates=(1e-2, 3e-2),
        train=TrainConfig(
            steps=1000,
            batch_size=16,
            adam_b2=0.95,
            eval_every=250,
            # Training on after a perfect score is what makes a gate exact enough for long rows.
            stop_accuracy=None,
            validation_examples=128,
            test_examples=256,
            checkpoint_every=1000,
        ),
    )
