"""Predicting a table: the rows that have a y are the context of their series, and every row is a target."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from ..checks import check_minimum
from ..models import NeuralProcess, Prediction
from ..models.linear_prediction import LinearPrediction
from ..ranges import SIZE_FACTOR, Extrapolation
from ..seeding import derive_seed, use_seed
from .io.formats import check_row_count
from .io.writing import move_index_to_columns
from .sampling import MAX_POINTS
from .schema import get_table_schema
from .shared_design import iterate_shared_predictions
from .support import OutputSupport
from .table import Table, TableSource, pad_indices
from .training_range import find_rows_outside, find_unsupported_rows
from .truncation import MATCHED_LEVELS
lazy from .grid import Grid, add_grid_rows
lazy from .io.cells import replace_cells

RANGE_FLAG_COLUMN = "outside_training_range"
#: The most rows, padding included, that are predicted at once; that are sampled at once; and that are the contexts of
#: one batch of leave-one-out tasks.
_PREDICTION_ROWS = 2**12
_SAMPLING_ROWS = 2**9
_LEAVE_ONE_OUT_ROWS = 2**14


def predict_table(
    net: NeuralProcess,
    table: TableSource,
    level: float = 0.9,
    grid: Grid | None = None,
    *,
    decimal: str | None = None,
    day_first: bool | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A DataFrame of the rows of `table` (a DataFrame or a file) in their order, with predictions added.

    Each y gains `<y>_mean`, `<y>_std` and the ends of the central interval of mass `level` (`<y>_q05` and `<y>_q95`),
    for a new measurement and in its own units. An observed y also gets `<y>_log_density`, given its series' other
    rows. `grid` adds rows to each series: at these x, or at this many across the training range.

    `outside_training_range` marks rows beyond the training x, and series with a y far beyond the training y. With
    another network than the default it also marks rows unlike any in training, whose predictions stay empty.

    >>> frame = pandas.DataFrame({"id": [1, 1, 2, 2, 3, 3], "day": [0, 7] * 3, "kg": [20, 25, 22, 29, 21, 24]})
    >>> _ = pnp.fit(net := pnp.LinearNP(1, 1), pnp.data.TableTasks(frame, "id", "day", "kg"), progress=False)
    >>> pnp.predict_table(net, frame, level=0.8).filter(like="_q").columns.tolist()
    ['kg_q10', 'kg_q90']
    >>> len(pnp.sample_table(net, frame, 10, grid=[3]))
    90
    """
    if not 0 < level < 1:
        raise ValueError(f"level is {level}; expected a probability strictly between 0 and 1, such as 0.9")
    query = TableQuery(net, table, grid, decimal, day_first, seed)
    data = query.table
    interval_levels = [round((1 - level) / 2, 12), round((1 + level) / 2, 12)]
    suffixes = ["mean", "std", *map(_name_quantile, interval_levels), "log_density"]
    added_names = [f"{name}_{suffix}" for name in data.columns.y for suffix in suffixes]
    query.check_names_are_free(*added_names, RANGE_FLAG_COLUMN)

    levels = list(dict.fromkeys([*interval_levels, *query.support.matched_levels]))
    mean, stddev, log_density = np.full((3, *data.y.shape), np.nan)
    quantiles = np.full((len(levels), *data.y.shape), np.nan)
    with torch.no_grad():
        is_pending = np.ones(len(data.ids), bool)
        for shared in iterate_shared_predictions(net, data, levels) if query.uses_whole_contexts else ():
            is_pending[shared.series] = False
            mean[shared.rows] = shared.mean
            stddev[shared.rows] = shared.stddev
            quantiles[:, shared.rows] = shared.quantiles
            log_density[shared.rows] = shared.log_density
        for group in query.iterate_groups(np.flatnonzero(is_pending), _PREDICTION_ROWS):
            prediction = query.predict(group)
            rows = group.rows[group.mask]
            mean[rows] = _to_numpy(prediction.mean)[group.mask]
            stddev[rows] = _to_numpy(prediction.stddev)[group.mask]
            quantiles[:, rows] = _to_numpy(prediction.quantile(levels))[:, group.mask]
            log_density[group.rows[group.context_mask]] = query.compute_log_densities(group, prediction)
    matched = quantiles[[levels.index(value) for value in query.support.matched_levels]]
    mean, stddev = query.support.adjust_moments(mean, stddev, matched)
    low, high = query.support.constrain(quantiles[:2], matched, is_observation=True)

    results = np.stack([mean, stddev, low, high, log_density], axis=-1).reshape(len(mean), -1)
    results[query.is_unsupported] = np.nan
    added = dict(zip(added_names, data.unsort(results).T, strict=True))
    return data.frame.assign(**added, **{RANGE_FLAG_COLUMN: data.unsort(query.is_flagged)})


def sample_table(
    net: NeuralProcess,
    table: TableSource,
    n: int,
    noise: bool = True,
    *,
    grid: Grid | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Whole curves in long form: the table's rows `n` times, with a `draw` column and samples in its empty y.

    Each draw of a series is one function, with new measurement noise unless `noise` is off. Observed values stay as
    they are. The other options, and `outside_training_range`, are those of `predict_table`.
    """
    check_minimum(1, n=n)
    if not net.latent_dim:
        raise ValueError(f"{type(net).__name__} predicts each row alone; whole curves expect a network with a latent")
    query = TableQuery(net, table, grid, decimal, day_first, seed)
    data = query.table
    query.check_names_are_free("draw", RANGE_FLAG_COLUMN)
    row_count = len(data.y)
    check_row_count(n * row_count)

    samples = np.full((n, *data.y.shape), np.nan)
    matched = np.full((len(query.support.matched_levels), *data.y.shape), np.nan)
    with use_seed(derive_seed("sample_table", seed), net.device), torch.no_grad():
        for group in query.iterate_groups(np.arange(len(data.ids)), _SAMPLING_ROWS):
            prediction = query.predict(group)
            samples[:, group.rows[group.mask]] = _to_numpy(prediction.sample(n, noise))[:, group.mask]
            if len(matched):
                matched[:, group.rows[group.mask]] = _to_numpy(prediction.quantile(MATCHED_LEVELS))[:, group.mask]
    samples = query.support.constrain(samples, matched, is_observation=noise)
    samples[:, query.is_unsupported] = np.nan

    frame = move_index_to_columns(data.frame.assign(**{RANGE_FLAG_COLUMN: data.unsort(query.is_flagged)}))
    frame = frame.iloc[np.tile(np.arange(row_count), n)].reset_index(drop=True)
    for output, name in enumerate(data.columns.y):
        is_missing = np.tile(data.unsort(np.isnan(data.y[:, output])), n)
        values = data.unsort(samples[..., output].T).T.ravel()[is_missing]
        label = data.labels[name]
        frame[label] = replace_cells(frame[label], is_missing, values, data.get_decimal(name))
    return frame.assign(draw=np.arange(n).repeat(row_count))


class SeriesGroup(NamedTuple):
    """Series that are predicted together: their padded rows, and two masks. Each is `[series, rows]`."""

    rows: np.ndarray
    mask: np.ndarray
    context_mask: np.ndarray


class TableQuery:
    """A table that a network is to predict. Its masks are over the table's sorted rows."""

    def __init__(
        self,
        net: NeuralProcess,
        source: TableSource,
        grid: Grid | None,
        decimal: str | None,
        day_first: bool | None,
        seed: int,
    ) -> None:
        schema = get_table_schema(net)
        assert net.ranges is not None
        self.net = net
        self.seed = seed
        self.table = Table(source, schema.columns, decimal, day_first)
        self.support = OutputSupport(net, self.table)
        if grid is not None:
            self.table = add_grid_rows(self.table, grid, (net.ranges.x[0][0], net.ranges.x[1][0]))
            self.support = OutputSupport(net, self.table)
        table = self.table
        self.is_context = table.is_observed.copy()
        self.is_unsupported = np.zeros(len(table.y), bool)
        self.uses_whole_contexts = Extrapolation.GAPS in net.supported_extrapolation
        if not self.uses_whole_contexts:
            self._thin_long_contexts(SIZE_FACTOR * MAX_POINTS)
            if schema.x_gaps is not None:
                self.is_unsupported = find_unsupported_rows(table, net.ranges, schema.x_gaps)
        is_thinned = table.spread_over_series(self.is_context != table.is_observed)
        self.is_flagged = find_rows_outside(table, net.ranges) | self.is_unsupported | is_thinned

    def check_names_are_free(self, *names: str) -> None:
        for name in names:
            if name in self.table.frame.columns:
                raise ValueError(f"the table already has a column {name!r}; expected that name to be free")

    def iterate_groups(self, all_series: np.ndarray, max_rows: int) -> Iterator[SeriesGroup]:
        """Series of similar length together, so that one long series does not pad the rest."""
        offsets = self.table.row_offsets
        lengths = np.diff(offsets)
        remaining = all_series[np.argsort(-lengths[all_series], kind="stable")]
        while len(remaining):
            longest = lengths[remaining[0]]
            series, remaining = np.split(remaining, [max(1, max_rows // longest)])
            mask = np.arange(longest) < lengths[series, None]
            rows = np.where(mask, offsets[series, None] + np.arange(longest), 0)
            yield SeriesGroup(rows, mask, mask & self.is_context[rows])

    def predict(self, group: SeriesGroup) -> Prediction:
        order = np.argsort(~group.context_mask, axis=1, kind="stable")[:, : group.context_mask.sum(1).max()]
        context_rows, context_mask = (
            np.take_along_axis(values, order, 1) for values in (group.rows, group.context_mask)
        )
        return self._predict_rows(context_rows, context_mask, group.rows, group.mask)

    def compute_log_densities(self, group: SeriesGroup, prediction: Prediction) -> np.ndarray:
        """The leave-one-out log density of each output of each context row: `[rows, y_dim]`."""
        sizes = group.context_mask.sum(1)
        if isinstance(prediction, LinearPrediction) and sizes.any():
            return _to_numpy(prediction.context_log_prob())[np.arange(sizes.max()) < sizes[:, None]]
        series_contexts = [rows[mask] for rows, mask in zip(group.rows, group.context_mask, strict=True)]
        contexts = [np.delete(rows, index) for rows in series_contexts for index in range(len(rows))]
        targets = group.rows[group.context_mask][:, None]
        y = self.table.y[targets]
        log_densities = np.empty((len(targets), self.net.y_dim))
        batch_size = max(1, _LEAVE_ONE_OUT_ROWS // max(1, sizes.max()))
        for start in range(0, len(targets), batch_size):
            tasks = slice(start, start + batch_size)
            target_mask = np.ones(targets[tasks].shape, bool)
            left_out = self._predict_rows(*pad_indices(contexts[tasks]), targets[tasks], target_mask)
            for output, is_output in enumerate(np.eye(self.net.y_dim, dtype=bool)):
                log_densities[tasks, output] = _to_numpy(left_out.log_prob(np.where(is_output, y[tasks], np.nan)))
        return np.where(np.isnan(y[:, 0]), np.nan, log_densities)

    def _predict_rows(
        self, context_rows: np.ndarray, context_mask: np.ndarray, target_rows: np.ndarray, target_mask: np.ndarray
    ) -> Prediction:
        table = self.table
        return self.net.predict(
            table.inputs[context_rows],
            table.y[context_rows],
            table.inputs[target_rows],
            seed=self.seed,
            context_mask=torch.from_numpy(context_mask),
            target_mask=torch.from_numpy(target_mask),
            extrapolate=True,
        )

    def _thin_long_contexts(self, max_size: int) -> None:
        offsets = self.table.observed_offsets
        for series in np.flatnonzero(np.diff(offsets) > max_size):
            rows = self.table.observed_rows[offsets[series] : offsets[series + 1]]
            self.is_context[rows] = False
            self.is_context[rows[np.linspace(0, len(rows) - 1, max_size).round().astype(int)]] = True


def _name_quantile(level: float) -> str:
    """0.05 is "q05", and 0.975 is "q975"."""
    return "q" + f"{level:.10f}".removeprefix("0.").rstrip("0").ljust(2, "0")


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.numpy(force=True)
