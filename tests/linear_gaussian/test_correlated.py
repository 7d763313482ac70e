"""Serially correlated noise, against the dense Gaussian that it stands for."""

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.bases import MixedEffectsBasis
from tests.support import assert_mean

CONTEXT_SIZE = 23


@pytest.fixture
def net():
    basis = MixedEffectsBasis(1, 1, num_frequencies=3, num_population_frequencies=2, serial_correlation=True)
    with torch.no_grad():
        basis.time_step.fill_(0.05)
        basis.whitened_correlation.fill_(0.4)
    return pnp.LinearNP(1, 1, basis=basis, nodes=1).double()


@pytest.fixture
def dense(net):
    """Unsorted x with a repeated value, a sample y there, and the prior mean and covariance."""
    x = 2 * torch.rand(CONTEXT_SIZE + 4).double() - 1
    x[-1] = x[0] = x[1]
    with torch.no_grad():
        predictor = net.basis(x[None, :, None], net.get_nodes().u)
        noise_scale = net.make_observation_model().compute_noise_scale(predictor).flatten()
        fraction, lengthscale = net.basis.compute_serial_correlation()
    correlation = torch.eye(len(x)).double().lerp((-(x[:, None] - x).abs() / lengthscale).exp(), fraction)
    features = predictor.features[0, :, 0]
    covariance = features @ features.T + noise_scale[:, None] * correlation * noise_scale
    mean = predictor.mean.flatten()
    return x, mean + torch.linalg.cholesky(covariance) @ torch.randn(len(x)).double() / 2, mean, covariance


def condition(y, mean, covariance):
    context, targets = slice(CONTEXT_SIZE), slice(CONTEXT_SIZE, None)
    gain = torch.linalg.solve(covariance[context, context], covariance[context, targets]).T
    posterior_covariance = covariance[targets, targets] - gain @ covariance[context, targets]
    return MultivariateNormal(mean[targets] + gain @ (y - mean)[context], posterior_covariance)


def predict(net, x, y):
    return net.predict(x[:CONTEXT_SIZE], y[:CONTEXT_SIZE], x[CONTEXT_SIZE:], extrapolate=True)


@pytest.mark.parametrize("tile_size", [2**19, 16])
def test_marginals_and_joint_density_are_exact(net, dense, tile_size, monkeypatch):
    monkeypatch.setattr("pyro_np.linear_gaussian.solver.TILE_SIZE", tile_size)
    x, y, mean, covariance = dense
    expected = condition(y, mean, covariance)
    prediction = predict(net, x, y)
    assert_close(prediction.mean[:, 0], expected.mean)
    assert_close(prediction.variance[:, 0], expected.variance)
    assert_close(prediction.log_prob(y[CONTEXT_SIZE:]), expected.log_prob(y[CONTEXT_SIZE:]))


def test_leave_one_out_density_is_exact(net, dense):
    x, y, mean, covariance = dense
    precision = covariance[:CONTEXT_SIZE, :CONTEXT_SIZE].inverse()
    errors = precision @ (y - mean)[:CONTEXT_SIZE] / precision.diag()
    expected = Normal(0, precision.diag().rsqrt()).log_prob(errors)
    assert_close(predict(net, x, y).context_log_prob()[:, 0], expected)


def test_samples_have_exact_mean_and_covariance(net, dense):
    x, y, mean, covariance = dense
    expected = condition(y, mean, covariance)
    errors = predict(net, x, y).sample(20_000)[..., 0] - expected.mean
    assert_mean(errors, 0)
    assert_mean(errors[:, None] * errors[..., None], expected.covariance_matrix)
