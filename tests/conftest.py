import functools
import gc
import glob
import importlib.util
import os
import signal
import sys

import jax
import pytest
from absl import flags
from hypothesis import settings

from hybrid_jax import cli
from pallas_kernels import verdict_cache
from tests.kernels import h100

ACCELERATED = bool(glob.glob("/dev/nvidia[0-9]*") or importlib.util.find_spec("libtpu"))

if not ACCELERATED:
    # The CUDA plugin is installed for its compiler alone.
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    # With fewer threads, the Hopper interpreter cannot run warpgroups side by side.
    os.environ.setdefault("PJRT_NPROC", "8")
    # The tests spend their time compiling, not running.
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    )

gc.set_threshold(100_000)  # Each collection scans JAX's caches, which grow to gigabytes.

# Neither the tests nor the commands that they start may fill the user's cache.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the slow tests too")


def pytest_collection_modifyitems(config, items):
    """A test is slow by its marker, or by the start of its name in its class's `thorough`."""
    if config.getoption("--thorough") or ACCELERATED:
        return
    slow = [
        item
        for item in items
        if item.get_closest_marker("thorough")
        or item.name.startswith(tuple(getattr(item.cls, "thorough", ())))
    ]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def run_on_four_devices():
    """Calls a module-level function in a process that has four CPU devices."""
    with h100.fresh_process(device_count=4, PJRT_NPROC="16") as process:

        def run(function, *arguments):
            call = functools.partial(function, *arguments)
            result, output = process.submit(h100.with_output, call).result()
            assert "RACE DETECTED" not in output
            return result

        yield run


@pytest.fixture(autouse=True, scope="session")
def _isolate_verdict_cache(tmp_path_factory):
    os.environ[verdict_cache.DIRECTORY_VARIABLE] = str(tmp_path_factory.mktemp("verdicts"))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `hybrid-jax` in this process, and returns its exit code, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hybrid-jax", *arguments])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stopped:
            cli.run()
        signal.signal(signal.SIGTERM, handler)
        for name in [name for name in flags.FLAGS if "." in name]:
            delattr(flags.FLAGS, name)
        flags.FLAGS.unparse_flags()
        flags.FLAGS.mark_as_parsed()
        return stopped.value.code, *capsys.readouterr()

    return run
