"""What decides a run's result: its cell, and its member's few numbers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from hybrid_jax import options, variables
from hybrid_jax.model import HybridLM, ModelConfig
from hybrid_jax.options import ConfigError
from hybrid_jax.pretrained import hugging_face, placement
from hybrid_jax.tasks import Task
from hybrid_jax.theory import catalogue, construction
from hybrid_jax.theory.fitting import Fit
from hybrid_jax.training import data
from hybrid_jax.training.config import Schedule, TrainConfig

_IDENTIFYING_EXAMPLE_COUNT = 8


class Member(NamedTuple):
    """What may differ between the runs of one ensemble."""

    seed: int
    learning_rate: float
    weight_decay: float
    schedule: Schedule

    @property
    def id(self) -> str:
        return options.digest(self._asdict())


@dataclasses.dataclass(frozen=True)
class Cell:
    """One architecture on one task, with one recipe."""

    task: Task
    architecture: ModelConfig
    train: TrainConfig

    def __post_init__(self) -> None:
        deadlines, stages = self.train.stage_deadlines, len(self.task.curriculum)
        if deadlines is not None and len(deadlines) != stages - 1:
            raise ConfigError(
                f"{self.task.name} has {stages} stages, so stage_deadlines needs {stages - 1} "
                f"values; got {deadlines}."
            )
        if self.train.start_noise and self.train.start != "construction":
            raise ConfigError("train.start_noise needs train.start=construction.")
        if self.architecture.start_from and self.train.start != "random":
            raise ConfigError("A model with start_from cannot also start from a construction.")

    @functools.cached_property
    def model(self) -> ModelConfig:
        """The architecture, fitted to the task and to this platform."""
        if self.architecture.start_from:  # It keeps its vocabulary, which may have spare rows.
            needed = max(self.task.vocab_size, self.task.label_count)
            if needed > (offered := self.architecture.vocab_size):
                raise ConfigError(f"The task has {needed} tokens, and the checkpoint {offered}.")
            return self.architecture.override("dtype", self.architecture.compute_dtype)
        exact = self.train.start == "construction" and self.architecture.dtype == "auto"
        return dataclasses.replace(
            self.architecture,
            vocab_size=self.task.vocab_size,
            output_size=self.task.label_count,
            token_factors=self.task.token_factors,
            dtype="float32" if exact else self.architecture.compute_dtype,
        )

    @functools.cached_property
    def abstract_model(self) -> HybridLM:
        return nnx.eval_shape(lambda: HybridLM(self.model, rngs=nnx.Rngs(0)))

    @functools.cached_property
    def fit(self) -> Fit | None:
        """The construction that the runs start from, if any."""
        if self.train.start == "random":
            return None
        if self.model.embedding_dropout:
            raise ConfigError("A construction needs every channel: set embedding_dropout=0.")
        return catalogue.require_fit(self.task, self.model)

    @functools.cached_property
    def checkpoint(self) -> hugging_face.Checkpoint | None:
        """The one that the runs start from, if any."""
        if not (source := self.architecture.start_from):
            return None
        checkpoint = hugging_face.Checkpoint(source)
        stored = nnx.eval_shape(lambda: HybridLM(checkpoint.config, rngs=nnx.Rngs(0)))
        ours, theirs = (
            {(path, x.shape) for path, x in placement.named(model)}
            for model in (self.abstract_model, stored)
        )
        for path, _ in sorted(ours ^ theirs):
            raise ConfigError(f"The model differs from {source}, which it starts from, in {path}.")
        return checkpoint

    def get_run_id(self, member: Member) -> str:
        """As in the `run` column of `results.csv`."""
        return f"{self.id}/{member.id}"

    def given_parameters(self, seeds: Sequence[int]) -> dict[str, Any] | None:
        """Stacked, unless the runs start at random. Each seed adds its noise to a construction."""
        if self.checkpoint:
            model = placement.assemble(self.model, self.checkpoint.parameters(), None, "float32")
            parameters = jax.device_get(variables.get_arrays(model))
            return jax.tree.map(lambda x: np.broadcast_to(x, (len(seeds), *x.shape)), parameters)
        if not self.fit:
            return None
        generators = [np.random.default_rng(seed) for seed in seeds]

        def noisy(exact: np.ndarray) -> np.ndarray:
            noise = np.stack([rng.standard_normal(exact.shape, np.float32) for rng in generators])
            return exact + self.train.start_noise * noise

        return jax.tree.map(noisy, construction.parameters(self.fit))

    @functools.cached_property
    def lengths(self) -> data.Lengths:
        return data.probe(self.task)

    @functools.cached_property
    def definition(self) -> dict[str, Any]:
        """Everything but the member that decides a result, as JSON data."""
        model, train = options.describe(self.model), options.describe(self.train)
        del model["token_factors"], train["checkpoint_every"]
        if self.checkpoint:
            model["weights"] = self.checkpoint.digest
        # A user's edit to a generator changes no option, but shows in its examples.
        tokens, labels, _ = self.task.draw_identifying_block(_IDENTIFYING_EXAMPLE_COUNT)
        content = options.digest(
            [np.asarray(x)[:_IDENTIFYING_EXAMPLE_COUNT].tolist() for x in (tokens, labels)]
        )
        task = self.task.definition() | {
            "examples": content,
            "factors": options.digest(self.task.token_factors),
        }
        return {"task": task, "model": model, "train": train}

    @functools.cached_property
    def id(self) -> str:
        return options.digest(self.definition)
