import openpyxl
import pandas as pd
import pytest

from pyro_np.tables import Columns, Table
from pyro_np.tables.io import formats
from tests.support import make_panel

COLUMNS = Columns("id", ["day"], ["level"])
CLEAN_CSV = "id,day,level\n007,2024-01-02,1200.5\n7,2024-03-13,-2.25\nNA,2024-03-14,\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace("-0", "0").replace("-1", "1"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", "\t").replace("1200", "1 200").replace("-2.", "\u22122."),
        "Levels, by day\n\nsep=,\n" + CLEAN_CSV.replace("\n7", "\n,,\n\nid,day,level\n7") + "\n\n",
        ' ID , "Day",LEVEL,\n007 , 02/01/2024,"1,200.5",\n7,13/03/2024,-2.25,\nNA,14/03/2024\n',
        "id;day;level\n007;1/2/2024;1.200,5\n7;3/13/2024;-2,25\nNA;3/14/2024;n/a\n",
        'level,note,day,id\n-225e-2,"two\nlines",13 March 2024,7\n1200.5,,"Jan 2, 2024",007\nNaN,,2024/03/14,NA',
        "id,day,level\n007,2024-01-02T01:00+01:00,1200.5\n7,2024-03-13T00:00Z,-2.25\nNA,2024-03-13T22:00-02:00,",
    ],
)
def test_csv_dialects_give_equal_tables(read_csv_text, text):
    assert read_csv_text(text) == (["007", "7", "NA"], [19724, 19795, 19796], [1200.5, -2.25, -1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,day,level\na,1,2\n\na,2,high\n", "column 'level', row 4 holds 'high'"),
        ("id,day,level\na,1,2\na,,3\n", "column 'day', row 3 .* expected an x"),
        ("id,day,level\na,1,2\n,2,3\n", "column 'id', row 3"),
        ("id,day,level\na,1,1e999\n", "row 2 .* finite"),
        ("id,day,level\na,1,2,5\n", "row 2 has 4 cells"),
        ('id,day,level\na,1,2\n"a,2,3\na,3,4\n', "row 3 has a misplaced or unclosed quote"),
        ("id,day,level\na,01/02/2024,1\n", "row 2 .* set day_first"),
        ("id,day,level\na,13/02/2024,1\na,02/13/2024,1\n", "expected a date"),
        ("id,day,level\na,01/02/24,1\n", "four-digit year"),
        ("id,day,level\na,2024-01-02 10:00Z,1\na,2024-01-02 11:00,1\n", "time zone"),
        ("id;day;level\na;1;1.234\n", "row 2 .* set decimal"),
        ('id,day,level\na,1,"1,234"\n', "row 2 .* set decimal"),
        ("id;day;level\na;1;1.5\na;2;2,5\n", "row 3 holds '2,5'"),
        ("id,day,levle\na,1,2\n", "no column 'level'.*levle"),
        ("id,day,level,level\na,1,2,3\n", "2 columns called 'level'"),
        ("id,day,level\n", "no rows"),
        ("id,day,level\n,days,kg\na,1,2\na,2,3\n", "row 2 .* units"),
        ("id,day,level\na,1,2\na,2,3\nTotal,3,5\n", "row 4 .* total"),
        ("id,day,level\na,1,2\na,2,3\nTotal,,5\n", "row 4 .* total"),
        ("id,day,level\na,2024-01-02,2\na,2024-01-03,2\na,45300,3\n", "row 4 .* serial dates"),
        ("id,day,level\na,2024-01-02 10:00 EST,1\n", "time zone as"),
        ("id,week 1,week 2,week 3\na,1,2,3\n", "wide table.*melt"),
        (CLEAN_CSV.encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_or_ambiguous_csv_error_names_cause(read_csv_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_csv_text(text)


def test_size_limits_are_refused(read_csv_text, monkeypatch):
    monkeypatch.setattr("pyro_np.tables.table.MAX_TASK_ROWS", 2)
    with pytest.raises(ValueError, match="task 'a' has 3 rows; expected at most 2"):
        read_csv_text("id,day,level\n" + "a,1,2\n" * 3)
    monkeypatch.setattr(formats, "MAX_ROWS", 10)
    with pytest.raises(ValueError, match="more than 10 rows"):
        read_csv_text("id,day,level\n" + "a,1,2\n" * 200)


@pytest.mark.parametrize(
    ("content", "message"), [("=C2*2", "cell C3 holds a formula"), ("#DIV/0!", "row 3 holds '#DIV/0!'")]
)
def test_workbook_cell_without_value_is_refused(tmp_path, content, message):
    path = tmp_path / "table.xlsx"
    make_panel(3).to_excel(path, index=False)
    workbook = openpyxl.load_workbook(path)
    workbook.active["C3"] = content
    workbook.save(path)
    with pytest.raises(ValueError, match=message):
        Table(path, COLUMNS)


def test_unused_csv_columns_become_numbers_only_without_loss(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("id,day,level,count,code,version,note\n1,1,2,3,007,1.10, a\n1,2,3,4,8,1.2,b\n")
    expected = pd.DataFrame(
        dict(id="1", day=[1, 2], level=[2, 3], count=[3, 4], code=["007", "8"], version=["1.10", "1.2"])
    )
    pd.testing.assert_frame_equal(Table(path, COLUMNS).frame, expected.assign(note=[" a", "b"]))


def test_foreign_dataframe_error_names_pandas():
    class DataFrame:
        """Has the class name of polars.DataFrame."""

    with pytest.raises(ValueError, match="pandas"):
        Table(DataFrame(), COLUMNS)


def test_gapminder_is_read(real_data):
    table = Table(real_data / "tables" / "gapminder.csv", Columns("country", ["year"], ["lifeExp", "pop"]))
    assert len(table.ids) == 142
    assert table.y[0].tolist() == [28.801, 8425333]
