import numpy as np
import pandas as pd
import pytest

from pyro_np.tables import Columns, Table
from pyro_np.tables.grid import add_grid_rows
from tests.tables.column_types import OTHER_COLUMNS, X_COLUMNS, make_typed_frame

COLUMNS = Columns("id", ["t"], ["y"])


def add_grid(frame, grid, columns=COLUMNS):
    table = Table(frame, columns)
    return add_grid_rows(table, grid, (table.x.min(), table.x.max()))


@pytest.mark.parametrize("x_type", X_COLUMNS)
def test_grid_keeps_given_rows_and_type_of_x(x_type):
    frame = make_typed_frame(x_type)
    extended = add_grid(frame, 4)
    assert len(extended.frame) == len(frame) + 4 * 2
    assert extended.frame.t[: len(frame)].tolist() == frame.t.tolist()
    assert str(extended.frame.t.dtype) == str(frame.t.dtype)
    assert type(extended.frame.t.iloc[-1]) is type(frame.t.iloc[0])
    x = extended.x[extended.get_rows(0), 0]
    np.testing.assert_allclose((x[[2, 5]] - x[0]) / np.ptp(x), [1 / 3, 2 / 3], atol=0.1)


@pytest.mark.parametrize("x_type", X_COLUMNS)
def test_grid_of_given_values_adds_only_missing_rows(x_type):
    frame = make_typed_frame(x_type)
    extended = add_grid(frame.drop(index=[2, 9]), X_COLUMNS[x_type])
    np.testing.assert_allclose(extended.x, Table(frame, COLUMNS).x, rtol=1e-15)


@pytest.mark.parametrize("extra_type", OTHER_COLUMNS)
def test_grid_keeps_other_columns(extra_type):
    frame = make_typed_frame("int", extra_type, extra_type)
    extended = add_grid(frame, [1]).frame
    pd.testing.assert_series_equal(extended.id[: len(frame)], frame.id)
    assert extended.extra[: len(frame)].tolist() == frame.extra.tolist()
    assert extended.extra.dtype.kind == frame.extra.dtype.kind
    assert extended.extra[len(frame) :].isna().all()


def test_fractional_grid_makes_integer_x_float():
    assert add_grid(make_typed_frame("int"), [0.5]).frame.t.tolist()[-6:] == [12, 15, 0.5, 0.5, 0.5, 0.5]


def test_grid_keeps_named_index_as_column():
    frame = make_typed_frame("int").set_index("extra")
    assert add_grid(frame, [1]).frame.extra[: len(frame)].tolist() == frame.index.tolist()


def test_grid_refuses_time_varying_covariate():
    with pytest.raises(ValueError, match=r"\['extra'\] vary within a series"):
        add_grid(make_typed_frame("int"), 4, COLUMNS._replace(covariates={"extra": None}))
