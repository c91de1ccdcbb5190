"""Which mesh axes split each array."""

from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from hybrid_jax import layers, parallel, variables
from hybrid_jax.model import HybridLM

ENSEMBLE, DATA, FSDP, SEQUENCE, TENSOR = AXES = "ensemble", "data", "fsdp", "sequence", "tensor"

# From logical axes to mesh axes.
RULES: dict[str, Any] = {
    "member": ENSEMBLE,
    "batch": (DATA, FSDP),
    "time": SEQUENCE,
    "stored": FSDP,  # Gathered for one block at a time.
    "features": TENSOR,  # Of a projection's output, or the input of the one that follows; heads.
}

MEMBERS, EXAMPLES = P(RULES["member"]), P(RULES["member"], RULES["batch"])


def layer_axes(mesh: Mesh | AbstractMesh) -> parallel.Axes:
    used = (RULES[name] if mesh.shape[RULES[name]] > 1 else None for name in parallel.Axes._fields)
    return parallel.Axes(*used)


def splits_model(mesh: Mesh | AbstractMesh) -> bool:
    return any(mesh.shape[name] > 1 for name in (FSDP, SEQUENCE, TENSOR))


def parameter_specs(model: HybridLM, mesh: Mesh | AbstractMesh) -> dict[str, Any]:
    """For an ensemble. An axis that its devices do not divide stays whole, as do vectors."""
    logical: dict[tuple[Any, ...], tuple[str | None, ...]] = {}
    for path, layer in nnx.iter_graph(model):
        if isinstance(layer, layers.Linear) and path[0] == "blocks":
            order = -1 if layer.closing else 1
            logical[*path, "kernel"] = ("stored", "features")[::order]
    logical["embedding", "embedding"], logical["head", "kernel"] = (None, "stored"), ("stored",)

    def spec(path: tuple[Any, ...], parameter: Any) -> P:
        pairs = zip(logical.get(path, ()), parameter.shape, strict=False)
        axes = (x and (RULES[x] if size % mesh.shape[RULES[x]] == 0 else None) for x, size in pairs)
        return P(*MEMBERS, *axes)

    arrays = nnx.traversals.flatten_mapping(variables.get_arrays(model))
    return nnx.traversals.unflatten_mapping({path: spec(path, x) for path, x in arrays.items()})


def gathered(parameters: Any, specs: Any) -> Any:
    """One member's parameters, no longer split for storage."""

    def whole(x: jax.Array, spec: P) -> jax.Array:
        stored = RULES["stored"]
        return parallel.joined(x, stored, list(spec).index(stored) - 1) if stored in spec else x

    return jax.tree.map(whole, parameters, specs)


def summed(gradients: Any, specs: Any) -> Any:
    """Over the devices that hold the same part of a parameter."""
    return jax.tree.map(
        lambda x, spec: jax.lax.psum(x, [name for name in AXES if name not in spec]),
        gradients,
        specs,
    )
