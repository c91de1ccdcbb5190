"""The train step of the quickstart's `hybrid` in bfloat16, on the Hopper and TPU kernels."""

import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

import hybrid_jax
from hybrid_jax.training import data, sharding
from hybrid_jax.training.cell import Cell
from hybrid_jax.training.program import Controls, Program, Rows
from pallas_kernels import verification
from tests.kernels import h100

MESH_SHAPE = (1,) * len(sharding.AXES)
OTHER_LAYERS = ("mamba", "mamba2", "delta_product", "ids4")


def create_cell(*extra_layers):
    config = hybrid_jax.load_config("quickstart")
    (task,) = (task for task in config.tasks if task.name == "state_based_recall")
    model = config.models["hybrid"].override("dtype", "bfloat16")
    model = model.override("layers", (*model.layers, *extra_layers))
    return Cell(task, model, config.for_task(task.name).train)


def create_program(cell, mesh, implementation=None, **options):
    clip_norm, adam_b2 = cell.train.clip_norm, cell.train.adam_b2
    return Program(cell.model, clip_norm, adam_b2, mesh, implementation, serial=False, **options)


@functools.cache
def compute_losses(implementation, step_count, batch_size):
    cell = create_cell()
    mesh = Mesh(np.reshape(jax.local_devices(backend="cpu")[:1], MESH_SHAPE), sharding.AXES)
    program = create_program(cell, mesh, implementation, interpret=True)
    controls = Controls(np.float32([3e-3]), np.float32([0.1]), np.ones(1, bool))
    state, loss_sums = program.init(np.zeros(1, np.uint32)), [0.0]
    for step in range(step_count):
        # Rows of this stage span two chunks of the Hopper kernels.
        streams = [data.Stream(0, cell.task.curriculum[-3])]
        batch = data.ensemble_batch(cell.task, streams, data.Split.TRAIN, step, batch_size)
        state = program.step(state, Rows(batch.tokens, batch.labels), controls)
        loss_sums.append(float(state.loss_sum[0]))
    assert {x.implementation for x in program.selections} == {implementation}
    return np.diff(loss_sums)


@pytest.mark.parametrize("kernel", ["mosaic_gpu", "mosaic_tpu"])
@pytest.mark.thorough
def test_interpreted_kernels_follow_the_losses_of_xla(kernel, capfd):
    actual, expected = (compute_losses(name, 20, 4) for name in (kernel, "chunked"))
    assert "RACE DETECTED" not in capfd.readouterr().out
    print(f"largest relative difference: {np.max(np.abs(actual / expected - 1)):.2g}")
    np.testing.assert_allclose(actual, expected, rtol=2e-2)


def trace_default_step(mesh, extra_layers):
    """For an ensemble of three, as if the kernels had passed their verification."""
    cell = create_cell(*extra_layers)
    length = data.padded_length(cell.task, cell.lengths.train)
    with mock.patch.object(
        verification, "_verify_locally", return_value=verification.Verdict(True, "")
    ):
        return list(create_program(cell, mesh).traced_step(3, cell.train.batch_size, length))


def compile_step_for_h100(extra_layers):
    mesh = Mesh(np.reshape(h100.get_devices(), MESH_SHAPE), sharding.AXES)
    gradients, update = (x.lower() for x in trace_default_step(mesh, extra_layers))
    update.compile()
    hlo = gradients.compile().as_text()
    return re.findall(r'custom_call_target="mosaic_gpu.*?op_name="([^"]*)"', hlo)


@pytest.mark.skipif(not h100.has_cuda_plugin(), reason="JAX's CUDA plugin is not installed")
@pytest.mark.parametrize(
    ("extra_layers", "kernel_count"),
    # Two for each op, an inverse for each delta rule, and a replay for the longer delta_product.
    [((), 3), pytest.param(OTHER_LAYERS, 11, marks=pytest.mark.thorough)],
    ids=["hybrid", "every_op"],
)
def test_the_default_step_compiles_for_an_h100(extra_layers, kernel_count):
    with h100.fresh_process() as process:
        kernels = process.submit(compile_step_for_h100, extra_layers).result()
    assert len(kernels) == kernel_count, kernels


@pytest.mark.compiles_kernels
def test_the_default_step_lowers_for_a_tpu():
    chip = AbstractDevice(device_kind="TPU v5", num_cores=2, platform="tpu")
    mesh = AbstractMesh(MESH_SHAPE, sharding.AXES, abstract_device=chip)
    gradients, update = trace_default_step(mesh, OTHER_LAYERS)
    update.lower(lowering_platforms=("tpu",))
    text = gradients.lower(lowering_platforms=("tpu",)).as_text()
    assert "splash_mha_dkv" in text
    for op in ("gated_delta_rule", "selective_scan", "ssd"):
        assert f"{op}_forward" in text
        assert f"{op}_backward" in text
