"""The five tasks of "The Deterministic Horizon" (Guo, Wu and Yiu, 2026)."""

import dataclasses
import functools
import math
import string
from typing import Annotated

import numpy as np

from hybrid_jax.options import ConfigError, Count, Natural, Range
from hybrid_jax.tasks.traced import Move, State, TracedTask

_Few = Annotated[int, Range("from 2 to 26", lambda x: 2 <= x <= 26)]
_Several = Annotated[int, Range("from 2 to 256", lambda x: 2 <= x <= 256)]
_Digits = Annotated[int, Range("from 1 to 15", lambda x: 1 <= x <= 15)]
_FACTORS = (3, 7, 9)  # Prime to 10, so that a product loses nothing.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdjacentSwaps(TracedTask):
    """Reach a target permutation by swapping neighbours. The depth is the fewest swaps."""

    name = "adjacent_swaps"
    plans = True
    curriculum: tuple[Count, ...] = (28,)
    test_difficulties: tuple[Count, ...] = (4, 8, 12, 16, 20, 24, 28)
    size: _Several = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deepest > (most := math.comb(self.size, 2)):
            raise ConfigError(f"{self.size} items need at most {most} swaps, not {self.deepest}.")

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def move_fields(self) -> list[list[str]]:
        return [[f"{n}↔{n + 1}" for n in range(1, self.size)]]

    @property
    def rules(self) -> str:
        return (
            f'A list has positions 1 to {self.size}. The move "swap i j" exchanges the items at '
            "positions i and j, which must be neighbours."
        )

    def draw(self, rng: np.random.Generator, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = targets = np.tile(np.arange(self.size), (len(depths), 1))
        for step in range(depths.max()):  # Each swap adds one inversion.
            in_order = targets[:, :-1] < targets[:, 1:]
            chosen = np.where(in_order, rng.random(in_order.shape), -1).argmax(axis=1)
            targets = np.where(
                step < depths[:, None], self.apply(targets, chosen[:, None]), targets
            )
        return starts, self._sorting(starts, targets, depths.max())

    def apply(self, states: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return _swapped(states, moves[:, 0], moves[:, 0] + 1)

    def plan(self, start: State, target: State) -> tuple[Move, ...]:
        places = np.argsort(target)[list(start)]
        inversions = int(np.triu(places[:, None] > places).sum())
        moves = self._sorting(np.array([start]), np.array([target]), inversions)
        return tuple(map(tuple, moves[0].tolist()))

    def move_text(self, move: Move) -> str:
        return f"swap {move[0] + 1} {move[0] + 2}"

    def state_text(self, state: State) -> str:
        return str([x + 1 for x in state])

    def _sorting(self, states: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
        """Brings the item for the first wrong position leftwards, and so on."""
        moves = np.zeros((len(states), count, 1), int)
        for step in range(count):
            wanted = np.take_along_axis(targets, (states != targets).argmax(1)[:, None], axis=1)
            moves[:, step, 0] = np.maximum((states == wanted).argmax(axis=1) - 1, 0)
            states = self.apply(states, moves[:, step])
        return moves


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutomatonRun(TracedTask):
    """Follow an automaton along a word.

    Each symbol permutes the states. With arbitrary transitions, the last few symbols would decide
    the answer at any depth.

    Attributes:
      table_seed: picks the automaton, which is the same in every problem.
    """

    name = "automaton_run"
    states: _Several = 8
    letters: _Few = 4
    table_seed: Natural = 0

    @functools.cached_property
    def table(self) -> np.ndarray:
        """By symbol and state."""
        rows = np.tile(np.arange(self.states), (self.letters, 1))
        return np.random.default_rng(self.table_seed).permuted(rows, axis=1)

    @property
    def state_shape(self) -> tuple[int, int]:
        return 1, self.states

    @property
    def move_fields(self) -> list[list[str]]:
        return [list(string.ascii_lowercase[: self.letters])]

    @property
    def rules(self) -> str:
        lines = (
            f"On {symbol}: {', '.join(f'S{old} goes to S{new}' for old, new in enumerate(row))}."
            for symbol, row in zip(self.move_fields[0], self.table, strict=True)
        )
        return "\n".join(["An automaton changes its state on each symbol that it reads.", *lines])

    def draw(self, rng: np.random.Generator, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _uniform(self, rng, depths)

    def apply(self, states: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return self.table[moves, states]

    def move_text(self, move: Move) -> str:
        return f"read {self.move_fields[0][move[0]]}"

    def state_text(self, state: State) -> str:
        return f"S{state[0]}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArithmeticChain(TracedTask):
    """Add, subtract and multiply by one digit at a time, modulo a power of ten."""

    name = "arithmetic_chain"
    digits: _Digits = 6

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.digits, 10

    @property
    def move_fields(self) -> list[list[str]]:
        return [["+", "-", "×"], list(string.digits)]

    @property
    def rules(self) -> str:
        modulus = 10**self.digits
        return f"Each move changes a number, modulo {modulus}: it stays from 0 to {modulus - 1}."

    def draw(self, rng: np.random.Generator, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, moves = _uniform(self, rng, depths)
        shape = moves.shape[:2]
        terms, factors = rng.integers(1, 10, shape), rng.choice(_FACTORS, shape)
        moves[..., 1] = np.where(moves[..., 0] == 2, factors, terms)
        return starts, moves

    def apply(self, states: np.ndarray, moves: np.ndarray) -> np.ndarray:
        powers = 10 ** np.arange(self.digits)[::-1]
        number, (kind, digit) = states @ powers, moves.T
        return (
            np.choose(kind, [number + digit, number - digit, number * digit])[:, None]
            // powers
            % 10
        )

    def move_text(self, move: Move) -> str:
        return f"{('add', 'subtract', 'multiply by')[move[0]]} {move[1]}"

    def state_text(self, state: State) -> str:
        return str(int("".join(map(str, state))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CircuitTrace(TracedTask):
    """Follow bits through a reversible circuit, with one gate in each layer."""

    name = "circuit_trace"
    bits: _Several = 8

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.bits, 2

    @property
    def move_fields(self) -> list[list[str]]:
        """A gate flips its target if both its controls are 1. The last control is always 1."""
        wires = [f"x{n}" for n in range(1, self.bits + 1)]
        return [[f"{x}^=" for x in wires], [*wires, "on"], [f"&{x}" for x in (*wires, "on")]]

    @property
    def rules(self) -> str:
        return f"A string holds the bits x1 to x{self.bits}, from the left. Each move sets one."

    def draw(self, rng: np.random.Generator, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, moves = _uniform(self, rng, depths)
        controls = moves[..., 1:]
        controls[(controls == moves[..., :1]) | (rng.random(controls.shape) < 1 / 3)] = self.bits
        return starts, moves

    def apply(self, states: np.ndarray, moves: np.ndarray) -> np.ndarray:
        wires = np.pad(states, [(0, 0), (0, 1)], constant_values=1)
        flips = np.take_along_axis(wires, moves[:, 1:], axis=1).all(axis=1, keepdims=True)
        return states ^ (flips & (np.arange(self.bits) == moves[:, :1]))

    def move_text(self, move: Move) -> str:
        target = f"x{move[0] + 1}"
        match [f"x{wire + 1}" for wire in dict.fromkeys(move[1:]) if wire < self.bits]:
            case [first, second]:
                return f"{target} = {target} XOR ({first} AND {second})"
            case [only]:
                return f"{target} = {target} XOR {only}"
        return f"{target} = NOT {target}"

    def state_text(self, state: State) -> str:
        return "".join(map(str, state))


@dataclasses.dataclass(frozen=True, kw_only=True)
class VariableTrace(TracedTask):
    """Follow one-digit variables through statements that swap, add and subtract them."""

    name = "variable_trace"
    variables: _Few = 4

    @property
    def names(self) -> str:
        return string.ascii_lowercase[: self.variables]

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.variables, 10

    @property
    def move_fields(self) -> list[list[str]]:
        return [list(self.names), ["↔", "+=", "-="], list(self.names)]

    @property
    def rules(self) -> str:
        names = ", ".join(self.names)
        return f"The list [{names}] holds the values of variables. Each move is a line of Python."

    def draw(self, rng: np.random.Generator, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, moves = _uniform(self, rng, depths)
        apart = rng.integers(1, self.variables, moves.shape[:2])
        moves[..., 2] = (moves[..., 0] + apart) % self.variables
        return starts, moves

    def apply(self, states: np.ndarray, moves: np.ndarray) -> np.ndarray:
        (left, kind, right), rows, summed = moves.T, np.arange(len(states)), states.copy()
        summed[rows, left] += np.where(kind == 1, 1, -1) * states[rows, right]
        return np.where(kind[:, None] == 0, _swapped(states, left, right), summed % 10)

    def move_text(self, move: Move) -> str:
        left, right = self.names[move[0]], self.names[move[2]]
        if move[1] == 0:
            return f"{left}, {right} = {right}, {left}"
        return f"{left} = ({left} {'+' if move[1] == 1 else '-'} {right}) % 10"

    def state_text(self, state: State) -> str:
        return str(list(state))


def _uniform(
    task: TracedTask, rng: np.random.Generator, depths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    (length, values), sizes = task.state_shape, list(map(len, task.move_fields))
    starts = rng.integers(values, size=(len(depths), length))
    return starts, rng.integers(sizes, size=(len(depths), depths.max(), len(sizes)))


def _swapped(states: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    rows, swapped = np.arange(len(states)), states.copy()
    swapped[rows, first], swapped[rows, second] = states[rows, second], states[rows, first]
    return swapped
