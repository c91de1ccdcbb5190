"""Olmo Hybrid's three tasks, for a hybrid and its parents: one seed, sized for 2 CPU cores."""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    # One wide head tells 128 indices apart sooner than several narrow ones, and costs less.
    attention = mixers.AttentionConfig(heads=1)
    # The recurrence knows the order of the statements, so a hybrid needs no positions.
    # Without matching_init, some seeds keep short lists in the recurrence, and stall on long ones.
    # The transformer does better without it.
    lookup = mixers.AttentionConfig(heads=1, positions="none", matching_init=True)
    # A statement is one token, so there is nothing for a convolution to join.
    delta = mixers.GatedDeltaNetConfig(heads=4, conv_size=0, activation=False, max_decay_rate=0.01)
    nonnegative = delta.override("negative_eigenvalues", False)

    def stack(*layers: mixers.MixerConfig) -> ModelConfig:
        block = BlockConfig(mlp="plain", mlp_expansion=2)
        return ModelConfig(width=64, layers=layers, block=block, embedding_std=2.0)

    return SweepConfig(
        tasks=(tasks.StateTracking(), tasks.Recall(), tasks.StateBasedRecall()),
        models={
            "transformer": stack(attention, attention),
            "gated_deltanet": stack(delta, delta),
            "hybrid": stack(lookup, delta),
            "hybrid_no_negative_eigenvalues": stack(lookup, nonnegative),
        },
        seeds=(0,),
        learning_rates=(3e-3,),
        weight_decays=(0.1,),
        train=TrainConfig(
            steps=1600,
            warmup_steps=30,
            adam_b2=0.95,
            eval_every=25,
            advance_accuracy=0.96,
            # Most of the budget goes to the short stages, where steps are cheap.
            stage_deadlines=(0.4, 0.55, 0.7, 0.8, 0.875),
            stop_accuracy=0.99,
        ),
        per_task={
            "state_based_recall": {
                "train.stage_deadlines": (0.1, 0.15, 0.22, 0.45, 0.5, 0.62, 0.75, 0.81, 0.875)
            }
        },
    )
