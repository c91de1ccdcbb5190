"""Held-out text is kept out of training, at any offset."""

import textwrap
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid_jax import ConfigError, tasks
from hybrid_jax.tasks import overlap
from hybrid_jax.tasks.base import Split
from hybrid_jax.tasks.tokenization import Bytes
from tests.tasks.test_text import labels_of

DOCUMENTS = st.lists(st.text("ab", min_size=1, max_size=20), min_size=1, max_size=6)


def create_words(count, seed):
    letters = np.random.default_rng(seed).choice(list("abcdefgh"), (count, 5))
    return " ".join(map("".join, letters))


@given(DOCUMENTS, DOCUMENTS)
def test_mask_equals_a_substring_search(train, held_out):
    train_text, held_out_text = (f"|{'|'.join(x)}|" for x in (train, held_out))
    patterns = [held_out_text[n : n + 9] for n in range(len(held_out_text) - 8)]
    patterns += [x if len(x) >= 3 else f"|{x}|" for x in held_out if len(x) < 9]
    expected = np.zeros(len(train_text), bool)
    for start in range(len(train_text)):
        for pattern in patterns:
            expected[start : start + len(pattern)] |= train_text.startswith(pattern, start)
    expected &= np.array(list(train_text)) != "|"
    streams = [Bytes().stream(x) for x in (train, held_out)]
    with mock.patch.object(overlap, "_CHUNK_LENGTH", 7):
        mask = overlap.find_held_out_tokens(streams[0], streams[1:], Bytes.end, 9)
    np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize("route", ["repeat", "directory", "quotation"])
def test_no_held_out_passage_reaches_training(tmp_path, route):
    body, held_out = create_words(3000, 0), create_words(150, 1)
    options = {"test_path": tmp_path / "test.txt"}
    if route == "repeat":
        body, options = f"{body[:777]}{held_out}{body[777:]}{held_out}", {}
    else:
        (tmp_path / "test.txt").write_text(held_out)
    if route == "quotation":
        body = f"{body[:777]}{textwrap.fill(held_out[123:456])}{body[777:]}"
    (tmp_path / "book.txt").write_text(body)
    path = tmp_path if route == "directory" else tmp_path / "book.txt"
    task = tasks.Text(path=path, curriculum=32, test_difficulties=32, **options)
    stream = task._training_tokens
    trained_on = bytes(np.where((stream < 0) | (stream > 255), 0, stream).tolist()).decode()
    assert not any(held_out[n : n + 30] in trained_on for n in range(len(held_out) - 30))
    assert len(labels_of(task, Split.TRAIN)) == (stream[1:] >= 0).sum()
    assert 0.01 < task.level(32)["excluded_training_text"] < 0.1


def test_training_text_that_is_mostly_held_out_is_refused(tmp_path):
    (path := tmp_path / "book.txt").write_text(create_words(1000, 0))
    with pytest.raises(ConfigError, match=r"100% of the training text in .*book\.txt is also in"):
        labels_of(tasks.Text(path=path, test_path=path), Split.TRAIN)


def test_subdirectories_are_read_once_each(tmp_path):
    for index, name in enumerate(["a.txt", "books/b.txt", "books/old.txt/c.TXT", ".git/d.txt"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(create_words(1000, index))
    (tmp_path / "books/loop").symlink_to(tmp_path)
    assert (labels_of(tasks.Text(path=tmp_path), Split.TEST) == Bytes.end).sum() == 3
