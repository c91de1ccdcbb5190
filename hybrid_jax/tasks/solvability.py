"""Whether a group of permutations is solvable, without listing its elements."""

import dataclasses
import itertools
import math
from collections.abc import Iterable

import numpy as np

from hybrid_jax.options import ConfigError

_MAX_PRODUCTS = 3 * 10**6


def is_solvable(generators: np.ndarray) -> bool:
    """Follows the derived series of the group that the rows of `[count, degree]` generate."""
    group, work = _Chain(generators.shape[1]), itertools.count()
    group.extend(generators, work)
    while group.order > 1:
        derived = _Chain(group.degree)
        pairs = itertools.combinations(group.generators, 2)
        derived.extend((np.argsort(x[y])[y[x]] for x, y in pairs), work)
        # The list grows until it is closed under conjugation.
        conjugates = (y[x[np.argsort(y)]] for x in derived.generators for y in group.generators)
        derived.extend(conjugates, work)
        if group.too_large or derived.order == group.order:
            return False
        group = derived
    return True


@dataclasses.dataclass
class _Level:
    """A group, by where it can send one point. The next level is what fixes that point."""

    point: int
    returning: dict[int, np.ndarray]  # For each image of the point, an element that undoes it.
    generators: list[np.ndarray] = dataclasses.field(default_factory=list)


class _Chain:
    """Schreier and Sims's stabiliser chain, built as Knuth does. `x[y]` is y and then x."""

    def __init__(self, degree: int) -> None:
        self.degree, self.identity = degree, np.arange(degree)
        self.generators: list[np.ndarray] = []
        self.levels: list[_Level] = []

    @property
    def order(self) -> int:
        return math.prod(len(level.returning) for level in self.levels)

    @property
    def too_large(self) -> bool:
        """For a solvable group, by Dixon's bound. The chain is then left unfinished."""
        return self.order**3 > 24 ** (self.degree - 1)

    def extend(self, elements: Iterable[np.ndarray], work: itertools.count) -> None:
        for element in elements:
            if self.too_large:
                return
            if self._add(element, 0, work):
                self.generators.append(element)

    def _add(self, element: np.ndarray, depth: int, work: itertools.count) -> bool:
        if self._has(element, depth, work):
            return False
        if depth == len(self.levels):
            point = int(np.argmax(element != self.identity))
            self.levels.append(_Level(point, {point: self.identity}))
        level = self.levels[depth]
        level.generators.append(element)
        waiting = [element[np.argsort(x)] for x in level.returning.values()]
        for x in waiting:
            if (image := int(x[level.point])) not in level.returning:
                level.returning[image] = np.argsort(x)
                waiting += [generator[x] for generator in level.generators]
            elif self._add(level.returning[image][x], depth + 1, work) and self.too_large:
                break
        return True

    def _has(self, element: np.ndarray, depth: int, work: itertools.count) -> bool:
        for level in self.levels[depth:]:
            if next(work) > _MAX_PRODUCTS:
                raise ConfigError(
                    f"A group on {self.degree} states is past the limit of {_MAX_PRODUCTS:,} "
                    "products for deciding whether it is solvable."
                )
            if (back := level.returning.get(int(element[level.point]))) is None:
                return False
            element = back[element]
        return bool((element == self.identity).all())
