"""Layer patterns at Olmo Hybrid's scale, on program text. It needs an accelerator."""

import dataclasses

from hybrid_jax import ModelConfig, SweepConfig, load_config, mixers


def get_config() -> SweepConfig:
    attention, delta = mixers.AttentionConfig(heads=4), mixers.GatedDeltaNetConfig(heads=4)
    orders = {
        "attention_first": (attention,) + (delta,) * 3,
        "one_alternation": (delta,) * 3 + (attention,),
        "interleaved": (delta, attention) * 2,
        "mamba2": (mixers.Mamba2Config(state_size=64, expansion=1),) * 3 + (attention,),
        "windowed": (delta,) * 3 + (attention.override("window", 128),),
    }
    return dataclasses.replace(
        load_config("olmo_hybrid_paper").override("tasks", "state_based_recall"),
        models={name: ModelConfig(width=256, layers=layers) for name, layers in orders.items()},
    )
