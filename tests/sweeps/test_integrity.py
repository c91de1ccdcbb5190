"""Damaged or mismatched files are detected, and block neither a sweep nor its report."""

import json
import shutil

import numpy as np
import pytest

from hybrid_jax import ConfigError, load_pretrained, run_sweep, write_report
from tests.sweeps import kills
from tests.sweeps.test_faults import CONFIG, whole  # noqa: F401


@pytest.fixture
def directory(whole, tmp_path):  # noqa: F811
    return shutil.copytree(whole, tmp_path / "sweep [1]*")


def find_run(directory, learning_rate=5e-2):
    paths = directory.glob("cells/*/runs/*/result.json")
    (path,) = (x for x in paths if json.loads(x.read_text())["learning_rate"] == learning_rate)
    return path.parent


def test_flipped_bit_in_a_checkpoint_never_changes_the_weights_silently(directory):
    tokens = [[0, 1, 2, 3]]
    expected, detected_count = load_pretrained(directory)(tokens), 0
    files = (x for x in (find_run(directory) / "checkpoints/60").rglob("d/*") if x.is_file())
    path = max(files, key=lambda x: x.stat().st_size)
    original = path.read_bytes()
    for index in range(0, len(original), len(original) // 12):
        path.write_bytes(original[:index] + bytes([original[index] ^ 64]) + original[index + 1 :])
        try:
            np.testing.assert_array_equal(load_pretrained(directory)(tokens), expected)
        except ConfigError:
            detected_count += 1
    assert detected_count > 0


def test_checkpoint_that_the_result_does_not_describe_is_refused(directory):
    run, other_run = find_run(directory), find_run(directory, 1e-4)
    shutil.rmtree(run / "checkpoints/60")
    with pytest.raises(ConfigError, match="not the checkpoint that the results describe"):
        load_pretrained(directory)
    shutil.copytree(other_run / "checkpoints/60", run / "checkpoints/60")
    with pytest.raises(ConfigError, match="its progress is not that of run"):
        load_pretrained(directory)
    expected = kills.results(directory)
    (run / "result.json").unlink()  # As the message advises.
    assert run_sweep(CONFIG, directory) == 0
    assert kills.results(directory) == expected
    load_pretrained(directory)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("cells/*/runs/*/result.json", lambda content: b""),
        ("cells/*/runs/*/result.json", lambda content: b"{}"),
        (
            "cells/*/runs/*/result.json",
            lambda content: content.replace(b'"step": 10', b'"step": 11'),
        ),
        ("cells/*/cell.json", lambda content: content[:100]),
        ("sweep.json", lambda content: b"\0" * len(content)),
    ],
)
def test_damaged_record_is_named_and_restored(directory, capsys, pattern, damage):
    expected, path = kills.results(directory), min(directory.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    try:
        write_report(directory)
        message = capsys.readouterr().out
    except ConfigError as error:  # The sweep's only cell is damaged.
        message = str(error)
    assert f"{path} is damaged" in message
    assert run_sweep(CONFIG, directory) == 0
    assert kills.results(directory) == expected
    assert len(write_report(directory).runs) == 2
    assert "is damaged" not in capsys.readouterr().out


def test_missing_runs_directory_gives_a_message(directory):
    shutil.rmtree(find_run(directory).parent)
    with pytest.raises(ConfigError, match="holds no finished run"):
        write_report(directory)
