"""Runs a function on each shard of its batch and heads, with no gather.

The compiler cannot partition a Pallas kernel. On Explicit mesh axes the arrays' types say how they
are sharded, and `shard_map` applies. On Auto axes only the compiler knows, and it calls back
through `custom_partitioning`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels import devices
from pallas_kernels.differentiation import forbid_differentiation
from pallas_kernels.manual_axes import is_tracking_variance, vary_like

type Arrays = tuple[Any, ...]
type Function = Callable[[Arrays], Arrays]
type MeshAxes = Mapping[str, tuple[str, ...]]  # For each axis letter, the mesh axes that split it.
type ShardFunction = Callable[[MeshAxes, Arrays], Arrays]

_VMAP_LETTERS = "abcdefgh"  # For the axes that `vmap` adds, which may be split as B is.


class Signature(NamedTuple):
    """The letters of the leading axes of each array argument and result.

    B is the batch, H the heads, and G the groups of heads that share an argument. No other axis is
    ever split. An argument may be `None`.
    """

    arguments: tuple[str, ...]
    results: tuple[str, ...]


def run_on_explicit_shards(function: Function, signature: Signature, arrays: Arrays) -> Arrays:
    """`function(arrays)`, with the mesh's Explicit axes manual. Other split axes are gathered."""
    mesh = devices.get_mesh(arrays)
    if not mesh.explicit_axes:
        return function(arrays)
    mesh_axes = _get_mesh_axes(signature, jax.tree.map(jax.typeof, arrays), mesh)
    argument_specs, result_specs = _get_specs(signature, mesh_axes)
    sharded = jax.shard_map(
        lambda arrays: function(_select_groups(signature, mesh_axes, arrays)),
        in_specs=(argument_specs,),
        out_specs=result_specs,
        # The default is every axis, less one that `vmap` has taken.
        axis_names=set() if mesh.are_all_axes_explicit else set(mesh.explicit_axes),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return sharded(tuple(map(jax.reshard, arrays, argument_specs)))


def run_on_auto_shards(
    function: Function, signature: Signature, arrays: Arrays, *, has_callbacks: bool = False
) -> Arrays:
    """`function(arrays)`, split as the compiler shards the arrays over the mesh's Auto axes.

    The compiler's callback supports neither a partly manual mesh nor host callbacks, which the
    interpreters make. There the arrays are resharded by convention.
    """
    mesh = devices.get_mesh(arrays)
    # Arrays have no mesh in their types if only `jit`'s `in_shardings` places them.
    may_be_sharded = jax.device_count() > 1 if mesh.empty else mesh.auto_axes and mesh.size > 1
    if mesh.auto_axes and (has_callbacks or mesh.manual_axes):
        return _transform_both_passes(_partition_by_convention, function, signature, arrays)
    if may_be_sharded and not has_callbacks:
        return _transform_both_passes(_partition_by_callback, function, signature, arrays)
    return function(arrays)


def run_with_vmap_in_batch(function: Function, signature: Signature, arrays: Arrays) -> Arrays:
    """`function(arrays)`, with any axis of `vmap` merged into B, the first axis of each array."""
    return _transform_both_passes(_merge_vmap_into_batch, function, signature, arrays)


def _transform_both_passes(
    transform: Callable[[ShardFunction, Signature], Function],
    function: Function,
    signature: Signature,
    arrays: Arrays,
) -> Arrays:
    """For a transform that has no derivative, and changes the shapes that `function` sees.

    A kernel's residuals depend on those shapes, so they cannot pass from one transformed call to
    another. The backward call finds them again, and XLA merges that with the identical forward one.
    """

    def run_forward(mesh_axes: MeshAxes, arrays: Arrays) -> Arrays:
        return function(_select_groups(signature, mesh_axes, arrays))

    def run_vjp_forward(mesh_axes: MeshAxes, arrays: Arrays) -> Arrays:
        return jax.vjp(functools.partial(run_forward, mesh_axes), arrays)[0]

    def run_backward(mesh_axes: MeshAxes, operands: Arrays) -> Arrays:
        count = len(signature.arguments)
        _, pullback = jax.vjp(functools.partial(run_forward, mesh_axes), operands[:count])
        (gradients,) = pullback(operands[count:])
        return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, gradients)

    backward_signature = Signature(signature.arguments + signature.results, signature.arguments)
    transformed = jax.custom_vjp(transform(run_forward, signature))
    transformed.defvjp(
        lambda arrays: (transform(run_vjp_forward, signature)(arrays), arrays),
        lambda arrays, cotangents: (
            transform(run_backward, backward_signature)(arrays + cotangents),
        ),
    )
    return transformed(vary_like(arrays, arrays))


def _run_shard(
    function: ShardFunction, signature: Signature, mesh_axes: MeshAxes, arrays: Arrays
) -> Arrays:
    """Sums the results that lack a split axis, as the gradients of shared arguments do."""

    def sum_over_shards(x: Array | None, letters: str) -> Array | None:
        names = {name for axes in mesh_axes.values() for name in axes}
        names -= {name for letter in letters for name in mesh_axes.get(letter, ())}
        return jax.lax.psum(x, tuple(sorted(names))) if names and x is not None else x

    results = function(mesh_axes, vary_like(arrays, arrays))
    return tuple(map(sum_over_shards, results, signature.results))


def _partition_by_convention(function: ShardFunction, signature: Signature) -> Function:
    def call(arrays: Arrays) -> Arrays:
        mesh = devices.get_mesh(arrays)
        mesh_axes = _guess_mesh_axes(signature, arrays, mesh)
        argument_specs, result_specs = _get_specs(signature, mesh_axes)
        sharded = jax.shard_map(
            functools.partial(_run_shard, function, signature, mesh_axes),
            in_specs=(argument_specs,),
            out_specs=result_specs,
            axis_names=set(mesh.auto_axes),
            check_vma=is_tracking_variance(),
        )
        with jax.sharding.use_abstract_mesh(mesh):
            return sharded(arrays)

    return call


def _partition_by_callback(function: ShardFunction, signature: Signature) -> Function:
    def partition(mesh: Any, argument_types: Any, result_types: Arrays) -> Any:
        (types,) = argument_types
        mesh_axes = _get_mesh_axes(signature, types, mesh)
        argument_shardings, result_shardings = (
            tuple(
                None if x is None else NamedSharding(mesh, spec)
                for x, spec in zip(*side, strict=True)
            )
            for side in zip((types, result_types), _get_specs(signature, mesh_axes), strict=True)
        )
        run_shard = functools.partial(_run_shard, function, signature, mesh_axes)
        return mesh, run_shard, result_shardings, (argument_shardings,)

    @custom_vmap
    def call(arrays: Arrays) -> Arrays:
        run_whole = jax.jit(functools.partial(function, {}))
        rule, unsplit = _get_sharding_rule(signature, arrays, run_whole.eval_shape(arrays))
        partitioned = custom_partitioning(lambda arrays: run_whole(arrays))
        partitioned.def_partition(partition, sharding_rule=rule, need_replication_factors=unsplit)
        return partitioned(arrays)

    @call.def_vmap
    def _(axis_size: int, is_batched: list[Arrays], arrays: Arrays) -> tuple[Arrays, Arrays]:
        letter = next(x for x in _VMAP_LETTERS if x not in signature.arguments[0])
        arrays = _broadcast_unbatched(axis_size, is_batched[0], arrays)
        results = _partition_by_callback(
            lambda mesh_axes, arrays: jax.vmap(functools.partial(function, mesh_axes))(arrays),
            Signature(*(tuple(letter + letters for letters in side) for side in signature)),
        )(arrays)
        return results, jax.tree.map(lambda _: True, results)

    return lambda arrays: call(forbid_differentiation(arrays))


def _merge_vmap_into_batch(function: ShardFunction, signature: Signature) -> Function:
    @custom_vmap
    def call(arrays: Arrays) -> Arrays:
        return function({}, arrays)

    @call.def_vmap
    def _(axis_size: int, is_batched: list[Arrays], arrays: Arrays) -> tuple[Arrays, Arrays]:
        arrays = _broadcast_unbatched(axis_size, is_batched[0], arrays)
        results = call(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), arrays))
        results = jax.tree.map(lambda x: x.reshape(axis_size, -1, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return call


def _broadcast_unbatched(axis_size: int, is_batched: Arrays, arrays: Arrays) -> Arrays:
    return jax.tree.map(
        lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (axis_size, *x.shape)),
        arrays,
        is_batched,
    )


def get_axis_sizes(signature: Signature, arrays: Arrays) -> dict[str, int]:
    return {
        letter: size
        for x, letters in zip(arrays, signature.arguments, strict=True)
        if x is not None
        for letter, size in zip(letters, x.shape, strict=False)
    }


def _get_mesh_axes(signature: Signature, types: Arrays, mesh: Any) -> MeshAxes:
    """For each letter, the mesh axes of the first argument that is split evenly along it."""
    sizes, mesh_axes = get_axis_sizes(signature, types), dict[str, tuple[str, ...]]()
    for x, letters in zip(types, signature.arguments, strict=True):
        for letter, entry in zip(letters, () if x is None else x.sharding.spec, strict=False):
            letter = "H" if letter == "G" else letter
            names = (entry,) if isinstance(entry, str) else tuple(entry or ())
            is_unused = not any(name in axes for axes in mesh_axes.values() for name in names)
            is_even = sizes[letter] % _count_shards(mesh, names) == 0
            if names and letter in f"BH{_VMAP_LETTERS}" and is_unused and is_even:
                mesh_axes.setdefault(letter, names)
    return _add_group_axes(mesh_axes, sizes, mesh)


def _guess_mesh_axes(signature: Signature, arrays: Arrays, mesh: Any) -> MeshAxes:
    """By convention, the last of several mesh axes splits heads, and the others the batch."""
    sizes, mesh_axes = get_axis_sizes(signature, arrays), dict[str, tuple[str, ...]]()
    for name in mesh.auto_axes:
        for letter in "HB" if name in mesh.axis_names[1:][-1:] else "BH":
            names = (*mesh_axes.get(letter, ()), name)
            if sizes[letter] % _count_shards(mesh, names) == 0:
                mesh_axes[letter] = names
                break
    return _add_group_axes(mesh_axes, sizes, mesh)


def _add_group_axes(mesh_axes: MeshAxes, sizes: Mapping[str, int], mesh: Any) -> MeshAxes:
    """Groups are split with their heads, if they divide evenly."""
    head_axes = mesh_axes.get("H", ())
    if "G" in sizes and sizes["G"] % _count_shards(mesh, head_axes) == 0:
        return {**mesh_axes, "G": head_axes}
    return mesh_axes


def _count_shards(mesh: Any, names: Sequence[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _get_specs(signature: Signature, mesh_axes: MeshAxes) -> list[tuple[P, ...]]:
    """Of the arguments, and of the results."""
    return [
        tuple(P(*(mesh_axes.get(letter) or None for letter in letters)) for letters in side)
        for side in signature
    ]


def _select_groups(signature: Signature, mesh_axes: MeshAxes, arrays: Arrays) -> Arrays:
    """Where heads are split and their groups are not, takes the group of each local head."""
    sizes = get_axis_sizes(signature, arrays)
    if "H" not in mesh_axes or "G" in mesh_axes or sizes.get("G", 1) == 1:
        return arrays
    heads = jax.lax.axis_index(mesh_axes["H"]) * sizes["H"] + jnp.arange(sizes["H"])
    groups = heads * sizes["G"] // (jax.lax.axis_size(mesh_axes["H"]) * sizes["H"])
    return tuple(
        jnp.take(x, groups, axis=letters.index("G"), mode="clip") if "G" in letters else x
        for x, letters in zip(arrays, signature.arguments, strict=True)
    )


def _get_sharding_rule(
    signature: Signature, arrays: Arrays, results: Arrays
) -> tuple[str, tuple[str, ...]]:
    """In Shardy's einsum notation, and its factors that are never split."""
    sizes = get_axis_sizes(signature, arrays)
    factors = {letter: letter for letter in f"BH{_VMAP_LETTERS}"}
    factors["G"] = "H" if sizes.get("G") == sizes["H"] else "G"
    unsplit: list[str] = []

    def get_factor(letter: str) -> str:
        if letter not in factors:
            unsplit.append(f"unsplit{len(unsplit)}")
        return factors.get(letter) or unsplit[-1]

    sides = (
        ", ".join(
            " ".join(map(get_factor, letters.ljust(x.ndim)))
            for x, letters in zip(values, side, strict=True)
            if x is not None
        )
        for values, side in zip((arrays, results), signature, strict=True)
    )
    return " -> ".join(sides), tuple(unsplit)
