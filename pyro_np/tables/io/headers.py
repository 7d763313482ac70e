"""Matching the user's column names against the header of a table."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

#: The header must be within this many lines of the top of a file.
MAX_HEADER_LINE = 100
#: A name such as "week 3" or "2024-01". A header with `_MIN_WIDE_COLUMNS` of them is that of a wide table.
_TIME_POINT_NAME = re.compile(r"[^\W\d]*[ _.-]?\d[\d./: -]*[a-z]{0,6}", re.IGNORECASE)
_MIN_WIDE_COLUMNS = 3


def normalize_name(name: object) -> str:
    """A column name without case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def find_label(name: str, labels: Sequence[Hashable]) -> Hashable:
    """The one label that equals `name`, exactly or else after normalization."""
    matches: list[Hashable] = [label for label in labels if label == name]
    if not matches:
        matches = [label for label in labels if normalize_name(label) == normalize_name(name)]
    if len(matches) != 1:
        advice = "" if matches else _get_reshaping_advice(labels)
        raise ValueError(f"the table has {len(matches)} columns called {name!r}; expected one among {labels}{advice}")
    return matches[0]


def find_headers[Key](candidates: Iterable[tuple[Key, Sequence[object]]], names: Sequence[str]) -> list[Key]:
    """The keys of the candidate rows that contain all of `names`. There is at least one."""
    expected = set(map(normalize_name, names))
    rows = dict(candidates)

    def count_matches(cells: Sequence[object]) -> int:
        return len(expected & set(map(normalize_name, cells)))

    keys = [key for key, cells in rows.items() if count_matches(cells) == len(expected)]
    if keys:
        return keys
    closest = max(rows.values(), key=lambda cells: (count_matches(cells), len(cells)), default=[])
    missing = [name for name in names if normalize_name(name) not in map(normalize_name, closest)]
    raise ValueError(
        f"it has no column {missing[0]!r}; expected a header with {list(names)}, separated in a text file by commas, "
        f"semicolons, tabs or bars. The closest line has {[str(cell)[:40] for cell in closest[:20]]}"
        + _get_reshaping_advice(closest)
    )


def _get_reshaping_advice(header: Iterable[object]) -> str:
    time_points = [name for name in map(str, header) if _TIME_POINT_NAME.fullmatch(name.strip())]
    if len(time_points) < _MIN_WIDE_COLUMNS:
        return ""
    return (
        f". With columns such as {time_points[0]!r} and {time_points[-1]!r}, it looks like a wide table. Reshape it to "
        "long form, one row for each measurement, as pandas' frame.melt(id_vars=TASK, var_name=X, value_name=Y) does"
    )
