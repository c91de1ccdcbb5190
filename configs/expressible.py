"""One small hybrid that can express seven tasks. Does it learn them, past its training lengths?"""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    layers = (
        mixers.MambaConfig(state_size=4, expansion=1),
        mixers.GatedDeltaNetConfig(conv_size=0, activation=False, max_decay_rate=0.01),
        # Copying needs channels that rotate, and a lookup by content needs some that do not.
        mixers.AttentionConfig(heads=1, rotary_share=0.5),
    )
    block = BlockConfig(mlp="plain", mlp_expansion=2)

    def lengths(trained: int, tested: int) -> dict:
        return {"curriculum": (trained,), "test_difficulties": (trained, tested)}

    return SweepConfig(
        tasks=(
            tasks.Parity(**lengths(32, 256)),
            tasks.WordProblem(group="S5", generators=("swaps",), **lengths(8, 64)),
            # A longer list would have indices that training never shows.
            tasks.StateBasedRecall(curriculum=(8,), test_difficulties=(8,)),
            tasks.SelectiveCopy(**lengths(32, 256)),
            tasks.FlipFlop(**lengths(32, 256)),
            tasks.COUNTERS["dyck_1"](**lengths(32, 256)),
            tasks.COUNTERS["anbn"](**lengths(32, 256)),
        ),
        models={"hybrid": ModelConfig(width=32, layers=layers, block=block)},
        seeds=(0, 1),
        learning_rates=(3e-3, 1e-2),
        train=TrainConfig(
            steps=1000,
            batch_size=16,
            adam_b2=0.95,
            eval_every=100,
            stop_accuracy=None,
            validation_examples=64,
            test_examples=256,
            checkpoint_every=1000,
        ),
    )
