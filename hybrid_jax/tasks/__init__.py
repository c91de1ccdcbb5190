"""Tasks: NumPy generators that know nothing of any model."""

from hybrid_jax.tasks.arithmetic import ModularArithmetic
from hybrid_jax.tasks.base import NO_LABEL, Batch, Stage, Task
from hybrid_jax.tasks.boolean_formula import BooleanFormula
from hybrid_jax.tasks.composition import DecodingRecall, MultiKeyRecall, Needle, SelectiveCopy
from hybrid_jax.tasks.counters import COUNTERS, BoundedDyck
from hybrid_jax.tasks.disguises import Chess, EntityTracking
from hybrid_jax.tasks.flip_flop import FlipFlop
from hybrid_jax.tasks.from_file import FileTask
from hybrid_jax.tasks.mqar import MQAR
from hybrid_jax.tasks.olmo_hybrid import Recall, StateBasedRecall, StateTracking
from hybrid_jax.tasks.parity import Parity
from hybrid_jax.tasks.puzzles import (
    AdjacentSwaps,
    ArithmeticChain,
    AutomatonRun,
    CircuitTrace,
    VariableTrace,
)
from hybrid_jax.tasks.regular import REGULAR, Regular
from hybrid_jax.tasks.text import Text
from hybrid_jax.tasks.word_problem import WordProblem

__all__ = [
    "COUNTERS",
    "MQAR",
    "NO_LABEL",
    "REGULAR",
    "AdjacentSwaps",
    "ArithmeticChain",
    "AutomatonRun",
    "Batch",
    "BooleanFormula",
    "BoundedDyck",
    "Chess",
    "CircuitTrace",
    "DecodingRecall",
    "EntityTracking",
    "FileTask",
    "FlipFlop",
    "ModularArithmetic",
    "MultiKeyRecall",
    "Needle",
    "Parity",
    "Recall",
    "Regular",
    "SelectiveCopy",
    "Stage",
    "StateBasedRecall",
    "StateTracking",
    "Task",
    "Text",
    "VariableTrace",
    "WordProblem",
]
