"""Automata in one layer (Merrill, Petty and Sabharwal, theorems 5.1 and 5.2; Siems et al.)."""

from collections.abc import Iterator

import numpy as np

from hybrid_jax.options import ConfigError
from hybrid_jax.theory.circuit import Circuit
from hybrid_jax.theory.machines import Machine
from hybrid_jax.theory.signals import ONE, Signal, binary, join, nearest_code
from hybrid_jax.theory.steps.registers import Register, Registers
from hybrid_jax.theory.steps.swaps import Head, Swaps, relative_moves
from hybrid_jax.theory.steps.transitions import Matrices, Run, Thresholds

MAX_UNITS = 8192


def by_matrices(machine: Machine) -> Circuit:
    summary = "One IDS4 layer multiplies the one-hot state by each symbol's transition matrix."
    return _by_runs(machine, Matrices, summary)


def by_thresholds(machine: Machine) -> Circuit:
    summary = "One recurrent layer has a threshold unit for each way of entering each state."
    circuit = _by_runs(machine, Thresholds, summary)
    step = circuit.steps[0]
    assert isinstance(step, Thresholds)
    if step.size > MAX_UNITS:
        raise ConfigError(f"{step.size} threshold units are past the limit of {MAX_UNITS}.")
    return circuit


def by_swaps(machine: Machine) -> Circuit:
    for symbol, column in zip(
        machine.automaton.alphabet, machine.automaton.transitions.T, strict=True
    ):
        if (counts := np.bincount(column)).max() > 1:
            first, second = np.flatnonzero(column == counts.argmax())[:2]
            raise ConfigError(
                f"Reflections run only a permutation automaton, but {symbol!r} sends both states "
                f"{first} and {second} to {column[first]}. ids4 and rnn_ssm take any automaton."
            )
    circuit, symbols = _begin(
        machine,
        "One delta-rule layer has a row for each state or point, and writes each symbol's "
        "permutation as swaps of rows. A swap is a reflection, with beta = 2.",
    )
    heads = (_point_heads if machine.automaton.actions else _label_heads)(circuit, machine, symbols)
    circuit.steps.append(Swaps(tuple(heads), relative=True))
    return circuit


def by_sign(machine: Machine) -> Circuit:
    table = machine.automaton.transitions
    if len(table) != 2 or (table[0] == table[1]).any():
        raise ConfigError("A signed gate runs only a permutation automaton of two states.")
    circuit = Circuit(
        "One signed Mamba register h turns to 1 - h on each symbol that changes the state.",
        machine.vocab_size,
    )
    flips, odd = circuit.embed(table[0]), circuit.fresh(1)
    circuit.steps.append(Registers((Register(ONE, odd, when=flips, gate=-1),)))
    circuit.logits = join(1 - odd, odd) @ np.eye(machine.label_count)[machine.labels]
    return circuit


def label_codes(machine: Machine) -> tuple[np.ndarray, np.ndarray]:
    """Of each state and of each label. The first state's is zero, as a recurrence starts."""
    count, first = machine.label_count, max(machine.labels[0], 0)
    codes = binary(np.arange(count) ^ first, count)
    return codes[machine.labels.clip(0)], codes


def _begin(machine: Machine, summary: str) -> tuple[Circuit, Signal]:
    circuit = Circuit(summary, machine.vocab_size)
    return circuit, circuit.embed(machine.actions[1])


def _by_runs(machine: Machine, step: type[Matrices | Thresholds], summary: str) -> Circuit:
    circuit, symbols = _begin(machine, summary)
    if not machine.automaton.actions:
        by_state, by_label = label_codes(machine)
        label = circuit.fresh(by_label.shape[1])
        circuit.steps.append(step(symbols, (Run(machine.actions[0], label @ by_state.T),)))
        circuit.logits = nearest_code(label, by_label)
        return circuit

    runs, codes, bits = [], [], []
    for action, point in _base(machine):
        # Numbered anew, so that the point starts in slot 0.
        order = np.roll(np.arange(action.shape[1]), -point)
        slots = (np.argsort(action, axis=1)[:, order] - point) % len(order)
        bits.append(circuit.fresh(len(binary(0, len(order)))))
        by_slot = binary(np.arange(len(order)), len(order))
        runs.append(Run(slots[machine.actions[0][0]].T, bits[-1] @ by_slot.T))
        codes.append(by_slot[slots[:, 0]])
    circuit.steps.append(step(symbols, tuple(runs)))
    circuit.logits = _element_logits(machine, join(*bits), np.hstack(codes))
    return circuit


def _label_heads(circuit: Circuit, machine: Machine, symbols: Signal) -> Iterator[Head]:
    """A pebble moves from slot 0. For each bit of the label, a head reads the slots that set it."""
    table, (by_state, by_label) = machine.actions[0], label_codes(machine)
    keys, values = relative_moves(symbols, table, np.eye(len(table), 1))
    label = circuit.fresh(by_label.shape[1])
    circuit.logits = nearest_code(label, by_label)
    for bit, slots in enumerate(by_state.T):
        yield Head(keys, values, Signal.of(slots), label[bit], queried=max(1, slots.sum()))


def _point_heads(circuit: Circuit, machine: Machine, symbols: Signal) -> list[Head]:
    """Each head reads which point is in one slot."""
    heads, codes, bits = [], [], []
    for action, slot in _base(machine):
        points = np.eye(degree := action.shape[1])
        table = np.argsort(action[machine.actions[0][0]], axis=1).T
        by_point = binary((np.arange(degree) - slot) % degree, degree)
        bits.append(circuit.fresh(by_point.shape[1]))
        moves = relative_moves(symbols, table, points)
        heads.append(Head(*moves, Signal.of(points[slot]), bits[-1] @ by_point.T, lit=2))
        codes.append(by_point[action[:, slot]])
    circuit.logits = _element_logits(machine, join(*bits), np.hstack(codes))
    return heads


def _base(machine: Machine) -> Iterator[tuple[np.ndarray, int]]:
    """Points that only the identity leaves all in place, each with the factor that moves it."""
    fixing = np.ones(len(machine.labels), bool)
    for action in machine.automaton.actions:
        for point, images in enumerate(action.T):
            if (images[fixing] != point).any():
                fixing &= images == point
                yield action, point


def _element_logits(machine: Machine, bits: Signal, codes: np.ndarray) -> Signal:
    """The labels are a group's elements, or else say whether the product is the identity."""
    if (machine.labels == np.arange(len(codes))).all():
        return nearest_code(bits, codes)
    return join(bits.sum(), 1 - bits.sum())
