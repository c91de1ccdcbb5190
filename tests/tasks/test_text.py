import collections
import json
import math

import numpy as np
import pytest
import tokenizers

from hybrid_jax import ConfigError, tasks
from hybrid_jax.tasks import NO_LABEL
from hybrid_jax.tasks.base import Split
from hybrid_jax.training import data

LINES = [f"Line {n} says naïve <end> {n * n} ✓" for n in range(300)]
TEXT = "\n".join(LINES)


def on(tmp_path, content=None, **options):
    (tmp_path / "book.txt").write_bytes(TEXT.encode() if content is None else content)
    return tasks.Text(path=tmp_path / "book.txt", curriculum=32, test_difficulties=32, **options)


def labels_of(task, split):
    labels = data.examples(task, 0, split, 0, 32, task.extent(split, 32).examples).labels
    return labels[labels != NO_LABEL]


def make_tokenizer(folder, normalizer=None):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(LINES, 300, special_tokens=["<end>"], show_progress=False)
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.enable_truncation(5)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<end>"}}))
    return folder


@pytest.mark.parametrize("subwords", [False, True])
def test_the_test_rows_hold_the_last_twentieth_once(tmp_path, subwords):
    task = on(tmp_path, tokenizer=make_tokenizer(tmp_path) if subwords else None)
    *labels, last = labels_of(task, Split.TEST).tolist()
    tail = TEXT[len(TEXT) * 19 // 20 :]
    assert (task.encoding.decode(labels), last) == (tail, task.separator)
    assert task.separator not in labels
    assert task.labels_per_byte(Split.TEST) == (len(labels) + 1) / len(tail.encode())


def test_an_epoch_has_each_training_token_once_in_the_order_of_its_seed(tmp_path):
    task = on(tmp_path)
    expected = collections.Counter([*TEXT[: len(TEXT) * 18 // 20].encode(), 256])
    assert collections.Counter(labels_of(task, Split.TRAIN).tolist()) == expected
    first, second = (data.examples(task, seed, Split.TRAIN, 0, 32, 4) for seed in range(2))
    np.testing.assert_array_equal(first.tokens[:, 1:], first.labels[:, :-1])
    assert (first.tokens != second.tokens).any()


def test_a_short_document_and_its_copies_stay_in_one_split(tmp_path):
    task = on(tmp_path, "\n \n".join(LINES * 2).encode(), documents="paragraphs")
    held = bytes(np.minimum(labels_of(task, Split.TEST), 255).tolist()).split(b"\xff")[:-1]
    assert set(collections.Counter(held).values()) == {2}
    assert {x.decode() for x in held} < set(LINES)


def test_the_shortcut_is_the_frequencies_of_training(tmp_path):
    (tmp_path / "test.txt").write_text("ab")
    held = dict.fromkeys(["validation_path", "test_path"], tmp_path / "test.txt")
    level = on(tmp_path, b"aaab", **held).level(32)
    assert level["baseline"] == 1 / 3
    assert level["baseline_bits_per_byte"] == pytest.approx(-math.log2(4 * 2 * 2 / 262**3) / 2)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_windows_and_old_mac_files_are_the_same_text(tmp_path, ending):
    clean = on(tmp_path).definition()
    assert (
        on(tmp_path, (TEXT + "\n").replace("\n", ending).encode("utf-8-sig")).definition() == clean
    )
    assert on(tmp_path, TEXT.replace("7", "8").encode()).definition() != clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252", "ignore"), "line 1: this is not UTF-8"),
        (("plain " * 999).encode("utf-16-le"), "as UTF-16 does"),
        (b"", "no train text"),
        (b"short", "no validation text"),
    ],
    ids=["cp1252", "utf-16", "empty", "short"],
)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        data.probe(on(tmp_path, content))


def test_a_tokenizer_that_loses_text_is_refused(tmp_path):
    task = on(tmp_path, tokenizer=make_tokenizer(tmp_path, tokenizers.normalizers.Lowercase()))
    with pytest.raises(ConfigError, match="turns 'Line 0.* into 'line 0"):
        data.probe(task)
