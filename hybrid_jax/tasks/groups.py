"""Symmetric, alternating and cyclic groups and their products, as automata."""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.automata import Automaton

MAX_ORDER = 5040


class _Factor(NamedTuple):
    kind: str
    degree: int

    @property
    def order(self) -> int:
        if self.kind == "Z":
            return self.degree
        return max(1, math.factorial(min(self.degree, 20)) // (2 if self.kind == "A" else 1))

    def permutations(self) -> np.ndarray:
        """In lexical order, so that the identity is first."""
        every = np.array(list(itertools.permutations(range(self.degree))))
        inversions = np.triu(every[:, :, None] > every[:, None]).sum(axis=(1, 2))
        return every[inversions % 2 == 0] if self.kind == "A" else every

    def actions(self) -> list[np.ndarray]:
        """The elements as permutations. A cyclic group turns one cycle for each of its primes."""
        if self.kind != "Z":
            return [self.permutations()]
        lengths, rest = [], self.degree
        for prime in range(2, self.degree + 1):
            if rest % prime == 0:
                lengths.append(math.gcd(rest, prime ** rest.bit_length()))
                rest //= lengths[-1]
        elements = np.arange(self.degree, dtype=np.int16)
        return [(elements[:, None] + elements[:length]) % length for length in lengths]

    def names(self) -> list[str]:
        if self.kind == "Z":
            return [str(x) for x in range(self.degree)]
        return ["".join(map(str, x)) for x in self.permutations()]

    def products(self, right: np.ndarray) -> np.ndarray:
        """`[order, len(right)]`. Element x times y is x rearranged as y says: `x[y[i]]`."""
        if self.kind == "Z":
            return (np.arange(self.degree)[:, None] + right) % self.degree
        every, place = self.permutations(), self.degree ** np.arange(self.degree)
        numbers = np.zeros(self.degree**self.degree, np.int16)
        numbers[every @ place] = np.arange(len(every))
        return numbers[every @ place[np.argsort(every[right], axis=1)].T]


class Group(NamedTuple):
    """The automaton's state is the number of the product so far, and 0 is the identity."""

    elements: tuple[str, ...]
    automaton: Automaton


@functools.lru_cache(maxsize=16)
def group(name: str, generators: Sequence[str | int] = ()) -> Group:
    """A group such as `S5` or `A4xZ5`, over all its elements, its `swaps` or those named.

    A permutation is named by its values, as in 10234, and a product's parts are joined by colons.
    """
    factors = _factors(name)
    elements = tuple(map(":".join, itertools.product(*(x.names() for x in factors))))
    alphabet = _alphabet(name, factors, elements, generators)
    numbers, orders = {x: n for n, x in enumerate(elements)}, [x.order for x in factors]
    parts = np.unravel_index([numbers[x] for x in alphabet], orders)
    table = np.zeros((1, len(alphabet)), np.int16)
    for factor, right in zip(factors, parts, strict=True):
        table = table[:, None] * factor.order + factor.products(right).astype(np.int16)
        table = table.reshape(-1, len(alphabet))
    numbered = np.arange(len(elements))
    coordinates = zip(factors, np.unravel_index(numbered, orders), strict=True)
    actions = tuple(action[own] for factor, own in coordinates for action in factor.actions())
    return Group(elements, Automaton(alphabet, table, numbered == 0, actions=actions))


def _factors(name: str) -> list[_Factor]:
    matches = [
        re.fullmatch(r"\s*([SAZ])_?([1-9]\d{0,8})\s*", x) for x in re.split("[X×*]", name.upper())
    ]
    if not all(matches):
        raise ConfigError(f"A group is Sn, An, Zn or a product, such as A4xZ5; got {name!r}.")
    factors = [_Factor(x[1], int(x[2])) for x in matches if x]
    if not 1 < math.prod(x.order for x in factors) <= MAX_ORDER:
        raise ConfigError(f"{name} must have from 2 elements to the limit of {MAX_ORDER}.")
    return factors


def _alphabet(
    name: str, factors: list[_Factor], elements: tuple[str, ...], generators: Sequence[str | int]
) -> tuple[str, ...]:
    (kind, degree), *others = factors
    if tuple(generators) == ("swaps",):
        if kind != "S" or others:
            raise ConfigError(f"Only a symmetric group has swaps; got {name}.")
        return tuple(x for x in elements if sum(map(str.__ne__, x, elements[0])) == 2)
    # A flag turns 10234 into a number.
    chosen = tuple(str(x).zfill(1 if kind == "Z" else degree) for x in generators)
    for stranger in set(chosen) - set(elements):
        raise ConfigError(f"{name} has no element {stranger!r}. One of them is {elements[1]}.")
    if len(set(chosen)) < len(chosen):
        raise ConfigError(f"generators repeats an element: {chosen}.")
    return chosen or elements
