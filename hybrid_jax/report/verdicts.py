"""What the theory predicts of each cell, to stand beside what was measured."""

import pandas as pd

from hybrid_jax import theory
from hybrid_jax.report.results import Results
from hybrid_jax.sweep import stored
from hybrid_jax.sweep.folder import Record
from hybrid_jax.theory.bounds import AS_INPUTS_GROW

_UNCOVERED = theory.Prediction("unknown", reasons=("No theorem here covers this task or mixer.",))


def with_predictions(results: Results) -> pd.DataFrame:
    """The summary, with a `prediction` for each line, and a note where its score is at odds."""
    summary, definitions = results.summary(), results.definitions
    predictions = [_prediction(cell, definitions[cell]) for cell in summary.cell]
    trained = set(results.runs[results.runs.status != "failed"].cell)
    for line, prediction in zip(summary.itertuples(), predictions, strict=True):
        if definitions[line.cell]["train"].get("start") == "construction":
            line.notes.append("started from the construction")
        if prediction.verdict == "expressible" and not line.solved and line.cell in trained:
            line.notes.insert(0, "expressible but not learned")
        if prediction.verdict == "not expressible" and line.solved:
            where = "longer" if prediction.scope == AS_INPUTS_GROW else "rare"
            line.notes.append(f"solved here, and bound to fail on {where} inputs")
    return summary.assign(prediction=predictions)


def _prediction(cell_id: str, definition: Record) -> theory.Prediction:
    cell = stored.cell_of(cell_id, definition)
    return theory.predict(cell.task, cell.model) if cell else _UNCOVERED
