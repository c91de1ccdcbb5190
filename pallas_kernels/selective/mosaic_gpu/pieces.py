"""Splits long rows into pieces that run side by side, exactly.

A piece acts on its state as h -> M h + E, and on the state's gradient as dh -> M dh + F, entry by
entry. M follows from the sum of the piece's steps. Scans from zero find E and F for all pieces at
once, and XLA chains them, which gives each piece the state, or the gradient, to start from.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.mosaic_gpu.pieces import MULTIPROCESSORS
from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref
from pallas_kernels.selective.mosaic_gpu import chunks, forward, recurrence, registers
from pallas_kernels.selective.mosaic_gpu.plan import CHUNK, Block, Plan, launch
from pallas_kernels.selective.mosaic_gpu.recurrence import Operands
from pallas_kernels.selective.mosaic_gpu.registers import CHANNEL_AXES, PATCH_AXES, PATCHES
from pallas_kernels.xla.layouts import pad_time

# `vmap` hides its axis from the op. Ensembles fill the chip with short rows, so those stay whole.
_MIN_ROW = 1024 // CHUNK
_MIN_PIECE = 128 // CHUNK

# Estimates from the machine code, beside the cost of one chunk in both passes.
_SUMMARY_COST = 0.5
_BLOCK_COST = 2.0  # To begin and to end.
_LEAST_LOAD = 1.4  # A block alone on its multiprocessor cannot hide its own waits.


def chunks_in_each(blocks: int, row_chunks: int) -> int:
    """The length of piece that makes the scans shortest, when whole rows take `blocks` blocks."""

    def cost(pieces: int) -> float:
        load = max(pl.cdiv(blocks * pieces, MULTIPROCESSORS), _LEAST_LOAD)
        each_block = pl.cdiv(row_chunks, pieces) + _BLOCK_COST
        return load * each_block * (1 + _SUMMARY_COST * (pieces > 1))

    most = 1 if row_chunks < _MIN_ROW else min(row_chunks // _MIN_PIECE, 2 * MULTIPROCESSORS)
    return pl.cdiv(row_chunks, min(range(1, most + 1), key=cost))


def decays(plan: Plan, operands: Operands, rates: Array) -> Array | None:
    """M of every piece, if there are several."""
    if plan.pieces == 1:
        return None

    def total(x: Array, *axes: int) -> Array:
        x = pad_time(x, plan.pieces * plan.piece_chunks * CHUNK)
        return x.reshape(plan.rows, plan.pieces, -1, *axes).sum(2, dtype=jnp.float32)

    exponent = total(operands.dt, plan.bands, 1, 1, *CHANNEL_AXES) * rates[None, None]
    if operands.resets is not None:
        exponent += total(operands.resets[..., 0], 1, 1, 1, 1, 1)
    return jnp.exp2(exponent)


def starts(
    plan: Plan,
    operands: Operands,
    rates: Array,
    decays: Array | None,
    start: Array,
    *,
    reverse: bool,
) -> Array:
    """The state that reaches each piece from a row's `start`; in reverse, the gradient."""
    if decays is None:
        return start[:, None]
    operands = operands.only(*(("dt", "C", "resets", "d_y") if reverse else recurrence.TO_ADVANCE))
    offsets = launch(
        plan,
        "reverse_summary" if reverse else "summary",
        functools.partial(_summary_kernel, reverse=reverse),
        (operands, rates),
        plan.states_type,
        {"loads": chunks.scratch(forward.STAGES, operands)},
    )
    if reverse:
        return _chain(decays[:, ::-1], offsets[:, ::-1], start)[:, ::-1]
    return _chain(decays, offsets, start)


def _chain(decays: Array, offsets: Array, start: Array) -> Array:
    def compose(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        return then[0] * first[0], then[0] * first[1] + then[1]

    # The start is a piece of its own, in front. Nothing follows the last piece.
    offsets = jnp.concatenate([start[:, None], offsets[:, :-1]], axis=1)
    return jax.lax.associative_scan(compose, (jnp.roll(decays, 1, axis=1), offsets), axis=1)[1]


def _summary_kernel(
    block: Block,
    inputs: tuple[Operands, Ref],
    offsets: Ref,
    *,
    loads: tuple[Ref, list[Ref]],
    reverse: bool,
) -> None:
    operands, rates_gmem = inputs
    rates = block.load_state(rates_gmem.at[block.band])

    def run_chunk(carried: Array, _: Array, loaded: Operands) -> Array:
        for token in chunks.read(block, loaded, 0, CHUNK)[:: -1 if reverse else 1]:
            decay = recurrence.decay(token, rates)
            if reverse:
                carried = decay * recurrence.add_output_gradient(carried, token)
            else:
                carried = recurrence.advance(carried, token, decay)
        return carried

    zeros = registers.zeros(PATCH_AXES, PATCHES)
    total = chunks.scan(block, run_chunk, zeros, loads, operands, reverse=reverse)
    block.own_state(offsets)[...] = total
