"""Reading the table that has given columns from a CSV file, a workbook or a Parquet file."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from pandas.io.common import get_handle
lazy import openpyxl

from . import formats
from .headers import MAX_HEADER_LINE, find_headers, normalize_name

_SEPARATORS = ",;\t|"

#: A row's line number in its file, and its cells.
type NumberedRow = tuple[int, list[Any]]


class TableFile(NamedTuple):
    #: The cells of a text file or a workbook are objects, and its index holds the line numbers.
    frame: pd.DataFrame
    file_format: formats.FileFormat
    separator: str = ","


def read_table(path: Path, names: Sequence[str]) -> TableFile:
    """The table whose header contains `names`."""
    file_format = formats.get_format(path)
    try:
        byte_count = path.stat().st_size
        if byte_count > formats.MAX_BYTES:
            raise ValueError(f"it has {byte_count:,} bytes; expected at most {formats.MAX_BYTES:,}")
        with formats.explain_missing_engine(path):
            if file_format == "text":
                return _read_text(path, names)
            if file_format == "workbook":
                return TableFile(_read_workbook(path, names), file_format)
            return TableFile(pd.read_parquet(path), file_format)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; expected a file saved as 'CSV UTF-8'") from error
    except Exception as error:  # Each engine has its own exception types for a damaged file.
        raise ValueError(f"cannot read {path}: {error}") from error


def _read_text(path: Path, names: Sequence[str]) -> TableFile:
    with get_handle(path, "rb", compression="infer", is_text=False) as handles:
        content = handles.handle.read(formats.MAX_BYTES + 1)
    if len(content) > formats.MAX_BYTES:
        raise ValueError(f"it unpacks to more than {formats.MAX_BYTES:,} bytes; expected at most that many")
    formats.check_row_count(content.count(b"\n") - MAX_HEADER_LINE)
    stream = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline="")
    candidates = (
        ((line_index, separator), next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for line_index, line in enumerate(islice(stream, MAX_HEADER_LINE))
        for separator in _SEPARATORS
    )
    header_index, separator = find_headers(candidates, names)[0]
    stream.seek(0)
    # A leading space belongs to its cell, except in a file that puts spaces before opening quotes.
    has_padded_quotes = re.search(rf'(?m)(^|[{separator}]) +"[^{separator}\r\n]'.encode(), content) is not None
    lines = islice(stream, header_index, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=has_padded_quotes, strict=True)

    def iterate_rows() -> Iterator[NumberedRow]:
        line_number = header_index + 1
        try:
            for row in reader:
                yield line_number, row
                line_number = header_index + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"row {line_number} has a misplaced or unclosed quote ({error})") from error

    rows = iterate_rows()
    if b"'" in content:
        rows = ((line_number, list(map(formats.unescape_formula, row))) for line_number, row in rows)
    return TableFile(_build_frame(rows), "text", separator)


def _read_workbook(path: Path, names: Sequence[str]) -> pd.DataFrame:
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some writers store a wrong size, which would truncate the sheet.
        candidates = (
            ((sheet.title, line_index), _get_values(row))
            for sheet in workbook.worksheets
            for line_index, row in enumerate(islice(sheet.rows, MAX_HEADER_LINE))
        )
        headers = find_headers(candidates, names)
        titles = list(dict.fromkeys(title for title, _ in headers))
        if len(titles) > 1:
            raise ValueError(f"its sheets {titles} all have these columns; expected a workbook with one such sheet")
        title, header_index = headers[0]
        rows = list(workbook[title].rows)[header_index:]
    _check_formulas_have_values(path, title, rows, names)
    frame = _build_frame(enumerate(map(_get_values, rows), header_index + 1))
    return frame.mask(frame == "", None)


def _get_values(row: Sequence[Any]) -> list[Any]:
    return ["" if cell.value is None else cell.value for cell in row]


def _check_formulas_have_values(path: Path, title: str, rows: list[Sequence[Any]], names: Sequence[str]) -> None:
    """A formula that no spreadsheet has evaluated reads as an empty cell, which would be taken as missing."""
    normalized_names = set(map(normalize_name, names))
    used_columns = [index for index, cell in enumerate(rows[0]) if normalize_name(cell.value) in normalized_names]
    used_cells = (row[index] for row in rows for index in used_columns if index < len(row))
    # The result "" has the data type "str". A cell that is absent from the file has no coordinate.
    valueless = {
        cell.coordinate
        for cell in used_cells
        if cell.value is None and cell.data_type == "n" and isinstance(cell, openpyxl.cell.ReadOnlyCell)
    }
    if not valueless:
        return
    with closing(openpyxl.load_workbook(path, read_only=True)) as workbook:
        workbook[title].reset_dimensions()
        for row in workbook[title].rows:
            for cell in row:
                if cell.data_type == "f" and cell.coordinate in valueless:
                    raise ValueError(
                        f"cell {cell.coordinate} holds a formula without a stored value; "
                        "expected a workbook that a spreadsheet has calculated and saved"
                    )


def _build_frame(rows: Iterator[NumberedRow]) -> pd.DataFrame:
    """The first row is the header. Empty rows are dropped, as are the repeated headers of concatenated files."""
    header = [str(name).strip() for name in next(rows)[1]]
    while not header[-1]:
        header.pop()
    width = len(header)
    cells = []
    line_numbers = []
    for line_number, row in rows:
        if len(row) != width:
            if not _is_blank(row[width:]):
                raise ValueError(
                    f"row {line_number} has {len(row)} cells; expected the header's {width}. "
                    "Does a value hold the separator without quotes around it, or does a column lack its name?"
                )
            row = (row + [""] * width)[:width]
        if row != header and not _is_blank(row):
            cells += row
            line_numbers.append(line_number)
    columns = {index: pd.Series(cells[index::width], dtype=object) for index in range(width)}
    return pd.DataFrame(columns).set_axis(header, axis=1).set_axis(line_numbers, axis=0)


def _is_blank(cells: list[Any]) -> bool:
    return not "".join(map(str, cells)).strip()
