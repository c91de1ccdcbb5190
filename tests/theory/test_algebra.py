"""Monoids and their groups, against brute force and SymPy."""

import itertools
import re

import numpy as np
import pytest
from sympy.combinatorics import Permutation, PermutationGroup

from hybrid_jax import ConfigError, tasks
from hybrid_jax.tasks import monoids, solvability
from hybrid_jax.tasks.automata import Automaton

# Sarrof, Veitsman and Hahn's table of results has the star-free languages first.
STAR_FREE = ["tomita_1", "tomita_2", "tomita_4", "tomita_7", "abcde", "ab_d_bc", "zero_then_twos"]
STAR_FREE += ["d_2", "d_3", "d_4", "d_12"]
NOT_STAR_FREE = ["parity", "aa_star", "aaaa_star", "abab_star", "tomita_3", "tomita_5", "tomita_6"]


def closure(table):
    generators = [tuple(column) for column in table.T.tolist()]
    found = new = {tuple(range(len(table)))}
    while new := {tuple(g[x] for x in f) for f in new for g in generators} - found:
        found = found | new
    return found


def groups_in(elements):
    """For each idempotent, the elements that permute its image."""
    for image in {tuple(sorted(set(e))) for e in elements if all(e[x] == x for x in e)}:
        restricted = {tuple(f[x] for x in image) for f in elements}
        permuting = [x for x in restricted if tuple(sorted(x)) == image]
        yield PermutationGroup([Permutation([image.index(y) for y in x]) for x in permuting])


def random_automaton(rng):
    """Columns that permute, that are monotone, or that are anything: all three classes occur."""
    size = rng.integers(2, 7)
    kinds = [
        lambda: rng.permutation(size),
        lambda: np.sort(rng.integers(size, size=size)),
        lambda: np.sort(rng.integers(size, size=size)),
        lambda: rng.integers(size, size=size),
    ]
    table = np.column_stack([kinds[rng.integers(4)]() for _ in range(rng.integers(2, 4))])
    return Automaton.from_table(table, np.flatnonzero(rng.random(size) < 0.5))


def accepts(automaton, string):
    state = 0
    for symbol in string:
        state = automaton.transitions[state, automaton.alphabet.index(symbol)]
    return automaton.accepting[state]


def test_the_18_regular_languages_are_classed_as_in_the_paper():
    automata = {name: task().automaton for name, task in tasks.REGULAR.items()}
    automata["parity"] = Automaton.from_regex("(0*10*1)*0*")
    expected = dict.fromkeys(STAR_FREE, True) | dict.fromkeys(NOT_STAR_FREE, False)
    assert len(expected) == 18
    assert {name: x.is_star_free() for name, x in automata.items()} == expected
    assert all(x.is_solvable() for x in automata.values())


@pytest.mark.parametrize("sample", [1024, 0], ids=["short words first", "image sets alone"])
def test_random_automata_against_brute_force(sample, monkeypatch):
    if not sample:
        monkeypatch.setattr(monoids, "_sample_size", lambda table: 1)
    rng, classes = np.random.default_rng(sample), set()
    for automaton in (random_automaton(rng) for _ in range(120)):
        if len(automaton.transition_monoid().words) > 1500:
            continue
        elements = closure(automaton.transitions)
        assert set(map(tuple, automaton.transition_monoid().elements.tolist())) == elements
        groups = list(groups_in(elements))
        assert automaton.is_star_free() == all(x.order() == 1 for x in groups)
        assert automaton.is_solvable() == all(x.is_solvable for x in groups)
        classes.add((automaton.is_star_free(), automaton.is_solvable()))
        if cycle := automaton.cycle:
            assert set(cycle.accepted) == {False, True}
            answers = [accepts(automaton, cycle.string(k)) for k in range(2 * len(cycle.accepted))]
            assert answers == [*cycle.accepted] * 2
    assert len(classes) == 3


def test_each_element_has_its_word():
    automaton = Automaton.from_regex("(a|b)*abb")
    for element, word in zip(*automaton.transition_monoid(), strict=True):
        states = np.arange(4)
        for symbol in word:
            states = automaton.transitions[states, symbol]
        assert list(states) == list(element)


def test_a_cycle_of_a_long_word():
    expression = f"({'ab' * 7}c{'ab' * 7}c)*"
    cycle = Automaton.from_regex(expression).cycle
    matches = [bool(re.fullmatch(expression, "".join(cycle.string(k)))) for k in range(4)]
    assert (matches, len(cycle.word)) == ([*cycle.accepted] * 2, 15)


def test_solvability_against_sympy():
    rng, answers = np.random.default_rng(0), set()
    for blocks, size in [(1, 4), (1, 5), (1, 6), (2, 3), (2, 4), (3, 2), (3, 3), (2, 5), (5, 2)]:
        # Permutations that keep blocks together give large groups of both kinds.
        generators = [
            np.concatenate([size * x + rng.permutation(size) for x in rng.permutation(blocks)])
            for _ in range(2)
        ]
        expected = PermutationGroup([Permutation(x.tolist()) for x in generators]).is_solvable
        assert solvability.is_solvable(np.array(generators)) == expected
        answers.add(expected)
    assert answers == {False, True}


@pytest.mark.parametrize(
    ("name", "generators", "order", "solvable"),
    [
        ("A5", (), 60, False),
        ("A4xZ5", (), 60, True),
        ("Z60", (), 60, True),
        ("S4", "swaps", 24, True),
        ("S5", "swaps", 120, False),
        ("S5", ("12340", "02413"), 20, True),
    ],
)
def test_groups(name, generators, order, solvable):
    group = Automaton.from_group(name, generators)
    plain = Automaton.from_table(group.transitions, [0])
    for automaton in (group, plain):
        assert len(automaton.accepting) == len(automaton.transition_monoid().words) == order
        assert (automaton.is_solvable(), automaton.is_star_free()) == (solvable, False)


def test_a_monoid_too_large_to_list_is_still_classed():
    rng = np.random.default_rng(0)
    anything = Automaton.from_table(rng.integers(64, size=(64, 3)), range(32))
    shuffles = Automaton.from_table(np.column_stack([rng.permutation(64) for _ in "ab"]), [0])
    for automaton in (anything, shuffles):
        assert (automaton.is_star_free(), automaton.is_solvable()) == (False, False)
    assert Automaton.from_regex(".*".join("abc" * 21), "abc").is_star_free()
    with pytest.raises(ConfigError, match="past the limit of 250,000 elements"):
        shuffles.transition_monoid()


def test_a_table_is_minimised_and_a_missing_transition_rejects():
    table = {"odd": {"a": "two"}, "two": {"a": "three"}, "three": {"a": "even"}}
    table["even"] = {"a": "odd", "b": "even"}
    automaton = Automaton.from_table(table, {"even"}, start="even")
    for string in map("".join, itertools.product("ab", repeat=6)):
        assert accepts(automaton, string) == bool(re.fullmatch("(aaaa|b)*", string))
    assert len(Automaton.from_table([[1], [2], [3], [0]], [0, 2]).accepting) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "from 1 to the limit of 1024 states"),
        (([[0]] * 1025, []), "limit of 1024 states"),
        (([[0] * 129], []), "limit of 128 symbols"),
        (([[0, 2], [0, 1]], [0]), "no row for the state 2"),
        (([[0, 1], [0]], [0]), "has 1 entries"),
        (([0, 1], [0]), "must hold transitions"),
        (([[0], [1]], [True, False]), "not a flag for each"),
        (({"p": {"a": "p"}}, ["q"]), "no row for the state 'q'"),
        (({"p": {"a": "p"}}, [], "p", "b"), "alphabet lacks"),
    ],
)
def test_a_bad_table_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Automaton.from_table(*arguments)
