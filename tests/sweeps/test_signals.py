"""A signal saves the runs and ends the command with status 130, in any phase."""

import signal
import sys

import pytest

from hybrid_jax import run_sweep
from hybrid_jax.training import checkpoints
from tests.sweeps import kills, toy

# Replaces a function by one that, on its nth call, signals its own thread and never returns.
BLOCKING_COMMAND = """
import importlib, itertools, signal, sys, threading
from hybrid_jax import cli
module, path, call_number, signal_name = sys.argv[1:5]
del sys.argv[1:5]
for number in (signal.SIGINT, signal.SIGHUP):  # A background job inherits them as ignored.
    signal.signal(number, signal.SIG_DFL)
owner, *names = importlib.import_module(module), *path.split(".")
owner = getattr(owner, names[0]) if len(names) > 1 else owner
function, calls = getattr(owner, names[-1]), itertools.count(1)

def block(*arguments, **options):
    if next(calls) == int(call_number):
        signal.pthread_kill(threading.get_ident(), signal.Signals[signal_name])
        threading.Event().wait()
    return function(*arguments, **options)

setattr(owner, names[-1], block)
cli.run()
"""
PROGRAM, THOROUGH = "hybrid_jax.training.program", pytest.mark.thorough


@pytest.fixture(scope="module")
def expected_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_sweep(create_config(), directory)
    return kills.results(directory)


def create_config():
    config = toy.get_config().override("seeds", 0).override("learning_rates", (1e-4, 1e-2))
    config = config.override("train.checkpoint_every", 20).override("train.stop_accuracy", None)
    return config.override("train.steps", 40)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX threads")
@pytest.mark.parametrize(
    ("module", "function", "call_number", "signal_name", "saved_step"),
    [
        (PROGRAM, "Program.evaluate", 1, "SIGTERM", 10),
        pytest.param(PROGRAM, "Program.gradients", 14, "SIGHUP", 13, marks=THOROUGH),
        pytest.param(PROGRAM, "Program.init", 1, "SIGINT", None, marks=THOROUGH),
        pytest.param("hybrid_jax.sweep.plan", "_trace", 1, "SIGTERM", None, marks=THOROUGH),
        pytest.param("hybrid_jax.report.plots", "accuracy", 1, "SIGTERM", 40, marks=THOROUGH),
    ],
)
def test_signal_to_a_blocked_thread_saves_and_exits(
    tmp_path, monkeypatch, expected_results, module, function, call_number, signal_name, saved_step
):
    blocking = [module, function, str(call_number), signal_name]
    monkeypatch.setattr(kills, "COMMAND", [sys.executable, "-c", BLOCKING_COMMAND, *blocking])
    directory = tmp_path / "sweep"
    output = kills.finish(kills.start(kills.arguments(directory, 40), tmp_path / "cache"), 130)
    assert "Run the same command again to resume" in output
    assert "Traceback" not in output
    steps = {checkpoints.steps(x)[-1] for x in directory.glob("cells/*/runs/*/checkpoints")}
    assert steps == ({saved_step} if saved_step else set())
    assert run_sweep(create_config(), directory) == 0
    assert kills.results(directory) == expected_results
