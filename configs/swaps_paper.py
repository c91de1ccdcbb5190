"""Swaps of five things in four forms, with Olmo Hybrid's models and recipe. For an accelerator."""

import dataclasses
from typing import Any

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, load_config, mixers


def get_config() -> SweepConfig:
    olmo = load_config("olmo_hybrid_paper").for_task("state_tracking")
    lengths: dict[str, Any] = {
        "curriculum": (4, 8, 16, 32, 64),
        "test_difficulties": (4, 8, 16, 32, 64, 128, 256),
    }
    mamba = ModelConfig(
        width=256, layers=(mixers.MambaConfig(),) * 4, block=BlockConfig(mlp="none")
    )
    lstm = ModelConfig(width=256, layers=(mixers.LSTMConfig(),))
    return dataclasses.replace(
        olmo,
        tasks=tuple(dataclasses.replace(task, **lengths) for task in load_config("swaps").tasks),
        models={**olmo.models, "mamba": mamba, "lstm": lstm},
        seeds=(0, 1, 2),
        per_task={},
    )
