"""Digests of what a user's own task and mixers compute, which a cell's options do not show.

They describe behaviour, so a new comment or a moved function changes none, and an edit to a
helper function or a global constant does. A digest is compared with the stored one of its name.
"""

import hashlib
import importlib.metadata
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from hybrid_jax.mixers import MixerConfig
from hybrid_jax.tasks.base import Split, Stage
from hybrid_jax.training import data
from hybrid_jax.training.cell import Cell

_SAMPLED_EXAMPLE_COUNT = 1024  # Of each stage. The test sets are hashed whole.


def compute_task_digests(cell: Cell, seeds: Sequence[int]) -> dict[str, str]:
    if not _is_user_defined(cell.task):
        return {}

    def list_samples() -> Iterator[tuple[Split, int, Stage, int]]:
        for stage in cell.task.curriculum:
            yield Split.TRAIN, 0, stage, _SAMPLED_EXAMPLE_COUNT
            yield Split.VALIDATION, 0, stage, cell.train.validation_examples
        for seed in sorted({0, *seeds}):  # Any two sweeps have seed 0 in common.
            for level in cell.task.test_difficulties:
                yield Split.TEST, seed, level, cell.train.test_examples

    digests = {}
    for split, seed, difficulty, count in list_samples():
        if extent := cell.task.extent(split, difficulty):
            count = extent.examples if split == Split.TEST else min(count, extent.examples)
        checksum = hashlib.sha256()
        for _, batch in data.draw_blocks(cell.task, seed, split, difficulty, count):
            checksum.update(np.array([batch.tokens, batch.labels], np.int32).data)
        name = f"the {split.name.lower()} examples of seed {seed} at difficulty {difficulty}"
        digests[name] = checksum.hexdigest()[:16]
    return digests


def compute_mixer_digests(cell: Cell) -> dict[str, str]:
    """The lowered program also depends on the libraries, so each name includes their versions."""
    versions = (f"{x} {importlib.metadata.version(x)}" for x in ("hybrid-jax", "jax", "flax"))
    platform = ", ".join([*versions, jax.default_backend()])
    digests = {}
    for mixer in dict.fromkeys(filter(_is_user_defined, cell.model.layers)):
        name = f"the code of {type(mixer).__name__} in layer {cell.model.layers.index(mixer)}"
        program = _lower_mixer(mixer, cell).encode()
        digests[f"{name} ({platform})"] = hashlib.sha256(program).hexdigest()[:16]
    return digests


def _is_user_defined(options: object) -> bool:
    return type(options).__module__.partition(".")[0] != "hybrid_jax"


def _lower_mixer(config: MixerConfig, cell: Cell) -> str:
    """Returns the StableHLO of the mixer's initialization, forward pass and backward pass."""

    def run_mixer(key: jax.Array, x: jax.Array, segment_ids: jax.Array | None) -> Any:
        mixer = config.build(cell.model.width, dtype=dtype, rngs=nnx.Rngs(key))
        loss = nnx.value_and_grad(lambda m, x: m(x, None, segment_ids)[0].sum(), argnums=(0, 1))
        return jax.tree.leaves(loss(mixer, x))

    dtype, shape = jnp.dtype(cell.model.compute_dtype), (2, max(cell.lengths.buckets))
    x = jax.ShapeDtypeStruct((*shape, cell.model.width), np.float32)
    ids = None if cell.task.separator is None else jax.ShapeDtypeStruct(shape, np.int32)
    with pk.use_implementation("reference"):
        return jax.jit(run_mixer).lower(jax.eval_shape(jax.random.key, 0), x, ids).as_text()
