"""The ops under plain `jit`, with the batch and the heads sharded over Auto or Explicit axes."""

import contextlib
import dataclasses
import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from hybrid_jax.checks import accuracy, cases, oracles, passes
from pallas_kernels import op_call
from tests.kernels import h100

COLLECTIVES = ("all-gather", "all-to-all", "collective-permute")

CASES = {
    "delta": cases.DeltaCase(2, 70, 4, 8, 8, "bfloat16", packed=True, group=2),
    "product": cases.ProductCase(2, 20, 2, 8, 8, "bfloat16"),
    "ssd_one_group": cases.DualCase(2, 70, 4, 8, 8, "bfloat16", group=4),
    "ssd_three_groups": cases.DualCase(2, 70, 6, 8, 8, "bfloat16", group=2),
    "selective": cases.SelectiveCase(2, 20, 8, 4, 1, "bfloat16", packed=True),
    "kda": cases.ChannelGateCase(2, 20, 2, 8, 8, "float32"),
    "dplr": cases.LowRankCase(2, 20, 2, 8, 8, "float32"),
    "diagonal": cases.DiagonalCase(2, 20, 2, 4, 1, "complex64"),
    "matrix": cases.MatrixCase(2, 20, 2, 4, 1, "float32", packed=True),
}
WITH_KERNELS = ("delta", "product", "ssd_one_group", "ssd_three_groups", "selective")


def create_mesh(devices, axis_types):
    """`axis_types` has a letter for the batch axis and one for the head axis."""
    types = tuple({"a": AxisType.Auto, "e": AxisType.Explicit}[letter] for letter in axis_types)
    return Mesh(np.reshape(devices, (2, 2)), ("batch", "heads"), axis_types=types)


def get_sharding(mesh, case, name):
    names = {"B": "batch", "H": "heads", "G": None if case.sizes["G"] % 2 else "heads"}
    return NamedSharding(mesh, P(*map(names.get, case.letters(name))))


def create_both_passes(case, **options):
    def run_op(segment_ids, **arrays):
        op = getattr(pk, case.op)
        o, state = op(**arrays, **case.options, segment_ids=segment_ids, **options)
        return {"o": o, "state": state}

    return functools.partial(passes.both_passes, run_op)


def partition_chunked_as_a_kernel():
    """No interpreter runs inside the compiler's callback, so `chunked` stands in for a kernel."""

    def run_choice(call, choice, arrays):
        function = functools.partial(call.function, choice=choice, **dict(call.options))
        return op_call.partitioning.run_on_auto_shards(function, call.signature, arrays)

    jax.clear_caches()
    return mock.patch.object(op_call, "_run_choice", run_choice)


def check_sharded_call(name, axis_types, options, has_context_mesh=True):
    case, mesh = CASES[name], create_mesh(jax.devices(), axis_types)
    arrays, ids = passes.on_device(case)
    arrays = {n: jax.device_put(x, get_sharding(mesh, case, n)) for n, x in arrays.items()}
    ids = jax.device_put(ids, NamedSharding(mesh, P("batch")))
    with contextlib.ExitStack() as stack:
        if has_context_mesh:
            stack.enter_context(jax.set_mesh(mesh))
        if "a" in axis_types and not options:
            stack.enter_context(partition_chunked_as_a_kernel())
        compiled = jax.jit(create_both_passes(case, **options)).lower(arrays, ids).compile()
        results = compiled(arrays, ids)
    errors = accuracy.relative_errors(results, oracles.expected(case))
    assert not case.past_limit(errors), errors
    assert not [x for x in COLLECTIVES if x in compiled.as_text()]
    for result_name, x in results.items():
        assert x.sharding.is_equivalent_to(get_sharding(mesh, case, result_name), x.ndim)


@pytest.mark.parametrize("name", CASES)
def test_xla_forms_run_on_explicit_shards(run_on_four_devices, name):
    run_on_four_devices(check_sharded_call, name, "ee", {}, name != "dplr")


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_the_callback_splits_auto_axes(run_on_four_devices, name):
    run_on_four_devices(check_sharded_call, name, "aa", {}, name != "product")


@pytest.mark.parametrize("axis_types", ["ea", "ae"])
def test_one_explicit_axis_beside_an_auto_axis(run_on_four_devices, axis_types):
    run_on_four_devices(check_sharded_call, "ssd_one_group", axis_types, {})


@pytest.mark.parametrize(
    ("implementation", "name", "axis_types"),
    [
        ("mosaic_tpu", "ssd_three_groups", "ee"),
        ("mosaic_tpu", "selective", "aa"),
        pytest.param("mosaic_tpu", "delta", "ee", marks=pytest.mark.thorough),
        pytest.param("mosaic_gpu", "delta", "ee", marks=pytest.mark.thorough),
        pytest.param("mosaic_gpu", "ssd_one_group", "aa", marks=pytest.mark.thorough),
    ],
)
def test_interpreted_kernels_take_sharded_arrays(
    run_on_four_devices, implementation, name, axis_types
):
    options = {"implementation": implementation, "interpret": True}
    run_on_four_devices(check_sharded_call, name, axis_types, options)


def check_sharded_vmap(axis_types):
    """The mapped axis is sharded, and `A` is shared along it."""
    case, mesh = CASES["ssd_one_group"], create_mesh(jax.devices(), axis_types)
    arrays, _ = passes.on_device(case)
    A = jax.device_put(arrays.pop("A"), get_sharding(mesh, case, "A"))
    arrays = {n: jax.device_put(x, get_sharding(mesh, case, n)) for n, x in arrays.items()}

    def run_row(arrays, A):
        results = create_both_passes(case)({n: x[None] for n, x in arrays.items()} | {"A": A}, None)
        return {name: x if name == "d_A" else x[0] for name, x in results.items()}

    with jax.set_mesh(mesh), partition_chunked_as_a_kernel():
        compiled = jax.jit(jax.vmap(run_row, (0, None))).lower(arrays, A).compile()
        results = jax.device_get(compiled(arrays, A))
    results["d_A"] = results["d_A"].sum(axis=0)
    assert not case.past_limit(accuracy.relative_errors(results, oracles.expected(case)))
    assert not [x for x in COLLECTIVES if x in compiled.as_text()]


@pytest.mark.parametrize("axis_types", ["aa", "ee"])
def test_vmap_over_a_sharded_axis(run_on_four_devices, axis_types):
    run_on_four_devices(check_sharded_vmap, axis_types)


def trace_sharded_kernel(case, mesh, implementation):
    names = (*case.arguments, "d_o")
    arrays = {
        n: jax.ShapeDtypeStruct(
            case.shape(n), case.dtype_of(n), sharding=get_sharding(mesh, case, n)
        )
        for n in names
    }
    return jax.jit(create_both_passes(case, implementation=implementation)).trace(arrays, None)


def compile_for_four_h100s(case, axis_types):
    mesh = create_mesh(h100.get_devices(4), axis_types)
    return trace_sharded_kernel(case, mesh, "mosaic_gpu").lower().compile().as_text()


@pytest.mark.compiles_kernels
@pytest.mark.skipif(not h100.has_cuda_plugin(), reason="JAX's CUDA plugin is not installed")
@pytest.mark.parametrize(
    ("name", "axis_types", "kernel_count"),
    [
        ("ssd_one_group", "aa", 2),
        ("selective", "ee", 2),
        pytest.param("delta", "aa", 3, marks=pytest.mark.thorough),
        pytest.param("delta", "ee", 3, marks=pytest.mark.thorough),
        pytest.param("ssd_one_group", "ee", 2, marks=pytest.mark.thorough),
        pytest.param("selective", "aa", 2, marks=pytest.mark.thorough),
    ],
)
def test_hopper_kernels_compile_for_each_shard_and_run_once(
    run_on_four_devices, name, axis_types, kernel_count
):
    case = dataclasses.replace(CASES[name], batch=14, length=128)
    hlo = run_on_four_devices(compile_for_four_h100s, case, axis_types)
    results = re.findall(r'= (.*) custom-call\(.*custom_call_target="mosaic_gpu', hlo)
    if axis_types == "aa" and jax.__version_info__ < (0, 12):
        # It numbers each lowered kernel, so XLA cannot merge the two forward passes.
        kernel_count += kernel_count - 1
    assert len(results) == kernel_count
    assert all("[7," in shapes and "[14," not in shapes for shapes in results), results
    assert not [x for x in COLLECTIVES if x in hlo]


def lower_for_four_tpus(name, axis_types):
    traced = trace_sharded_kernel(CASES[name], create_mesh(jax.devices(), axis_types), "mosaic_tpu")
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("axis_types", "call"), [("aa", "CustomSPMDPartitioning"), ("ee", "tpu_custom_call")]
)
def test_tpu_kernels_lower_with_sharded_arrays(run_on_four_devices, axis_types, call):
    assert call in run_on_four_devices(lower_for_four_tpus, "delta", axis_types)
