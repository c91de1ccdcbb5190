"""The libraries that are timed, and where each is installed."""

import dataclasses
import functools
import subprocess

import hybrid_jax
from benchmarks.work import OP_PARTS

_VERSION = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"


@dataclasses.dataclass(frozen=True)
class Contender:
    """`function` takes a piece of work, and returns its `Outcome`."""

    name: str
    distribution: str
    function: str
    platforms: tuple[str, ...]
    parts: tuple[str, ...] = ("op",)

    @property
    def ours(self) -> bool:
        return self.distribution == "hybrid-jax"


_ANY, _MODEL = ("cpu", "gpu", "tpu", "rehearsal"), ("layer", "step", "sweep", "generate")
_PALLAS, _SCANS = ("op", "delta_product", "ssd", "selective_scan"), ("diagonal_scan", "matrix_scan")
_JLA, _TRANSFORMERS = "jax-linear-attention", ("transformers", "transformers")
OURS = Contender(
    "hybrid-jax",
    "hybrid-jax",
    "benchmarks.ours:run",
    _ANY,
    (*OP_PARTS, "memory", "mixers", *_MODEL),
)
CONTENDERS = (
    OURS,
    Contender(
        "FLA",
        "fla-core",
        "benchmarks.torch_peers:fla",
        ("gpu",),
        ("op", "kda", "delta_product", "dplr", "ssd"),
    ),
    Contender("jla", _JLA, "benchmarks.jax_peers:jla", _ANY, (*_PALLAS, "kda", "dplr", "memory")),
    Contender("FlashQLA", "flash-qla", "benchmarks.torch_peers:flash_qla", ("gpu",)),
    Contender("tokamax", "tokamax", "benchmarks.jax_peers:tokamax", ("tpu", "rehearsal")),
    Contender("jla, tuned", _JLA, "benchmarks.jax_peers:jla_best_other_chunk", ("cpu",)),
    Contender(*_TRANSFORMERS, "benchmarks.torch_peers:transformers_op", ("cpu", "rehearsal")),
    Contender(
        *_TRANSFORMERS, "benchmarks.torch_peers:transformers", ("cpu", "gpu", "rehearsal"), _MODEL
    ),
    Contender(
        *_TRANSFORMERS, "benchmarks.torch_peers:transformers_mixer", ("cpu", "gpu"), ("mixers",)
    ),
    Contender(
        "hybrid-jax, chunked", "hybrid-jax", "benchmarks.ours:run_chunked", ("gpu", "tpu"), _PALLAS
    ),
    Contender(
        "hybrid-jax, associative_scan",
        "hybrid-jax",
        "benchmarks.ours:run_associative_scan",
        _ANY,
        _SCANS,
    ),
    Contender(
        "hybrid-jax, interpreted",
        "hybrid-jax",
        "benchmarks.ours:run_interpreted",
        ("rehearsal",),
        _PALLAS,
    ),
)


@functools.cache
def find(distribution: str, pythons: tuple[str, ...]) -> tuple[str, str] | None:
    """The first of these interpreters that has the distribution, and its version there."""
    if distribution == OURS.distribution:  # It runs from the source tree, installed or not.
        return pythons[0], hybrid_jax.__version__
    for python in pythons:
        asked = subprocess.run(
            [python, "-c", _VERSION, distribution], capture_output=True, text=True
        )
        if asked.returncode == 0:
            return python, asked.stdout.strip()
    return None
