import functools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import pyro_np as pnp
from tests.support import assert_mean, make_panel
from tests.tables.column_types import OTHER_COLUMNS, X_COLUMNS, make_typed_frame, parse_cells
from tests.tables.simulation import FIXED_OPTIONS, VISITS, fit_table, fit_tnp, simulate_lines

PREDICTION_COLUMNS = ["y_mean", "y_std", "y_q05", "y_q95", "y_log_density", "outside_training_range"]
#: A series as its rows (t, y). Some are negative or far from the training lines.
SERIES = st.lists(st.tuples(st.integers(-5, 40), st.none() | st.floats(-20, 150)), min_size=1, max_size=8)


@functools.cache
def fit_typed_table(x_type):
    tasks = pnp.data.TableTasks(make_typed_frame(x_type), "id", "t", "y", **FIXED_OPTIONS)
    net = pnp.LinearNP(1, 1, nodes=1)
    pnp.fit(net, tasks, steps=1, progress=False)
    return net


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.generate])
@given(
    x_type=st.sampled_from(list(X_COLUMNS)),
    task_type=st.sampled_from(list(OTHER_COLUMNS)),
    extra_type=st.sampled_from(list(OTHER_COLUMNS)),
    suffix=st.sampled_from([".csv", ".xlsx", ".parquet"]),
    grid=st.sampled_from([None, 4]),
)
def test_input_rows_come_back_equal(tmp_path_factory, x_type, task_type, extra_type, suffix, grid):
    net = fit_typed_table(x_type)
    frame = make_typed_frame(x_type, task_type, extra_type)
    frame.loc[3, "y"] = np.nan
    predictions = pnp.predict_table(net, frame, grid=grid)
    samples = pnp.sample_table(net, frame, 2, grid=grid)
    for result in (predictions, samples):
        for name in ("id", "t", "extra"):
            assert result[name][: len(frame)].tolist() == frame[name].tolist()
            assert grid or result[name].dtype == frame[name].dtype
        assert result.y[: len(frame)].drop(3).tolist() == frame.y.drop(3).tolist()

    path = tmp_path_factory.mktemp("round_trip") / f"table{suffix}"
    pnp.write_table(predictions[list(frame)], path)
    from_file = pnp.predict_table(net, path)
    pd.testing.assert_frame_equal(from_file[PREDICTION_COLUMNS], predictions[PREDICTION_COLUMNS], atol=1e-4)
    for name, type_name in [("id", task_type), ("extra", extra_type)]:
        actual = parse_cells(from_file[name][: len(frame)], type_name)
        assert actual == frame[name].tolist()


@given(series=SERIES, others=st.lists(SERIES, min_size=1, max_size=3))
def test_other_series_change_no_prediction(line_net, series, others):
    rows = [(index, t, y) for index, points in enumerate([series, *others]) for t, y in points]
    frame = pd.DataFrame(rows, columns=["id", "t", "y"]).astype({"y": float})
    alone = pnp.predict_table(line_net, frame[frame.id == 0])
    together = pnp.predict_table(line_net, frame)[frame.id == 0]
    pd.testing.assert_frame_equal(alone, together, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "Float64", "str"])
def test_samples_keep_dtype_of_y(line_net, dtype):
    frame = pd.DataFrame({"id": 0, "t": [0, 6], "y": pd.Series([50.5, None]).astype(dtype)})
    samples = pnp.sample_table(line_net, frame, 2)
    assert samples.y.dtype == frame.y.dtype
    assert samples.y[0] == frame.y[0]
    assert 50 < float(samples.y[1]) < 75


def test_every_observed_row_is_context(line_net):
    frame = pd.DataFrame({"id": 0, "t": np.linspace(0, 24, 1000)})
    frame["y"] = 50 + 2 * frame.t
    raised = frame.assign(y=frame.y + (frame.index == 501))
    assert pnp.predict_table(line_net, frame).y_mean[500] < pnp.predict_table(line_net, raised).y_mean[500]


def test_samples_keep_observed_values_and_have_predicted_moments(line_net):
    frame = pd.DataFrame({"id": ["b", "a", "b", "b"], "t": [12, 3, 0, 24], "y": [None, None, 55.0, None]})
    samples = pnp.sample_table(line_net, frame, 2000)
    y = torch.tensor(samples.y.to_numpy()).view(2000, 4)
    assert list(samples.draw[:5]) == [0, 0, 0, 0, 1]
    assert (y[:, 2] == 55).all()
    assert_mean(y[:, [0, 1, 3]], torch.tensor(pnp.predict_table(line_net, frame).y_mean.to_numpy())[[0, 1, 3]])
    assert y[:, [0, 3]].T.corrcoef()[0, 1] > 0.8
    assert len(pnp.predict_table(line_net, frame, grid=5)) == 4 + 2 + 5


def test_log_density_of_several_outputs_leaves_whole_row_out():
    frame = simulate_lines(20, VISITS)
    frame["z"] = frame.y / 2 + np.sin(frame.index)
    net = fit_table(frame, y=["y", "z"], **FIXED_OPTIONS)
    values = frame[["y", "z"]].to_numpy()
    expected = net.predict(VISITS[1:], values[1:4], [0]).log_prob([[np.nan, values[0, 1]]])
    assert pnp.predict_table(net, frame[:4]).z_log_density[0] == pytest.approx(expected.item(), abs=1e-4)


def test_units_and_row_order_do_not_change_predictions():
    frame = make_panel()
    days = pd.Timestamp("2020-01-01") + frame.day * pd.Timedelta(hours=1)
    converted = frame.assign(day=days, level=1e6 + 1e3 * frame.level).sample(frac=1, random_state=0)
    results = []
    for table in (frame, converted):
        torch.manual_seed(0)
        query = table.assign(level=table.level.where(table.index % 2 == 0))
        results.append(pnp.predict_table(fit_tnp(table)[0], query))
    assert list(results[1].index) == list(converted.index)
    for name, shift in [("mean", 1e6), ("std", 0), ("q05", 1e6), ("q95", 1e6)]:
        actual = (results[1][f"level_{name}"].sort_index() - shift) / 1e3
        np.testing.assert_allclose(actual, results[0][f"level_{name}"], atol=1e-3)


def test_predictions_match_network_and_flag_extrapolation():
    net, _ = fit_tnp(make_panel())
    rows = [("a", 9, None), ("b", 1, 500.0), ("a", 1, 2.0), ("c", 3, None), ("a", 2, None)]
    result = pnp.predict_table(net, pd.DataFrame(rows, columns=["id", "day", "level"]))
    expected = net.predict([[1.0]], [[2.0]], [[1.0], [2.0]])
    np.testing.assert_allclose(result.level_q95[[2, 4]], expected.quantile(0.95)[:, 0], rtol=1e-5)
    assert list(result.outside_training_range) == [True, True, False, False, False]
    assert [ax.get_title() for ax in pnp.plot.series(net, result).flat] == ["a", "b", "c"]


def test_encoder_network_leaves_unsupported_rows_empty():
    rows = [("a", 0, 1.0), ("a", 2.5, None), ("a", 3, None), ("b", 2.5, 1.0), ("b", 3, None), ("c", 7, None)]
    rows += [("long", day % 6, 0.0) for day in range(100)]
    result = pnp.predict_table(fit_tnp(make_panel())[0], pd.DataFrame(rows, columns=["id", "day", "level"]))
    assert list(result.level_mean.isna()) == list(result.outside_training_range) == [False, True, False, *[True] * 103]
