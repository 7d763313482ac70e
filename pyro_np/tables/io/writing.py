"""Writing a table so that it reads back equal, and so that a spreadsheet evaluates none of its text."""

import datetime
import math
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
lazy import openpyxl
lazy import pandas as pd
lazy import pyarrow

from ...files import write_atomically
from . import formats

#: Limits of the workbook format: rows of a sheet, characters of a cell, and significant digits of a number.
_MAX_SHEET_ROWS = 2**20
_MAX_CELL_LENGTH = 32_767
_MAX_DIGITS = 15
#: Spreadsheets disagree about the serial numbers of earlier dates.
_FIRST_WORKBOOK_DAY = datetime.date(1900, 3, 1).toordinal()
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def write_table(frame: pd.DataFrame, path: str | Path) -> None:
    """Write a DataFrame atomically, as its suffix says: .xlsx, .parquet, or else CSV, which may be compressed.

    An index that holds data becomes columns. A value that the format cannot hold is written as text, and text stays
    text: in CSV, text that a spreadsheet would evaluate gains an apostrophe, which this package removes on reading.
    """
    check_dataframe(frame, "a pandas DataFrame")
    path = Path(path)
    writers = {"text": _write_text, "workbook": _write_workbook, "parquet": _write_parquet}
    write = writers[formats.get_format(path)]
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis(["_".join(filter(None, map(str, levels))) for levels in frame.columns], axis=1)
    with formats.explain_missing_engine(path), write_atomically(path) as temporary_path:
        write(move_index_to_columns(frame), temporary_path)


def check_dataframe(value: object, expected: str) -> None:
    if not isinstance(value, pd.DataFrame):
        type_name = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise ValueError(
            f"the table is a {type_name}; expected {expected}. Most DataFrame libraries convert with .to_pandas()"
        )


def move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """`frame` with a default index. Levels become columns, except row numbers and copies of a column."""
    levels = []
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None:
            is_redundant = pd.api.types.is_integer_dtype(values)
        else:
            is_redundant = name in frame.columns and values.equals(pd.Index(frame[name]))
        if not is_redundant:
            levels.append(level)
    if levels:
        frame = frame.reset_index(levels, allow_duplicates=True)
    return frame.reset_index(drop=True)


def _write_text(frame: pd.DataFrame, path: Path) -> None:
    def escape(cell: object) -> object:
        return formats.escape_formula(cell) if isinstance(cell, str) else cell

    escaped = frame.rename(columns=escape)
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind in "OU":  # Objects, strings and categories.
            escaped.isetitem(index, pd.Series(list(map(escape, frame.iloc[:, index])), dtype=object))
        elif dtype.kind == "f" and dtype.itemsize < 8:  # The shortest text of a float32 is another float64.
            escaped.isetitem(index, frame.iloc[:, index].to_numpy(float, na_value=np.nan))
    separator = "\t" if ".tsv" in path.name.lower() else ","
    # With CRLF line endings the writer also quotes a lone carriage return, which would otherwise start a row.
    escaped.to_csv(path, sep=separator, index=False, lineterminator="\r\n")


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    if path.suffix.lower() != ".xlsx" or len(frame) >= _MAX_SHEET_ROWS:
        raise ValueError(f"{path.name} has {len(frame):,} rows; a workbook expects .xlsx and under {_MAX_SHEET_ROWS:,}")
    rows = [list(map(_to_workbook_value, row)) for row in (frame.columns, *frame.itertuples(index=False, name=None))]
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Sheet1")
    for row in rows:
        sheet.append([_make_cell(sheet, value) for value in row])
    workbook.save(path)


def _to_workbook_value(value: Any) -> Any:
    """`value` if a workbook holds it exactly, and else its text."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if _fits_workbook(value):
        return value
    text = str(value)
    if _CONTROL_CHARACTER.search(text):
        raise ValueError(f"the text {text[:40]!r} holds a control character; a workbook expects none")
    if len(text) > _MAX_CELL_LENGTH:
        raise ValueError(f"the text {text[:40]!r} has {len(text):,} characters; a cell holds {_MAX_CELL_LENGTH:,}")
    return text


def _fits_workbook(value: object) -> bool:
    """A workbook has no time zones or negative durations, and resolves milliseconds."""
    match value:
        case int():
            return abs(value) < 10**_MAX_DIGITS
        case float():
            return math.isfinite(value)
        case Decimal():
            return value.is_finite() and len(value.as_tuple().digits) <= _MAX_DIGITS
        case datetime.datetime():
            is_whole = pd.Timestamp(value).nanosecond == 0 and _fits_workbook(value.timetz())
            return is_whole and _fits_workbook(value.date())
        case datetime.date():
            return value.toordinal() >= _FIRST_WORKBOOK_DAY
        case datetime.time():
            return value.tzinfo is None and value.microsecond % 1000 == 0
        case datetime.timedelta():
            return value.days >= 0 and not value % datetime.timedelta(milliseconds=1)
    return False


def _make_cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, float):  # openpyxl prints 16 digits, and a float64 needs up to 17.
        cell = openpyxl.cell.WriteOnlyCell(sheet, repr(value))
        cell.data_type = "n"
        return cell
    if isinstance(value, str) and value.startswith(("=", "#")):  # openpyxl infers a formula or an error.
        cell = openpyxl.cell.WriteOnlyCell(sheet, value)
        cell.data_type = "s"
        cell.quotePrefix = True
        return cell
    return value


def _write_parquet(frame: pd.DataFrame, path: Path) -> None:
    text_columns = [name for name, column in frame.items() if column.dtype == object and not _fits_parquet(column)]
    frame.astype(dict.fromkeys(text_columns, "str")).to_parquet(path, index=False)


def _fits_parquet(column: pd.Series) -> bool:
    """Whether a column of objects has one Arrow type. Arrow would silently convert times to the first row's zone."""
    if len({(type(cell), getattr(cell, "tzinfo", None)) for cell in column.dropna()} - {(int, None)}) > 1:
        return False
    try:
        pyarrow.array(column, from_pandas=True)
    except pyarrow.ArrowException, OverflowError:
        return False
    return True
