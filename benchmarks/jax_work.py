"""What the contenders written in JAX share."""

import collections
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import work
from hybrid_jax.checks import passes, timing
from hybrid_jax.checks.cases import Case

Layout = Callable[[jax.Array], jax.Array]


def recurrence(
    case: Case,
    op: Callable[..., tuple[jax.Array, Any]],
    layouts: tuple[Layout, Layout] = (lambda x: x, lambda x: x),
) -> work.Outcome:
    """Times `op(segment_ids, **arrays)`, which takes the arguments of our op by name.

    `layouts` map tokens to the op's own order of axes and back, outside the timing.
    """

    def function(segment_ids: jax.Array | None, **arrays: jax.Array) -> dict[str, jax.Array]:
        o, state = op(segment_ids, **arrays)
        return {"o": o, "state": state} if case.state_tracking else {"o": o}

    arrays, segment_ids = passes.on_device(case)
    arrays = jax.tree.map(layouts[0], arrays)
    results, cost = passes.measure(function, arrays, segment_ids, profile=profile_kernels)
    results = {name: x if name == "state" else layouts[1](x) for name, x in results.items()}
    return work.Outcome(cost, fetch(case, results))


def profile_kernels(call: Callable[[], Any]) -> dict[str, float] | None:
    """The mean device time of each GPU kernel in one call, in seconds."""
    if jax.default_backend() != "gpu":
        return None
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options), timing.exclusive_access():
            for _ in range(work.PROFILED_CALLS):
                jax.block_until_ready(call())
        (path,) = pathlib.Path(directory).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    seconds: dict[str, float] = collections.defaultdict(float)
    for plane in planes:
        for line in plane.lines:
            if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                for event in line.events:
                    seconds[event.name] += event.duration_ns / 1e9 / work.PROFILED_CALLS
    return dict(seconds)


def fetch(job: Case | work.OnModel, results: dict[str, jax.Array]) -> Any:
    evidence = work.evidence(job, results)
    return jax.tree.map(lambda x: np.asarray(x, np.promote_types(x.dtype, np.float32)), evidence)
