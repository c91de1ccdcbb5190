"""The order of each published hybrid's layers."""

import jax
import numpy as np
import pytest
from flax import nnx

from hybrid_jax import ConfigError, HybridLM, patterns

LETTERS = {"gated_deltanet": "D", "mamba": "m", "mamba2": "M", "attention": "*"}


def spelled(config):
    """A letter for each mixer, and a dash for each MLP."""
    pairs = zip(config.layers, config.blocks, strict=True)
    return "".join(LETTERS[mixer.name] + "-" * (block.mlp != "none") for mixer, block in pairs)


@pytest.mark.parametrize(
    ("name", "depth", "expected"),
    [
        ("olmo_hybrid", 8, "D-D-D-*-" * 2),
        ("jamba", 16, "m-m-m-m-*-m-m-m-" * 2),
        ("samba", 4, "m-*-" * 2),
        ("nemotron_h", 28, "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"),
    ],
)
def test_order(name, depth, expected):
    assert spelled(patterns.PATTERNS[name](32, depth)) == expected


@pytest.mark.parametrize("name", patterns.PATTERNS)
def test_a_pattern_runs_at_width_4_with_one_head_in_bfloat16(name):
    config = patterns.PATTERNS[name](4, heads=1, vocab_size=7, dtype="bfloat16")
    tokens = np.zeros((2, 5), np.int32)
    logits = jax.eval_shape(lambda: HybridLM(config, rngs=nnx.Rngs(0))(tokens))
    assert (logits.shape, logits.dtype) == ((2, 5, 7), np.float32)


def test_sambas_attention_has_a_window():
    assert patterns.samba(32, window=9).layers[1].window == 9


def test_a_depth_that_leaves_no_attention_is_refused():
    with pytest.raises(
        ConfigError, match="depth=4 leaves out this pattern's attention, in block 5"
    ):
        patterns.jamba(32, depth=4)


@pytest.mark.parametrize(
    ("vocabulary", "width", "counts"),
    [
        (11, 4, [396, 1164, 780, 780]),
        (11, 20, [7100, 9820, 8460, 8460]),
        (34, 32, [18240, 21056, 19648, 19648]),
    ],
)
def test_function_composition_has_the_published_parameter_counts(vocabulary, width, counts):
    models = patterns.function_composition([width]).values()
    built = (
        nnx.eval_shape(lambda x=x: HybridLM(x.override("vocab_size", vocabulary), rngs=nnx.Rngs(0)))
        for (x,) in models
    )
    assert [model.parameter_count() for model in built] == counts


def test_function_composition_orders():
    orders = [
        [spelled(x) for (x,) in patterns.function_composition([8], depth).values()]
        for depth in (3, 4)
    ]
    assert orders[0] == ["*-*-*-", "mmm", "m*-*-", "*-*-m"]
    assert orders[1][2:] == ["m*-m*-", "*-m*-m"]
