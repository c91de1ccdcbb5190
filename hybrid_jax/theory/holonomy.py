"""A star-free automaton as a cascade of set-reset registers, after Eilenberg's holonomy.

Each level is given, for every position, a set K that has the state in it, and such that the set
before and the symbol lead into K. It gives the next level smaller sets. Where the symbol carries
the set before onto K and keeps its order, the level's register holds which of K's members are
still possible. Anywhere else it is reset to those that the set before leads to.

With no cycles, a word that comes back to a set keeps its order. So the largest sets cannot last,
and some level knows the label.
"""

import functools
from typing import NamedTuple

import numpy as np

from hybrid_jax.options import ConfigError
from hybrid_jax.tasks import monoids
from hybrid_jax.tasks.monoids import States

_MAX_CASES = 200_000
_ALWAYS_STATES, _ALWAYS_SYMBOLS = 8, 32  # Up to both of these, there is no limit on the cases.


class Order(NamedTuple):
    """What a level is told at one position.

    Attributes:
      known: K, in its own order.
      reset: the places in K that its register is to hold, or `None` to keep them.
    """

    known: States
    reset: frozenset[int] | None


class Case(NamedTuple):
    """What a level sees: K and its register a position earlier, and the present symbol.

    K is empty at the first position, and so is a register that has never been reset.
    """

    known: States
    places: frozenset[int]
    symbol: int
    resets: bool


class Cascade(NamedTuple):
    """The first level's order for each symbol, each later level's, and at last the labels."""

    first: list[Order]
    levels: list[dict[Case, Order]]
    last: dict[Case, int]


# For each set before, the symbols that can come and the level's order with each.
_Moves = dict[States, set[tuple[int, Order]]]


def decompose(table: np.ndarray, labels: np.ndarray) -> Cascade:
    """`table` has no cycles, and may be partial."""
    everything, columns = tuple(range(len(table))), table.T.tolist()
    limited = len(table) > _ALWAYS_STATES or len(columns) > _ALWAYS_SYMBOLS
    classes = monoids.image_classes(table, [everything, (0,)])
    orders = {states: order for images in classes for states, order in images.members.items()}

    @functools.cache
    def after(states: States, symbol: int) -> States:
        return orders[frozenset(monoids.image(columns[symbol], states))]

    @functools.cache
    def order_for(before: States, symbol: int, known: States) -> Order:
        if before and tuple(columns[symbol][state] for state in before) == known:
            return Order(known, None)
        return Order(known, frozenset(map(known.index, after(before or (0,), symbol))))

    @functools.cache
    def held(known: States, places: frozenset[int]) -> States:
        return orders[frozenset(known[place] for place in places)] if places else (0,)

    first = [order_for(everything, symbol, everything) for symbol in range(len(columns))]
    moves: _Moves = {before: set(enumerate(first)) for before in ((), everything)}
    levels: list[dict[Case, Order]] = []
    while True:
        level, reached, next_moves = {}, {}, _Moves()
        registers = [(States(), frozenset[int]())]
        seen = set(registers)
        for known, places in registers:
            possible = held(known, places)
            for symbol, order in moves.get(known, ()):
                if not (targets := after(possible, symbol)):
                    continue
                register = order.known, places if order.reset is None else order.reset
                before = possible if known else ()
                case = Case(known, places, symbol, order.reset is not None)
                level[case], reached[case] = order_for(before, symbol, held(*register)), targets
                next_moves.setdefault(before, set()).add((symbol, level[case]))
                if register not in seen:
                    seen.add(register)
                    registers.append(register)
            if limited and sum(map(len, [level, *levels])) > _MAX_CASES:
                raise ConfigError(
                    f"The cascade for {len(table)} states and {len(columns)} symbols is past the "
                    f"limit of {_MAX_CASES:,} cases, which holds above {_ALWAYS_STATES} states or "
                    f"{_ALWAYS_SYMBOLS} symbols."
                )
        if all(len({*labels[list(states)]}) == 1 for states in set(reached.values())):
            return Cascade(first, levels, {case: labels[x[0]] for case, x in reached.items()})
        levels.append(level)
        moves = next_moves
