"""Flip-flop and bounded Dyck, as in "The Expressive Capacity of State Space Models"."""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    def stack(width: int, *layers: mixers.MixerConfig) -> ModelConfig:
        return ModelConfig(width=width, layers=layers, block=BlockConfig(mlp="none"))

    # The paper's flip-flop model has width 16, and its Dyck models the others.
    mamba, widths = mixers.MambaConfig(), (16, *range(20, 101, 10))
    return SweepConfig(
        tasks=(
            tasks.FlipFlop(),
            tasks.FlipFlop(test_ignore_share=0.98, alias="flip_flop_sparse"),
            tasks.FlipFlop(test_ignore_share=0.1, alias="flip_flop_dense"),
            tasks.BoundedDyck(per_token=True),
        ),
        models={
            "mamba_1_layer": tuple(stack(width, mamba) for width in widths),
            "mamba_2_layers": tuple(stack(width, mamba, mamba) for width in widths),
            "lstm": stack(100, mixers.LSTMConfig()),
        },
        learning_rates=(1e-5, 1e-4, 1e-3),
        schedules=("constant",),
        train=TrainConfig(
            steps=150_000,
            adam_b2=0.999,
            eval_every=500,
            stop_accuracy=None,
            test_examples=1000,
            checkpoint_every=5000,
        ),
        per_task={
            "bounded_dyck": {
                # 20 epochs of 2 million tokens, in strings of 350 on average.
                "train.steps": 20 * 2_000_000 // (10 * 350),
                "train.batch_size": 10,
                "learning_rates": (1e-4, 1e-3),
                "weight_decays": (0.0,),
                "schedules": ("linear",),  # The paper halves the rate on a plateau.
            }
        },
    )
