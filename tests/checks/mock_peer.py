"""A peer whose fate each job names."""

import os
import time

import psutil

from benchmarks.work import Outcome
from hybrid_jax.checks import timing


def run(job):
    if isinstance(job, tuple):
        return run_action(*job)
    if job == "crash":
        os.abort()
    if job == "hang":
        time.sleep(60)
    if job == "crash while timing":
        with timing.exclusive_access():
            os.abort()
    if job == "raise":
        raise ValueError("illegal address")
    if job == "decline":
        raise NotImplementedError("not this shape")
    return Outcome(note="done")


def run_action(action, directory):
    """`wait` publishes its process id. `observe` reports that process's state while timing."""
    pid_path, done_path = directory / "pid", directory / "done"
    if action == "wait":
        (directory / "partial").write_text(str(os.getpid()))
        (directory / "partial").rename(pid_path)
        wait_until(done_path.exists)
        return Outcome(note="resumed")
    wait_until(pid_path.exists)
    other = psutil.Process(int(pid_path.read_text()))
    with timing.exclusive_access():
        wait_until(lambda: other.status() == psutil.STATUS_STOPPED)
        done_path.touch()
        return Outcome(note=other.status())


def wait_until(condition):
    while not condition():
        time.sleep(0.01)
