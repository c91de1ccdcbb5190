"""Boolean formulas by padding, with Olmo Hybrid's models and recipe. It needs an accelerator."""

import dataclasses

from hybrid_jax import ModelConfig, SweepConfig, load_config, mixers, tasks


def get_config() -> SweepConfig:
    olmo = load_config("olmo_hybrid_paper")
    models = {name: olmo.models[name] for name in ("transformer", "gated_deltanet", "hybrid")}
    # The paper's hybrid ends in attention, and its proof begins with it.
    mirrored = (mixers.AttentionConfig(), *(mixers.GatedDeltaNetConfig(),) * 3)
    models["hybrid_attention_first"] = ModelConfig(width=256, layers=mirrored)
    models["lstm"] = ModelConfig(width=256, layers=(mixers.LSTMConfig(),))
    return dataclasses.replace(
        olmo,
        tasks=tuple(
            tasks.BooleanFormula(
                curriculum=(8, 16, 32, 64),
                test_difficulties=(8, 16, 32, 64, 128),
                padding=padding,
                alias=f"boolean_formula_padded_{padding}" if padding else None,
            )
            for padding in (0, 1, 4)
        ),
        models=models,
        seeds=(0, 1, 2),
        train=dataclasses.replace(olmo.train, steps=200_000, advance_accuracy=0.95),
        per_task={},
    )
