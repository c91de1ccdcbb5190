"""`generate`, against whole forward passes that keep no state."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import stats

from hybrid_jax import HybridLM, ModelConfig, Tool, generate, mixers

VOCABULARY, STEPS = 11, 9
PROMPTS = [[3], [1, 4, 1, 5, 9, 2, 6], [0, 10, 0]]
HYBRID = (
    mixers.GatedDeltaNetConfig(heads=2),
    mixers.AttentionConfig(heads=2, window=4),
    mixers.AttentionConfig(heads=2, kv_heads=1),
)

forward = nnx.jit(HybridLM.__call__)


@functools.cache
def build(*layers):
    config = ModelConfig(vocab_size=VOCABULARY, width=8, layers=layers, dtype="float32")
    return nnx.jit(lambda: HybridLM(config, rngs=nnx.Rngs(1)))()


def next_logits(model, row):
    return np.asarray(forward(model, np.pad([row], [(0, 0), (0, 48 - len(row))])))[0, len(row) - 1]


def greedy(model, prompt, steps=STEPS):
    row = list(prompt)
    for _ in range(steps):
        row.append(int(next_logits(model, row).argmax()))
    return row[len(prompt) :]


@pytest.mark.parametrize(
    "layers",
    [
        pytest.param(HYBRID, id="hybrid"),
        *(
            pytest.param((mixers.MixerConfig.named(name),), id=name, marks=pytest.mark.thorough)
            for name, config in mixers.MixerConfig.members().items()
            if config.__module__.startswith("hybrid_jax")
        ),
    ],
)
def test_unequal_prompts_each_continue_as_if_alone(layers):
    model = build(*layers)
    assert generate(model, PROMPTS, STEPS) == [greedy(model, prompt) for prompt in PROMPTS]


@pytest.mark.thorough
@pytest.mark.parametrize("window", [4, 35, 1000])
def test_a_prompt_without_padding_and_a_window_of_any_size(window):
    model, prompt = build(mixers.AttentionConfig(heads=2, window=window)), [1, 7, 3, 2] * 8
    assert generate(model, [prompt], STEPS) == [greedy(model, prompt)]


def test_each_row_ends_with_its_own_stop_token():
    model = build(*HYBRID)
    whole = generate(model, PROMPTS, STEPS)
    stop = whole[0][2]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in whole]
    assert len(set(map(len, expected))) > 1
    assert generate(model, PROMPTS, STEPS, stop_tokens=[stop]) == expected


def test_a_tool_is_run_on_the_row_and_the_model_goes_on_from_its_reply():
    model = build(*HYBRID)
    call = greedy(model, PROMPTS[1])[1]

    def run(row):
        return [sum(row) % VOCABULARY, call]  # A call in a reply is not the model's.

    def expected(prompt):
        row = list(prompt)
        while len(row) < len(prompt) + STEPS:
            row += greedy(model, row, 1)
            row += run(row) if row[-1] == call else []
        return row[len(prompt) :][:STEPS]

    actual = generate(model, PROMPTS, STEPS, tool=Tool(call, run))
    assert actual == list(map(expected, PROMPTS)) != generate(model, PROMPTS, STEPS)


@pytest.mark.parametrize("top_k", [pytest.param(None, marks=pytest.mark.thorough), 3])
def test_samples_follow_the_tempered_distribution(top_k):
    model, count = build(mixers.AttentionConfig(heads=2)), 2000
    logits = np.float64(next_logits(model, [3]))
    allowed = np.argsort(-logits)[:top_k]
    draw = functools.partial(generate, model, [[3]] * count, 2, temperature=2, top_k=top_k)
    rows = draw(key=jax.random.key(0))
    counts = np.bincount([row[0] for row in rows], minlength=VOCABULARY)[allowed]
    weights = np.exp(logits[allowed] / 2)
    assert stats.chisquare(counts, count * weights / weights.sum()).pvalue > 0.01
    assert rows == draw(key=jax.random.key(0)) != draw(key=jax.random.key(1))


@pytest.mark.parametrize("temperature", [1e-300, 1e-40, 1e-29])
def test_tiny_temperature_is_greedy(temperature):
    model = build(mixers.AttentionConfig(heads=2))
    rows = generate(model, [[3]], 4, temperature=temperature, key=jax.random.key(0))
    assert rows == [greedy(model, [3], 4)]


@pytest.mark.thorough
def test_a_row_past_the_learned_positions_raises():
    model = build(mixers.AttentionConfig(heads=2, positions="learned", max_positions=8))
    assert len(generate(model, [[1, 2]], 7)[0]) == 7
    with pytest.raises(FloatingPointError, match="max_positions"):
        generate(model, [[1, 2]], 8)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "Prompt 1 is empty"),
        ([1, 2], {}, "Prompt 0 must be a sequence of token ids"),
        (["text"], {}, "must be a sequence of token ids"),
        ([[11]], {}, "token 11, outside vocab_size=11"),
        ([[1]], {"stop_tokens": [-1]}, "stop_tokens has token -1"),
        ([[1]], {"temperature": 1}, "needs a key"),
        ([[1]], {"temperature": float("nan")}, "temperature must be finite"),
        ([[1]], {"top_k": 2}, "needs a temperature"),
    ],
)
def test_bad_arguments_are_named(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        generate(build(*HYBRID), prompts, 1, **options)


def test_a_state_for_another_depth_is_refused():
    model = build(*HYBRID)
    with pytest.raises(ValueError, match="longer"):
        jax.eval_shape(lambda: model.extend(np.array([[1]]), model.init_state(1, 4) * 2))
