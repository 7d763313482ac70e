import numpy as np
import pytest

from tests.tables.simulation import (
    FIXED_OPTIONS,
    compute_coverage,
    compute_rmse,
    fit_table,
    predict_masked_rows,
    simulate_lines,
)


@pytest.fixture(scope="module")
def net():
    return fit_table(simulate_lines(30, 10), **FIXED_OPTIONS)


@pytest.fixture
def frame():
    return simulate_lines(40, 10, seed=1)


def test_outlier_in_last_value_does_not_break_forecast(net, frame):
    frame.loc[frame.t == 5, "y"] *= 0.6
    predictions = predict_masked_rows(net, frame, frame.t >= 6)
    assert compute_coverage(predictions) > 0.75
    assert compute_rmse(predictions) < 3


def test_noisier_series_get_wider_intervals(net, frame):
    frame["y"] += np.random.default_rng(0).normal(0, 5, len(frame))
    assert compute_coverage(predict_masked_rows(net, frame, frame.t >= 7)) > 0.75


@pytest.mark.parametrize("shift_time", [3, 6])
def test_forecast_follows_level_shift(net, frame, shift_time):
    frame["y"] += 15 * (frame.t >= shift_time)
    predictions = predict_masked_rows(net, frame, frame.t >= 8)
    assert compute_coverage(predictions) > 0.75
    assert compute_rmse(predictions) < 2


@pytest.mark.slow
def test_training_ignores_outliers_and_level_shifts(net, frame):
    training = simulate_lines(30, 10)
    training.loc[[14, 77, 130, 205, 261], "y"] *= [0.1, 10, 2, 0.5, 0.3]
    training["y"] += 30 * (training.id.isin([3, 4]) & (training.t >= 6))
    expected = predict_masked_rows(net, frame, frame.t >= 7)
    actual = predict_masked_rows(fit_table(training, **FIXED_OPTIONS), frame, frame.t >= 7)
    assert compute_rmse(actual) < 1.15 * compute_rmse(expected)
    assert actual.y_std.mean() < 1.3 * expected.y_std.mean()
