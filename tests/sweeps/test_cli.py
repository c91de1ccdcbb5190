"""The command, in this process for its errors and in its own for signals and devices."""

import json
import os
import re
import subprocess
import sys
import time

import jax
import pandas as pd
import pytest

from tests.sweeps import toy

COMMAND = [sys.executable, "-c", "from hybrid_jax import cli; cli.run()"]


def test_help_imports_no_jax():
    program = "import sys; from hybrid_jax import cli; assert 'jax' not in sys.modules; cli.run()"
    result = subprocess.run(
        [sys.executable, "-c", program, "--help"], capture_output=True, check=True
    )
    assert b"--workdir: " in result.stdout


def test_list(command):
    code, out, _ = command("list")
    assert code == 0
    assert {"state_based_recall", "gated_deltanet", "attention", "quickstart"} <= set(out.split())


def test_sample_prints_programs_that_run(command):
    _, out, _ = command("sample", "--task=recall", "--task.form=text", "--difficulty=300")
    assert out.count("assert bits[") == 3
    exec(out, {})


@pytest.mark.parametrize("expression", ["(ab|c)*", "a{1,3}", "101", "[0,1]", "(1)"])
def test_an_option_that_is_text_takes_it_as_typed(command, expression):
    code, out, _ = command(
        "sample", "--task=regex", f"--task.expression={expression}", "--difficulty=9"
    )
    assert code == 0
    assert re.fullmatch(expression, "".join(out.splitlines()[0].split()[1:]))


def test_sample_json_of_a_users_task(command):
    _, out, _ = command(
        "sample", "--task=previous", f"--config={toy.__file__}", "--count=5", "--json"
    )
    examples = [json.loads(line) for line in out.splitlines()]
    assert [example["labels"] for example in examples] == [[-1, x["tokens"][0]] for x in examples]
    assert len(examples) == 5


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=quikstart", "Did you mean 'quickstart'"),
        ("--config=missing.py", "missing.py does not exist"),
        ("--config.tasks=recal", "Unknown task 'recal'. Did you mean 'recall'"),
        ("--config.models=hybird", "Did you mean 'hybrid'"),
        ("--config.models.hybrid.layers=attention,gated_delta", "Did you mean 'gated_deltanet'"),
        ("--config.models.hybrid.layers.attention.windw=3", "Did you mean 'window'"),
        ("--config.models.hybrid.width=15", "heads=2 must divide width=15"),
        ("--config.train.step=3", "Did you mean 'steps'"),
        ("--config.train.steps=many", "steps must be of type int; got 'many'"),
        ("--config.train.steps=2.5", "steps must be of type int; got 2.5"),
        ("--config.train.steps=true", "steps must be of type int; got True"),
        ("--config.train.steps=0", "steps must be at least 1"),
        ("--config.train.stage_deadlines=0.1,0.2", "stage_deadlines needs 1"),
        ("--config.learning_rates=1e-3,nan", "must be of type float; got 'nan'"),
        ("--config.tasks.test_difficulties=1000000000", "past the limit of 65536"),
        ("--config.seeds=1,1", "without repeats"),
        ("--config.schedules=cosin", "Did you mean 'cosine'"),
        ("--config.mesh.data=4096", "local devices"),
        ("--workdri=x", "Did you mean 'workdir'"),
        ("--task=recall", "not a flag of sweep"),
        ("quickstart", "Unexpected argument"),
    ],
)
def test_a_mistake_is_named_before_any_compiling_or_writing(
    command, tmp_path, caplog, flag, message
):
    with jax.log_compiles():
        code, _, error = command("sweep", "--config=smoke", f"--workdir={tmp_path / 'new'}", flag)
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert message in error
    assert "Compiling" not in caplog.text


def test_a_mistake_in_a_config_file_is_named_by_line(command, tmp_path):
    path = tmp_path / "mine.py"
    source = "from hybrid_jax import mixers\r\n\r\nmixers.AttentionConfig(head=2)\r\n"
    path.write_bytes(source.encode("utf-8-sig"))
    code, _, error = command("sweep", f"--config={path}", f"--workdir={tmp_path / 'new'}")
    assert code == 2
    assert "mine.py, line 3: Unknown AttentionConfig option 'head'. Did you mean 'heads'?" in error


def test_report_of_an_empty_folder(command, tmp_path):
    code, _, error = command("report", f"--workdir={tmp_path}")
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert "no finished run" in error


@pytest.mark.thorough
def test_a_terminated_sweep_resumes_on_other_devices_with_the_same_result(command, tmp_path):
    def arguments(name):
        options = ["train.steps=600", "train.checkpoint_every=200", "train.stop_accuracy=None"]
        options += ["seeds=0,1,2", "learning_rates=3e-4"]
        folder = f"--workdir={tmp_path / name}"
        return ["sweep", f"--config={toy.__file__}", folder, *(f"--config.{x}" for x in options)]

    def on_cpus(count):
        return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}

    with subprocess.Popen(
        COMMAND + arguments("cut"), env=on_cpus(1), stderr=subprocess.PIPE
    ) as job:
        while job.poll() is None and not any(tmp_path.glob("cut/**/checkpoints/200")):
            time.sleep(0.02)
        job.terminate()
        assert b"same command again to resume" in job.communicate()[1]
    resume = [*COMMAND, *arguments("cut"), "--config.mesh.data=2"]
    subprocess.run(resume, env=on_cpus(4), check=True)
    assert command(*arguments("whole"))[0] == 0

    cut, whole = (pd.read_csv(tmp_path / name / "results.csv") for name in ("cut", "whole"))
    assert cut.resumed_from.between(200, 599).all()
    assert list(cut.validation_loss) == pytest.approx(list(whole.validation_loss), rel=1e-4)
    result = json.loads(next(tmp_path.glob("cut/**/result.json")).read_text())
    assert result["ensemble"] == {
        "members": 3,
        "mesh": {"ensemble": 2, "data": 2} | dict.fromkeys(["fsdp", "sequence", "tensor"], 1),
    }


@pytest.mark.thorough
def test_a_repeated_sweep_compiles_nothing(tmp_path):
    settings = {"JAX_ENABLE_COMPILATION_CACHE": "true", "JAX_EXPLAIN_CACHE_MISSES": "true"}
    settings["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "cache")

    def compiled(name):
        arguments = ["sweep", f"--config={toy.__file__}", f"--workdir={tmp_path / name}"]
        arguments += ["--config.train.steps=2", "--verbosity=-1"]
        job = subprocess.run(
            COMMAND + arguments, env=os.environ | settings, capture_output=True, check=True
        )
        return job.stderr.count(b"PERSISTENT COMPILATION CACHE MISS")

    assert compiled("first") > 0
    assert compiled("second") == 0
