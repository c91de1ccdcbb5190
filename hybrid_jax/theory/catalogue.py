"""Which constructions a task has, and which of them fits a model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid_jax import mixers, tasks
from hybrid_jax.model import ModelConfig
from hybrid_jax.options import ConfigError
from hybrid_jax.tasks import counters
from hybrid_jax.theory import fitting, machines
from hybrid_jax.theory.circuit import Circuit
from hybrid_jax.theory.circuits import automata, cascade, composition, languages, programs
from hybrid_jax.theory.construction import Construction
from hybrid_jax.theory.fitting import Fit
from hybrid_jax.theory.machines import Machine
from hybrid_jax.theory.steps.swaps import Swaps

Names = Sequence[str] | str  # Of mixers. A string has commas between them.
Model = ModelConfig | Names

_MACHINES: dict[type, Callable[[Any], Machine]] = {
    tasks.Parity: machines.parity,
    tasks.WordProblem: machines.word_problem,
    tasks.Regular: machines.regular,
    tasks.Chess: machines.chess,
    tasks.ModularArithmetic: machines.modular_arithmetic,
}
_CIRCUITS: dict[type, Callable[[Any], Iterator[Circuit]]] = {
    tasks.SelectiveCopy: composition.selective_copy,
    tasks.DecodingRecall: composition.decoding_recall,
    tasks.Needle: composition.needle,
    tasks.StateTracking: programs.state_tracking,
    tasks.Recall: programs.recall,
    tasks.StateBasedRecall: programs.state_based_recall,
    tasks.FlipFlop: languages.flip_flop,
    tasks.BoundedDyck: languages.bounded_dyck,
    counters.Shuffle: languages.shuffle,
    counters.PrefixExpression: languages.prefix_expression,
    counters.EqualRuns: languages.equal_runs,
}
_METHODS = (
    automata.by_sign,
    automata.by_swaps,
    cascade.by_cascade,
    automata.by_matrices,
    automata.by_thresholds,
)


def construct(task: tasks.Task | str, model: Model = ()) -> Construction:
    """Weights that solve the task.

    Args:
      task: or its name.
      model: a config to write them into, which may be larger than they need. Or the names of the
        mixers, for the smallest such model. By default, the smallest for the first construction.
    """
    return Construction.of(require_fit(as_task(task), model))


def require_fit(task: tasks.Task, model: Model) -> Fit:
    found = best_fit(task, model)
    if found is None or found.changes:
        raise ConfigError(why_not(task, found))
    return found


def best_fit(task: tasks.Task, model: Model) -> Fit | None:
    """Of the constructions for the model's kinds of layer, that which needs the fewest changes."""
    names = () if isinstance(model, ModelConfig) else layer_names(model)
    fits = (
        fitting.fit(circuit, model, longest(task))
        if isinstance(model, ModelConfig)
        else fitting.least_fit(circuit, longest(task), names)
        for circuit in circuits(task)[0]
    )
    return min(filter(None, fits), key=lambda fit: len(fit.changes), default=None)


def why_not(task: tasks.Task, nearest: Fit | None) -> str:
    if nearest:
        return f"A construction fits these kinds of layer, but it needs {nearest.lacking}."
    found, obstacle = circuits(task)
    if not found:
        return f"{task.name} has no construction. {obstacle}".strip()
    stacks = dict.fromkeys(map(stack_of, found))
    return f"{task.name} has no construction for these layers, only for: {'; '.join(stacks)}."


def circuits(task: tasks.Task) -> tuple[list[Circuit], str]:
    """The task's circuits, and the limit that it is past if there are none."""
    return _built_in_circuits(task) if fitting.is_built_in(task) else ([], "")


@functools.lru_cache(maxsize=32)
def _built_in_circuits(task: tasks.Task) -> tuple[list[Circuit], str]:
    found: list[Circuit] = []
    try:
        if recipe := entry_for(task, _CIRCUITS):
            found += recipe(task)
        elif entry_for(task, _MACHINES):
            (own := machine(task)).check_size()
            for method in _METHODS:
                with contextlib.suppress(ConfigError):  # Each takes only some automata.
                    found.append(method(own))
    except ConfigError as error:
        return [], str(error)
    return found, ""


def machine(task: tasks.Task) -> Machine:
    to_machine = entry_for(task, _MACHINES)
    assert to_machine
    return to_machine(task)


def entry_for[T](task: tasks.Task, table: Mapping[type, T]) -> T | None:
    return next((entry for kind, entry in table.items() if isinstance(task, kind)), None)


@functools.lru_cache(maxsize=32)
def longest(task: tasks.Task) -> int:
    """The most tokens in an example."""
    rng = np.random.default_rng(0)
    stages = [*((x, True) for x in task.curriculum), (max(task.test_difficulties), False)]
    return max(task.sample(rng, 1, x, training=training).tokens.size for x, training in stages)


def as_task(task: tasks.Task | str) -> tasks.Task:
    return tasks.Task.named(task) if isinstance(task, str) else task


def layer_names(model: Names) -> tuple[str, ...]:
    names = model.split(",") if isinstance(model, str) else model
    return tuple(mixers.MixerConfig.named(name.strip()).name for name in names)


def stack_of(circuit: Circuit) -> str:
    homes = [step.home for step in circuit.steps if step.home != "mlp"]
    repeated = len(homes) > 1 and len(set(homes)) == 1
    stack = f"{len(homes)} × {homes[0]}" if repeated else " then ".join(homes)
    swaps = any(isinstance(step, Swaps) for step in circuit.steps)
    return stack + " (with negative eigenvalues)" * swaps
