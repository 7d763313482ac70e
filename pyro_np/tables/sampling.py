"""Splitting a table's series, and a series' rows. Checkpoints depend on these random streams."""

import numpy as np

from .table import Table

#: The most rows of one series in the context of a sampled task, and among its targets.
MAX_POINTS = 128
#: A held-out split has at least this many series, if that is at most a quarter of them.
_MIN_HELD_OUT_SERIES = 3
_FORECAST_PROBABILITY = 0.3
_EMPTY_CONTEXT_PROBABILITY = 0.03
#: The probability that a forecast's context is as long as possible.
_FULL_HISTORY_PROBABILITY = 0.5


def split_series(table: Table, validation_fraction: float, test_fraction: float) -> dict[str, np.ndarray]:
    """The series that have some y, by split. Every category of a covariate keeps a series in training."""
    series = np.random.default_rng(0).permutation(np.flatnonzero(np.diff(table.observed_offsets) > 0))
    minimum = max(min(_MIN_HELD_OUT_SERIES, len(series) // 4), 1)
    sizes = [
        round(max(fraction * len(series), minimum)) if fraction else 0
        for fraction in (test_fraction, validation_fraction)
    ]
    test, validation, train = np.split(series, np.cumsum(sizes))
    for values in table.covariates[table.observed_rows].T:
        distinct = np.unique(values)
        for value in distinct if len(distinct) == 2 else ():
            holders = table.series_index[table.observed_rows[values == value]]
            if not np.isin(holders, train).any():
                train = np.append(train, holders[0])
    held_out = {"test": test, "validation": validation}
    # A split that this would empty keeps its series, and the model then knows only the prior of that category.
    remaining = {name: split[~np.isin(split, train)] for name, split in held_out.items()}
    held_out |= {name: split for name, split in remaining.items() if len(split)}
    return held_out | {"train": train[~np.isin(train, np.concatenate(list(held_out.values())))]}


def sample_context_and_targets(table: Table, series: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows of one gap-filling or forecasting task. The size of its context is about log-uniform."""
    rows = table.observed_rows[table.observed_offsets[series] : table.observed_offsets[series + 1]]
    is_forecast = len(rows) > 1 and rng.random() < _FORECAST_PROBABILITY
    history_length = int(rng.integers(1, len(rows))) if is_forecast else len(rows)
    max_context_size = min(history_length if is_forecast else history_length - 1, MAX_POINTS)
    context_size = 0
    if max_context_size:
        context_size = int((max_context_size + 1) ** rng.random())
        if rng.random() <= _EMPTY_CONTEXT_PROBABILITY:
            context_size = 0
    if is_forecast and rng.random() < _FULL_HISTORY_PROBABILITY:
        context_size = max_context_size
    history = rng.choice(history_length, min(history_length, context_size + MAX_POINTS), replace=False)
    if not is_forecast:
        return rows[history[:context_size]], rows[history[context_size:]]
    future_length = len(rows) - history_length
    future = history_length + rng.choice(future_length, min(future_length, MAX_POINTS), replace=False)
    return rows[history[:context_size]], rows[future]
