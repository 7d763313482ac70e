"""Outliers and extra noise in a context."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Cauchy, MultivariateNormal
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.linear_gaussian import Problems
from tests.support import make_network

X_CONTEXT = torch.rand(40, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 4 - 2
#: Within the range of the context.
X_TARGET = torch.linspace(-1.4, 1.8, 50, dtype=torch.float64)
STANDARD_NOISE = torch.randn(40, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def compute_signal(x):
    return 0.7 * torch.sin(2 * x)


def add_outliers(offsets):
    y = compute_signal(X_CONTEXT) + 0.02 * STANDARD_NOISE
    y[list(offsets)] += torch.tensor(list(offsets.values()), dtype=torch.float64)
    return y


@pytest.fixture(scope="module")
def net():
    return pnp.pretrained("gp-rbf/linear-np")


@pytest.mark.parametrize("offsets", [{3: 1.5}, {3: -0.4, 11: 2.0, 20: 0.9, 31: -1.2}, {7: 999.0}])
def test_outliers_are_reported_and_discounted(net, offsets):
    prediction = net.predict(X_CONTEXT, add_outliers(offsets), X_TARGET)
    assert (prediction.outlier_probability[:, 0] > 0.5).nonzero()[:, 0].tolist() == list(offsets)
    assert (prediction.mean[:, 0] - compute_signal(X_TARGET)).abs().max() < 0.1
    assert prediction.stddev.median() < 0.04


@pytest.mark.parametrize("noise", [0.1, 0.2, 0.6])
def test_extra_noise_is_estimated_and_smoothed(net, noise):
    prediction = net.predict(X_CONTEXT, compute_signal(X_CONTEXT) + noise * STANDARD_NOISE, X_TARGET)
    assert (prediction.mean[:, 0] - compute_signal(X_TARGET)).square().mean().sqrt() < 0.7 * noise
    assert 0.6 * noise < prediction.noise_variance.mean().sqrt() < 1.6 * noise


def test_noisy_context_may_be_smoother_than_training(net):
    """The targets reach beyond the context, where the lengthscales of training revert to the mean too soon."""
    x = torch.linspace(-1.9, 1.9, 200, dtype=torch.float64)
    prediction = net.predict(X_CONTEXT, compute_signal(X_CONTEXT) + 0.1 * STANDARD_NOISE, x)
    assert (prediction.mean[:, 0] - compute_signal(x)).square().mean().sqrt() < 0.1


def test_clean_context_is_unchanged(net):
    plain = pnp.pretrained("gp-rbf/linear-np")
    plain.contamination = False
    actual, expected = (model.predict(X_CONTEXT, add_outliers({}), X_TARGET) for model in (net, plain))
    assert torch.equal(actual.mean, expected.mean)
    assert not actual.outlier_probability.any()


def test_context_in_other_units_is_still_refused(net):
    with pytest.raises(ValueError, match="y_context holds"):
        net.predict(X_CONTEXT, 1000 * add_outliers({}), X_TARGET)


def test_scenario_weight_is_the_dense_density_of_inliers_and_outliers(net):
    y = add_outliers({3: 1.5})
    with torch.no_grad():
        mixture = net.adapt_posterior(net.condition(X_CONTEXT, y).encoded)
        node = int(mixture.compute_log_joint().argmax())
        best = mixture.problems.select(torch.tensor([node]))
        predictor = mixture.model.compute_predictor(mixture.x, Problems(best.u, best.task_index), net.latent_dim)
    is_inlier = torch.arange(40) != 3
    features = predictor.features[0, is_inlier, 0].double()
    noise = mixture.model.observation.compute_noise_scale(predictor)[0, is_inlier, 0] * best.noise_factor
    inliers = MultivariateNormal(
        predictor.mean[0, is_inlier, 0].double(), features @ features.T + noise.square().diag()
    )
    log_prior = math.log(1e-3 / net.nodes)
    expected = log_prior + inliers.log_prob(y[is_inlier]) + Cauchy(y.median(), 3.0).log_prob(y[3])
    assert_close(mixture.compute_log_joint()[0, node], expected, atol=1e-3, rtol=0)


@settings(max_examples=4)
@given(st.permutations(range(40)))
def test_detection_depends_on_neither_order_nor_masks_nor_other_tasks(net, order):
    y = add_outliers({3: 1.5, 20: -1.0})
    expected = net.predict(X_CONTEXT, y, X_TARGET[:3])
    x = torch.stack([torch.cat([X_CONTEXT[:1], X_CONTEXT[order]]), torch.linspace(-2, 2, 41)])[..., None]
    y = torch.stack([torch.cat([y.new_full((1,), math.nan), y[order]]), 0.3 * torch.cat([STANDARD_NOISE, y[:1]])])
    actual = net.predict(x, y[..., None], X_TARGET[:3, None].expand(2, -1, -1))
    assert_close(actual.mean[0], expected.mean, atol=1e-4, rtol=0)
    assert_close(actual.outlier_probability[0, 1:], expected.outlier_probability[order], atol=1e-3, rtol=0)


def test_densities_samples_and_functions_leave_outliers_out(net):
    known = net.condition(X_CONTEXT, add_outliers({3: 1.5}))
    prediction = known.predict(X_TARGET)
    signal = compute_signal(X_TARGET)
    assert prediction.log_prob(signal) / len(signal) > 2
    assert (prediction.sample(50, noise=False)[..., 0] - signal).abs().max() < 0.25
    assert (known.function("f")(X_TARGET)[:, 0] - signal).abs().max() < 0.25
    assert prediction.context_log_prob().argmin() == 3


def test_outlier_in_a_long_context_is_found(net):
    x = torch.linspace(-2, 2, 600, dtype=torch.float64)
    y = compute_signal(x) + 0.02 * torch.randn(600)
    y[::50] += 1.0
    prediction = net.predict(x, y, X_TARGET)
    assert torch.equal(prediction.outlier_probability[:, 0] > 0.5, torch.arange(600) % 50 == 0)


@pytest.mark.parametrize(("likelihood", "y_dim"), [("student-t", 1), ("positive", 1), ("normal", 2)])
def test_every_continuous_likelihood_detects_an_outlier(likelihood, y_dim):
    net = make_network("linear-np", y_dim=y_dim, likelihood=likelihood).double()
    y = (2 + 0.1 * X_CONTEXT)[:, None].repeat(1, y_dim)
    if likelihood == "positive":
        net.likelihood.initialize_from_data(torch.logspace(-1, 1, 20)[:, None])
    y[5, -1] = 1e4
    probability = net.predict(X_CONTEXT, y, X_TARGET).outlier_probability
    assert (probability > 0.5).nonzero().tolist() == [[5, y_dim - 1]]


def test_contamination_of_a_discrete_likelihood_is_refused():
    with pytest.raises(ValueError, match="contamination"):
        pnp.LinearNP(1, 1, likelihood="poisson", contamination=True)


def test_known_noise_replaces_the_learned_noise(net):
    y = add_outliers({3: 1.0})
    variance = torch.full_like(y, math.nan).index_fill(0, torch.tensor(3), 1e6)
    known = net.condition(X_CONTEXT[:20], y[:20], noise_variance=variance[:20]).condition(X_CONTEXT[20:], y[20:])
    actual = known.predict(X_TARGET)
    expected = net.predict(X_CONTEXT, y.where(variance.isnan(), math.nan), X_TARGET)
    assert_close(actual.mean, expected.mean, atol=0.01, rtol=0)
    assert actual.outlier_probability.max() < 0.01
