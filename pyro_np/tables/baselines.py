"""Simple point predictions, which a model must beat to be worth using. Each output is predicted alone."""

from collections.abc import Sequence

import numpy as np

#: The average series is estimated from at most `_MAX_ROWS` rows, at `_MAX_KNOTS` knots of at least this many rows.
_MAX_ROWS = 20_000
_MAX_KNOTS = 256
_ROWS_PER_KNOT = 5
#: Two times have the same phase if they differ by a whole number of periods, within this fraction of a period.
_PHASE_TOLERANCE = 0.002


class Baselines:
    """Fitted to the training rows of one output. `periods` are those of its seasons, in the units of the first x."""

    def __init__(self, x: np.ndarray, y: np.ndarray, periods: Sequence[float] = ()) -> None:
        is_observed = ~np.isnan(y)
        subset = np.random.default_rng(0).permutation(is_observed.sum())[:_MAX_ROWS]
        x = x[is_observed][subset]
        y = y[is_observed][subset]
        distinct_x = np.unique(x, axis=0)
        knot_count = min(len(distinct_x), _MAX_KNOTS, max(1, len(y) // _ROWS_PER_KNOT))
        self.knots = distinct_x[np.linspace(0, len(distinct_x) - 1, knot_count).round().astype(int)]
        knot_index = _find_nearest(self.knots, x) if knot_count else np.zeros(0, int)
        self.knot_means = np.bincount(knot_index, y) / np.bincount(knot_index)
        self.mean = float(y.mean()) if len(y) else 0.0
        self.periods = periods

    def predict(self, x_context: np.ndarray, y_context: np.ndarray, x: np.ndarray) -> dict[str, np.ndarray]:
        """Each baseline's prediction at x. Without training rows there is no average series."""
        is_observed = ~np.isnan(y_context)
        x_context = x_context[is_observed]
        y_context = y_context[is_observed]
        predictions = {"interpolation": interpolate(x_context, y_context, x, self.mean)}
        if len(self.knots):
            average = interpolate(self.knots, self.knot_means, x, self.mean)
            residuals = y_context - interpolate(self.knots, self.knot_means, x_context, self.mean)
            predictions["average series"] = average
            predictions["average + interpolation"] = average + interpolate(x_context, residuals, x, 0.0)
        if x.shape[1] == 1:
            predictions["last value"] = predict_naively(x_context[:, 0], y_context, x[:, 0], (), self.mean)
            if self.periods:
                seasonal = predict_naively(x_context[:, 0], y_context, x[:, 0], self.periods, self.mean)
                predictions["seasonal naive"] = seasonal
        return predictions


def interpolate(x_context: np.ndarray, y_context: np.ndarray, x: np.ndarray, default: float) -> np.ndarray:
    """Linear interpolation that is constant beyond the context; with several inputs, the nearest neighbour."""
    if not len(y_context):
        return np.full(len(x), default)
    if x.shape[1] > 1:
        return y_context[_find_nearest(x_context, x)]
    knots, knot_index = np.unique(x_context[:, 0], return_inverse=True)
    return np.interp(x[:, 0], knots, np.bincount(knot_index, y_context) / np.bincount(knot_index))


def predict_naively(
    context_time: np.ndarray, y_context: np.ndarray, time: np.ndarray, periods: Sequence[float], default: float
) -> np.ndarray:
    """The latest earlier value that has the same phase in the most `periods`, or else the first later value."""
    if not len(y_context):
        return np.full(len(time), default)
    lags = time[:, None] - context_time
    phase_matches = np.zeros(lags.shape)
    for period in periods:
        cycles = lags / period
        phase_matches += np.abs(cycles - cycles.round()) < _PHASE_TOLERANCE
    return y_context[np.lexsort([np.abs(lags), -phase_matches, lags < 0])[:, 0]]


def _find_nearest(candidates: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.square(x[:, None] - candidates).sum(2).argmin(1)
