"""Times this library beside each installed peer, on the same inputs, and checks that they agree.

Run `python -m benchmarks` in a clone. docs/speed.md has the method.
"""

import dataclasses
import math
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import psutil
from absl import app, flags

from benchmarks import contenders, pool, startup, tables, work
from benchmarks.contenders import CONTENDERS, OURS
from hybrid_jax import mixers
from hybrid_jax.checks.cases import Case

_TITLES = {
    "op": "`gated_delta_rule`, B×T×H×K/V",
    "step": "A training step, B×T",
    "sweep": "A sweep",
    "layer": "A layer, B×T",
    "memory": "At ten times the length",
    "ssd": "`ssd`, B×T×H×N/P",
    "selective_scan": "`selective_scan`, B×T×D×N",
    "delta_product": "`delta_product`, B×T×H×K/V",
    "kda": "`gated_delta_rule` with a gate for each channel, B×T×H×K/V",
    "dplr": "`dplr`, B×T×H×K/V",
    "diagonal_scan": "`diagonal_scan`, B×T×D×N",
    "matrix_scan": "`matrix_scan`, B×T×H×N",
    "mixers": "Each mixer, B×T",
    "generate": "Generation, B×prompt",
    "startup": "Start-up",
}
_PARTS = flags.DEFINE_list("parts", list(_TITLES), "Which parts to run, in order.")
_PYTHONS = flags.DEFINE_multi_string(
    "python", [], "Another interpreter in which to look for peers."
)
_REHEARSE = flags.DEFINE_bool(
    "rehearse", False, "Try the accelerator's work at small sizes on a CPU."
)
_MINUTES = flags.DEFINE_float("minutes", None, "Skip the work that is left after this long.", 0)
flags.register_validator(_PARTS, lambda x: set(x) <= set(_TITLES), f"Valid: {', '.join(_TITLES)}.")
flags.register_validator(_PYTHONS, lambda x: all(map(shutil.which, x)), "No such interpreter.")


def main(argv: Sequence[str]) -> int:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    deadline = time.monotonic() + (math.inf if _MINUTES.value is None else 60 * _MINUTES.value)
    jax.config.update("jax_platforms", "cpu")  # For the oracle. The device is the workers'.
    pythons = (sys.executable, *(os.path.abspath(str(shutil.which(x))) for x in _PYTHONS.value))
    (device,) = pool.run_batch(pool.Batch(OURS.name, OURS.function, [work.Device()]))
    if not device.cost:
        sys.exit(f"The device does not work: {device.note}")
    facts, bytes_per_second = device.arrays, 2 * work.Device.size / device.cost.seconds
    platform = "rehearsal" if _REHEARSE.value else facts["platform"]
    dtype = "float32" if facts["platform"] == "cpu" else "bfloat16"
    print(
        f"{facts['kind']}, {psutil.cpu_count()} CPU cores, JAX {facts['jax']}. "
        f"Its memory moves {bytes_per_second / 1e9:,.0f} GB/s."
    )
    if _REHEARSE.value:
        print("This is a rehearsal: it checks the calls, and its times mean nothing.")
    for name in dict.fromkeys(x.distribution for x in CONTENDERS if platform in x.platforms):
        found = contenders.find(name, pythons)
        print(f"- {name} {found[1] if found else 'is not installed'}")

    faults = []
    for part in _PARTS.value:
        if part == "startup":
            if time.monotonic() < deadline:
                _show(part, startup.measure())
            else:
                faults.append("startup: out of time")
        elif jobs := _jobs(work.suite(platform), part):
            outcomes = _compete(part, platform, jobs, pythons, deadline)
            rows, found_faults = tables.compare(jobs, outcomes, bytes_per_second, dtype)
            _show(part, rows, tables.ratios(jobs, outcomes) if part in work.OP_PARTS else [])
            faults += found_faults
    print(*(f"\nFault: {fault}" for fault in faults), sep="")
    return int(bool(faults))


def _jobs(suite: work.Suite, part: str) -> list[Any]:
    if part in work.OP_PARTS:
        return suite.ops[part]
    if part == "mixers":
        batch, length, width = suite.mixers
        return [work.AnyMixer(batch, length, width, name) for name in mixers.MixerConfig.members()]
    if part != "memory":
        return getattr(suite, part)
    return [dataclasses.replace(x, length=x.length * n) for x in suite.memory for n in (1, 10)]


def _compete(
    part: str, platform: str, jobs: list[Any], pythons: tuple[str, ...], deadline: float
) -> tables.Outcomes:
    outcomes = {}
    for contender in CONTENDERS:
        competes = platform in contender.platforms and part in contender.parts
        if competes and (found := contenders.find(contender.distribution, pythons)):
            print(f"Timing {contender.name}: {part}.", file=sys.stderr)
            # A contender that has only the op sits the rest out.
            own = [x for x in jobs if part != "memory" or isinstance(x, Case) or contender.ours]
            batch = pool.Batch(contender.name, contender.function, own, python=found[0])
            results = pool.run_batch(batch, deadline)
            done = dict(zip(own, results, strict=True))
            outcomes[contender.name] = [done.get(job, work.Outcome()) for job in jobs]
    return outcomes


def _show(part: str, *parts: list[tables.Row]) -> None:
    texts = (tables.markdown(rows) for rows in parts if rows)
    print(f"\n## {_TITLES[part]}", *texts, sep="\n\n", flush=True)


if __name__ == "__main__":
    app.run(main)
