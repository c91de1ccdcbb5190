"""Swaps, recall and state-based recall (Merrill, Li et al., theorem 1), in the compact form."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybrid_jax import tasks
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.compact_form import CompactForm
from hybrid_jax.tasks.olmo_hybrid import ProgramTask
from hybrid_jax.tasks.programs import SWAPS, VARIABLES, Programs
from hybrid_jax.theory.circuit import Circuit
from hybrid_jax.theory.signals import Signal, binary, join
from hybrid_jax.theory.steps.attention import Lookup
from hybrid_jax.theory.steps.swaps import Head, Swaps, Ternary

_SLOTS = np.eye(len(VARIABLES))


class _Factors(NamedTuple):
    """The embedding's rows for each index, and for each kind of statement."""

    indices: np.ndarray
    bits: np.ndarray
    assignments: np.ndarray
    swaps: np.ndarray
    queries: np.ndarray


def state_tracking(task: tasks.StateTracking) -> Iterator[Circuit]:
    circuit, factors = _begin(
        task,
        "One delta-rule head has a row for each variable. An assignment writes a row, a swap "
        "reflects two rows into each other, and a query reads one.",
    )
    value = _feature(circuit, factors.indices[: len(_SLOTS)], _SLOTS)
    circuit.logits = _follow(circuit, factors, Ternary(value, 0 * value), lit=1)
    yield circuit


def recall(task: tasks.Recall) -> Iterator[Circuit]:
    circuit, factors = _begin(task, "Attention matches the binary code of the index.")
    index = _feature(circuit, factors.indices, 2 * _index_codes(factors) - 1)
    circuit.logits = _answers(task, _look_up(circuit, factors, index, index, Signal.of(1)))
    yield circuit


def state_based_recall(task: tasks.StateBasedRecall) -> Iterator[Circuit]:
    circuit, factors = _begin(
        task,
        "One delta-rule head keeps each pointer's binary code in a row, and swaps rows by "
        "reflection. Attention then matches the row that was asked for with the bits' indices.",
    )
    codes = _index_codes(factors)
    ones, indexed = _feature(circuit, factors.indices, codes), circuit.marks(factors.indices)
    pointer = _follow(circuit, factors, Ternary(ones, indexed - ones), lit=len(ones))
    bit = _look_up(circuit, factors, pointer, 2 * ones - indexed, Signal.of(1))
    circuit.logits = _answers(task, bit)
    yield circuit

    circuit, factors = _begin(
        task,
        "Attention fetches each pointer's bit as it is assigned. One delta-rule head keeps the "
        "five bits in its rows, and swaps rows by reflection.",
    )
    index = _feature(circuit, factors.indices, 2 * codes - 1)
    # Every other statement looks away from the bits, and so gives a swap nothing to write.
    bit = _look_up(circuit, factors, index, index, 2 * circuit.marks(factors.assignments) - 1)
    circuit.logits = _answers(task, _follow(circuit, factors, Ternary(bit, 0 * bit), lit=1))
    yield circuit


def _begin(task: ProgramTask, summary: str) -> tuple[Circuit, _Factors]:
    """Learns the factors' meanings from a program that has every statement."""
    if not isinstance(form := task.encoding, CompactForm):
        raise ConfigError("The constructions read a statement as one token: form must be compact.")
    variables = np.arange(len(VARIABLES))[None]
    bits = np.arange(form.indices)[None] % 2
    programs = Programs(
        bits if task.has_bits else bits[:, :0],
        variables if task.has_variables else variables[:, :0],
        np.arange(len(SWAPS))[None],
        np.full_like(variables, len(SWAPS)),
        variables,
    )
    kinds, indices = np.array(form.token_factors)[form.encode(programs, False)[0][0]].T
    sizes = np.cumsum([part.size for part in programs[:3]])
    bit_kinds, *other_kinds = np.split(kinds, sizes)
    factors = _Factors(indices[: sizes[0] or sizes[1]], bit_kinds[:2], *other_kinds)
    return Circuit(summary, form.vocab_size, form.token_factors), factors


def _feature(circuit: Circuit, rows: np.ndarray, values: np.ndarray) -> Signal:
    table = np.zeros((circuit.rows, values.shape[1]))
    table[rows] = values
    return circuit.embed(table)


def _index_codes(factors: _Factors) -> np.ndarray:
    return binary(np.arange(len(factors.indices)), len(factors.indices))


def _follow(circuit: Circuit, factors: _Factors, assigned: Ternary, lit: int) -> Signal:
    """What the variable that a query names was assigned, after the swaps so far."""
    first, second = np.array(SWAPS).T
    writers = np.concatenate([factors.assignments, factors.swaps])
    key = Ternary(
        _feature(circuit, writers, np.vstack([_SLOTS, _SLOTS[first]])),
        _feature(circuit, factors.swaps, _SLOTS[second]),
    )
    query, held = _feature(circuit, factors.queries, _SLOTS), circuit.fresh(len(assigned.plus))
    circuit.steps.append(Swaps((Head([key], [assigned], query, held, lit=lit),)))
    return held


def _look_up(
    circuit: Circuit, factors: _Factors, wanted: Signal, index: Signal, seeks_bit: Signal
) -> Signal:
    """The bit whose index is the one wanted, one-hot."""
    bit, found = _feature(circuit, factors.bits, np.eye(2)), circuit.fresh(2)
    circuit.steps.append(Lookup(bit, found, None, join(wanted, seeks_bit), join(index, bit.sum())))
    return found


def _answers(task: ProgramTask, bit: Signal) -> Signal:
    return join(bit, np.zeros(task.label_count - len(bit)))
