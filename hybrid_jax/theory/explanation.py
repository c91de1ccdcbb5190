"""The text of `hybrid-jax explain`."""

import textwrap
from collections.abc import Iterable, Iterator

from hybrid_jax import tasks
from hybrid_jax.model import ModelConfig
from hybrid_jax.theory import catalogue, fitting, theorems
from hybrid_jax.theory.demands import demands
from hybrid_jax.theory.predictions import predict

_LINE = 100


def of_model(task: tasks.Task, name: str, model: ModelConfig) -> str:
    prediction = predict(task, model)
    title = f"{task.name} / {name}: {prediction.headline}"
    return _section(title, [f"Model: {model.label}.", *prediction.reasons])


def of_task(task: tasks.Task) -> str:
    """Every construction at its least size, and every lower bound."""
    sections = []
    for circuit in catalogue.circuits(task)[0]:
        fit = fitting.least_fit(circuit, catalogue.longest(task))
        assert fit
        title = f"{task.name} is expressible by {catalogue.stack_of(circuit)}"
        sections.append(_section(title, [f"Model: {fit.config.label}.", circuit.summary]))
    sections = sections or [catalogue.why_not(task, None)]
    limits = [_section(f"Lower bound on {models}", text) for models, *text in _limits(task)]
    return "\n\n".join([*sections, *(limits or ["No lower bound is known."])])


def _limits(task: tasks.Task) -> Iterator[tuple[str, str, str]]:
    counting, hardness, pair, memory = demands(task)
    if counting:
        yield "nonnegative gates", counting.witness, str(theorems.STAR_FREE)
    if counting and counting.one_token:
        yield "nonnegative eigenvalues", counting.witness, str(theorems.NONNEGATIVE_EIGENVALUES)
    if hardness:
        yield "attention and diagonal recurrences", hardness, str(theorems.THRESHOLD_CIRCUITS)
    if pair:
        text = f"At the hardest test, the windows must reach over {pair.shared + 1:,} tokens."
        yield "windowed attention", text, str(theorems.WINDOWS)
    if memory:
        text = f"At the hardest test, the state must have {memory.bits:,} bits."
        yield "a state of fixed size", text, str(theorems.MEMORY)


def _section(title: str, paragraphs: Iterable[str]) -> str:
    lines = (
        textwrap.fill(
            x, _LINE, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
        )
        for x in paragraphs
    )
    return "\n".join([title, *lines])
