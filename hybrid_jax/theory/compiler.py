"""From an automaton to a model that recognises its language."""

import dataclasses
from collections.abc import Callable, Sequence

from hybrid_jax.options import ConfigError, unknown
from hybrid_jax.tasks.automata import Automaton
from hybrid_jax.theory import fitting
from hybrid_jax.theory.circuit import Circuit
from hybrid_jax.theory.circuits import automata, cascade
from hybrid_jax.theory.construction import Construction
from hybrid_jax.theory.machines import Machine

TARGETS: dict[str, Callable[[Machine], Circuit]] = {
    "ids4": automata.by_matrices,
    "rnn_ssm": automata.by_thresholds,
    "delta_product": automata.by_swaps,
    "mamba": cascade.by_cascade,
}


@dataclasses.dataclass(frozen=True)
class Recognizer(Construction):
    """Its label at each position is 1 if the string so far is in the language.

    Attributes:
      automaton: the least one. Token i is its symbol i, and one more stands for the empty string.
    """

    automaton: Automaton

    def accepts(self, string: Sequence[str]) -> bool:
        """Runs the model on a string of characters, or on a list of symbols' names."""
        numbers = {symbol: number for number, symbol in enumerate(self.automaton.alphabet)}
        if foreign_symbols := sorted(set(string) - numbers.keys()):
            if any(map(self.automaton.rejects_symbol, foreign_symbols)):
                return False
            raise unknown("symbol", foreign_symbols[0], numbers)
        tokens = [numbers[symbol] for symbol in string] or [len(numbers)]
        return bool(self.predict([tokens])[0, -1])


def compile_automaton(automaton: Automaton, mixer: str) -> Recognizer:
    """Weights that follow the automaton, in the smallest model that the method allows.

    Args:
      automaton: it is minimised first.
      mixer: `ids4` or `rnn_ssm` for any automaton, `delta_product` for one whose symbols permute
        its states, or `mamba` for a star-free one.

    Raises:
      NotExpressibleError: if a theorem says that no such weights exist.
      ConfigError: if the automaton is past a limit, or not one that the method takes.
    """
    if mixer not in TARGETS:
        raise unknown("mixer to compile to:", mixer, TARGETS)
    if not isinstance(automaton, Automaton):
        raise ConfigError(f"Compile an Automaton, as from Automaton.from_regex; got {automaton!r}.")
    least = automaton.minimised()
    machine = Machine(least, least.accepting.astype(int), 2, len(least.alphabet) + 1)
    if mixer != "mamba":  # Its refusal by the theorem holds at any size.
        machine.check_size()
    circuit = TARGETS[mixer](machine)
    fit = fitting.least_fit(circuit, 1, () if mixer == "mamba" else [mixer])
    assert fit
    built = Construction.of(fit)
    return Recognizer(built.model, built.summary, least)
