"""What the benchmark times, on each kind of machine. Peers import this, so it needs only NumPy."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hybrid_jax.checks import cases, timing
from hybrid_jax.checks.cases import Case, DeltaCase, normal
from hybrid_jax.checks.timing import Cost

VOCAB_SIZE, HEADS, MLP_EXPANSION, CONV_SIZE = 64, 4, 4, 4
PROFILED_CALLS = 3
_SAMPLED_TOKENS = 64
OP_PARTS = (
    "op",
    "ssd",
    "selective_scan",
    "delta_product",
    "kda",
    "dplr",
    "diagonal_scan",
    "matrix_scan",
)


class Outcome(NamedTuple):
    """What a contender reports of one piece of work."""

    cost: Cost | None = None
    arrays: Any = None
    note: str = ""
    failed: bool = False
    log: str = ""  # The end of the output of a failed job.


@dataclasses.dataclass(frozen=True)
class Device:
    """Asks for the device's name and the time to copy this many bytes."""

    size: int = 2**29
    title = "device"


@dataclasses.dataclass(frozen=True)
class OnModel:
    """Work on the hybrid of three delta-rule layers and one of attention, or on a part of it."""

    batch: int
    length: int
    width: int = 256

    @property
    def title(self) -> str:
        return f"{self.batch}×{self.length}"

    def tokens(self) -> np.ndarray:
        return np.random.default_rng(0).integers(VOCAB_SIZE, size=(self.batch, self.length))

    def activations(self) -> dict[str, np.ndarray]:
        shape = (self.batch, self.length, self.width)
        return {"x": normal(shape, 0), "d_o": normal(shape, 1)}


class Layer(OnModel):
    """Both passes of one Gated DeltaNet layer."""

    @property
    def title(self) -> str:
        return f"{super().title}, Gated DeltaNet"

    def weights(self) -> dict[str, np.ndarray]:
        """Inputs on the first axis."""
        width = self.width
        shapes = {
            "qkv": (width, 3 * width),
            "conv": (CONV_SIZE, 3 * width),
            "gates": (width, 2 * HEADS),
            "output_gate": (width, width),
            "output": (width, width),
            "log_decay_rate": (HEADS,),
            "step_bias": (HEADS,),
        }
        weights = {
            name: normal(shape, seed) * np.float32(shape[0] ** -0.5)
            for seed, (name, shape) in enumerate(shapes.items(), start=2)
        }
        return weights | {"step_bias": weights["step_bias"] - 4}


class Step(OnModel):
    """A training step: loss at every position, gradients, clipping and AdamW."""


@dataclasses.dataclass(frozen=True)
class Sweep(OnModel):
    """Whole runs, from initialisation on. Compiling counts."""

    steps: int = 500
    rates: int = 6
    seeds: int = 5

    @property
    def title(self) -> str:
        return f"{self.rates} rates × {self.seeds} seeds, {self.steps} steps of {super().title}"


@dataclasses.dataclass(frozen=True)
class Windowed(OnModel):
    """Both passes of one attention layer."""

    window: int | None = 128

    @property
    def title(self) -> str:
        return f"{super().title}, {f'window {self.window}' if self.window else 'full'} attention"


@dataclasses.dataclass(frozen=True)
class AnyMixer(OnModel):
    """Both passes of the mixer of this name, with its default options."""

    name: str = "mamba"

    @property
    def title(self) -> str:
        return f"{super().title}, {self.name}"


@dataclasses.dataclass(frozen=True)
class Generate(OnModel):
    """Prefill, then greedy decoding. `length` is that of the prompts."""

    family: str = "olmo_hybrid"
    depth: int = 4
    new_tokens: int = 64

    @property
    def title(self) -> str:
        return f"{self.family}, {self.depth} layers of {self.width}, {super().title}"

    def settings(self) -> dict[str, Any]:
        """The `config.json` from which each contender builds its model."""
        width, heads = self.width, self.width // 64
        shared = {"model_type": self.family, "vocab_size": 32 * width, "hidden_size": width}
        shared |= {"num_hidden_layers": self.depth, "tie_word_embeddings": False}
        shared |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
        if self.family.startswith("mamba"):
            own = {"state_size": 16, "time_step_rank": width // 16}
            if self.family == "mamba2":
                own = {"state_size": 128, "num_heads": 2 * heads, "head_dim": 64, "n_groups": 1}
            biases = {"use_bias": False, "use_conv_bias": True, "layer_norm_epsilon": 1e-5}
            return shared | own | biases | {"expand": 2, "conv_kernel": CONV_SIZE}
        shared |= {"num_attention_heads": heads, "intermediate_size": 3 * width}
        shared |= {"rms_norm_eps": 1e-6, "max_position_embeddings": 2**16}
        if self.family == "llama":
            return shared
        delta = {"num_key_heads": heads, "num_value_heads": heads, "conv_kernel_dim": CONV_SIZE}
        delta |= {"key_head_dim": 48, "value_head_dim": 96, "allow_neg_eigval": True}
        kinds = (["linear_attention"] * 3 + ["full_attention"]) * (self.depth // 4)
        return shared | {f"linear_{name}": x for name, x in delta.items()} | {"layer_types": kinds}

    def outcome(self, generate: Callable[[int], Any], parameters: int, cache_bytes: int) -> Outcome:
        """`generate(new_tokens)` returns with its tokens on the host."""

        def seconds(count: int) -> float:
            return timing.seconds(lambda: generate(count), lambda _: None, rounds=2)

        started = time.perf_counter()
        generate(self.new_tokens)
        first = time.perf_counter() - started
        whole = seconds(self.new_tokens)
        generate(1)
        rate = self.batch * (self.new_tokens - 1) / (whole - seconds(1))
        note = f"decodes {rate:,.0f} a second; cache {cache_bytes / 1e6:.2f} MB"
        note += f"; {parameters:,} parameters"
        return Outcome(Cost(whole, max(0, first - whole)), note=note)


class Suite(NamedTuple):
    """The work of each part. `memory` is done at its length, and at ten times that."""

    ops: dict[str, list[Case]]
    layer: list[Layer]
    step: list[Step]
    sweep: list[Sweep]
    memory: list[Case | OnModel]
    mixers: tuple[int, int, int]  # Rows, length and width.
    generate: list[Generate]


def _state_tracking(case: DeltaCase) -> list[Case]:
    return [dataclasses.replace(case, decay=False, keys=keys) for keys in ("similar", "swaps")]


def _with_and_without_decay(*cases: DeltaCase) -> list[Case]:
    return [dataclasses.replace(case, decay=decay) for case in cases for decay in (True, False)]


def _other_ops(
    dtype: str,
    heads: list[tuple[int, int, int, int]],
    dual: list[tuple[int, int, int, int, int, int]],
    channels: list[tuple[int, int, int, int]],
) -> dict[str, list[Case]]:
    """`heads` are B, T, H and K = V; `dual` are B, T, H, N, P and G; `channels` B, T, D and N."""
    # The scans take a value for each state, so they get fewer channels.
    narrow = [(b, t, max(1, d // 8), n) for b, t, d, n in channels]
    return {
        "ssd": [cases.DualCase(b, t, h, n, p, dtype, group=h // g) for b, t, h, n, p, g in dual],
        "selective_scan": [cases.SelectiveCase(*shape, 1, dtype) for shape in channels],
        "delta_product": [
            cases.ProductCase(*shape, shape[-1], dtype, factors=2 + index % 2)
            for index, shape in enumerate(heads)
        ],
        "kda": [cases.ChannelGateCase(*shape, shape[-1], dtype) for shape in heads],
        "dplr": [cases.LowRankCase(*shape, shape[-1], dtype) for shape in heads],
        "diagonal_scan": [
            cases.DiagonalCase(*shape, 1, "complex64" if index % 2 else dtype)
            for index, shape in enumerate(narrow)
        ],
        "matrix_scan": [
            cases.MatrixCase(b, t, max(1, d // n), n, 1, dtype) for b, t, d, n in narrow
        ],
    }


def _generating(*shapes: tuple[int, int, int, int]) -> list[Generate]:
    """Each shape is rows, length, width and depth."""
    families = ("llama", "olmo_hybrid", "mamba", "mamba2")
    return [Generate(*shape[:3], family, shape[3]) for family in families for shape in shapes]


def suite(name: str) -> Suite:
    """`rehearsal` has an accelerator's kinds of work, at sizes that an interpreter can take."""
    if name == "rehearsal":
        small = DeltaCase(2, 128, 2, 128, 128, "bfloat16")
        op = [small, dataclasses.replace(small, packed=True), *_state_tracking(small)]
        ops = _other_ops("bfloat16", [(1, 64, 1, 64)], [(1, 128, 2, 64, 64, 1)], [(1, 64, 64, 16)])
        sweep = Sweep(4, 64, 32, steps=10, rates=2, seeds=2)
        layer, step, windowed = Layer(2, 64, 32), Step(4, 64, 32), Windowed(1, 256, 32)
        return Suite(
            ops | {"op": op},
            [layer],
            [step],
            [sweep],
            [windowed],
            (2, 64, 32),
            _generating((1, 16, 64, 4)),
        )

    layers, steps = [Layer(32, 256), Layer(8, 1024)], [Step(32, 256), Step(32, 1024)]
    if name == "cpu":
        shapes = [(32, 100, 4, 16), (1, 4096, 2, 16), (4, 1000, 4, 32), (1, 100, 2, 64)]
        shapes += [(8, 256, 4, 64), (1, 2048, 4, 64), (2, 512, 4, 128), (1, 4096, 2, 128)]
        op = [DeltaCase(*shape, shape[-1], "float32") for shape in shapes]
        op += _state_tracking(DeltaCase(1, 2048, 2, 128, 128, "float32"))
        dual = [(32, 100, 4, 16, 16, 1), (1, 4096, 2, 16, 32, 1), (4, 1000, 4, 32, 32, 4)]
        dual += [(8, 256, 8, 64, 64, 1), (2, 512, 4, 64, 64, 4), (1, 2048, 8, 128, 64, 1)]
        channels = [(32, 100, 48, 16), (1, 4096, 64, 16), (4, 1000, 128, 4), (8, 256, 256, 16)]
        heads = [shapes[index] for index in (0, 1, 2, 4, 6)]
        ops = _other_ops("float32", heads, dual, [*channels, (1, 1024, 1024, 16)])
        growing: list[OnModel] = [Layer(1, 1024), Windowed(1, 1024), Windowed(1, 1024, window=None)]
        memory: list[Case | OnModel] = [DeltaCase(1, 4096, 2, 64, 64, "float32"), *growing]
        generate = _generating((1, 64, 256, 4), (1, 2048, 256, 4), (8, 64, 256, 4), (1, 64, 768, 8))
        return Suite(ops | {"op": op}, layers, steps, [], memory, (4, 512, 256), generate)

    usual = DeltaCase(8, 4096, 16, 128, 128, "bfloat16")
    op = _with_and_without_decay(
        usual,
        dataclasses.replace(usual, batch=1, length=32768),
        DeltaCase(2, 4096, 30, 96, 192, "bfloat16"),
        DeltaCase(32, 512, 4, 64, 64, "bfloat16"),
        dataclasses.replace(usual, packed=True),
    )
    ops = _other_ops(
        "bfloat16",
        [(4, 4096, 16, 128), (32, 512, 4, 64)],
        [(8, 4096, 32, 128, 64, 1), (1, 32768, 32, 128, 64, 1), (8, 4096, 16, 128, 128, 16)],
        [(8, 4096, 2048, 16), (1, 32768, 2048, 16), (32, 512, 512, 16)],
    )
    lone = dataclasses.replace(usual, batch=1)
    ops["op"], memory = op + _state_tracking(lone), [lone, Windowed(8, 4096)]
    generate = _generating((1, 512, 1024, 8), (8, 4096, 1024, 8))
    return Suite(ops, layers, steps, [Sweep(32, 256)], memory, (8, 1024, 1024), generate)


def evidence(work: Case | OnModel, results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The parts of the results to compare with the other contenders, and with the oracle."""
    stride = work.length // _SAMPLED_TOKENS | 1  # Odd, so as to meet every place in a chunk.
    sampled = {
        name: x if isinstance(work, Case) and "T" not in work.letters(name) else x[:, ::stride]
        for name, x in results.items()
        if name != "state"
    }
    return {"sampled": sampled, "checked": work.checked(results) if isinstance(work, Case) else {}}
