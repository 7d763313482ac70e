"""Parsing one column to float64. A cell that has two readings is refused."""

import datetime
import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from . import dates
from .numbers import BOOLEANS, DECIMAL_MARKS, parse_numbers

#: A "date" is in days since 1970. A "time" is a duration or a time of day, in days.
type ValueType = Literal["number", "date", "time"]
VALUE_TYPES: tuple[ValueType, ...] = ("number", "date", "time")

_MISSING_CATEGORIES = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "null"})
_MISSING_VALUES = _MISSING_CATEGORIES | {"-", "--", "\u2013", "\u2014", ".", "?", "none"}
#: The type of a column is the majority among this many of its distinct texts, and as many typed cells.
_TYPE_SAMPLE_SIZE = 25
#: Larger values overflow when they are squared and summed.
_MAX_MAGNITUDE = 1e100
_SERIAL_DATE = re.compile(r"[1-7]\d{4}([.,]\d*)?")
UNITS_ADVICE = ". If that row gives the units, delete it"


class ParseOptions(NamedTuple):
    #: The user's options.
    decimal: str | None = None
    day_first: bool | None = None
    #: The decimal mark that the table's other columns prove.
    table_decimal: str | None = None
    #: In a comma-separated table a lone point is decimal.
    is_comma_separated: bool = True


class _TypedCell(NamedTuple):
    value_type: ValueType | None
    value: float
    utc_offset: float = np.nan


class ColumnParser:
    """One column, whose cells may be text, typed values or both. Each distinct cell is parsed once."""

    value_type: ValueType

    def __init__(self, column: pd.Series) -> None:
        self.column = column
        #: The zone of a column with a datetime dtype.
        self.tzinfo: datetime.tzinfo | None = None
        #: `_codes` gives each row's index into the texts followed by the typed values, or -1 if it is missing.
        self._codes = np.arange(len(column))
        self._texts = np.array([], object)
        self._typed_offsets = np.full(len(column), np.nan)
        self._has_other_type = np.zeros(len(column), bool)
        if column.dtype.kind == "M" and not isinstance(column.dtype, pd.ArrowDtype):
            self.value_type = "date"
            self.tzinfo = column.dt.tz
            self._typed_values = dates.to_days(column)
            if self.tzinfo is not None:
                utc_days = dates.to_days(column.dt.tz_convert("UTC"))
                self._typed_offsets = np.round((self._typed_values - utc_days) * dates.MINUTES_PER_DAY)
        elif pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_complex_dtype(column):
            self.value_type = "number"
            self._typed_values = column.to_numpy(float, na_value=np.nan)
        else:
            self._classify_cells()
        self._numbers = {mark: parse_numbers(self._texts, mark) for mark in DECIMAL_MARKS}

    def _classify_cells(self) -> None:
        codes, distinct = factorize_cells(self.column)
        cells = [cell.strip().replace("\u2212", "-") if isinstance(cell, str) else cell for cell in distinct]
        text_indices = [
            index for index, cell in enumerate(cells) if isinstance(cell, str) and cell.lower() not in _MISSING_VALUES
        ]
        typed_indices = [index for index, cell in enumerate(cells) if not isinstance(cell, str)]
        new_codes = np.full(len(cells) + 1, -1)
        new_codes[text_indices + typed_indices] = np.arange(len(text_indices) + len(typed_indices))
        self._codes = new_codes[codes]
        self._texts = np.array([cells[index] for index in text_indices], object)

        typed_cells = [_parse_typed_cell(cells[index]) for index in typed_indices]
        self._typed_values = np.array([cell.value for cell in typed_cells], float)
        self._typed_offsets = np.array([cell.utc_offset for cell in typed_cells], float)
        zones = {getattr(cells[index], "tzinfo", None) for index in typed_indices}
        self.tzinfo = zones.pop() if len(zones) == 1 else None

        votes: list[ValueType | None] = [_classify_text(text) for text in self._texts[:_TYPE_SAMPLE_SIZE]]
        votes += [cell.value_type for cell in typed_cells[:_TYPE_SAMPLE_SIZE]]
        self.value_type = max(VALUE_TYPES, key=votes.count)
        other_codes = [code for code, cell in enumerate(typed_cells) if cell.value_type != self.value_type]
        self._has_other_type = np.isin(self._codes - len(self._texts), other_codes)

    @property
    def proven_decimal(self) -> str | None:
        """The decimal mark, if only one of the two parses every text."""
        marks = [mark for mark, values in self._numbers.items() if not np.isnan(values).any()]
        return marks[0] if len(marks) == 1 and self.value_type == "number" else None

    @property
    def is_categorical(self) -> bool:
        """Whether the dtype is categorical, or at least half of the distinct cells are words."""
        if isinstance(self.column.dtype, pd.CategoricalDtype):
            return True
        if self.value_type == "number":
            word_count = int(np.isnan(np.fmax(*self._numbers.values())).sum())
        elif self.value_type == "date":
            word_count = sum(not dates.has_full_year(text) for text in self._texts)
        else:
            word_count = 0
        return 2 * word_count >= len(self._texts) + len(self._typed_values) > 0

    @property
    def has_boolean_text(self) -> bool:
        return any(text.lower() in BOOLEANS for text in self._texts)

    def parse_categories(self) -> np.ndarray:
        """Each row's category without case, character width or final full stop; "" if it is missing."""

        def format_cell(cell: object) -> str:
            return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

        names = pd.Series(normalize_texts(self.column, format_cell), dtype=object)
        names = names.str.normalize("NFKC").str.casefold().str.removesuffix(".")
        return names.mask(names.isin(_MISSING_CATEGORIES), "").to_numpy(object)

    def parse_values(self, options: ParseOptions) -> np.ndarray:
        """Each row's value, or NaN if it is missing. A date is its own wall-clock time."""
        if self._has_other_type.any():
            self.refuse(self._has_other_type, f"expected a {self.value_type} like the rest of the column")
        if self.value_type == "number" or not len(self._texts):
            text_values = self._numbers[self.select_decimal(options)]
        elif self.value_type == "date":
            text_values = self._parse_date_texts(options.day_first)
        else:
            self._refuse_texts([not dates.is_duration(text) for text in self._texts], "expected a time such as 14:30")
            text_values = np.array(list(map(dates.parse_duration, self._texts)))
        values = self._expand(text_values, self._typed_values)
        is_too_large = np.abs(values) > _MAX_MAGNITUDE
        if is_too_large.any():
            self.refuse(is_too_large, "expected a finite number below 1e100")
        return values

    def parse_utc_offsets(self) -> np.ndarray:
        """Each date's UTC offset in minutes, or NaN if it has no time zone."""
        text_offsets = np.array([dates.split_utc_offset(text)[1] for text in self._texts], float)
        offsets = self._expand(text_offsets, self._typed_offsets)
        is_present = self._codes >= 0
        is_inconsistent = is_present & (np.isnan(offsets) != np.isnan(offsets[is_present.argmax()]))
        if is_inconsistent.any() and self.column.dtype.kind != "M":
            self.refuse(is_inconsistent, "expected a time zone on every date or on none")
        return offsets

    def select_decimal(self, options: ParseOptions) -> str:
        """The decimal mark of this column: the user's, the one that it proves, or else the table's."""
        with_point, with_comma = (self._numbers[mark] for mark in DECIMAL_MARKS)
        if options.decimal is None and not np.isnan(with_point + with_comma).any():
            if options.table_decimal is not None:
                return options.table_decimal
            is_ambiguous = with_point != with_comma
            if options.is_comma_separated:
                is_ambiguous = np.array(["," in text for text in self._texts], bool)
            self._refuse_texts(
                is_ambiguous, "its mark may be decimal or may group thousands; set decimal to '.' or ','"
            )
            return "."
        mark = options.decimal or min(DECIMAL_MARKS, key=lambda mark: np.isnan(self._numbers[mark]).sum())
        reason = f"expected a number with {mark!r} as its decimal mark, and no unit"
        self._refuse_texts(np.isnan(self._numbers[mark]), reason)
        return mark

    def refuse(self, is_invalid: np.ndarray, reason: str) -> NoReturn:
        """Raise a ValueError for the first invalid row, with advice on its likely cause."""
        row = int(is_invalid.argmax())
        text = normalize_texts(self.column.iloc[[row]])[0]
        is_only_first_row = row == 0 and len(is_invalid) > 1 and is_invalid.sum() == 1
        if "a date" in reason and _SERIAL_DATE.fullmatch(text):
            reason += ". It may be one of Excel's serial dates: format that column as dates, and save it again"
        elif is_only_first_row and text and sum(map(str.isdigit, text)) < 3 and re.search(r"[^\d\s.,+-]", text):
            reason += UNITS_ADVICE
        refuse_row(self.column, is_invalid, reason)

    def _refuse_texts(self, is_invalid: Sequence[bool] | np.ndarray, reason: str) -> None:
        if np.any(is_invalid):
            self.refuse(self._codes == np.argmax(is_invalid), reason)

    def _expand(self, text_values: np.ndarray, typed_values: np.ndarray) -> np.ndarray:
        """From one value for each distinct cell to one for each row."""
        return np.concatenate([text_values, typed_values, [np.nan]])[self._codes]

    def _parse_date_texts(self, day_first: bool | None) -> np.ndarray:
        invalid_reason = "expected a date with a four-digit year, such as 2024-03-31"
        texts = [dates.split_utc_offset(text)[0] for text in self._texts]
        self._refuse_texts([not (dates.is_date(text) and dates.has_full_year(text)) for text in texts], invalid_reason)
        self._refuse_texts(list(map(dates.has_zone_abbreviation, texts)), "expected its time zone as +01:00 or UTC")
        is_order_unknown = day_first is None and any(map(dates.has_year_last, texts))
        orders = [True, False] if is_order_unknown else [bool(day_first)]
        readings = sorted((dates.parse_dates(texts, order) for order in orders), key=lambda days: np.isnan(days).sum())
        self._refuse_texts(np.isnan(readings[0]), invalid_reason)
        if not np.isnan(readings[-1]).any():
            self._refuse_texts(readings[0] != readings[-1], "its day and month may be either way round; set day_first")
        return readings[0]


def refuse_row(column: pd.Series, is_invalid: np.ndarray, reason: str) -> NoReturn:
    """Raise a ValueError that names the column, the first invalid row and its value."""
    row = int(is_invalid.argmax())
    text = "" if column.isna().iloc[row] else str(column.iloc[row])
    raise ValueError(f"column {column.name!r}, row {column.index[row]} holds {text[:60]!r}; {reason}")


def factorize_cells(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Each row's index into the distinct cells, or -1 if it is missing, and those cells."""
    codes, distinct = pd.factorize(column)
    return codes, distinct.astype(object).tolist()


def normalize_texts(column: pd.Series, format_cell: Callable[[object], str] = str) -> np.ndarray:
    """Each row's text without invisible differences in whitespace and Unicode composition; "" if it is missing."""
    codes, distinct = factorize_cells(column)
    texts = (unicodedata.normalize("NFC", format_cell(cell)).replace("\0", "") for cell in distinct)
    return np.array([*(" ".join(text.split()) for text in texts), ""], object)[codes]


def _parse_typed_cell(cell: object) -> _TypedCell:
    match cell:
        case datetime.timedelta() | np.timedelta64():
            return _TypedCell("time", pd.Timedelta(cell) / pd.Timedelta(days=1))
        case Real() | Decimal() | np.bool_():
            return _TypedCell("number", float(cell))
        case pd.Period():
            return _parse_typed_cell(cell.start_time)
        case datetime.date() | np.datetime64():
            timestamp = pd.Timestamp(cell)
            days = (timestamp.tz_localize(None).as_unit("us") - pd.Timestamp(0, unit="us")) / pd.Timedelta(days=1)
            offset = timestamp.utcoffset()
            return _TypedCell("date", days, np.nan if offset is None else offset.total_seconds() / 60)
        case datetime.time():
            return _TypedCell("time", dates.parse_duration(cell.replace(tzinfo=None).isoformat()))
    return _TypedCell(None, np.nan)


def _classify_text(text: str) -> ValueType:
    if dates.is_duration(text):
        return "time"
    return "date" if dates.is_date(text) else "number"
