"""The transition monoid of a table `[states, symbols]`, and the groups inside it.

The monoid can have nⁿ elements. Its groups are found from the sets of states that words lead to.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hybrid_jax.options import ConfigError
from hybrid_jax.tasks import solvability

Word = tuple[int, ...]
States = tuple[int, ...]

NOWHERE = -1  # The target of a transition that a partial table lacks.
MAX_ELEMENTS = 250_000
_MAX_ENTRIES, _MAX_SETS, _MAX_STEPS = 2**27, 50_000, 2**24
_SAMPLE, _SAMPLE_ENTRIES = 1024, 2**24
_LEAST_UNSOLVABLE_DEGREE = 5


class Monoid(NamedTuple):
    """The identity comes first.

    Attributes:
      elements: `[size, states]`, where each element sends each state.
      words: a shortest word for each, as numbers of symbols.
    """

    elements: np.ndarray
    words: tuple[Word, ...]


class ImageClass(NamedTuple):
    """Sets of states that words carry onto one another, one to one.

    Attributes:
      members: each set, in the order in which its word lays out the first set.
      words: for each set, that word.
    """

    members: dict[frozenset[int], States]
    words: dict[frozenset[int], Word]


def monoid(table: np.ndarray) -> Monoid:
    most = min(MAX_ELEMENTS, _MAX_ENTRIES // table.size)
    found = _first_elements(table, most + 1)
    if len(found.words) > most:
        raise ConfigError(
            f"The transition monoid is past the limit of {most:,} elements. is_star_free() and "
            "is_solvable() do not need to list it."
        )
    return found


def cycle(table: np.ndarray) -> tuple[int, Word] | None:
    """A state, and a word that moves it but brings it back when repeated. `None` if aperiodic."""
    for word, element in _elements(table, _sample_size(table)):
        recurrent = _recurrent(element)
        for state in recurrent[element[recurrent] != recurrent]:
            return int(state), word
    for states, part in _components(table):
        for images in image_classes(part, [tuple(range(len(part)))]):
            if found := _cycle_within(part, images):
                return int(states[found[0]]), found[1]
    return None


def is_solvable(table: np.ndarray) -> bool:
    """Whether every group inside the monoid is."""
    parts = [part for _, part in _components(table) if len(part) >= _LEAST_UNSOLVABLE_DEGREE]
    groups = itertools.chain(*map(_sampled_groups, parts), *map(_maximal_groups, parts))
    return all(map(solvability.is_solvable, groups))


def image_classes(table: np.ndarray, starts: Iterable[States]) -> list[ImageClass]:
    """Every set that a word leads one of `starts` to. A class comes after one that leads to it."""
    columns = table.T.tolist()
    sets = [frozenset(x) for x in starts]
    numbers, moves = {x: n for n, x in enumerate(sets)}, []
    origins: dict[int, tuple[int, int]] = {}
    for number, states in enumerate(sets):
        if len(sets) > _MAX_SETS or number * table.size > _MAX_STEPS:
            raise ConfigError(
                f"Words lead this automaton's states to over {len(sets):,} different sets, which "
                "is past the limit for analysing its monoid."
            )
        targets = [frozenset(image(column, states)) for column in columns]
        for symbol, target in enumerate(targets):
            if numbers.setdefault(target, len(sets)) == len(sets):
                origins[len(sets)] = number, symbol
                sets.append(target)
        moves.append([numbers[x] for x in targets])

    component = _strong_components(np.array(moves))
    orders: dict[int, States] = {}
    classes = []
    for first, states in enumerate(sets):
        if first in orders:
            continue
        # An order inherited from the class before is one that more transitions respect.
        source, symbol = origins.get(first, (None, 0))
        orders[first] = (
            tuple(sorted(states)) if source is None else image(columns[symbol], orders[source])
        )
        members, words = [first], {states: Word()}
        for member in members:
            for symbol, number in enumerate(moves[member]):
                if number not in orders and component[number] == component[first]:
                    orders[number] = image(columns[symbol], orders[member])
                    words[sets[number]] = (*words[sets[member]], symbol)
                    members.append(number)
        classes.append(ImageClass({sets[x]: orders[x] for x in members}, words))
    return classes


def image(column: list[int], states: Iterable[int]) -> States:
    """Where one symbol's column of the table sends `states`, in order and without repeats."""
    targets = dict.fromkeys(map(column.__getitem__, states))
    targets.pop(NOWHERE, None)
    return tuple(targets)


def shortest_word[T: Hashable](
    start: T, successors: Callable[[T], Iterable[T]], is_goal: Callable[[T], object]
) -> Word:
    """`successors` gives a node for each symbol in turn. A goal must be within reach."""
    nodes, words = [start], {start: Word()}
    for node in nodes:
        if is_goal(node):
            return words[node]
        for symbol, successor in enumerate(successors(node)):
            if successor not in words:
                words[successor] = (*words[node], symbol)
                nodes.append(successor)
    raise ValueError(f"No word leads from {start} to a goal.")


def _elements(table: np.ndarray, most: int) -> Iterator[tuple[Word, np.ndarray]]:
    """Shortest words first."""
    columns = np.pad(table.T.astype(np.int16), [(0, 0), (0, 1)], constant_values=NOWHERE)
    identity = np.arange(len(table), dtype=np.int16).tobytes()
    keys, words = [identity], {identity: Word()}
    for key in keys:
        element = np.frombuffer(key, np.int16)
        yield words[key], element
        if len(keys) < most:
            for symbol, product in enumerate(map(np.ndarray.tobytes, columns[:, element])):
                if product not in words and len(keys) < most:
                    words[product] = (*words[key], symbol)
                    keys.append(product)


def _first_elements(table: np.ndarray, most: int) -> Monoid:
    words, elements = zip(*_elements(table, most), strict=True)
    return Monoid(np.array(elements), words)


def _sample_size(table: np.ndarray) -> int:
    """A few short words often settle a question that the whole monoid is too large for."""
    return 1 + max(table.shape[1], min(_SAMPLE, _SAMPLE_ENTRIES // table.size))


def _settled(element: np.ndarray) -> np.ndarray:
    """A power of the element that sends every state onto one of its cycles, or nowhere."""
    power = np.concatenate([element, [NOWHERE]])
    for _ in range(len(element).bit_length()):
        power = power[power]
    return power


def _recurrent(element: np.ndarray) -> np.ndarray:
    return np.unique(_settled(element))[1:]


def _strong_components(table: np.ndarray) -> np.ndarray:
    sources = np.repeat(np.arange(len(table)), table.shape[1])
    edges = np.ones(table.size, bool), (sources, table.ravel())
    graph = sparse.csr_array(edges, shape=(len(table),) * 2)
    return sparse.csgraph.connected_components(graph, connection="strong")[1]


def _components(table: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """No cycle leaves a strongly connected set of states. Gives each, and its partial table."""
    component = _strong_components(table)
    for number in np.flatnonzero(np.bincount(component) > 1):
        states = np.flatnonzero(component == number)
        renumbered = np.full(len(table), NOWHERE)
        renumbered[states] = np.arange(len(states))
        yield states, renumbered[table[states]]


def _rearrangements(table: np.ndarray, images: ImageClass) -> Iterator[tuple[Word, States]]:
    """Words that lay the class's first set out on a member, but not in that member's order."""
    columns = table.T.tolist()
    for states, order in images.members.items():
        for symbol, column in enumerate(columns):
            target = image(column, order)
            if images.members.get(frozenset(target), target) != target:
                yield (*images.words[states], symbol), target


def _cycle_within(table: np.ndarray, images: ImageClass) -> tuple[int, Word] | None:
    columns, first = table.T.tolist(), next(iter(images.members))

    def successors(states: frozenset[int]) -> list[frozenset[int]]:
        return [frozenset(image(column, states)) for column in columns]

    for word, target in _rearrangements(table, images):
        back = shortest_word(frozenset(target), successors, first.__eq__)
        # The two round trips differ, so one of them moves a state.
        for trip in (word + back, images.words[frozenset(target)] + back):
            for start in first:
                state = start
                for symbol in trip:
                    state = columns[symbol][state]
                if state != start:
                    return start, trip
    return None


def _maximal_groups(table: np.ndarray) -> Iterator[np.ndarray]:
    """Schreier's generators of the group that permutes each class's sets."""
    for images in image_classes(table, [tuple(range(len(table)))]):
        targets = {target for _, target in _rearrangements(table, images)}
        if targets:
            yield np.array([list(map(images.members[frozenset(x)].index, x)) for x in targets])


def _sampled_groups(table: np.ndarray) -> Iterator[np.ndarray]:
    """For an element e: the permutations of its cycles' states by a short word and then e."""
    elements, seen = _first_elements(table, _sample_size(table)).elements, set()
    for element in elements:
        states = _recurrent(element)
        if len(states) >= _LEAST_UNSOLVABLE_DEGREE and states.tobytes() not in seen:
            seen.add(states.tobytes())
            targets = _settled(element)[elements[:, states]]
            permuting = (np.sort(targets, axis=1) == states).all(axis=1)
            yield np.searchsorted(states, np.unique(targets[permuting], axis=0))
