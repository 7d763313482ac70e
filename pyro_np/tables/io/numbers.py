"""Parsing numbers that have a decimal point or a decimal comma, with or without thousands separators."""

import re

import numpy as np

DECIMAL_MARKS = (".", ",")
BOOLEANS = frozendict({"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0})

_THOUSANDS_MARKS = frozendict({".": ",", ",": "."})
_NUMBER_PATTERNS = frozendict(
    (mark, re.compile(rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?"))
    for mark, other in _THOUSANDS_MARKS.items()
)
#: Thousands that are separated by spaces or apostrophes.
_SPACED_NUMBER = re.compile(r"[+-]?\d{1,3}([ '\u2019\u00a0\u202f]\d{3})+([.,]\d*)?")


def parse_numbers(texts: np.ndarray, decimal: str) -> np.ndarray:
    """The value of each text, or NaN if it is neither a boolean nor a number with the decimal mark `decimal`."""
    match_number = _NUMBER_PATTERNS[decimal].fullmatch
    thousands_mark = _THOUSANDS_MARKS[decimal]

    def parse_number(text: str) -> float:
        if match_number(text):
            return float(text.replace(thousands_mark, "").replace(decimal, "."))
        if _SPACED_NUMBER.fullmatch(text):
            return parse_number(re.sub(r"[^-+\d.,]", "", text))
        return BOOLEANS.get(text.lower(), np.nan)

    return np.fromiter(map(parse_number, texts), float, len(texts))


def is_exact_integer(values: np.ndarray) -> np.ndarray:
    """Which float64 values are whole, and small enough that no other integer rounds to them."""
    return (values == values.round()) & (np.abs(values) < 2**53)
