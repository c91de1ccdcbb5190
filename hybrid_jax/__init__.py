"""Hybrid sequence models: attention mixed with recurrent layers, and sweeps over tasks.

Names load on first use, so that the command line starts without importing JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid_jax import horizon, mixers, patterns, tasks, theory
    from hybrid_jax.block import BlockConfig
    from hybrid_jax.checks.contract import check_mixer
    from hybrid_jax.generation import Tool, generate
    from hybrid_jax.model import HybridLM, ModelConfig
    from hybrid_jax.options import ConfigError
    from hybrid_jax.pretrained.hugging_face import pretrained_config
    from hybrid_jax.report.inspection import inspect_sweep, plot_inside
    from hybrid_jax.report.writing import write_report
    from hybrid_jax.stored_models import load_pretrained
    from hybrid_jax.sweep.config import SweepConfig
    from hybrid_jax.sweep.loading import load_config
    from hybrid_jax.sweep.runner import run_sweep
    from hybrid_jax.training.config import MeshConfig, TrainConfig

__version__ = "0.1.0"

__all__ = [
    "BlockConfig",
    "ConfigError",
    "HybridLM",
    "MeshConfig",
    "ModelConfig",
    "SweepConfig",
    "Tool",
    "TrainConfig",
    "check_mixer",
    "generate",
    "horizon",
    "inspect_sweep",
    "load_config",
    "load_pretrained",
    "mixers",
    "patterns",
    "plot_inside",
    "pretrained_config",
    "run_sweep",
    "tasks",
    "theory",
    "write_report",
]

_HOMES = {
    "BlockConfig": "block",
    "ConfigError": "options",
    "HybridLM": "model",
    "MeshConfig": "training.config",
    "ModelConfig": "model",
    "SweepConfig": "sweep.config",
    "Tool": "generation",
    "TrainConfig": "training.config",
    "check_mixer": "checks.contract",
    "generate": "generation",
    "inspect_sweep": "report.inspection",
    "load_config": "sweep.loading",
    "load_pretrained": "stored_models",
    "plot_inside": "report.inspection",
    "pretrained_config": "pretrained.hugging_face",
    "run_sweep": "sweep.runner",
    "write_report": "report.writing",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
