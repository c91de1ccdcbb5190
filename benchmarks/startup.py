"""Times the command itself: its help, a first sweep, and that sweep again in a new folder."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.tables import Row

_COMMAND = [sys.executable, "-c", "from hybrid_jax import cli; cli.run()"]
_MISS = "PERSISTENT COMPILATION CACHE MISS"


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        # A cache of its own, so that the first sweep finds it empty.
        settings = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache", "JAX_EXPLAIN_CACHE_MISSES": "1"}
        sweep = ["sweep", "--config=smoke", "--verbosity=-1"]
        commands = {
            "--help": ["--help"],
            "sweep --config=smoke": [*sweep, f"--workdir={folder}/first"],
            "sweep --config=smoke, repeated": [*sweep, f"--workdir={folder}/second"],
        }
        return [_run(title, words, settings) for title, words in commands.items()]


def _run(title: str, words: list[str], settings: dict[str, str]) -> Row:
    started = time.perf_counter()
    log = subprocess.run(
        _COMMAND + words, env=os.environ | settings, capture_output=True, text=True, check=True
    ).stderr
    seconds = time.perf_counter() - started
    return {
        "hybrid-jax": f"`{title}`",
        "Seconds": f"{seconds:.2f}",
        "Compiled": str(log.count(_MISS)),
    }
