"""Star-free automata in Mamba layers (Sarrof, Veitsman and Hahn, theorem 4)."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.monoids import NOWHERE, States
from hybrid_jax.theory import holonomy, theorems
from hybrid_jax.theory.circuit import Circuit
from hybrid_jax.theory.circuits.automata import label_codes
from hybrid_jax.theory.machines import Machine
from hybrid_jax.theory.signals import Signal, join, nearest_code
from hybrid_jax.theory.steps.mlp import Rectifiers
from hybrid_jax.theory.steps.registers import Register, Registers

MAX_STATES = 32


def by_cascade(machine: Machine) -> Circuit:
    if cycle := machine.automaton.cycle:
        raise theorems.NotExpressibleError(theorems.STAR_FREE, cycle)
    table, kinds = machine.actions
    by_state, by_label = label_codes(machine)
    # No input enters a state without a label.
    kept = np.flatnonzero((machine.labels >= 0) | (np.arange(len(table)) == 0))
    if len(kept) > MAX_STATES:
        raise ConfigError(f"{len(kept)} states are past the cascade's limit of {MAX_STATES}.")
    numbers = np.full(len(table), NOWHERE)
    numbers[kept] = np.arange(len(kept))
    cascade = holonomy.decompose(numbers[table[kept]], machine.labels[kept])

    levels = len(cascade.levels) + 1
    circuit = Circuit(
        f"A cascade of {levels} set-reset level{'s' * (levels > 1)}. In each, Mamba registers "
        "narrow down the states that are possible, and an MLP looks up what the next level stores.",
        machine.vocab_size,
    )

    flags = functools.partial(_flags, len(kept))

    def encoded(order: holonomy.Order) -> np.ndarray:
        return np.concatenate(
            [flags(order.known), flags(order.reset or ()), [order.reset is not None]]
        )

    # Every level uses the same channels, and clears them when it has read them.
    symbols = circuit.embed(kinds)
    order = circuit.embed(kinds @ [encoded(x) for x in cascade.first])
    known, offered, resets = order[: len(kept)], order[len(kept) : -1], order[-1]
    known_before, places = circuit.fresh(len(kept)), circuit.fresh(len(kept))
    label, seen = circuit.fresh(by_state.shape[1]), join(known_before, places, resets)
    registers = (
        Register(known, known_before, value_lag=1),
        Register(offered, places, when=resets, value_lag=1, when_lag=1),
        Register(order[:-1], -order[:-1]),
    )
    look_up = functools.partial(_look_up, symbols, seen)
    for level in cascade.levels:
        circuit.steps += [Registers(registers), look_up(level, encoded, order)]
    circuit.steps += [Registers(registers), look_up(cascade.last, by_label.__getitem__, label)]
    circuit.logits = nearest_code(label, by_label)
    return circuit


@functools.lru_cache(maxsize=4096)
def _flags(size: int, members: States | frozenset[int]) -> np.ndarray:
    return np.bincount(list(members), minlength=size)


def _look_up(
    symbols: Signal,
    seen: Signal,
    cases: Mapping[holonomy.Case, Any],
    encoded: Callable[[Any], np.ndarray],
    into: Signal,
) -> Rectifiers:
    """A threshold for each case, or for all the symbols with which a case has one result."""
    rows: dict[tuple[Any, ...], list[int]] = {}
    for (known, places, symbol, resets), result in cases.items():
        rows.setdefault((known, places, resets, result), []).append(symbol)
    flags = functools.partial(_flags, len(seen) // 2)
    patterns = np.zeros((len(rows), len(seen)))
    allowed, results = np.zeros((len(rows), len(symbols))), np.zeros((len(rows), len(into)))
    for row, ((known, places, resets, result), own) in enumerate(rows.items()):
        patterns[row] = np.concatenate([flags(known), flags(places), [resets]])
        allowed[row, own], results[row] = 1, encoded(result)
    matches = symbols @ allowed.T + seen @ (2 * patterns.T - 1) - patterns.sum(axis=1)
    return Rectifiers.thresholds(matches, into @ results.T - seen @ patterns.T)
