"""Joins the kernels into one differentiable function, with the small XLA work around them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.selective.mosaic_gpu import backward, forward, pieces
from pallas_kernels.selective.mosaic_gpu.plan import CHUNK, Plan
from pallas_kernels.selective.mosaic_gpu.recurrence import LOG2_E, Operands
from pallas_kernels.selective.mosaic_gpu.registers import CHANNELS, PATCH_AXES, STATES
from pallas_kernels.xla.layouts import state_or_zeros


class _Residuals(NamedTuple):
    operands: Operands
    rates: Array
    checkpoints: Array | None
    piece_decays: Array | None


def selective_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    resets: Array | None,
    initial_state: Array | None,
    *,
    interpret: bool,
) -> tuple[Array, Array]:
    """Takes arguments that the public op has validated, with segments folded into `resets`."""
    batch, length, channels = x.shape
    state_size = A.shape[1]
    bands, layers = pl.cdiv(channels, CHANNELS), pl.cdiv(state_size, STATES)
    chunks = max(pl.cdiv(length, CHUNK), 1)
    may_overhang = bands > 1 and chunks > 1
    piece_chunks = pieces.chunks_in_each(batch * bands * layers, chunks)
    plan = Plan(batch, length if may_overhang else chunks * CHUNK, bands, piece_chunks, interpret)

    # Zeros pad every axis: such a token leaves the state alone, and such a state stays zero.
    wide, deep = bands * CHANNELS, layers * STATES
    state = state_or_zeros(initial_state, (batch, *A.shape), x)
    x, dt = (_pad_to(array, plan.length, wide) for array in (x, dt))
    A, state = (_pad_to(array, wide, deep) for array in (A, state))
    B, C = (_pad_to(array, plan.length, deep) for array in (B, C))
    if resets is not None:
        resets = _pad_to(jnp.repeat(resets[..., None], STATES, axis=2), plan.length, STATES)

    def scan_layer(A: Array, B: Array, C: Array, state: Array) -> tuple[Array, Array]:
        operands = Operands(x, dt, B, C, resets, d_y=None)
        y, state = _run(plan, operands, _to_patches(A), _to_patches(state))
        return y, _from_patches(state)

    if layers == 1:
        y, state = scan_layer(A, B, C, state)
    else:  # States never mix, so each 16 have blocks of their own, and a share of y.
        layered = (array.reshape(*array.shape[:-1], layers, STATES) for array in (A, B, C, state))
        shares, state = jax.vmap(scan_layer, in_axes=-2, out_axes=(0, -2))(*layered)
        y, state = shares.sum(0), state.reshape(batch, wide, deep)
    return y[:, :length, :channels], state[:, :channels, :state_size]


def _pad_to(x: Array, *last_sizes: int) -> Array:
    sizes = (*x.shape[: -len(last_sizes)], *last_sizes)
    widths = [(0, new - old) for old, new in zip(x.shape, sizes, strict=True)]
    return x if sizes == x.shape else jnp.pad(x, widths)


def _to_patches(x: Array) -> Array:
    """From `[...,D,16]` to `[...,bands,G,S,P,L]`."""
    leading = x.shape[:-2]
    return x.reshape(*leading, -1, CHANNELS, STATES).mT.reshape(*leading, -1, *PATCH_AXES)


def _from_patches(x: Array) -> Array:
    return x.reshape(len(x), -1, STATES, CHANNELS).mT.reshape(len(x), -1, STATES)


def _forward(
    plan: Plan, operands: Operands, A: Array, state: Array, *, keep_states: bool = True
) -> tuple[tuple[Array, Array], _Residuals]:
    rates = A * LOG2_E
    decays = pieces.decays(plan, operands, rates)
    entering = pieces.starts(plan, operands, rates, decays, state, reverse=False)
    y, leaving, kept = forward.outputs(plan, operands, rates, entering, keep_states=keep_states)
    return (y, leaving[:, -1]), _Residuals(operands, rates, kept, decays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(plan: Plan, operands: Operands, A: Array, state: Array) -> tuple[Array, Array]:
    return _forward(plan, operands, A, state, keep_states=False)[0]


def _pull_back(
    plan: Plan, residuals: _Residuals, cotangents: tuple[Array, Array]
) -> tuple[Operands, Array, Array]:
    operands, rates, checkpoints, decays = residuals
    assert checkpoints is not None
    d_y, d_state = cotangents
    operands = operands._replace(d_y=d_y)
    d_leaving = pieces.starts(plan, operands, rates, decays, d_state, reverse=True)
    per_token, d_A, d_entering = backward.gradients(plan, operands, rates, checkpoints, d_leaving)
    d_B, d_C = jnp.split(per_token.d_BC[:, :, : plan.length].sum(1), 2, axis=-1)
    d_operands = Operands(per_token.d_x, per_token.d_dt, d_B, d_C, None, None)
    return d_operands, d_A.sum((0, 1)), d_entering[:, 0]


_run.defvjp(_forward, _pull_back)
