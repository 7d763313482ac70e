"""A long table as arrays, grouped by series."""

import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import torch
lazy import pandas as pd

from ..batch import Batch
from ..checks import check_choice
from .io.formats import FileFormat, check_row_count
from .io.headers import find_label
from .io.writing import check_dataframe
lazy from .covariates import encode_covariates
lazy from .io import cells, dates, numbers, parsing, reading, time_zones

MAX_TASK_ROWS = 200_000
_TOTAL_NAME = re.compile(r"(?i)((grand |sub-? ?)?totals?|sum|mean|average|all|overall):?")
_TOTAL_ADVICE = ". If that row is a total or a note, delete it"

type TableSource = pd.DataFrame | str | Path


class Columns(NamedTuple):
    """The roles of a table's columns, and how they are encoded. `Table` infers what is None."""

    task: str | Sequence[str]
    x: Sequence[str]
    y: Sequence[str]
    #: For each x: "number", "date" or "time".
    x_types: Sequence[str] | None = None
    #: Each covariate's categories, or its value type.
    covariates: Mapping[str, list[str] | str | None] = frozendict()
    #: "shared", or "first" if the first x counts from each series' first row.
    origin: str = "shared"
    #: The covariates that vary within a training series, and so are required on every row.
    time_varying: Sequence[str] | None = None
    #: For each x, the zone whose wall-clock time the network gets.
    time_zones: Sequence[str | Sequence[int] | None] | None = None

    @property
    def task_columns(self) -> list[str]:
        return to_list(self.task)

    @property
    def names(self) -> list[str]:
        return [*self.task_columns, *self.x, *self.y, *self.covariates]


class Table:
    """The rows of a DataFrame or file, sorted by series and then by x.

    `decimal` ("." or ",") and `day_first` are needed only where the text is ambiguous.

    Attributes:
        frame: the table as it was given, in its own order.
        order: each sorted row's position in `frame`.
        x, y, covariates: float64 `[rows, features]`. A missing y is NaN.
        inputs: what a network gets: x, counted from the origin, and then the covariates.
        ids: the name of each series.
        series_index: each row's series.
        row_offsets: series i has the rows from `row_offsets[i]` up to `row_offsets[i + 1]`.
        is_observed, observed_rows: the rows that have some y, as a mask and as indices.
        observed_offsets: as `row_offsets`, into `observed_rows`.
    """

    def __init__(
        self, source: TableSource, columns: Columns, decimal: str | None = None, day_first: bool | None = None
    ) -> None:
        names = columns.names
        if not (columns.task and columns.x and columns.y) or len(set(names)) < len(names):
            raise ValueError(f"the columns are {names}; expected a task, x and y, each named only once")
        if decimal is not None:
            check_choice("decimal mark", decimal, numbers.DECIMAL_MARKS)
        self.frame, file_format, separator = _load_frame(source, names)
        #: The frame's own label for each name.
        self.labels: dict[str, Hashable] = {name: find_label(name, list(self.frame.columns)) for name in names}
        if len(set(self.labels.values())) < len(names):
            raise ValueError(f"{names} name the columns {list(self.labels.values())}; expected each column only once")

        value_names = [*columns.x, *columns.y, *columns.covariates]
        self.parsers = {name: parsing.ColumnParser(self.frame[self.labels[name]]) for name in value_names}
        proven_marks = {parser.proven_decimal for parser in self.parsers.values()} - {None}
        table_decimal = proven_marks.pop() if len(proven_marks) == 1 else None
        self.parse_options = parsing.ParseOptions(decimal, day_first, table_decimal, separator == ",")

        x, columns = self._parse_inputs(columns)
        y = np.stack([self._parse_output(name) for name in columns.y], axis=1)
        series_index, self.ids = self._index_series(columns.task_columns, np.nan_to_num(y[:, 0]))
        encoded = encode_covariates(
            self.parsers, columns.covariates, columns.time_varying, series_index, self.parse_options
        )
        self.columns = columns._replace(
            x=list(columns.x), y=list(columns.y), covariates=encoded.encodings, time_varying=encoded.time_varying
        )
        if file_format in ("text", "workbook"):
            self.frame = self._convert_file_columns(file_format)

        self.order = np.lexsort([*encoded.inputs.T[::-1], *y.T[::-1], *x.T[::-1], series_index])
        self.x = x[self.order]
        self.y = y[self.order]
        self.covariates = encoded.inputs[self.order]
        self.series_index = series_index[self.order]
        self.row_offsets = np.concatenate([[0], np.bincount(series_index).cumsum()])
        self.is_observed = ~np.isnan(self.y).all(1)
        self.observed_rows = np.flatnonzero(self.is_observed)
        self.observed_offsets = np.searchsorted(self.observed_rows, self.row_offsets)
        self.set_origin(columns.origin)

    def set_origin(self, origin: str) -> None:
        self.columns = self.columns._replace(origin=origin)
        self.inputs = np.hstack([self.x, self.covariates])
        if origin == "first":
            self.inputs[:, 0] -= self.x[self.row_offsets[self.series_index], 0]

    @property
    def has_varying_covariates(self) -> bool:
        return bool((self.covariates != self.covariates[self.row_offsets[self.series_index]]).any())

    def get_rows(self, series: int) -> np.ndarray:
        return np.arange(self.row_offsets[series], self.row_offsets[series + 1])

    def get_observed_rows(self, series: np.ndarray) -> np.ndarray:
        """The rows that have a y in any of these series."""
        return self.observed_rows[np.isin(self.series_index[self.observed_rows], series)]

    def make_batch(self, contexts: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> Batch:
        """One task for each pair of row lists."""
        context_rows, context_mask = pad_indices(contexts)
        target_rows, target_mask = pad_indices(targets)
        return Batch(
            torch.from_numpy(self.inputs[context_rows]),
            torch.from_numpy(self.y[context_rows]),
            torch.from_numpy(self.inputs[target_rows]),
            torch.from_numpy(self.y[target_rows]),
            torch.from_numpy(context_mask),
            torch.from_numpy(target_mask),
        )

    def get_decimal(self, name: str) -> str:
        """The decimal mark of the text in column `name`."""
        parser = self.parsers[name]
        return parser.select_decimal(self.parse_options) if parser.value_type == "number" else "."

    def spread_over_series(self, mask: np.ndarray) -> np.ndarray:
        """For each row, whether `mask` `[rows, ...]` holds at some row of its series."""
        return np.logical_or.reduceat(mask, self.row_offsets[:-1])[self.series_index]

    def unsort(self, values: np.ndarray) -> np.ndarray:
        """`values`, one for each sorted row, in the order of `frame`."""
        unsorted = np.empty_like(values)
        unsorted[self.order] = values
        return unsorted

    def refuse(self, name: str, is_invalid: np.ndarray, reason: str) -> NoReturn:
        """Raise a ValueError for the first invalid cell of column `name`. `is_invalid` is over the sorted rows."""
        parsing.refuse_row(self.parsers[name].column, self.unsort(is_invalid), reason)

    def _parse_inputs(self, columns: Columns) -> tuple[np.ndarray, Columns]:
        """x `[rows, inputs]`, and `columns` with the types and time zones of x."""
        inputs = []
        x_types = []
        zones = []
        for index, name in enumerate(columns.x):
            parser = self.parsers[name]
            expected_type = None if columns.x_types is None else columns.x_types[index]
            values, value_type = parse_input(parser, self.parse_options, expected_type)
            zone = None
            if parser.value_type == "date":
                offsets = parser.parse_utc_offsets()
                if columns.time_zones is None:
                    zone = time_zones.infer_time_zone(parser.tzinfo, offsets)
                else:
                    zone = columns.time_zones[index]
                values = convert_to_local_time(parser, values, offsets, zone)
            inputs.append(values)
            x_types.append(value_type)
            zones.append(zone)
        return np.stack(inputs, axis=1), columns._replace(x_types=x_types, time_zones=columns.time_zones or zones)

    def _parse_output(self, name: str) -> np.ndarray:
        parser = self.parsers[name]
        values = parser.parse_values(self.parse_options)
        if parser.value_type != "number":
            parser.refuse(~np.isnan(values), "expected a number")
        return values

    def _index_series(self, names: list[str], y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's series, and the sorted names of the series."""
        name_parts = [_parse_series_names(self.frame[self.labels[name]], y) for name in names]
        if len(name_parts) == 1:
            series_index, ids = pd.factorize(name_parts[0], sort=True)
        else:
            series_index, keys = pd.factorize(pd.MultiIndex.from_arrays(name_parts), sort=True)
            ids = np.array([" / ".join(key) for key in keys], object)
        row_counts = np.bincount(series_index)
        if row_counts.max() > MAX_TASK_ROWS:
            longest = ids[row_counts.argmax()]
            raise ValueError(f"task {longest!r} has {row_counts.max():,} rows; expected at most {MAX_TASK_ROWS:,}")
        return series_index, ids

    def _convert_file_columns(self, file_format: FileFormat) -> pd.DataFrame:
        """The frame of a file with typed columns and a default index. The names of series stay text."""
        frame = self.frame.copy(deep=False)
        task_labels = [self.labels[name] for name in self.columns.task_columns]
        numeric_names = [name for name in self.parsers if not isinstance(self.columns.covariates.get(name), list)]
        parsers = {self.labels[name]: self.parsers[name] for name in numeric_names}
        has_decimal_point = (self.parse_options.decimal or self.parse_options.table_decimal or ".") == "."
        for index, label in enumerate(frame.columns):
            parser = parsers.get(label)
            if parser is not None and parser.value_type == "number" and not parser.has_boolean_text:
                values = parser.parse_values(self.parse_options)
                if numbers.is_exact_integer(values).all():
                    frame.isetitem(index, values.astype(int))
                elif not (np.abs(values) >= 2**53).any() or parser.proven_decimal:  # Longer integers stay text.
                    frame.isetitem(index, values)
            elif file_format == "text" and has_decimal_point and label not in task_labels:
                frame.isetitem(index, cells.convert_plain_numbers(frame.iloc[:, index]))
            elif frame.iloc[:, index].hasnans and pd.api.types.infer_dtype(frame.iloc[:, index]) == "integer":
                frame.isetitem(index, frame.iloc[:, index].astype("Int64"))
        return frame.infer_objects().reset_index(drop=True)


def parse_input(
    parser: parsing.ColumnParser, options: parsing.ParseOptions, expected_type: str | None
) -> tuple[np.ndarray, str]:
    """The values of an x column and their type, which must be `expected_type` unless that is None.

    A file does not distinguish 20240131 from a date or a yearly period from a number, so a DataFrame does not either.
    """
    values = parser.parse_values(options)
    value_type: str = parser.value_type
    is_missing = np.isnan(values)
    if is_missing.any():
        advice = parsing.UNITS_ADVICE if is_missing[0] else _TOTAL_ADVICE
        parsing.refuse_row(parser.column, is_missing, f"expected an x on every row{advice}")
    if value_type == "number" and expected_type in (None, "date"):
        days = dates.parse_integer_dates(values)
        if not np.isnan(days).any():
            return days, "date"
    dtype = parser.column.dtype
    is_yearly = isinstance(dtype, pd.PeriodDtype) and isinstance(dtype.freq, pd.offsets.YearEnd)
    if is_yearly and expected_type in (None, "number"):
        return parser.column.dt.year.to_numpy(float), "number"
    if expected_type not in (None, value_type):
        advice = ". Was the model trained on Excel's serial dates?" if value_type == "date" else ""
        parser.refuse(~is_missing, f"expected a {expected_type}{advice}")
    return values, value_type


def convert_to_local_time(
    parser: parsing.ColumnParser, days: np.ndarray, utc_offsets: np.ndarray, time_zone: time_zones.TimeZone
) -> np.ndarray:
    local_days = time_zones.convert_to_zone(days, utc_offsets, time_zone)
    if np.isnan(local_days).any():
        reason = f"training had the UTC offsets {time_zone}, in minutes; expected local time, with one of them or none"
        parser.refuse(np.isnan(local_days), reason)
    return local_days


def _load_frame(source: TableSource, names: list[str]) -> tuple[pd.DataFrame, FileFormat | None, str]:
    """The frame, with any of `names` in its index moved to columns; the format of its file; and its separator."""
    file_format = None
    separator = ","
    if isinstance(source, str | Path):
        frame, file_format, separator = reading.read_table(Path(source), names)
    else:
        check_dataframe(source, "a pandas DataFrame or the path of a file")
        frame = source
    check_row_count(len(frame))
    if not len(frame):
        raise ValueError("the table has no rows; expected some under its header")
    index_names = [name for name in frame.index.names if name in names and name not in frame.columns]
    return frame.reset_index(index_names) if index_names else frame.copy(deep=False), file_format, separator


def _parse_series_names(column: pd.Series, y: np.ndarray) -> np.ndarray:
    texts = parsing.normalize_texts(column)
    if (texts == "").any():
        reason = f"expected the task's name on every row, and no merged cells{_TOTAL_ADVICE}"
        parsing.refuse_row(column, texts == "", reason)
    for name in filter(_TOTAL_NAME.fullmatch, pd.unique(texts)):
        is_named = texts == name
        if is_named.sum() == 1 or np.isclose(y[is_named].sum(), y[~is_named].sum(), rtol=1e-3):
            parsing.refuse_row(
                column, is_named, "it looks like a total of the other rows; expected a table without one"
            )
    return texts


def to_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def pad_indices(index_lists: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Lists of indices as one `[lists, longest]` array padded with zeros, and its mask."""
    lengths = np.array([len(indices) for indices in index_lists])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, int)
    padded[mask] = np.concatenate(index_lists)
    return padded, mask
