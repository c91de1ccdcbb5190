"""Expands a config into jobs, and finds every fault that it can without compiling."""

import dataclasses
import functools

import jax.numpy as jnp

from hybrid_jax import variables
from hybrid_jax.options import ConfigError
from hybrid_jax.sweep import provenance
from hybrid_jax.sweep.config import SweepConfig
from hybrid_jax.sweep.folder import Record
from hybrid_jax.training import mesh
from hybrid_jax.training.cell import Cell, Member
from pallas_kernels import devices


@dataclasses.dataclass(frozen=True)
class Job:
    """A cell and its members. `order` is its place in the config."""

    model_name: str
    cell: Cell
    members: tuple[Member, ...]
    order: tuple[int, int]
    mixer_digests: tuple[tuple[str, str], ...] = ()

    @property
    def title(self) -> str:
        return f"{self.cell.task.name} / {self.model_name}"

    @functools.cached_property
    def record(self) -> Record:
        """All that a report needs of the cell, so that it can do without the config."""
        cell, task = self.cell, self.cell.task
        seeds = [member.seed for member in self.members]
        cell_digests = provenance.compute_task_digests(cell, seeds) | dict(self.mixer_digests)
        return {
            "id": cell.id,
            "order": self.order,
            "task": task.name,
            "model": self.model_name,
            "label": cell.model.label,
            "parameters": cell.abstract_model.parameter_count(),
            "state_bytes": cell.abstract_model.state_bytes(cell.lengths.test),
            "levels": [{"difficulty": x} | task.level(x) for x in task.test_difficulties],
            "definition": cell.definition,
            "provenance": cell_digests,
        }


def plan(config: SweepConfig) -> list[Job]:
    target = devices.get_target()
    if config.kernel.startswith("mosaic") and config.kernel != devices.get_native_kernel(target):
        raise ConfigError(f"kernel={config.kernel!r} does not run on {target.kind}.")

    jobs: dict[str, Job] = {}
    for task_index, task in enumerate(config.tasks):
        task, own = task.prepared(), config.for_task(task.name)
        members = tuple(Member(*point) for point in own.grid())
        for model_index, (name, model) in enumerate(config.sizes()):
            job = Job(name, Cell(task, model, own.train), members, (task_index, model_index))
            try:
                mesh.check(config.mesh, model, own.train.batch_size)
                _trace(job.cell)
                digests = tuple(provenance.compute_mixer_digests(job.cell).items())
                job = dataclasses.replace(job, mixer_digests=digests)
                twin = jobs.setdefault(job.record["id"], job)
            except (ConfigError, NotImplementedError) as error:
                raise ConfigError(f"{job.title}: {error}") from error
            if twin is not job:
                raise ConfigError(f"The models {twin.model_name} and {name} are the same.")
    return list(jobs.values())


def _trace(cell: Cell) -> None:
    shape = 1, max(cell.lengths.buckets)
    variables.check_arrays_unchanged(cell.abstract_model, lambda x: x(jnp.zeros(shape, jnp.int32)))
    _ = cell.fit  # It raises if the model has no room for the construction to start from.
