"""A trained network in other units."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.ranges import Ranges
from pyro_np.seeding import use_seed
from tests.support import (
    SMALL_CONFIGS,
    fit_briefly,
    make_network,
    make_panel,
    make_random_batch,
    predict_batch,
)

X_LOC = torch.tensor([1985.0, 3e-6], dtype=torch.float64)
X_SCALE = torch.tensor([35.0, 1e-6], dtype=torch.float64)
Y_LOC = torch.tensor([14.0, -1e4], dtype=torch.float64)
Y_SCALE = torch.tensor([0.5, 300.0], dtype=torch.float64)
#: The image of [-1, 1] in each input.
X_RANGE = torch.stack([X_LOC - X_SCALE, X_LOC + X_SCALE], dim=1)


def make_trained_network(name="np", x_dim=2, y_dim=2, **options):
    """A network that records training on x in [-1, 1], and has a standardization of y other than the identity."""
    net = make_network(name, x_dim, y_dim, **options).double()
    net.ranges = Ranges([[-1.0] * x_dim, [1.0] * x_dim], [[-5.0] * y_dim, [5.0] * y_dim], [0, 10])
    net.scaling.y_shift.fill_(0.3)
    net.scaling.y_scale.fill_(1.7)
    return net


def convert_batch(batch, x_loc=X_LOC, x_scale=X_SCALE, y_loc=Y_LOC, y_scale=Y_SCALE):
    context = x_loc + x_scale * batch.x_context, y_loc + y_scale * batch.y_context
    targets = x_loc + x_scale * batch.x_target, y_loc + y_scale * batch.y_target
    return pnp.Batch(*context, *targets, batch.context_mask, batch.target_mask)


def assert_equivariant(net, rescaled, batch, converted, y_loc, y_scale):
    expected = predict_batch(net, batch, extrapolate=True)
    actual = predict_batch(rescaled, converted, extrapolate=True)
    options = {"equal_nan": True, "rtol": 1e-5, "atol": 1e-5}
    assert_close((actual.mean - y_loc) / y_scale, expected.mean.double(), **options)
    assert_close(actual.stddev / y_scale, expected.stddev.double(), **options)
    log_jacobian = batch.target_mask.sum(1) * y_scale.log().sum()
    assert_close(actual.log_prob(converted.y_target) + log_jacobian, expected.log_prob(batch.y_target), **options)


@pytest.mark.parametrize(
    ("name", "likelihood"),
    [*((name, "normal") for name in SMALL_CONFIGS), ("np", "student-t"), ("linear-np", "student-t")],
)
def test_predictions_are_equivariant(name, likelihood):
    net = make_trained_network(name, likelihood=likelihood)
    batch = make_random_batch(2, 2)
    assert_equivariant(net, net.rescale(X_RANGE, Y_LOC, Y_SCALE), batch, convert_batch(batch), Y_LOC, Y_SCALE)


@pytest.mark.parametrize("name", ["np", "linear-np"])
def test_positive_likelihood_is_equivariant_to_scale(name):
    net = make_trained_network(name, likelihood="positive")
    batch = convert_batch(make_random_batch(2, 2), 0, torch.ones(2).double(), 2, torch.full([2], 0.3).double())
    net.likelihood.initialize_from_data(batch.y_target[batch.target_mask])
    rescaled = net.rescale(X_RANGE, y_scale=Y_SCALE)
    assert_equivariant(net, rescaled, batch, convert_batch(batch, y_loc=0), 0, Y_SCALE)


def test_counts_take_a_new_x_range():
    net = make_trained_network("linear-np", 1, 1, likelihood="poisson")
    actual = net.rescale((0, 100)).predict([25.0, 50.0], [1, 4], [75.0]).mean
    assert_close(actual, net.predict([-0.5, 0.0], [1, 4], [0.5]).mean)


@pytest.mark.parametrize("name", ["np", "conv-np", "linear-np"])
def test_functions_are_equivariant(name):
    net = make_trained_network(name)
    x = 2 * torch.rand(5, 2).double() - 1
    with use_seed(0):
        expected = net.function("f", (-1, 1))(x)
    with use_seed(0):
        actual = net.rescale(X_RANGE, Y_LOC, Y_SCALE).function("f", X_RANGE)(X_LOC + X_SCALE * x)
    assert_close(actual, Y_LOC + Y_SCALE * expected)


@given(st.floats(-1e4, 1e4), st.floats(1e-2, 1e4))
def test_inverse_map_restores_the_standardization(loc, scale):
    net = make_trained_network()
    restored = net.rescale((loc, loc + scale), loc, scale).rescale((-1, 1), -loc / scale, 1 / scale)
    assert_close(restored.state_dict(), net.state_dict())
    assert_close(restored.ranges.y, net.ranges.y)


def test_ranges_follow_the_units_and_refusals_name_rescale():
    net = pnp.pretrained("gp-rbf/np")
    with pytest.raises(ValueError, match=r"x_context holds 1960.*rescale\(x_range="):
        net.predict([1960.0], [0.0], [2000.0])
    with pytest.raises(ValueError, match=r"y_context holds 14.*rescale\(y_loc="):
        net.predict([0.0], [14.0], [1.0])
    rescaled = net.rescale((1950, 2020), 14, 0.5)
    assert rescaled.predict([1960.0], [14.0], [2000.0]).mean.isfinite().all()
    with pytest.raises(ValueError, match="far outside the 1950 to 2020"):
        rescaled.predict([0.0], [14.0], [1.0])


@pytest.mark.parametrize("name", ["np", "conv-np", "linear-np"])
def test_function_refuses_x_in_other_units(name):
    net = make_trained_network(name, 1, 1)
    x = torch.linspace(19, 20, 5)[:, None]
    with pytest.raises(ValueError, match="rescale"):
        net.function("f", (19, 20))(x)
    assert net.function("f", (19, 20), extrapolate=True)(x).isfinite().all()


def test_rescaled_network_and_its_guide_survive_saving(tmp_path):
    net = make_trained_network()
    guide = pnp.guides.Amortised(net)
    pnp.save(tmp_path / "original", net, guide)
    pnp.save(tmp_path / "rescaled", pnp.load(tmp_path / "original").rescale(X_RANGE, Y_LOC, Y_SCALE))
    loaded = pnp.load(tmp_path / "rescaled")
    batch = make_random_batch(2, 2)
    converted = convert_batch(batch)
    assert_equivariant(net, loaded, batch, converted, Y_LOC, Y_SCALE)
    actual = pnp.load_guide(tmp_path / "rescaled", loaded).posterior(loaded.prepare(converted))
    assert_close(actual.mean, guide.posterior(net.prepare(batch)).mean)


def test_further_training_keeps_the_new_units():
    rescaled = make_trained_network().rescale(X_RANGE, Y_LOC, Y_SCALE)
    batch = make_random_batch(2, 2)
    fit_briefly(rescaled, [convert_batch(batch)])
    assert_close(rescaled.scaling.x_shift, X_LOC)
    with pytest.raises(ValueError, match="expected the same units"):
        fit_briefly(rescaled, [batch])


def test_original_source_is_not_used_for_scoring():
    rescaled = pnp.pretrained("gp-rbf/np").rescale(y_loc=14)
    assert rescaled.provenance["rescaled"]["from"]["data"] == "gp-rbf"
    with pytest.raises(ValueError, match="does not name a source"):
        pnp.data.load_evaluation_source(rescaled)


def test_from_range_replaces_a_missing_training_range():
    net = pnp.pretrained("gp-rbf/np")
    net.ranges = None
    with pytest.raises(ValueError, match="from_range"):
        net.rescale((0, 1))
    actual = net.rescale((0, 1), from_range=(-2, 2)).predict([0.5], [0.2], [0.75]).mean
    assert_close(actual, net.predict([0.0], [0.2], [1.0]).mean)


@pytest.mark.parametrize(
    ("likelihood", "options", "message"),
    [
        ("normal", {"x_range": (1, 0)}, "x_range is"),
        ("normal", {"x_range": [(0, 1)] * 3}, "each of 2 inputs"),
        ("normal", {"y_scale": -1}, "y_scale is -1"),
        ("normal", {"y_loc": math.nan}, "y_loc is nan"),
        ("normal", {"y_loc": [0, 1, 2]}, "each of 2 outputs"),
        ("normal", {"from_range": (0, 1)}, "x_range is None"),
        ("positive", {"y_loc": 1}, "Positive likelihood"),
        ("share", {"y_scale": 2}, "Share likelihood"),
        ("poisson", {"y_scale": 2}, "Poisson likelihood"),
        ("bernoulli", {"y_loc": 1}, "Bernoulli likelihood"),
    ],
)
def test_invalid_maps_are_refused(likelihood, options, message):
    with pytest.raises(ValueError, match=message):
        make_trained_network(likelihood=likelihood).rescale(**options)


def test_untrained_and_table_networks_are_refused():
    net = make_network()
    with pytest.raises(ValueError, match="untrained"):
        net.rescale(y_scale=2)
    fit_briefly(net, pnp.data.TableTasks(make_panel(), task="id", x="day", y="level"))
    with pytest.raises(ValueError, match="TableSchema fixes its units"):
        net.rescale(y_scale=2)
