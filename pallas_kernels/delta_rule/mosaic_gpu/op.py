"""Joins the kernels into one differentiable function, with the small XLA work around them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental import pallas as pl

from pallas_kernels.delta_rule.mosaic_gpu import (
    backward,
    chunk,
    forward,
    inverse,
    padding,
    pieces,
    roles,
)
from pallas_kernels.delta_rule.mosaic_gpu.plan import CHUNK, Plan
from pallas_kernels.delta_rule.mosaic_gpu.scan import Sequences
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE


class _Operands(NamedTuple):
    """With a row for each piece, but for the state."""

    q: Array
    k: Array
    v: Array
    g: Array  # A vector for each chunk of each lane.
    beta: Array
    initial_state: Array | None
    padding_bits: Array | None


class _Residuals(NamedTuple):
    sequences: Sequences[Array]
    entering: Array | None  # The state at the start of each piece.
    kept: Any
    piece_maps: Array | None
    initial_state: tuple[()] | None  # Only whether it needs a gradient.


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array | None,
    *,
    scale: float,
    normalize_qk: bool,
    interpret: bool,
    real: Array | None = None,
    erases: bool = True,
    factors: int = 1,
) -> tuple[Array, Array]:
    """Takes arguments that the public op has validated, with segments folded into the gates.

    Where `real` is false, q, k and v may hold anything. `erases` and `factors` are as in `Plan`.
    g and beta have a column for each lane of each value head.
    """
    batch, length, key_heads, key_size = q.shape
    *_, value_heads, value_size = v.shape
    # Zeros pad every axis: such a token leaves the state alone, and such a channel stays zero.
    q, k, v = pad(q, {3: TILE // 2}), pad(k, {3: TILE // 2}), pad(v, {3: TILE})
    if initial_state is not None:
        initial_state = pad(initial_state, {2: TILE // 2, 3: TILE})
    whole = Plan(
        rows=batch,
        chunks=pl.cdiv(length, CHUNK),
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=k.shape[-1],
        value_size=v.shape[-1],
        scale=scale,
        normalize_qk=normalize_qk,
        interpret=interpret,
        take_turns=interpret and not roles.interpreter_has_threads(),
        erases=erases,
        lanes=g.shape[2] // value_heads,
        factors=factors,
    )
    count = pieces.count(whole, length)
    plan = dataclasses.replace(
        whole, rows=batch * count, chunks=pl.cdiv(whole.chunks, count), split_count=count
    )

    def split(x: Array) -> Array:
        return pad(x, {1: count * CHUNK}).reshape(plan.rows, -1, *x.shape[2:])

    g, beta = (split(x).mT.reshape(plan.rows, -1, plan.chunks, CHUNK) for x in (g, beta))
    bits = None if real is None else padding.pack(split(~real))
    operands = _Operands(split(q), split(k), split(v), g, beta, initial_state, bits)
    o, state = _run(plan, operands)
    o = o.reshape(batch, -1, *o.shape[2:])
    return o[:, :length, :, :value_size], state[:, :, :key_size, :value_size]


def pad(x: Array, multiples: dict[int, int]) -> Array:
    """With zeros after its end, up to a multiple along each of the given axes."""
    widths = [(0, -size % multiples.get(axis, 1)) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x


def _forward(
    plan: Plan, x: _Operands, *, keep_states: bool
) -> tuple[tuple[Array, Array], _Residuals]:
    if plan.erases:
        packed_inverse, gates = inverse.invert_chunks(plan, x.k, x.g, x.beta, x.padding_bits)
    else:
        packed_inverse, gates = None, chunk.plain_gates(plan, x.g, x.beta)
    sequences = Sequences(x.q, x.k, x.v, packed_inverse, gates, x.padding_bits)
    maps, entering, count = None, x.initial_state, plan.split_count
    if count > 1:
        maps, offsets = pieces.summarize(plan, sequences, x.g)
        entering = pieces.chain(count, maps, offsets, x.initial_state)
    o, leaving, kept = forward.outputs(plan, sequences, entering, keep_states=keep_states)
    residuals = _Residuals(sequences, entering, kept, maps, None if x.initial_state is None else ())
    return (o, leaving[count - 1 :: count]), residuals


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(plan: Plan, operands: _Operands) -> tuple[Array, Array]:
    return _forward(plan, operands, keep_states=False)[0]


def _run_and_keep(plan: Plan, operands: Any) -> tuple[tuple[Array, Array], _Residuals]:
    return _forward(plan, custom_vjp_primal_tree_values(operands), keep_states=True)


def _pull_back(plan: Plan, residuals: _Residuals, cotangents: tuple[Any, Any]) -> tuple[_Operands]:
    sequences, entering, kept, maps, initial_state = residuals
    # Training seldom uses the final state, and then its gradient need not be read.
    d_o, d_leaving = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    if d_o is None:
        d_o = jnp.zeros_like(sequences.values)
    if maps is not None:
        offsets = backward.initial_gradient(plan, sequences, d_o)
        d_leaving = pieces.chain(plan.split_count, maps, offsets, d_leaving, reverse=True)
    history = forward.replay(plan, sequences, entering, kept)
    inputs = backward.Inputs(sequences, history, d_o, d_leaving)
    shares = backward.all_gradients(plan, inputs, of_initial_state=initial_state is not None)
    d_q, d_k = (
        _sum_shares(x.reshape(*sequences.k.shape[:3], -1, plan.key_size), axis=3)
        for x in (shares.d_q, shares.d_k)
    )
    d_g, d_beta = (
        _sum_shares(x.reshape(plan.rows, -1, plan.bands, plan.chunks, CHUNK), axis=2)
        for x in (shares.d_g, shares.d_beta)
    )
    d_initial = jax.tree.map(lambda x: x[:: plan.split_count], shares.d_initial_state)
    return (_Operands(d_q, d_k, shares.d_v, d_g, d_beta, d_initial, None),)


_run.defvjp(_run_and_keep, _pull_back, symbolic_zeros=True)


def _sum_shares(x: Array, axis: int) -> Array:
    return x.squeeze(axis) if x.shape[axis] == 1 else x.sum(axis)
