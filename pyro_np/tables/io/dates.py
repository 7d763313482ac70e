"""Dates and durations as float64 days. Text is made unambiguous here, and then parsed by pandas.

A date is its wall-clock time in days since 1970, and a UTC offset in minutes, which is NaN if it has no zone.
"""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

MINUTES_PER_DAY = 1440
_MICROSECONDS_PER_DAY = 86_400_000_000

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_DATE = re.compile(
    rf"\d[-/.] ?\d{{1,2}}[-/.] ?\d|^\d{{4}}[-/]\d\d?$|^\d{{8}}t\d|(?<![a-z]){_MONTH}(?![a-z])", re.IGNORECASE
)
_QUARTER = re.compile(r"(?=.*(?P<year>\d{4}))(?=.*Q(?P<quarter>[1-4]))(\d{4}[ -]?Q\d|Q\d[ /-]\d{4})", re.IGNORECASE)
_ISO_WEEK = re.compile(r"\d{4}-W\d\d(-\d)?")
#: How pandas prints a weekly period.
_DATE_RANGE = re.compile(r"(?P<start>\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d{1,2})(?:[./-] ?| )(\d{1,2})(?:[./-] ?| )(\d{4})(?!\d),?")
_WEEKDAY = re.compile(r"\(?\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b[.,)]*", re.IGNORECASE)
_UTC_OFFSET = re.compile(
    r"(?P<time>(?:\d:\d\d(?::\d\d)?|T\d{2,6})(?:\.\d*)?(?: ?[ap]m)?| \d\d? ?[ap]m) ?"
    r"(?:(?:UTC|GMT)? ?(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?(?![\d/.-])(?: \(.*\))?|(?:Z|UTC|GMT)\b)",
    re.IGNORECASE,
)
_ZONE_ABBREVIATION = re.compile(r"\d:\d\d.*\b(?![AP]M\b|JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)[A-Z]{2,5}\b")
_CLOCK_TIME = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d*)?))?\s*([ap]m)?", re.IGNORECASE)
#: How pandas and Python print a duration.
_DURATION = re.compile(r"-?\d+ days?(,? \+?\d+:[0-5]\d:[0-5]\d(\.\d+)?)?")
#: The range of integers that are read as YYYYMMDD.
_INTEGER_DATE_RANGE = (1900_01_01, 2099_12_31)


def is_date(text: str) -> bool:
    """Whether `text` has the form of a date, possibly with a two-digit year."""
    has_date_form = _DATE.search(text) or _QUARTER.fullmatch(text) or _ISO_WEEK.fullmatch(text)
    return bool(has_date_form and re.search(r"\d", text))


def is_duration(text: str) -> bool:
    """Whether `text` is a duration or a time of day."""
    return bool(_CLOCK_TIME.fullmatch(text) or _DURATION.fullmatch(text))


def has_full_year(text: str) -> bool:
    return bool(re.search(r"\d{4}", text))


def has_year_last(text: str) -> bool:
    """Whether the order of day and month depends on a convention."""
    return bool(_YEAR_LAST.search(text))


def has_zone_abbreviation(text: str) -> bool:
    """An abbreviation such as CST names several zones."""
    return bool(_ZONE_ABBREVIATION.search(text))


def split_utc_offset(text: str) -> tuple[str, float]:
    """`text` without its weekday and UTC offset, and that offset. pandas would read GMT+1 as one hour west."""
    text = _WEEKDAY.sub("", text).strip(" ,")
    match = _UTC_OFFSET.search(text)
    if match is None:
        return text, np.nan
    minutes = 60 * int(match["hours"] or 0) + int(match["minutes"] or 0)
    return text[: match.end("time")] + text[match.end() :], -minutes if match["sign"] == "-" else minutes


def parse_dates(texts: Sequence[str], day_first: bool) -> np.ndarray:
    """Days since 1970 of texts that have no UTC offset, or NaN for an invalid date."""
    normalized = pd.Series([_normalize_date(text, day_first) for text in texts], dtype=object)
    days = to_days(pd.to_datetime(normalized, format="ISO8601", utc=True, errors="coerce"))
    # The lenient parser swaps the day with a month above 12, so it does not get such dates.
    months = normalized.str.extract(r"\d{4}[-/.](\d+)")[0].astype(float).to_numpy()
    is_pending = np.isnan(days) & ~(months > 12)
    days[is_pending] = to_days(pd.to_datetime(normalized[is_pending], format="mixed", utc=True, errors="coerce"))
    return days


def _normalize_date(text: str, day_first: bool) -> str:
    """Put the year first, and replace a period by its first day."""
    if quarter := _QUARTER.fullmatch(text):
        return f"{quarter['year']}-{3 * int(quarter['quarter']) - 2:02}-01"
    if date_range := _DATE_RANGE.fullmatch(text):
        return date_range["start"]
    if _ISO_WEEK.fullmatch(text):
        with suppress(ValueError):  # A week that does not exist stays invalid text.
            return datetime.date.fromisoformat(text).isoformat()
    return _YEAR_LAST.sub(r"\3-\2-\1" if day_first else r"\3-\1-\2", text)


def parse_integer_dates(values: np.ndarray) -> np.ndarray:
    """Days since 1970 of numbers of the form YYYYMMDD, and NaN for other numbers."""
    lowest, highest = _INTEGER_DATE_RANGE
    is_candidate = (values >= lowest) & (values <= highest) & (values == values.round())
    texts = pd.Series(values[is_candidate].astype(int).astype(str), dtype=object)
    days = np.full(len(values), np.nan)
    days[is_candidate] = to_days(pd.to_datetime(texts, format="%Y%m%d", errors="coerce"))
    return days


def parse_duration(text: str) -> float:
    """Days of a text for which `is_duration` holds."""
    clock_time = _CLOCK_TIME.fullmatch(text)
    if clock_time is None:
        return pd.Timedelta(text) / pd.Timedelta(days=1)
    hours, minutes, seconds, meridiem = clock_time.groups()
    hour = int(hours)
    if meridiem:
        hour = hour % 12 + (12 if meridiem.lower() == "pm" else 0)
    return (3600 * hour + 60 * int(minutes) + float(seconds or 0)) / 86_400


def to_days(timestamps: pd.Series | pd.DatetimeIndex) -> np.ndarray:
    """Wall-clock days since 1970, or NaN."""
    wall_clock = pd.DatetimeIndex(timestamps).tz_localize(None).as_unit("us").to_numpy()
    return (wall_clock - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def to_durations(days: np.ndarray) -> pd.TimedeltaIndex:
    return pd.TimedeltaIndex(np.round(days * _MICROSECONDS_PER_DAY).astype("timedelta64[us]"))


def to_timestamps(days: np.ndarray) -> pd.DatetimeIndex:
    """The inverse of `to_days`, without a time zone."""
    return pd.Timestamp(0, unit="us") + to_durations(days)


def add_minutes(days: np.ndarray, minutes: np.ndarray) -> np.ndarray:
    """The sum in whole microseconds, so that one instant is one number whichever offset it was written with."""
    return (np.round(days * _MICROSECONDS_PER_DAY) + minutes * 60e6) / _MICROSECONDS_PER_DAY
