"""What the hardware check runs: the batches of each section, the slowest first."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence

import pallas_kernels as pk
from benchmarks import contenders, pool
from benchmarks.pool import Batch
from hybrid_jax.checks import cases
from hybrid_jax.checks.cases import AttentionCase, Case, DeltaCase

SECTIONS = ("timing", "quickstart", "repeat", "suite", "attention")
ORACLE = "oracle"
_JOBS = "benchmarks.hardware_jobs"
_TESTS_PER_BATCH = 8
_TEST_TIMEOUT_SECONDS = 120
_PARTS = {"gated_delta_rule": "op", "attention": "layer"}  # Otherwise the op's name.

_MAIN_CASE = DeltaCase(8, 4096, 16, 128, 128, "bfloat16")
_TIMED_CASES = (
    _MAIN_CASE,
    dataclasses.replace(_MAIN_CASE, decay=False),
    dataclasses.replace(_MAIN_CASE, packed=True),
    dataclasses.replace(_MAIN_CASE, batch=1, length=32768),
    DeltaCase(2, 4096, 30, 96, 192, "bfloat16"),
    DeltaCase(32, 512, 4, 64, 64, "bfloat16"),
    cases.ProductCase(4, 4096, 16, 128, 128, "bfloat16"),
    cases.DualCase(8, 4096, 32, 128, 64, "bfloat16", group=32),
    cases.SelectiveCase(8, 4096, 2048, 16, 1, "bfloat16"),
    AttentionCase(4, 4096, 16, 128, 128, "bfloat16"),
    AttentionCase(4, 4096, 16, 128, 128, "bfloat16", packed=True),
)
# Packed rows have the most code, and a single long row is split.
_REPEATED_CASES = (
    dataclasses.replace(_MAIN_CASE, packed=True),
    dataclasses.replace(_MAIN_CASE, batch=1, length=16384),
    DeltaCase(2, 4096, 30, 96, 192, "bfloat16"),
    DeltaCase(256, 300, 4, 16, 16, "bfloat16"),
    cases.DualCase(8, 4096, 32, 128, 64, "bfloat16", packed=True, group=32),
    cases.DualCase(1, 16384, 16, 128, 128, "bfloat16"),
    cases.SelectiveCase(8, 4096, 2048, 16, 1, "bfloat16", packed=True),
    cases.SelectiveCase(1, 16384, 2048, 16, 1, "bfloat16"),
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Attributes:
    platform: `gpu`, `tpu`, or `rehearsal` for small sizes on a CPU.
    kernel: the Pallas implementation to check.
    pythons: the interpreters in which to look for peers.
    """

    platform: str
    kernel: pk.Implementation
    pythons: tuple[str, ...] = (sys.executable,)

    @property
    def is_rehearsal(self) -> bool:
        return self.platform == "rehearsal"

    @property
    def timed_cases(self) -> Sequence[Case]:
        return self._resize_cases(_TIMED_CASES)

    def create_batches(self, section: str) -> Iterator[Batch]:
        if section == "timing":
            yield from self._create_timing_batches()
        elif section == "quickstart":
            step_count = 2 if self.is_rehearsal else None
            yield Batch(section, f"{_JOBS}:train_quickstart_cell", [step_count])
        elif section == "repeat":
            jobs = [(case, self.kernel) for case in self._resize_cases(_REPEATED_CASES)]
            for pair in itertools.batched(jobs, 2):
                yield Batch(section, f"{_JOBS}:repeat_kernel", pair)
        elif section == "suite":
            yield from self._create_test_batches(section, "tests/kernels", "-m", self.kernel)
        else:
            yield from self._create_test_batches(section, "tests/models", "-m", "fused_attention")

    def _create_timing_batches(self) -> Iterator[Batch]:
        """A peer's cases of one op share a process, and so its autotuning."""
        for contender in contenders.CONTENDERS:
            found = contenders.find(contender.distribution, self.pythons)
            if self.platform not in contender.platforms or not found:
                continue
            for op, grouped in itertools.groupby(self.timed_cases, lambda case: case.op):
                takes_op = _PARTS.get(op, op) in contender.parts
                if not takes_op or (op == "attention" and not contender.ours):
                    continue
                op_cases = list(grouped)
                if contender.ours and contender is not contenders.OURS:
                    op_cases = op_cases[:1]
                for jobs in (op_cases[:3], *([case] for case in op_cases[3:])):
                    yield Batch(contender.name, contender.function, jobs, python=found[0])
        on_cpu = {"JAX_PLATFORMS": "cpu"}
        yield Batch(ORACLE, f"{_JOBS}:compute_oracle", self.timed_cases, environment=on_cpu)

    def _create_test_batches(self, section: str, *arguments: str) -> Iterator[Batch]:
        (collected,) = pool.run_batch(Batch(section, f"{_JOBS}:collect_tests", [arguments]))
        if collected.failed:
            sys.exit(f"{collected.note}\n{collected.log}")
        node_ids = collected.arrays[:1] if self.is_rehearsal else collected.arrays
        for jobs in itertools.batched(node_ids, _TESTS_PER_BATCH):
            yield Batch(section, f"{_JOBS}:run_test", jobs, timeout_seconds=_TEST_TIMEOUT_SECONDS)

    def _resize_cases(self, full_size: Sequence[Case]) -> Sequence[Case]:
        """In a rehearsal, the last case of each op, at a size that an interpreter can take."""
        if not self.is_rehearsal:
            return full_size
        by_op = {case.op: case for case in full_size}
        return [
            dataclasses.replace(x, batch=1, length=64, heads=1, group=1) for x in by_op.values()
        ]
