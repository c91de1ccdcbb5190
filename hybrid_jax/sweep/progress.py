"""Progress bars on a terminal, and occasional lines in a log."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from hybrid_jax.training.ensemble import Ensemble

_SECONDS_BETWEEN_LINES = 60


class Bars(progress.Progress):
    def __init__(self, console: Console) -> None:
        super().__init__(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[note]}"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=2,
        )

    def say(self, line: str) -> None:
        self.console.print(line, markup=False, emoji=False, highlight=False, soft_wrap=True)

    @contextlib.contextmanager
    def follow(self, title: str, steps: int) -> Iterator[Callable[[Ensemble], None]]:
        bar = self.add_task(title, total=steps, note="compiling")
        last_line = time.monotonic()

        def show(ensemble: Ensemble) -> None:
            nonlocal last_line
            note = _note(ensemble)
            self.update(bar, completed=ensemble.step, note=note)
            if self.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                self.say(f"{title}: step {ensemble.step} of {steps}; {note}")
                last_line = time.monotonic()

        try:
            yield show
        finally:
            self.remove_task(bar)


def _note(ensemble: Ensemble) -> str:
    points = [member.curve[-1] for member in ensemble.progress if member.curve]
    if not points:
        return ""
    stage = max(point["stage"] for point in points)
    accuracy = statistics.mean(point["accuracy"] for point in points if point["stage"] == stage)
    return f"validation {accuracy:.2f} at stage {stage}/{len(ensemble.task.curriculum)}"
