import pytest

from tests.tables.simulation import FIXED_OPTIONS, VISITS, fit_table, simulate_lines


@pytest.fixture(scope="session")
def line_net():
    """The default model, trained on straight lines at `VISITS`."""
    return fit_table(simulate_lines(60, VISITS), **FIXED_OPTIONS)
