"""Scores an answer by replaying moves, so that repeating the target earns nothing."""

from typing import Literal, NamedTuple

from hybrid_jax.tasks.traced import Answer, Move, Problem, State, TracedTask

Outcome = Literal["right", "capability", "preference", "wrong", "unparsed"]

_HIGH, _LOW, _LOPSIDED = 0.7, 0.3, 2


class Grade(NamedTuple):
    """The last three compare the sets of claimed and of replayed states, and need a trace.

    Attributes:
      outcome: a wrong trace fails by `capability` if its states go wrong, and by `preference` if
        it stops early. Without a trace, the answer is just `wrong`.
      first_error: the first step, from 1, whose move is illegal or whose state is not the replay's.
      jaccard: the State-Space Jaccard index.
    """

    outcome: Outcome
    first_error: int | None = None
    jaccard: float | None = None
    precision: float | None = None
    recall: float | None = None


def grade(task: TracedTask, problem: Problem, answer: Answer) -> Grade:
    """A plan is right if its own moves reach the target, by any route. Other answers are states."""
    replayed = task.replay(*problem)
    goal, first_error = replayed[-1], None
    if task.plans:
        if all(step.move is None for step in answer.steps):
            return Grade("unparsed")
        moves: list[Move] = []
        for move, _ in answer.steps:
            if move is None or not 0 <= move[0] < len(task.move_fields[0]):
                first_error = len(moves) + 1
                break
            moves.append(move)
        replayed = task.replay(problem.start, moves)
        right = first_error is None and replayed[-1] == goal
        # What is left to do counts too, or stopping early would cost no recall.
        wanted = {*replayed, *task.replay(replayed[-1], task.plan(replayed[-1], goal))}
    elif answer.final is None:
        return Grade("unparsed")
    else:
        right, wanted = answer.final == goal, set(replayed)

    claims = {n: step.state for n, step in enumerate(answer.steps, 1) if step.state is not None}
    if not claims:
        return Grade("right" if right else "wrong", first_error)
    errors = (n for n, state in claims.items() if [state] != replayed[n : n + 1])
    first_error = next(errors, first_error)
    claimed: set[State] = {problem.start, *claims.values()}
    shared = len(claimed & wanted)
    precision, recall = shared / len(claimed), shared / len(wanted)
    complete = not task.plans and len(answer.steps) >= len(problem.moves)
    outcome = "right" if right else _failure(precision, recall, complete or bool(first_error))
    return Grade(outcome, first_error, shared / len(claimed | wanted), precision, recall)


def _failure(precision: float, recall: float, erred: bool) -> Outcome:
    """By the paper's thresholds. Where they leave it open, by whether the trace went wrong."""
    if precision > _HIGH and recall < _LOW:
        return "preference"
    if precision < _LOW and recall < _LOW:
        return "capability"
    if precision > _LOPSIDED * recall:
        return "preference"
    return "capability" if erred or recall > _LOPSIDED * precision else "preference"
