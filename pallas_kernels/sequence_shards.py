"""Runs an op on rows that are cut across devices, exactly.

Every op is affine in its state: a shard acts on the state that enters it as S -> M S + E. Devices
exchange M and E, chain them, and each then runs its shard from the right state.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import segments
from pallas_kernels.manual_axes import vary_like

type Op = Callable[..., tuple[Array, Array]]

# The place of the argument that an op writes to its state. Without it, E is zero.
_WRITTEN = {"gated_delta_rule": 2, "delta_product": 2, "dplr": 2, "ssd": 0, "selective_scan": 0}
_WRITTEN |= {"diagonal_scan": 1, "matrix_scan": 1}
_MIXES_KEYS = ("gated_delta_rule", "delta_product", "dplr")

_product = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def over_sequence_shards(op: Op, axis_name: str) -> Op:
    """The op for use inside `shard_map`, where that mesh axis splits time, in order.

    Pass its arrays by position. `initial_state` and the state returned are those of whole rows.
    """
    if op.__name__ not in _WRITTEN:
        raise ValueError(f"{op.__name__} is not an op. Valid: {', '.join(_WRITTEN)}.")

    def run(
        *arrays: Any, initial_state: Any = None, segment_ids: Any = None, **options: Any
    ) -> tuple[Array, Array]:
        own = functools.partial(op, segment_ids=segment_ids, **options)
        offset = own(*arrays)[1]
        transition, act = _transition(op.__name__, own, arrays, offset)
        ids = jnp.zeros((len(offset), 1), jnp.int32) if segment_ids is None else segment_ids
        first_id = ids[jnp.arange(len(ids)), jnp.argmax(ids >= 0, axis=1)]
        summary = transition, offset, first_id, segments.document_starts(ids)[1]

        def link(before: tuple[Array, Array], shard: tuple[Array, ...]) -> tuple[Any, Array]:
            (state, previous_id), (transition, offset, first_id, last_id) = before, shard
            opens = (first_id >= 0) & (previous_id >= 0) & (first_id != previous_id)
            state = jnp.where(opens.reshape(-1, *[1] * (state.ndim - 1)), 0, state)
            after = act(transition, state) + offset, jnp.where(last_id >= 0, last_id, previous_id)
            return after, state

        state = jnp.zeros_like(offset) if initial_state is None else initial_state
        start = state.astype(offset.dtype), jnp.full(len(ids), segments.NO_SEGMENT, jnp.int32)
        # Tiled, because under `vmap` JAX 0.11.2 misplaces an axis in the other form's gradient.
        own_row = [x[None] for x in vary_like(summary, summary)]
        shards = jax.lax.all_gather(own_row, axis_name, tiled=True)
        (final, _), entering = jax.lax.scan(link, vary_like(start, (start, shards)), shards)
        return own(*arrays, initial_state=entering[jax.lax.axis_index(axis_name)])[0], final

    return run


def _transition(
    name: str, op: Op, arrays: tuple[Any, ...], state: Array
) -> tuple[Array, Callable[[Array, Array], Array]]:
    """M, as what the shard leaves of an identity if it writes nothing; and how M acts."""
    written = arrays[at := _WRITTEN[name]]

    def unwritten(start: Array, shape: tuple[int, ...] = written.shape) -> Array:
        zeros = jnp.zeros(shape, written.dtype)
        return op(*arrays[:at], zeros, *arrays[at + 1 :], initial_state=start)[1]

    if name in _MIXES_KEYS:
        *heads, size, _ = state.shape
        identity = jnp.broadcast_to(jnp.eye(size), (*heads, size, size))
        return unwritten(identity, (*written.shape[:-1], size)), _product
    if name == "matrix_scan":
        column = jax.vmap(lambda x: unwritten(jnp.broadcast_to(x, state.shape)), out_axes=-1)
        return column(jnp.eye(state.shape[-1])), lambda M, h: _product(M, h[..., None])[..., 0]
    return unwritten(jnp.ones_like(state)), jnp.multiply
