"""Selective copy with rare numbers: accuracy against state, for 2 CPU cores."""

import dataclasses

from hybrid_jax import SweepConfig, load_config


def get_config() -> SweepConfig:
    paper = load_config("copy_windows_paper")
    windows = {"transformer": (10, 20, 40, 100), "hybrid_ssm_first": (5, 10)}
    first = dict(reversed(paper.sizes()))
    models = {
        name: tuple(first[name].override("layers.attention.window", n) for n in sizes)
        for name, sizes in windows.items()
    }
    models["mamba"] = tuple(first["mamba"].override("layers.state_size", n) for n in (1, 4, 16))
    return dataclasses.replace(load_config("selective_copy"), tasks=paper.tasks, models=models)
