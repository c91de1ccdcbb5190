"""Boolean formulas as swaps of five objects (Barrington's theorem).

The reduction here is ordinary Python. It never evaluates the formula: the formula's shape decides
a program, and each leaf's bit picks one of two permutations. The delta-rule layer multiplies them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hybrid_jax import tasks
from hybrid_jax.options import ConfigError
from hybrid_jax.theory.catalogue import construct
from hybrid_jax.theory.construction import Construction
from hybrid_jax.theory.steps.swaps import transpositions

MAX_SYMBOLS, MAX_SWAPS = 256, 2**23
_SWAPS_IN_A_STEP = 4  # Enough for any even permutation.
_TASK = tasks.WordProblem(group="S5", generators=("swaps",))

Permutation = tuple[int, ...]  # Where it moves each slot's content.
_IDENTITY: Permutation = (0, 1, 2, 3, 4)
_TRUE: Permutation = (1, 2, 3, 4, 0)


class _Leaf(NamedTuple):
    position: int
    negated: bool


class _Gate(NamedTuple):
    """Its cost is the number of steps of its program."""

    is_and: bool
    left: "_Formula"
    right: "_Formula"
    leaves: int
    cost: int


_Formula = _Leaf | _Gate


class _Step(NamedTuple):
    position: int
    by_bit: tuple[Permutation, Permutation]


@dataclasses.dataclass(frozen=True)
class FormulaEvaluator:
    """Evaluates formulas of `&`, `|`, `~`, `0` and `1` in Polish notation.

    Attributes:
      construction: one Gated DeltaNet layer for the word problem of S5 over its swaps.
    """

    construction: Construction = dataclasses.field(default_factory=lambda: construct(_TASK))

    def evaluate(self, formula: str) -> bool:
        """Whether the model finds that the formula's swaps leave anything out of place."""
        return bool(self.construction.predict(to_swaps(formula)[None])[0, -1] != 0)


def to_swaps(formula: str) -> np.ndarray:
    """Tokens of `word_problem` on S5's swaps, whose product is the identity just if it is false."""
    symbols = "".join(formula.split()).rstrip("_")
    if len(symbols) > MAX_SYMBOLS:
        raise ConfigError(f"The formula is past the limit of {MAX_SYMBOLS} symbols.")
    tree = _parse(rest := iter(enumerate(symbols)), False)
    for position, _ in rest:
        raise ConfigError(f"The formula ends before its symbol {position + 1}.")
    tree = _balanced(tree)
    if _SWAPS_IN_A_STEP * _cost(tree) > MAX_SWAPS:
        raise ConfigError(f"The formula's program is past the limit of {MAX_SWAPS:,} swaps.")
    steps = _program(tree, _TRUE)
    return np.array([_tokens(step.by_bit[int(symbols[step.position])]) for step in steps]).ravel()


def _parse(symbols: Iterator[tuple[int, str]], negated: bool) -> _Formula:
    """Moves each negation down to the leaves."""
    position, symbol = next(symbols, (0, None))
    if symbol in ("0", "1"):
        return _Leaf(position, negated)
    if symbol == "~":
        return _parse(symbols, not negated)
    if symbol in ("&", "|"):
        return _gate((symbol == "&") != negated, _parse(symbols, negated), _parse(symbols, negated))
    if symbol is None:
        raise ConfigError("The formula lacks an operand.")
    raise ConfigError(f"A formula has only the symbols & | ~ 0 1; got {symbol!r}.")


def _gate(is_and: bool, left: _Formula, right: _Formula) -> _Gate:
    leaves, cost = _leaves(left) + _leaves(right), 2 * (_cost(left) + _cost(right))
    return _Gate(is_and, left, right, leaves, cost)


def _leaves(formula: _Formula) -> int:
    return formula.leaves if isinstance(formula, _Gate) else 1


def _cost(formula: _Formula) -> int:
    return formula.cost if isinstance(formula, _Gate) else 1


@functools.lru_cache(maxsize=2**14)
def _balanced(formula: _Formula) -> _Formula:
    """A program doubles with each level, so Spira's rule lifts a large part G out of a deep F.

    F is (G and F with G true) or F with G false.
    """
    if isinstance(formula, _Leaf):
        return formula
    direct = _gate(formula.is_and, _balanced(formula.left), _balanced(formula.right))
    part: _Formula = formula
    path = []
    while isinstance(part, _Gate) and 2 * part.leaves > formula.leaves:
        sibling, heavy = sorted((part.left, part.right), key=_leaves)
        path.append((part.is_and, sibling))
        part = heavy
    if len(path) == 1:
        return direct
    lifted = _balanced(part)
    for value in (True, False):
        if (rest := _with_constant(path, value)) is not None:
            lifted = _gate(value, lifted, _balanced(rest))
    return min(direct, lifted, key=_cost)


def _with_constant(path: Sequence[tuple[bool, _Formula]], value: bool) -> _Formula | None:
    """The formula with `value` at the end of its path. `None` if it is that constant itself."""
    rest = None
    for is_and, sibling in reversed(path):
        if rest is not None:
            rest = _gate(is_and, rest, sibling)
        elif is_and == value:
            rest = sibling
    return rest


def _program(formula: _Formula, target: Permutation) -> list[_Step]:
    """Steps that multiply to `target`, a cycle of five, if it is true, and else to the identity."""

    @functools.cache
    def steps(part: _Formula, cycle: Permutation, negated: bool) -> list[_Step]:
        if isinstance(part, _Leaf):
            pair = (cycle, _IDENTITY) if part.negated != negated else (_IDENTITY, cycle)
            return [_Step(part.position, pair)]
        if part.is_and == negated:
            # The negation is an AND. Its program for the inverse, and then the cycle itself.
            *first, (position, last) = steps(part, _inverse(cycle), not negated)
            return [*first, _Step(position, (_then(last[0], cycle), _then(last[1], cycle)))]
        # A commutator vanishes if either side does.
        x, y = _commutators()[cycle]
        parts = zip([part.left, part.right] * 2, (x, y, _inverse(x), _inverse(y)), strict=True)
        return [step for side, own in parts for step in steps(side, own, negated)]

    return steps(formula, target, False)


def _then(first: Permutation, second: Permutation) -> Permutation:
    return tuple(second[slot] for slot in first)


def _inverse(permutation: Permutation) -> Permutation:
    return tuple(map(permutation.index, _IDENTITY))


@functools.cache
def _commutators() -> dict[Permutation, tuple[Permutation, Permutation]]:
    every = itertools.permutations(_IDENTITY)
    cycles = [x for x in every if len(transpositions(np.array(x))) == len(x) - 1]
    pairs = itertools.product(cycles, repeat=2)
    return {_then(_then(x, y), _inverse(_then(y, x))): (x, y) for x, y in pairs}


@functools.cache
def _tokens(permutation: Permutation) -> list[int]:
    """Padded with a swap that undoes itself, so that no bit changes the program's length."""
    alphabet = _TASK.algebra.automaton.alphabet
    moved = [{slot for slot, x in enumerate(name) if int(x) != slot} for name in alphabet]
    tokens = [moved.index(set(pair)) for pair in transpositions(np.array(permutation))]
    return tokens + [0] * (_SWAPS_IN_A_STEP - len(tokens))
