"""What a task is known to demand of any model that solves it."""

import contextlib
import functools
import math
from typing import NamedTuple

from hybrid_jax import tasks
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks.automata import Automaton
from hybrid_jax.theory import catalogue, fitting, witnesses

_SWAP_TASKS = tasks.StateTracking | tasks.StateBasedRecall | tasks.Chess | tasks.EntityTracking


class Counting(NamedTuple):
    """Repeating some word takes the label round a cycle."""

    witness: str
    one_token: bool


class Memory(NamedTuple):
    """Bits that the state must hold at the hardest test. If it grows, that is the difficulty."""

    bits: int
    grows: bool = False


class Demands(NamedTuple):
    """Each is `None` if nothing is known.

    Attributes:
      counting: why the task is not star-free.
      hardness: why it is NC¹-hard.
      pair: inputs that a short window cannot tell apart.
      memory: what a state of fixed size must hold.
    """

    counting: Counting | None = None
    hardness: str | None = None
    pair: witnesses.Pair | None = None
    memory: Memory | None = None


def demands(task: tasks.Task) -> Demands:
    return _built_in_demands(task) if fitting.is_built_in(task) else Demands()


@functools.lru_cache(maxsize=32)
def _built_in_demands(task: tasks.Task) -> Demands:
    counting = hardness = None
    with contextlib.suppress(ConfigError):  # A monoid can be too large to settle.
        counting = _counting(task)
        hardness = _hardness(task)
    return Demands(counting, hardness, witnesses.far_pair(task), _memory(task))


def _automaton(task: tasks.Task) -> Automaton | None:
    """Only where the task can pose any string that the automaton might yet accept."""
    if isinstance(task, tasks.Parity | tasks.WordProblem | tasks.Regular):
        return catalogue.machine(task).automaton
    return None


def _counting(task: tasks.Task) -> Counting | None:
    if isinstance(task, _SWAP_TASKS):
        compact = getattr(task, "form", None) == "compact"
        return Counting("One swap, repeated, makes the answer alternate.", compact)
    if isinstance(task, tasks.ModularArithmetic):
        return Counting(f"1+1+…+1 counts modulo {task.modulus}.", one_token=False)
    if (automaton := _automaton(task)) and (cycle := automaton.cycle):
        subject = "Its language" if isinstance(task, tasks.Regular) else "The language of label 0"
        return Counting(f"{subject} is not star-free: {cycle}.", len(cycle.word) == 1)
    return None


def _hardness(task: tasks.Task) -> str | None:
    if isinstance(task, _SWAP_TASKS):
        return "Following swaps of five objects is NC¹-hard, since S5 is not solvable."
    if isinstance(task, tasks.BooleanFormula):
        return "Evaluating Boolean formulas is NC¹-hard."
    if (automaton := _automaton(task)) and not automaton.is_solvable():
        return "The task's monoid has a group that is not solvable, which makes it NC¹-hard."
    return None


def _memory(task: tasks.Task) -> Memory | None:
    length = max(task.test_difficulties)
    if isinstance(task, tasks.Recall | tasks.StateBasedRecall):
        return Memory(length, grows=True)
    if isinstance(task, tasks.SelectiveCopy) and not task.tail:
        # A run of the largest number asks for each of the words before it.
        offset = max(task.offsets)
        return Memory(math.ceil(max(0, min(offset, length - offset)) * math.log2(task.words)))
    if isinstance(task, tasks.DecodingRecall):
        # Each word of one half is followed by any word of the other half.
        digits = task.words.bit_length() - 1
        return Memory(min(task.words // 2, max(0, length - digits) // 2) * (digits - 1))
    return None
