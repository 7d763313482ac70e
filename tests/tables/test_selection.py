import numpy as np
import pandas as pd
import pytest
import scipy.special

import pyro_np as pnp
from pyro_np.data import TableTasks
from tests.support import assert_mean
from tests.tables.simulation import (
    VISITS,
    compute_coverage,
    compute_rmse,
    fit_table,
    predict_masked_rows,
    simulate_lines,
    simulate_table,
)

pytestmark = pytest.mark.slow

#: From a latent value and a generator to y.
OUTCOME_SAMPLERS = {
    "real": lambda f, rng: f,
    "positive": lambda f, rng: np.exp(f),
    "zero-inflated": lambda f, rng: (rng.random(len(f)) < 0.4) * 20 * np.exp(f / 2),
    "count": lambda f, rng: rng.poisson(np.exp(f)).astype(float),
    "share": lambda f, rng: scipy.special.expit(2 * f),
    "bounded": lambda f, rng: 100 * scipy.special.expit(2 * f),
    "binary": lambda f, rng: (rng.random(len(f)) < scipy.special.expit(2 * f)).astype(float),
}


def simulate_outcome(outcome, series_count, seed=0):
    def simulate_y(t, rng):
        return OUTCOME_SAMPLERS[outcome](rng.normal(0, 0.8) + t / 4 + rng.normal(0, 0.4, len(t)), rng)

    return simulate_table(series_count, 5, simulate_y, seed)


@pytest.mark.parametrize("outcome", OUTCOME_SAMPLERS)
def test_outcome_is_selected_and_calibrated_with_density_in_its_units(outcome, tmp_path):
    pnp.save(tmp_path, fit_table(simulate_outcome(outcome, 60)))
    net = pnp.load(tmp_path)
    assert net.schema.outcome == outcome
    frame = simulate_outcome(outcome, 60, seed=1)
    predictions = predict_masked_rows(net, frame, frame.t > 2)
    assert compute_coverage(predictions) > 0.82
    assert predictions.y_std.median() < 2 * frame.y.std()
    assert outcome == "real" or predictions.y_q05.min() >= 0

    series = frame[frame.id == frame.id[(frame.t == 3) & (frame.y > 0)].iloc[0]][:4]
    t, y = series[["t", "y"]].to_numpy().T
    prediction = net.predict(t[:3], y[:3], t[3:])
    samples = prediction.sample(4000)
    assert_mean(samples, prediction.mean)
    quantile = prediction.quantile(0.7)
    assert_mean((samples <= quantile).double(), prediction.cdf(quantile))
    step = 1 if outcome in ("count", "binary") else 1e-5
    log_density = ((prediction.cdf(y[3:]) - prediction.cdf(y[3:] - step)) / step).log().item()
    assert prediction.log_prob(y[3:]).item() == pytest.approx(log_density, abs=0.01)
    tolerance = 1e-3 if net.likelihood.gaussian else 0.05
    assert pnp.predict_table(net, series).y_log_density.iloc[3] == pytest.approx(log_density, abs=tolerance)


@pytest.mark.parametrize("outcome", ["binary", "share"])
def test_each_output_has_its_own_outcome(outcome, tmp_path):
    frame = simulate_lines(30, 5).assign(z=simulate_outcome(outcome, 30).y)
    pnp.save(tmp_path, fit_table(frame, y=["y", "z"], outcome={"y": "real"}))
    net = pnp.load(tmp_path)
    assert net.schema.outcome == ["real", outcome]
    query = frame.head(5).assign(z=np.nan, y=frame.y.mask(frame.t == 4))
    samples = pnp.sample_table(net, query, 500)
    assert samples.z.between(0, 1).all()
    assert samples.z.isin([0, 1]).all() == (outcome == "binary")
    predictions = pnp.predict_table(net, query)
    assert predictions.y_mean[4] == pytest.approx(frame.y[4], abs=4)
    assert (samples.y[samples.t == 4] <= predictions.y_q95[4]).mean() == pytest.approx(0.95, abs=0.04)
    with pytest.raises(ValueError, match=r"column 'z', row 2 holds '1.02'.* outcome='real'"):
        pnp.predict_table(net, query.assign(z=[0, 1, 1.02, 0, 1]))


def test_staggered_entry_counts_from_first_row_and_calendar_time_does_not():
    frame = simulate_lines(30, VISITS)
    entry = np.random.default_rng(0).integers(0, 100, 30)[frame.id]
    net = fit_table(frame.assign(t=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.t + entry, "D")), outcome="real")
    assert net.schema.columns.origin == "first"
    assert TableTasks(frame[frame.t >= entry / 10], "id", "t", "y").origin == "shared"
    query = pd.DataFrame({"id": "a", "t": ["2031-05-01"], "y": [50]})
    predictions = pnp.predict_table(net, query, 0.95, ["2031-04-01", "2031-05-11"])
    assert len(predictions) == 2
    assert predictions.y_q025[1] < 70 < predictions.y_q975[1] < 82


def test_two_seasons_are_selected_and_continued():
    def simulate_y(t, rng):
        return rng.normal(0, 3) + 5 * np.sin(2 * np.pi * t / 30) + 4 * (t % 7 >= 5) + rng.normal(0, 0.3, len(t))

    net = fit_table(simulate_table(3, 150, simulate_y))
    assert net.schema.season == pytest.approx([30, 7], rel=0.005)
    frame = simulate_table(1, 164, simulate_y, seed=1)
    assert compute_rmse(predict_masked_rows(net, frame, frame.t >= 150)) < 0.6
