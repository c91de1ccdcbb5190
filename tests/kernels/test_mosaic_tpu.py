"""What the shared suite cannot see of the TPU kernels: lowering, memory, cost, races and meshes."""

import concurrent.futures
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from hybrid_jax.checks import cases, oracles
from hybrid_jax.checks.accuracy import relative_error
from pallas_kernels import tpu_launch
from pallas_kernels.delta_rule.mosaic_tpu import grid
from pallas_kernels.delta_rule.mosaic_tpu.op import DeltaRule
from pallas_kernels.delta_rule.mosaic_tpu.rule import CHUNK, Tokens
from pallas_kernels.selective.mosaic_tpu import grid as selective_grid
from pallas_kernels.state_space_dual.mosaic_tpu import DualRule
from tests.kernels.suite import pullback_by_name

RACE_REPORT = "RACE DETECTED"
RULES = {"gated_delta_rule": DeltaRule(scale=1.0, normalize_qk=True), "ssd": DualRule()}
thorough = pytest.mark.thorough


def delta(*sizes, group=1):
    return cases.DeltaCase(*sizes, "bfloat16", group=group)


def dual(*sizes, group=1):
    return cases.DualCase(*sizes, "bfloat16", group=group)


def selective(*sizes, dtype="float32", packed=True):
    return cases.SelectiveCase(*sizes, 1, dtype, packed)


USUAL = [
    delta(8, 4096, 16, 128, 128),
    dual(8, 4096, 64, 128, 64, group=64),
    selective(8, 4096, 4096, 16, dtype="bfloat16"),
]
OTHERS = [
    delta(2, 4096, 30, 96, 192),
    delta(64, 100, 4, 64, 64),
    delta(1, 1, 1, 8, 8),
    delta(1, 300, 8, 256, 256),
    delta(1, 300, 2, 256, 8),
    delta(2, 4096, 32, 128, 128, group=2),
    delta(1, 300, 32, 128, 128, group=16),
    dual(2, 4096, 128, 128, 64, group=16),
    dual(2, 4096, 32, 128, 64, group=4),
    dual(1, 1, 1, 1, 4),
    dual(1, 300, 24, 16, 32, group=24),
    dual(1, 300, 6, 64, 64, group=3),
    dual(1, 300, 8, 256, 256),
    selective(2, 4096, 8192, 16, packed=False),
    selective(1, 1, 4, 1),
    selective(1, 256, 1000, 64),
    selective(2, 300, 200, 5, dtype="float16"),
]
SMALL = [delta(2, 128, 4, 128, 128, group=4), dual(2, 128, 4, 128, 64, group=4)]
SMALL += [selective(2, 128, 256, 16)]


def for_each(default=(), *, slow=()):
    params = [*default, *(pytest.param(case, marks=thorough) for case in slow)]
    return pytest.mark.parametrize("case", params, ids=lambda case: f"{case.op} {case.title}")


def shapes(case):
    names = (*case.arguments, "initial_state")
    return {name: jax.ShapeDtypeStruct(case.shape(name), case.dtype_of(name)) for name in names}


def forward(case, arrays, **options):
    ids = jnp.zeros(case.shape("o")[:2], jnp.int32) if case.packed else None
    op = getattr(pk, case.op)
    return op(**arrays, segment_ids=ids, implementation="mosaic_tpu", **case.options | options)


def both_passes(case, arrays, function=forward):
    cotangents = jnp.ones(case.shape("o"), case.dtype), arrays["initial_state"]
    return pullback_by_name(functools.partial(function, case), arrays, cotangents)


@functools.cache
def traced(case):
    return jax.jit(functools.partial(both_passes, case)).trace(shapes(case))


def lower_for_tpu(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def assert_has_both_kernels(program, name):
    assert program.count("@tpu_custom_call") == 2
    assert f'kernel_name = "{name}_forward"' in program
    assert f'kernel_name = "{name}_backward"' in program


def equations(jaxpr, primitive=None):
    for equation in jaxpr.eqns:
        if primitive in (None, equation.primitive.name):
            yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner, primitive)


def kernel_calls(case):
    forward_call, backward_call = equations(traced(case).jaxpr.jaxpr, "pallas_call")
    return forward_call.params, backward_call.params


def vmem_bytes(aval):
    """Counts whole 4 KiB vector registers, to which the last two axes are padded."""
    if len(aval.shape) < 2:
        return 0
    *leading, rows, columns = aval.shape
    itemsize = 2 if aval.dtype == jnp.bfloat16 else 4
    return math.prod(leading) * math.ceil(rows * itemsize / 32) * math.ceil(columns / 128) * 4096


def peak_live_bytes(jaxpr):
    """The most that is ever live if nothing is fused, loop bodies included."""
    last_use = {
        variable: step
        for step, equation in enumerate(jaxpr.eqns)
        for variable in (*equation.invars, *equation.outvars)
        if isinstance(variable, core.Var)
    }
    live = np.zeros(len(jaxpr.eqns), int)
    for step, equation in enumerate(jaxpr.eqns):
        if equation.primitive.name == "scan":
            live[step] += sum(map(peak_live_bytes, core.jaxprs_in_params(equation.params)))
        for variable in equation.outvars:
            live[step : last_use[variable] + 1] += vmem_bytes(variable.aval)
    return live.max()


def peak_vmem_bytes(call):
    """Two copies of each block, the scratch buffers and the live values."""
    refs = [vmem_bytes(ref.aval) for ref in call["jaxpr"].invars]
    blocks = refs[: len(call["grid_mapping"].block_mappings)]
    return sum(refs) + sum(blocks) + peak_live_bytes(call["jaxpr"])


def estimated_vmem_bytes(case):
    if case.op == "selective_scan":
        return selective_grid.Grid.covering(case.shape("x"), case.key_size).vmem_bytes
    keys = [case.sizes[letter] for letter in "BTGK"]
    plan = grid.Grid.covering(RULES[case.op], keys, case.shape("o"))
    return plan.vmem_bytes(plan.step)


@pytest.mark.compiles_kernels
@for_each(USUAL, slow=OTHERS)
def test_both_passes_lower(case):
    assert_has_both_kernels(traced(case).lower(lowering_platforms=("tpu",)).as_text(), case.op)


@thorough
def test_delta_product_lowers_to_the_delta_rules_kernels():
    program = traced(cases.ProductCase(2, 300, 2, 128, 128, "bfloat16", factors=3))
    program = program.lower(lowering_platforms=("tpu",)).as_text()
    assert_has_both_kernels(program, "gated_delta_rule")


@for_each(USUAL, slow=OTHERS)
def test_vmem_estimate_bounds_the_traced_kernels(case):
    peak, estimate = max(map(peak_vmem_bytes, kernel_calls(case))), estimated_vmem_bytes(case)
    assert peak <= estimate <= min(1.25 * peak, tpu_launch.VMEM_BUDGET_BYTES)


@for_each(USUAL[:2], slow=[case for case in OTHERS if case.op in RULES])
def test_cost_estimate_counts_the_bfloat16_matmuls(case):
    for call in kernel_calls(case):
        flops = 0
        for matmul in equations(call["jaxpr"], "dot_general"):
            left, right = (operand.aval for operand in matmul.invars)
            # Any other operand the MXU would round, unseen by the interpreter.
            assert left.dtype == right.dtype == jnp.bfloat16
            flops += 2 * matmul.outvars[0].aval.size * left.shape[-1]
        assert call["cost_estimate"].flops == flops * math.prod(call["grid_mapping"].grid)


def test_heads_of_64_share_the_lanes_and_the_product_of_B_and_C():
    case = USUAL[1]
    forward_call, _ = kernel_calls(case)
    y = forward_call["out_avals"][0]
    assert y.size == math.prod(case.shape("o"))
    c_times_b, *_ = equations(forward_call["jaxpr"], "dot_general")
    assert c_times_b.outvars[0].aval.shape == (1, CHUNK, CHUNK)


def test_selective_scan_keeps_no_state_for_each_token():
    """With 16 states, such an array would be 16 times the size of x."""
    case = USUAL[2]
    everything = equations(traced(case).jaxpr.jaxpr)
    largest = max(math.prod(x.aval.shape) for step in everything for x in step.outvars)
    assert largest == math.prod(case.shape("x"))


def test_selective_scan_counts_its_decays_and_never_divides_or_uses_the_mxu():
    case = USUAL[2]
    for call in kernel_calls(case):
        kernel, decays = call["jaxpr"], 0
        assert not {"div", "dot_general"} & {step.primitive.name for step in equations(kernel)}
        for loop in equations(kernel, "scan"):
            (body,) = core.jaxprs_in_params(loop.params)
            for exp in equations(body, "exp"):
                decays += loop.params["length"] * exp.outvars[0].aval.size
        steps = math.prod(call["grid_mapping"].grid)
        assert call["cost_estimate"].transcendentals == decays * steps


@for_each(slow=[selective(2, 300, 200, 5, dtype="float16")])
def test_float16_stays_out_of_the_kernels(case):
    for call in kernel_calls(case):
        assert all(ref.aval.dtype == jnp.float32 for ref in call["jaxpr"].invars)


@for_each(slow=[*USUAL, delta(2, 256, 32, 128, 128, group=32)])
def test_parallel_steps_write_different_blocks(case):
    """Rules out races between a chip's cores, which the one-core interpreter cannot see."""
    for call in kernel_calls(case):
        steps = np.indices(call["grid_mapping"].grid, np.int32).reshape(3, -1)
        for output in call["grid_mapping"].block_mappings_output:
            blocks = np.stack(jax.vmap(core.jaxpr_as_fun(output.index_map_jaxpr))(*steps))
            blocks_and_writers = np.concatenate([blocks, steps[:2]])
            assert len(np.unique(blocks.T, axis=0)) == len(np.unique(blocks_and_writers.T, axis=0))


@for_each(slow=SMALL)
def test_inference_runs_one_kernel_and_saves_nothing(case):
    function = functools.partial(forward, case, **dict.fromkeys(case.options, False))
    program = lower_for_tpu(function, shapes(case))
    assert f"{case.op}_forward" in program
    assert f"{case.op}_backward" not in program
    (call,) = equations(jax.make_jaxpr(function)(shapes(case)).jaxpr, "pallas_call")
    assert len(call.outvars) == 2


@for_each(slow=SMALL)
def test_lowers_under_vmap_over_any_axis_and_under_checkpoint(case):
    arrays = shapes(case)
    shared = {name: arrays.pop(name) for name in case.arguments[1::3]}
    stacked = {name: jax.ShapeDtypeStruct((*x.shape, 3), x.dtype) for name, x in arrays.items()}
    function = jax.checkpoint(functools.partial(forward, case))

    def gradients(own, shared):
        return jax.grad(lambda x: function(x)[1].sum())(own | shared)

    program = lower_for_tpu(jax.vmap(gradients, in_axes=(-1, None)), stacked, shared)
    assert_has_both_kernels(program, case.op)


@for_each(slow=[*SMALL[:2], selective(2, 128, 256, 16, packed=False)])
def test_shard_map_sums_the_gradients_of_shared_operands(case):
    def spec(name):
        return P(*({"B": "rows", "H": "heads"}.get(letter) for letter in case.letters(name)))

    def sharded(case, arrays):
        return jax.shard_map(
            functools.partial(forward, case),
            mesh=AbstractMesh((2, 2), ("rows", "heads"), (AxisType.Auto,) * 2),
            in_specs=({name: spec(name) for name in arrays},),
            out_specs=(spec("o"), spec("state")),
        )(arrays)

    program = lower_for_tpu(lambda x: both_passes(case, x, sharded), shapes(case))
    assert_has_both_kernels(program, case.op)
    shared = [name for name in case.arguments if not {"B", "H"} <= set(case.letters(name))]
    assert program.count("stablehlo.all_reduce") == len(shared)


@pytest.mark.parametrize("chip", ["TPU_V5E", "TPU_V5P", "TPU_V6E", "TPU_7X"])
def test_vmem_limit_fits_the_chip(chip):
    capacity = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion[chip], 1).vmem_capacity_bytes
    assert tpu_launch.VMEM_BUDGET_BYTES < tpu_launch.VMEM_LIMIT_BYTES < capacity


@thorough
@pytest.mark.parametrize("op", RULES)
def test_every_head_layout_gets_steps_that_fit_and_cover_it(op):
    layouts = itertools.product(range(1, 33), range(1, 18), (128, 256), (8, 64, 128, 256))
    for heads, sharing, key_size, value_size in layouts:
        shapes = (1, 1, heads, key_size), (1, 1, heads * sharing, value_size)
        plan = grid.Grid.covering(RULES[op], *shapes)
        assert plan.vmem_bytes(plan.step) <= tpu_launch.VMEM_BUDGET_BYTES
        assert plan.groups * plan.step.heads == heads * sharing
        assert plan.groups * plan.step.key_heads == heads * plan.groups_per_key_head
        assert plan.heads_per_bundle * value_size <= plan.width


@for_each(
    slow=[
        delta(1, 130, 4, 16, 8, group=2),
        dual(1, 130, 16, 16, 8, group=8),
        selective(2, 130, 130, 9),
    ]
)
def test_steps_that_share_an_operand(case, monkeypatch, capfd):
    """Interprets the program as it is lowered, so the parallel axes run in a shuffled order."""
    monkeypatch.setattr(grid, "MAX_BUNDLES_PER_STEP", 1)
    monkeypatch.setattr(selective_grid, "MAX_WIDTH", tpu_launch.LANES)
    arrays = {name: jnp.asarray(case.draw(name), x.dtype) for name, x in shapes(case).items()}
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        actual = jax.block_until_ready(jax.jit(functools.partial(both_passes, case))(arrays))
    assert RACE_REPORT not in capfd.readouterr().out
    cotangents = np.ones(case.shape("o")), arrays["initial_state"]
    for name, expected in oracles.recurrence(case.op, arrays, cotangents, **case.options).items():
        assert relative_error(actual[name], expected) < case.limit("o"), name


@thorough
def test_repeated_key_with_beta_just_under_two():
    """Here, unlike at 2, the inverse is inexact in bfloat16, and its errors repeat and add up."""
    rng = np.random.default_rng(0)
    betas = np.float32([1.99, 1.998, 1.999, 1.9995, 1.999919, 1.99999])
    key = rng.normal(size=128).astype(jnp.bfloat16)
    values = rng.normal(size=(32, len(betas), CHUNK, 8)).astype(jnp.bfloat16)

    def step(state, v):
        k = jnp.broadcast_to(key, (len(betas), CHUNK, 128))
        beta = jnp.broadcast_to(betas[:, None, None], (len(betas), 1, CHUNK))
        chunk = RULES["gated_delta_rule"].chunk(Tokens(k, k, v, jnp.zeros_like(beta), beta))
        return chunk.forward(state, chunk.inverse())[1], None

    states, _ = jax.lax.scan(step, jnp.zeros((len(betas), 128, 8)), values)

    key = np.float64(key) / np.sqrt(np.sum(np.float64(key) ** 2) + 1e-6)
    for head, beta in enumerate(np.float64(betas)):
        v = np.float64(values[:, head]).reshape(-1, 8)
        weights = beta * (1 - beta * key @ key) ** np.arange(len(v))[::-1]
        assert relative_error(states[head], np.outer(key, weights @ v)) < 1e-2, beta


@thorough
@pytest.mark.parametrize("waits_first", [False, True])
def test_a_race_is_reported(waits_first, capfd):
    """JAX 0.11 only prints a race, so tests must read standard output. JAX 0.12 raises."""
    state = tpu_launch.Operand((8, 128), jnp.float32, (8, 128), lambda *_: (0, 0))

    def copy_and_overwrite(source_ref, target_ref):
        def run(semaphore):
            copy = pltpu.async_copy(source_ref, target_ref, semaphore)
            if waits_first:
                copy.wait()
            target_ref[...] = 2 * source_ref[...]
            if not waits_first:
                copy.wait()

        pl.run_scoped(run, pltpu.SemaphoreType.DMA)

    def launch():
        options = {"name": "copy", "grid": (1, 1, 1), "reverse": False, "interpret": True}
        options |= {"flops_per_step": 0, "transcendentals_per_step": 0}
        arguments = copy_and_overwrite, (state,), (state,), jnp.ones(state.shape)
        jax.block_until_ready(tpu_launch.launch(*arguments, **options))

    # A failed callback would also fail every later one from the same thread.
    with concurrent.futures.ThreadPoolExecutor(1) as own_thread:
        error = own_thread.submit(launch).exception()
    pltpu.reset_tpu_interpret_mode_state()
    if waits_first:
        assert error is None
    assert (RACE_REPORT in f"{capfd.readouterr().out} {error}") != waits_first
