"""Runs jobs in worker processes, so that a crash or a hang loses only its own job.

Workers compile in parallel. While one measures a time, the others are suspended with SIGSTOP.
"""

import collections
import contextlib
import dataclasses
import math
import multiprocessing.connection
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks import worker
from benchmarks.work import Outcome

_ROOT = pathlib.Path(__file__).parents[1]
_POLL_SECONDS = 0.1
_LOG_TAIL_BYTES = 6000
_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
PAST_DEADLINE = Outcome(note="not finished before the deadline", failed=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Jobs that one process runs in order, so that they share its compiled programs.

    Attributes:
      name: identifies the batch in reports.
      function: `module:name` of a function from a job to its `Outcome`.
      jobs: picklable arguments for `function`.
      python: the interpreter.
      environment: variables to add to the process's environment.
      timeout_seconds: for each job, without the time for which it is suspended.
    """

    name: str
    function: str
    jobs: Sequence[Any]
    python: str = sys.executable
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    timeout_seconds: float = 400


class Result(NamedTuple):
    batch: Batch
    job_index: int
    outcome: Outcome
    seconds: float = 0.0


class _Worker:
    """A process that runs `batch.jobs[job_index:]`."""

    def __init__(self, batch: Batch, job_index: int) -> None:
        self.batch, self.job_index, self.job_seconds = batch, job_index, 0.0
        self.connection, child = multiprocessing.Pipe()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        with child:
            self.process = subprocess.Popen(
                [batch.python, "-m", "benchmarks.worker", str(child.fileno())],
                cwd=_ROOT,
                env=os.environ | dict(batch.environment),
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[child.fileno()],
                process_group=0,  # Signals must reach the compilers that it starts, too.
            )
        self.connection.send((batch.function, batch.jobs[job_index:]))

    def send_signal(self, signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)

    def receive_message(self) -> Outcome | str:
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            log = self.read_log()
            errors = _ERROR_LINE.findall(log)
            note = errors[-1] if errors else f"exit status {status}"
            return Outcome(note=note, failed=True, log=log[-_LOG_TAIL_BYTES:])

    def read_log(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def close(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        self.log.close()


class _Pool:
    def __init__(self, batches: Sequence[Batch], worker_count: int) -> None:
        self.worker_count = worker_count
        self.pending = collections.deque((batch, 0) for batch in batches if batch.jobs)
        self.workers: list[_Worker] = []
        self.waiting: list[_Worker] = []  # For exclusive access, in order of their requests.
        self.owner: _Worker | None = None

    def poll(self) -> Iterator[Result]:
        """Starts workers, and handles the messages and timeouts of one short interval."""
        while self.pending and not self.owner and len(self.workers) < self.worker_count:
            self.workers.append(_Worker(*self.pending.popleft()))
        if self.waiting and not self.owner:
            self._grant_access(self.waiting.pop(0))
        running = [self.owner] if self.owner else list(self.workers)
        started = time.monotonic()
        ready = multiprocessing.connection.wait([x.connection for x in running], _POLL_SECONDS)
        elapsed = time.monotonic() - started
        for process in running:
            process.job_seconds += elapsed
            if process.connection in ready:
                yield from self._handle_message(process, process.receive_message())
            elif process.job_seconds > (timeout := process.batch.timeout_seconds):
                log = process.read_log()[-_LOG_TAIL_BYTES:]
                outcome = Outcome(note=f"Timeout after {timeout:g} s", failed=True, log=log)
                yield from self._handle_message(process, outcome)

    def _handle_message(self, process: _Worker, message: Outcome | str) -> Iterator[Result]:
        if message == worker.ACQUIRE:
            self.waiting.append(process)
            return
        if process is self.owner:
            self._revoke_access()
        if isinstance(message, Outcome):
            result = Result(process.batch, process.job_index, message, process.job_seconds)
            process.job_index, process.job_seconds = process.job_index + 1, 0.0
            has_more_jobs = process.job_index < len(process.batch.jobs)
            if message.failed or not has_more_jobs:
                self._remove_worker(process)
            if message.failed and has_more_jobs:
                self.pending.appendleft((process.batch, process.job_index))
            yield result

    def _grant_access(self, process: _Worker) -> None:
        self.owner = process
        for other in self.workers:
            if other is not process:
                other.send_signal(signal.SIGSTOP)
        with contextlib.suppress(ConnectionError):  # The next poll reports its exit.
            process.connection.send(None)

    def _revoke_access(self) -> None:
        self.owner = None
        for process in self.workers:
            process.send_signal(signal.SIGCONT)

    def _remove_worker(self, process: _Worker) -> None:
        process.close()
        self.workers.remove(process)
        self.waiting = [x for x in self.waiting if x is not process]


def run_batches(
    batches: Sequence[Batch], *, worker_count: int = 1, deadline: float = math.inf
) -> Iterator[Result]:
    """Yields one result for each job, as it finishes. `deadline` is on `time.monotonic`."""
    pool = _Pool(batches, worker_count)
    try:
        while (pool.pending or pool.workers) and time.monotonic() < deadline:
            yield from pool.poll()
    finally:
        for process in pool.workers:
            process.close()
    for batch, first_index in [*((x.batch, x.job_index) for x in pool.workers), *pool.pending]:
        for job_index in range(first_index, len(batch.jobs)):
            yield Result(batch, job_index, PAST_DEADLINE)


def run_batch(batch: Batch, deadline: float = math.inf) -> list[Outcome]:
    """The outcomes of one batch, in the order of its jobs."""
    return [result.outcome for result in run_batches([batch], deadline=deadline)]
