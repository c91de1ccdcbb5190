"""The launch script, with stand-ins that pass its commands to a shell as gcloud and Slurm do."""

import os
import pathlib
import subprocess
import sys

import pytest

SCRIPT = pathlib.Path(__file__).parents[2] / "experiments/launch.py"
AWKWARD = "--config.tasks.expression=(a|b)* 'x' \"$HOME\"; `date` & echo"
RUNS_ITS_LAST_OPTION = (
    'for last; do :; done; SLURM_ARRAY_TASK_ID=3 sh -c "${last#*=}"; echo "42;main"'
)
STAND_INS = {
    "gcloud": f"{RUNS_ITS_LAST_OPTION}; {RUNS_ITS_LAST_OPTION}",  # As after an SSH error.
    "sbatch": RUNS_ITS_LAST_OPTION,
    "srun": 'shift; exec "$@"',
    "hybrid-jax": 'printf "%s\\n" "$@" >> "$RECEIVED"',
}


@pytest.fixture
def launch(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (received := tmp_path / "received").touch()
    settings = os.environ | {"PATH": f"{tmp_path}:{os.defpath}", "RECEIVED": str(received)}
    settings |= {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}

    def run(*words):
        words = [sys.executable, SCRIPT, *words, "--", AWKWARD]
        done = subprocess.run(words, env=settings, capture_output=True, text=True)
        return done.stdout + done.stderr, received.read_text().splitlines()

    return run


def test_every_tpu_worker_starts_once_with_the_arguments_as_typed(launch):
    flags = "--tpu=pod", "--zone=z", "--workdir=gs://b/my runs", "--program=~/hybrid-jax"
    output, received = launch("tpu", *flags)
    assert "--ssh-flag=-tt" in output
    assert "\nThe connection was lost." in output
    assert output.startswith("gcloud compute tpus tpu-vm ssh pod --zone=z --worker=all ")
    assert received == ["sweep", "--workdir=gs://b/my runs", AWKWARD, "--distributed"]
    assert "gs://" in launch("tpu", "--tpu=pod", "--zone=z", "--workdir=local")[0]


def test_an_array_splits_the_runs_and_a_last_job_reports(launch):
    output, received = launch("slurm", "--array=8", "--workdir=a b")
    assert "--array=0-7" in output
    assert "--dependency=afterany:42 " in output
    sweep = ["sweep", "--workdir=a b", AWKWARD, "--shards=8", "--shard=3"]
    assert received == [*sweep, "report", "--workdir=a b"]


def test_a_dry_run_runs_nothing(launch):
    output, received = launch("slurm", "--nodes=2", "--gpus=8", "--workdir=a", "--dry_run")
    assert "--nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --mem=256G" in output
    assert ("--distributed" in output, received) == (True, [])


def test_slurm_resources_scale_with_the_gpus_unless_sbatch_options_set_them(launch):
    flags = "slurm", "--gpus=4", "--workdir=a", "--dry_run"
    assert "--cpus-per-task=32 --mem=128G" in launch(*flags)[0]
    output, _ = launch(*flags, "--sbatch=--mem-per-gpu=9G", "--sbatch=--cpus-per-gpu=2")
    assert "--gpus-per-node=4 --requeue" in output


@pytest.mark.thorough
def test_the_7b_step_lowers_for_a_pod_with_the_tpu_kernels():
    script = [sys.executable, SCRIPT.with_name("olmo_hybrid_7b.py"), "--depth=4"]
    output = subprocess.run(script, check=True, capture_output=True, text=True).stdout
    assert all(x in output for x in ("tpu_custom_call", "reduce_scatter", "| In all |"))
