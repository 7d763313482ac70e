import numpy as np
import pandas as pd
import pytest

import pyro_np as pnp
from pyro_np.tables import Columns, Table
from tests.tables.simulation import FIXED_OPTIONS, VISITS, fit_table, simulate_lines

COLUMNS = Columns("id", ["t"], ["y"], covariates={"promo": None})


def make_frame(promo):
    return pd.DataFrame({"id": [0, 0, 1, 1], "t": [0, 1, 0, 1], "y": 1.0, "promo": promo})


def test_value_given_once_holds_for_whole_series():
    assert Table(make_frame([None, 1, 2, None]), COLUMNS).covariates.ravel().tolist() == [1, 1, 2, 2]


def test_time_varying_covariate_is_required_on_every_row():
    trained_columns = Table(make_frame([0, 1, 0, 0]), COLUMNS).columns
    with pytest.raises(ValueError, match=r"column 'promo', row 0 .* varies within training series"):
        Table(make_frame([None, 1, 2, 2]), trained_columns)
    with pytest.raises(ValueError, match="column 'promo', row 3"):
        Table(make_frame([0, 1, 1, None]), COLUMNS)


@pytest.mark.slow
def test_covariate_effects_are_learned_and_unseen_category_is_refused():
    frame = simulate_lines(45, VISITS)
    frame["arm"] = frame.id.mod(3).map(dict(enumerate(["low", "High", "none"])))
    frame["site"] = frame.id % 2
    frame["fasting"] = frame.index % 3 == 0
    frame["dose"] = (frame.id % 5).where(frame.t == 0)
    frame["y"] += 30 * (frame.arm == "High") + 8 * frame.fasting + 10 * (frame.id % 5)
    covariates = ["arm", "fasting", "dose"]
    net = fit_table(frame.assign(id=frame.id // 2), task=["id", "site"], covariates=covariates, **FIXED_OPTIONS)
    query = pd.DataFrame({"id": range(4), "site": 0, "t": 6, "y": None, "arm": ["low", "high.", "LOW", "\uff4cow"]})
    query = query.assign(fasting=["no", "no", "yes", "no"], dose=[1, 1, 1, 3])
    means = pnp.predict_table(net, query).y_mean
    np.testing.assert_allclose(means[1:] - means[0], [30, 8, 20], atol=4)
    with pytest.raises(ValueError, match=r"column 'arm', row 0 holds 'middle'; .* \['high', 'low', 'none'\]"):
        pnp.predict_table(net, query.assign(arm="middle"))
