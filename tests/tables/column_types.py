"""Columns of every supported type, each with six distinct, rising values."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd

STEPS = np.arange(6)
DAYS = pd.date_range("2023-12-28", periods=6, freq="5D")
#: These cross a change to daylight saving time.
HOURS = pd.date_range("2024-03-30 15:00", periods=6, freq="5h", tz="Europe/Berlin")

X_COLUMNS = {
    "int": pd.Series(STEPS * 3),
    "int8": pd.Series(STEPS * 3, dtype="int8"),
    "nullable int": pd.Series(STEPS * 3, dtype="Int32"),
    "float": pd.Series(STEPS / 7),
    "float32": pd.Series(STEPS / 7, dtype="float32"),
    "tiny float": pd.Series(STEPS * 1e-9),
    "decimal": pd.Series([Decimal(int(step)) / 4 for step in STEPS]),
    "categorical": pd.Series(STEPS + 0.5, dtype="category"),
    "number text": pd.Series([f"{step},5" for step in STEPS]),
    "datetime": pd.Series(DAYS),
    "nanoseconds": pd.Series(DAYS.as_unit("ns") + pd.Timedelta(1, "ns")),
    "zoned datetime": pd.Series(HOURS),
    "fixed offset": pd.Series(HOURS.tz_convert("+05:30")),
    "arrow datetime": pd.Series(HOURS).astype("timestamp[us, tz=Europe/Berlin][pyarrow]"),
    "date": pd.Series(DAYS.date),
    "date text": pd.Series(DAYS.strftime("%d/%m/%Y")),
    "zoned text": pd.Series(HOURS.astype("str")),
    "integer date": pd.Series(DAYS.strftime("%Y%m%d").astype(int)),
    "compact date text": pd.Series(DAYS.strftime("%Y%m%d")),
    "week": pd.Series(pd.period_range("2020-01-06", periods=36, freq="W")[::6]),
    "month": pd.Series(pd.period_range("2020-01", periods=36, freq="M")[::6]),
    "quarter": pd.Series(pd.period_range("2020Q1", periods=36, freq="Q")[::6]),
    "year": pd.Series(pd.period_range("2001", periods=36, freq="Y")[::6]),
    "duration": pd.Series(pd.to_timedelta(STEPS * 9 - 10, unit="h")),
    "time": pd.Series([datetime.time(8 + step, 30) for step in range(6)]),
    "time text": pd.Series([f"{8 + step}:30" for step in STEPS]),
}
OTHER_COLUMNS = {
    "text": pd.Series(["007", "NA", "=1+1", "'=1", "-a, b", "Zo\u00eb"]),
    "large int": pd.Series(STEPS + 1_234_567_890_123_456_789),
    "uint64": pd.Series(STEPS, dtype="uint64") + 2**63,
    "category": pd.Series(list("fedcba"), dtype="category"),
    "bool": pd.Series(STEPS % 2 == 0),
    **{name: X_COLUMNS[name] for name in ("int8", "float32", "decimal", "zoned datetime", "quarter", "duration")},
}


def make_typed_frame(x_type, task_type="text", extra_type="bool"):
    """Four series of six rows with the columns id, t, y and extra."""
    rng = np.random.default_rng(0)
    series = np.arange(4).repeat(6)
    steps = np.tile(STEPS, 4)
    columns = {
        "id": OTHER_COLUMNS[task_type].iloc[series],
        "t": X_COLUMNS[x_type].iloc[steps],
        "y": pd.Series(rng.normal(10, 1, 4)[series] + steps + rng.normal(0, 0.2, 24)),
        "extra": OTHER_COLUMNS[extra_type].iloc[steps],
    }
    return pd.DataFrame({name: column.reset_index(drop=True) for name, column in columns.items()})


def parse_cells(cells, type_name):
    """The values of a column of `OTHER_COLUMNS`, from cells that a file may hold as text."""
    parsers = {
        "text": str,
        "category": str,
        "bool": lambda text: {"True": True, "False": False}[text],
        "float32": float,
        "decimal": Decimal,
        "zoned datetime": pd.Timestamp,
        "quarter": pd.Period,
        "duration": pd.Timedelta,
    }
    return [parsers.get(type_name, int)(str(cell)) for cell in cells.tolist()]
