"""Flip-flop, also sparse and dense, and bounded Dyck, past the training length, for 2 CPU cores."""

from typing import Any

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    lengths: dict[str, Any] = {"curriculum": (64,), "test_difficulties": (64, 512)}
    mamba, bare = mixers.MambaConfig(state_size=4), BlockConfig(mlp="none")
    return SweepConfig(
        tasks=(
            tasks.FlipFlop(**lengths),
            tasks.FlipFlop(**lengths, test_ignore_share=0.98, alias="flip_flop_sparse"),
            tasks.FlipFlop(**lengths, test_ignore_share=0.1, alias="flip_flop_dense"),
            tasks.BoundedDyck(curriculum=(128,), test_difficulties=(128, 256), per_token=True),
        ),
        models={
            "mamba_1_layer": ModelConfig(width=32, layers=(mamba,), block=bare),
            "mamba_2_layers": ModelConfig(width=32, layers=(mamba,) * 2, block=bare),
            "lstm": ModelConfig(width=32, layers=(mixers.LSTMConfig(state_size=64),), block=bare),
        },
        learning_rates=(1e-2,),
        train=TrainConfig(
            steps=2500,
            batch_size=8,
            adam_b2=0.95,
            eval_every=500,
            stop_accuracy=None,
            validation_examples=64,
            test_examples=256,
            checkpoint_every=2500,
        ),
        per_task={
            "bounded_dyck": {"train.steps": 7500, "weight_decays": (0.1,), "schedules": ("linear",)}
        },
    )
