"""Compiled models against Python's `re`, and against tables and groups played out."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
from sympy.combinatorics import Permutation

from hybrid_jax import ConfigError, theory
from hybrid_jax.tasks import monoids
from hybrid_jax.theory import Automaton, compile_automaton, holonomy

thorough = pytest.mark.thorough


def random_expression(rng, depth=4):
    if depth == 0 or rng.random() < 0.1:
        return str(rng.choice(["a", "b", "c", "a", "b", "[ab]", "[^a]", "."]))
    x, y = (random_expression(rng, depth - 1) for _ in "xy")
    forms = [x + y, x + y, f"({x}|{y})", f"({x})*", f"({x}{y})*", f"({x})?", f"({x}){{1,2}}"]
    return forms[rng.integers(len(forms))]


def is_permutation(automaton):
    return all(len(set(column)) == len(column) for column in automaton.transitions.T)


def agrees_on_every_prefix(recognizer, expression):
    """Of every string of six symbols."""
    alphabet = recognizer.automaton.alphabet
    tokens = np.array(list(itertools.product(range(len(alphabet)), repeat=6)))
    strings = ["".join(alphabet[x] for x in row) for row in tokens]
    expected = [[bool(re.fullmatch(expression, x[:n])) for n in range(1, 7)] for x in strings]
    return (recognizer.predict(tokens) == expected).all()


def agrees_with_its_table(recognizer, length, rows=4):
    automaton = recognizer.automaton
    tokens = np.random.default_rng(0).integers(len(automaton.alphabet), size=(rows, length))
    expected = automaton.accepting[automaton.run(tokens)]
    return expected.any() and not expected.all() and (recognizer.predict(tokens) == expected).all()


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[thorough] * (n >= 2)) for n in range(60)])
def test_random_expressions_agree_with_re(seed):
    expression = random_expression(np.random.default_rng(seed))
    automaton = Automaton.from_regex(expression, "abc")
    for mixer, possible in {
        "ids4": True,
        "rnn_ssm": True,
        "mamba": automaton.is_star_free(),
        "delta_product": is_permutation(automaton),
    }.items():
        if possible:
            recognizer = compile_automaton(automaton, mixer)
            assert {layer.name for layer in recognizer.model.config.layers} == {mixer}
            assert agrees_on_every_prefix(recognizer, expression), (expression, mixer)
        else:
            with pytest.raises(ConfigError, match=r"not star-free|permutation automaton"):
                compile_automaton(automaton, mixer)


def test_a_permutation_automaton_agrees_with_re():
    expression = "(b|ab*ab*a)*(ab*)?"
    recognizer = compile_automaton(Automaton.from_regex(expression), "delta_product")
    assert agrees_on_every_prefix(recognizer, expression)


@pytest.mark.parametrize(
    ("expression", "mixer"),
    [
        ("(a|b)*abb", "mamba"),
        pytest.param("((a|b)*abb)?", "rnn_ssm", marks=thorough),
        *(
            pytest.param(*pair, marks=thorough)
            for pair in itertools.product(
                ["(b|ab*a)*", "b*a(b|ab*a)*", "[ab]*"], ["ids4", "delta_product"]
            )
        ),
        pytest.param("(ab)*", "mamba", marks=thorough),
    ],
)
def test_accepts(expression, mixer):
    recognizer = compile_automaton(Automaton.from_regex(expression), mixer)
    for string in ("", "a", "ab", "babb", "abba", "ab" * 40 + "b", "xabb"):
        assert recognizer.accepts(string) is bool(re.fullmatch(expression, string))


def test_the_answer_comes_from_the_weights():
    recognizer = compile_automaton(Automaton.from_regex("a.", "ab"), "ids4")
    assert recognizer.accepts("ab")
    recognizer.model.head.kernel[...] = recognizer.model.head.kernel[...][:, ::-1]
    assert not recognizer.accepts("ab")
    with pytest.raises(ConfigError, match="Unknown symbol 'x'"):
        recognizer.accepts("ax")


def test_parity_on_mamba_is_refused_with_the_theorem_and_a_witness():
    expression = "(0*10*1)*0*"
    with pytest.raises(theory.NotExpressibleError, match=r"'1' \* k is .* 2405.17394") as refusal:
        compile_automaton(Automaton.from_regex(expression), "mamba")
    strings = ("".join(refusal.value.witness.string(k)) for k in range(4))
    assert [bool(re.fullmatch(expression, x)) for x in strings] == [True, False] * 2
    assert "finite precision" in refusal.value.theorem.assumptions


def random_star_free(rng, states, symbols):
    """Grows one symbol at a time. Most move only a few states, which makes a deep cascade."""
    columns = []
    while len(columns) < symbols:
        column, moved = np.arange(states), rng.integers(states, size=rng.integers(states))
        column[moved] = rng.integers(states, size=len(moved))
        if monoids.cycle(np.column_stack([*columns, column])) is None:
            columns.append(column)
    return np.column_stack(columns)


def test_cascades_played_out_by_hand_find_the_state():
    rng, depths = np.random.default_rng(0), set()
    for _ in range(25):
        table = random_star_free(rng, 8, 4)
        first, levels, last = holonomy.decompose(table, np.arange(8))
        depths.add(len(levels))
        for symbols in rng.integers(4, size=(10, 30)).tolist():
            orders = [first[symbol] for symbol in symbols]
            for level in (*levels, last):
                known, places, results = (), frozenset(), []
                for symbol, order in zip(symbols, orders, strict=True):
                    results.append(level[known, places, symbol, order.reset is not None])
                    known, places = order.known, order.reset or places
                orders = results
            states = itertools.accumulate(symbols, lambda q, x: table[q, x], initial=0)  # noqa: B023
            assert orders == list(states)[1:]
    assert max(depths) >= 5


def monotone(states):
    """Symbols that generate every order-preserving map, and an accepting state in every two."""
    moves = [(n + x, n + 1 - x) for n in range(states - 1) for x in (0, 1)]
    table = [[to if state == source else state for source, to in moves] for state in range(states)]
    return Automaton.from_table(table, range(1, states, 2))


def random_table(permuting):
    rng = np.random.default_rng(0)
    columns = [
        np.roll(np.arange(64), 1),
        *(rng.choice(64, 64, replace=not permuting) for _ in "ab"),
    ]
    return Automaton.from_table(np.column_stack(columns), range(32))


@thorough
@pytest.mark.parametrize(
    ("automaton", "mixer"),
    [
        (monotone(8), "mamba"),
        (random_table(False), "ids4"),
        (random_table(False), "rnn_ssm"),
        (random_table(True), "delta_product"),
        (Automaton.from_table(Automaton.from_group("S5", "swaps").transitions, [0]), "ids4"),
    ],
    ids=["8 states", "64 on ids4", "64 on rnn_ssm", "64 on delta_product", "120 on ids4"],
)
def test_at_the_promised_sizes_and_100_000_tokens(automaton, mixer):
    assert len(automaton.accepting) in (8, 64, 120)
    assert agrees_with_its_table(compile_automaton(automaton, mixer), 100_000, rows=1)


@pytest.mark.parametrize(
    "mixer", ["ids4", *(pytest.param(x, marks=thorough) for x in ("rnn_ssm", "delta_product"))]
)
def test_a_group_of_120_elements_against_sympy(mixer):
    automaton, rng = Automaton.from_group("S5"), np.random.default_rng(0)
    recognizer = compile_automaton(automaton, mixer)
    for word in rng.choice(automaton.alphabet, (6, 30)).tolist():
        product = Permutation.rmul(*(Permutation([*map(int, x)]) for x in word))
        inverse = "".join(map(str, (~product).array_form))
        assert recognizer.accepts([*word, inverse])
        assert not recognizer.accepts([*word, inverse, "10234"])


@pytest.mark.parametrize(
    ("automaton", "mixer", "message"),
    [
        (Automaton.from_regex("a{128}"), "ids4", "130 states are past the compiler's limit of 128"),
        (Automaton.from_regex("a{32}"), "mamba", "34 states are past the cascade's limit of 32"),
        (Automaton.from_group("S6"), "ids4", "720 symbols are past"),
        (Automaton.from_regex("a*b"), "delta_product", "'a' sends both states"),
        (Automaton.from_regex("a"), "mamba2", "Did you mean 'mamba'"),
        ("a*", "ids4", "Compile an Automaton"),
    ],
    ids=range(6),
)
def test_a_refusal_names_its_cause(automaton, mixer, message):
    with pytest.raises(ConfigError, match=message):
        compile_automaton(automaton, mixer)


@thorough
def test_refusals_come_within_seconds_under_a_memory_cap():
    program = """
import resource, time
from hybrid_jax import ConfigError
from hybrid_jax.theory import Automaton, compile_automaton
from tests.theory.test_compiler import monotone

resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
sources = ["(a", "a**", "(a|b)*a(a|b){40}", "((a{99}){99}){99}", "(" * 900 + ")" * 900, "a" * 10**6]
for source in [*sources, 14, 30]:
    started = time.process_time()
    try:
        make = monotone if source in (14, 30) else Automaton.from_regex
        compile_automaton(make(source), "mamba")
    except ConfigError:
        print(time.process_time() - started)
"""
    job = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    seconds = list(map(float, job.stdout.split()))
    assert len(seconds) == 8
    assert max(seconds) < 10
