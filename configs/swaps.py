"""Swaps of five things, plain and as chess, code and a story: trained to 8, and tested to 64."""

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


def get_config() -> SweepConfig:
    delta = mixers.GatedDeltaNetConfig(activation=False, max_decay_rate=0.01)
    stacks = {
        "transformer": (mixers.AttentionConfig(heads=2),) * 2,
        "mamba": (mixers.MambaConfig(state_size=4, expansion=1),) * 2,
        "gated_deltanet": (delta,) * 2,
        "lstm": (mixers.LSTMConfig(state_size=64, conv_size=4),),
    }
    block = BlockConfig(mlp="plain", mlp_expansion=2)
    stages, tests = (1, 2, 4, 8), (4, 8, 16, 32, 64)
    return SweepConfig(
        tasks=(
            tasks.WordProblem(
                group="S5",
                generators=("swaps",),
                scored="last",
                curriculum=stages[-1:],
                test_difficulties=tests,
            ),
            tasks.Chess(curriculum=stages, test_difficulties=tests),
            tasks.StateTracking(form="text", curriculum=stages, test_difficulties=tests),
            tasks.EntityTracking(curriculum=stages, test_difficulties=tests),
        ),
        models={name: ModelConfig(width=32, layers=x, block=block) for name, x in stacks.items()},
        learning_rates=(1e-2,),
        train=TrainConfig(
            steps=2500,
            batch_size=16,
            adam_b2=0.95,
            eval_every=100,
            stop_accuracy=None,
            validation_examples=64,
            test_examples=256,
            checkpoint_every=2500,
        ),
        # Here a swap is one token, and elsewhere 5 to 12.
        per_task={"word_problem": {"train.batch_size": 64}},
    )
