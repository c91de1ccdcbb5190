"""Deterministic finite automata."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from hybrid_jax.options import ConfigError
from hybrid_jax.tasks import monoids, regex, solvability

_DEAD = object()


class Cycle(NamedTuple):
    """Shows that a language counts: `prefix`, then `word` k times, then `suffix`.

    Attributes:
      accepted: whether that string is in the language, by k modulo this tuple's length.
    """

    prefix: tuple[str, ...]
    word: tuple[str, ...]
    suffix: tuple[str, ...]
    accepted: tuple[bool, ...]

    def string(self, repeats: int) -> tuple[str, ...]:
        return self.prefix + self.word * repeats + self.suffix

    def __str__(self) -> str:
        joint = " " * any(len(symbol) > 1 for symbol in self.string(1))
        prefix, word, suffix = (repr(joint.join(part)) if part else "" for part in self[:3])
        string = " + ".join(filter(None, [prefix, f"{word} * k", suffix]))
        counts = " or ".join(str(k) for k, accepted in enumerate(self.accepted) if accepted)
        return f"{string} is accepted just when k % {len(self.accepted)} is {counts}"


@dataclasses.dataclass(frozen=True, eq=False)
class Automaton:
    """It starts in state 0.

    Attributes:
      alphabet: the name of each symbol.
      transitions: `[states, symbols]`, the next state.
      accepting: `[states]`.
      actions: if the states are a group's elements and the identity alone accepts, each of its
        factors as `[states, degree]` permutations.
      expression: the regular expression that it was made from, if any.
    """

    alphabet: tuple[str, ...]
    transitions: np.ndarray
    accepting: np.ndarray
    actions: tuple[np.ndarray, ...] = dataclasses.field(default=(), repr=False)
    expression: str | None = None

    def rejects_symbol(self, symbol: str) -> bool:
        """Whether a string with this symbol from outside the alphabet is known not to match."""
        return self.expression is not None and not regex.can_match_symbol(self.expression, symbol)

    @classmethod
    def from_regex(cls, expression: str, alphabet: str | None = None) -> Self:
        """The least automaton of the strings that `re.fullmatch` accepts.

        The alphabet is by default the characters that the expression names.
        """
        automaton = cls(*regex.determinised(expression, alphabet)).minimised()
        return dataclasses.replace(automaton, expression=expression)

    @classmethod
    def from_table(
        cls,
        table: Mapping[Any, Mapping[Any, Hashable]] | Sequence[Sequence[int]] | np.ndarray,
        accepting: Collection[Hashable],
        start: Hashable | None = None,
        alphabet: Sequence[str] | None = None,
    ) -> Self:
        """The least automaton in which `table[state][symbol]` is the next state.

        Args:
          table: mappings, where a missing transition rejects; or rows of numbers of states.
          accepting: states.
          start: the table's first state by default.
          alphabet: the symbols, in the order of the columns; by default the keys, or 0, 1, ...
        """
        rows = _rows(table, alphabet)
        symbols = tuple(dict.fromkeys(alphabet or (x for row in rows.values() for x in row)))
        if not 0 < len(symbols) <= regex.MAX_SYMBOLS:
            raise ConfigError(f"A table needs from 1 to the limit of {regex.MAX_SYMBOLS} symbols.")
        start = next(iter(rows)) if start is None else start
        for symbol in {x for row in rows.values() for x in row}.difference(symbols):
            raise ConfigError(f"The table has the symbol {symbol!r}, which alphabet lacks.")
        for state in (start, *accepting, *(x for row in rows.values() for x in row.values())):
            if isinstance(state, bool | np.bool_):
                raise ConfigError("accepting lists the accepting states, not a flag for each.")
            if not isinstance(state, Hashable) or state not in rows:
                raise ConfigError(f"The table has no row for the state {state!r}.")
        numbers = {x: n for n, x in enumerate(dict.fromkeys([start, *rows, _DEAD]))}
        targets = [[numbers[rows.get(q, {}).get(x, _DEAD)] for x in symbols] for q in numbers]
        flags = np.isin(np.arange(len(numbers)), [numbers[state] for state in accepting])
        return cls(symbols, np.array(targets), flags).minimised()

    @staticmethod
    def from_group(name: str, generators: Sequence[str | int] | str = ()) -> "Automaton":
        """The words whose product is the identity, in a group such as `S5` or `A4xZ5`.

        The alphabet is every element, or `"swaps"`, or the elements named.
        """
        from hybrid_jax.tasks import groups  # It builds on this module.

        named = (generators,) if isinstance(generators, str) else tuple(generators)
        return groups.group(name, named).automaton.minimised()

    def minimised(self) -> Self:
        """Splits classes of states until no symbol tells two states of one class apart."""
        classes, count = self.accepting.astype(int), 0
        if self.actions:  # Its inverse tells an element from every other.
            classes, count = np.arange(len(classes)), len(classes)
        while count != (count := len(np.unique(classes))):
            signatures = np.column_stack([classes, classes[self.transitions]])
            classes = np.unique(signatures, axis=0, return_inverse=True)[1]
        members, numbers = [0], np.full(len(classes), -1)
        numbers[classes[0]] = 0
        for state in members:
            targets = self.transitions[state]
            for target in targets[numbers[classes[targets]] < 0]:
                if numbers[classes[target]] < 0:
                    numbers[classes[target]] = len(members)
                    members.append(target)
        return dataclasses.replace(
            self,
            transitions=numbers[classes][self.transitions[members]],
            accepting=self.accepting[members],
            actions=tuple(action[members] for action in self.actions if len(members) > 1),
        )

    def transition_monoid(self) -> monoids.Monoid:
        """Every map from states to states that some word makes."""
        return monoids.monoid(self.transitions)

    def is_star_free(self) -> bool:
        """By Schützenberger's theorem: whether no word of the least automaton has a cycle."""
        return self.cycle is None

    def is_solvable(self) -> bool:
        """Whether every group in the least automaton's monoid is. If not, it is NC¹-complete."""
        if self.actions:
            return all(solvability.is_solvable(x[self.transitions[0]]) for x in self.actions)
        return monoids.is_solvable(self.minimised().transitions)

    @functools.cached_property
    def cycle(self) -> Cycle | None:
        """Why the language is not star-free, or `None` if it is."""
        least = self if self.actions else self.minimised()
        table, accepting = least.transitions, least.accepting
        if not (found := monoids.cycle(table)):
            return None

        def after(state: int, word: monoids.Word) -> int:
            return int(functools.reduce(lambda state, symbol: table[state, symbol], word, state))

        states, word = [found[0]], found[1]
        while (state := after(states[-1], word)) != states[0]:
            states.append(state)
        prefix = monoids.shortest_word(0, lambda x: table[x].tolist(), states[0].__eq__)
        suffix = monoids.shortest_word(
            (states[0], states[1]),
            lambda pair: zip(table[pair[0]].tolist(), table[pair[1]].tolist(), strict=True),
            lambda pair: accepting[pair[0]] != accepting[pair[1]],
        )
        before, repeated, last = (
            tuple(self.alphabet[x] for x in part) for part in (prefix, word, suffix)
        )
        return Cycle(
            before, repeated, last, tuple(bool(accepting[after(x, suffix)]) for x in states)
        )

    @functools.cached_property
    def live(self) -> np.ndarray:
        """For each state, whether some string leads from it to acceptance."""
        live = self.accepting
        while ((wider := live | live[self.transitions].any(axis=1)) != live).any():
            live = wider
        return live

    def run(self, symbols: np.ndarray) -> np.ndarray:
        """The state after each symbol of `[B,T]`."""
        states, state = np.empty_like(symbols), np.zeros(len(symbols), int)
        for position, column in enumerate(symbols.T):
            states[:, position] = state = self.transitions[state, column]
        return states


def _rows(table: Any, alphabet: Sequence[str] | None) -> dict[Any, dict[str, Any]]:
    if not 0 < len(table) <= regex.MAX_STATES:
        raise ConfigError(f"A table needs from 1 to the limit of {regex.MAX_STATES} states.")
    rows = {}
    for state, row in table.items() if isinstance(table, Mapping) else enumerate(table):
        if isinstance(row, Mapping):
            rows[state] = {str(symbol): target for symbol, target in row.items()}
            continue
        if not isinstance(row, Sequence | np.ndarray):
            raise ConfigError(f"The row of state {state!r} must hold transitions; got {row!r}.")
        alphabet = alphabet or [str(symbol) for symbol in range(len(row))]
        if len(set(alphabet)) != len(row) or len(alphabet) != len(row):
            raise ConfigError(
                f"The row of state {state!r} has {len(row)} entries for the symbols {alphabet}."
            )
        rows[state] = dict(zip(alphabet, row, strict=True))
    return rows
