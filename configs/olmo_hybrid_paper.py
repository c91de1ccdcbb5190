"""Olmo Hybrid's study at the paper's scale, on program text. It needs an accelerator."""

from hybrid_jax import ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    attention = mixers.AttentionConfig(heads=4)
    delta = mixers.GatedDeltaNetConfig(heads=4)
    nonnegative = delta.override("negative_eigenvalues", False)
    patterns = {
        "transformer": (attention,) * 4,
        "gated_deltanet": (delta,) * 4,
        "gated_deltanet_no_negative_eigenvalues": (nonnegative,) * 4,
        "hybrid": (delta,) * 3 + (attention,),
        "hybrid_no_negative_eigenvalues": (nonnegative,) * 3 + (attention,),
    }
    return SweepConfig(
        tasks=(
            tasks.StateTracking(form="text", curriculum=(4, 8, 16, 32, 64)),
            tasks.Recall(form="text", curriculum=(128,)),
            tasks.StateBasedRecall(form="text", curriculum=(8, 16, 32, 64)),
        ),
        models={name: ModelConfig(width=256, layers=layers) for name, layers in patterns.items()},
        seeds=(0, 1),
        learning_rates=(1e-4, 3e-4, 1e-3),
        schedules=("cosine", "constant"),
        train=TrainConfig(
            warmup_steps=250,
            adam_b2=0.999,
            eval_every=100,
            advance_accuracy=None,
            stop_accuracy=None,
            checkpoint_every=2000,
        ),
        per_task={
            "state_tracking": {
                "train.steps": 20_000,
                "train.stage_deadlines": [step / 20_000 for step in (500, 1500, 3500, 7500)],
            },
            "recall": {"train.steps": 50_000},
            "state_based_recall": {
                "train.steps": 200_000,
                "train.advance_accuracy": 0.95,
                "train.stage_deadlines": [step / 200_000 for step in (10_000, 40_000, 70_000)],
                "seeds": range(5),
                "learning_rates": (1e-4, 3e-4),
            },
        },
    )
