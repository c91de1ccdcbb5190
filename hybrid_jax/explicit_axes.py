"""Lets a module run on a mesh's Explicit axes, by making them Auto while it runs.

Explicit axes require a sharding for every ambiguous product and every new array. With Auto axes
the compiler infers them, also in a user's own mixer.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels import devices


def use_auto_axes[F: Callable[..., Any]](method: F) -> F:
    """Decorates a module's method whose arguments and results have a leading batch axis.

    The results are sharded along that axis as the first argument is, and along no other.
    """

    @functools.wraps(method)
    def run(module: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        mesh = devices.get_mesh((args, kwargs, module))
        if not mesh.explicit_axes:
            return method(module, *args, **kwargs)
        graph, state = nnx.split(module)
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {index: x for index, x in enumerate(leaves) if isinstance(x, jax.Array)}

        def run_method(state: nnx.State, arrays: dict[int, jax.Array]) -> tuple[Any, nnx.State]:
            args, kwargs = jax.tree.unflatten(
                tree, (arrays.get(n, x) for n, x in enumerate(leaves))
            )
            input_ids = {id(x) for x in jax.tree.leaves(state)}
            copy = nnx.merge(graph, state)
            results = method(copy, *args, **kwargs)
            return results, nnx.state(copy, lambda _, x: _get_value_id(x) not in input_ids)

        has_batch_axis = 0 in arrays and arrays[0].ndim > 1
        batch_spec = P(jax.typeof(arrays[0]).sharding.spec[0]) if has_batch_axis else P()
        shardings = NamedSharding(mesh, batch_spec), NamedSharding(mesh, P())
        with jax.sharding.use_abstract_mesh(mesh):
            results, updates = jax.sharding.auto_axes(
                run_method, axes=mesh.explicit_axes, out_sharding=shardings
            )(state, arrays)
        nnx.update(module, updates)  # Such as the counter of an `nnx.Dropout`.
        return results

    return cast(F, run)


def _get_value_id(leaf: Any) -> int:
    return id(jax.tree.leaves(leaf)[0])
