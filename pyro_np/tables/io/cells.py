"""The inverse of parsing: new cells in the type of a user's column, whose own cells stay as they are."""

import datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from . import dates, time_zones
from .numbers import is_exact_integer
from .parsing import factorize_cells


def make_number_cells(values: np.ndarray, column: pd.Series, decimal: str = ".") -> pd.Series:
    """`values` in the dtype of `column`, or as floats if that dtype cannot hold them."""
    example = _get_example(column)
    is_missing = np.isnan(values)
    is_whole = bool((is_exact_integer(values) | is_missing).all())
    cells = pd.Series(values).astype("Int64" if is_whole else float)
    if isinstance(example, str):
        cells = cells.astype("str").str.replace(".", decimal)
    elif isinstance(example, Decimal):
        return pd.Series([None if np.isnan(value) else Decimal(str(value)) for value in values], dtype=object)
    elif isinstance(example, pd.Period):
        cells = pd.Series([pd.Period(year=int(value), freq=example.freq) for value in values])
    elif column.dtype.kind in "iub":
        lowest, highest = (0, 1) if column.dtype.kind == "b" else _get_integer_range(column)
        is_numpy = isinstance(column.dtype, np.dtype)
        if not is_whole or ((values < lowest) | (values > highest)).any() or (is_numpy and is_missing.any()):
            return cells
    return _cast_like(cells, column)


def make_duration_cells(days: np.ndarray, column: pd.Series) -> pd.Series:
    example = _get_example(column)
    durations = dates.to_durations(days).round("ms")
    if isinstance(example, str):
        cells = pd.Series([str(duration).removeprefix("0 days ") for duration in durations])
    elif isinstance(example, datetime.time):
        cells = pd.Series((pd.Timestamp(0) + durations).time)
    else:
        cells = pd.Series(durations.as_unit(getattr(example, "unit", "us")))
    return _cast_like(cells, column)


def make_date_cells(
    days: np.ndarray, column: pd.Series, time_zone: time_zones.TimeZone, utc_offsets: np.ndarray
) -> pd.Series:
    """Cells for wall-clock `days` in `time_zone`, truncated to the resolution of the column's type.

    `utc_offsets` has the offset of the row before each cell, which stands in for a zone without a name.
    """
    example = _get_example(column)
    wall_clock = dates.to_timestamps(days).round("ms")
    if isinstance(example, pd.Period):
        cells = pd.Series(wall_clock.to_period(example.freq))
    elif isinstance(example, datetime.datetime | np.datetime64):
        timestamps = pd.Series(wall_clock.as_unit(getattr(example, "unit", "us")))
        cells = timestamps if np.isnan(utc_offsets).all() else _localize(timestamps, column, time_zone, utc_offsets)
    elif isinstance(example, datetime.date):
        cells = pd.Series(wall_clock.date)
    elif not isinstance(example, str) or example.strip().isdigit():
        pattern = "%Y" if float(example) < 10_000 else "%Y%m%d"
        return make_number_cells(wall_clock.strftime(pattern).to_numpy(float), column)
    elif np.isnan(utc_offsets).all():
        cells = pd.Series(wall_clock.astype("str"))
    else:
        cells = _localize(pd.Series(wall_clock), column, time_zone, utc_offsets).map(str)
    return _cast_like(cells, column)


def append_cells(column: pd.Series, cells: pd.Series) -> pd.Series:
    """`column` followed by `cells`, with a default index."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        new_categories = pd.Index(cells.dropna().unique()).difference(column.cat.categories)
        if len(new_categories):
            column = column.cat.add_categories(new_categories)
        cells = cells.astype(column.dtype)
    elif column.dtype.kind in "iu" and cells.dtype.kind == "f" and not is_exact_integer(_to_floats(column)).all():
        column = column.astype(object)  # float64 would round these integers.
    return pd.concat([column, cells], ignore_index=True)


def append_missing_cells(column: pd.Series, count: int) -> pd.Series:
    """`column` followed by `count` missing cells. NumPy integers and booleans take pandas' nullable dtypes."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
        column = column.convert_dtypes()
    return column.reset_index(drop=True).reindex(range(len(column) + count))


def replace_cells(column: pd.Series, is_replaced: np.ndarray, values: np.ndarray, decimal: str) -> pd.Series:
    """`column` with the numbers `values` in the rows `is_replaced`, and a default index."""
    if not is_replaced.any():
        return column.reset_index(drop=True)
    joined = append_cells(column, make_number_cells(values, column, decimal))
    indices = np.arange(len(column))
    indices[is_replaced] = len(column) + np.arange(len(values))
    return joined.iloc[indices].reset_index(drop=True)


def convert_plain_numbers(column: pd.Series) -> pd.Series:
    """A text column as numbers, if each cell is exactly how its number prints. "007" and "1.10" stay text."""
    codes, texts = factorize_cells(column.mask(column == ""))
    try:
        numbers = [int(text) if text.removeprefix("-").isdigit() else float(text) for text in texts]
    except ValueError:
        return column
    if not texts or list(map(repr, numbers)) != texts or not all(abs(number) < 2**53 for number in numbers):
        return column
    values = pd.array(numbers, "Int64") if (codes < 0).any() and float not in map(type, numbers) else np.array(numbers)
    return pd.Series(pd.api.extensions.take(values, codes, allow_fill=True), index=column.index)


def _localize(
    wall_clock: pd.Series, column: pd.Series, time_zone: time_zones.TimeZone, utc_offsets: np.ndarray
) -> pd.Series:
    column_zone = getattr(_get_example(column), "tzinfo", None) if column.dtype != object else None
    source_zone = time_zone if isinstance(time_zone, str) else column_zone
    if source_zone is not None:
        localized = time_zones.localize(pd.DatetimeIndex(wall_clock), source_zone)
        return pd.Series(localized.tz_convert(column_zone or source_zone))
    zones = [datetime.timezone(datetime.timedelta(minutes=offset)) for offset in utc_offsets]
    return pd.Series(list(map(pd.Timestamp.tz_localize, wall_clock, zones, strict=True)), dtype=object)


def _get_example(column: pd.Series) -> Any:
    present = column.dropna()
    return present.iloc[0] if len(present) else None


def _get_integer_range(column: pd.Series) -> tuple[int, int]:
    limits = np.iinfo(getattr(column.dtype, "numpy_dtype", column.dtype))
    return limits.min, limits.max


def _to_floats(column: pd.Series) -> np.ndarray:
    return column.to_numpy(float, na_value=0.0)


def _cast_like(cells: pd.Series, column: pd.Series) -> pd.Series:
    """`append_cells` extends the categories of a categorical column."""
    return cells if isinstance(column.dtype, pd.CategoricalDtype) else cells.astype(column.dtype)
