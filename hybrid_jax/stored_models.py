"""`load_pretrained`: a Hugging Face checkpoint, or a model that a sweep trained."""

import os
from typing import Literal

from jax.sharding import Mesh

from hybrid_jax.model import HybridLM
from hybrid_jax.options import ConfigError
from hybrid_jax.pretrained import hugging_face, placement
from hybrid_jax.sweep.folder import SweepFolder, holds_a_sweep


def load_pretrained(
    source: str | os.PathLike,
    *,
    dtype: Literal["float32", "bfloat16"] | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
    **run: object,
) -> HybridLM:
    """Opens an Olmo Hybrid, Mamba, Mamba-2 or Llama checkpoint, or a sweep's model.

    Args:
      source: a Hugging Face folder or hub id, or a sweep's folder.
      dtype: of the matrices and their products; the checkpoint's by default.
      mesh: each matrix is split over all its devices, along the last axis that they divide.
      revision: a hub model's branch, tag or commit.
      run: values of the columns of a sweep's `results.csv`, such as `task`, `model` and `seed`.
        Among the runs that match, it takes the selected setting and the best seed on validation.
    """
    if holds_a_sweep(source):
        return _trained(SweepFolder(source), run, dtype, mesh)
    if run:
        raise ConfigError(f"{source} is not a sweep's folder, so it takes no {', '.join(run)}.")
    checkpoint = hugging_face.Checkpoint(source, revision)
    config = checkpoint.config.override("dtype", dtype or checkpoint.config.dtype)
    return placement.assemble(config, checkpoint.parameters(), mesh, config.compute_dtype)


def _trained(
    folder: SweepFolder, wanted: dict[str, object], dtype: str | None, mesh: Mesh | None
) -> HybridLM:
    # Slow to import.
    from hybrid_jax.report.results import Results, matching
    from hybrid_jax.sweep import stored

    results = Results.read(folder)
    runs = matching(results.runs, **wanted)
    if runs.cell.nunique() > 1:
        cells = runs.drop_duplicates("cell").head(10).itertuples()
        offered = (f"task={x.task!r}, model={x.model!r}, parameters={x.parameters}" for x in cells)
        raise ConfigError(f"{folder.path} holds several models. Choose one: {'; '.join(offered)}.")
    if not (sound := runs.status == "ok").any():
        raise ConfigError(f"Every such run in {folder.path} diverged or failed.")
    order = ["selected", "validation_score", "validation_loss"]
    best = runs[sound].sort_values(order, ascending=[False, False, True]).iloc[0]
    config = stored.model_of(best.cell, results.definitions[best.cell])
    trained = stored.trained_model(folder, config, best.run)
    config = config.override("dtype", dtype or config.dtype)
    return placement.assemble(config, placement.named(trained), mesh, dtype or "float32")
