import numpy as np
import pandas as pd
import pytest

import pyro_np as pnp
from pyro_np.tables import Columns, Table
from tests.tables.column_types import X_COLUMNS, make_typed_frame

COLUMNS = Columns("id", ["t"], ["y"])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
@pytest.mark.parametrize("x_type", X_COLUMNS)
def test_frame_and_its_file_give_equal_tables(tmp_path, x_type, suffix):
    frame = make_typed_frame(x_type)
    path = tmp_path / f"table{suffix}"
    pnp.write_table(frame, path)
    expected = Table(frame, COLUMNS)
    pd.testing.assert_frame_equal(expected.frame, frame)
    for columns in (COLUMNS, expected.columns):
        actual = Table(path, columns)
        assert actual.columns.x_types == expected.columns.x_types
        assert actual.ids.tolist() == expected.ids.tolist()
        np.testing.assert_array_equal(np.hstack([actual.x, actual.y]), np.hstack([expected.x, expected.y]))
