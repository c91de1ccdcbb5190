"""Builds the stack without weights, then places each as it is read."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hybrid_jax import memory, variables
from hybrid_jax.model import HybridLM, ModelConfig


def named(model: HybridLM) -> Iterable[tuple[str, Any]]:
    """Each parameter and buffer by its dotted path."""
    for path, array in nnx.traversals.flatten_mapping(variables.get_arrays(model)).items():
        yield _join_path(path), array


def assemble(
    config: ModelConfig,
    parameters: Iterable[tuple[str, np.ndarray]],
    mesh: Mesh | None,
    matrix_dtype: str,
) -> HybridLM:
    """Vectors and filters stay in float32: they are small, and set decay rates."""
    template = nnx.eval_shape(lambda: HybridLM(config, rngs=nnx.Rngs(0)))
    shapes = nnx.traversals.flatten_mapping(variables.get_arrays(template))
    paths = {_join_path(path): path for path in shapes}
    dtypes = {
        name: jnp.dtype(matrix_dtype) if _is_matrix(name) else shapes[path].dtype
        for name, path in paths.items()
    }
    byte_count = sum(shapes[path].size * dtypes[name].itemsize for name, path in paths.items())
    advice = "Give a mesh of more devices, or dtype='bfloat16'."
    memory.check_capacity("The model", byte_count / (mesh.size if mesh else 1), advice)
    arrays = {}
    for name, array in parameters:
        array = np.asarray(array.reshape(shapes[paths[name]].shape), dtypes[name], order="C")
        # Waiting keeps one tensor on the host at a time.
        placed = jax.device_put(array, _sharding(mesh, array.shape))
        arrays[paths[name]] = placed.block_until_ready()
    assert arrays.keys() == shapes.keys(), shapes.keys() - arrays.keys()
    return variables.merge_arrays(template, nnx.traversals.unflatten_mapping(arrays))


def _join_path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _is_matrix(name: str) -> bool:
    return name.endswith((".kernel", ".embedding")) and ".conv." not in name


def _sharding(mesh: Mesh | None, shape: tuple[int, ...]) -> NamedSharding | None:
    if mesh is None:
        return None
    divided = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    spec = P(*[None] * divided[-1], mesh.axis_names) if divided and len(shape) > 1 else P()
    # The stack leaves the placement of its activations to the compiler, so the axes are automatic.
    return NamedSharding(Mesh(mesh.devices, mesh.axis_names), spec)
