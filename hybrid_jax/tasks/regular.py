"""Regular languages: one generator, driven by an automaton."""

import dataclasses
import functools

import numpy as np

from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.automata import Automaton
from hybrid_jax.tasks.languages import END, Language, bins, define

_MAX_TABLE = 2**25


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regular(Language):
    """The strings of a regular expression, each position labelled with what may come next.

    Half the strings are uniform among those of their length. The rest favour long runs of a symbol,
    which test what a model holds on to, and which uniform strings almost never have.

    Attributes:
      expression: in Python's syntax. It must match the whole string.
      alphabet: the symbols; by default the characters that the expression names.
    """

    name = "regex"
    expression: str = "(a|b)*abb"
    alphabet: str | None = None

    @functools.cached_property
    def automaton(self) -> Automaton:
        return Automaton.from_regex(self.expression, self.alphabet)

    @property
    def symbols(self) -> tuple[str, ...]:
        return self.automaton.alphabet

    @property
    def next_sets(self) -> list[list[str]]:
        return [np.array([*self.symbols, END])[row].tolist() for row in self._labelling[0]]

    @property
    def state_labels(self) -> np.ndarray:
        """The label on reaching each live state of the automaton."""
        return self._labelling[1]

    def has_length(self, lengths: np.ndarray) -> np.ndarray:
        return _log_counts(self.automaton, int(lengths.max()))[lengths, 0] > -np.inf

    def strings(
        self, rng: np.random.Generator, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        table, size, longest = self.automaton.transitions, len(lengths), int(lengths.max())
        counts, rows = _log_counts(self.automaton, longest), np.arange(size)
        stickiness = np.log(lengths) * rng.uniform(-1, 1, size).clip(0)
        left = (lengths - 1 - np.arange(longest)[:, None]).clip(0)[..., None]
        tokens, states = np.zeros((2, longest, size), int)
        for at, noise in enumerate(rng.gumbel(size=(longest, size, len(self.symbols)))):
            # Row -1 is still all zeros: the start state.
            targets = table[states[at - 1]]
            noise[rows, tokens[at - 1]] += stickiness * (at > 0)
            tokens[at] = (counts[left[at], targets] + noise).argmax(axis=1)
            states[at] = targets[rows, tokens[at]]
        return tokens.T, self.state_labels[states.T]

    @functools.cached_property
    def _labelling(self) -> tuple[np.ndarray, np.ndarray]:
        """Each set that occurs, as flags, and the number of each state's."""
        automaton = self.automaton
        flags = np.column_stack([automaton.live[automaton.transitions], automaton.accepting])
        met = automaton.live & np.isin(np.arange(len(flags)), automaton.transitions)
        labels = np.zeros(len(flags), int)
        sets, labels[met] = np.unique(flags[met], axis=0, return_inverse=True)
        return sets, labels


def _log_counts(automaton: Automaton, longest: int) -> np.ndarray:
    """By length and state: the log of the number of ways to acceptance, for `longest` or more."""
    if (
        longest * automaton.transitions.size > 8 * _MAX_TABLE
        or longest * len(automaton.live) > _MAX_TABLE
    ):
        raise ConfigError(
            f"Length {longest} is past the limit for an automaton of {len(automaton.live)} states."
        )
    return _log_counts_to(automaton, 1 << (longest - 1).bit_length())


@functools.lru_cache(maxsize=64)
def _log_counts_to(automaton: Automaton, longest: int) -> np.ndarray:
    counts = np.empty((longest + 1, len(automaton.accepting)))
    counts[0] = np.where(automaton.accepting, 0, -np.inf)
    for length in range(longest):
        counts[length + 1] = np.logaddexp.reduce(counts[length][automaton.transitions], axis=1)
    return counts


def _nested(depth: int) -> str:
    return "(a" * depth + "b)*" * depth


# With `parity`, these are the paper's 18. Each has its lengths: first those of training.
_LANGUAGES: dict[str, tuple[str, str, tuple[int, ...]]] = {
    "tomita_1": ("1*", "Ones alone.", (100, 150)),
    "tomita_2": ("(10)*", "10, repeated.", (100, 150)),
    "tomita_3": (
        "0*((11)+0+|1(11)*(00)+)*1*",
        "No odd run of ones has an odd run of zeros next.",
        (100, 150),
    ),
    "tomita_4": ("(0?0?1)*0?0?", "No three zeros in a row.", (100, 150)),
    "tomita_5": ("(00|11|(01|10)(00|11)*(01|10))*", "Zeros and ones are both even.", (100, 150)),
    "tomita_6": ("(10|(0|11)(01)*(1|00))*", "Zeros and ones are as many, modulo 3.", (100, 150)),
    "tomita_7": ("0*1*0*1*", "At most four runs, from zeros on.", (100, 150)),
    "aa_star": ("(aa)*", "An even number of a's.", (500, 600)),
    "aaaa_star": ("(aaaa)*", "A multiple of four a's.", (500, 600)),
    "abab_star": ("(abab)*", "abab, repeated.", (500, 600)),
    **{
        f"d_{depth}": (
            _nested(depth),
            f"One kind of bracket, nested at most {depth} deep.",
            (100, 200),
        )
        for depth in (2, 3, 4, 12)
    },
    "abcde": ("a+b+c+d+e+", "Runs of five letters in order.", (200, 300)),
    "ab_d_bc": ("[ab]*d[bc]*", "{a,b}*d{b,c}*: one d changes the alphabet.", (50, 100)),
    "zero_then_twos": ("[012]*02*", "{0,1,2}*02*: the last digit other than 2 is 0.", (50, 100)),
}
REGULAR = {
    name: define(Regular, name, summary, expression=expression, **bins(*lengths))
    for name, (expression, summary, lengths) in _LANGUAGES.items()
}
