"""TensorBoard scalars, and the profiler's trace."""

import contextlib
import pathlib
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

import jax
from etils import epath
from tensorboardX.proto import event_pb2, summary_pb2
from tensorboardX.record_writer import RecordWriter

from hybrid_jax.storage import write_atomically
from hybrid_jax.sweep.plan import Job
from hybrid_jax.training.ensemble import Ensemble

_TAGS = {"loss": "train/loss", "accuracy": "validation/accuracy", "stage": "stage"}
_WARM_UP_STEPS, _TRACED_STEPS = 2, 5


def write_scalars(folder: epath.Path, job: Job, ensemble: Ensemble, since: int) -> None:
    """A file for each checkpoint, so that a rerun replaces what it repeats, and none stays open."""
    names = (re.sub(r"[^\w-]+", "_", x)[:80] for x in (job.cell.task.name, job.model_name))
    cell = (folder / "tensorboard").joinpath(*names)
    for member, progress in zip(ensemble.members, ensemble.progress, strict=True):
        if not (points := [point for point in progress.curve if point["step"] > since]):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            writer = RecordWriter(str(events := pathlib.Path(scratch, "events")))
            for point in points:
                values = (
                    summary_pb2.Summary.Value(tag=tag, simple_value=point[name])
                    for name, tag in _TAGS.items()
                )
                summary = summary_pb2.Summary(value=values)
                event = event_pb2.Event(wall_time=time.time(), step=point["step"], summary=summary)
                writer.write(event.SerializeToString())
            writer.close()
            tag = job.cell.id[:4] + member.id[:4]
            run = cell / f"seed_{member.seed}_rate_{member.learning_rate:g}_{tag}"
            write_atomically(run / f"events.out.tfevents.{since:010}", events.read_bytes())


class Profiler:
    """Traces a few warm steps of the first ensemble that trains, if it is given a folder."""

    def __init__(self, folder: epath.Path | None) -> None:
        self._folder, self._used = folder, threading.Lock()

    @contextlib.contextmanager
    def following(self, first_step: int) -> Iterator[Callable[[Ensemble], None]]:
        """Gives a function to call after each step."""
        chosen = self._folder is not None and self._used.acquire(blocking=False)

        def after_step(ensemble: Ensemble) -> None:
            taken = ensemble.step - first_step - _WARM_UP_STEPS
            if chosen and taken in (0, _TRACED_STEPS):
                jax.block_until_ready(ensemble.state)
                if taken:
                    tracing.close()
                else:
                    tracing.enter_context(jax.profiler.trace(str(self._folder)))

        with contextlib.ExitStack() as tracing:
            yield after_step
