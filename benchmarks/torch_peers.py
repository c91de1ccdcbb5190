"""flash-linear-attention, FlashQLA and transformers, as their own documentation calls them."""

import functools
import importlib.util
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import work
from benchmarks.work import Outcome
from hybrid_jax.checks import timing
from hybrid_jax.checks.cases import Case, DeltaCase

os.environ["FLA_FLASH_QLA"] = "0"  # Or else FLA hands its work to FlashQLA.

_ON_GPU = torch.cuda.is_available()
_DEVICE = "cuda" if _ON_GPU else "cpu"


def fla(case: Case) -> Outcome:
    _isolate_triton_autotuning()
    from fla.ops.gated_delta_product import chunk_gated_delta_product
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.generalized_delta_rule import chunk_dplr_delta_rule
    from fla.ops.kda import chunk_kda
    from fla.ops.simple_gla import chunk_simple_gla

    def delta_product(q: Any, k: Any, v: Any, g: Any, beta: Any, **options: Any) -> Any:
        k, v, beta = (x.flatten(1, 2) for x in (k, v, beta))
        return chunk_gated_delta_product(q, k, v, g, beta, case.sizes["R"], **options)

    def ssd(x: Any, dt: Any, A: Any, B: Any, C: Any, **options: Any) -> Any:
        q, k = (a if case.group == 1 else a.repeat_interleave(case.group, 2) for a in (C, B))
        return chunk_simple_gla(q, k, (x * dt[..., None]).to(x.dtype), dt * A, scale=1.0, **options)

    if case.op in ("dplr", "ssd"):
        return _recurrence(case, ssd if case.op == "ssd" else chunk_dplr_delta_rule)
    if case.op == "delta_product":
        return _delta_rule(case, delta_product)
    return _delta_rule(case, chunk_kda if "K" in case.letters("g") else chunk_gated_delta_rule)


def flash_qla(case: DeltaCase) -> Outcome:
    if (case.key_size, case.value_size) != (128, 128):
        raise NotImplementedError("It takes only heads of 128.")
    _isolate_triton_autotuning()
    from flash_qla import chunk_gated_delta_rule

    return _delta_rule(case, chunk_gated_delta_rule)


def transformers_op(case: DeltaCase) -> Outcome:
    if case.packed:
        raise NotImplementedError("Its plain form takes no packed rows.")
    from transformers.models.olmo_hybrid import modeling_olmo_hybrid as olmo

    return _delta_rule(case, olmo.torch_chunk_gated_delta_rule)


def transformers(job: work.Layer | work.Step | work.Sweep | work.Generate) -> Outcome:
    """On a GPU, it calls FLA if that is installed."""
    from transformers.models.olmo_hybrid import modeling_olmo_hybrid as olmo

    config = olmo.OlmoHybridConfig(
        vocab_size=work.VOCAB_SIZE,
        hidden_size=job.width,
        intermediate_size=work.MLP_EXPANSION * job.width,
        num_hidden_layers=4,
        num_attention_heads=work.HEADS,
        linear_key_head_dim=job.width // work.HEADS,
        linear_value_head_dim=job.width // work.HEADS,
        linear_conv_kernel_dim=work.CONV_SIZE,
        pad_token_id=None,
        eos_token_id=None,
        use_cache=False,
    )
    if isinstance(job, work.Layer):
        outcome = _layer(job, olmo.OlmoHybridGatedDeltaNet(config, layer_idx=0))
    elif isinstance(job, work.Generate):
        outcome = _generate(job)
    else:
        outcome = _train(job, lambda: olmo.OlmoHybridForCausalLM(config))
    if not _ON_GPU:
        return outcome
    kernels = "with FLA" if importlib.util.find_spec("fla") else "without FLA"
    return outcome._replace(note="; ".join(filter(None, [outcome.note, kernels])))


def transformers_mixer(job: work.AnyMixer) -> Outcome:
    """With weights of its own. The tests compare these layers with ours."""
    from benchmarks import transformers_layers

    if job.name not in transformers_layers.NAMES:
        raise NotImplementedError
    return _through(job, transformers_layers.build(job.name, job.width))._replace(arrays=None)


def _delta_rule(case: Case, op: Callable[..., Any]) -> Outcome:
    return _recurrence(case, functools.partial(op, use_qk_l2norm_in_kernel=True))


def _recurrence(case: Case, op: Callable[..., Any]) -> Outcome:
    """`op` takes the arrays in the order of our op's arguments."""
    arrays = {
        name: torch.tensor(x, device=_DEVICE).to(getattr(torch, case.dtype_of(name)))
        for name, x in case.arrays().items()
    }
    options: dict[str, Any] = {"output_final_state": case.state_tracking}
    if (ids := case.segment_ids()) is not None:
        # These libraries take packed rows as one row, and where its documents start.
        arrays = {n: x.flatten(0, 1)[None] if x.ndim > 1 else x for n, x in arrays.items()}
        starts = np.append(np.flatnonzero(np.diff(ids, prepend=-1)), ids.size)
        options["cu_seqlens"] = torch.tensor(starts, device=_DEVICE)
    inputs = [arrays[name].requires_grad_() for name in case.arguments]

    def call() -> tuple[Any, ...]:
        o, state = op(*inputs, **options)
        return state, o, *torch.autograd.grad(o, inputs, arrays["d_o"])

    cost = _measure(call)
    state, *others = call()
    names = "o", *(f"d_{name}" for name in case.arguments)
    results = {name: x.reshape(case.shape(name)) for name, x in zip(names, others, strict=True)}
    return Outcome(cost, _fetch(case, results | ({"state": state} if case.state_tracking else {})))


def _layer(job: work.Layer, layer: Any) -> Outcome:
    ours = {name: torch.tensor(x) for name, x in job.weights().items()}
    matrices = dict(
        zip("qkvab", (*ours["qkv"].chunk(3, 1), *ours["gates"].chunk(2, 1)), strict=True)
    )
    matrices |= {"g": ours["output_gate"], "o": ours["output"]}
    layer.load_state_dict(
        {f"{name}_proj.weight": x.T for name, x in matrices.items()}
        | {"conv1d.weight": ours["conv"].T[:, None], "o_norm.weight": layer.o_norm.weight}
        | {"A_log": ours["log_decay_rate"], "dt_bias": ours["step_bias"]}
    )
    return _through(job, layer)


def _through(job: work.OnModel, layer: Any) -> Outcome:
    layer.to(_DEVICE)
    x, d_o = (torch.tensor(x, device=_DEVICE) for x in job.activations().values())
    inputs = [x.requires_grad_(), *layer.parameters()]

    def call() -> dict[str, Any]:
        with _mixed_precision():
            o = layer(x)
        return {"o": o, "d_x": torch.autograd.grad(o, inputs, d_o.to(o.dtype))[0]}

    cost = _measure(call)
    return Outcome(cost, _fetch(job, call()))


def _train(job: work.Step | work.Sweep, build: Callable[[], Any]) -> Outcome:
    started = time.perf_counter()
    model = build().to(_DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.99), fused=True)
    tokens = torch.tensor(job.tokens(), device=_DEVICE)

    def step() -> Any:
        with _mixed_precision():
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    note = f"{sum(x.numel() for x in model.parameters()):,} parameters"
    if isinstance(job, work.Step):
        return Outcome(_measure(step), note=note)
    # In the peer's favour, its one run compiles for free, and makes no data, tests or checkpoints.
    _wait(None)
    built = time.perf_counter() - started
    _wait(step())
    started = time.perf_counter()
    for _ in range(job.steps):
        step()
    _wait(None)
    return Outcome(timing.Cost(built + time.perf_counter() - started), note=note)


def _generate(job: work.Generate) -> Outcome:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**job.settings())
    dtype = torch.bfloat16 if _ON_GPU else torch.float32
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(_DEVICE).eval()
    tokens = torch.tensor(job.tokens(), device=_DEVICE)

    def generate(count: int, **options: Any) -> Any:
        return model.generate(tokens, max_new_tokens=count, do_sample=False, **options)

    cache = generate(job.new_tokens, return_dict_in_generate=True).past_key_values
    held = torch.utils._pytree.tree_leaves([vars(layer) for layer in cache.layers])
    cache_bytes = sum(x.nbytes for x in held if isinstance(x, torch.Tensor))
    return job.outcome(lambda count: generate(count).tolist(), model.num_parameters(), cache_bytes)


def _mixed_precision() -> Any:
    return torch.autocast(_DEVICE, torch.bfloat16, enabled=_ON_GPU)


def _wait(_: object) -> None:
    if _ON_GPU:
        torch.cuda.synchronize()


def _measure(call: Callable[[], Any]) -> timing.Cost:
    if not _ON_GPU:  # Nothing is compiled, so the call that warms up can count the memory.
        with torch.profiler.profile(profile_memory=True) as profile:
            call()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns())
        held = itertools.accumulate(x.nbytes() for x in events if x.name() == "[memory]")
        return timing.Cost(timing.seconds(call, _wait), None, max(held))
    started = time.perf_counter()
    _wait(call())
    first = time.perf_counter() - started
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds = timing.seconds(call, _wait)
    peak_bytes = torch.cuda.max_memory_allocated() - before
    return timing.Cost(seconds, first - seconds, peak_bytes, _profile_kernels(call))


def _profile_kernels(call: Callable[[], Any]) -> dict[str, float]:
    """The mean device time of each GPU kernel in one call, in seconds."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile, timing.exclusive_access():
        for _ in range(work.PROFILED_CALLS):
            _wait(call())
    return {
        event.key: event.self_device_time_total / 1e6 / work.PROFILED_CALLS
        for event in profile.key_averages()
        if event.self_device_time_total
    }


@functools.cache
def _isolate_triton_autotuning() -> None:
    """Triton would pick slow configs if other workers used the GPU while it timed them."""
    import triton.testing

    do_bench = triton.testing.do_bench

    def bench_exclusively(call: Callable[[], Any], **options: Any) -> Any:
        call()  # Compiles, in parallel with the other workers.
        with timing.exclusive_access():
            return do_bench(call, **{"warmup": 2, "rep": 15} | options)

    triton.testing.do_bench = bench_exclusively


def _fetch(job: Case | work.OnModel, results: dict[str, Any]) -> Any:
    return {
        use: {name: x.detach().float().cpu().numpy() for name, x in arrays.items()}
        for use, arrays in work.evidence(job, results).items()
    }
