"""What each mixer can express: exact weights, an automaton compiler, and lower bounds."""

from hybrid_jax.tasks.automata import Automaton, Cycle
from hybrid_jax.theory.barrington import FormulaEvaluator, to_swaps
from hybrid_jax.theory.catalogue import construct
from hybrid_jax.theory.circuits.composition import decoding_window
from hybrid_jax.theory.compiler import Recognizer, compile_automaton
from hybrid_jax.theory.construction import Construction
from hybrid_jax.theory.demonstrations import confuse_windows, run_of_ones
from hybrid_jax.theory.inside import look_inside
from hybrid_jax.theory.predictions import Prediction, predict
from hybrid_jax.theory.theorems import NotExpressibleError, Theorem

__all__ = [
    "Automaton",
    "Construction",
    "Cycle",
    "FormulaEvaluator",
    "NotExpressibleError",
    "Prediction",
    "Recognizer",
    "Theorem",
    "compile_automaton",
    "confuse_windows",
    "construct",
    "decoding_window",
    "look_inside",
    "predict",
    "run_of_ones",
    "to_swaps",
]
