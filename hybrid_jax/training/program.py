"""The compiled functions of an ensemble. Every array has a leading axis of members."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

import pallas_kernels as pk
from hybrid_jax import parallel, variables
from hybrid_jax.block import Block
from hybrid_jax.model import HybridLM, ModelConfig
from hybrid_jax.tasks import NO_LABEL
from hybrid_jax.training import hosts, sharding
from hybrid_jax.training.mesh import lone_cpu_cores
from hybrid_jax.training.sharding import EXAMPLES, MEMBERS, RULES
from pallas_kernels import dispatch

# A loss this many times that of a uniform guess counts as divergence, although it is finite.
_DIVERGED_LOSS_RATIO = 100
# On a CPU, slices of a batch this small keep their activations in cache.
_CPU_SLICE_TOKENS = 512
_NARROW_SLICE_ELEMENTS = 2**15  # A narrow model takes more tokens, to pay for starting each op.


class TrainState(NamedTuple):
    parameters: dict[str, Any]  # With the buffers, which no step changes.
    optimizer: optax.OptState
    diverged: Array
    loss_sum: Array  # Over the steps since the last validation.


class Rows(NamedTuple):
    """Examples. Dropout needs a seed for each."""

    tokens: Any
    labels: Any
    dropout_seeds: Any = None


class Scores(NamedTuple):
    right: Any
    loss: Any
    labelled: Any


class Controls(NamedTuple):
    """What the host decides for each step."""

    learning_rate: np.ndarray
    weight_decay: np.ndarray
    active: np.ndarray


@dataclasses.dataclass(frozen=True)
class Program:
    """Initialises, steps and scores an ensemble.

    Attributes:
      implementation: for each op that has it. With `None`, each op makes its own choice.
      serial: run a device's members one after another, on slices of their batches. That is
        faster on a CPU, where `vmap` is faster on an accelerator.
      cores: on a lone CPU device, how many this program may keep busy. Each takes a part of the
        batch, which gains more than XLA's own threads within an operation do.
      starts_confident: the first logits are large, so that a large loss is no sign of divergence.
      separator: the token that opens each segment of a packed row.
      interpret: run Pallas kernels in their CPU interpreters.
      mixer_digests: of the user's own mixers, so that an edit to one is compiled again.
    """

    model: ModelConfig
    clip_norm: float
    adam_b2: float
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh
    implementation: pk.Implementation | None
    serial: bool
    cores: int | None = None
    starts_confident: bool = False
    separator: int | None = None
    interpret: bool = False
    mixer_digests: tuple[str, ...] = ()

    @functools.cached_property
    def uses_dropout(self) -> bool:
        """Whether training rows need `dropout_seeds`."""
        return bool(self.model.embedding_dropout) or self._has_random_layers

    @functools.cached_property
    def selections(self) -> set[dispatch.Selection]:
        """What each op has chosen, in the functions that are traced so far."""
        return set()

    def init(self, seeds: np.ndarray) -> TrainState:
        """Each device makes only its own part."""
        return self._jit_init(self._shared(seeds, MEMBERS))

    def gradients(self, state: TrainState, rows: Rows, active: np.ndarray) -> list[Any]:
        """For each part of the batch: the sums of its loss and its gradients, and its labels."""
        return self._in_parts(self._jit_gradients, state, rows, active)

    def step(self, state: TrainState, rows: Rows, controls: Controls) -> TrainState:
        return self.update(state, self.gradients(state, rows, controls.active), controls)

    def add_gradients(self, sums: Sequence[Any]) -> list[Any]:
        """Reduces results of `gradients` to one part."""
        return [functools.reduce(self._jit_add, sums)]

    def update(self, state: TrainState, sums: Sequence[Any], controls: Controls) -> TrainState:
        """Donates `state`. A program of its own, so that a new length does not compile it again."""
        return self._jit_update(state, sums, self._shared(controls, MEMBERS))

    def evaluate(self, state: TrainState, rows: Rows, active: np.ndarray) -> list[Scores]:
        """Of each example of the active members. They come in order, in one part or more."""
        return self._in_parts(self._jit_evaluate, state, rows, active)

    def place(self, state: TrainState) -> TrainState:
        return jax.tree.map(hosts.put, state, self._shardings(self._state_specs))

    def own_examples(self, members: int, batch_size: int) -> tuple[range, range]:
        """The members and rows of a batch that this host's devices take."""
        return hosts.own_ranges(NamedSharding(self.mesh, EXAMPLES), (members, batch_size))

    def abstract_state(self, members: int) -> TrainState:
        seeds = jax.ShapeDtypeStruct((members,), np.uint32)
        return jax.tree.map(
            lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
            self._jit_init.eval_shape(seeds),
            self._shardings(self._state_specs),
        )

    def traced_step(
        self, members: int, batch_size: int, length: int
    ) -> Iterator[jax.stages.Traced]:
        """Its two programs: the gradients of a part of the batch, and the update."""

        def like(spec: P, dtype: type, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((members, *shape), dtype, sharding=self._shardings(spec))

        state, rows = (
            self.abstract_state(members),
            batch_size // self._part_count(batch_size, length),
        )
        tokens, seeds = like(EXAMPLES, np.int32, rows, length), like(EXAMPLES, np.uint32, rows)
        examples = Rows(tokens, tokens, seeds if self.uses_dropout else None)
        number, active = like(MEMBERS, np.float32), like(MEMBERS, bool)
        sums = (number, optax.tree.get(state.optimizer, "mu")), like(MEMBERS, np.int32)
        controls: Any = Controls._make([number, number, active])
        yield self._jit_gradients.trace(state.parameters, examples, active)
        yield self._jit_update.trace(state, [sums], controls)

    def step_bytes(self, members: int, batch_size: int, length: int) -> int:
        """The memory that a step takes on each device, by the compiler's account."""
        usage: Any = (
            next(self.traced_step(members, batch_size, length)).lower().compile().memory_analysis()
        )
        moments = device_bytes(self.abstract_state(members).optimizer)
        working = usage.temp_size_in_bytes + usage.output_size_in_bytes
        return (
            usage.argument_size_in_bytes + self._part_count(batch_size, length) * working + moments
        )

    def _part_count(self, rows: int, length: int) -> int:
        return _largest_divisor(rows, min(self.cores or 1, rows * length // _CPU_SLICE_TOKENS))

    def _in_parts(
        self, function: Callable, state: TrainState, rows: Rows, active: np.ndarray
    ) -> list[Any]:
        count = self._part_count(*rows.tokens.shape[1:])
        if count == 1:
            return [
                function(
                    state.parameters, self._shared(rows, EXAMPLES), self._shared(active, MEMBERS)
                )
            ]

        def run(index: int) -> Any:
            part = jax.tree.map(lambda x: np.split(x, count, axis=1)[index], rows)
            # JAX runs one thread's calls in turn, so each thread waits for its own.
            return jax.block_until_ready(function(state.parameters, part, active))

        return list(self._threads.map(run, range(count)))

    @functools.cached_property
    def _threads(self) -> concurrent.futures.Executor:
        # Cells that share this program share these threads too.
        return concurrent.futures.ThreadPoolExecutor(lone_cpu_cores())

    def _init(self, seed: Array) -> TrainState:
        model = HybridLM(self.model, rngs=nnx.Rngs(jax.random.key(seed)))
        arrays = variables.get_arrays(model)
        return TrainState(arrays, self._init_moments(arrays), jnp.bool(False), jnp.float32(0))

    def _init_moments(self, arrays: Any) -> optax.OptState:
        return self._optimizer.init(self._zero_buffers(arrays))

    def _zero_buffers(self, arrays: Any) -> Any:
        """Replaces each buffer, which may hold integers, by zeros that can be differentiated."""
        return self._select_parameters(arrays, optax.tree.zeros_like(arrays, jnp.float32))

    def _select_parameters(self, parameters: Any, buffers: Any) -> Any:
        """Takes each parameter from the first tree, and each buffer from the second."""
        mask = variables.get_parameter_mask(self._abstract_model)
        return jax.tree.map(lambda is_param, x, y: x if is_param else y, mask, parameters, buffers)

    @functools.cached_property
    def _jit_add(self) -> Any:
        sums = (MEMBERS, self._specs), MEMBERS
        return self._compile(optax.tree.add, (sums, sums), sums)

    @functools.cached_property
    def _jit_init(self) -> Any:
        return self._compile(jax.vmap(self._init), (MEMBERS,), self._state_specs, cpu_effort=0)

    @functools.cached_property
    def _jit_gradients(self) -> Any:
        def gradients(parameters: Any, rows: Rows, active: Array) -> Any:
            loss, own = self._each_active(self._summed_gradients, active, parameters, rows)
            labelled = jax.lax.psum(jnp.sum(rows.labels != NO_LABEL, axis=(1, 2)), RULES["batch"])
            return (sharding.summed(loss, MEMBERS), sharding.summed(own, self._specs)), labelled

        return self._compile_by_device(gradients, ((MEMBERS, self._specs), MEMBERS))

    @functools.cached_property
    def _jit_update(self) -> Any:
        inputs = self._state_specs, None, MEMBERS
        return self._compile(jax.vmap(self._update), inputs, self._state_specs, donated=(0,))

    @functools.cached_property
    def _jit_evaluate(self) -> Any:
        def member(parameters: Any, rows: Rows) -> Scores:
            scores = jax.lax.map(functools.partial(self._score, parameters), self._slices(rows))
            return jax.tree.map(jnp.ravel, scores)

        def evaluate(parameters: Any, rows: Rows, active: Array) -> Any:
            return jax.lax.psum(self._each_active(member, active, parameters, rows), RULES["time"])

        return self._compile_by_device(evaluate, EXAMPLES)

    @functools.cached_property
    def _abstract_model(self) -> HybridLM:
        return nnx.eval_shape(lambda: HybridLM(self.model, rngs=nnx.Rngs(0)))

    @functools.cached_property
    def _has_random_layers(self) -> bool:
        return variables.has_random_state(self._abstract_model)

    @functools.cached_property
    def _specs(self) -> dict[str, Any]:
        return sharding.parameter_specs(self._abstract_model, self.mesh)

    @functools.cached_property
    def _state_specs(self) -> TrainState:
        moments = optax.tree.map_params(
            self._optimizer,
            lambda _, spec: spec,
            jax.eval_shape(self._init_moments, variables.get_arrays(self._abstract_model)),
            self._specs,
            transform_non_params=lambda _: MEMBERS,
        )
        return TrainState._make([self._specs, moments, MEMBERS, MEMBERS])

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.clip_norm)
        return optax.chain(clip, optax.scale_by_adam(b2=self.adam_b2))

    def _shardings(self, specs: Any) -> Any:
        return jax.tree.map(functools.partial(NamedSharding, self.mesh), specs)

    def _shared(self, arrays: Any, spec: P) -> Any:
        """`jit` places a lone host's arrays by itself, and sooner."""
        if jax.process_count() == 1:
            return arrays
        return jax.tree.map(lambda x: hosts.put(x, self._shardings(spec)), arrays)

    def _compile_by_device(self, function: Callable, output: Any) -> Any:
        # shard_map, because the compiler cannot partition a Pallas kernel by itself.
        inputs = self._specs, EXAMPLES, MEMBERS
        sharded = jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=output, check_vma=False
        )
        return self._compile(sharded, inputs, output)

    def _compile(
        self,
        function: Callable,
        inputs: tuple[Any, ...],
        output: Any,
        *,
        donated: tuple[int, ...] = (),
        cpu_effort: int = 1,  # LLVM's higher levels compile for longer and run no faster.
    ) -> Any:
        # Not xla_cpu_multi_thread_eigen=False, with which JAX 0.12 runs small products as loops.
        cpu_options = {"xla_backend_optimization_level": cpu_effort}
        device = self.mesh.abstract_mesh.abstract_device
        return jax.jit(
            function,
            in_shardings=self._shardings(inputs),
            out_shardings=self._shardings(output),
            donate_argnums=donated,
            compiler_options=cpu_options if device and device.platform == "cpu" else None,
        )

    def _each_active(self, function: Callable, active: Array, *arguments: Any) -> Any:
        """Maps over members. What it returns for an inactive one has no meaning."""
        # Devices that share a model wait for each other, so none may skip a member.
        if not self.serial or sharding.splits_model(self.mesh):
            return jax.vmap(function)(*arguments)

        def member(inputs: tuple[Array, Any]) -> Any:
            active, arguments = inputs
            run = jax.jit(function)  # Traced once for its shapes and its branch.
            skipped = optax.tree.zeros_like(run.eval_shape(*arguments))
            return jax.lax.cond(active, lambda: run(*arguments), lambda: skipped)

        return jax.lax.map(member, (active, arguments))

    def _slices(self, rows: Rows) -> Rows:
        size, length = rows.tokens.shape
        if self.serial:
            room = max(_CPU_SLICE_TOKENS, _NARROW_SLICE_ELEMENTS // self.model.width)
            size = _largest_divisor(size, room // length)
        return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows)

    def _score(self, parameters: Any, rows: Rows) -> Scores:
        """Over this device's stretch of each row. Dropout acts if the rows have seeds."""
        if rows.dropout_seeds is None or not self._has_random_layers:
            return self._score_rows(parameters, None, rows)

        def score_row(row: Rows) -> Scores:
            key = jax.random.fold_in(jax.random.key(row.dropout_seeds), 1)
            return self._score_rows(parameters, key, jax.tree.map(lambda x: x[None], row))

        # A key for each example, so that its masks do not depend on how the batch is split.
        return jax.tree.map(jnp.ravel, jax.vmap(score_row)(rows))

    def _score_rows(self, parameters: Any, layer_key: Array | None, rows: Rows) -> Scores:
        keys = None if rows.dropout_seeds is None else jax.vmap(jax.random.key)(rows.dropout_seeds)
        axes = sharding.layer_axes(self.mesh)
        with (
            pk.use_implementation(self.implementation, interpret=self.interpret),
            dispatch.record_selections(self.selections),
            parallel.using(axes),
        ):
            edge = max(layer.conv_size for layer in self.model.layers)
            tokens = parallel.padded_for_shards(rows.tokens, 0, edge)
            labels = parallel.own_part(
                parallel.padded_for_shards(rows.labels, NO_LABEL, edge), axes.time, 1
            )
            ids = None if self.separator is None else jnp.cumsum(tokens == self.separator, axis=1)
            ends = {name: x for name, x in parameters.items() if name != "blocks"}
            ends = sharding.gathered(ends, {name: self._specs[name] for name in ends})
            model = variables.merge_arrays(self._abstract_model, parameters | ends, layer_key)
            features, _ = model.features(tokens, None, ids, dropout_key=keys, wrap=self._gathering)
            logits = model.logits(features)
        scored = labels != NO_LABEL
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
        sums = (
            jnp.sum(x, axis=1, where=scored) for x in (logits.argmax(-1) == labels, losses, scored)
        )
        return Scores(*sums)

    def _gathering(self, index: int, block: Block) -> Callable[..., Any]:
        """Both passes gather the block's weights, and keep neither them nor its activations."""
        if self.mesh.shape[RULES["stored"]] == 1:
            return block
        graph, random_state, *_ = nnx.split(block, nnx.RngState, ...)

        def run(parameters: Any, *inputs: Any) -> Any:
            whole = sharding.gathered(parameters, self._specs["blocks"][index])
            return nnx.merge(graph, whole, random_state, copy=True)(*inputs)[0], None

        return functools.partial(jax.checkpoint(run), variables.get_arrays(block))

    def _summed_gradients(self, arrays: Any, rows: Rows) -> Any:
        def loss(parameters: Any, piece: Rows) -> Array:
            scores = self._score(self._select_parameters(parameters, arrays), piece)
            # Devices' losses add up, and those that share the features all find the same one.
            return scores.loss.sum() / self.mesh.shape[RULES["features"]]

        def add(total: Any, piece: Rows) -> tuple[Any, None]:
            return optax.tree.add(total, jax.value_and_grad(loss)(parameters, piece)), None

        parameters = self._zero_buffers(arrays)
        zeros = jnp.float32(0), optax.tree.zeros_like(parameters)
        return jax.lax.scan(add, zeros, self._slices(rows))[0]

    def _update(self, state: TrainState, parts: Sequence[Any], controls: Controls) -> TrainState:
        sums, count = functools.reduce(optax.tree.add, parts)
        loss, gradients = jax.tree.map(lambda x: x / jnp.maximum(count, 1), sums)
        classes = self.model.output_size or self.model.vocab_size
        limit = _DIVERGED_LOSS_RATIO * math.log(max(classes, 2))
        sound = jnp.isfinite(loss) if self.starts_confident else loss <= limit
        sound &= jnp.isfinite(optax.tree.norm(gradients))
        diverged = state.diverged | (controls.active & ~sound)

        updates, moments = self._optimizer.update(gradients, state.optimizer)
        parameters = jax.tree.map(
            # Norm scales, biases and decay rates are not decayed.
            lambda x, u: (
                x - controls.learning_rate * (u + (x.ndim > 1) * controls.weight_decay * x)
            ),
            state.parameters,
            updates,
        )
        parameters = self._select_parameters(parameters, state.parameters)
        stepped = TrainState(parameters, moments, diverged, state.loss_sum + loss)
        frozen = state._replace(diverged=diverged)
        return optax.tree.where(controls.active & ~diverged, stepped, frozen)


def device_bytes(arrays: Any) -> int:
    """What one device holds of these sharded arrays."""
    sizes = (
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )
    return sum(sizes)


def _largest_divisor(number: int, most: int) -> int:
    return max(size for size in range(1, max(most, 1) + 1) if number % size == 0)


@functools.lru_cache(maxsize=16)
def shared(program: Program) -> Program:
    """The first of equal programs, which holds their compiled code."""
    return program
