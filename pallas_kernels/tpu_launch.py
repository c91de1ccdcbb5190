"""Launches TPU kernels that carry a state along a row, on the grid (row, group, chunk)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels.differentiation import forbid_differentiation

type Ref = Any

SUBLANES, LANES = 8, 128

# TPU7x has 64 MiB of VMEM. The gap between budget and limit is for the compiler's own buffers.
VMEM_LIMIT_BYTES = 48 * 2**20
VMEM_BUDGET_BYTES = 32 * 2**20


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array in HBM, and the block of it that each grid step holds in VMEM."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    block: tuple[int | None, ...]
    block_index: Callable[[Array, Array, Array], tuple[Array | int, ...]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


def launch(
    kernel: Callable[..., None],
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...],
    *arrays: Any,
    name: str,
    grid: tuple[int, int, int],
    scratch: Sequence[Any] = (),
    flops_per_step: int,
    transcendentals_per_step: int,
    reverse: bool,
    interpret: bool,
) -> Any:
    """Runs a kernel over the chunks in order or in reverse. Operands come as pytrees."""

    def block_spec(operand: Operand) -> pl.BlockSpec:
        return pl.BlockSpec(
            operand.block,
            lambda row, group, step: operand.block_index(
                row, group, grid[2] - 1 - step if reverse else step
            ),
        )

    def result_type(operand: Operand) -> jax.ShapeDtypeStruct:
        varying = jax.typeof(jax.tree.leaves(arrays)[0]).manual_axis_type
        return jax.ShapeDtypeStruct(operand.shape, operand.dtype, manual_axis_type=varying)

    # Under vmap the interpreter fails to extend the semantics to the new grid axis.
    semantics = None if interpret else (pltpu.PARALLEL, pltpu.PARALLEL, pltpu.ARBITRARY)
    return pl.pallas_call(
        kernel,
        out_shape=jax.tree.map(result_type, outputs),
        grid=grid,
        in_specs=jax.tree.map(block_spec, inputs),
        out_specs=jax.tree.map(block_spec, outputs),
        scratch_shapes=scratch,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=semantics, vmem_limit_bytes=VMEM_LIMIT_BYTES
        ),
        cost_estimate=pl.CostEstimate(
            flops=math.prod(grid) * flops_per_step,
            transcendentals=math.prod(grid) * transcendentals_per_step,
            bytes_accessed=sum(x.nbytes for x in jax.tree.leaves((inputs, outputs))),
        ),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name=name,
    )(*forbid_differentiation(arrays))


def load_carry(first_ref: Ref | None, carry_ref: Ref) -> Array:
    """Reads what the last step left in an output block. A row starts from `first_ref`, or zero."""

    @pl.when(pl.program_id(2) == 0)
    def start_row() -> None:
        carry_ref[...] = jnp.zeros_like(carry_ref) if first_ref is None else first_ref[...]

    return carry_ref[...]


def differentiable(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Joins two passes into a function from (static options, inputs, state) to (outputs, state).

    Args:
      forward: takes those arguments and `save`, and also returns what it saved.
      backward: takes the options, the inputs, what was saved and the gradients of the results.
    """

    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def recurrence(options: Any, inputs: Any, state: Array) -> tuple[Array, Array]:
        outputs, state, _ = forward(options, inputs, state, save=False)
        return outputs, state

    def run_and_save(options: Any, inputs: Any, state: Array) -> tuple[tuple[Array, Array], Any]:
        outputs, state, saved = forward(options, inputs, state, save=True)
        return (outputs, state), (inputs, saved)

    def pull_back(options: Any, residuals: Any, cotangents: tuple[Array, Array]) -> Any:
        return backward(options, *residuals, *cotangents)

    recurrence.defvjp(run_and_save, pull_back)
    return recurrence


def round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


def padded(x: Array, shape: Sequence[int]) -> Array:
    """Appends zeros, which as tokens or as channels change nothing."""
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])
