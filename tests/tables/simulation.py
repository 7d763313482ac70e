"""Simulated tables with the columns id, t and y, and the steps that the tests of the table model share."""

import numpy as np
import pandas as pd

import pyro_np as pnp
from tests.support import fit_briefly, make_network

#: With these options there is no model selection, which takes most of a small table's training time.
FIXED_OPTIONS = frozendict(outcome="real", origin="shared", season=None)
VISITS = [0, 6, 12, 24]


def simulate_table(series_count, times, simulate_y, seed=0):
    """`times` is a sequence or a count. `simulate_y(t, rng)` gives the y of one series."""
    rng = np.random.default_rng(seed)
    t = np.arange(times, dtype=float) if isinstance(times, int) else np.array(times, float)
    y = np.concatenate([simulate_y(t, rng) for _ in range(series_count)])
    return pd.DataFrame({"id": np.arange(series_count).repeat(len(t)), "t": np.tile(t, series_count), "y": y})


def simulate_lines(series_count, times, seed=0):
    """Straight lines with a random intercept and slope, and noise of standard deviation 1."""
    rng = np.random.default_rng(seed)
    frame = simulate_table(series_count, times, lambda t, _: t)
    line = rng.normal(50, 5, series_count)[frame.id] + rng.normal(2, 0.3, series_count)[frame.id] * frame.t
    return frame.assign(y=line + rng.normal(0, 1, len(frame)))


def fit_table(table, y="y", task="id", **options):
    tasks = pnp.data.TableTasks(table, task, "t", y, **options)
    net = pnp.recipe(data=tasks).build_network(tasks)
    pnp.fit(net, tasks, progress=False)
    return net


def fit_tnp(panel, **network_options):
    """A briefly trained encoder network and its tasks, for a table from `make_panel`."""
    net = make_network("tnp", **network_options)
    tasks = pnp.data.TableTasks(panel, "id", "day", "level")
    fit_briefly(net, tasks)
    return net, tasks


def predict_masked_rows(net, frame, mask):
    """Predictions for the rows in `mask`, with the true value in column y."""
    return pnp.predict_table(net, frame.assign(y=frame.y.mask(mask))).assign(y=frame.y)[mask]


def compute_rmse(predictions):
    return ((predictions.y_mean - predictions.y) ** 2).mean() ** 0.5


def compute_coverage(predictions):
    """Of the 90% intervals, which must not reach it by being far wider than the errors."""
    assert (predictions.y_q95 - predictions.y_q05).median() < 10 * compute_rmse(predictions) + 1
    return predictions.y.between(predictions.y_q05, predictions.y_q95).mean()
