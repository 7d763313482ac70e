import numpy as np
import pytest

from pyro_np.periodicity import find_candidate_periods


def sine(t, period):
    return np.sin(2 * np.pi * t / period)


def find_periods(t, simulate_y, series_count=4):
    rng = np.random.default_rng(0)
    y = np.concatenate([simulate_y(t, rng) for _ in range(series_count)]).reshape(series_count * len(t), -1)
    y = y + rng.normal(0, 0.3, y.shape)
    candidates = find_candidate_periods(np.tile(t, series_count), y, np.arange(series_count).repeat(len(t)))
    return [candidate.rounded_period for candidate in candidates]


@pytest.mark.parametrize(
    ("t", "signal", "expected"),
    [
        (np.arange(24 * 450.0), lambda t: 5 * sine(t, 24), [24]),
        (np.arange(24 * 60.0), lambda t: 5 * sine(t, 24) + 2 * sine(t, 168), [24, 168]),
        (np.arange(1095.0), lambda t: 5 * sine(t, 365.25) + 4 * (t % 7 >= 5), [365.25, 7]),
        (np.arange(48.0), lambda t: 2 * t + 3 * sine(t, 12) + 5 * sine(t, 6), [12]),
        (np.arange(60.0), lambda t: np.stack([t, 3 * sine(t, 5)], axis=1), [5]),
        (np.sort(np.random.default_rng(1).uniform(0, 200, 150)), lambda t: 3 * sine(t, 17.3), [17.3]),
    ],
    ids=["450 cycles", "daily and weekly", "yearly and weekly", "strong harmonic", "second output", "irregular"],
)
def test_periods_are_found(t, signal, expected):
    assert find_periods(t, lambda t, rng: signal(t))[: len(expected)] == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize("step_scale", [0, 1], ids=["white noise", "random walk"])
def test_noise_has_no_period(step_scale):
    assert find_periods(np.arange(500.0), lambda t, rng: step_scale * rng.normal(size=len(t)).cumsum(), 20) == []
