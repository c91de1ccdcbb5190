"""For each family of Hugging Face models: its config as ours, and where each weight comes from."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hybrid_jax import mixers
from hybrid_jax.block import BlockConfig
from hybrid_jax.model import ModelConfig
from hybrid_jax.options import ConfigError, unknown

# What files may call two of transformers' modules, in either kind of layer.
_IN_OLMO_FILES = {
    "input_layernorm": "attention_layer_norm",
    "post_attention_layernorm": "feedforward_layer_norm",
}


class Piece(NamedTuple):
    """Some rows of a stored tensor. Our parameter joins its pieces, with those rows last."""

    name: str
    shape: tuple[int, ...]
    rows: slice = slice(None)


type Shapes = Mapping[str, tuple[int, ...]]  # Of the checkpoint's tensors, by name.
type Sources = dict[str, list[Piece]]  # By the dotted path of our parameter.


class Layer(NamedTuple):
    mixer: mixers.MixerConfig
    block: BlockConfig
    sources: Sources


class Settings(dict[str, Any]):
    """`config.json`. Only options that transformers may leave out have defaults here."""

    def __missing__(self, name: str) -> Any:
        raise ConfigError(f"config.json lacks {name}.")

    def only(self, name: str, *supported: Any) -> None:
        if self.get(name, supported[0]) not in supported:
            raise ConfigError(f"{name}={self[name]!r} is not supported; only {supported[0]!r} is.")


def translate(settings: Settings, stored: Shapes) -> tuple[ModelConfig, Sources]:
    kind = settings["model_type"]
    if kind not in _FAMILIES:
        raise unknown("model_type", kind, _FAMILIES)
    settings.only("hidden_act", "silu", "swish")
    settings.only("quantization_config", None)
    vocab_size, width = settings["vocab_size"], settings["hidden_size"]
    if kind.startswith("mamba"):
        root, norm = "backbone", "norm_f"
        table = "embedding" if "backbone.embedding.weight" in stored else "embeddings"
    else:
        root, norm, table = "model", "norm", "embed_tokens"

    sources = {"embedding.embedding": [Piece(f"{root}.{table}.weight", (vocab_size, width))]}
    sources |= _vector("norm.scale", f"{root}.{norm}.weight", width)
    if not (tied := settings.get("tie_word_embeddings", kind == "mamba")):
        sources |= _linear("head", width, {"lm_head": vocab_size})
    layers = []
    for index in range(settings["num_hidden_layers"]):
        prefix = f"{root}.layers.{index}."
        own = {
            name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix)
        }
        layers.append(_FAMILIES[kind](settings, index, own))
        for path, pieces in layers[-1].sources.items():
            sources[f"blocks.{index}.{path}"] = [x._replace(name=prefix + x.name) for x in pieces]
    config = ModelConfig(
        vocab_size=vocab_size,
        width=width,
        layers=tuple(layer.mixer for layer in layers),
        block=tuple(layer.block for layer in layers),
        tie_embeddings=tied,
    )
    return config, sources


def _olmo_hybrid(settings: Settings, index: int, stored: Shapes) -> Layer:
    kinds = settings["layer_types"]
    if len(kinds) != settings["num_hidden_layers"]:
        raise ConfigError(f"layer_types has {len(kinds)} items, unlike num_hidden_layers.")
    width, block = settings["hidden_size"], _gated_block(settings)
    if kinds[index] == "full_attention":
        mixer, sources = _attention(settings, qk_norm=True)
        block = block.override("norm_placement", "after")
        norms = "post_attention_layernorm", "post_feedforward_layernorm"
    elif kinds[index] == "linear_attention":
        mixer, sources = _gated_deltanet(settings, stored)
        norms = "input_layernorm", "post_attention_layernorm"
    else:
        raise unknown("item of layer_types:", kinds[index], ["full_attention", "linear_attention"])
    renamed = {own: other for own, other in _IN_OLMO_FILES.items() if f"{other}.weight" in stored}
    sources |= _norms(width, *(renamed.get(name, name) for name in norms))
    return Layer(mixer, block, sources | _mlp(settings))


def _llama(settings: Settings, index: int, stored: Shapes) -> Layer:
    settings.only("mlp_bias", False)
    mixer, sources = _attention(settings, qk_norm=False)
    norms = _norms(settings["hidden_size"], "input_layernorm", "post_attention_layernorm")
    return Layer(mixer, _gated_block(settings), sources | _mlp(settings) | norms)


def _mamba(settings: Settings, index: int, stored: Shapes) -> Layer:
    width, size, rank = (settings[x] for x in ("hidden_size", "state_size", "time_step_rank"))
    rank, channels = math.ceil(width / 16) if rank == "auto" else rank, settings["expand"] * width
    mixer = mixers.MambaConfig(step_rank=rank, **_state_space_options(settings))
    sources = _state_space(mixer, width, {"input": channels, "output_gate": channels})
    sources |= _linear("mixer.selection", channels, {"mixer.x_proj": rank + 2 * size})
    sources |= _linear("mixer.step", rank, {"mixer.dt_proj": channels})
    sources |= _vector("mixer.step_bias", "mixer.dt_proj.bias", channels)
    sources |= _vector("mixer.log_decay_rate", "mixer.A_log", channels, size)
    sources |= _vector("mixer.skip", "mixer.D", channels)
    return Layer(mixer, _bare_block(settings), sources)


def _mamba2(settings: Settings, index: int, stored: Shapes) -> Layer:
    settings.only("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    width, heads, groups = (settings[x] for x in ("hidden_size", "num_heads", "n_groups"))
    channels, epsilon = settings["expand"] * width, settings["layer_norm_epsilon"]
    options = _state_space_options(settings)
    mixer = mixers.Mamba2Config(heads=heads, groups=groups, norm_epsilon=epsilon, **options)
    convolved = channels + 2 * groups * mixer.state_size
    parts = {"output_gate": channels, "input": convolved, "step": heads}
    sources = _state_space(mixer, width, parts)
    for ours, theirs in {"step_bias": "dt_bias", "log_decay_rate": "A_log", "skip": "D"}.items():
        sources |= _vector(f"mixer.{ours}", f"mixer.{theirs}", heads)
    sources |= _vector("mixer.norm_scale", "mixer.norm.weight", channels)
    return Layer(mixer, _bare_block(settings), sources)


_FAMILIES: dict[str, Callable[[Settings, int, Shapes], Layer]] = {
    "olmo_hybrid": _olmo_hybrid,
    "mamba": _mamba,
    "mamba2": _mamba2,
    "llama": _llama,
}


def _attention(settings: Settings, qk_norm: bool) -> tuple[mixers.MixerConfig, Sources]:
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    kv_heads = settings.get("num_key_value_heads") or heads
    size, bias = settings.get("head_dim") or width // heads, settings.get("attention_bias", False)
    mixer = mixers.AttentionConfig(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        use_bias=bias,
        qk_norm_epsilon=settings["rms_norm_eps"] if qk_norm else None,
        **_positions(settings),
    )
    rows = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
    parts = {f"self_attn.{name}_proj": count for name, count in rows.items()}
    sources = _linear("mixer.qkv", width, parts, bias)
    sources |= _linear("mixer.output", rows["q"], {"self_attn.o_proj": width}, bias)
    if qk_norm:
        sources |= _vector("mixer.query_norm.scale", "self_attn.q_norm.weight", rows["q"])
        sources |= _vector("mixer.key_norm.scale", "self_attn.k_norm.weight", rows["k"])
    return mixer, sources


def _positions(settings: Settings) -> dict[str, Any]:
    """As in transformers, only a `rope_theta` of null turns rotation off, not a missing one."""
    own = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = Settings({"rope_theta": 10_000.0} | settings | own)
    if rope["rope_theta"] is None:
        return {"positions": "none"}
    rope.only("rope_type", "default")
    rope.only("type", "default")
    rope.only("partial_rotary_factor", 1, None)
    return {"rotary_base": rope["rope_theta"]}


def _gated_deltanet(settings: Settings, stored: Shapes) -> tuple[mixers.MixerConfig, Sources]:
    mixer = mixers.GatedDeltaNetConfig(
        heads=settings["linear_num_key_heads"],
        value_heads=settings["linear_num_value_heads"],
        key_size=settings["linear_key_head_dim"],
        value_size=settings["linear_value_head_dim"],
        conv_size=settings["linear_conv_kernel_dim"],
        negative_eigenvalues=settings["linear_allow_neg_eigval"],
    )
    width = settings["hidden_size"]
    shapes = mixer.head_shapes(width)
    rows, heads = {"q": shapes.keys, "k": shapes.keys, "v": shapes.values}, shapes.value_heads
    # transformers writes the filters whole or in even thirds, and reads any three that add up.
    filters, total = {f"{name}_conv1d": count for name, count in rows.items()}, sum(rows.values())
    written = {x: (stored.get(f"linear_attn.{x}.weight") or (0,))[0] for x in filters}
    if "linear_attn.conv1d.weight" in stored:
        filters = {"conv1d": total}
    elif sum(written.values()) == total:
        filters = written
    sources = _linear("qkv", width, {f"{name}_proj": count for name, count in rows.items()})
    sources["conv.kernel"] = [
        Piece(f"{name}.weight", (count, 1, mixer.conv_size)) for name, count in filters.items()
    ]
    sources |= _linear("gates", width, {"a_proj": heads, "b_proj": heads})
    sources |= _linear("output_gate", width, {"g_proj": shapes.values})
    sources |= _linear("output", shapes.values, {"o_proj": width})
    sources |= _vector("norm.scale", "o_norm.weight", shapes.value_size)
    sources |= _vector("log_decay_rate", "A_log", heads) | _vector("step_bias", "dt_bias", heads)
    return mixer, {
        f"mixer.{path}": [x._replace(name=f"linear_attn.{x.name}") for x in pieces]
        for path, pieces in sources.items()
    }


def _state_space_options(settings: Settings) -> dict[str, Any]:
    names = {"expansion": "expand", "conv_size": "conv_kernel", "conv_bias": "use_conv_bias"}
    names |= {name: name for name in ("state_size", "use_bias")}
    return {ours: settings[theirs] for ours, theirs in names.items()}


def _state_space(
    mixer: mixers.MambaConfig | mixers.Mamba2Config, width: int, parts: dict[str, int]
) -> Sources:
    """`parts` are our projections, in the order in which their one holds them."""
    sources, start = _norms(width, "norm"), 0
    for name, count in parts.items():
        whole = _linear(
            f"mixer.{name}", width, {"mixer.in_proj": sum(parts.values())}, mixer.use_bias
        )
        rows, start = slice(start, start + count), start + count
        sources |= {path: [piece._replace(rows=rows)] for path, (piece,) in whole.items()}
    filters = Piece("mixer.conv1d.weight", (parts["input"], 1, mixer.conv_size))
    sources["mixer.conv.kernel"] = [filters]
    if mixer.conv_bias:
        sources |= _vector("mixer.conv.bias", "mixer.conv1d.bias", parts["input"])
    channels = mixer.expansion * width
    return sources | _linear("mixer.output", channels, {"mixer.out_proj": width}, mixer.use_bias)


def _bare_block(settings: Settings) -> BlockConfig:
    return BlockConfig(mlp="none", norm_epsilon=settings["layer_norm_epsilon"])


def _gated_block(settings: Settings) -> BlockConfig:
    expansion = settings["intermediate_size"] / settings["hidden_size"]
    return BlockConfig(norm_epsilon=settings["rms_norm_eps"], mlp_expansion=expansion)


def _mlp(settings: Settings) -> Sources:
    width, hidden = settings["hidden_size"], settings["intermediate_size"]
    sources = _linear("mlp.down", hidden, {"mlp.down_proj": width})
    for name in ("gate", "up"):
        sources |= _linear(f"mlp.{name}", width, {f"mlp.{name}_proj": hidden})
    return sources


def _norms(width: int, *names: str) -> Sources:
    """The mixer's, and the MLP's if there is one."""
    return {
        f"{ours}_norm.scale": [Piece(f"{name}.weight", (width,))]
        for ours, name in zip(("mixer", "mlp"), names, strict=False)
    }


def _linear(path: str, inputs: int, parts: dict[str, int], bias: bool = False) -> Sources:
    """`parts` are their layers that make up ours, with the outputs of each."""
    sources = {f"{path}.kernel": [Piece(f"{x}.weight", (n, inputs)) for x, n in parts.items()]}
    if bias:
        sources[f"{path}.bias"] = [Piece(f"{x}.bias", (n,)) for x, n in parts.items()]
    return sources


def _vector(path: str, name: str, *shape: int) -> Sources:
    return {path: [Piece(name, shape)]}
