"""`Batch`: its conversions, masks and input validation."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import make_network, make_random_batch, predict_batch

point_counts = st.integers(0, 6)


def get_sorted_rows(points):
    """Return each task's unmasked `[*x, *y]` rows, sorted."""
    return [sorted(torch.cat([x, y], -1)[mask].tolist()) for x, y, mask in zip(*points, strict=True)]


@given(st.integers(1, 4), point_counts, point_counts)
def test_conversions_contain_every_point_once(num_tasks, num_context, num_targets):
    batch = make_random_batch(num_tasks=num_tasks, num_context=num_context, num_targets=num_targets)
    merged = batch.including_context()
    assert merged.including_context() is merged

    pairs = zip(get_sorted_rows(batch.context), get_sorted_rows(batch.targets), strict=True)
    expected = [sorted(context_rows + target_rows) for context_rows, target_rows in pairs]
    for points in batch.get_all_points(), merged.get_all_points(), merged.targets, merged.packed().get_all_points():
        assert get_sorted_rows(points) == expected


@given(point_counts, st.integers(1, 6), st.integers(1, 6))
def test_packing_with_a_limit_keeps_a_subset_of_the_targets(num_context, num_targets, limit):
    batch = make_random_batch(num_context=num_context, num_targets=num_targets).including_context()
    pairs = zip(get_sorted_rows(batch.packed(limit).targets), get_sorted_rows(batch.targets), strict=True)
    for kept_rows, all_rows in pairs:
        assert len(kept_rows) == min(limit, len(all_rows))
        assert all(row in all_rows for row in kept_rows)


def test_nan_masks_only_its_own_output():
    net = make_network("cnp", y_dim=2).double()
    batch = make_random_batch(y_dim=2)
    partial_targets = [batch.y_target.index_fill(2, torch.tensor(output), math.nan) for output in (0, 1)]
    prediction = predict_batch(net, batch)
    assert_close(sum(map(prediction.log_prob, partial_targets)), prediction.log_prob(batch.y_target))


def test_float64_inputs_are_scaled_before_conversion_to_float32():
    net = make_network()
    x = np.array([[0.0], [0.5]])
    expected = net.predict(x, x, x + 0.25).mean
    net.scaling.x_shift.fill_(1e12)
    assert_close(net.float().predict(x + 1e12, x, x + 0.25 + 1e12).mean, expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (dict(x_context=np.zeros((2, 3))), r"\(2, 3\); expected \[tasks, points, features\]"),
        (dict(y_context=np.zeros((2, 4, 1))), r"\(2, 4, 1\); expected \(2, 3, 1\)"),
        (dict(x_target=np.zeros((2, 1, 5))), r"\(2, 1, 5\); expected \(2, 1, 1\)"),
        (dict(x_target=np.full((2, 5, 1), np.nan)), "nan at task 0, point 0"),
        (dict(y_context=np.full((2, 3, 1), np.inf)), "inf at task 0"),
        (dict(context_mask=np.ones((2, 3))), "expected booleans"),
        (dict(x_context=[[["a"]]]), "not a rectangular array"),
    ],
)
def test_invalid_input_error_states_actual_and_expected(override, message):
    arguments = dict(x_context=np.zeros((2, 3, 1)), y_context=np.zeros((2, 3, 1)), x_target=np.zeros((2, 5, 1)))
    with pytest.raises(ValueError, match=message):
        pnp.Batch(**arguments | override)


def test_shape_error_suggests_swapped_axes():
    values = np.zeros((2, 1, 5))
    with pytest.raises(ValueError, match="swapped"):
        make_network().predict(values, values, values)
