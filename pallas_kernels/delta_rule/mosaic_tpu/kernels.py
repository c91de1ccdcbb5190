"""The forward and backward kernels: each walks a row's chunks with one state held in VMEM."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_rule.mosaic_tpu.grid import Grid
from pallas_kernels.delta_rule.mosaic_tpu.rule import CHUNK, Chunk, Tokens
from pallas_kernels.tpu_launch import Operand, Ref, launch, load_carry


class Options(NamedTuple):
    """Everything about a call that is known while tracing."""

    grid: Grid
    interpret: bool


class Saved[T](NamedTuple):
    """What the forward pass keeps of each chunk for the backward pass."""

    state: T
    inverse: T | None


def forward(
    options: Options, tokens: Tokens[Array], initial_state: Array, *, save: bool
) -> tuple[Array, Array, Saved[Array] | None]:
    """Returns the outputs, the final state, and if asked what the backward pass needs."""
    grid = options.grid
    return launch(
        functools.partial(_forward_kernel, grid),
        (_token_operands(grid, grid.keys()), grid.state()),
        (grid.values(), grid.state(), _saved_operands(grid) if save else None),
        tokens,
        initial_state,
        name=f"{grid.rule.name}_forward",
        grid=grid.shape,
        flops_per_step=grid.rule.forward_flops(grid.step),
        transcendentals_per_step=_transcendentals(grid),
        reverse=False,
        interpret=options.interpret,
    )


def backward(
    options: Options, tokens: Tokens[Array], saved: Saved[Array], d_o: Array, d_final_state: Array
) -> tuple[Tokens[Array], Array]:
    """Returns the gradients of the tokens and of the initial state."""
    grid = options.grid
    d_tokens, d_initial_state = launch(
        functools.partial(_backward_kernel, grid),
        (_token_operands(grid, grid.keys()), _saved_operands(grid), grid.values(), grid.state()),
        (_token_operands(grid, grid.key_gradients()), grid.state()),
        tokens,
        saved,
        d_o,
        d_final_state,
        name=f"{grid.rule.name}_backward",
        grid=grid.shape,
        flops_per_step=grid.rule.backward_flops(grid.step),
        transcendentals_per_step=_transcendentals(grid),
        reverse=True,
        interpret=options.interpret,
    )
    d_q, d_k = (_sum_over_groups(grid, parts) for parts in (d_tokens.q, d_tokens.k))
    return d_tokens._replace(q=d_q, k=d_k), d_initial_state


def _forward_kernel(
    grid: Grid,
    token_refs: Tokens[Ref],
    initial_state_ref: Ref,
    o_ref: Ref,
    state_ref: Ref,
    saved_refs: Saved[Ref] | None,
) -> None:
    state = load_carry(initial_state_ref, state_ref)
    chunk = _load_chunk(grid, token_refs)
    inverse = chunk.inverse()
    o, state_ref[...] = chunk.forward(state, inverse)
    _store_tile(o_ref, o)
    if saved_refs is not None:
        saved_refs.state[...] = state
        if saved_refs.inverse is not None:
            saved_refs.inverse[...] = inverse


def _backward_kernel(
    grid: Grid,
    token_refs: Tokens[Ref],
    saved_refs: Saved[Ref],
    d_o_ref: Ref,
    d_final_state_ref: Ref,
    d_token_refs: Tokens[Ref],
    d_state_ref: Ref,
) -> None:
    d_state = load_carry(d_final_state_ref, d_state_ref)
    chunk = _load_chunk(grid, token_refs)
    inverse = None if saved_refs.inverse is None else saved_refs.inverse[...]
    d_tokens, d_state_ref[...] = chunk.backward(
        saved_refs.state[...], inverse, _load_tile(d_o_ref, grid.width), d_state
    )
    _store_tile(d_token_refs.q, d_tokens.q)
    _store_tile(d_token_refs.k, d_tokens.k)
    _store_tile(d_token_refs.v, d_tokens.v)
    d_token_refs.g[...] = d_tokens.g
    d_token_refs.beta[...] = d_tokens.beta


def _load_chunk(grid: Grid, refs: Tokens[Ref]) -> Chunk:
    tokens = Tokens(
        q=_load_tile(refs.q, grid.key_size),
        k=_load_tile(refs.k, grid.key_size),
        v=_load_tile(refs.v, grid.width),
        g=refs.g[...],
        beta=refs.beta[...],
    )
    return grid.rule.chunk(tokens)


def _load_tile(ref: Ref, width: int) -> Array:
    """Stacks the matrices that lie side by side in a block."""
    return jnp.stack(jnp.split(ref[...], ref.shape[1] // width, axis=1))


def _store_tile(ref: Ref, tile: Array) -> None:
    ref[...] = jnp.concatenate([tile[i] for i in range(len(tile))], axis=1).astype(ref.dtype)


def _sum_over_groups(grid: Grid, parts: Array) -> Array:
    if grid.groups_per_key_head == 1:
        return parts
    parts = parts.reshape(grid.batch, -1, grid.groups_per_key_head, grid.key_size)
    return parts.sum(axis=2).reshape(grid.keys().shape)


def _token_operands(grid: Grid, keys: Operand) -> Tokens[Operand]:
    return Tokens(q=keys, k=keys, v=grid.values(), g=grid.gates(), beta=grid.gates())


def _saved_operands(grid: Grid) -> Saved[Operand]:
    inverse = grid.per_chunk(grid.step.heads, CHUNK, CHUNK) if grid.rule.has_inverse else None
    return Saved(grid.per_chunk(grid.step.bundles, grid.key_size, grid.width), inverse)


def _transcendentals(grid: Grid) -> int:
    """A decay for each pair of tokens, and a few columns."""
    return grid.step.heads * CHUNK * (CHUNK + 4)
