"""The file formats of tables, their size limits, and the escaping of text in CSV."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

type FileFormat = Literal["text", "workbook", "parquet"]

MAX_ROWS = 5_000_000
MAX_BYTES = 2**30

_FORMATS: frozendict[str, FileFormat] = frozendict(
    {".xlsx": "workbook", ".xlsm": "workbook", ".parquet": "parquet", ".pq": "parquet"}
)
_UNSUPPORTED_SUFFIXES = re.compile(r"\.(xlsb?|ods|jsonl?|feather|arrow|pkl|pickle|h5|html|xml|sav|dta|rds|pdf)")
#: Text that a spreadsheet would evaluate, after any apostrophes. A signed number is not a formula.
_FORMULA = re.compile(r"'*(?![+-]\d*[.,]?\d+([eE][+-]?\d+)?$)(\s*[=+\-@]|[\t\r])")


def get_format(path: Path) -> FileFormat:
    """The format that the suffix names. An unknown suffix is delimited text, which may be compressed."""
    suffix = path.suffix.lower()
    if _UNSUPPORTED_SUFFIXES.fullmatch(suffix):
        raise ValueError(f"{path} is a {suffix} file; expected .csv (which may be compressed), .xlsx or .parquet")
    return _FORMATS.get(suffix, "text")


@contextmanager
def explain_missing_engine(path: Path) -> Iterator[None]:
    """Convert the ImportError of an optional engine to a ValueError that gives the installation command."""
    try:
        yield
    except ImportError as error:
        remedy = str(error) if get_format(path) == "text" else "pip install 'pyro_np[tables]'"
        raise ValueError(f"a {path.suffix} file expects a library that is not installed: {remedy}") from error


def check_row_count(row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise ValueError(f"the table has more than {MAX_ROWS:,} rows; expected at most that many")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(text: str) -> str:
    """The inverse of `escape_formula`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
