"""Asynchronous copies between global and shared memory."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.mosaic_gpu.tiles import Ref, divide, opaque, store_matrix


def stage_of(ring: Ref, step: int | Array) -> Ref:
    """A step's entry in buffers or barriers whose first axis counts the stages."""
    return ring.at[opaque(divide(step, ring.shape[0])[1])]


class Either(NamedTuple):
    """A source that is chosen as the kernel runs."""

    test: Array
    if_true: Ref
    if_false: Ref


def _resolve(source: Ref | Either, use: Callable[[Ref], None]) -> None:
    if isinstance(source, Either):
        jax.lax.cond(source.test, lambda: use(source.if_true), lambda: use(source.if_false))
    else:
        use(source)


@dataclasses.dataclass(frozen=True)
class Stream:
    """Tiles that a loop loads ahead of their use, into a ring of stages.

    Before `start` reuses a stage, every warpgroup that touched it must have called `commit_smem`.
    """

    sources: Callable[[Array], Sequence[Ref | Either]]  # The global memory that a step reads.
    steps: int | Array
    barrier: Ref
    buffers: Sequence[Ref]

    @staticmethod
    def scratch(*buffers: pl.MemoryRef) -> tuple[plgpu.Barrier, Sequence[pl.MemoryRef]]:
        """The last two fields, for buffers whose first axis counts the stages."""
        return plgpu.Barrier(num_arrivals=len(buffers), num_barriers=buffers[0].shape[0]), buffers

    @property
    def stages(self) -> int:
        return self.barrier.shape[0]

    def start(self, step: int | Array) -> None:
        """Begins a step's loads, unless the loop ends before it."""

        @pl.when(step < self.steps)
        def _() -> None:
            barrier = stage_of(self.barrier, step)
            for source, buffer in zip(self.sources(opaque(step)), self.loaded(step), strict=True):
                copy = functools.partial(plgpu.copy_gmem_to_smem, dst=buffer, barrier=barrier)
                _resolve(source, copy)

    def prefetch(self, step: Array) -> None:
        """Brings a step's sources into the L2 cache, while its stage is still in use."""

        @pl.when(step < self.steps)
        def _() -> None:
            for source in self.sources(opaque(step)):
                _resolve(source, plgpu.async_prefetch)

    def wait(self, step: Array) -> list[Ref]:
        plgpu.barrier_wait(stage_of(self.barrier, step))
        return self.loaded(step)

    def loaded(self, step: int | Array) -> list[Ref]:
        """A step's buffers, for a warpgroup that knows that another has waited for them."""
        return [stage_of(buffer, step) for buffer in self.buffers]


@contextlib.contextmanager
def sending(buffer: Ref, destination: Ref) -> Iterator[None]:
    """Waits until earlier stores have read their buffers, then begins to store what is written."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    yield
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, destination)


def send(matrix: Array, buffer: Ref, destination: Ref) -> None:
    with sending(buffer, destination):
        store_matrix(buffer, matrix)
