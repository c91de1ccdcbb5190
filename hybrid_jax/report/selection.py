"""Selects each cell's optimiser setting on validation scores."""

import numpy as np
import pandas as pd

_WORST_COST = 1e30  # In place of infinity, which a sum with weights of zero would turn into NaN.


def select_runs(runs: pd.DataFrame, setting_columns: list[str]) -> pd.Series:
    """Returns a mask that is true for the runs of each cell's best setting.

    Each pair of settings is compared on the seeds that both have: the higher mean score wins, and
    then the lower loss. The setting with the fewest defeats is selected. If all settings have the
    same seeds, it is the one with the best mean.
    """
    is_selected = pd.Series(False, runs.index)
    for _, cell_runs in runs.groupby("cell"):
        indexed = cell_runs.set_index([*setting_columns, "seed"]).sort_index()
        costs = -indexed.validation_score, indexed.validation_loss
        tables = [x.astype(float).clip(upper=_WORST_COST).unstack("seed") for x in costs]
        by_score, by_loss = (_compare_pairs(table.to_numpy()) for table in tables)
        defeat_counts = (np.where(by_score, by_score, by_loss) > 0).sum(axis=1)
        means = [table.mean(axis=1) for table in tables]
        best = tables[0].index[np.lexsort([means[1], means[0], defeat_counts])[0]]
        is_selected[cell_runs.index] = cell_runs.set_index(setting_columns).index.isin([best])
    return is_selected


def _compare_pairs(costs: np.ndarray) -> np.ndarray:
    """Returns `[i, j]`: the sign of row i's mean minus row j's, on the columns that both have.

    A missing cost is NaN. Rows that share no column are compared on their own means.
    """
    is_present = ~np.isnan(costs)
    sums = np.einsum("is,js->ij", np.nan_to_num(costs), is_present)
    means = np.nanmean(costs, axis=1)
    return np.sign(np.where(is_present @ is_present.T, sums - sums.T, means[:, None] - means))
