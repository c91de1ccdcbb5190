"""What `implementation=None` picks on a chip that has kernels. The CPU stands in for the chip."""

import dataclasses
import functools
import json
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import pallas_kernels as pk
from hybrid_jax.checks import accuracy, oracles, passes
from pallas_kernels import devices, dispatch, hard_inputs, op_call, verdict_cache, verification
from pallas_kernels.devices import Target
from pallas_kernels.state_space_dual import mosaic_tpu
from tests.kernels.test_api import CHANNEL_GATE, DELTA, DUAL, PRODUCT, SELECTIVE, abstract, trace

STEP_COUNT = 70


def reset_process_state():
    """Leaves only the verdicts on disk, as a new process would."""
    verification._decide.cache_clear()
    verification._verify_locally.cache_clear()
    op_call.execute.clear_cache()
    verification._run_both_passes.clear_cache()


@pytest.fixture
def simulated_tpu(monkeypatch, tmp_path):
    """Yields the directory of verdicts."""
    monkeypatch.setenv(verdict_cache.DIRECTORY_VARIABLE, str(tmp_path / "verdicts"))
    monkeypatch.setattr(devices, "get_native_kernel", lambda target: "mosaic_tpu")
    monkeypatch.setattr(hard_inputs, "STEP_COUNT", STEP_COUNT)
    reset_process_state()
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield tmp_path / "verdicts"
    reset_process_state()


@pytest.fixture
def trials(simulated_tpu, monkeypatch):
    """Lets every verification pass without running, and lists them."""
    seen = []
    verdict = verdict_cache.Verdict(True, "passed")
    monkeypatch.setattr(verification, "_compare_with_xla", lambda x: seen.append(x) or verdict)
    return seen


def select(case, **changes):
    selections = set()
    with dispatch.record_selections(selections):
        jax.eval_shape(lambda x: getattr(pk, case.op)(**x), abstract(case, **changes))
    (selection,) = selections
    return selection


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        pytest.param(kernel, case, id=f"{kernel}-{case.op}", marks=pytest.mark.thorough)
        for kernel in ("mosaic_tpu", "mosaic_gpu")
        for case in (DELTA, PRODUCT, DUAL, SELECTIVE)
    ]
    + [("mosaic_tpu", dataclasses.replace(DUAL, group=4))],
)
def test_a_correct_kernel_is_verified_inside_a_trace(simulated_tpu, monkeypatch, kernel, case):
    monkeypatch.setattr(devices, "get_native_kernel", lambda target: kernel)
    assert select(case) == (case.op, kernel, "verified against chunked on cpu")


def test_a_program_lowered_for_another_platform_runs_xla(trials):
    """As when its arrays are committed to the CPU of an accelerator's host."""
    function = functools.partial(passes.both_passes, lambda **x: {"o": pk.ssd(**x)[0]})
    arrays, _ = passes.on_device(DUAL)
    traced = jax.jit(function).trace(arrays)
    assert "ssd_backward" in traced.lower(lowering_platforms=("tpu",)).as_text()
    results = traced.lower().compile()(arrays)
    assert not DUAL.past_limit(accuracy.relative_errors(results, oracles.expected(DUAL)))


def test_a_kernel_is_picked_only_for_inputs_that_it_takes(trials):
    assert select(DELTA, dtype="float32").reason.startswith("mosaic_tpu takes bfloat16")
    assert select(CHANNEL_GATE).implementation == "chunked"
    assert select(DELTA, length=1).implementation == "reference"
    with pk.use_implementation("chunked"):
        assert select(DELTA).implementation == "chunked"
    assert not trials


def test_a_verdict_is_shared_by_calls_with_the_same_head_sizes(trials):
    for changes in ({}, {"batch": 7, "length": 999, "heads": 8}):
        assert select(DELTA, **changes).implementation == "mosaic_tpu"
    reset_process_state()
    select(DELTA)
    assert len(trials) == 1
    select(DELTA, key_size=24)
    assert [dict(trial.sizes)["K"] for trial in trials] == [8, 24]


@pytest.mark.parametrize("change", [{"source": "edited"}, {"versions": {"jaxlib": "9"}}])
def test_other_software_is_verified_again(trials, monkeypatch, change):
    select(DELTA)
    software = verdict_cache._describe_software()
    assert software["versions"]["jax"] == jax.__version__
    monkeypatch.setattr(verdict_cache, "_describe_software", lambda: software | change)
    reset_process_state()
    select(DELTA)
    assert len(trials) == 2


def test_a_proven_chip_is_not_verified(trials, monkeypatch):
    monkeypatch.setattr(verification, "PROVEN", {("cpu", jax.__version__)})
    assert select(DELTA) == (DELTA.op, "mosaic_tpu", "proven on cpu")
    assert not trials


@pytest.mark.parametrize("content", [b"", b"\xff{", b"[]", b'{"verdict": 3}'])
def test_a_corrupt_verdict_is_verified_again(trials, simulated_tpu, content):
    select(DELTA)
    (path,) = simulated_tpu.glob("*.json")
    path.write_bytes(content)
    reset_process_state()
    assert select(DELTA).implementation == "mosaic_tpu"
    assert json.loads(path.read_bytes())["verdict"] == [True, "passed"]


def test_a_cache_that_cannot_be_written_costs_only_time(trials, simulated_tpu):
    simulated_tpu.touch()  # A file, where the directory should be.
    assert select(DELTA).implementation == "mosaic_tpu"


def run_wrong_kernel(error_kind, x, dt, g, B, C, state, *, interpret):
    if error_kind == "raises":
        raise RuntimeError("out of\nregisters")
    if error_kind == "gradient":
        B = 1.1 * B - 0.1 * jax.lax.stop_gradient(B)
    if error_kind == "strong gates":
        g = g.clip(-1)
    y, state = op_call.Choice("chunked").load("state_space_dual", "ssd")(x, dt, g, B, C, state)
    return y * np.nan if error_kind == "nan" else y, state


@pytest.mark.parametrize(
    ("error_kind", "reason"),
    [
        ("raises", "it raised RuntimeError: out of registers"),
        ("gradient", "the gradient of argument 3 is off by 0.1, past 0.04"),
        pytest.param("nan", "is off by nan", marks=pytest.mark.thorough),
        pytest.param("strong gates", "is off by", marks=pytest.mark.thorough),
    ],
)
def test_a_wrong_kernel_falls_back_with_one_log_line(
    simulated_tpu, monkeypatch, caplog, error_kind, reason
):
    monkeypatch.setattr(mosaic_tpu, "ssd", functools.partial(run_wrong_kernel, error_kind))
    assert [select(DUAL, length=n).implementation for n in (40, 41)] == ["chunked"] * 2
    (message,) = caplog.messages
    assert message.startswith("ssd (N=8, P=6, bfloat16) falls back from mosaic_tpu to XLA: ")
    assert reason in message
    assert "\n" not in message
    monkeypatch.setattr(verification, "_compare_with_xla", lambda _: pytest.fail("Not stored."))
    reset_process_state()
    assert reason in select(DUAL).reason


def start_python(function_name, *arguments):
    code = f"import {__name__} as module; module.{function_name}(*{arguments!r})"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        [sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True
    )


def crash_during_verification():
    devices.get_native_kernel = lambda target: "mosaic_tpu"
    hard_inputs.STEP_COUNT = STEP_COUNT
    verification._compare_with_xla = lambda trial: os.kill(os.getpid(), signal.SIGKILL)
    select(DELTA)


def test_a_kernel_that_killed_its_process_is_not_run_again(trials, simulated_tpu):
    with start_python("crash_during_verification") as process:
        assert process.wait() == -signal.SIGKILL
    _, implementation, reason = select(DELTA)
    (path,) = simulated_tpu.glob("*.json")
    assert (implementation, trials) == ("chunked", [])
    assert f"the process died during its last verification (delete {path} " in reason


def select_on_host(port, process_index):
    """Only process 1 finds the kernel wrong, and only process 0 makes a local call first."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        process_index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    os.environ[verdict_cache.DIRECTORY_VARIABLE] += f"-{process_index}"
    devices.get_native_kernel = lambda target: "mosaic_tpu"
    verification._compare_with_xla = lambda _: verdict_cache.Verdict(process_index == 0, "local")
    if process_index == 0:
        assert select(DUAL).implementation == "mosaic_tpu"
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        print(*select(DUAL)[1:], sep=": ")


def test_all_hosts_of_a_program_agree(simulated_tpu):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    processes = [start_python("select_on_host", port, index) for index in range(2)]
    try:
        lines = [x.communicate(timeout=120)[0].splitlines()[-1] for x in processes]
    finally:
        for process in processes:
            process.kill()
    assert lines == ["chunked: it failed verification on process 1", "chunked: local"]


def use_abstract_device(kind, platform):
    device = AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
    return jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("data",), abstract_device=device))


def test_a_chip_that_is_not_attached_gets_no_unverified_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv(verdict_cache.DIRECTORY_VARIABLE, str(tmp_path))
    with use_abstract_device("NVIDIA H800", "gpu"):
        assert select(DUAL)[1:] == ("chunked", "no NVIDIA H800 is attached to verify it on")
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Target("gpu", "NVIDIA H200", (9, 0)), "mosaic_gpu"),
        (Target("gpu", "NVIDIA A100-SXM4-80GB", (8, 0)), None),
        (Target("gpu", "NVIDIA B200", (10, 0)), None),
        *(
            (Target("tpu", x), "mosaic_tpu")
            for x in ("TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x")
        ),
        *((Target("tpu", x), None) for x in ("TPU v3", "TPU v4", "TPU v99")),
    ],
    ids=str,
)
def test_each_chip_gets_only_a_kernel_that_it_can_run(target, expected):
    assert devices.get_native_kernel(target) == expected


def test_a_named_kernel_that_exceeds_vmem_is_refused():
    message = "needs 48 MiB of VMEM, and TPU v4 has 16 MiB"
    with use_abstract_device("TPU v4", "tpu"), pytest.raises(ValueError, match=message):
        trace(DUAL, abstract(DUAL), implementation="mosaic_tpu")
