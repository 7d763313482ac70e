import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import pyro_np as pnp
from pyro_np.tables.truncation import MATCHED_LEVELS, ZeroTruncation
from tests.support import assert_mean


@pytest.mark.parametrize("loc", [-60.0, -3.0, 0.5, 4.0, 30.0])
def test_gaussian_becomes_truncated_normal(loc):
    original = scipy.stats.norm(loc, 2.0)
    expected = scipy.stats.truncnorm(-loc / 2, np.inf, loc, 2.0)
    low, high = original.ppf(MATCHED_LEVELS)[:, None]
    truncation = ZeroTruncation.from_quantiles(low, high, None)
    levels = np.array([[0.01], [0.5], [0.9]])
    np.testing.assert_allclose(truncation.apply(original.ppf(levels)), expected.ppf(levels), rtol=1e-6)
    moments = truncation.adjust_moments(np.array([loc]), np.array([2.0]))
    np.testing.assert_allclose(np.ravel(moments), [expected.mean(), expected.std()], rtol=1e-3)


def test_forecast_below_zero_is_positive_with_some_width_unless_series_is_negative(line_net):
    frame = pd.DataFrame({"id": 0, "t": [0, 6, -15, -40], "y": [20.0, 32, None, None]})
    predictions = pnp.predict_table(line_net, frame)[2:]
    assert ((predictions.y_q05 > 0) & (predictions.y_q05 < predictions.y_mean)).all()
    assert (predictions.y_mean < predictions.y_q95).all()
    samples = torch.tensor(pnp.sample_table(line_net, frame, 2000).y.to_numpy()).view(2000, 4)[:, 2:]
    assert (samples > 0).all()
    assert_mean((samples <= torch.tensor(predictions.y_q95.to_numpy())).double(), 0.95)
    assert pnp.predict_table(line_net, frame.assign(y=frame.y - 21)).y_mean[3] < 0
