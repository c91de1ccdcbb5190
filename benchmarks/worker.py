"""The process that runs one batch of jobs for `pool.py`, possibly in a peer's environment."""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection

from benchmarks.work import Outcome
from hybrid_jax.checks import timing

ACQUIRE, RELEASE = "acquire", "release"


@contextlib.contextmanager
def request_exclusive_access(connection: Connection) -> Iterator[None]:
    """Blocks until the pool has suspended every other worker."""
    connection.send(ACQUIRE)
    connection.recv()
    try:
        yield
    finally:
        connection.send(RELEASE)


def main(connection: Connection) -> None:
    """Sends each outcome as it comes. An exception ends the process: it can corrupt the device."""
    function_name, jobs = connection.recv()
    timing.exclusive_access = functools.partial(request_exclusive_access, connection)
    run_job = pkgutil.resolve_name(function_name)
    for job in jobs:
        try:
            outcome = run_job(job)
        except NotImplementedError as error:
            outcome = Outcome(note=str(error))
        connection.send(outcome)
        if outcome.failed:
            return


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
