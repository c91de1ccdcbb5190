"""Least depth against length on three groups, as in "The Illusion of State". For an accelerator."""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    post_norm = BlockConfig(norm="layer", norm_placement="after_residual", mlp="none")
    with_mlp = BlockConfig(
        norm="layer",
        norm_placement="after_residual",
        mlp="plain",
        mlp_activation="gelu",
        mlp_bias=True,
    )
    attention = mixers.AttentionConfig(heads=8, positions="sinusoidal", use_bias=True)
    # The widths are the paper's, which give each layer about 3 million parameters.
    layers = {
        "transformer": (512, attention, with_mlp),
        "s4": (1174, mixers.S4Config(), post_norm),
        "mamba": (698, mixers.MambaConfig(), BlockConfig(mlp="none")),
        "rnn": (512, mixers.ElmanConfig(state_size=2048, activation="relu"), post_norm),
        "ids4": (255, mixers.IDS4Config(state_size=110), post_norm),
    }
    return SweepConfig(
        tasks=tuple(
            tasks.WordProblem(
                group=group, curriculum=(n,), test_difficulties=(n,), alias=f"{group}_{n}"
            )
            for group in ("Z60", "A4xZ5", "A5")
            for n in (5, 10, 15, 20)
        ),
        models={
            name: tuple(
                ModelConfig(width=width, layers=(mixer,) * depth, block=block)
                for depth in (1, 2, 3, 4)
            )
            for name, (width, mixer, block) in layers.items()
        },
        learning_rates=(5e-5, 1e-4),
        schedules=("constant",),
        train=TrainConfig(
            steps=500 * 800_000 // 512,  # The paper's epochs and sequences.
            batch_size=512,
            adam_b2=0.999,
            eval_every=1500,
            stop_accuracy=0.99,
            validation_examples=4096,
            test_examples=4096,
            checkpoint_every=15_000,
        ),
    )
