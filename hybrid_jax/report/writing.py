"""Writes `results.csv` and `report.html`, and prints the closing table."""

import base64
import importlib.resources

import jinja2
import pandas as pd
from etils import epath
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hybrid_jax.report import plots, verdicts
from hybrid_jax.report.results import MOST_SEEDS_SHOWN, SOLVED_ACCURACY, Results, describe_damage
from hybrid_jax.storage import write_atomically
from hybrid_jax.sweep.folder import SweepFolder

_LEADING_COLUMNS = ["task", "model", "seed", "learning_rate", "difficulty", "accuracy", "baseline"]
_INTERNAL_COLUMNS = ["cell", "kernel_reason", "validation_score", "test_set"]


def write_report(workdir: epath.PathLike, console: Console | None = None) -> Results:
    """Reports every finished run in `workdir`."""
    folder = SweepFolder(workdir)
    results = Results.read(folder)
    summary = verdicts.with_predictions(results)
    figures = [plots.accuracy_against(results.hardest, x) for x in results.varied_sizes]
    if not figures or results.rows.groupby("task").difficulty.nunique().max() > 1:
        figures.insert(0, plots.accuracy(results))
    by_cell = {line.cell: line.prediction.verdict for line in summary.itertuples()}
    rows = results.rows.assign(prediction=results.rows.cell.map(by_cell))
    write_atomically(folder.path / "results.csv", _results_csv(rows).encode())
    write_atomically(folder.path / "accuracy.png", figures[0])
    write_atomically(folder.path / "report.html", _html(results, summary, figures).encode())

    console = console or Console()
    for task, lines in summary.groupby("task", sort=False):
        console.print(_closing_table(task, lines))
    if results.unfinished:
        console.print(f"{results.unfinished} runs have not finished, and are not in the report.")
    for path in sorted(folder.damaged_paths):
        console.print(Text(describe_damage(path)), soft_wrap=True)
    console.print(Text(f"Report: {folder.path / 'report.html'}"), soft_wrap=True)
    return results


def _results_csv(rows: pd.DataFrame) -> str:
    rest = rows.columns.drop([*_LEADING_COLUMNS, *_INTERNAL_COLUMNS])
    return as_csv(rows[[*_LEADING_COLUMNS, *rest]])


def as_csv(table: pd.DataFrame) -> str:
    # A spreadsheet would run text that starts like a formula.
    return table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(index=False)


def _html(results: Results, summary: pd.DataFrame, figures: list[bytes]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    source = importlib.resources.files(__package__).joinpath("report.html.jinja")
    runs, rows = results.runs, results.rows
    overlap = rows[rows.selected].groupby(["task", "difficulty"], sort=False).overlap.max()
    unmeasured = rows[rows.selected & rows.overlap.isna() & (rows.status == "ok")].task.unique()
    excluded = rows.get("excluded_training_text", pd.Series(0.0, rows.index))
    excluded = excluded[rows.overlap.notna()].groupby(rows.task, sort=False).max()
    kernels = runs[runs.kernel != ""].groupby(["device", "kernel", "kernel_reason"]).size()
    return environment.from_string(source.read_text("utf-8")).render(
        runs=runs,
        summary=summary,
        unfinished=results.unfinished,
        problems=runs[runs.status != "ok"],
        overlap=overlap[overlap > 0],
        unmeasured=list(unmeasured),
        excluded=excluded[excluded > 0],
        kernels=kernels,
        most_seeds=MOST_SEEDS_SHOWN,
        solved_accuracy=SOLVED_ACCURACY,
        accuracy=figures,
        curves=[
            plots.learning_curves(results, "accuracy", "validation accuracy at the stage"),
            plots.learning_curves(results, "stage", "curriculum stage"),
            plots.learning_curves(results, "loss", "training loss"),
        ],
        sensitivity=plots.rate_sensitivity(results),
    )


def _closing_table(task: str, lines: pd.DataFrame) -> Table:
    first = lines.iloc[0]
    shortcut = f"{first.baseline_bits_per_byte:.3f} bits" if first.bits else f"{first.baseline:.2f}"
    title = f"{task} at difficulty {first.difficulty} (best shortcut {shortcut})"
    notes = [f"{line.name}: {note}" for line in lines.itertuples() for note in line.notes]
    # Under the table, because another column would fold the names on a narrow terminal.
    by_verdict = lines.name.groupby(lines.prediction.map(lambda x: x.headline), sort=False)
    notes = [
        f"{verdict}: {', '.join(x)}" for verdict, x in by_verdict if verdict != "unknown"
    ] + notes
    table = Table(
        title=Text(title, "bold"),
        caption=Text("\n".join(notes)) if notes else None,
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
        title_justify="left",
        caption_justify="left",
    )
    table.add_column("model", overflow="fold")
    measures = ("bits per byte", "seeds' range") if first.bits else ("95% interval", "solved")
    for column in ("params", "rate", "accuracy", *measures):
        table.add_column(column, justify="right", no_wrap=True)
    for line in lines.itertuples():
        scores = (
            f"{line.accuracy_low:.3f}–{line.accuracy_high:.3f}",
            f"{line.solved}/{len(line.by_seed)}",
        )
        if bits := line.bits:
            scores = f"{sum(bits) / len(bits):.3f}", f"{min(bits):.3f}–{max(bits):.3f}"
        table.add_row(
            Text(line.name),
            f"{line.parameters:,}",
            f"{line.learning_rate:g}",
            f"{line.accuracy:.3f}",
            *scores,
        )
    return table
