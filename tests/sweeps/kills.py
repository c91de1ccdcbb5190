"""Kills a sweep again and again, then compares it with one that ran in peace.

python -m tests.sweeps.kills [KILLS]
"""

import json
import os
import pathlib
import random
import subprocess
import sys
import tempfile
import time

from tests.sweeps import toy

COMMAND = [sys.executable, "-c", "from hybrid_jax import cli; cli.run()"]
_PATIENCE_SECONDS = 120
_VARYING = ("seconds", "seconds_waiting_for_data", "resumed_from", "ensemble", "checksum")


def arguments(folder, steps):
    """The slow rate lags in the curriculum, so an ensemble's members differ in length."""
    options = [f"train.steps={steps}", "train.checkpoint_every=20", "train.stop_accuracy=None"]
    options += ["seeds=0", "learning_rates=1e-4,1e-2"]
    return [
        "sweep",
        f"--config={toy.__file__}",
        f"--workdir={folder}",
        *(f"--config.{x}" for x in options),
    ]


def start(words, cache, **environment):
    """Jobs share their compiled programs, so that each soon gets to its steps."""
    environment |= {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_ENABLE_COMPILATION_CACHE": "true"}
    settings = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.Popen(
        COMMAND + words, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(job, status=0):
    try:
        output = job.communicate(timeout=_PATIENCE_SECONDS)[0]
    finally:
        job.kill()
    assert job.returncode == status, output
    return output


def wait_for(job, condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            job.kill()
        assert job.poll() is None, job.communicate()[0]
        time.sleep(0.005)


def entries(folder):
    """In each run's folder of checkpoints. What is being written is not a plain number."""
    return {x for run in folder.glob("cells/*/runs/*/checkpoints") for x in run.iterdir()}


def results(folder):
    paths = sorted(folder.glob("cells/*/runs/*/result.json"))
    return [
        {k: x for k, x in json.loads(p.read_text()).items() if k not in _VARYING} for p in paths
    ]


def kill_and_compare(root, kills):
    """In turn inside a save, between two members' saves, and at a random moment."""
    rng, steps, folder, cache = random.Random(0), 60 * kills + 40, root / "cut", root / "cache"
    finish(start(arguments(root / "whole", steps), cache))
    for kill in range(kills):
        before, job = entries(folder), start(arguments(folder, steps), cache)

        def progressed(saved=kill % 3 > 0, before=before):
            return any(x.name.isdecimal() == saved for x in entries(folder) - before)

        wait_for(job, progressed)
        time.sleep(rng.uniform(0, 0.15) * (kill % 3 == 2))
        job.kill()
        finish(job, -9)
    assert "damaged" not in finish(start(arguments(folder, steps), cache))
    assert results(folder) == results(root / "whole")
    assert [x["status"] for x in results(folder)] == ["ok", "ok"]
    assert len((folder / "results.csv").read_text().splitlines()) == 1 + 2 * 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        kill_and_compare(pathlib.Path(name), count := int(sys.argv[1]) if sys.argv[1:] else 20)
    print(f"After {count} kills, every score and curve is the same to the last bit.")
