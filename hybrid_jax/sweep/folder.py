"""A sweep's work folder. docs/sweeps.md describes the format."""

import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from hybrid_jax import storage
from hybrid_jax.options import ConfigError, digest

FORMAT_VERSION = 1

Record = dict[str, Any]

_MARKER = "sweep.json"
_CELL_KEYS = {"id", "order", "task", "model", "label", "parameters", "levels", "definition"}
_RESULT_KEYS = {"seed", "learning_rate", "weight_decay", "schedule", "status", "device"}


class SweepFolder:
    """A damaged record reads as a missing one, so that the next sweep writes it again.

    Attributes:
      damaged_paths: the damaged files that reads have met so far.
    """

    def __init__(self, path: epath.PathLike) -> None:
        """Refuses a folder that holds anything but a sweep that this release can read."""
        self.path = epath.Path(path).expanduser()
        self.remote = storage.is_remote(self.path)
        self.damaged_paths: set[epath.Path] = set()
        if self.remote and glob.has_magic(str(self.path)):  # gcsfs would delete by that pattern.
            raise ConfigError(f"A work folder on object storage cannot have *, ? or [: {self.path}")
        if self.remote:  # Other jobs and Orbax write there too, so a remembered listing misleads.
            storage.disable_listing_cache(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"The work folder {self.path} is a file.")
        entries = storage.list_directory(self.path)
        names = [x.name for x in entries if not x.name.endswith(storage.PARTIAL_SUFFIX)]
        marker = self._read(self.path / _MARKER, {"hybrid_jax_format"})
        self.exists = marker is not None or (_MARKER in names and bool(self.cells()))
        if marker and marker["hybrid_jax_format"] != FORMAT_VERSION:
            raise ConfigError(
                f"{self.path} has format version {marker['hybrid_jax_format']}, and this "
                f"release reads version {FORMAT_VERSION}. Upgrade hybrid-jax."
            )
        if _MARKER in names and not self.exists:
            raise ConfigError(
                f"{self.path / _MARKER} is damaged or was not written by hybrid-jax. "
                "Remove it, or choose a new folder."
            )
        if names and not self.exists:
            raise ConfigError(
                f"The work folder {self.path} holds something other than a sweep: "
                f"{', '.join(names[:5])}. Choose a new or empty folder."
            )

    def check_compatible(self, cells: Sequence[Record]) -> None:
        """In one folder, a task's name has one meaning, and so has a model's name at each size."""
        stored = self.cells()
        # A name may cover several models of one size, as in a grid of windows.
        both = {cell["id"] for cell in stored} & {cell["id"] for cell in cells}
        for old in stored:
            for new in cells:
                parts = ["task", "train"] * (old["task"] == new["task"])
                if parts and _size(old) == _size(new) and not both & {old["id"], new["id"]}:
                    parts.append("model")
                for part in parts:
                    pair = (cell["definition"][part] for cell in (old, new))
                    for path, was, now in _differences(part, *pair):
                        raise ConfigError(
                            f"The work folder {self.path} holds a different sweep: for "
                            f"{old['model']} on {old['task']}, {path} was {was} and is now {now}. "
                            "Choose a new folder."
                        )

    def check_provenance(self, cell: Record) -> bool:
        """Refuses an edited task or mixer if the cell has stored work.

        Returns false if that work has no digest with which to compare one of the mixers.
        """
        if not cell["provenance"] or not self._has_stored_work(cell["id"]):
            return True
        stored = (self._read_cell(cell["id"]) or {}).get("provenance", {})
        for name, value in cell["provenance"].items():
            if stored.get(name, value) != value:
                raise ConfigError(
                    f"{cell['task']} / {cell['model']}: {name} changed after the runs in "
                    f"{self.path} were trained. Choose a new folder, or delete "
                    f"{self.path / 'cells' / cell['id']} to train that cell again."
                )
        return bool(stored) and all(x in stored for x in cell["provenance"] if "code of" in x)

    def register(self, cell: Record, run_ids: Sequence[str]) -> None:
        """Writes only what differs, since an object store takes one write a second to an object."""
        if self._read(self.path / _MARKER, {"hybrid_jax_format"}) is None:
            _write(self.path / _MARKER, {"hybrid_jax_format": FORMAT_VERSION})
            self.exists = True
        for run_id in set(run_ids) - set(self.run_ids(cell["id"])):
            if self.remote:  # It keeps no empty folders.
                storage.write_atomically(self.run(cell["id"], run_id) / "planned", b"")
            else:
                self.run(cell["id"], run_id).mkdir(parents=True, exist_ok=True)
        if stored := self._read_cell(cell["id"]):
            cell = cell | {"order": stored["order"]}  # A partial rerun keeps the report's order.
            if cell["provenance"] and self._has_stored_work(cell["id"]):
                cell["provenance"] = stored.get("provenance", {}) | cell["provenance"]
        if digest(cell) != digest(stored):
            _write(self.path / "cells" / cell["id"] / "cell.json", _add_checksum(cell))

    def cells(self) -> list[Record]:
        cells = []
        for directory in storage.list_directory(self.path / "cells"):
            if cell := directory.is_dir() and self._read_cell(directory.name):
                cells.append(cell)
        return sorted(cells, key=lambda cell: (cell["order"], cell["id"]))

    def run_ids(self, cell_id: str) -> list[str]:
        entries = storage.list_directory(self.path / "cells" / cell_id / "runs")
        return [entry.name for entry in entries if entry.is_dir()]

    def result(self, cell_id: str, run_id: str) -> Record | None:
        return self._read(self.run(cell_id, run_id) / "result.json", _RESULT_KEYS)

    def save_result(self, cell_id: str, run_id: str, result: Record) -> None:
        _write(self.run(cell_id, run_id) / "result.json", _add_checksum(result))

    def checkpoints(self, cell_id: str, run_id: str) -> epath.Path:
        """Orbax needs an absolute path. `resolve` would take a URL for a relative one."""
        run = self.run(cell_id, run_id)
        return (run if self.remote else run.resolve()) / "checkpoints"

    def save_config(self, config: Record) -> None:
        """Each different one that has trained runs here."""
        if not (path := self.path / "configs" / f"{digest(config)}.json").exists():
            _write(path, config)

    def run(self, cell_id: str, run_id: str) -> epath.Path:
        return self.path / "cells" / cell_id / "runs" / run_id

    def _has_stored_work(self, cell_id: str) -> bool:
        for run_id in self.run_ids(cell_id):
            result = self.result(cell_id, run_id)
            if result and result["status"] != "failed":
                return True
            if storage.list_directory(self.checkpoints(cell_id, run_id)):
                return True
        return False

    def _read_cell(self, cell_id: str) -> Record | None:
        return self._read(self.path / "cells" / cell_id / "cell.json", _CELL_KEYS)

    def _read(self, path: epath.Path, required_keys: set[str]) -> Record | None:
        """A record without a checksum is valid, too."""
        try:
            record = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            record = None
        if isinstance(record, dict) and required_keys <= record.keys():
            checksum = record.pop("checksum", None)
            if checksum in (None, digest(record)):
                return record
        self.damaged_paths.add(path)
        return None


def holds_a_sweep(path: epath.PathLike) -> bool:
    return (epath.Path(path).expanduser() / _MARKER).exists()


def _add_checksum(record: Record) -> Record:
    return record | {"checksum": digest(json.loads(json.dumps(record)))}


def _write(path: epath.Path, record: Record) -> None:
    storage.write_atomically(path, json.dumps(record, indent=1).encode())


def _size(cell: Record) -> tuple[str, int, int]:
    model = cell["definition"]["model"]
    return cell["model"], model["width"], len(model["layers"])


def _differences(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _differences(f"{path}.{key}", old.get(key), new.get(key))
    elif old != new:
        yield path, old, new
