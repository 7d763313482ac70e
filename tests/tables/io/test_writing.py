import csv
import datetime
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

import pyro_np as pnp
from pyro_np.tables import Columns, Table
from tests.support import make_panel

COLUMNS = Columns("id", ["day"], ["level"])


@pytest.mark.parametrize("text", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "a\r=1"])
def test_csv_text_cannot_run_as_formula(tmp_path, text):
    pnp.write_table(pd.DataFrame({text: [text, "-7"], "y": [-1.5, 2]}), tmp_path / "out.csv")
    rows = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_bytes().decode(), newline="")))
    escaped = text if text[0] == "a" else f"'{text}"
    assert rows == [[escaped, "y"], [escaped, "-1.5"], ["-7", "2.0"]]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".csv.gz", ".tsv", ".CSV.zip"])
def test_suffix_selects_format(tmp_path, suffix):
    frame = make_panel(3).assign(note="=1+1")
    path = tmp_path / f"table{suffix}"
    pnp.write_table(frame, path)
    pd.testing.assert_frame_equal(Table(path, COLUMNS).frame, frame, check_exact=True)
    assert path.read_bytes().startswith(b"id") == (suffix == ".tsv")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1_234_567_890_123_456_789, "1234567890123456789"),
        (np.inf, "inf"),
        ("=A1", "=A1"),
        ("#N/A", "#N/A"),
        (pd.Timestamp("2024-06-01 08:00", tz="Asia/Tokyo"), "2024-06-01 08:00:00+09:00"),
        (pd.Timestamp("1850-06-01"), "1850-06-01 00:00:00"),
        (pd.Timestamp("2024-06-01 08:00:00.000001"), "2024-06-01 08:00:00.000001"),
        (pd.Period("2020Q1"), "2020Q1"),
        (pd.Timedelta(hours=30), datetime.timedelta(hours=30)),
        (datetime.time(8, 30), datetime.time(8, 30)),
        (0.1 + 0.2, 0.1 + 0.2),
    ],
)
def test_workbook_holds_value_exactly_or_as_text(tmp_path, value, expected):
    pnp.write_table(pd.DataFrame({"column": [value]}), tmp_path / "table.xlsx")
    cell = openpyxl.load_workbook(tmp_path / "table.xlsx").active["A2"]
    assert cell.value == expected
    assert cell.data_type not in "fe"


@pytest.mark.parametrize("text", ["a\x01", "a" * 40_000], ids=["control character", "too long"])
def test_workbook_refuses_text_that_it_would_change(tmp_path, text):
    with pytest.raises(ValueError, match="the text"):
        pnp.write_table(pd.DataFrame({"column": [text]}), tmp_path / "table.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suffix", "read"), [(".csv", pd.read_csv), (".xlsx", pd.read_excel), (".parquet", pd.read_parquet)]
)
def test_named_index_becomes_columns(tmp_path, suffix, read):
    path = tmp_path / f"means{suffix}"
    pnp.write_table(make_panel(3).groupby("id")[["level"]].agg(["mean", "std"]), path)
    assert read(path).columns.tolist() == ["id", "level_mean", "level_std"]
    pnp.write_table(make_panel(3).set_index("id", drop=False), path)
    assert read(path).columns.tolist() == ["id", "day", "level"]


def test_missing_engine_error_names_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(openpyxl, "Workbook", lambda **_: __import__("an_engine_that_is_not_installed"))
    with pytest.raises(ValueError, match=r"pyro_np\[tables\]"):
        pnp.write_table(make_panel(), tmp_path / "table.xlsx")
