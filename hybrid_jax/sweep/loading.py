"""Finds a sweep's config by name or by file."""

import contextlib
import importlib
import pathlib
import sys
import traceback
import types
from collections.abc import Iterator

from hybrid_jax.options import ConfigError, unknown
from hybrid_jax.sweep.config import SweepConfig

_sibling_modules: set[str] = set()  # Those that the last config imported from its directory.


def shipped_configs() -> dict[str, pathlib.Path]:
    # A wheel has them inside the package, and a checkout beside it.
    package = pathlib.Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(name_or_file: str) -> SweepConfig:
    """A shipped config, or the result of `get_config()` in a Python file."""
    shipped = shipped_configs()
    path = shipped.get(name_or_file, pathlib.Path(name_or_file).expanduser())
    if path.suffix != ".py":
        raise unknown("config", name_or_file, shipped)
    if not path.is_file():
        raise ConfigError(f"The config file {path} does not exist.")

    # Dataclasses defined in the file look their module up by name.
    module = types.ModuleType(f"hybrid_jax_config_{path.stem}")
    sys.modules[module.__name__], module.__file__ = module, str(path.absolute())
    try:
        with _import_from(path.absolute().parent):
            # From source: cached bytecode misses an edit of the same size within one second.
            exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
            config = module.get_config() if hasattr(module, "get_config") else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {x.lineno}" for x in frames if x.filename == module.__file__]
        cause = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        raise ConfigError(f"{path}{''.join(lines[-1:])}: {cause}") from error
    if not isinstance(config, SweepConfig):
        raise ConfigError(f"{path} must define get_config(), returning a SweepConfig.")
    return config


@contextlib.contextmanager
def _import_from(directory: pathlib.Path) -> Iterator[None]:
    """Lets a config import the modules beside it, which each load then reads again."""
    for name in [x for x in sys.modules if x.partition(".")[0] in _sibling_modules]:
        del sys.modules[name]
    _sibling_modules.clear()
    known, wrote_no_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for name in sys.modules.keys() - known:
            spec = getattr(sys.modules[name], "__spec__", None)
            locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
            if any(pathlib.Path(location).parent == directory for location in locations):
                _sibling_modules.add(name)
        sys.path.remove(str(directory))
        sys.dont_write_bytecode = wrote_no_bytecode
