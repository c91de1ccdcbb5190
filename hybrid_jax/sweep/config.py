"""A sweep: every model on every task, over a grid of seeds and optimiser settings."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from hybrid_jax.model import ModelConfig
from hybrid_jax.options import ConfigError, NonNegative, Options, Positive, Range, describe, unknown
from hybrid_jax.tasks import Task
from hybrid_jax.training.config import MeshConfig, Schedule, TrainConfig

Seed = Annotated[int, Range("from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32)]

_GRID = ("seeds", "learning_rates", "weight_decays", "schedules")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(Options):
    """What `hybrid-jax sweep` runs.

    Attributes:
      tasks: each with a name of its own.
      models: by name; a name may cover several sizes.
      seeds: each decides a run's initial weights and its data.
      learning_rates: peak rates.
      weight_decays: decoupled, and applied to matrices alone.
      schedules: how the rate falls after warm-up. `trapezoid` falls over the last fifth.
      train: the recipe.
      mesh: the placement on devices.
      kernel: the implementation of each op that has it. With `auto`, each op chooses its own.
      per_task: for a task's name, changes to `train` or the grid, as `{"train.steps": 100}`.
    """

    tasks: tuple[Task, ...]
    models: Mapping[str, ModelConfig | tuple[ModelConfig, ...]]
    seeds: tuple[Seed, ...] = (0, 1, 2)
    learning_rates: tuple[Positive, ...] = (1e-3, 3e-3, 1e-2)
    weight_decays: tuple[NonNegative, ...] = (0.01,)
    schedules: tuple[Schedule, ...] = ("trapezoid",)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    kernel: Literal[
        "auto", "reference", "associative_scan", "chunked", "mosaic_gpu", "mosaic_tpu"
    ] = "auto"
    per_task: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for task in self.tasks:
            if not hasattr(task, "name"):
                raise ConfigError(f"The task class {type(task).__name__} needs a name.")
        lists = {name: list(getattr(self, name)) for name in _GRID}
        lists |= {"tasks": [task.name for task in self.tasks], "models": list(self.models)}
        for name, values in lists.items():
            if not values or len(set(values)) < len(values):
                raise ConfigError(f"{name} must be non-empty and without repeats; got {values}.")
        for name, changes in self.per_task.items():
            if name not in lists["tasks"]:
                raise unknown("task in per_task:", name, lists["tasks"])
            for path in changes:
                if (head := path.split(".")[0]) not in ("train", *_GRID):
                    raise unknown("option in per_task:", head, ("train", *_GRID))

    def override(self, path: str, value: object) -> Self:
        """A copy with one option changed, for every task, whatever `per_task` said of it."""
        if path.split(".")[0] == "per_task":
            return super().override(path, value)
        changed = Options.override(dataclasses.replace(self, per_task={}), path, value)
        per_task = {
            task.name: {key: x for key, x in self.per_task[task.name].items() if key != path}
            for task in changed.tasks
            if task.name in self.per_task
        }
        return dataclasses.replace(changed, per_task=per_task)

    def for_task(self, name: str) -> Self:
        changes = self.per_task.get(name, {}).items()
        return functools.reduce(lambda config, change: config.override(*change), changes, self)

    def resolved(self) -> dict[str, Any]:
        """As JSON data: the options in force for each task. The cells hold the rest."""
        names = (*_GRID, "train", "mesh", "kernel")
        return {
            task.name: {"models": list(self.models)}
            | {name: describe(getattr(self.for_task(task.name), name)) for name in names}
            for task in self.tasks
        }

    def grid(self) -> list[tuple[int, float, float, Schedule]]:
        return list(itertools.product(*(getattr(self, name) for name in _GRID)))

    def sizes(self) -> list[tuple[str, ModelConfig]]:
        return [
            (name, model)
            for name, models in self.models.items()
            for model in (models if isinstance(models, tuple) else (models,))
        ]
