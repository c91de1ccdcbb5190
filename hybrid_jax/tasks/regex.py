"""From a regular expression to a transition table, within fixed limits.

Python's own parser and matcher define the syntax and each character class. `re` has no public
interface to its syntax tree, so this module alone imports its private ones.
"""

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from hybrid_jax.options import ConfigError

MAX_STATES, MAX_SYMBOLS, MAX_CHARACTERS = 1024, 128, 2000
_MAX_NODES, _MAX_WORK = 5000, 2 * 10**6

Item = tuple[Any, Any]  # Of the syntax tree: an opcode and its argument.

_CLASS_OPCODES = ("LITERAL", "NOT_LITERAL", "ANY", "IN", "CATEGORY")
# What \d, \s and \w, or their negations, add to a default alphabet.
_CATEGORY_SYMBOLS = {
    "DIGIT": string.digits,
    "SPACE": string.whitespace,
    "WORD": string.ascii_letters + string.digits + "_",
}
_UNSUPPORTED_FEATURES = {
    "AT": "inner anchors or word boundaries",
    "ASSERT": "look-arounds",
    "ASSERT_NOT": "look-arounds",
    "FAILURE": "look-arounds",
    "GROUPREF": "back-references",
    "GROUPREF_EXISTS": "back-references",
    "SUBPATTERN": "flags",
    "ATOMIC_GROUP": "atomic groups",
    "POSSESSIVE_REPEAT": "possessive repeats",
}


def can_match_symbol(expression: str, symbol: str) -> bool:
    """Whether any character class of `expression` matches `symbol`."""
    return any(_compile_class(item).fullmatch(symbol) for item in _parse(expression)[1])


def determinised(
    expression: str, alphabet: str | None
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """The alphabet, the transitions from state 0, and which states accept."""
    pattern, classes = _parse(expression)
    named = {x for item in classes for x in itertools.islice(_list_symbols(item), MAX_SYMBOLS**2)}
    symbols = tuple(dict.fromkeys(alphabet) if alphabet else sorted(named))
    if not 0 < len(symbols) <= MAX_SYMBOLS:
        raise ConfigError(
            f"The alphabet needs from 1 to the limit of {MAX_SYMBOLS} symbols. Set alphabet."
        )
    graph = _Graph(symbols)
    try:
        last = graph.pattern(pattern, graph.node())
    except RecursionError as error:
        raise ConfigError("The expression's brackets are nested too deeply.") from error

    subsets, rows = [graph.closure([0])], []
    numbers, work = {subsets[0]: 0}, 0
    for subset in subsets:
        reached: list[list[int]] = [[] for _ in symbols]
        for node in subset & graph.steps.keys():
            for symbol in graph.steps[node]:
                reached[symbol].append(node + 1)
        closures = {nodes: graph.closure(nodes) for nodes in set(map(tuple, reached))}
        for target in (closures[tuple(nodes)] for nodes in reached):
            if numbers.setdefault(target, len(subsets)) == len(subsets):
                subsets.append(target)
        if len(subsets) > MAX_STATES:
            raise ConfigError(f"The expression is past the limit of {MAX_STATES} states.")
        work += sum(map(len, [*reached, *closures.values()]))
        if work > _MAX_WORK:
            raise ConfigError("The expression is past the limit on the ways in which it can match.")
        rows.append([numbers[closures[tuple(nodes)]] for nodes in reached])
    return symbols, np.array(rows), np.array([last in subset for subset in subsets])


def _parse(expression: str) -> tuple[Iterable[Item], list[Item]]:
    """Returns the syntax tree, and the character classes in it."""
    if len(expression) > MAX_CHARACTERS:
        raise ConfigError(f"The expression is past the limit of {MAX_CHARACTERS} characters.")
    try:
        pattern = _parser.parse(expression)
        if pattern.state.flags != re.UNICODE:
            raise NotImplementedError("flags")
        return pattern, list(_list_classes(pattern, is_first=True, is_last=True))
    except (re.error, OverflowError) as error:
        raise ConfigError(f"The expression {expression!r} is malformed: {error}.") from error
    except RecursionError as error:
        raise ConfigError("The expression's brackets are nested too deeply.") from error
    except NotImplementedError as error:
        raise ConfigError(
            f"The expression {expression!r} cannot have {error}. It may use characters, classes, "
            "groups, | and repeats."
        ) from error


def _list_classes(pattern: Any, is_first: bool, is_last: bool) -> Iterator[Item]:
    """Raises for an unsupported item. An anchor at either end of the whole has no effect."""
    for index, (opcode, argument) in enumerate(pattern):
        at_start, at_end = is_first and index == 0, is_last and index == len(pattern) - 1
        if opcode.name in _CLASS_OPCODES:
            yield opcode, argument
        elif opcode.name == "BRANCH":
            for branch in argument[1]:
                yield from _list_classes(branch, at_start, at_end)
        elif opcode.name == "SUBPATTERN" and not any(argument[1:3]):
            yield from _list_classes(argument[3], at_start, at_end)
        elif opcode.name in ("MAX_REPEAT", "MIN_REPEAT"):
            yield from _list_classes(argument[2], is_first=False, is_last=False)
        elif opcode.name != "AT" or not (
            (at_start and "BEGINNING" in argument.name) or (at_end and "END" in argument.name)
        ):
            raise NotImplementedError(_UNSUPPORTED_FEATURES.get(opcode.name, opcode.name))


def _list_symbols(item: Item) -> Iterable[str]:
    """Returns the characters that a class names, whether it accepts or excludes them."""
    opcode, argument = item
    match opcode.name:
        case "LITERAL" | "NOT_LITERAL":
            return chr(argument)
        case "RANGE":
            return map(chr, range(argument[0], argument[1] + 1))
        case "CATEGORY":
            return _CATEGORY_SYMBOLS.get(argument.name.rpartition("_")[2], "")
        case "IN":
            return itertools.chain.from_iterable(map(_list_symbols, argument))
    return ""


def _compile_class(item: Item) -> re.Pattern[str]:
    return _compiler.compile(_parser.SubPattern(_parser.State(), [item]), re.UNICODE.value)


class _Graph:
    """Thompson's construction. A symbol leads from a node to the next one; a jump is free."""

    def __init__(self, symbols: tuple[str, ...]) -> None:
        self.symbols = symbols
        self.jumps: list[list[int]] = []
        self.steps: dict[int, list[int]] = {}

    def node(self, *sources: int) -> int:
        if len(self.jumps) == _MAX_NODES:
            raise ConfigError(
                f"Written out, the expression is past the limit of {_MAX_NODES} parts."
            )
        for source in sources:
            self.jumps[source].append(len(self.jumps))
        self.jumps.append([])
        return len(self.jumps) - 1

    def pattern(self, pattern: Iterable[Item], start: int) -> int:
        """Adds it after `start`, and returns its last node."""
        end = start
        for opcode, argument in pattern:
            if opcode.name in _CLASS_OPCODES:
                accepts = _compile_class((opcode, argument)).fullmatch
                self.steps[self.node(end)] = [n for n, x in enumerate(self.symbols) if accepts(x)]
                end = self.node()
            elif opcode.name == "BRANCH":
                end = self.node(*[self.pattern(branch, end) for branch in argument[1]])
            elif opcode.name == "SUBPATTERN":
                end = self.pattern(argument[3], end)
            elif opcode.name != "AT":
                end = self._add_repeat(end, *argument)
        return end

    def closure(self, nodes: Iterable[int]) -> frozenset[int]:
        found, waiting = set(), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += self.jumps[node]
        return frozenset(found)

    def _add_repeat(self, end: int, min_count: int, max_count: int, item: Iterable[Item]) -> int:
        def add_copy(start: int) -> int:
            last = self.pattern(item, start)
            return self.node(last) if last == start else last  # An empty item counts as a part.

        for _ in range(min_count):
            end = add_copy(end)
        if max_count == _parser.MAXREPEAT:
            loop = self.node(end)
            self.jumps[add_copy(loop)].append(loop)
            return self.node(loop)
        exits = [end]
        for _ in range(max_count - min_count):
            exits.append(add_copy(exits[-1]))
        return self.node(*exits) if max_count > min_count else end
