"""Constructed weights in the ordinary forward pass, against the tasks' own labels."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from hybrid_jax import BlockConfig, ConfigError, HybridLM, ModelConfig, mixers, tasks, theory
from hybrid_jax.options import field_types
from hybrid_jax.theory import barrington, catalogue, fitting

named, thorough = tasks.Task.named, pytest.mark.thorough
SWAPS = tasks.WordProblem(group="S5", generators="swaps")


def labels_of(construction, tokens):
    assert type(construction.model) is HybridLM
    logits = np.asarray(jax.jit(HybridLM.__call__)(construction.model, tokens))
    assert logits.dtype == np.float32
    return logits.argmax(axis=-1)


def mistakes(construction, task, difficulty, examples, training=False):
    tokens, labels, _ = task.sample(
        np.random.default_rng(7), examples, difficulty, training=training
    )
    scored = labels != tasks.NO_LABEL
    assert scored.any()
    return int((labels_of(construction, tokens) != labels)[scored].sum())


def case(task, layers, *marks):
    task = catalogue.as_task(task)
    return pytest.param(task, layers, id=f"{task.name}-{layers}", marks=marks)


RECURRENT = [
    case("parity", "signed_mamba"),
    case(SWAPS, "gated_deltanet"),
    case("state_tracking", "gated_deltanet", thorough),
    case("flip_flop", "mamba"),
    case("bounded_dyck", "mamba,mamba"),
    case("shuffle_2", "mamba"),
    case("boolean_5", "mamba"),
    case("anbncndn", "mamba"),
    *(
        case(name, "mamba", thorough)
        for name in ("dyck_1", "shuffle_4", "shuffle_6", "boolean_3", "anbn", "anbncn", "needle")
    ),
    *(case("parity", name, thorough) for name in ("deltanet", "ids4", "rnn_ssm", "elman", "lstm")),
    *(
        case(tasks.WordProblem(group=group), name, thorough)
        for group, name in zip(
            ("A5", "A4xZ5", "Z60", "S5"),
            ("ids4", "rnn_ssm", "delta_product", "delta_product"),
            strict=True,
        )
    ),
    case("chess", "gated_deltanet", thorough),
    case("modular_arithmetic", "ids4", thorough),
    *(case(name, (), thorough) for name in tasks.REGULAR),
]


@pytest.mark.parametrize(("task", "layers"), [x for x in RECURRENT if not x.marks])
def test_a_recurrent_construction_is_exact(task, layers):
    assert mistakes(theory.construct(task, layers), task, 400, 16, training=True) == 0


@thorough
@pytest.mark.parametrize(("task", "layers"), RECURRENT)
def test_a_recurrent_construction_is_exact_at_100_000_tokens(task, layers):
    construction = theory.construct(task, layers)
    if isinstance(task, tasks.languages.Language):
        length = 100_008  # A multiple of 3 and of 4, which every language has.
        tokens, labels = task.strings(np.random.default_rng(7), np.full(2, length))
        assert (labels_of(construction, tokens) == labels).all()
    else:
        difficulty = 100_000 // 12 + 1 if task.name == "chess" else 100_000
        assert mistakes(construction, task, difficulty, 2, training=True) == 0


@thorough
@pytest.mark.parametrize("implementation", ["reference", "associative_scan"])
@pytest.mark.parametrize(("task", "layers"), [x for x in RECURRENT if not x.marks])
def test_the_order_of_a_scan_does_not_matter(task, layers, implementation):
    with pk.use_implementation(implementation):
        assert mistakes(theory.construct(task, layers), task, 4096, 2, training=True) == 0


@thorough
@pytest.mark.parametrize("layers", ["signed_mamba", "gated_deltanet", "ids4"])
def test_parity_of_100_000_ones(layers):
    labels = labels_of(theory.construct("parity", layers), np.ones((1, 100_000), int))
    assert (labels == np.arange(1, 100_001) % 2).all()


@pytest.mark.parametrize(
    ("task", "layers"),
    [
        case(tasks.SelectiveCopy(test_difficulties=4096), "mamba,attention"),
        case(tasks.StateBasedRecall(test_difficulties=2048), "gated_deltanet,attention"),
        case(tasks.StateBasedRecall(test_difficulties=2048), "attention,gated_deltanet", thorough),
        case(tasks.StateBasedRecall(test_difficulties=4096), "deltanet,attention", thorough),
        case(tasks.Recall(test_difficulties=4096), "attention", thorough),
        case(
            tasks.SelectiveCopy(
                words=4000, offsets=(1, 333, 377, 709), number_share=0.002, test_difficulties=4096
            ),
            "mamba,attention",
            thorough,
        ),
    ],
)
def test_a_construction_with_attention_is_exact_at_4096_tokens(task, layers):
    construction = theory.construct(task, layers)
    assert mistakes(construction, task, task.test_difficulties[0], 1, training=True) == 0


@pytest.mark.parametrize(
    "task",
    [
        tasks.DecodingRecall(),
        pytest.param(tasks.DecodingRecall(words=2, bit_share=0.5), marks=thorough),
        pytest.param(tasks.DecodingRecall(words=1024), marks=thorough),
    ],
    ids=lambda task: str(task.words),
)
def test_decoding_is_exact_within_its_window_and_above_0_99_in_all(task):
    construction, window = theory.construct(task), theory.decoding_window(task)
    first, *rest = construction.model.config.layers
    assert [first.name, *(x.window for x in rest)] == ["mamba", 2, window]
    tokens, labels, _ = task.sample(np.random.default_rng(7), 4, 4096, training=False)
    right, scored = labels_of(construction, tokens) == labels, labels != tasks.NO_LABEL
    assert right[scored & (np.arange(4096) - task.sources(tokens) < window)].all()
    assert right[scored].mean() >= 0.99


@thorough
def test_decoding_drops_its_window_if_every_label_must_be_right():
    task = tasks.DecodingRecall(per_token=False, test_difficulties=4096)
    assert theory.construct(task).accuracy(task, 4096, examples=2) == 1


@thorough
@pytest.mark.parametrize(
    "task",
    [tasks.Parity(), tasks.WordProblem(group="Z7", generators=(0, 1)), named("aaaa_star")],
    ids=lambda task: task.name,
)
def test_keys_that_pass_through_silu_last_as_long_as_they_are_accepted(task):
    host = ModelConfig(width=32, layers=mixers.DeltaProductConfig(factors=6))
    assert theory.predict(task.override("test_difficulties", 8196), host).verdict == "unknown"
    construction = theory.construct(task.override("test_difficulties", 8192), host)
    machine = catalogue.machine(task)
    tokens = np.full((1, 8192), len(machine.automaton.alphabet) - 1)
    assert (labels_of(construction, tokens) == machine.labels[machine.automaton.run(tokens)]).all()


@thorough
def test_every_word_is_decoded_after_the_worst_earlier_bits():
    task = tasks.DecodingRecall(words=1024, bits="end")
    words, earlier = np.tile(np.arange(1024), 2), np.repeat([[0] * 30, [1] * 30], 1024, axis=0)
    spelt = np.array([[int(bit) for bit in f"{word:010b}"] for word in words])
    # The words next to it in either order of the bits come later, and so would win a tie.
    rivals = [words ^ (2**n - 1 << shift) for n in range(1, 11) for shift in (0, 10 - n)]
    pairs = [x for word in (words, *rivals) for x in (word, 0 * words + 1024)]
    pairs[1] = pairs[1] + 1
    tokens = np.column_stack([*pairs, 1024 + earlier, 1024 + spelt])
    construction = theory.construct(task)
    assert all((labels_of(construction, x)[:, -1] == 1025).all() for x in np.split(tokens, 16))


def test_the_window_is_the_audits_when_every_token_is_a_word():
    ends = (tasks.DecodingRecall(words=2**bits, bits="end") for bits in range(1, 7))
    slots = [theory.decoding_window(task, 0.01) - bits for bits, task in enumerate(ends, start=1)]
    assert slots == [7, 17, 35, 72, 146, 293]


def test_width_grows_with_the_log_of_the_vocabulary_and_not_with_length():
    def width(task):
        return catalogue.best_fit(task, ()).config.width

    for bits, length in itertools.product((4, 7, 10), (100, 4096)):
        assert width(tasks.SelectiveCopy(words=2**bits - 5, test_difficulties=length)) == bits + 6
        assert width(tasks.DecodingRecall(words=2**bits, test_difficulties=length)) == 3 * bits + 5


def random_host(rng, layers):
    """A model of these mixers and one more, with its other options drawn at random."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def mixer(name):
        config = mixers.MixerConfig.named(name)
        options = {
            "conv_size": pick(0, 1, 4),
            "heads": pick(1, 2, 4),
            "use_bias": pick(False, True),
            "window": pick(None, None, 8, 300),
            "positions": pick("rotary", "rotary", "none", "learned", "sinusoidal"),
            "qk_norm_epsilon": pick(None, None, 1e-6),
            "normalize_selection": pick(False, False, True),
            "rotary_share": pick(1, 0.25),
            "kv_heads": pick(None, 1),
            "value_heads": pick(None, 8),
            "bounded": pick(False, True),
            "state_size": pick(2, 8, 32),
        }
        if isinstance(config, mixers.DeltaRuleConfig):
            options |= {"activation": pick(False, True), "negative_eigenvalues": True}
        if name == "delta_product":
            options["max_decay_rate"] = pick(None, 16)
        return dataclasses.replace(
            config, **{k: x for k, x in options.items() if k in vars(config)}
        )

    names = layers.split(",")
    names.insert(rng.integers(len(names) + 1), pick("mamba2", "s4", "rwkv7", "attention", "lstm"))
    block = BlockConfig(
        norm=pick("rms", "layer"),
        norm_placement=pick("before", "before", "after", "after_residual"),
        mlp=pick("gated", "plain", "none"),
        mlp_activation=pick("silu", "gelu", "relu", "squared_relu"),
        mlp_bias=pick(False, True),
    )
    if block.norm_placement != "after_residual":
        block = block.override("parallel_residual", pick(False, True))
    return ModelConfig(
        width=pick(8, 24, 64),
        layers=tuple(map(mixer, names)),
        block=block,
        final_norm=pick(None, "layer"),
        tie_embeddings=pick(False, True),
    )


CHECKED_OPTIONS = """
activation block bounded conv_bias conv_size dtype embedding_dropout embedding_std expansion factors
final_norm groups head_size heads initial_step key_size kv_heads layers matching_init max_decay_rate
max_positions mlp mlp_activation mlp_bias mlp_expansion negative_eigenvalues norm norm_epsilon
norm_placement normalize_selection output_size parallel_residual positions qk_norm_epsilon rank
rotary_base rotary_share start_from state_size step_rank tie_embeddings token_factors use_bias
value_heads value_size vocab_size weight_std width window
"""
HOSTED = [
    (tasks.SelectiveCopy(), "mamba,attention"),
    (tasks.StateBasedRecall(), "attention,gated_deltanet"),
    (tasks.DecodingRecall(), "mamba,attention,attention"),
    (SWAPS, "kda"),
    (named("d_3"), "signed_mamba,mamba,mamba"),
    (tasks.StateBasedRecall(), "delta_product,attention"),
    (tasks.WordProblem(group="A4xZ5"), "delta_product"),
    (tasks.WordProblem(group="S4"), "ids4"),
    (named("tomita_5"), "delta_product"),
    (named("tomita_3"), "lstm"),
    (named("abab_star"), "elman"),
    (tasks.ModularArithmetic(), "rnn_ssm"),
    (tasks.Needle(), "mamba"),
    (tasks.Recall(), "attention"),
    (tasks.StateTracking(), "deltanet"),
    (tasks.FlipFlop(), "mamba,mamba"),
    (tasks.BoundedDyck(), "mamba,mamba"),
    (named("anbncn"), "signed_mamba"),
    (tasks.Parity(), "signed_mamba"),
    (tasks.Chess(), "gated_deltanet"),
]


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[thorough] * (n >= 2)) for n in range(3 * len(HOSTED))]
)
def test_any_model_that_is_called_expressible_takes_weights_that_are_exact(seed):
    task, layers = HOSTED[seed % len(HOSTED)]
    host = random_host(np.random.default_rng(seed), layers)
    fit = catalogue.best_fit(task, host)
    assert (theory.predict(task, host).verdict == "expressible") == (not fit.changes)
    assert theory.predict(task, fit.config).verdict == "expressible"
    construction = theory.construct(task, fit.config)
    assert construction.model.config == fit.config
    assert mistakes(construction, task, max(task.test_difficulties), 4, training=True) == 0


def test_the_constructions_have_been_checked_against_every_option():
    """A new one may void a verdict of expressible. See the steps' `needs`, and `random_host`."""
    configs = [x for x in mixers.MixerConfig.members().values() if fitting.is_built_in(x())]
    options = {name for x in (*configs, BlockConfig, ModelConfig) for name in field_types(x)}
    assert options == set(CHECKED_OPTIONS.split())


def test_flip_flop_needs_no_convolution_with_two_layers():
    layers = (mixers.MambaConfig(conv_size=0, state_size=1),) * 2
    construction = theory.construct("flip_flop", ModelConfig(width=8, layers=layers))
    assert construction.accuracy(tasks.FlipFlop(test_ignore_share=0.98), 2000, examples=4) == 1
    assert construction.accuracy(tasks.Parity(per_token=True), 2000, examples=4) < 0.6


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ("parity", "mamba", "only for: signed_mamba; gated_deltanet"),
        ("selective_copy", "attention,mamba", "only for: mamba then attention"),
        ("d_4", "mamba", "only for: 4 × mamba"),
        (SWAPS, ModelConfig(width=8, layers=mixers.DeltaNetConfig()), "needs width=24"),
        ("mqar", (), "mqar has no construction"),
        (tasks.Recall(form="text"), (), "form must be compact"),
        (tasks.SelectiveCopy(offsets=(1, 710)), (), "past the limit of 709"),
        (tasks.DecodingRecall(words=2048), (), "past the limit of 1024"),
        ("parity", "mambo", "Did you mean 'mamba'"),
    ],
)
def test_what_is_lacking_is_named(task, model, message):
    with pytest.raises(ConfigError, match=message):
        theory.construct(task, model)


def formulas(length, count):
    tokens, labels, _ = tasks.BooleanFormula().sample(
        np.random.default_rng(length), count, length, training=False
    )
    return [
        ("".join("01&|~"[x] for x in row), y) for row, y in zip(tokens, labels[:, -1], strict=True)
    ]


def test_the_layer_evaluates_formulas():
    evaluator, examples = theory.FormulaEvaluator(), formulas(1, 4) + formulas(12, 16)
    assert [x.name for x in evaluator.construction.model.config.layers] == ["gated_deltanet"]
    assert [evaluator.evaluate(x) for x, _ in examples] == [y for _, y in examples]


@thorough
def test_the_layer_evaluates_formulas_of_100_000_swaps():
    evaluator, examples = theory.FormulaEvaluator(), formulas(64, 8) + formulas(160, 4)
    assert max(len(theory.to_swaps(x)) for x, _ in examples) > 100_000
    assert [evaluator.evaluate(x) for x, _ in examples] == [y for _, y in examples]


@thorough
def test_the_layer_returns_to_the_identity_after_the_longest_program():
    assert not theory.FormulaEvaluator().evaluate("&1|0" * 63 + "&10")


def test_the_reduction_is_right_and_its_length_ignores_the_bits():
    for formula, value in formulas(30, 12):
        swaps, objects = theory.to_swaps(formula), list(range(5))
        for name in np.array(SWAPS.algebra.automaton.alphabet)[swaps]:
            objects = [objects[int(slot)] for slot in name]
        assert (objects != sorted(objects)) == value
        assert len(theory.to_swaps(formula.replace("1", "0"))) == len(swaps)


def test_a_deep_formula_is_balanced_first():
    assert len(theory.to_swaps("&1|0" * 20 + "1")) < 4 * 41**3  # Unbalanced, it has over 2**40.


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("&1", "lacks an operand"),
        ("", "lacks an operand"),
        ("11", "ends before its symbol 2"),
        ("&1x", "got 'x'"),
        ("~" * barrington.MAX_SYMBOLS + "1", "limit of 256 symbols"),
    ],
    ids=range(5),
)
def test_a_bad_formula_is_named(formula, message):
    with pytest.raises(ConfigError, match=message):
        theory.to_swaps(formula)
