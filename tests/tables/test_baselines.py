import numpy as np

from pyro_np.tables.baselines import Baselines


def test_naive_baselines_repeat_last_value_and_last_season():
    x_context = np.arange(10.0)[:, None]
    y_context = 10 * np.arange(10.0)
    y_context[8] = np.nan
    predictions = Baselines(x_context, y_context, [4.0]).predict(x_context, y_context, np.array([[10.0], [12], [15]]))
    assert predictions["last value"].tolist() == [90, 90, 90]
    assert predictions["seasonal naive"].tolist() == [60, 40, 70]
