"""Tasks whose label is a function of an automaton's state."""

import dataclasses
import functools
import itertools
import re

import numpy as np

from hybrid_jax import tasks
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.automata import Automaton
from hybrid_jax.tasks.regex import MAX_SYMBOLS

MAX_STATES = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Machine:
    """An automaton with a label for each state. Its symbols are the first tokens.

    Attributes:
      automaton: only its transitions, and a group's actions, matter here.
      labels: `[states]`; negative for a state that no input reaches.
      label_count: classes of the output.
      vocab_size: later tokens are padding.
    """

    automaton: Automaton
    labels: np.ndarray
    label_count: int
    vocab_size: int

    def check_size(self) -> None:
        """A group counts by the points that it moves, not by its elements."""
        automaton = self.automaton
        states = max((x.shape[1] for x in automaton.actions), default=len(self.labels))
        if states > MAX_STATES:
            raise ConfigError(f"{states} states are past the compiler's limit of {MAX_STATES}.")
        if (symbols := len(automaton.alphabet)) > MAX_SYMBOLS:
            raise ConfigError(f"{symbols} symbols are past the compiler's limit of {MAX_SYMBOLS}.")

    @functools.cached_property
    def actions(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct columns of the table, and for each symbol its own, one-hot."""
        table, kinds = np.unique(self.automaton.transitions, axis=1, return_inverse=True)
        return table, np.eye(table.shape[1])[kinds.ravel()]


def parity(task: tasks.Parity) -> Machine:
    return _of(task, ("0", "1"), [[0, 1], [1, 0]], [0, 1])


def word_problem(task: tasks.WordProblem) -> Machine:
    labels = np.arange(task.label_count)
    return Machine(task.algebra.automaton, labels, task.label_count, task.vocab_size)


def regular(task: tasks.Regular) -> Machine:
    labels = np.where(task.automaton.live, task.state_labels, -1)
    return Machine(task.automaton, labels, task.label_count, task.vocab_size)


def chess(task: tasks.Chess) -> Machine:
    """The state is the rook's file. Each swap has one move along rank 7, which names both files."""
    table = np.tile(np.arange(task.label_count), (task.vocab_size, 1))
    for row, move in zip(table, task.symbols, strict=True):
        if files := re.fullmatch("(.)7(.)7", move):
            pair = [ord(file) - ord("a") for file in files.groups()]
            row[pair] = pair[::-1]
    return _of(task, tuple(task.symbols), table.T, np.arange(task.label_count))


def modular_arithmetic(task: tasks.ModularArithmetic) -> Machine:
    """The state is the sum of the finished terms, and the product so far of the next."""
    modulus = task.modulus
    if task.brackets:
        raise ConfigError("No finite automaton follows brackets.")
    if modulus**2 > MAX_STATES:
        raise ConfigError(f"Modulus {modulus} is past the compiler's limit of {MAX_STATES} states.")
    states = list(itertools.product(range(modulus), [*range(1, modulus), 0]))
    table = [
        [
            states.index((new_total % modulus, new_term % modulus))
            for new_total, new_term in (
                *((total, term * digit) for digit in range(modulus)),
                *((total + term, sign) for sign in (1, -1)),
                *[(total, term)] * (task.vocab_size - modulus - 2),
            )
        ]
        for total, term in states
    ]
    return _of(task, tuple(task.symbols), table, np.sum(states, axis=1) % modulus)


def _of(task: tasks.Task, alphabet: tuple[str, ...], table: object, labels: object) -> Machine:
    by_state = np.array(labels)
    automaton = Automaton(alphabet, np.array(table), by_state == 0)
    return Machine(automaton, by_state, task.label_count, task.vocab_size)
