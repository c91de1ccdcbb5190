"""The shapes that the Hopper kernels are tuned for. Prints the tables of docs/hopper.md:

python -m tests.kernels.targets
"""

import dataclasses

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from tests.kernels import h100

BACKWARD_KERNELS = ("reverse_summary", "replay", "backward")


def forward(q, k, v, g, beta, initial_state=None, *, op=pk.gated_delta_rule, **options):
    options = {"implementation": "mosaic_gpu", "normalize_qk": True} | options
    return op(q, k, v, g, beta, initial_state=initial_state, **options)


def _narrow(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def _wide(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Target:
    """Of the gated delta rule."""

    batch: int
    length: int
    heads: int
    key_size: int
    value_size: int
    decay: bool = True
    packed: bool = False
    initial_state: bool = False

    def __str__(self):
        sizes = f"{self.batch} × {self.length} × {self.heads} × {self.key_size}"
        return sizes + f"/{self.value_size}" * (self.value_size != self.key_size) + self.extras

    @property
    def extras(self):
        extras = {
            ", no decay": not self.decay,
            ", packed": self.packed,
            ", initial state": self.initial_state,
        }
        return "".join(text for text, applies in extras.items() if applies)

    @property
    def arrays(self):
        """The op's five arrays, and the initial state."""
        tokens = (self.batch, self.length, self.heads)
        keys, gates = _narrow(*tokens, self.key_size), _wide(*tokens)
        state = _wide(self.batch, self.heads, self.key_size, self.value_size)
        state = state if self.initial_state else None
        return keys, keys, self.output, gates if self.decay else None, gates, state

    @property
    def output(self):
        return _narrow(self.batch, self.length, self.heads, self.value_size)

    @property
    def unit(self):
        """The bytes of the first argument: q, or x."""
        return _bytes(self.arrays[0])

    @property
    def floors(self):
        """The bytes of each pass's inputs and outputs, without the states."""
        inputs, o = _bytes(self.arrays[:5]), _bytes(self.output)
        return inputs + o, 2 * inputs + o

    def call(self, segment_ids, *arrays):
        return forward(*arrays, segment_ids=segment_ids)

    def both_passes(self, segment_ids, cotangents, *arrays):
        def differentiated(*arrays):
            o, state = self.call(segment_ids, *arrays)
            return (o, None if cotangents[1] is None else state), state

        results, pullback, state = jax.vjp(differentiated, *arrays, has_aux=True)
        return results[0], state, pullback(cotangents)

    def compile(self, *, backward=True):
        ids = jax.ShapeDtypeStruct((self.batch, self.length), jnp.int32) if self.packed else None
        if not backward:
            return h100.report(self.call, ids, *self.arrays)
        # As in training, the final state has no gradient, unless calls are chained through it.
        return h100.report(self.both_passes, ids, (self.output, self.arrays[-1]), *self.arrays)


@dataclasses.dataclass(frozen=True)
class ProductTarget(Target):
    factors: int = 2

    def __str__(self):
        return f"{super().__str__()}, {self.factors} factors"

    @property
    def arrays(self):
        q, k, v, g, beta, state = super().arrays
        k, v, beta = (
            x.update(shape=(*x.shape[:2], self.factors, *x.shape[2:])) for x in (k, v, beta)
        )
        return q, k, v, g, beta, state

    def call(self, segment_ids, *arrays):
        return forward(*arrays, op=pk.delta_product, segment_ids=segment_ids)


@dataclasses.dataclass(frozen=True)
class DualTarget(Target):
    """Of `ssd`, whose N is the key size and P the value size."""

    groups: int = 1

    def __str__(self):
        sizes = f"{self.batch} × {self.length} × {self.heads} × {self.value_size}"
        return f"{sizes}, N = {self.key_size}, G = {self.groups}{self.extras}"

    @property
    def arrays(self):
        steps = _wide(self.batch, self.length, self.heads)
        keys = _narrow(self.batch, self.length, self.groups, self.key_size)
        state = _wide(self.batch, self.heads, self.value_size, self.key_size)
        state = state if self.initial_state else None
        return self.output, steps, _wide(self.heads), keys, keys, state

    def call(self, segment_ids, *arrays):
        options = {"initial_state": arrays[-1], "segment_ids": segment_ids}
        return pk.ssd(*arrays[:-1], **options, implementation="mosaic_gpu")


TARGETS = (
    Target(8, 4096, 16, 128, 128),
    Target(8, 4096, 16, 128, 128, decay=False),
    Target(8, 4096, 16, 128, 128, initial_state=True),
    Target(8, 4096, 16, 128, 128, packed=True),
    Target(1, 32768, 16, 128, 128),
    Target(1, 32768, 16, 128, 128, packed=True),
    Target(2, 4096, 30, 96, 192),
    Target(32, 512, 4, 64, 64),
    ProductTarget(8, 4096, 16, 128, 128),
    DualTarget(8, 4096, 32, 128, 64),
    DualTarget(8, 4096, 32, 128, 64, packed=True),
    DualTarget(8, 4096, 32, 128, 64, groups=8),
    DualTarget(1, 32768, 32, 128, 64),
    DualTarget(1, 32768, 32, 128, 64, packed=True),
    DualTarget(8, 4096, 16, 128, 128, groups=16),
    DualTarget(32, 512, 8, 16, 64),
)


def _bytes(arrays):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def short_name(kernel):
    return kernel.name.removeprefix("gated_delta_rule_").removeprefix("ssd_")


def bytes_of_passes(report):
    """What the forward and the backward pass move, with XLA's work."""
    totals = list(report.xla_bytes)
    for kernel in report.traffic:
        totals[short_name(kernel) in BACKWARD_KERNELS] += kernel.bytes
    return totals


def _print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def main():
    kernel_rows, pass_rows = [], []
    for target in TARGETS:
        with h100.fresh_process() as process:
            training = process.submit(target.compile).result()
            inference = process.submit(target.compile, backward=False).result()
        code = {kernel.name: kernel for kernel in training.kernels}
        for index, kernel in enumerate(training.traffic):
            compiled = code[kernel.name]
            kernel_rows.append(
                [
                    "" if index else target,
                    short_name(kernel),
                    kernel.blocks,
                    "/".join(map(str, compiled.registers)),
                    compiled.spilled_bytes,
                    "yes" if compiled.serialized_wgmma else "no",
                    f"{kernel.lead:.1f}",
                    f"{kernel.bytes / target.unit:.2f}",
                ]
            )
        moved = (bytes_of_passes(inference)[0], *bytes_of_passes(training))
        floors = (target.floors[0], *target.floors)
        cells = (
            f"{x / target.unit:.2f} ({x / y:.2f}×)" for x, y in zip(moved, floors, strict=True)
        )
        xla = " + ".join(f"{x / target.unit:.2f}" for x in training.xla_bytes)
        pass_rows.append([target, *cells, xla])
    columns = "Shape, Kernel, Blocks, Registers, Spilled bytes, Serialised, Lead, Traffic"
    _print_table(columns.split(", "), kernel_rows)
    columns = "Shape, Forward, Forward under differentiation, Backward, XLA's part of the last two"
    _print_table(columns.split(", "), pass_rows)


if __name__ == "__main__":
    main()
