"""Runs a rule on the callers' arrays: lays them out for the kernels, and the results back."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.delta_rule.mosaic_tpu import kernels
from pallas_kernels.delta_rule.mosaic_tpu.grid import Grid
from pallas_kernels.delta_rule.mosaic_tpu.rule import CHUNK, Rule, Tokens
from pallas_kernels.tpu_launch import differentiable, padded
from pallas_kernels.xla.layouts import state_or_zeros

_recurrence = differentiable(kernels.forward, kernels.backward)


def run(
    rule: Rule,
    tokens: Tokens[Array],
    initial_state: Float[Array, "B HV K V"] | None,
    *,
    interpret: bool,
) -> tuple[Float[Array, "B T HV V"], Float[Array, "B HV K V"]]:
    """Returns the outputs and the final state, for tokens shaped as `gated_delta_rule` takes."""
    q, k, v, g, beta = tokens
    grid = Grid.covering(rule, k.shape, v.shape)
    batch, length, heads, value_size = v.shape
    key_size, head_lanes = k.shape[-1], grid.width // grid.heads_per_bundle

    tokens = Tokens(
        q=_heads_side_by_side(grid, q, grid.key_size),
        k=_heads_side_by_side(grid, k, grid.key_size),
        v=_heads_side_by_side(grid, v, head_lanes),
        g=_tokens_along_lanes(grid, g),
        beta=_tokens_along_lanes(grid, beta),
    )
    state_shape = (batch, heads, grid.key_size, head_lanes)
    state = padded(state_or_zeros(initial_state, state_shape, v), state_shape)
    o, state = _recurrence(kernels.Options(grid, interpret), tokens, _bundled(grid, state))
    o = o.reshape(batch, -1, heads, head_lanes)
    return o[:, :length, :, :value_size], _unbundled(grid, state)[..., :key_size, :value_size]


def _heads_side_by_side(grid: Grid, x: Array, size: int) -> Array:
    batch, _, heads, _ = x.shape
    return padded(x, (batch, grid.chunks * CHUNK, heads, size)).reshape(batch, -1, heads * size)


def _tokens_along_lanes(grid: Grid, x: Array) -> Array:
    x = padded(x, (grid.batch, grid.chunks * CHUNK, x.shape[2]))
    x = x.reshape(grid.batch, grid.chunks, CHUNK, grid.groups, grid.step.heads)
    return x.transpose(0, 3, 1, 4, 2).reshape(grid.gates().shape)


def _bundled(grid: Grid, state: Array) -> Array:
    state = state.reshape(grid.batch, grid.bundles, grid.heads_per_bundle, grid.key_size, -1)
    return jnp.swapaxes(state, 2, 3).reshape(grid.state().shape)


def _unbundled(grid: Grid, state: Array) -> Array:
    state = state.reshape(grid.batch, grid.bundles, grid.key_size, grid.heads_per_bundle, -1)
    return jnp.swapaxes(state, 2, 3).reshape(grid.batch, -1, grid.key_size, state.shape[-1])
