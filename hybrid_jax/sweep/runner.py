"""Runs a sweep's unfinished runs, in ensembles that fit."""

import concurrent.futures
import contextlib
import functools
import importlib.metadata
import math
import threading
import time
from collections.abc import Sequence

import jax
from absl import logging
from etils import epath
from rich.console import Console

from hybrid_jax import __version__, interruption, memory
from hybrid_jax.options import ConfigError, StorageError
from hybrid_jax.sweep import batches, claims, monitoring
from hybrid_jax.sweep.config import SweepConfig
from hybrid_jax.sweep.folder import Record, SweepFolder
from hybrid_jax.sweep.plan import Job, plan
from hybrid_jax.sweep.progress import Bars
from hybrid_jax.training import checkpoints, data, hosts, mesh, program
from hybrid_jax.training.cell import Member
from hybrid_jax.training.ensemble import CancelledError, Ensemble
from hybrid_jax.training.sharding import ENSEMBLE
from pallas_kernels.dispatch import Selection

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
_STEPS_BETWEEN_POLLS = 10  # Hosts wait for each other to ask whether any must stop.
_POLL_SECONDS = 0.1
_HOST_STOP_TIMEOUT_SECONDS = 15


def run_sweep(
    config: SweepConfig,
    workdir: epath.PathLike,
    console: Console | None = None,
    *,
    shard: int = 0,
    shards: int = 1,
    profile: bool = False,
) -> int:
    """Trains and tests every run that `workdir` lacks, and returns how many failed.

    A fault in the config or the folder raises `ConfigError` before anything is written.
    On `KeyboardInterrupt`, runs in progress are saved first. After `jax.distributed.initialize`,
    every process must call this alike.

    Args:
      config: the sweep.
      workdir: its folder.
      console: for progress.
      shard: this job takes this one, from 0, of `shards` even shares of the runs.
      shards: how many independent jobs split the sweep.
      profile: traces a few steps into the folder's `tensorboard/`.
    """
    folder, planned = SweepFolder(workdir), plan(config)
    jobs = batches.of_shard(planned, shard, shards)
    folder.check_compatible([job.record for job in planned])
    run_bytes = [mesh.estimate_run_bytes(config.mesh, job.record["parameters"]) for job in planned]
    for job, byte_count in zip(planned, run_bytes, strict=True):
        advice = "Choose a smaller model, or split it over more devices with mesh.fsdp."
        memory.check_capacity(f"{job.title}: training", byte_count, advice)
    bars = Bars(console or Console(stderr=True, quiet=not hosts.leads()))
    for job in planned:
        if not folder.check_provenance(job.record):
            bars.say(
                f"{job.title}: its stored runs come from other library versions, so an edit to "
                "your own task or mixer since then is not detected."
            )
    if hosts.leads():
        for job in planned:
            folder.register(job.record, [member.id for member in job.members])

    # Small models keep one CPU core busy each, so there cells train side by side.
    fitting_count = int(mesh.memory_budget(config.mesh, 1) // max(run_bytes))
    workers = max(1, min(len(jobs), mesh.lone_cpu_cores() or 1, fitting_count))
    jobs.sort(key=lambda job: -job.cell.lengths.train * job.cell.train.steps)
    if jax.process_count() > 1:  # A failure ends them all, so what has failed before comes last.
        failed = hosts.decided(lambda: [_has_failed(folder, job) for job in jobs])
        jobs = [job for _, job in sorted(zip(failed, jobs, strict=True), key=lambda x: x[0])]
    # A command exits after the save, before the pool would join a thread that is compiling.
    with (
        concurrent.futures.ThreadPoolExecutor(workers) as pool,
        interruption.defer_exit() as stop_requested,
        claims.Leases(folder.path) if folder.remote and hosts.leads() else claims.Locks() as locks,
        bars,
    ):
        profiler = monitoring.Profiler(folder.path / "tensorboard" if profile else None)
        runner = _Runner(config, folder, locks, bars, profiler, workers)
        futures = [pool.submit(runner.run_job, job) for job in jobs]
        try:
            # With a timeout, because a signal that a worker thread receives ends no wait.
            while not stop_requested.is_set() and not runner.has_error:
                if not concurrent.futures.wait(futures, _POLL_SECONDS).not_done:
                    break
        finally:
            runner.stop(futures)
    failures = sum(future.result() for future in futures)
    for path in sorted(folder.damaged_paths):
        bars.say(f"{path} was damaged. A sweep that includes it writes it again.")
    if runner.stopped:  # By another host.
        raise KeyboardInterrupt
    if runner.refused and not runner.claimed:
        raise ConfigError(f"Another job is training all the unfinished runs in {folder.path}.")
    return failures


def _has_failed(folder: SweepFolder, job: Job) -> bool:
    results = (folder.result(job.cell.id, member.id) for member in job.members)
    return any(result and result["status"] == "failed" for result in results)


def _describe_kernels(selections: set[Selection]) -> Record:
    ordered = sorted(selections.copy())  # A cell in another thread may be tracing this program.
    return {
        "implementation": ", ".join(dict.fromkeys(x.implementation for x in ordered)) or None,
        "reason": "; ".join(f"{x.op}: {x.reason}" for x in ordered) or "the model calls no op",
    }


class _Runner:
    def __init__(
        self,
        config: SweepConfig,
        folder: SweepFolder,
        locks: claims.Locks,
        bars: Bars,
        profiler: monitoring.Profiler,
        workers: int,
    ) -> None:
        self.config, self.folder, self.locks, self.bars = config, folder, locks, bars
        self.profiler = profiler
        self.budget = hosts.decided(lambda: mesh.memory_budget(config.mesh, workers))
        cores = mesh.lone_cpu_cores()
        self.cores = cores and cores // workers
        self.stopping = threading.Event()  # This host's wish.
        self.stopped = self.claimed = self.refused = self.has_error = False
        self._ensembles: dict[Ensemble, Job] = {}  # Those in progress.

    def stop(self, futures: Sequence[concurrent.futures.Future]) -> None:
        """Returns once every run is saved. A worker that is still compiling writes no more."""
        self.stopping.set()
        if jax.process_count() > 1:  # Hosts agree on a step, and the workers save it.
            while concurrent.futures.wait(futures, _HOST_STOP_TIMEOUT_SECONDS).not_done:
                if not any(ensemble.has_unsaved_steps for ensemble in self._ensembles.copy()):
                    break
        else:
            self.stopped = self.stopped or not all(future.done() for future in futures)
            for ensemble, job in self._ensembles.copy().items():
                ensemble.cancel(functools.partial(self._before_saving, job))
        for future in futures:
            if future.done():
                future.result()  # It raises the worker's error, such as that of a failed save.

    def run_job(self, job: Job) -> int:
        """Returns how many members failed."""
        try:
            if self._must_stop():
                return 0
            with contextlib.ExitStack() as held:
                own, refused = hosts.decided(lambda: self._claim(job, held))
                self.claimed, self.refused = self.claimed or bool(own), self.refused or refused
                return self._resume(job, [job.members[index] for index in own])
        except CancelledError:
            return 0
        except BaseException:
            self.stopped = self.has_error = True
            raise

    def _claim(self, job: Job, held: contextlib.ExitStack) -> tuple[list[int], bool]:
        """The unfinished members that no other job has, and whether one has any."""

        def is_open(member: Member) -> bool:
            result = self.folder.result(job.cell.id, member.id)
            return result is None or result["status"] == "failed"

        own, taken = [], 0
        for index, member in enumerate(job.members):
            if not is_open(member):
                continue
            if not held.enter_context(self.locks.claim(self.folder.run(job.cell.id, member.id))):
                taken += 1
            elif is_open(member):  # It may have ended meanwhile.
                own.append(index)
        if taken:
            self.bars.say(
                f"{job.title}: another job is training {taken} runs, so this one will not."
            )
        if own:
            self.folder.save_config(self.config.resolved())
        return own, taken > 0

    def _must_stop(self) -> bool:
        """Every host gets the same answer, and once that is yes, asks no more."""
        self.stopped = self.stopped or bool(hosts.on_any(self.stopping.is_set()))
        return self.stopped

    def _resume(self, job: Job, members: Sequence[Member]) -> int:
        def group() -> list[tuple[int, list[int]]]:
            folders = [self._checkpoints(job, member) for member in members]
            saved = dict(enumerate(map(checkpoints.steps, folders)))
            groups = batches.by_starting_step(saved, job.cell.train.checkpoint_every)
            for step, indices in groups.items():
                for index in indices:
                    checkpoints.drop_after(folders[index], step)
            return list(groups.items())

        groups = hosts.decided(group)
        return sum(self._run_group(job, [members[n] for n in own], step) for step, own in groups)

    def _run_group(self, job: Job, members: Sequence[Member], step: int) -> int:
        if self._must_stop():
            return 0
        try:
            compiled = self._program(job, len(members))
            size = self._largest_fit(job, compiled, len(members))
            if size == len(members):
                self._train(job, members, step, compiled)
                return 0
        except (StorageError, CancelledError):
            raise
        except checkpoints.DamagedError as error:
            for folder in error.folders * hosts.leads():
                kept = checkpoints.set_aside(folder, step)
                self.bars.say(
                    f"{job.title}: the checkpoint of step {step} is damaged, so its run goes back "
                    f"to step {max(checkpoints.steps(folder), default=0)}. It is now {kept}."
                )
            return self._resume(job, members)
        except Exception as error:
            alone = jax.process_count() == 1  # Hosts cannot tell whether the others fared alike.
            if "RESOURCE_EXHAUSTED" not in str(error) or len(members) == 1 or not alone:
                self._fail(job, members, step, error)
                if not alone:
                    raise
                return len(members)
            size = math.ceil(len(members) / 2)
        self.bars.say(f"{job.title}: {len(members)} runs do not fit; training {size} at a time.")
        parts = (members[start : start + size] for start in range(0, len(members), size))
        return sum(self._resume(job, part) for part in parts if not self.stopped)

    def _train(
        self,
        job: Job,
        members: Sequence[Member],
        step: int,
        compiled: program.Program,
    ) -> None:
        started, interval = (
            time.monotonic(),
            1 if jax.process_count() == 1 else _STEPS_BETWEEN_POLLS,
        )
        with (
            self.bars.follow(job.title, job.cell.train.steps) as show,
            self.profiler.following(step) as trace,
        ):

            def keep_going(ensemble: Ensemble) -> bool:
                show(ensemble)
                trace(ensemble)
                return ensemble.step % interval != 0 or not self._must_stop()

            folders = {member: self._checkpoints(job, member) for member in members}
            ensemble = Ensemble(job.cell, compiled, folders, step)
            self._ensembles[ensemble] = job
            try:
                if jax.process_count() == 1 and self._must_stop():  # `stop` did not see it.
                    return
                if not ensemble.run(keep_going, functools.partial(self._before_saving, job)):
                    return
                results = ensemble.results()
            finally:
                del self._ensembles[ensemble]
        setting = {
            "kernel": _describe_kernels(compiled.selections),
            "ensemble": {"members": len(members), "mesh": dict(compiled.mesh.shape)},
            "seconds": time.monotonic() - started,
            "seconds_waiting_for_data": ensemble.seconds_waiting_for_data,
        }
        for member, result in zip(members, results * hosts.leads(), strict=False):
            self._save(job, member, result | setting)
        self.bars.say(f"{job.title}: done at step {ensemble.step}, in {setting['seconds']:.0f} s.")

    def _before_saving(self, job: Job, ensemble: Ensemble, since: int) -> None:
        self.locks.confirm()
        monitoring.write_scalars(self.folder.path, job, ensemble, since)

    def _fail(self, job: Job, members: Sequence[Member], step: int, error: Exception) -> None:
        if isinstance(error, ConfigError):  # The message names the cause.
            self.bars.say(f"{job.title} failed: {error}")
        else:
            logging.exception("%s failed.", job.title)
        message = f"{type(error).__name__}: {error}"
        for member in members:
            if self.folder.result(job.cell.id, member.id) is None or hosts.leads():
                self._save(
                    job, member, {"status": "failed", "resumed_from": step, "error": message}
                )

    def _save(self, job: Job, member: Member, result: Record) -> None:
        platform = {
            "device": jax.devices()[0].device_kind,
            "device_count": jax.device_count(),
            "processes": jax.process_count(),
            "versions": {"hybrid-jax": __version__}
            | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        }
        self.locks.confirm()
        self.folder.save_result(job.cell.id, member.id, member._asdict() | result | platform)

    def _checkpoints(self, job: Job, member: Member) -> epath.Path:
        return self.folder.checkpoints(job.cell.id, member.id)

    def _program(self, job: Job, members: int) -> program.Program:
        train = job.cell.train
        return program.shared(
            program.Program(
                model=job.cell.model,
                clip_norm=train.clip_norm,
                adam_b2=train.adam_b2,
                mesh=mesh.build(self.config.mesh, members, train.batch_size),
                implementation=None if self.config.kernel == "auto" else self.config.kernel,
                serial=jax.default_backend() == "cpu",
                cores=self.cores,
                starts_confident=train.start == "construction",
                separator=job.cell.task.separator,
                mixer_digests=tuple(value for _, value in job.mixer_digests),
            )
        )

    def _largest_fit(self, job: Job, compiled: program.Program, members: int) -> int:
        devices = compiled.mesh.shape[ENSEMBLE]
        per_device = math.ceil(members / devices)
        if per_device == 1:
            return members
        length = data.padded_length(job.cell.task, job.cell.lengths.train)
        needed = compiled.step_bytes(per_device * devices, job.cell.train.batch_size, length)
        room = devices * max(1, int(per_device * self.budget / needed))
        # Equal parts share one compiled program.
        return math.ceil(members / math.ceil(members / room))
