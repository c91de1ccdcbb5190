"""Lowers a training step of the 7B Olmo Hybrid for 256 TPU chips, and adds up a chip's memory.

It needs no TPU, and compiles and runs nothing.
"""

import collections
import re
from collections.abc import Sequence

import jax
from absl import app, flags
from flax import nnx

from hybrid_jax import HybridLM, ModelConfig, mixers, patterns
from hybrid_jax.training import program, sharding

_DEPTH = flags.DEFINE_integer("depth", 32, "Blocks.", lower_bound=4)
_MESH = {"ensemble": 1, "data": 2, "fsdp": 64, "sequence": 1, "tensor": 2}
_BATCH, _LENGTH, _CHIP = 256, 4096, "TPU v5"


def _model() -> ModelConfig:
    config = patterns.olmo_hybrid(
        3840, _DEPTH.value, heads=30, vocab_size=100_352, dtype="bfloat16"
    )
    return config.override("layers.attention.qk_norm_epsilon", 1e-6)


def _memory(step: program.Program) -> dict[str, float]:
    """In bytes. The last two items are estimates, and the compiler's own scratch is left out."""
    model, state = step.model, step.abstract_state(1)
    tokens = _BATCH * _LENGTH / (_MESH["data"] * _MESH["fsdp"] * _MESH["sequence"])
    block = sum(x.size for x in jax.tree.leaves(state.parameters["blocks"][0])) / _MESH["tensor"]
    delta = model.layers[0]
    assert isinstance(delta, mixers.GatedDeltaNetConfig)
    shapes, hidden = delta.head_shapes(model.width), model.width * model.blocks[0].mlp_expansion
    # Residuals and norms; q, k and v around the convolution; the output and its gate; the MLP.
    features = 6 * model.width + 3 * (2 * shapes.keys + shapes.values) + 4 * shapes.values
    features += round(4 * hidden / _MESH["tensor"])
    return {
        "Parameters": (parameters := program.device_bytes(state.parameters)),
        "Gradients": parameters,
        "Adam's moments": program.device_bytes(state.optimizer),
        "One gathered block, and its gradient": 2 * 4 * block,
        "The gathered embedding and output map, and their gradients": 4
        * 4
        * model.vocab_size
        * model.width,
        "Each block's input": 4 * tokens * model.width * len(model.layers),
        "One block's activations, as if all were float32": 4 * tokens * features,
        "Logits, and their gradient": 2 * 4 * tokens * model.vocab_size,
    }


def main(_: Sequence[str]) -> None:
    chip = jax.sharding.AbstractDevice(device_kind=_CHIP, num_cores=2, platform="tpu")
    mesh = jax.sharding.AbstractMesh(
        tuple(_MESH[name] for name in sharding.AXES), sharding.AXES, abstract_device=chip
    )
    step = program.Program(_model(), 1.0, 0.95, mesh, "mosaic_tpu", serial=False)
    count = nnx.eval_shape(lambda: HybridLM(step.model, rngs=nnx.Rngs(0))).parameter_count()
    print(f"{count:,} parameters; {_BATCH} rows of {_LENGTH:,} tokens; mesh {_MESH}")
    for name, traced in zip(
        ("Gradients", "Update"), step.traced_step(1, _BATCH, _LENGTH), strict=True
    ):
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        found = re.findall(r"all_gather|reduce_scatter|all_reduce|@tpu_custom_call", text)
        counts = dict(collections.Counter(found))
        print(f"{name}: lowered to {len(text.splitlines()):,} lines, with {counts}")
    memory = _memory(step)
    print("\n| On each chip | GB |\n|---|---|")
    for name, size in (memory | {"In all": sum(memory.values())}).items():
        print(f"| {name} | {size / 1e9:.2f} |")


if __name__ == "__main__":
    app.run(main)
