"""Splits a module's arrays into parameters, buffers and random number state.

Parameters (`nnx.Param`) and buffers (every other variable or array) are stored in checkpoints,
and only parameters are trained. Random number state is not stored: it is derived from a key.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from hybrid_jax.options import ConfigError

ArrayTree = dict[Any, Any]

_STORED = nnx.Not(nnx.RngState)


def get_arrays(module: nnx.Module) -> ArrayTree:
    """Returns the parameters and buffers of `module` as a nested dictionary."""
    return nnx.to_pure_dict(nnx.state(module, _STORED))


def get_parameter_mask(module: nnx.Module) -> ArrayTree:
    """Returns a tree with the structure of `get_arrays`, which is true for each parameter."""
    state = nnx.to_flat_state(nnx.state(module, _STORED))
    return nnx.traversals.unflatten_mapping({path: isinstance(x, nnx.Param) for path, x in state})


def has_random_state(module: nnx.Module) -> bool:
    return bool(nnx.state(module, nnx.RngKey))


def merge_arrays[Module: nnx.Module](
    template: Module, arrays: ArrayTree, training_key: jax.Array | None = None
) -> Module:
    """Returns a copy of `template`, which may be abstract, that holds `arrays`.

    With `training_key`, dropout layers draw from that key. Without it, they are disabled.
    """
    keys, counts = nnx.state(template, nnx.RngKey), nnx.state(template, nnx.RngCount)
    indices = itertools.count()

    def derive_key(shape: jax.Array) -> jax.Array:
        root = jax.random.key(0) if training_key is None else training_key
        return jax.random.split(jax.random.fold_in(root, next(indices)), shape.shape)

    new_keys = jax.tree.map(derive_key, nnx.to_pure_dict(keys))
    new_counts = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), nnx.to_pure_dict(counts))
    module = nnx.merge(nnx.graphdef(template), arrays, new_keys, new_counts)
    if training_key is None:
        module.eval()
    return module


def check_arrays_unchanged[Module: nnx.Module](
    template: Module, call: Callable[[Module], Any]
) -> None:
    """Traces `call` in training mode, and raises if it assigns to a parameter or a buffer."""

    def trace(arrays: ArrayTree) -> None:
        module = merge_arrays(template, arrays, jax.random.key(0))
        before = nnx.traversals.flatten_mapping(get_arrays(module))
        call(module)
        for path, value in nnx.traversals.flatten_mapping(get_arrays(module)).items():
            if value is not before.get(path):
                raise ConfigError(
                    f"The forward pass assigns to {'.'.join(map(str, path))}, and training would "
                    "discard that value. Return values that change from `mix`, as its memory."
                )

    jax.eval_shape(trace, get_arrays(template))
