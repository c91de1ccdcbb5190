"""A sweep folder as tables: selection on validation, scores on test."""

import dataclasses
import statistics
from typing import Self

import numpy as np
import pandas as pd
from etils import epath

from hybrid_jax.options import ConfigError, unknown
from hybrid_jax.report import selection
from hybrid_jax.sweep.folder import Record, SweepFolder

SOLVED_ACCURACY = 0.95
MOST_SEEDS_SHOWN = 10  # One by one, in a table or as curves.
SETTING = ["learning_rate", "weight_decay", "schedule"]

_SIZES = {"parameters": " ({:,})", "state_bytes": " ({:,} B)"}
_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclasses.dataclass(frozen=True)
class Results:
    """What a folder holds.

    Attributes:
      runs: a row for each run.
      rows: a row for each run and test difficulty; this is `results.csv`.
      curves: a row for each run and validation.
      unfinished: how many runs have no result yet.
      definitions: by cell, its task, model and recipe.
    """

    runs: pd.DataFrame
    rows: pd.DataFrame
    curves: pd.DataFrame
    unfinished: int
    definitions: dict[str, Record]

    @classmethod
    def read(cls, folder: SweepFolder) -> Self:
        runs, tests, points, unfinished = [], [], [], 0
        cells = folder.cells() if folder.exists else []
        for cell in cells:
            results = {x: folder.result(cell["id"], x) for x in folder.run_ids(cell["id"])}
            done = {run_id: result for run_id, result in results.items() if result}
            unfinished += len(results) - len(done)
            for run_id in sorted(done, key=lambda x: [done[x][key] for key in [*SETTING, "seed"]]):
                result, key = done[run_id], {"run": f"{cell['id']}/{run_id}"}
                runs.append(_run_row(cell, result) | key)
                tests += [row | key for row in _test_rows(cell, result)]
                points += [point | key for point in result.get("curve", [])]
        if not runs:
            damaged = "".join(f" {describe_damage(x)}" for x in sorted(folder.damaged_paths))
            raise ConfigError(f"{folder.path} holds no finished run of a sweep.{damaged}")

        table = pd.DataFrame(runs)
        table["selected"] = selection.select_runs(table, SETTING)
        rows = table.merge(pd.DataFrame(tests), on="run")
        rows["accuracy_low"], rows["accuracy_high"] = wilson(rows.accuracy, rows.test_examples)
        curves = pd.DataFrame(points, columns=["run", "step", "stage", "loss", "accuracy"])
        return cls(table, rows, curves, unfinished, {x["id"]: x["definition"] for x in cells})

    @property
    def names(self) -> pd.Series:
        """By cell: the model's name, with its size if the name covers several."""
        cells = self.runs.drop_duplicates("cell").set_index("cell")
        names = cells.model
        for column in self.varied_sizes:
            several = cells.groupby(["task", "model"])[column].transform("nunique") > 1
            names = names.mask(several, names + cells[column].map(_SIZES[column].format))
        return names

    @property
    def varied_sizes(self) -> list[str]:
        """The measures of size that a name covers several of. State counts at equal parameters."""
        varied, keys = [], ["task", "model"]
        for column in _SIZES:
            varied += [column] * int(self.runs.groupby(keys)[column].nunique().max() > 1)
            keys.append(column)
        return varied

    @property
    def hardest(self) -> pd.DataFrame:
        """The selected runs' rows at each task's hardest test."""
        rows = self.rows[self.rows.selected]
        return rows[rows.difficulty == rows.groupby("task").difficulty.transform("max")]

    def summary(self) -> pd.DataFrame:
        """For each task, model and size: the selected setting at the hardest test."""
        lines, hardest, names = [], self.hardest, self.names
        for cell, runs in self.runs.groupby("cell", sort=False):
            rows = hardest[hardest.cell == cell]
            # Seeds that share a test set count each of its examples once.
            example_count = rows.groupby("test_set").test_examples.max().sum()
            low, high = wilson(rows.accuracy.mean(), example_count)
            lines.append(
                rows.iloc[0].to_dict()
                | {
                    "name": names[cell],
                    "accuracy": rows.accuracy.mean(),
                    "accuracy_low": low,
                    "accuracy_high": high,
                    "by_seed": dict(zip(rows.seed, rows.accuracy, strict=True)),
                    "bits": rows.bits_per_byte.dropna().tolist() if "bits_per_byte" in rows else [],
                    "solved": int((rows.accuracy >= SOLVED_ACCURACY).sum()),
                    "notes": _notes(runs, rows.learning_rate.iloc[0]),
                }
            )
        return pd.DataFrame(lines)


def describe_damage(path: epath.Path) -> str:
    return f"{path} is damaged, and is left out. Run the sweep again to restore it."


def matching(runs: pd.DataFrame, **wanted: object) -> pd.DataFrame:
    for column, value in wanted.items():
        if column not in runs:
            raise unknown("column", column, runs)
        if value is not None:
            if value not in set(runs[column]):
                raise unknown(column, value, set(runs[column]))
            runs = runs[runs[column] == value]
    return runs


def wilson(accuracy: pd.Series | float, count: pd.Series | int) -> tuple[np.ndarray, np.ndarray]:
    """The 95% score interval of a proportion."""
    pull = _Z**2 / count
    centre = (accuracy + pull / 2) / (1 + pull)
    radius = np.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4) / (1 + pull)
    return np.clip(centre - radius, 0, 1), np.clip(centre + radius, 0, 1)


def _run_row(cell: Record, result: Record) -> Record:
    curve, kernel = result.get("curve"), result.get("kernel", {})
    return {
        **{key: cell[key] for key in ("task", "model", "label", "parameters", "state_bytes")},
        **{key: result[key] for key in ("seed", *SETTING, "status", "resumed_from")},
        "steps": curve[-1]["step"] if curve else 0,
        "validation_accuracy": result.get("validation_accuracy", 0.0),
        "validation_loss": np.inf if result["status"] != "ok" else result["validation_loss"],
        "validation_score": _validation_score(cell, result),
        "width": cell["definition"]["model"]["width"],
        "kernel": kernel.get("implementation") or "",
        "kernel_reason": kernel.get("reason", ""),
        "device": result["device"],
        "error": result.get("error", ""),
        "cell": cell["id"],
    }


def _validation_score(cell: Record, result: Record) -> float:
    """What selection maximises: the accuracy, or on text the bits per byte, negated."""
    if "baseline_bits_per_byte" in cell["levels"][0]:
        return -result.get("validation_bits_per_byte", np.inf)
    return result.get("validation_accuracy", 0.0)


def _test_rows(cell: Record, result: Record) -> list[Record]:
    """A run that failed has no tests, and scores zero."""
    task, untested = cell["definition"]["task"], {"accuracy": 0.0, "overlap": np.nan}
    defaults = {"test_examples": cell["definition"]["train"]["test_examples"]}
    reads_files = "rows" in task or "tokens" in task
    if reads_files and "tests" not in result:
        defaults["test_examples"] = 1  # The file's count is unknown; one gives the widest interval.
    overrides = {}
    if "baseline_bits_per_byte" in cell["levels"][0]:
        defaults["bits_per_byte"] = np.inf  # Unless the run has a score.
        if not result.get("excludes_held_out_text"):
            overrides["overlap"] = np.nan  # It was measured only for rows at equal offsets.
    tests = result.get("tests", [untested] * len(cell["levels"]))
    test_sets = result.get("test_set_digests", [f"seed {result['seed']}"] * len(tests))
    return [
        defaults | level | test | overrides | {"test_set": "files" if reads_files else test_set}
        for level, test, test_set in zip(cell["levels"], tests, test_sets, strict=True)
    ]


def _notes(runs: pd.DataFrame, best_rate: float) -> list[str]:
    rates, notes = runs.learning_rate, []
    if rates.nunique() > 1 and best_rate in (rates.min(), rates.max()):
        notes.append(
            f"best rate is the grid's {'lowest' if best_rate == rates.min() else 'highest'}"
        )
    if runs.groupby(SETTING).seed.agg(frozenset).nunique() > 1:
        notes.append("settings have unequal seeds, and are compared on those that they share")
    for status in ("diverged", "failed"):
        if count := (runs.status == status).sum():
            notes.append(f"{count} of {len(runs)} runs {status}")
    return notes
