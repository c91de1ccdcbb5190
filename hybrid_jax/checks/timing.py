"""Times a call in any framework."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_ROUND_SECONDS, _ROUNDS, _MAX_SECONDS = 0.05, 7, 10.0
_MOST_CALLS = 20  # Each may hold its results in memory until the device gets to it.

# A context in which no other work uses the machine. A worker of the benchmark's pool replaces it.
exclusive_access: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


class Cost(NamedTuple):
    """Of one call. Its inputs are not counted."""

    seconds: float
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    kernel_seconds: Mapping[str, float] | None = None  # Device time, by kernel name.


def seconds(call: Callable[[], Any], wait: Callable[[Any], Any], rounds: int = _ROUNDS) -> float:
    """The least time for a call that is already warm, over several rounds.

    A round queues short calls back to back and waits once, as a training loop does.
    """

    def one_round(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - started) / calls

    with exclusive_access():
        first = one_round(1)
        calls = min(math.ceil(_ROUND_SECONDS / first), _MOST_CALLS)
        rounds = min(math.ceil(_MAX_SECONDS / first), rounds)
        return min(first, *(one_round(calls) for _ in range(rounds)))
