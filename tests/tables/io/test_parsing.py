import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyro_np.tables import Columns, Table

COLUMNS = Columns("id", ["day"], ["level"])


def make_frame(x):
    return pd.DataFrame({"id": "a", "day": x, "level": 1.0})


def test_names_with_invisible_differences_are_one_series(read_csv_text):
    assert read_csv_text("id,day,level\nZo\u00eb B,1,1\nZoe\u0308\u00a0B ,2,1\n")[0] == ["Zo\u00eb B"]


def test_options_resolve_ambiguous_text(read_csv_text):
    text = "id;day;level\na;01/02/1970;1.234\n"
    assert read_csv_text(text, decimal=",", day_first=True)[1:] == ([31], [1234])
    assert read_csv_text(text, decimal=".", day_first=False)[1:] == ([1], [1.234])
    assert read_csv_text("id,day,level\na,6:00 pm,1\na,03:00,1\n")[1] == [0.125, 0.75]


@given(st.lists(st.floats(-1e30, 1e30), min_size=1), st.sampled_from(".,"))
def test_numbers_are_parsed_exactly(values, mark):
    texts = [repr(value).replace(".", mark) for value in [*values, 0.5]]
    frame = pd.DataFrame({"id": "a", "day": range(len(texts)), "level": texts})
    assert Table(frame, COLUMNS).y.ravel().tolist() == [*values, 0.5]


@pytest.mark.parametrize(
    ("x", "options", "days"),
    [
        (["Thu 01/02/1970", "Sunday, 01/03/1970"], {"day_first": True}, [31, 59]),
        (["06:00 01/02/1970"], {"day_first": True}, [31.25]),
        (["1970-01-02 06:00 GMT+6", "Jan 3, 1970 6:00 pm -06:00"], {}, [1, 3]),
        (["Fri Jan 02 1970 06:00:00 GMT+0600 (Omsk)"], {}, [1.25]),
        (pd.period_range("1970-01-01", periods=2, freq="Q"), {}, [0, 90]),
        (pd.array([datetime.date(1970, 1, 3)], "date32[pyarrow]"), {}, [2]),
        (pd.array([pd.Timestamp("1970-01-02 06:00+06:00")], "timestamp[s, tz=+06:00][pyarrow]"), {}, [1.25]),
        (pd.array([datetime.timedelta(hours=36)], "duration[s][pyarrow]"), {}, [1.5]),
        (["1970Q2", "Q3 1970", "1970-Q4"], {}, [90, 181, 273]),
        (["1970-W02", "1970-01-12/1970-01-18"], {}, [4, 11]),
        (["-1 days +18:00:00", "06:00", "1 day, 12:00:00", "2 days"], {}, [-0.25, 0.25, 1.5, 2]),
        ([19700131, 19700201], {}, [30, 31]),
        ([19700131, 19700132], {}, [19700131, 19700132]),
        (pd.array([1.125, "2,5", Decimal("3.250")], object), {}, [1.125, 2.5, 3.25]),
        (pd.Categorical([1.125, 2.375]), {"decimal": ","}, [1.125, 2.375]),
    ],
)
def test_input_is_parsed_to_days_or_numbers(x, options, days):
    assert Table(pd.DataFrame({"id": "a", "day": x, "level": 1}), COLUMNS, **options).x.ravel().tolist() == days


@pytest.mark.parametrize("names", [["Market 1", "Market 2"], ["May 1", "Junior 2"], ["1.2.3", "1.2.4"]])
def test_category_names_that_resemble_dates_are_categories(names):
    table = Table(make_frame([0, 1]).assign(segment=names), COLUMNS._replace(covariates={"segment": None}))
    assert table.columns.covariates["segment"] == sorted(name.lower() for name in names)


@pytest.mark.parametrize("as_text", [False, True])
def test_dates_are_local_time_across_daylight_saving(as_text):
    wall_clock = pd.date_range("2024-03-29 12:00", periods=4)
    times = wall_clock.tz_localize("Europe/Berlin")
    table = Table(make_frame(times.astype("str") if as_text else times), COLUMNS)
    np.testing.assert_array_equal(table.x, Table(make_frame(wall_clock), COLUMNS).x)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("other_zone", ["UTC", "Asia/Tokyo", "Europe/Berlin"])
def test_instants_in_another_zone_are_converted_to_training_zone(as_text, other_zone):
    times = pd.date_range("2024-01-29 12:00", periods=4, tz="Europe/Berlin")
    training = Table(make_frame(times.astype("str") if as_text else times), COLUMNS)
    np.testing.assert_array_equal(Table(make_frame(times.tz_convert(other_zone)), training.columns).x, training.x)


def test_instants_are_refused_if_training_zone_is_unknown():
    times = pd.date_range("2024-03-29 12:00", periods=4, tz="Europe/Berlin")
    training = Table(make_frame(times.astype("str")), COLUMNS)
    with pytest.raises(ValueError, match=r"row 0 .* UTC offsets \[60, 120\]"):
        Table(make_frame(times.tz_convert("UTC")), training.columns)
