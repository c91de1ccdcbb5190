"""Runs the batches of an ensemble through its program: their gradients and their scores."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hybrid_jax.tasks import NO_LABEL, Task
from hybrid_jax.training import data, hosts, microbatches
from hybrid_jax.training.program import Program, Rows, TrainState
from hybrid_jax.training.sharding import RULES


class MemberScores(NamedTuple):
    accuracy: np.ndarray
    loss: np.ndarray  # For an example.
    label_loss: np.ndarray


def compute_gradients(
    task: Task, program: Program, state: TrainState, rows: Rows, active: np.ndarray
) -> list[Any]:
    """Returns the sums that `Program.update` takes."""
    sums: list[Any] = []
    for part in _split_rows(task, program, rows):
        part_sums = program.gradients(state, part, active)
        sums = program.add_gradients([*sums, *part_sums]) if sums else part_sums
    return sums


def score_batches(
    task: Task,
    program: Program,
    state: TrainState,
    batches: Iterable[data.Examples],
    count: int,
    active: np.ndarray,
) -> MemberScores:
    """Scores the first `count` examples of `batches`."""
    parts, start = [], 0
    for tokens, labels, _ in batches:
        labels[:, count - start :] = NO_LABEL
        start += labels.shape[1]
        for part in _split_rows(task, program, Rows(tokens, labels)):
            parts += program.evaluate(state, part, active)
    right, loss, labelled = map(np.hstack, zip(*hosts.fetch(parts), strict=True))
    labelled[~active] = 1  # Their scores have no meaning.
    score = right / np.maximum(labelled, 1) if task.per_token else right == labelled
    # An example without labels has none wrong, and must not count as right.
    accuracy, mean_loss = (x.mean(axis=1, where=labelled > 0) for x in (score, loss))
    return MemberScores(accuracy, mean_loss, loss.sum(axis=1, dtype=float) / labelled.sum(axis=1))


def _split_rows(task: Task, program: Program, rows: Rows) -> Iterator[Rows]:
    if not task.is_ragged:
        yield rows
        return
    row_multiple = math.prod(program.mesh.shape[axis] for axis in RULES["batch"])
    for part in microbatches.split_by_length(rows.labels, row_multiple):
        seeds = None if rows.dropout_seeds is None else part.gather(rows.dropout_seeds)
        yield Rows(part.gather(rows.tokens), part.gather_labels(rows.labels), seeds)
