import numpy as np
import pandas as pd
import pytest

import pyro_np as pnp
from tests.tables.simulation import (
    FIXED_OPTIONS,
    VISITS,
    compute_coverage,
    compute_rmse,
    fit_table,
    predict_masked_rows,
    simulate_lines,
    simulate_table,
)


def test_predictions_are_calibrated_between_visits_and_widen_beyond_them(line_net):
    frame = simulate_lines(200, range(0, 25, 3), seed=1)
    predictions = predict_masked_rows(line_net, frame, ~frame.t.isin(VISITS))
    assert compute_rmse(predictions) < 1.4
    assert 0.85 < compute_coverage(predictions) < 0.97
    forecast = line_net.predict(VISITS, [50.0, 62, 74, 98], [24, 30, 48, 200])
    assert (forecast.stddev.diff(dim=0) > 0).all()
    assert forecast.mean[1].item() == pytest.approx(110, abs=2)


@pytest.mark.slow
def test_random_walk_forecast_starts_at_last_value_and_widens():
    def simulate_walk(t, rng):
        return rng.normal(0, 1, len(t)).cumsum()

    net = fit_table(simulate_table(3, 600, simulate_walk), **FIXED_OPTIONS)
    frame = simulate_table(20, 225, simulate_walk, seed=1)
    predictions = predict_masked_rows(net, frame, frame.t >= 200)
    assert compute_coverage(predictions) > 0.78
    first = predictions[predictions.t == 200]
    assert np.abs(first.y_mean.to_numpy() - frame.y[frame.t == 199].to_numpy()).mean() < 0.4
    assert first.y_std.mean() == pytest.approx(1, rel=0.2)
    assert predictions.y_std[predictions.t == 224].mean() == pytest.approx(5, rel=0.3)
    series = frame[frame.id == 0]
    samples = pnp.sample_table(net, series.assign(y=series.y.mask(series.t >= 200)), 200)
    assert samples.y.diff()[samples.t >= 200].std() == pytest.approx(1, rel=0.2)


@pytest.mark.slow
def test_interval_width_follows_scale_of_signed_series():
    def simulate_y(t, rng):
        return 10 ** rng.uniform(0, 6) * (rng.normal() + rng.normal(0, 0.1, len(t)))

    net = fit_table(simulate_table(60, 10, simulate_y))
    frame = simulate_table(100, 10, simulate_y, seed=1)
    predictions = predict_masked_rows(net, frame, frame.t >= 7)
    relative_width = (predictions.y_q95 - predictions.y_q05) / frame.groupby("id").y.transform("std")[frame.t >= 7]
    assert relative_width.quantile(0.95) < 8
    assert compute_coverage(predictions) > 0.82


@pytest.mark.slow
def test_rare_category_in_large_table_is_learned():
    frame = simulate_lines(10_000, 2)
    frame["site"] = np.where(frame.id < 30, "site" + (frame.id // 10).astype(str), "main")
    frame["y"] += frame.site.map({"site0": 25, "site1": -25, "site2": 25, "main": 0})
    expected = frame[frame.t == 0].groupby("site").y.mean()
    query = pd.DataFrame({"id": range(4), "t": 0, "y": np.nan, "site": expected.index})
    actual = pnp.predict_table(fit_table(frame, covariates="site", **FIXED_OPTIONS), query).y_mean
    np.testing.assert_allclose(actual, expected, atol=5)
