"""The training loop: each member has its own curriculum, checkpoints and stopping point."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from absl import logging
from etils import epath

from hybrid_jax import options
from hybrid_jax.tasks import NO_LABEL, Stage
from hybrid_jax.training import checkpoints, data, hosts, scoring
from hybrid_jax.training.cell import Cell, Member
from hybrid_jax.training.data import Split, Stream
from hybrid_jax.training.program import Controls, Program, Rows, TrainState
from hybrid_jax.training.scoring import MemberScores
from hybrid_jax.training.sharding import ENSEMBLE


@dataclasses.dataclass
class Progress:
    """One member's history, as of its last validation."""

    stage: int
    finished: bool = False
    diverged: bool = False
    curve: list[dict[str, float]] = dataclasses.field(default_factory=list)
    # False in a checkpoint without this field, whose run may have trained on held-out text.
    excludes_held_out_text: bool = False


class CancelledError(Exception):
    """Another thread has called `Ensemble.cancel`."""


class Ensemble:
    """Members that train in one compiled program, all from the same step."""

    def __init__(
        self, cell: Cell, program: Program, folders: Mapping[Member, epath.Path], step: int
    ) -> None:
        """Loads each member's checkpoint of `step` from its folder, unless `step` is 0."""
        self.task, self.train, self.program = cell.task, cell.train, program
        self._run_ids = [cell.get_run_id(member) for member in folders]
        # Held while the state changes, and free while a model compiles or computes.
        self._state_lock, self._is_cancelled = threading.RLock(), False
        self.members, self.folders = list(folders), list(folders.values())
        self.step = self._resumed_from = self._saved_step = step
        self.seconds_waiting_for_data = 0.0
        # Idle copies of the last member fill the ensemble axis up to a multiple of its devices.
        spare = -len(folders) % program.mesh.shape[ENSEMBLE]
        self._slots = np.minimum(np.arange(len(folders) + spare), len(folders) - 1)

        extents = (self.task.extent(Split.TEST, level) for level in self.task.test_difficulties)
        self._test_counts = [x.examples if x else self.train.test_examples for x in extents]
        by_seed = {seed: self._test_set(seed) for seed in {m.seed for m in self.members}}
        tests = zip(*(by_seed[member.seed] for member in self.members), strict=True)
        self._test_fingerprints, self._test_scored = map(np.stack, tests)
        self._seen = np.zeros(self._test_fingerprints.shape, bool)
        self._new_fingerprints: list[np.ndarray] = []  # Of the batches that `_seen` omits.
        if step:
            self._restore()
        else:
            seeds = self._each([member.seed for member in self.members], np.uint32)
            self.state = program.init(seeds)
            if parameters := cell.given_parameters(seeds.tolist()):
                self.state = program.place(self.state._replace(parameters=parameters))
            first_stage = self.train.stage_due(0, len(self.task.curriculum))
            self.progress = [Progress(first_stage, excludes_held_out_text=True) for _ in folders]

    def run(
        self,
        keep_going: Callable[["Ensemble"], bool],
        saving: Callable[["Ensemble", int], None] = lambda *_: None,
    ) -> bool:
        """Trains to the end, or until `keep_going` is false after a step. True if it is done.

        The leader calls `saving` before each checkpoint, with the step of the one before.
        """
        train = self.train
        self._validate_if_due()  # `cancel` may have saved between a step and its validation.
        while not all(progress.finished for progress in self.progress):
            periods = (train.eval_every, train.checkpoint_every)
            pause = min(train.steps, *(self.step + n - self.step % n for n in periods))
            should_continue = self._train_until(pause, keep_going)
            self._validate_if_due()
            if self.step % train.checkpoint_every == 0 or not should_continue:
                self._save(saving)
            if not should_continue:
                return False
        self._save(saving)
        return True

    @property
    def has_unsaved_steps(self) -> bool:
        return self.step != self._saved_step

    def cancel(self, saving: Callable[["Ensemble", int], None]) -> None:
        """Saves the last completed step, while the thread in `run` may still be compiling.

        That thread then raises `CancelledError`, and writes nothing. It is for a single host, since
        several must save together.
        """
        if self.has_unsaved_steps:
            with self._state_lock:
                self._save(saving)
                self._is_cancelled = True
        self._is_cancelled = True

    def results(self) -> list[dict[str, Any]]:
        """Tests each member, and validates it once more, on data that did not stop it."""
        active = self._each([not progress.diverged for progress in self.progress], bool)

        def scores(split: Split, difficulty: Stage, count: int) -> MemberScores:
            streams = [Stream(self.members[slot].seed, difficulty) for slot in self._slots]
            return self._evaluate(streams, split, 0, count, active)

        def bits(name: str, split: Split, scores: MemberScores, index: int) -> dict[str, float]:
            density, nats = self.task.labels_per_byte(split), float(scores.label_loss[index])
            known = active[index] and math.isfinite(nats)
            return {name: nats * density / math.log(2)} if density and known else {}

        levels = self.task.test_difficulties
        tests = [scores(Split.TEST, *x) for x in zip(levels, self._test_counts, strict=True)]
        hardest = self.task.curriculum[-1]
        validation = scores(Split.VALIDATION, hardest, self.train.validation_examples)
        accuracy, loss, _ = validation
        parameters = hosts.fetch(self.state.parameters)
        results = []
        for index, progress in enumerate(self.progress):
            ok = not progress.diverged and bool(np.isfinite(loss[index]))
            rows = zip(levels, tests, self._seen[index], self._test_scored[index], strict=True)
            test_sets = np.sort(self._test_fingerprints[index]).tolist()
            checksum = checkpoints.compute_checksum(_get_member(parameters, index))
            results.append(
                {
                    "status": "ok" if ok else "diverged",
                    "resumed_from": self._resumed_from,
                    "parameters_checksum": checksum,
                    "test_set_digests": list(map(options.digest, test_sets)),
                    "excludes_held_out_text": progress.excludes_held_out_text,
                    "validation_accuracy": ok * float(accuracy[index]),
                    "validation_loss": float(loss[index]) if ok else None,
                    **bits("validation_bits_per_byte", Split.VALIDATION, validation, index),
                    "curve": progress.curve,
                    "tests": [
                        {
                            "difficulty": level,
                            "accuracy": ok * float(test.accuracy[index]),
                            **bits("bits_per_byte", Split.TEST, test, index),
                            "overlap": seen.mean(where=scored),
                            "test_examples": int(scored.sum()),
                        }
                        for level, test, seen, scored in rows
                    ],
                }
            )
        return results

    def _train_until(self, pause: int, keep_going: Callable[["Ensemble"], bool]) -> bool:
        active, streams = self._active(), self._streams()
        weight_decay = self._each([member.weight_decay for member in self.members], np.float32)
        steps, size, should_continue = range(self.step, pause), self.train.batch_size, True
        share = self._share(streams, Split.TRAIN)
        batches = data.training_batches(self.task, streams, steps, size, share)
        for batch in self._read_batches(batches):
            rates = [
                member.learning_rate * self.train.rate_factor(member.schedule, self.step)
                for member in self.members
            ]
            controls = Controls(self._each(rates, np.float32), weight_decay, active)
            rows = Rows(batch.tokens, batch.labels, self._dropout_seeds())
            sums = scoring.compute_gradients(self.task, self.program, self.state, rows, active)
            with self._state_lock:
                self._check_not_cancelled()
                self.state = self.program.update(self.state, sums, controls)
                self.step += 1
                self._new_fingerprints.append(batch.fingerprints)
            if not (should_continue := keep_going(self)):
                break
        with self._state_lock:
            self._update_seen()
        self._seen = hosts.on_any(self._seen)
        return should_continue

    def _update_seen(self) -> None:
        if self._new_fingerprints:
            trained_on, self._new_fingerprints = np.hstack(self._new_fingerprints), []
            for index in np.flatnonzero(self._active()):
                self._seen[index] |= np.isin(self._test_fingerprints[index], trained_on[index])

    def _validate_if_due(self) -> None:
        train, active = self.train, self._active()
        if not self.step or (self.step % train.eval_every and self.step != train.steps):
            return
        curves = [self.progress[index].curve for index in np.flatnonzero(active)]
        if all(curve and curve[-1]["step"] == self.step for curve in curves):
            return
        accuracies, *_ = self._evaluate(
            self._streams(), Split.VALIDATION, self.step, train.validation_examples, active
        )
        with self._state_lock:
            self._check_not_cancelled()
            self._record_validation(accuracies, active)

    def _record_validation(self, accuracies: np.ndarray, active: np.ndarray) -> None:
        train, stages = self.train, len(self.task.curriculum)
        diverged, loss_sums = hosts.fetch((self.state.diverged, self.state.loss_sum))
        self.state = self.program.place(self.state._replace(loss_sum=np.zeros_like(loss_sums)))
        for index in np.flatnonzero(active):
            progress, accuracy = self.progress[index], float(accuracies[index])
            if diverged[index]:
                progress.finished = progress.diverged = True
                continue
            interval = (self.step - 1) % train.eval_every + 1
            progress.curve.append(
                {
                    "step": self.step,
                    "stage": progress.stage + 1,
                    "loss": float(loss_sums[index]) / interval,
                    "accuracy": accuracy,
                }
            )
            last = progress.stage == stages - 1
            target = train.stop_accuracy if last else train.advance_accuracy
            passed = target is not None and accuracy >= target
            progress.finished = (last and passed) or self.step == train.steps
            if not last:
                progress.stage = max(progress.stage + passed, train.stage_due(self.step, stages))

    def _evaluate(
        self, streams: Sequence[Stream], split: Split, step: int, count: int, active: np.ndarray
    ) -> MemberScores:
        """On `count` examples, or on all of a finite set that has fewer."""
        extents = (self.task.extent(split, x) for x in {stream.difficulty for stream in streams})
        count = min(count, max(x.examples if x else count for x in extents))
        size, share = self.train.batch_size, self._share(streams, split)
        batches = data.draw_evaluation_batches(self.task, streams, split, step, count, size, share)
        return scoring.score_batches(
            self.task, self.program, self.state, self._read_batches(batches), count, active
        )

    def _share(self, streams: Sequence[Stream], split: Split) -> data.Share | None:
        # Hosts agree on the lengths of ragged rows by each drawing all of them.
        if jax.process_count() == 1 or self.task.is_ragged:
            return None
        length = max(data.longest(self.task, split, x) for x in {s.difficulty for s in streams})
        return data.Share(*self.program.own_examples(len(streams), self.train.batch_size), length)

    def _read_batches(self, batches: Iterable[data.Examples]) -> Iterator[data.Examples]:
        """Times the host's wait. The device may still be busy with earlier steps, and wait less."""
        started = time.perf_counter()
        for batch in batches:
            self.seconds_waiting_for_data += time.perf_counter() - started
            self._check_not_cancelled()
            yield batch
            started = time.perf_counter()

    def _check_not_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _each(self, values: Sequence[Any], dtype: type) -> np.ndarray:
        return np.array(values, dtype)[self._slots]

    def _active(self) -> np.ndarray:
        unfinished = self._each([not progress.finished for progress in self.progress], bool)
        return unfinished & (np.arange(len(self._slots)) < len(self.members))

    def _streams(self) -> list[Stream]:
        streams = [
            Stream(self.members[slot].seed, self.task.curriculum[self.progress[slot].stage])
            for slot in self._slots
        ]
        # An idle member borrows a stream, so that it neither costs data nor lengthens the batch.
        active = self._active()
        return [
            s if on else streams[active.argmax()] for s, on in zip(streams, active, strict=True)
        ]

    def _dropout_seeds(self) -> np.ndarray | None:
        """One for each example, so that its mask does not depend on how the batch is shared."""
        if not self.program.uses_dropout:
            return None
        sources = (np.random.SeedSequence([member.seed, self.step]) for member in self.members)
        return self._each([x.generate_state(self.train.batch_size) for x in sources], np.uint32)

    def _test_set(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """By difficulty: each example's fingerprint, and whether it has a label."""
        shape = len(self._test_counts), max(self._test_counts)
        fingerprints, scored = np.zeros(shape, np.uint64), np.zeros(shape, bool)
        levels = zip(self.task.test_difficulties, self._test_counts, strict=True)
        for index, (level, count) in enumerate(levels):
            for rows, test in data.draw_blocks(self.task, seed, Split.TEST, level, count):
                fingerprints[index, rows] = test.fingerprints
                scored[index, rows] = (test.labels != NO_LABEL).any(axis=1)
        return fingerprints, scored

    def _save(self, saving: Callable[["Ensemble", int], None]) -> None:
        with self._state_lock:
            self._check_not_cancelled()
            if not self.has_unsaved_steps:
                return
            self._update_seen()
            state = hosts.fetch(self.state)
            if hosts.leads():
                saving(self, self._saved_step)
            for index, (folder, run_id) in enumerate(zip(self.folders, self._run_ids, strict=True)):
                arrays = _stored(_get_member(state, index), self._seen[index])
                progress = dataclasses.asdict(self.progress[index])
                checkpoints.save(folder, self.step, run_id, arrays, progress)
            self._saved_step = self.step

    def _restore(self) -> None:
        abstract = self.program.abstract_state(len(self._slots))
        blank = jax.tree.map(lambda x: np.empty(x.shape[1:], x.dtype), abstract)
        like = _stored(blank, self._seen[0])
        loaded, damaged = [], np.zeros(len(self.folders), bool)
        for index, folder in enumerate(self.folders):
            try:
                loaded.append(checkpoints.load(folder, self.step, self._run_ids[index], like))
            except checkpoints.VerificationError as error:
                logging.error("%s cannot be read: %s", folder / str(self.step), error)
                damaged[index] = True
        if (damaged := hosts.on_any(damaged)).any():
            raise checkpoints.DamagedError([self.folders[n] for n in np.flatnonzero(damaged)])
        self.progress = [Progress(**progress) for _, progress in loaded]
        stacked = jax.tree.map(lambda *x: np.stack(x), *(loaded[slot][0] for slot in self._slots))
        self._seen = stacked.pop("seen")[: len(self.members)]
        self.state = self.program.place(TrainState(**stacked))


def _get_member(arrays: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index, ...], arrays)


def _stored(state: TrainState, seen: np.ndarray) -> dict[str, Any]:
    return state._asdict() | {"seen": seen}
