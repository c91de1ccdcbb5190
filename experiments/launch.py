"""Starts a sweep on a Cloud TPU slice, or under Slurm. docs/clusters.md explains both.

python experiments/launch.py tpu --tpu=NAME --zone=ZONE --workdir=gs://... -- --config=...
python experiments/launch.py slurm [--nodes=N | --array=N] --workdir=DIR -- --config=...
"""

import re
import shlex
import subprocess
import sys
import uuid
from collections.abc import Sequence

from absl import app, flags

_WORKDIR = flags.DEFINE_string(
    "workdir", None, "The sweep's folder, which all hosts share.", required=True
)
_PROGRAM = flags.DEFINE_string("program", "hybrid-jax", "The command's path on the hosts.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Print the commands, and run none.")
_TPU = flags.DEFINE_string("tpu", None, "The slice's name.")
_ZONE = flags.DEFINE_string("zone", None, "Its zone.")
_PROJECT = flags.DEFINE_string("project", None, "Its project, if not gcloud's default.")
_NODES = flags.DEFINE_integer("nodes", 1, "Slurm nodes in each job.", lower_bound=1)
_GPUS = flags.DEFINE_integer("gpus", 1, "On each node.", lower_bound=0)
_CPUS = flags.DEFINE_integer("cpus", 8, "CPU cores for each GPU, or for a node without one.", 1)
_MEMORY = flags.DEFINE_integer("memory_gb", 32, "Host memory, counted in the same way.", 1)
_ARRAY = flags.DEFINE_integer("array", 1, "Independent jobs that split the runs.", lower_bound=1)
_SBATCH = flags.DEFINE_multi_string("sbatch", [], "Another option, as in --sbatch=--time=60.")

_WARNING_SECONDS = 120  # Before a job's time limit, so that it can save.
_REPORT_MEMORY_GB = 8


def _quote_path(path: str) -> str:
    """Leaves a leading `~` to the shell on the host, and quotes the rest."""
    home, separator, rest = path.partition("/")
    if re.fullmatch(r"~[\w.-]*", home):
        return home + separator + shlex.quote(rest)
    return shlex.quote(path)


def _format_command(*arguments: str) -> str:
    return f"{_quote_path(_PROGRAM.value)} {shlex.join(arguments)}"


def _on_tpu(sweep: list[str]) -> None:
    if not (_TPU.value and _ZONE.value and _WORKDIR.value.startswith("gs://")):
        raise app.UsageError("A TPU slice needs --tpu, --zone and a gs:// --workdir.")
    options = [f"--zone={_ZONE.value}", "--worker=all"]
    if _PROJECT.value:
        options.append(f"--project={_PROJECT.value}")
    # With a terminal, a lost connection sends SIGHUP to the sweep, which then saves and stops.
    options.append("--ssh-flag=-tt")
    # After an SSH error gcloud runs the command again. Only its first run can create the marker.
    marker = f'"${{TMPDIR:-/tmp}}/hybrid-jax-{uuid.uuid4().hex}"'
    refusal = "echo The connection was lost. Launch again to resume. >&2; exit 1"
    script = f"mkdir {marker} || {{ {refusal}; }}; exec {_format_command(*sweep, '--distributed')}"
    _run(
        ["gcloud", "compute", "tpus", "tpu-vm", "ssh", _TPU.value, *options, f"--command={script}"]
    )


def _on_slurm(sweep: list[str]) -> None:
    # Across nodes, JAX takes one GPU for each task. Alone, one task takes all of a node's.
    is_distributed, is_array, gpu_count = _NODES.value > 1, _ARRAY.value > 1, max(1, _GPUS.value)
    task_count = gpu_count if is_distributed else 1
    options = [f"--nodes={_NODES.value}", f"--ntasks-per-node={task_count}"]
    if _GPUS.value:
        options.append(f"--gpus-per-node={_GPUS.value}")
    if not _has_sbatch_option("-c", "--cpus-per-"):
        options.append(f"--cpus-per-task={_CPUS.value * gpu_count // task_count}")
    options += _request_memory(_MEMORY.value * gpu_count)
    options += ["--requeue", f"--signal=TERM@{_WARNING_SECONDS}"]
    # In Slurm 22.05, srun does not inherit --cpus-per-task from sbatch.
    cpu_option = '${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}'
    script = f"srun --kill-on-bad-exit {cpu_option} {_format_command(*sweep)}"
    if is_distributed:
        script += " --distributed"
    if is_array:
        options.append(f"--array=0-{_ARRAY.value - 1}")
        script += f' --shards={_ARRAY.value} --shard="$SLURM_ARRAY_TASK_ID"'
    job = _run(["sbatch", "--parsable", *options, *_SBATCH.value, f"--wrap={script}"], capture=True)
    if is_array:
        report = _format_command("report", f"--workdir={_WORKDIR.value}")
        options = [f"--dependency=afterany:{job.partition(';')[0]}"]
        options += _request_memory(_REPORT_MEMORY_GB)
        _run(["sbatch", *options, *_SBATCH.value, f"--wrap={report}"])


def _has_sbatch_option(*prefixes: str) -> bool:
    return any(option.startswith(prefixes) for option in _SBATCH.value)


def _request_memory(gigabytes: int) -> list[str]:
    """Slurm refuses --mem together with --mem-per-cpu or --mem-per-gpu."""
    return [] if _has_sbatch_option("--mem=", "--mem-per-") else [f"--mem={gigabytes}G"]


def _run(words: list[str], capture: bool = False) -> str:
    print(shlex.join(words), flush=True)
    if _DRY_RUN.value:
        return "JOB"
    try:
        done = subprocess.run(
            words, check=True, text=True, stdout=subprocess.PIPE if capture else None
        )
    except FileNotFoundError:
        sys.exit(f"{words[0]} is not installed here.")
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    if capture:
        print(f"Submitted job {done.stdout.strip()}.")
    return done.stdout.strip() if capture else ""


def main(argv: Sequence[str]) -> None:
    places = {"tpu": _on_tpu, "slurm": _on_slurm}
    if len(argv) < 3 or argv[1] not in places:
        raise app.UsageError("Give tpu or slurm, and after -- the sweep's flags, such as --config.")
    places[argv[1]](["sweep", f"--workdir={_WORKDIR.value}", *argv[2:]])


if __name__ == "__main__":
    app.run(main)
