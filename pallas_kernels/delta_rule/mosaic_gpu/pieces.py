"""Splits long rows into pieces that run side by side, exactly.

A piece acts on its state as S -> M S + E, and on the state's gradient as dS -> Mᵀ dS + F. Scans
that carry only the state find M, E and F for all pieces at once. XLA chains them, which gives each
piece the state, or the gradient, to start from. The kernels take each piece for a row of its own.
Without erasing, M is only the piece's decay: a factor for each value channel.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.mosaic_gpu import forward
from pallas_kernels.delta_rule.mosaic_gpu.plan import CHUNK, Plan
from pallas_kernels.delta_rule.mosaic_gpu.scan import Sequences
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE

MULTIPROCESSORS = 132

# `vmap` hides its axis from the op. Ensembles fill the chip with short rows, so those stay whole.
_MIN_ROW = 4096 // CHUNK
_MIN_PIECE = 512 // CHUNK
_MIN_GAIN = 1.25  # The model below is rough.

# Costs beside that of one chunk in both passes, from counts of instructions and bytes.
_SUMMARY_COST = 0.12  # For each band of the forward summary.
_REVERSE_SUMMARY_COST = 0.15
_LINK_COST = 2.0  # XLA's small products for one more piece.
_PADDING_COST = 0.4  # XLA's copies, if only the split makes them necessary.


def count(plan: Plan, length: int) -> int:
    """How many pieces make the scans of `plan`'s rows shortest."""

    def chunks_in_turn(plan: Plan, pieces: int) -> int:
        blocks = plan.rows * pieces * plan.value_heads * plan.bands
        return pl.cdiv(blocks, MULTIPROCESSORS) * pl.cdiv(plan.chunks, pieces)

    def cost(pieces: int) -> float:
        if pieces == 1:
            return chunks_in_turn(plan, 1) / _MIN_GAIN
        adds_padding = length % CHUNK == 0 and plan.chunks % pieces != 0
        each_chunk = 1 + _REVERSE_SUMMARY_COST + _PADDING_COST * adds_padding
        summary = _SUMMARY_COST * chunks_in_turn(_with_identity(plan), pieces)
        return each_chunk * chunks_in_turn(plan, pieces) + summary + _LINK_COST * pieces

    if plan.chunks < _MIN_ROW:
        return 1
    return min(range(1, min(plan.chunks // _MIN_PIECE, MULTIPROCESSORS) + 1), key=cost)


def summarize(plan: Plan, sequences: Sequences[Array], g: Array) -> tuple[Array, Array]:
    """M and E of every piece.

    Value channels never mix. M is thus the final state of K more channels that start as the
    identity and whose values are zero, which is what a copy reads past the end of v.
    """
    if not plan.erases:
        decays = jnp.exp(g.sum((2, 3))).reshape(plan.rows, plan.value_heads, 1, plan.lanes)
        maps = jnp.repeat(decays, plan.value_size // plan.lanes, axis=3)
        return maps, forward.final_state(plan, sequences, None)
    wide, keys, values = _with_identity(plan), plan.key_size, plan.value_size
    if values == TILE:  # Mosaic drops the index into an axis of one tile, and its bounds with it.
        sequences = sequences._replace(values=jnp.pad(sequences.values, [(0, 0)] * 3 + [(0, TILE)]))
    initial = jnp.eye(keys, wide.value_size, values, jnp.float32)
    final = forward.final_state(wide, sequences, jnp.broadcast_to(initial, wide.state_type.shape))
    return final[..., values : values + keys], final[..., :values]


def chain(
    pieces: int, maps: Array, offsets: Array, start: Array | None, *, reverse: bool = False
) -> Array:
    """The state that reaches each piece, or in reverse the gradient, given M and E or F."""
    if maps.shape[-2] == 1:
        act: Callable[[Array, Array], Array] = jnp.multiply
    else:
        maps = maps.mT if reverse else maps
        act = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
    maps, offsets = (x.reshape(-1, pieces, *x.shape[1:]) for x in (maps, offsets))
    order = range(pieces)[:: -1 if reverse else 1]
    states = [jnp.zeros_like(offsets[:, 0]), offsets[:, order[0]]] if start is None else [start]
    for piece in order[len(states) - 1 : -1]:
        states.append(act(maps[:, piece], states[-1]) + offsets[:, piece])
    return jnp.stack([states[piece] for piece in order], axis=1).reshape(-1, *offsets.shape[2:])


def _with_identity(plan: Plan) -> Plan:
    identity = TILE * pl.cdiv(plan.key_size, TILE) if plan.erases else 0
    return dataclasses.replace(plan, value_size=plan.value_size + identity)
