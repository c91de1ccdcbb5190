"""The forward and backward kernels: each walks a row's chunks with one state held in VMEM."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.selective.mosaic_tpu.chunk import Carry, Chunk, Inputs, RowGradients, Rows
from pallas_kernels.selective.mosaic_tpu.grid import Grid
from pallas_kernels.tpu_launch import Operand, Ref, launch, load_carry

# Multiplications and additions for each token, channel and state.
_ADVANCE_FLOPS, _READ_FLOPS, _GRADIENT_FLOPS = 4, 2, 15


class Options(NamedTuple):
    """Everything about a call that is known while tracing."""

    grid: Grid
    interpret: bool


def forward(
    options: Options, inputs: Inputs[Array], initial_state: Array, *, save: bool
) -> tuple[Array, Array, Array | None]:
    """Returns the outputs, the final state, and if asked the state that enters each chunk."""
    grid = options.grid
    operands = _input_operands(grid, inputs)
    return launch(
        _forward_kernel,
        (operands, grid.state()),
        (operands.x, grid.state(), grid.saved_states() if save else None),
        inputs,
        initial_state,
        name="selective_scan_forward",
        grid=grid.shape,
        scratch=(_rows_scratch(grid, inputs), _row_per_token(grid)),
        flops_per_step=(_ADVANCE_FLOPS + _READ_FLOPS) * grid.updates_per_step,
        transcendentals_per_step=grid.updates_per_step,
        reverse=False,
        interpret=options.interpret,
    )


def backward(
    options: Options, inputs: Inputs[Array], saved_states: Array, d_y: Array, d_final_state: Array
) -> tuple[Inputs[Array], Array]:
    """Returns the gradients of the inputs and of the initial state."""
    grid = options.grid
    operands, parts = _input_operands(grid, inputs), grid.column_gradients()
    history = pltpu.VMEM((grid.chunk_length, grid.state_size, grid.width), jnp.float32)
    d, d_initial_state = launch(
        _backward_kernel,
        (operands, grid.saved_states(), operands.x, grid.state()),
        (operands._replace(A=grid.state(), B=parts, C=parts, resets=None), grid.state()),
        inputs,
        saved_states,
        d_y,
        d_final_state,
        name="selective_scan_backward",
        grid=grid.shape,
        scratch=(_rows_scratch(grid, inputs), RowGradients(*[_row_per_token(grid)] * 3), history),
        flops_per_step=(_ADVANCE_FLOPS + _GRADIENT_FLOPS) * grid.updates_per_step,
        transcendentals_per_step=2 * grid.updates_per_step,
        reverse=True,
        interpret=options.interpret,
    )
    # Rows share A, and groups of channels share B and C.
    return d._replace(A=d.A.sum(axis=0), B=d.B.sum(axis=1), C=d.C.sum(axis=1)), d_initial_state


def _forward_kernel(
    refs: Inputs[Ref],
    initial_state_ref: Ref,
    y_ref: Ref,
    state_ref: Ref,
    saved_state_ref: Ref | None,
    row_refs: Rows[Ref],
    float32_y_ref: Ref,
) -> None:
    state = load_carry(initial_state_ref, state_ref)
    if saved_state_ref is not None:
        saved_state_ref[...] = state
    state_ref[...] = Chunk(refs, row_refs).forward(state, float32_y_ref)
    y_ref[...] = float32_y_ref[...].astype(y_ref.dtype)


def _backward_kernel(
    refs: Inputs[Ref],
    saved_state_ref: Ref,
    d_y_ref: Ref,
    d_final_state_ref: Ref,
    d_refs: Inputs[Ref],
    d_state_ref: Ref,
    row_refs: Rows[Ref],
    d_row_refs: RowGradients[Ref],
    history_ref: Ref,
) -> None:
    chunk = Chunk(refs, row_refs)
    d_row_refs.y[...] = d_y_ref[...].astype(jnp.float32)
    carry = Carry(
        state=chunk.replay(saved_state_ref[...], history_ref),
        d_state=load_carry(d_final_state_ref, d_state_ref),
        d_A=load_carry(None, d_refs.A),
        d_B=jnp.zeros_like(d_refs.B),
        d_C=jnp.zeros_like(d_refs.C),
    )
    carry = chunk.backward(carry, history_ref, d_row_refs)
    _, d_state_ref[...], d_refs.A[...], d_refs.B[...], d_refs.C[...] = carry

    d_u = d_row_refs.u[...]
    d_refs.x[...] = (d_u * row_refs.dt[...]).astype(d_refs.x.dtype)
    d_dt = d_row_refs.dt[...] + d_u * refs.x[...].astype(jnp.float32)
    d_refs.dt[...] = d_dt.astype(d_refs.dt.dtype)


def _input_operands(grid: Grid, inputs: Inputs[Array]) -> Inputs[Operand]:
    return Inputs(
        x=grid.tokens(inputs.x.dtype),
        dt=grid.tokens(inputs.dt.dtype),
        A=grid.rates(),
        B=grid.columns(grid.state_size),
        C=grid.columns(grid.state_size),
        resets=None if inputs.resets is None else grid.columns(1),
    )


def _row_per_token(grid: Grid) -> Any:
    return pltpu.VMEM((grid.chunk_length, grid.width), jnp.float32)


def _rows_scratch(grid: Grid, inputs: Inputs[Array]) -> Rows[Any]:
    rows = _row_per_token(grid)
    return Rows(rows, rows, None if inputs.resets is None else rows)
