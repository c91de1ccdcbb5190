"""This library, through each interface that users call."""

import functools
import json
import pathlib
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import hybrid_jax
import pallas_kernels as pk
from benchmarks import jax_work, work
from benchmarks.work import Outcome
from hybrid_jax import MeshConfig, ModelConfig, mixers, tasks
from hybrid_jax.checks import passes, timing
from hybrid_jax.checks.cases import AttentionCase, Case, normal
from hybrid_jax.mixers import attention_backends
from hybrid_jax.pretrained import families, placement
from hybrid_jax.training import data, mesh
from hybrid_jax.training.program import Controls, Program, Rows
from pallas_kernels import devices

_ONE_DEVICE = MeshConfig(ensemble=1, data=1)
_DELTA = mixers.GatedDeltaNetConfig(heads=work.HEADS, conv_size=work.CONV_SIZE)


def _get_native_kernel() -> pk.Implementation | None:
    return devices.get_native_kernel(devices.get_target())


def run(job: Any) -> Outcome:
    """Names the device's Pallas kernel, so that a failure is an error and not a fallback."""
    with pk.use_implementation(_get_native_kernel()):
        return _op(job) if isinstance(job, Case) else _RUNNERS[type(job)](job)


def run_chunked(case: Case) -> Outcome:
    return _op(case, implementation="chunked")


def run_associative_scan(case: Case) -> Outcome:
    return _op(case, implementation="associative_scan")


def run_interpreted(case: Case) -> Outcome:
    return _op(case, implementation="mosaic_gpu", interpret=True)


def _device(job: work.Device) -> Outcome:
    copy, arrays = jax.jit(jnp.negative, donate_argnums=0), [jnp.zeros(job.size // 4, jnp.float32)]

    def call() -> jax.Array:
        arrays[0] = copy(arrays[0])
        return arrays[0]

    call().block_until_ready()
    device = jax.devices()[0]
    facts = {"platform": device.platform, "kind": device.device_kind, "jax": jax.__version__}
    facts["kernel"] = _get_native_kernel()
    return Outcome(timing.Cost(timing.seconds(call, jax.block_until_ready)), facts)


def _op(case: Case, **options: Any) -> Outcome:
    def op(segment_ids: jax.Array | None, **arrays: Any) -> tuple[jax.Array, Any]:
        if isinstance(case, AttentionCase):
            return attention_backends.causal(
                **arrays, window=case.window, segment_ids=segment_ids
            ), None
        return getattr(pk, case.op)(**arrays, segment_ids=segment_ids, **case.options, **options)

    return jax_work.recurrence(case, op)


def _model(job: work.OnModel) -> ModelConfig:
    return ModelConfig(
        vocab_size=work.VOCAB_SIZE,
        width=job.width,
        layers=(_DELTA,) * 3 + (mixers.AttentionConfig(heads=work.HEADS),),
        block=hybrid_jax.BlockConfig(mlp_expansion=work.MLP_EXPANSION),
    )


def _build(job: work.OnModel, config: mixers.MixerConfig) -> Any:
    dtype = _model(job).compute_dtype
    return nnx.jit(lambda: config.build(job.width, dtype=dtype, rngs=nnx.Rngs(0)))()


def _through(mixer: mixers.Mixer, job: work.OnModel) -> Outcome:
    arrays = {name: jnp.asarray(x) for name, x in job.activations().items()}
    arrays["d_o"] = arrays["d_o"].astype(_model(job).compute_dtype)
    results, cost = passes.measure(lambda mixer, x: {"o": mixer(x)[0]}, arrays | {"mixer": mixer})
    return Outcome(cost, jax_work.fetch(job, {name: results[name] for name in ("o", "d_x")}))


def _layer(job: work.Layer) -> Outcome:
    mixer = _build(job, _DELTA)
    for name, weights in job.weights().items():
        part = getattr(mixer, name)
        getattr(part, "kernel", part)[...] = jnp.asarray(weights)
    return _through(mixer, job)


def _mixer(job: work.AnyMixer) -> Outcome:
    return _through(_build(job, mixers.MixerConfig.named(job.name)), job)


def _windowed(job: work.Windowed) -> Outcome:
    return _through(_build(job, mixers.AttentionConfig(heads=work.HEADS, window=job.window)), job)


def _step(job: work.Step) -> Outcome:
    """The program that a sweep runs, for an ensemble of one."""
    program = Program(
        model=_model(job),
        clip_norm=1.0,
        adam_b2=0.99,
        mesh=mesh.build(_ONE_DEVICE, 1, job.batch),
        implementation=_get_native_kernel(),
        serial=jax.default_backend() == "cpu",
        cores=mesh.lone_cpu_cores(),
    )
    tokens = job.tokens().astype(np.int32)[None]
    controls = Controls(
        np.full(1, 1e-3, np.float32), np.full(1, 0.01, np.float32), np.ones(1, bool)
    )
    states = [jax.block_until_ready(program.init(np.zeros(1, np.uint32)))]

    def call() -> Any:
        states[0] = program.step(states[0], Rows(tokens, np.roll(tokens, -1, 2)), controls)
        return states[0]

    started = time.perf_counter()
    jax.block_until_ready(call())
    first = time.perf_counter() - started
    seconds = timing.seconds(call, jax.block_until_ready)
    if states[0].diverged.any():
        raise ArithmeticError("The run diverged.")
    cost = timing.Cost(seconds, first - seconds, program.step_bytes(1, job.batch, job.length))
    count = sum(x.size for x in jax.tree.leaves(states[0].parameters))
    return Outcome(cost, note=f"{count:,} parameters")


def _generate(job: work.Generate) -> Outcome:
    config = families.translate(families.Settings(job.settings()), {})[0]
    shapes = placement.named(nnx.eval_shape(lambda: hybrid_jax.HybridLM(config, rngs=nnx.Rngs(0))))
    weights = ((path, 0.02 * normal(x.shape, 0)) for path, x in shapes)
    model = placement.assemble(config, weights, None, config.compute_dtype)
    cache_bytes = job.batch * model.state_bytes(job.length + job.new_tokens - 1)
    generate = functools.partial(hybrid_jax.generate, model, job.tokens())
    return job.outcome(generate, model.parameter_count(), cache_bytes)


def sweep_config(job: work.Sweep) -> hybrid_jax.SweepConfig:
    """On the largest state-based recall whose training examples fit the length."""
    sizes = range(job.length // 2, 1, -1)
    offered = (tasks.StateBasedRecall(curriculum=(n,), test_difficulties=(n,)) for n in sizes)
    task = next(task for task in offered if data.probe(task).train <= job.length)
    return hybrid_jax.SweepConfig(
        tasks=(task,),
        models={"hybrid": _model(job)},
        seeds=tuple(range(job.seeds)),
        learning_rates=tuple(np.geomspace(1e-4, 3e-3, job.rates)),
        train=hybrid_jax.TrainConfig(
            steps=job.steps, batch_size=job.batch, eval_every=250, stop_accuracy=None
        ),
        mesh=_ONE_DEVICE,
    )


def _sweep(job: work.Sweep) -> Outcome:
    config = sweep_config(job)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        if hybrid_jax.run_sweep(config, folder):
            raise RuntimeError("Some runs failed.")
        seconds = time.perf_counter() - started
        results = [json.loads(x.read_bytes()) for x in pathlib.Path(folder).rglob("result.json")]
    share = max(x["seconds_waiting_for_data"] / x["seconds"] for x in results)
    note = f"{share:.1%} of training waits for data; {results[0]['kernel']['implementation']}"
    return Outcome(timing.Cost(seconds / len(results)), note=note)


_RUNNERS: dict[type, Any] = {
    work.Device: _device,
    work.AnyMixer: _mixer,
    work.Layer: _layer,
    work.Windowed: _windowed,
    work.Step: _step,
    work.Sweep: _sweep,
    work.Generate: _generate,
}
