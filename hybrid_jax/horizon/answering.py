"""Has one of our models answer problems, in its task's arm."""

from collections.abc import Sequence

from hybrid_jax import generation
from hybrid_jax.model import HybridLM
from hybrid_jax.tasks import traced
from hybrid_jax.tasks.traced import Answer, Problem, TracedTask

_BATCH_SIZE = 256


def answer(model: HybridLM, task: TracedTask, problems: Sequence[Problem]) -> list[Answer]:
    """Greedily. There is room for the task's deepest answer, so that a plan may take a detour."""
    tool = generation.Tool(traced.CALL, task.solve) if task.arm == "tool" else None
    answers: list[Answer] = []
    for start in range(0, len(problems), _BATCH_SIZE):
        prompts = [task.prompt(problem) for problem in problems[start : start + _BATCH_SIZE]]
        rows = generation.generate(
            model, prompts, task.longest_answer, stop_tokens=[traced.END], tool=tool
        )
        answers += map(task.read, rows)
    return answers
