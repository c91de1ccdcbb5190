"""A task and a mixer written as a user would, small enough to compile in a moment."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx

from hybrid_jax import BlockConfig, ModelConfig, SweepConfig, TrainConfig, mixers, tasks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Previous(tasks.Task):
    """Name the token before the last."""

    name = "previous"
    curriculum: tuple[int, ...] = (2, 3, 40)
    test_difficulties: tuple[int, ...] = (2, 40)

    @property
    def vocab_size(self):
        return 4

    def sample(self, rng, size, difficulty, *, training):
        tokens = rng.integers(4, size=(size, difficulty))
        labels = np.full_like(tokens, tasks.NO_LABEL)
        labels[:, -1] = tokens[:, -2]
        return tasks.Batch(tokens, labels)

    def chance(self, difficulty):
        return 0.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShiftConfig(mixers.MixerConfig):
    name = "shift"

    def build(self, width, *, dtype, rngs):
        return Shift(width, rngs)


class Shift(mixers.Mixer):
    def __init__(self, width, rngs):
        super().__init__(width)
        self.linear = nnx.Linear(width, width, rngs=rngs)

    def init_memory(self, batch_size, max_length):
        return jnp.zeros((batch_size, self.width))

    def mix(self, x, memory, layout):
        return self.linear(jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]), x[:, -1]


def get_config():
    return SweepConfig(
        tasks=(Previous(),),
        models={"shift": ModelConfig(width=8, layers=ShiftConfig(), block=BlockConfig(mlp="none"))},
        seeds=(0, 1),
        learning_rates=(1e-4, 5e-2),
        train=TrainConfig(
            steps=60,
            batch_size=16,
            warmup_steps=2,
            eval_every=10,
            validation_examples=40,
            test_examples=100,
        ),
    )
