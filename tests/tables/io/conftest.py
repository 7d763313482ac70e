import numpy as np
import pytest

from pyro_np.tables import Columns, Table


@pytest.fixture
def read_csv_text(tmp_path):
    """A function from a file's content to its series names, x and y, with -1 for a missing y."""

    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = Table(path, Columns("id", ["day"], ["level"]), **options)
        return list(table.ids), table.x.ravel().tolist(), np.nan_to_num(table.y, nan=-1).ravel().tolist()

    return read
