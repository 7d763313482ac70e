"""Further rows for each series, at a grid of x."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ..checks import check_minimum
from .io import cells
from .io.formats import check_row_count
from .io.parsing import ColumnParser, ParseOptions
from .io.writing import move_index_to_columns
from .table import Table, convert_to_local_time, parse_input

#: Values of x, or how many to spread over the training range.
type Grid = int | Sequence[Any] | np.ndarray | pd.Index | pd.Series

#: Two x are the same if they differ by less than this fraction of their size: a few units of float64 rounding.
_RELATIVE_TOLERANCE = 1e-15


def add_grid_rows(table: Table, grid: Grid, training_range: tuple[float, float]) -> Table:
    """`table` followed by a row without y at each x of `grid` that a series lacks.

    The new x have the type of the user's column, so a column of days or periods gains only whole ones.
    """
    _check_grid_applies(table)
    grid_x = _make_grid(table, grid, training_range)
    series = np.arange(len(table.ids)).repeat(grid_x.shape[1])
    x_cells = _make_x_cells(table, series, grid_x.ravel())
    x = _parse_x(table, x_cells, table.parse_options._replace(decimal=table.get_decimal(table.columns.x[0])))

    is_new = ~pd.MultiIndex.from_arrays([series, x]).duplicated()
    previous_rows = _find_previous_rows(table, series, x)
    next_rows = np.minimum(previous_rows + 1, table.row_offsets[series + 1] - 1)
    for rows in (previous_rows, next_rows):
        is_new &= ~np.isclose(table.x[rows, 0], x, rtol=_RELATIVE_TOLERANCE, atol=0)
    if table.columns.origin == "first":  # An earlier row would move the origin.
        is_new &= x > table.x[table.row_offsets[series], 0]

    frame = _append_rows(table, table.order[previous_rows[is_new]], x_cells[is_new])
    options = table.parse_options
    return Table(frame, table.columns, options.decimal or options.table_decimal, options.day_first)


def _check_grid_applies(table: Table) -> None:
    columns = table.columns
    if len(columns.x) > 1:
        raise ValueError(f"the model has the inputs {columns.x}; a grid expects one")
    if columns.time_varying or table.has_varying_covariates:
        raise ValueError(
            f"the covariates {list(columns.time_varying or columns.covariates)} vary within a series, so a grid has "
            "no values for them; expected rows that give the covariates and leave y empty"
        )


def _make_grid(table: Table, grid: Grid, training_range: tuple[float, float]) -> np.ndarray:
    """The x of the grid for each series: `[series, points]`."""
    series_count = len(table.ids)
    if isinstance(grid, Integral):
        check_minimum(2, grid=int(grid))
        check_row_count(series_count * int(grid))
        origins = np.zeros(series_count)
        if table.columns.origin == "first":
            origins = table.x[table.row_offsets[:-1], 0]
        return origins[:, None] + np.linspace(*training_range, int(grid))
    values = pd.Series(grid, name="grid")
    if values.empty:
        raise ValueError("grid is empty; expected values of x, or their number")
    options = ParseOptions(table.parse_options.decimal, table.parse_options.day_first)
    points = np.unique(_parse_x(table, values, options))
    check_row_count(series_count * len(points))
    return np.tile(points, (series_count, 1))


def _parse_x(table: Table, column: pd.Series, options: ParseOptions) -> np.ndarray:
    assert table.columns.x_types is not None and table.columns.time_zones is not None
    parser = ColumnParser(column)
    values, _ = parse_input(parser, options, table.columns.x_types[0])
    if parser.value_type != "date":
        return values
    return convert_to_local_time(parser, values, parser.parse_utc_offsets(), table.columns.time_zones[0])


def _make_x_cells(table: Table, series: np.ndarray, x: np.ndarray) -> pd.Series:
    assert table.columns.x_types is not None and table.columns.time_zones is not None
    name = table.columns.x[0]
    column = table.frame[table.labels[name]]
    if table.columns.x_types[0] == "number":
        return cells.make_number_cells(x, column, table.get_decimal(name))
    if table.columns.x_types[0] == "time":
        return cells.make_duration_cells(x, column)
    utc_offsets = table.parsers[name].parse_utc_offsets()[table.order[_find_previous_rows(table, series, x)]]
    return cells.make_date_cells(x, column, table.columns.time_zones[0], utc_offsets)


def _find_previous_rows(table: Table, series: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The last row of each series at or before x, or else its first row."""
    # NumPy orders complex numbers lexicographically.
    rows = np.searchsorted(table.series_index + 1j * table.x[:, 0], series + 1j * x, "right") - 1
    return np.maximum(rows, table.row_offsets[series])


def _append_rows(table: Table, source_rows: np.ndarray, x_cells: pd.Series) -> pd.DataFrame:
    """The new rows copy their task and covariates from `source_rows`, and are missing in the other columns."""
    frame = move_index_to_columns(table.frame)
    copied_labels = [table.labels[name] for name in (*table.columns.task_columns, *table.columns.covariates)]
    copied_rows = np.concatenate([np.arange(len(frame)), source_rows])
    columns = []
    for label, column in frame.items():
        if label in copied_labels:
            columns.append(column.iloc[copied_rows].reset_index(drop=True))
        elif label == table.labels[table.columns.x[0]]:
            columns.append(cells.append_cells(column, x_cells))
        else:
            columns.append(cells.append_missing_cells(column, len(source_rows)))
    return pd.concat(columns, axis=1).set_axis(frame.columns, axis=1)
