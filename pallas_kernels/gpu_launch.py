"""Launches a Mosaic GPU kernel, on the chip or in the interpreter."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.differentiation import forbid_differentiation
from pallas_kernels.manual_axes import vary_like

_INTERPRETER_LOCK = threading.Lock()


def launch(
    name: str,
    body: Callable[..., None],
    inputs: Any,
    outputs: Any,
    scratch: Mapping[str, Any],
    *,
    blocks: int,
    warpgroups: int,
    interpret: bool,
) -> Any:
    """Runs `body(block_index, inputs, outputs, **scratch)`. Inputs and outputs are pytrees."""
    flat_inputs, input_tree = jax.tree.flatten(forbid_differentiation(inputs))
    flat_outputs, output_tree = jax.tree.flatten(outputs)

    def kernel(*refs: Any, **scratch_refs: Any) -> None:
        input_refs = jax.tree.unflatten(input_tree, refs[: len(flat_inputs)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(flat_inputs) :])
        body(jax.lax.axis_index("block"), input_refs, output_refs, **scratch_refs)
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the stores that read it.

    call = plgpu.kernel(
        kernel,
        out_type=flat_outputs,
        scratch_types=scratch,
        # One axis, because only the first of a CUDA grid may pass 65,535.
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )
    if interpret and jax.sharding.get_abstract_mesh().manual_axes:
        results = _one_device_at_a_time(call, flat_inputs, flat_outputs)
    else:
        results = call(*flat_inputs)
    return jax.tree.unflatten(output_tree, vary_like(list(results), flat_inputs))


def _one_device_at_a_time(
    call: Callable[..., Any], inputs: list[Array], outputs: list[jax.ShapeDtypeStruct]
) -> Any:
    """The interpreter keeps one global state, which devices that run together corrupt."""
    compiled = jax.jit(call)

    def run_alone(*arrays: Array) -> Any:
        with _INTERPRETER_LOCK:
            return list(jax.device_get(compiled(*jax.device_get(arrays))))

    return jax.pure_callback(run_alone, outputs, *inputs, vmap_method="sequential")
