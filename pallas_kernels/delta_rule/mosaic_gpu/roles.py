"""Divides a scan over chunks between two kinds of warpgroup.

The chunk warpgroup issues every load and does the work that needs no state. Each state warpgroup
keeps 64 rows of a transposed state in registers, and takes a step for each chunk it is handed.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu import tiles
from pallas_kernels.delta_rule.mosaic_gpu.plan import Block, Plan
from pallas_kernels.delta_rule.mosaic_gpu.tiles import TILE, Ref
from pallas_kernels.delta_rule.mosaic_gpu.transfers import stage_of

TURNS_AHEAD = 2  # How many may be released and not yet reclaimed.
_MAX_WARPGROUPS = 3
_EVEN_REGISTERS = 168  # For each thread of three warpgroups: 65,536 in all, in steps of 8.


class Handoff(NamedTuple):
    """What the chunk role calls, in order, with a step and one of its phases: a turn."""

    release: Callable[[Array, int], None]  # Lets the state warpgroups take the turn.
    reclaim: Callable[[int | Array, int], None]  # Returns once they have taken it.


type Phase = Callable[[Array, Array, Array], Array]  # (warpgroup, step, state) -> state


class StateRole(NamedTuple):
    phases: Sequence[Phase]
    steps: int
    initial: Ref | None  # Zeros if absent.
    final: Ref | None
    registers: int  # For each thread. The chunk warpgroup gets the rest.


def scratch(plan: Plan) -> Any:
    """What `run` needs."""
    if plan.take_turns:
        return plgpu.SMEM((plan.state_groups, TILE, plan.key_size), jnp.float32)
    return (
        plgpu.Barrier(num_barriers=TURNS_AHEAD),
        plgpu.Barrier(num_arrivals=plan.state_groups, num_barriers=TURNS_AHEAD),
    )


def interpreter_has_threads() -> bool:
    """Whether the interpreter can run the warpgroups side by side.

    One that waits at a barrier holds a thread of XLA's CPU pool, so too small a pool deadlocks.
    The pool has a thread for each core, unless one of these two variables sets its size.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores or 1)
    return threads >= _MAX_WARPGROUPS + max(jax.sharding.get_abstract_mesh().size, 1)


def run(
    block: Block, scratch: Any, chunk_role: Callable[[Handoff], None], state_role: StateRole
) -> None:
    play = _take_turns if block.plan.take_turns else _side_by_side
    play(block, scratch, chunk_role, state_role)


def _side_by_side(
    block: Block,
    barriers: tuple[Ref, Ref],
    chunk_role: Callable[[Handoff], None],
    state_role: StateRole,
) -> None:
    plan, group = block.plan, jax.lax.axis_index("warpgroup")
    released, taken = barriers

    def of_turn(barriers: Ref, step: int | Array, phase: int) -> Ref:
        return stage_of(barriers, step * len(state_role.phases) + phase)

    def wait(barriers: Ref, step: int | Array, phase: int) -> None:
        plgpu.barrier_wait(of_turn(barriers, step, phase))

    def signal(barriers: Ref, step: Array, phase: int) -> None:
        plgpu.commit_smem()  # The other side may next use shared memory in a `wgmma` or a copy.
        plgpu.barrier_arrive(of_turn(barriers, step, phase))

    def claim_registers(count: int) -> None:
        if plan.warpgroups == _MAX_WARPGROUPS:  # Fewer already have the most that a thread can.
            more = count > _EVEN_REGISTERS
            plgpu.set_max_registers(count, action="increase" if more else "decrease")

    def chunk_warpgroup() -> None:
        claim_registers(_MAX_WARPGROUPS * _EVEN_REGISTERS - 2 * state_role.registers)
        chunk_role(Handoff(functools.partial(signal, released), functools.partial(wait, taken)))

    def state_step(step: Array, state: Array) -> Array:
        for phase, advance in enumerate(state_role.phases):
            wait(released, step, phase)
            state = advance(group, step, state)
            signal(taken, step, phase)
        return state

    def state_warpgroup() -> None:
        claim_registers(state_role.registers)
        # LLVM would inline a single step, and then spill registers at the widest heads.
        steps = tiles.opaque(1) if state_role.steps == 1 else state_role.steps
        state = jax.lax.fori_loop(
            0, steps, state_step, _load_state(block, state_role.initial, group)
        )
        _store_state(block, state_role.final, group, state)

    jax.lax.cond(group == plan.state_groups, chunk_warpgroup, state_warpgroup)


def _take_turns(
    block: Block, states: Ref, chunk_role: Callable[[Handoff], None], state_role: StateRole
) -> None:
    """One interpreted thread plays every part, and keeps the states in shared memory."""
    for_each_group = pl.loop(0, block.plan.state_groups)

    @for_each_group
    def _(group: Array) -> None:
        states[group] = _load_state(block, state_role.initial, group)

    def release(step: Array, phase: int) -> None:
        @for_each_group
        def _(group: Array) -> None:
            states[group] = state_role.phases[phase](group, step, states[group])
            plgpu.commit_smem()

    chunk_role(Handoff(release, reclaim=lambda step, phase: None))
    for_each_group(lambda group: _store_state(block, state_role.final, group, states[group]))


def _own_channels(block: Block, states: Ref, group: Array) -> Ref:
    return block.of_head(states, slice(None), block.channels(group))


def _load_state(block: Block, states: Ref | None, group: Array) -> Array:
    zeros = functools.partial(tiles.zeros, TILE, block.plan.key_size)
    if states is None:
        return zeros()
    load = functools.partial(tiles.load_transposed, _own_channels(block, states, group))
    in_head = block.in_head(group)
    return load() if in_head is True else jax.lax.cond(in_head, load, zeros)


def _store_state(block: Block, states: Ref | None, group: Array, state: Array) -> None:
    if states is not None:
        own = _own_channels(block, states, group)
        pl.when(block.in_head(group))(lambda: tiles.store_transposed(own, state))
