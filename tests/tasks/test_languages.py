"""Formal languages against their definitions, and automata against Python's `re`."""

import collections
import functools
import itertools
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hybrid_jax import ConfigError, tasks
from hybrid_jax.tasks.automata import Automaton
from hybrid_jax.training import data
from tests.tasks.reading import examples

PAIRS = dict(zip("([{<ABCD", ")]}>abcd", strict=True))


def runs(text):
    return [(symbol, len(list(run))) for symbol, run in itertools.groupby(text)]


def balanced(text, opening, closing, limit=99):
    depths = [0, *itertools.accumulate((x == opening) - (x == closing) for x in text)]
    return depths[-1] == min(depths) == 0 and max(depths) <= limit


def complete(text):
    missing = list(itertools.accumulate(("~&?45".find(x) for x in text), initial=1))
    return missing[-1] == 0 and 0 not in missing[:-1]


def equal_runs(letters, text):
    return text == "".join(x * (len(text) // len(letters)) for x in letters)


def nested(text, limit):
    stack = []
    for symbol in text:
        if symbol in PAIRS and len(stack) < limit:
            stack.append(PAIRS[symbol])
        elif not stack or stack.pop() != symbol:
            return False
    return not stack


def flip_flop(text):
    if not re.fullmatch("w[01]([wri][01])*r[01]", text):
        return False
    return not re.search("w0(i.|r.)*r1|w1(i.|r.)*r0", text)


MEMBER = {
    "tomita_1": lambda x: "0" not in x,
    "tomita_2": lambda x: x == "10" * (len(x) // 2),
    "tomita_3": lambda x: (
        not any(a == "1" and m % 2 and n % 2 for (a, m), (_, n) in itertools.pairwise(runs(x)))
    ),
    "tomita_4": lambda x: "000" not in x,
    "tomita_5": lambda x: x.count("0") % 2 == x.count("1") % 2 == 0,
    "tomita_6": lambda x: (x.count("0") - x.count("1")) % 3 == 0,
    "tomita_7": lambda x: x.count("10") <= 1,
    "aa_star": lambda x: len(x) % 2 == 0,
    "aaaa_star": lambda x: len(x) % 4 == 0,
    "abab_star": lambda x: x == "abab" * (len(x) // 4),
    **{f"d_{n}": lambda x, n=n: balanced(x, "a", "b", n) for n in (2, 3, 4, 12)},
    "abcde": lambda x: [symbol for symbol, _ in runs(x)] == list("abcde"),
    "ab_d_bc": lambda x: x.count("d") == 1 and x.rfind("a") < x.find("d") < (x + "c").find("c"),
    "zero_then_twos": lambda x: x.rstrip("2").endswith("0"),
    **dict.fromkeys(
        ("dyck_1", "shuffle_2", "shuffle_4", "shuffle_6"),
        lambda x: all(balanced(x, *pair) for pair in PAIRS.items()),
    ),
    "boolean_3": complete,
    "boolean_5": complete,
    **{"n".join(x) + "n": functools.partial(equal_runs, x) for x in ("ab", "abc", "abcd")},
    "bounded_dyck": lambda x: nested(x, 3),
    "flip_flop": flip_flop,
}


def endings(name, symbols, text):
    """If any string of the language starts with `text`, one of these completes it."""
    if name.startswith(("dyck", "shuffle")):
        return ["".join(y * (text.count(x) - text.count(y)) for x, y in PAIRS.items())]
    if name == "bounded_dyck":
        while text != (
            text := re.sub("|".join(re.escape(x + y) for x, y in PAIRS.items()), "", text)
        ):
            pass
        return ["".join(PAIRS.get(x, "") for x in reversed(text))]
    if name.startswith(("boolean", "d_")):
        return [("0" if name[0] == "b" else "b") * n for n in range(5 * len(text))]
    if name.startswith("anbn"):
        return ["".join(x * text.count("a") for x in symbols)[len(text) :]]
    if name == "abcde":
        return ["abcde"[n:] for n in range(6)]
    if name == "flip_flop":
        return ["w0r0", "0w0r0", "1w0r0"]
    return ["".join(x) for n in range(4) for x in itertools.product(symbols, repeat=n)]


def test_the_paper_has_27_with_parity():
    assert (len(tasks.REGULAR) + 1, len(tasks.COUNTERS)) == (18, 9)
    assert set(MEMBER) == {*tasks.REGULAR, *tasks.COUNTERS, "bounded_dyck", "flip_flop"}


@pytest.mark.parametrize("name", MEMBER)
def test_strings_belong_and_labels_are_the_true_next_symbols(name):
    task, member = tasks.Task.named(name), MEMBER[name]
    task = task.override("depth", 3) if name == "bounded_dyck" else task
    for words, labels in examples(task, 24, 10, training=True):
        assert member("".join(words))
        for text, label in zip(itertools.accumulate(words), labels, strict=True):
            possible = {
                x
                for x in task.symbols
                if any(member(text + x + end) for end in endings(name, task.symbols, text + x))
            }
            assert set(label) == possible | set("$" * member(text)), text


@pytest.mark.parametrize("name", tasks.REGULAR)
def test_an_expression_is_its_definition(name):
    automaton = tasks.REGULAR[name]().automaton
    length = {1: 9, 2: 9, 3: 6}.get(len(automaton.alphabet), 5)
    words = np.array(list(itertools.product(range(len(automaton.alphabet)), repeat=length)))
    for word, accepted in zip(words, automaton.accepting[automaton.run(words)], strict=True):
        texts = itertools.accumulate(automaton.alphabet[x] for x in word)
        assert list(accepted) == [MEMBER[name](text) for text in texts]


@pytest.mark.parametrize("name", MEMBER)
def test_each_bin_holds_its_own_lengths(name):
    task = tasks.Task.named(name)
    for above, longest in itertools.pairwise((0, *task.test_difficulties)):
        tokens, labels, _ = data.examples(task, 0, data.Split.TEST, 0, longest, 32)
        lengths = (labels >= 0).sum(axis=1)
        assert above < lengths.min() <= (above + longest) / 2 < lengths.max() or name == "flip_flop"
        assert tokens.shape == (32, longest)
        assert tokens.max() < task.vocab_size
        assert labels.max() < task.label_count


def test_kinds_of_bracket_really_interleave():
    texts = ["".join(words) for words, _ in examples(tasks.Task.named("shuffle_2"), 100, 20)]
    assert sum(not nested(text, 99) for text in texts) > 15


def test_regular_strings_are_varied():
    short = tasks.Regular(expression="a*b*c|d{5}", test_difficulties=(4, 5))
    counts = collections.Counter("".join(words) for words, _ in examples(short, 5, 3000))
    assert len(counts) == 6
    assert min(counts.values()) > 300
    texts = ["".join(x) for x, _ in examples(tasks.Task.named("zero_then_twos"), 100, 300)]
    assert sum("2" * 20 in text for text in texts) > 20


def test_a_string_has_one_fingerprint_in_every_bin():
    task = tasks.Task.named("anbn")
    short, long = (data.examples(task, 0, data.Split.TRAIN, 0, n, 64).fingerprints for n in (4, 8))
    assert set(short) < set(long)


def test_the_shortcut_labels_each_token_alike():
    # In {0,1,2}*02*, a 2 gets one label, so the shortcut needs all of a string's 2s to have it.
    task, scores = tasks.Task.named("zero_then_twos"), []
    for words, labels in examples(task, 50, 3000):
        kinds = {label for word, label in zip(words, labels, strict=True) if word == "2"}
        scores.append([kinds <= {"012"}, kinds <= {"012$"}])
    assert task.baseline(50) == pytest.approx(np.mean(scores, axis=0).max(), abs=0.03)
    assert task.chance(50) < task.baseline(50)
    assert tasks.Task.named("tomita_2").baseline(100) == 1


def test_flip_flop_is_sparse_in_tests_alone():
    task = tasks.FlipFlop(test_ignore_share=0.98)
    draws = (data.examples(task, 0, split, 0, 512, 64).tokens[:, 2:-2:2] for split in data.Split)
    assert [(x == 4).mean() for x in draws] == pytest.approx([0.8, 0.8, 0.98], abs=0.01)
    assert task.baseline(512) > 0.1 > tasks.FlipFlop().baseline(512)


EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "c", "", ".", "[ab]", "[^a]", r"\w"]),
    lambda inner: st.one_of(
        st.tuples(inner, inner).map("".join),
        st.tuples(inner, inner).map("|".join),
        st.tuples(
            inner, st.sampled_from(["", "*", "+", "?", "*?", "{2}", "{,2}", "{1,3}", "{2,}"])
        ).map(lambda x: "({}){}".format(*x)),
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(EXPRESSIONS)
def test_an_automaton_agrees_with_re_and_is_minimal(expression):
    automaton = Automaton.from_regex(f"^({expression})$", "abc")
    words = np.array(list(itertools.product(range(3), repeat=4)))
    assert automaton.accepting[0] == bool(re.fullmatch(expression, ""))
    for word, accepted in zip(words, automaton.accepting[automaton.run(words)], strict=True):
        texts = itertools.accumulate("abc"[x] for x in word)
        assert list(accepted) == [bool(re.fullmatch(expression, text)) for text in texts]
    apart = automaton.accepting[:, None] != automaton.accepting
    for _ in apart:
        apart |= apart[automaton.transitions[:, None], automaton.transitions[None]].any(axis=2)
    assert (apart != np.eye(len(apart), dtype=bool)).all()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("(ab", "malformed: missing \\)"),
        ("a{99999999999}", "malformed"),
        (r"(a)\1", "back-references"),
        ("a(?=b)", "look-arounds"),
        ("a$b", "inner anchors"),
        ("[ab]*a[ab]{30}", "limit of 1024 states"),
        ("((a{99}){99}){99}", "limit of 5000 parts"),
        ("(" * 900 + "a" + ")" * 900, "nested too deeply"),
        (r"(\w?){900}", "limit on the ways"),
        ("a" * 2001, "limit of 2000 characters"),
        ("[\0-\uffff]", "limit of 128 symbols"),
        (".*", "Set alphabet"),
        ("a{200}", "no string of 1 to 100 symbols"),
    ],
    ids=lambda x: ascii(x[:20]),
)
def test_a_bad_expression_is_named(expression, message):
    with pytest.raises(ConfigError, match=message):
        data.probe(tasks.Regular(expression=expression))


SYNTAX_FRAGMENTS = st.sampled_from(
    [*"a0,{}[]()|*+?.^$- é\n", "{,", "{1,2}", "{,1}", "[^", "(?:", "(?P<x>", "(?#", "[+-]", "a-z"]
    + [f"\\{x}" for x in "dDwWsSAZn.-$/ \\]"]
    + [r"\x30", r"\u00e9", r"\060"]
)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@settings(max_examples=600)
@given(st.lists(SYNTAX_FRAGMENTS, max_size=6).map("".join))
@example("[{,]")
@example(r"[+-]?\d+")
@example("^a$|^0$")
def test_expression_matches_re_or_raises_accurate_error(expression):
    alphabet = "a0,{]- é\n٣"
    try:
        pattern = re.compile(expression)
    except re.error:
        with pytest.raises(ConfigError, match="malformed"):
            Automaton.from_regex(expression, alphabet)
        return
    try:
        automaton = Automaton.from_regex(expression, alphabet)
    except ConfigError as error:
        cause = r"\^|\$|\\A|\\Z" if "anchors" in str(error) else r"[*+?}]\+"
        assert re.search(cause, expression), error  # noqa: PT017
        return
    assert automaton.accepting[0] == bool(pattern.fullmatch(""))
    words = np.array(list(itertools.product(range(len(alphabet)), repeat=3)))
    for word, accepted in zip(words, automaton.accepting[automaton.run(words)], strict=True):
        texts = itertools.accumulate(alphabet[x] for x in word)
        assert accepted.tolist() == [bool(pattern.fullmatch(text)) for text in texts]


def test_symbol_outside_the_alphabet_is_rejected_only_if_no_class_matches_it():
    automaton = Automaton.from_regex(r"[+-]?\d+")
    assert automaton.alphabet == tuple("+-0123456789")
    assert (automaton.rejects_symbol("x"), automaton.rejects_symbol("٣")) == (True, False)


@pytest.mark.parametrize("name", tasks.Task.members())
def test_every_task_refuses_a_difficulty_past_the_limit(name):
    with pytest.raises(ConfigError, match="past the limit of 65536"):
        tasks.Task.members()[name](curriculum=8, test_difficulties=2**16 + 1)
