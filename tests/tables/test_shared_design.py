import pandas as pd
import pytest

import pyro_np as pnp
from pyro_np.tables import Table
from pyro_np.tables.shared_design import iterate_shared_predictions
from tests.tables.simulation import FIXED_OPTIONS, VISITS, fit_table, simulate_lines


@pytest.mark.parametrize("outcome", ["real", pytest.param("positive", marks=pytest.mark.slow)])
def test_shared_design_gives_general_predictions(line_net, outcome, monkeypatch):
    net = line_net
    if outcome != "real":
        net = fit_table(simulate_lines(20, VISITS), **FIXED_OPTIONS | {"outcome": outcome})
    frame = simulate_lines(70, range(0, 25, 4), seed=1)
    frame["y"] = frame.y.mask(frame.t.isin([4, 24]))
    frame.loc[2, "y"] += 30
    (shared,) = iterate_shared_predictions(net, Table(frame, net.schema.columns), [0.5])
    assert len(shared.series) > 50
    assert 0 not in shared.series
    actual = pnp.predict_table(net, frame, level=0.8)
    monkeypatch.setattr("pyro_np.tables.shared_design._MIN_SERIES", 100)
    pd.testing.assert_frame_equal(actual, pnp.predict_table(net, frame, level=0.8), rtol=1e-4, atol=1e-4)
