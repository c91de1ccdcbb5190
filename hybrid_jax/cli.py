"""Sweeps of hybrid sequence models over synthetic tasks.

Usage:
  hybrid-jax sweep --config=NAME_OR_FILE --workdir=DIR [--config.train.steps=200 ...]
      Trains and tests a grid of runs, then reports. Run it again to resume. For clusters, add
      --distributed to join hosts in one job, or --shard=I --shards=N for independent jobs.
  hybrid-jax report --workdir=DIR
      Writes report.html and results.csv for the finished runs.
  hybrid-jax list
      Names the tasks, mixers and configs.
  hybrid-jax sample --task=NAME [--difficulty=N --count=N --task.form=text --json ...]
      Prints examples of a task.
  hybrid-jax explain --task=NAME [--model=mamba,attention --model.width=32 ...]
  hybrid-jax explain --config=NAME_OR_FILE [--task=NAME --model=NAME]
      Says whether a model can express a task: by a construction, not by a theorem, or unknown.
  hybrid-jax inspect --workdir=DIR [--task=NAME --model=NAME --seed=N --difficulty=N]
      Plots trained models' transition eigenvalues and attention maps.
  hybrid-jax horizon --workdir=DIR [--count=N --seed=N]
      Has a sweep's models answer problems of growing depth, and fits where they fail.
  hybrid-jax horizon --task=NAME --prompts=FILE [--count=N --seed=N --task.arm=direct ...]
  hybrid-jax horizon --prompts=FILE --answers=FILE [--workdir=DIR]
      Writes such problems for an outside model, and scores its answers.
  hybrid-jax doctor
      Checks and times every kernel on this machine's devices.
"""

# Each command imports what it needs, so that --help and a mistyped flag answer at once.

import ast
import contextlib
import errno
import inspect
import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from logging import CRITICAL, getLogger
from typing import TYPE_CHECKING

from absl import app, flags, logging

from hybrid_jax import interruption
from hybrid_jax.options import ConfigError, Options, StorageError, unknown

if TYPE_CHECKING:
    from hybrid_jax.sweep.config import SweepConfig
    from hybrid_jax.tasks import Task

_CONFIG = flags.DEFINE_string(
    "config", None, "A shipped config's name, or a Python file that defines get_config()."
)
_WORKDIR = flags.DEFINE_string("workdir", None, "The sweep's folder, local or gs://.")
_TASK = flags.DEFINE_string("task", None, "A task's name; one of --config's, if given.")
_MODEL = flags.DEFINE_string(
    "model", None, "A model's name in the config or the folder, or else a list of mixers."
)
_DIFFICULTY = flags.DEFINE_integer(
    "difficulty", None, "Of the examples; by default the easiest tested.", lower_bound=1
)
_COUNT = flags.DEFINE_integer(
    "count", None, "Of examples (3), or of problems at each depth (64).", lower_bound=1
)
_SEED = flags.DEFINE_integer("seed", 0, "Of the examples, or of the run to inspect.", lower_bound=0)
_SPLIT = flags.DEFINE_enum("split", "test", ["train", "validation", "test"], "Of the examples.")
_JSON = flags.DEFINE_bool("json", False, 'Print lines of {"tokens", "labels"}; -1 is no label.')
_PROMPTS = flags.DEFINE_string("prompts", None, "A .jsonl file of problems.")
_ANSWERS = flags.DEFINE_string("answers", None, 'A .jsonl or .csv file with "id" and "answer".')
_SHARD = flags.DEFINE_integer("shard", 0, "This job's share of the runs, from 0.", lower_bound=0)
_SHARDS = flags.DEFINE_integer("shards", 1, "How many jobs split the runs.", lower_bound=1)
_DISTRIBUTED = flags.DEFINE_bool(
    "distributed", False, "Join the hosts of a TPU slice or Slurm job."
)
_COORDINATOR = flags.DEFINE_string("coordinator", None, "Or join those at this HOST:PORT.")
_PROCESSES = flags.DEFINE_integer("processes", None, "How many join it.", lower_bound=1)
_PROCESS = flags.DEFINE_integer("process", None, "This one's number; 0 is at it.", lower_bound=0)
_PROFILE = flags.DEFINE_bool("profile", False, "Trace five steps into DIR/tensorboard.")

_USAGE_ERROR = 2
_CACHE_BYTES = 2**30
_STORAGE_ADVICE = "What was saved before is whole. Once it can write, run the same command again."


def _sweep() -> int:
    name, workdir = _required(_CONFIG), _required(_WORKDIR)
    _connect()
    import jax

    import hybrid_jax

    config = _load(name)
    _keep_compiled_programs()
    try:
        failures = hybrid_jax.run_sweep(
            config, workdir, shard=_SHARD.value, shards=_SHARDS.value, profile=_PROFILE.value
        )
    except KeyboardInterrupt:  # Another host received the signal.
        interruption.exit_process()
    except Exception as error:
        if jax.process_count() == 1 or isinstance(error, ConfigError):
            raise
        traceback.print_exc()
        print("This job cannot go on. Run it again to resume.", file=sys.stderr, flush=True)
        os._exit(1)  # A normal exit would wait for hosts that are gone, or that wait for this one.
    if jax.process_index() == 0:
        hybrid_jax.write_report(workdir)
    if failures:
        print(f"{failures} runs failed. Run the same command again to retry them.", file=sys.stderr)
    return int(failures > 0)


def _connect() -> None:
    """Before anything else starts JAX."""
    explicit = _COORDINATOR.value, _PROCESSES.value, _PROCESS.value
    if explicit.count(None) not in (0, 3) or (_PROCESS.value or 0) >= (_PROCESSES.value or 1):
        raise ConfigError("Give all of --coordinator, --processes and a --process below that.")
    if _DISTRIBUTED.value or _COORDINATOR.value:
        from hybrid_jax.training import hosts

        try:
            hosts.connect(*explicit)
        except ValueError as error:
            raise ConfigError(f"No cluster was found ({error}). Give --coordinator.") from error


def _keep_compiled_programs() -> None:
    """A resumed or repeated sweep then compiles nothing. JAX's own settings come first."""
    import jax
    import platformdirs

    # Only process 0 writes the cache, so other hosts could compile a program that differs from it.
    if jax.config.jax_compilation_cache_dir is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("hybrid-jax"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _report() -> int:
    workdir = _required(_WORKDIR)
    import hybrid_jax

    hybrid_jax.write_report(workdir)
    return 0


def _list() -> int:
    from hybrid_jax import mixers, patterns, tasks
    from hybrid_jax.sweep import loading

    configs = loading.shipped_configs().items()
    sections = {
        "Tasks": {name: inspect.getdoc(x) for name, x in tasks.Task.members().items()},
        "Mixers": {name: inspect.getdoc(x) for name, x in mixers.MixerConfig.members().items()},
        "Patterns": {name: inspect.getdoc(x) for name, x in patterns.PATTERNS.items()},
        "Configs": {name: ast.get_docstring(ast.parse(x.read_bytes())) for name, x in configs},
    }
    for title, entries in sections.items():
        print(f"{title}:")
        for name, text in entries.items():
            print(f"  {name:26}{str(text).splitlines()[0]}")
    return 0


def _sample() -> int:
    name = _required(_TASK)
    from hybrid_jax.training import data

    task = _task(name, _load(_CONFIG.value) if _CONFIG.value else None)
    if _DIFFICULTY.value:
        levels = {*task.test_difficulties, _DIFFICULTY.value}
        task = task.override("test_difficulties", sorted(levels))
    task, split = task.prepared(), data.Split[_SPLIT.value.upper()]
    difficulty = _DIFFICULTY.value or min(task.test_difficulties)
    extent = task.extent(split, difficulty)
    count = min(_COUNT.value or 3, extent.examples if extent else sys.maxsize)
    examples = data.examples(task, _SEED.value, split, 0, difficulty, count)
    for tokens, labels in zip(examples.tokens, examples.labels, strict=True):
        if _JSON.value:
            print(json.dumps({"tokens": tokens.tolist(), "labels": labels.tolist()}))
        else:
            print(task.render(tokens, labels), end="\n\n")
    return 0


def _explain() -> int:
    names = [_required(_TASK)] if _TASK.value or not _CONFIG.value else []
    import hybrid_jax
    from hybrid_jax.theory import explanation, predictions
    from hybrid_jax.training.cell import Cell

    config = _load(_CONFIG.value) if _CONFIG.value else None
    if config and _MODEL.value:
        config = config.override("models", _MODEL.value.split(","))
    if config and not names:
        names = [task.name for task in config.tasks]
    for task in (_task(name, config).prepared() for name in names):
        if config:
            models = config.sizes()
        elif _MODEL.value:
            models = [(_MODEL.value, predictions.sized_for(task, _MODEL.value))]
        else:
            print(explanation.of_task(task))
            continue
        for title, model in models:
            cell = Cell(task, _with_overrides(model, "model"), hybrid_jax.TrainConfig())
            print(explanation.of_model(task, title, cell.abstract_model.config), end="\n\n")
    return 0


def _inspect() -> int:
    workdir = _required(_WORKDIR)
    for flag in _own_flags():
        if flag.name.startswith(("task.", "model.")):
            raise ConfigError(f"--{flag.name} cannot change a sweep that has run.")
    import hybrid_jax

    plots = hybrid_jax.inspect_sweep(
        workdir,
        task=_TASK.value,
        model=_MODEL.value,
        seed=_SEED.value if _SEED.present else None,
        difficulty=_DIFFICULTY.value,
        config=_load(_CONFIG.value) if _CONFIG.value else None,
    )
    for title, path in plots:
        print(f"{title}: {path}")
    return 0


def _horizon() -> int:
    from etils import epath

    count = _COUNT.value or 64
    if _ANSWERS.value:
        _refuse("--answers", _TASK, _COUNT, _SEED)
        from hybrid_jax.report import outside_answers

        posed, answers = (epath.Path(x).expanduser() for x in (_required(_PROMPTS), _ANSWERS.value))
        folder = epath.Path(
            _WORKDIR.value or answers.with_name(f"{answers.stem}_scores")
        ).expanduser()
        print(outside_answers.score(posed, answers, folder))
    elif _PROMPTS.value or _TASK.value:
        _refuse("writing prompts", _WORKDIR)
        from hybrid_jax.horizon import prompts
        from hybrid_jax.tasks.traced import TracedTask

        if not isinstance(task := _task(_required(_TASK), None), TracedTask):
            raise unknown("task with traces:", task.name, TracedTask.members())
        path = epath.Path(_required(_PROMPTS)).expanduser()
        print(f"Wrote {prompts.write(path, task, count, _SEED.value):,} prompts to {path}.")
        return 0
    else:
        folder = epath.Path(_required(_WORKDIR))
        from hybrid_jax.report import trained_answers

        _keep_compiled_programs()
        print(trained_answers.score(folder, count, _SEED.value))
    print(f"Wrote horizon.md, horizon.csv and horizon.png to {folder}.")
    return 0


def _doctor() -> int:
    from hybrid_jax.checks import doctor

    return int(doctor.run() > 0)


_COMMANDS: dict[str, tuple[Callable[[], int], list[flags.FlagHolder]]] = {
    "sweep": (
        _sweep,
        [
            _CONFIG,
            _WORKDIR,
            _SHARD,
            _SHARDS,
            _PROFILE,
            _DISTRIBUTED,
            _COORDINATOR,
            _PROCESSES,
            _PROCESS,
        ],
    ),
    "report": (_report, [_WORKDIR]),
    "list": (_list, []),
    "sample": (_sample, [_TASK, _CONFIG, _DIFFICULTY, _COUNT, _SEED, _SPLIT, _JSON]),
    "explain": (_explain, [_TASK, _MODEL, _CONFIG]),
    "inspect": (_inspect, [_WORKDIR, _TASK, _MODEL, _SEED, _DIFFICULTY, _CONFIG]),
    "horizon": (_horizon, [_WORKDIR, _TASK, _PROMPTS, _ANSWERS, _COUNT, _SEED]),
    "doctor": (_doctor, []),
}


def _required(flag: flags.FlagHolder) -> str:
    if not flag.value:
        raise ConfigError(f"--{flag.name} is required. {flags.FLAGS[flag.name].help}")
    return flag.value


def _refuse(mode: str, *unused: flags.FlagHolder) -> None:
    for flag in (flag for flag in unused if flag.present):
        raise ConfigError(f"--{flag.name} has no effect with {mode}.")


def _load(name: str) -> "SweepConfig":
    import hybrid_jax

    return _with_overrides(hybrid_jax.load_config(name), "config")


def _task(name: str, config: "SweepConfig | None") -> "Task":
    from hybrid_jax.tasks import Task

    if config is None:
        return _with_overrides(Task.named(name), "task")
    offered = {task.name: task for task in config.tasks}
    if name not in offered:
        raise unknown("task", name, offered)
    return _with_overrides(offered[name], "task")


def _own_flags() -> list[flags.Flag]:
    return flags.FLAGS.get_flags_for_module(__name__)


def _with_overrides[T: Options](options: T, root: str) -> T:
    for flag in _own_flags():
        if flag.name.startswith(f"{root}."):
            try:
                options = _overridden(options, flag.name.removeprefix(f"{root}."), str(flag.value))
            except ConfigError as error:
                raise ConfigError(f"--{flag.name}: {error}") from error
    return options


def _overridden[T: Options](options: T, path: str, text: str) -> T:
    """An option that is text takes it as typed, even if it looks like a number or a list."""
    if path.endswith("path") and text not in ("", "None"):
        return options.override(path, _parse_paths(text))
    try:
        return options.override(path, _value(text))
    except ConfigError:
        with contextlib.suppress(ConfigError):
            return options.override(path, text)
        raise


def _parse_paths(text: str) -> object:
    """Returns `text` as one path, unless it names no file and is a list of files that exist."""
    from etils import epath

    def is_existing_path(item: object) -> bool:
        with contextlib.suppress(OSError):  # A long list exceeds the limit of a file name.
            return isinstance(item, str) and epath.Path(item).expanduser().exists()
        return False

    if not is_existing_path(text):
        for items in ([item.strip() for item in text.split(",")], _value(text)):
            if isinstance(items, tuple | list) and all(map(is_existing_path, items)):
                return items
            if is_existing_path(items):
                return items
    return text


def _value(text: str) -> object:
    """A Python literal, a bare word, or a list of those separated by commas."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    items = [item.strip() for item in text.strip("()[]").split(",") if item.strip()]
    return text if items == [text] else tuple(map(_value, items))


def _parse(argv: list[str]) -> list[str]:
    argv = [argv[0], *flags.FLAGS.read_flags_from_files(argv[1:])]
    if len(argv) == 1 or argv[1] == "help" or {"-h", "--help"} & set(argv):
        print(f"{__doc__}\nFlags:{flags.FLAGS.module_help(__name__).partition(':')[2]}")
        sys.exit(0)
    # A config's options depend on the config, so each dotted flag is defined when it is seen.
    for name in (word.partition("=")[0] for word in argv):
        if name.startswith(("--config.", "--task.", "--model.")) and name[2:] not in flags.FLAGS:
            flags.DEFINE_string(name[2:], None, "Overrides an option.", module_name=__name__)
    try:
        return flags.FLAGS(argv)
    except flags.UnrecognizedFlagError as error:
        raise unknown("flag", error.flagname, [flag.name for flag in _own_flags()]) from error


def _main(argv: Sequence[str]) -> int:
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.ERROR)  # Orbax narrates every save.
        getLogger("gcsfs").setLevel(CRITICAL)  # It logs a traceback for each error that it raises.
    name, *extra = argv[1:] or [""]
    if name not in _COMMANDS:
        raise unknown("command", name, _COMMANDS)
    if extra:
        raise ConfigError(f"Unexpected argument {extra[0]!r}. Flags look like --name=value.")
    command, accepted = _COMMANDS[name]
    for flag in _own_flags():
        root = flag.name.partition(".")[0]
        if flag.present and root not in [holder.name for holder in accepted]:
            raise ConfigError(f"--{flag.name} is not a flag of {name}.")
        if flag.present and not flags.FLAGS[root].present:
            raise ConfigError(f"--{flag.name} needs --{root}.")
    return command()


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that lacks a character.
    try:
        with interruption.exit_on_signal():
            app.run(_main, flags_parser=_parse)
    except (ConfigError, flags.Error, PermissionError, NotADirectoryError) as error:
        print(f"hybrid-jax: {error}", file=sys.stderr)
        sys.exit(_USAGE_ERROR)
    except BrokenPipeError:  # As in `hybrid-jax sample | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if not isinstance(error, StorageError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"hybrid-jax: {error}\n{_STORAGE_ADVICE}", file=sys.stderr)
        sys.exit(1)
