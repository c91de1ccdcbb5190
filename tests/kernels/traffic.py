"""Counts the bytes that a program moves to and from device memory, without running it.

A Mosaic GPU kernel is counted from its jaxpr, by following its index arithmetic for every block and
adding up each copy, load and store. XLA's share is counted from the program that it compiled. No
credit is taken for the L2 cache: what two blocks both read counts twice.
"""

import collections
import dataclasses
import functools
import itertools
import math
import re

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend import core

_INDEX_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.floor_divide,
    "rem": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "convert_element_type": lambda x: x,
    "optimization_barrier": lambda x: x,
}

# For each primitive, the parameters that describe its views of the refs that it takes first.
_ACCESSES = {
    "copy_gmem_to_smem": [f"{x}_transforms_treedef" for x in ("src", "dst", "barrier")],
    "copy_smem_to_gmem": [f"{x}_transforms_treedef" for x in ("src", "dst")],
    "async_prefetch": ["ref_transforms_treedef"],
    "barrier_wait": ["transforms_treedef"],
    "get": ["tree"],
    "load": ["tree"],
    "swap": ["tree", None],
}


@dataclasses.dataclass(frozen=True)
class KernelTraffic:
    name: str
    blocks: int
    bytes: int
    # The least time from the request for a tile to the wait for it, in steps of the main loop.
    # A block's first loads have nothing to overlap, and are left out.
    lead: float


def of_kernels(jaxpr):
    """The traffic of each kernel, in the order of the calls."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "mpmd_map":
            yield _Walk(equation).result()
        else:
            for inner in core.jaxprs_in_params(equation.params):
                for kernel in of_kernels(inner):
                    if equation.primitive.name in ("scan", "while", "cond"):
                        raise NotImplementedError(f"{kernel.name} runs under control flow.")
                    yield kernel


class _Walk:
    """Runs a kernel's indices, as arrays with an entry for each block. A ref stands for itself."""

    def __init__(self, call):
        (mesh,), (jaxpr,) = call.params["meshes"], call.params["jaxprs"]
        self.name, self.blocks = call.params["name"], math.prod(mesh.grid)
        self.bytes, self.requested, self.awaited = 0, {}, {}
        indices = np.unravel_index(np.arange(self.blocks), mesh.grid)
        self.axes = dict(zip(mesh.grid_names, indices, strict=True))
        for warpgroup in range(mesh.num_threads):
            self.axes[mesh.thread_name] = warpgroup
            self.in_flight, self.step, self.time = collections.defaultdict(list), None, -math.inf
            self.run(jaxpr, jaxpr.invars, np.ones(self.blocks, bool))

    def result(self):
        leads = (time - self.requested[tile] for tile, time in self.awaited.items())
        return KernelTraffic(self.name, self.blocks, self.bytes, min(leads, default=math.inf))

    def run(self, jaxpr, arguments, active, *, timed=False):
        variables = [*jaxpr.constvars, *jaxpr.invars]
        # Variables beyond the arguments are the refs that `run_scoped` allocates.
        values = dict(zip(variables, [*arguments, *variables[len(arguments) :]], strict=True))

        def read(x):
            return x.val if isinstance(x, core.Literal) else values.get(x)

        for position, equation in enumerate(jaxpr.eqns):
            if timed:
                self.time = self.step + position / len(jaxpr.eqns)
            results = self.apply(equation, [read(x) for x in equation.invars], active)
            values.update(zip(equation.outvars, results or (), strict=False))
        return [read(x) for x in jaxpr.outvars]

    def apply(self, equation, inputs, active):
        name, params = equation.primitive.name, equation.params
        if name in _INDEX_ARITHMETIC:
            known = all(x is not None for x in inputs) and not equation.outvars[0].aval.shape
            return [_INDEX_ARITHMETIC[name](*inputs)] if known else None
        if name == "axis_index":
            return [self.axes[params["axis_name"]]]
        if name in ("run_scoped", "jit"):
            return self.run(params["jaxpr"], inputs, active)
        if name == "cond":
            for index, branch in enumerate(params["branches"]):
                # A test on data could go either way.
                taken = active if inputs[0] is None else active & (inputs[0] == index)
                if taken.any():
                    self.run(branch, inputs[1:], taken)
        elif name == "scan":
            self.loop(params["jaxpr"], inputs, active, lambda step, _: step < params["length"])
        elif name == "while":
            assert params["cond_nconsts"] == 0
            test = functools.partial(self.run, params["cond_jaxpr"], active=active)
            self.loop(params["body_jaxpr"], inputs, active, lambda _, carry: test(carry)[0])
        elif name in _ACCESSES:
            self.access(equation, inputs, active)
        return None

    def loop(self, body, inputs, active, continues):
        constants = inputs[: len(inputs) - len(body.outvars)]
        carry, outermost, step = inputs[len(constants) :], self.step is None, 0
        if not outermost and not any(_is_global(x) for x in constants):
            return
        while (active := active & continues(step, carry)).any():
            if outermost:
                self.step = step
            carry = self.run(body, [*constants, *carry], active, timed=outermost)
            step += 1

    def access(self, equation, inputs, active):
        name = equation.primitive.name
        trees = [equation.params.get(parameter) for parameter in _ACCESSES[name]]
        if name != "barrier_wait" and not any(map(_is_global, inputs[: len(trees)])):
            return
        leaves, views = iter(inputs[len(trees) :]), []
        for ref, tree in zip(inputs, filter(None, trees), strict=False):
            transforms = jax.tree.unflatten(tree, [next(leaves) for _ in range(tree.num_leaves)])
            views.append((ref, transforms))

        if name == "barrier_wait":
            for tile in self.in_flight.pop(_place(*views[0]), ()):
                self.awaited[tile] = self.time
            return
        view = next(view for view in views if _is_global(view[0]))
        if name != "async_prefetch":
            self.bytes += int(np.sum(active * _bytes_in_bounds(*view)))
        if name in ("async_prefetch", "copy_gmem_to_smem") and active[0]:
            tile = _place(*view)
            self.requested[tile] = min(self.requested.get(tile, math.inf), self.time)
            if name == "copy_gmem_to_smem":
                self.in_flight[_place(*views[2])].append(tile)


def _is_global(x):
    return isinstance(x, core.Var) and str(x.aval.memory_space) == "gmem"


def _ranges(ref, transforms):
    """A view's start and size along each axis of the ref, up to the first transposition."""
    ranges = [(0, size) for size in ref.aval.shape]
    axes = range(len(ranges))
    for indexer in itertools.takewhile(lambda x: hasattr(x, "indices"), transforms):
        indices = dict(zip(axes, indexer.indices, strict=True))
        for axis, x in indices.items():
            start, size = (x.start, x.size) if isinstance(x, pl.Slice) else (x, 1)
            ranges[axis] = (ranges[axis][0] + start, size)
        axes = [axis for axis, x in indices.items() if isinstance(x, pl.Slice)]
    return ranges


def _place(ref, transforms):
    """Where the first block's view starts."""
    return ref, *(int(np.ravel(start)[0]) for start, _ in _ranges(ref, transforms))


def _bytes_in_bounds(ref, transforms):
    ranges = zip(_ranges(ref, transforms), ref.aval.shape, strict=True)
    sizes = (np.clip(np.int64(bound) - start, 0, size) for (start, size), bound in ranges)
    return math.prod(sizes) * ref.aval.dtype.itemsize


_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z\-]+)\((.*?)\)(.*)", re.MULTILINE)
_VIEWS = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


@dataclasses.dataclass(frozen=True)
class _Instruction:
    bytes: int
    opcode: str
    operands: list[str]
    attributes: str


def of_xla(hlo):
    """The bytes that XLA's own operations move in the forward and in the backward pass."""
    blocks = re.findall(r"^(ENTRY|%\S+) .*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    computations = {name: _parse(text) for name, text in blocks}
    entry, backward, totals = computations["ENTRY"], set(), [0, 0]
    for name, x in entry.items():
        if x.opcode in ("while", "conditional", "call"):
            raise NotImplementedError(f"XLA's {x.opcode} is not counted.")
        if "transpose(jvp" in x.attributes or not backward.isdisjoint(x.operands):
            backward.add(name)
        if x.opcode in _VIEWS or 'custom_call_target="mosaic_gpu' in x.attributes:
            continue
        if x.opcode == "fusion":
            fused = computations[re.search(r"calls=(%[\w.\-]+)", x.attributes)[1]]
            read = sum(_used(fused, n) for n, y in fused.items() if y.opcode == "parameter")
        else:
            read = sum(entry[operand].bytes for operand in x.operands)
        totals[name in backward] += read + x.bytes
    return tuple(totals)


def _parse(text):
    return {
        name: _Instruction(_bytes_of(type_), opcode, re.findall(r"%([\w.\-]+)", operands), rest)
        for name, type_, opcode, operands, rest in _INSTRUCTION.findall(text)
    }


def _bytes_of(type_):
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", type_)
    )


def _used(computation, name):
    """A fusion that only slices an operand reads no more than the slices."""
    whole = computation[name].bytes
    parts = [
        _used(computation, user) if x.opcode in ("slice", "bitcast") else whole
        for user, x in computation.items()
        if name in x.operands
    ]
    return min(whole, sum(parts)) if parts else whole
