"""The token loops of one chunk, in float32 on the vector unit.

A state is [N, channels]. A token's x and dt are rows, and its B and C are columns. Each turn of a
loop takes a run of eight tokens, so that every load and store is of whole, aligned registers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.selective.mosaic_tpu import registers
from pallas_kernels.selective.mosaic_tpu.registers import folded, row, stacked_column_sums
from pallas_kernels.tpu_launch import LANES, SUBLANES, Ref

RUN = SUBLANES


class Inputs[T](NamedTuple):
    """The op's inputs, or their gradients, refs or layouts."""

    x: T
    dt: T
    A: T
    B: T
    C: T
    resets: T | None


class Rows[T](NamedTuple):
    """What the loops read of each token, in float32: dt, u = dt x, and the reset."""

    dt: T
    u: T
    resets: T | None


class RowGradients[T](NamedTuple):
    """Of each token's y and u, and of its dt through the decay alone."""

    y: T
    u: T
    dt: T


class Carry(NamedTuple):
    """What the backward loop hands to earlier tokens: the state after them, and gradients."""

    state: Array
    d_state: Array
    d_A: Array
    d_B: Array
    d_C: Array


class Chunk:
    """Fills `row_refs` from the step's blocks, and then runs loops over them."""

    def __init__(self, refs: Inputs[Ref], row_refs: Rows[Ref]) -> None:
        self.A, self.B, self.C, self.row_refs = refs.A[...], refs.B[...], refs.C[...], row_refs
        self.length = refs.x.shape[0]
        self.lane = registers.lanes(self.B.shape)
        row_refs.dt[...] = dt = refs.dt[...].astype(jnp.float32)
        row_refs.u[...] = dt * refs.x[...].astype(jnp.float32)
        if refs.resets is not None and row_refs.resets is not None:
            square = (self.length, LANES)
            is_own = registers.sublanes(square) == registers.lanes(square)
            column = registers.picked(is_own, refs.resets[...])
            row_refs.resets[...] = jnp.broadcast_to(column, dt.shape)

    def forward(self, state: Array, y_ref: Ref) -> Array:
        """Writes the outputs, and returns the state that leaves the chunk."""

        def run(start: Array, state: Array) -> Array:
            rows, terms = self._load_rows(start), []
            for i in range(RUN):
                is_token = self.lane == start + i
                state = self._advance(state, rows, i, is_token)
                terms.append(folded(state * registers.picked(is_token, self.C)))
            y_ref[pl.ds(start, RUN)] = stacked_column_sums(terms)
            return state

        return self._loop(run, state)

    def replay(self, state: Array, history_ref: Ref) -> Array:
        """Writes the state that enters each token, and returns the one that leaves the chunk."""

        def run(start: Array, state: Array) -> Array:
            rows, history = self._load_rows(start), []
            for i in range(RUN):
                history.append(state)
                state = self._advance(state, rows, i, self.lane == start + i)
            history_ref[pl.ds(start, RUN)] = jnp.stack(history)
            return state

        return self._loop(run, state)

    def backward(self, carry: Carry, history_ref: Ref, d_refs: RowGradients[Ref]) -> Carry:
        """Reads the gradient of y, writes those of u and dt, and adds to the carry's."""

        def run(start: Array, carry: Carry) -> Carry:
            state, d_state, d_A, d_B, d_C = carry
            tokens = pl.ds(start, RUN)
            rows, d_y, history = self._load_rows(start), d_refs.y[tokens], history_ref[tokens]
            d_u_terms, d_dt_terms = [], []
            for i in reversed(range(RUN)):
                is_token, own_d_y = self.lane == start + i, row(d_y, i)
                d_C = registers.with_row_sums(d_C, is_token, state * own_d_y)
                d_state += registers.picked(is_token, self.C) * own_d_y
                d_B = registers.with_row_sums(d_B, is_token, d_state * row(rows.u, i))
                d_u_terms.append(folded(d_state * registers.picked(is_token, self.B)))

                state, d_state = history[i], d_state * self._decay(rows, i)
                d_log_decay = d_state * state
                d_A += d_log_decay * row(rows.dt, i)
                d_dt_terms.append(folded(d_log_decay * self.A))
            d_refs.u[tokens] = stacked_column_sums(d_u_terms[::-1])
            d_refs.dt[tokens] = stacked_column_sums(d_dt_terms[::-1])
            return Carry(state, d_state, d_A, d_B, d_C)

        return self._loop(run, carry, reverse=True)

    def _advance(self, state: Array, rows: Rows[Array], i: int, is_token: Array) -> Array:
        return self._decay(rows, i) * state + registers.picked(is_token, self.B) * row(rows.u, i)

    def _decay(self, rows: Rows[Array], i: int) -> Array:
        log_decay = row(rows.dt, i) * self.A
        return jnp.exp(log_decay if rows.resets is None else log_decay + row(rows.resets, i))

    def _load_rows(self, start: Array) -> Rows[Array]:
        (dt_ref, u_ref, resets_ref), tokens = self.row_refs, pl.ds(start, RUN)
        resets = None if resets_ref is None else resets_ref[tokens]
        return Rows(dt_ref[tokens], u_ref[tokens], resets)

    def _loop[T](self, run: Callable[[Array, T], T], carry: T, *, reverse: bool = False) -> T:
        """Calls `run` with the first token of each run."""

        def turn(index: Array, carry: T) -> T:
            start = self.length - RUN - index * RUN if reverse else index * RUN
            return run(pl.multiple_of(start, RUN), carry)

        return lax.fori_loop(0, self.length // RUN, turn, carry)
