"""Problems that are solved step by step, and the three ways in which a model may answer them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from hybrid_jax.options import ConfigError, Count
from hybrid_jax.tasks import rendering
from hybrid_jax.tasks.base import NO_LABEL, Batch, Task

Arm = Literal["direct", "trace", "tool"]
type State = tuple[int, ...]
type Move = tuple[int, ...]

MAX_DEPTH = 4096
END, GO, CALL, RETURN = range(4)
_SPECIAL = ("<end>", "<go>", "<call>", "<return>")
_ABSENT = -1
_BASELINE_PROBLEMS = 1024


class Problem(NamedTuple):
    """If the task `plans`, the moves are one shortest solution, and only their end is shown."""

    start: State
    moves: tuple[Move, ...]


class Step(NamedTuple):
    """Of an answer. Either part may be missing."""

    move: Move | None
    state: State | None


class Answer(NamedTuple):
    steps: Sequence[Step]
    final: State | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TracedTask(Task):
    """A state, and moves that change it. The difficulty is the depth: the number of moves.

    Every move can be undone, so no later move repairs an error.

    Attributes:
      curriculum: each stage trains on all depths up to its own.
      arm: `direct` gives the result at once; `trace` writes each numbered move and its state;
        `tool` calls a solver, and then repeats its result.
      plans: the result is moves that reach a target, instead of the state after given ones.
    """

    plans: ClassVar[bool] = False
    curriculum: tuple[Count, ...] = (32,)
    test_difficulties: tuple[Count, ...] = (2, 4, 8, 12, 16, 24, 32)
    arm: Arm = "trace"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deepest > MAX_DEPTH:
            raise ConfigError(f"Depth {self.deepest} is past the limit of {MAX_DEPTH}.")

    @property
    def deepest(self) -> int:
        return max(*self.curriculum, *self.test_difficulties)

    @property
    def state_shape(self) -> tuple[int, int]:
        """A state's entries, and the values that each can take."""
        raise NotImplementedError

    @property
    def move_fields(self) -> list[list[str]]:
        """For each entry of a move, the names of its values."""
        raise NotImplementedError

    @property
    def rules(self) -> str:
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Starts `[B,S]` and moves `[B,D,M]`. Those past a row's depth are legal, and unused."""
        raise NotImplementedError

    def apply(self, states: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """One move in each row."""
        raise NotImplementedError

    def plan(self, start: State, target: State) -> tuple[Move, ...]:
        """A shortest way, if the task `plans`."""
        raise NotImplementedError

    def move_text(self, move: Move) -> str:
        raise NotImplementedError

    def state_text(self, state: State) -> str:
        raise NotImplementedError

    def problems(self, rng: np.random.Generator, count: int, depth: int) -> list[Problem]:
        starts, moves = (x.tolist() for x in self.draw(rng, np.full(count, depth)))
        return [Problem(tuple(x), tuple(map(tuple, y))) for x, y in zip(starts, moves, strict=True)]

    def replay(self, start: State, moves: Sequence[Move]) -> list[State]:
        """The start, and the state after each move."""
        shaped = np.array(moves, int).reshape(1, -1, len(self.move_fields))
        return list(map(tuple, self._states(np.array([start]), shaped)[0].tolist()))

    @property
    def vocab_size(self) -> int:
        return len(self.symbols)

    def sample(
        self, rng: np.random.Generator, size: int, difficulty: int, *, training: bool
    ) -> Batch:
        depths = rng.integers(1 if training else difficulty, difficulty + 1, size)
        starts, moves = self.draw(rng, depths)
        moves = np.pad(moves, [(0, 0), (0, difficulty - moves.shape[1]), (0, 0)], "edge")
        prompt, result, trace = self._parts(starts, moves, depths)
        end, call, back = (np.full((size, 1), token) for token in (END, CALL, RETURN))
        # Each part, and whether the model writes it.
        parts = {
            "direct": [(result, True)],
            "trace": [(trace, True)],
            "tool": [(call, True), (result, False), (back, False), (result, True)],
        }[self.arm]
        parts = [(prompt, False), *parts, (end, True)]
        tokens = np.hstack([part for part, _ in parts])
        labels = np.hstack([part if own else np.full_like(part, NO_LABEL) for part, own in parts])
        order = np.argsort(tokens == _ABSENT, axis=1, kind="stable")
        tokens, labels = (np.take_along_axis(x, order, axis=1) for x in (tokens, labels))
        return Batch(np.maximum(tokens[:, :-1], END), labels[:, 1:])

    @property
    def longest_answer(self) -> int:
        """In tokens, at the deepest depth."""
        ((_, result, trace),) = map(
            self._encoded, self.problems(np.random.default_rng(0), 1, self.deepest)
        )
        return (
            1 + {"direct": len(result), "trace": len(trace), "tool": 2 * len(result) + 2}[self.arm]
        )

    def prompt(self, problem: Problem) -> list[int]:
        return self._encoded(problem)[0]

    def solve(self, row: Sequence[int]) -> list[int]:
        """The tool: works out the result from the tokens of the row's prompt."""
        given, size = list(row[: row.index(GO)]), self.state_shape[0]
        start = tuple(token - self._offsets[-1] for token in given[:size])
        if self.plans:
            moves = self.plan(start, tuple(token - self._offsets[-1] for token in given[size:]))
        else:
            numbered = np.reshape(given[size:], (-1, len(self.move_fields) + 1))
            moves = tuple(map(tuple, (numbered - self._offsets[:-1])[:, 1:].tolist()))
        return [*self._encoded(Problem(start, moves))[1], RETURN]

    def read(self, tokens: Sequence[int]) -> Answer:
        """What a model wrote after the prompt, as far as it keeps to the arm's form."""
        tokens, size = list(tokens), self.state_shape[0]
        if self.arm == "tool" and RETURN in tokens:
            tokens = tokens[tokens.index(RETURN) + 1 :]
        fields = list(range(1, len(self.move_fields) + 1))
        state = [len(fields) + 1] * size
        form = [0, *fields, *state] if self.arm == "trace" else fields if self.plans else state
        records = []
        for record in itertools.batched(tokens, len(form)):
            kinds = np.searchsorted(self._offsets, record, side="right") - 1
            if kinds.tolist() != form:
                break
            records.append(tuple((record - self._offsets[kinds]).tolist()))
        if self.arm == "trace":
            steps = [Step(record[1:-size], record[-size:]) for record in records]
            return Answer(steps, steps[-1].state if steps else None)
        if self.plans:
            return Answer([Step(move, None) for move in records], None)
        return Answer([], records[0] if records else None)

    def chance(self, difficulty: int) -> float:
        length, values = self.state_shape
        return 0.0 if self.plans else float(values) ** -length

    def baseline(self, difficulty: int) -> float:
        """Ignore the moves, and answer with the start."""
        depths = np.full(_BASELINE_PROBLEMS, difficulty)
        starts, moves = self.draw(np.random.default_rng(0), depths)
        ends = functools.reduce(self.apply, moves.swapaxes(0, 1), starts)
        return max(self.chance(difficulty), float((ends == starts).all(axis=1).mean()))

    def render(self, tokens: np.ndarray, labels: np.ndarray) -> str:
        return rendering.aligned(tokens[tokens != END], labels[tokens != END], self.symbols)

    @property
    def _alphabets(self) -> list[list[str]]:
        """Of the steps' numbers, of each entry of a move, and of states."""
        numbers = [f"{n}." for n in range(1, self.deepest + 1)]
        values = [self.state_text((x,)).strip("[]") for x in range(self.state_shape[1])]
        return [numbers, *self.move_fields, values]

    @functools.cached_property
    def symbols(self) -> list[str]:
        return [*_SPECIAL, *itertools.chain(*self._alphabets)]

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return np.cumsum([len(_SPECIAL), *map(len, self._alphabets[:-1])])

    def _states(self, starts: np.ndarray, moves: np.ndarray) -> np.ndarray:
        states = itertools.accumulate(moves.swapaxes(0, 1), self.apply, initial=starts)
        return np.stack(list(states), axis=1)

    def _encoded(self, problem: Problem) -> list[list[int]]:
        arrays = np.array([problem.start]), np.array([problem.moves])
        return [x[0].tolist() for x in self._parts(*arrays, np.array([len(problem.moves)]))]

    def _parts(self, starts: np.ndarray, moves: np.ndarray, depths: np.ndarray) -> list[np.ndarray]:
        """The tokens of the prompts, results and traces, absent past each row's depth."""
        size, depth, _ = moves.shape
        states = self._states(starts, moves) + self._offsets[-1]
        numbers = np.broadcast_to(np.arange(depth)[:, None], (size, depth, 1))
        numbered = np.dstack([numbers, moves]) + self._offsets[:-1]
        final, go = states[np.arange(size), depths], np.full((size, 1), GO)

        def steps(x: np.ndarray) -> np.ndarray:
            return np.where(numbers < depths[:, None, None], x, _ABSENT).reshape(size, -1)

        given, result = (
            (final, steps(numbered[..., 1:])) if self.plans else (steps(numbered), final)
        )
        trace = steps(np.dstack([numbered, states[:, 1:]]))
        return [np.hstack([states[:, 0], given, go]), result, trace]
