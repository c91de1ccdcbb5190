"""Cells and trained models, rebuilt from what a sweep's folder holds."""

import sys
import warnings
from typing import Any

import jax
import numpy as np
from flax import nnx

from hybrid_jax import variables
from hybrid_jax.model import HybridLM, ModelConfig
from hybrid_jax.options import ConfigError, Options, digest
from hybrid_jax.sweep.folder import Record, SweepFolder
from hybrid_jax.training import checkpoints
from hybrid_jax.training.cell import Cell

_DIGESTS = ("examples", "factors")


def cell_of(cell_id: str, definition: Record) -> Cell | None:
    """`None` if it reads a file, or has a class that is not loaded or is no longer the same."""
    task = {key: x for key, x in definition["task"].items() if key not in _DIGESTS}
    try:
        cell = Cell(*map(_rebuilt, (task, definition["model"], definition["train"])))
        return cell if cell.id == cell_id else None
    except (ConfigError, TypeError):
        return None


def model_of(cell_id: str, definition: Record) -> ModelConfig:
    """It needs the task only for the factors of its tokens."""
    if definition["task"]["factors"] == digest(None):
        return _rebuilt({key: x for key, x in definition["model"].items() if key != "weights"})
    if cell := cell_of(cell_id, definition):
        return cell.model
    name = definition["task"]["class"]
    raise ConfigError(f"Import {name}, as it was in the sweep, and the model's own mixers first.")


def trained_model(folder: SweepFolder, config: ModelConfig, run: str) -> HybridLM:
    """At its last checkpoint. `run` is as in `results.csv`."""
    cell_id, run_id = run.split("/")
    directory, result = folder.checkpoints(cell_id, run_id), folder.result(cell_id, run_id) or {}
    if not (steps := checkpoints.steps(directory)):
        raise ConfigError(f"The run has no checkpoint in {directory}.")
    template = nnx.eval_shape(lambda: HybridLM(config, rngs=nnx.Rngs(0)))
    blank = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), variables.get_arrays(template))
    try:
        arrays, progress = checkpoints.load(directory, steps[-1], run, {"parameters": blank})
        _check_matches_result(arrays["parameters"], progress, result)
    except checkpoints.VerificationError as error:
        raise ConfigError(
            f"{directory / str(steps[-1])} cannot be read: {error}. To restore it, delete "
            f"{directory.parent / 'result.json'} and run the sweep again."
        ) from error
    return variables.merge_arrays(template, jax.device_put(arrays["parameters"]))


def _check_matches_result(parameters: Any, progress: Record, result: Record) -> None:
    curve = result.get("curve", [])
    if "parameters_checksum" in result:
        is_match = result["parameters_checksum"] == checkpoints.compute_checksum(parameters)
    else:  # Only the learning curve ties such a result to its checkpoints.
        is_match = digest(progress["curve"]) == digest(curve[: len(progress["curve"])])
    if not is_match:
        raise checkpoints.VerificationError("it is not the checkpoint that the results describe")
    if not progress["finished"] and len(progress["curve"]) < len(curve):
        warnings.warn(
            f"The run's last checkpoint, of step {curve[-1]['step']}, was removed. These weights "
            "are from an earlier step, and the results do not describe them.",
            stacklevel=2,
        )


def _rebuilt(value: Any) -> Any:
    """The inverse of `options.describe`."""
    if isinstance(value, list):
        return tuple(map(_rebuilt, value))
    if not isinstance(value, dict):
        return value
    fields = {key: _rebuilt(item) for key, item in value.items() if key != "class"}
    return _class_named(value["class"])(**fields) if "class" in value else fields


def _class_named(name: str) -> type[Options]:
    """A class that a reloaded config or a notebook has redefined gives way to its successor."""
    classes = [Options]
    for cls in classes:
        classes += cls.__subclasses__()
    if not (matches := [cls for cls in classes if cls.__name__ == name]):
        raise ConfigError(f"No class {name} is loaded.")
    current = (x for x in matches if getattr(sys.modules.get(x.__module__), name, None) is x)
    return next(current, matches[-1])
