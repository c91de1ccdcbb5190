"""Writes what transformers' layers give on small random weights, to `tests/models/fixtures`.

In an environment with torch and transformers 5.27: `python -m tests.models.make_fixtures`.
"""

import json
import pathlib

import numpy as np
import torch
import transformers

from benchmarks import transformers_layers

FOLDER = pathlib.Path(__file__).parent / "fixtures"
WIDTH, LENGTH = 8, 70
OPTIONS = {
    "mamba": {"state_size": 3, "time_step_rank": 2, "use_bias": True},
    "mamba2": {"state_size": 3, "num_heads": 4, "head_dim": 4, "n_groups": 2, "chunk_size": 32},
    "kda": {"linear_num_heads": 2, "linear_head_dim": 6, "rms_norm_eps": 1e-5},
}


def both_passes(name):
    torch.manual_seed(0)
    layer = transformers_layers.build(name, WIDTH, **OPTIONS[name])
    with torch.no_grad():  # So that no zero or one hides a fault.
        for parameter in layer.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    x, d_y = torch.randn(2, 2, LENGTH, WIDTH)
    y = layer(x.requires_grad_())
    y.backward(d_y)
    arrays = {"x": x, "d_y": d_y, "y": y, "d_x": x.grad}
    for key, parameter in layer.named_parameters():
        arrays |= {f"weights/{key}": parameter, f"gradients/{key}": parameter.grad}
    return {key: array.detach().numpy() for key, array in arrays.items()}


def parameter_counts():
    """Of the published sizes, with dense MLPs."""
    nemotron = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
    configs = {
        "olmo_hybrid": transformers.OlmoHybridConfig(),
        "jamba": transformers.JambaConfig(num_experts=1, num_experts_per_tok=1),
        "nemotron_h": transformers.NemotronHConfig(hybrid_override_pattern=nemotron),
    }
    with torch.device("meta"):
        return {
            name: transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            for name, config in configs.items()
        }


if __name__ == "__main__":
    for name in OPTIONS:
        np.savez_compressed(FOLDER / f"{name}.npz", **both_passes(name))
    (FOLDER / "parameter_counts.json").write_text(json.dumps(parameter_counts(), indent=2) + "\n")
