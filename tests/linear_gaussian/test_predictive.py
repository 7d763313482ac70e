"""The posterior predictive against dense Gaussians."""

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.linear_gaussian import solver
from tests.linear_gaussian.dense import (
    compute_collapsed_evidence,
    compute_conditional_evidence,
    compute_dense_log_joint,
    make_dense_gaussians,
    make_exact_network,
)
from tests.support import make_random_batch, predict_batch


def compute_dense_moments(net, x_context, y_context, x_target):
    """The mean and covariance of one task's flattened targets, by the law of total covariance over the nodes."""
    joint = make_dense_gaussians(net, torch.cat([x_context, x_target]))
    split = y_context.numel()
    prior_covariance = joint.covariance_matrix
    gain = prior_covariance[:, split:, :split] @ prior_covariance[:, :split, :split].inverse()
    residuals = y_context.flatten() - joint.mean[:, :split]
    means = joint.mean[:, split:] + (gain @ residuals[..., None])[..., 0]
    covariances = prior_covariance[:, split:, split:] - gain @ prior_covariance[:, :split, split:]
    weights = compute_dense_log_joint(net, x_context, y_context).softmax(0)
    mean = weights @ means
    offsets = means - mean
    return mean, (weights[:, None, None] * (covariances + offsets[:, None] * offsets[..., None])).sum(0)


@pytest.mark.parametrize(("num_context", "tile_size"), [(3, 2**20), pytest.param(70, 200, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("x_dim", "y_dim", "options"), [(1, 1, {"seasonal": True}), (2, 2, {}), (1, 2, {"components": 3})]
)
def test_prediction_equals_the_dense_mixture(x_dim, y_dim, options, num_context, tile_size, monkeypatch):
    monkeypatch.setattr(solver, "TILE_SIZE", tile_size)
    net = make_exact_network(x_dim, y_dim, **options)
    batch = make_random_batch(x_dim, y_dim, num_context=num_context)
    prediction = predict_batch(net, batch)
    assert_close(prediction.log_prob(batch.y_target), compute_conditional_evidence(net, batch))
    first_target = batch.keep_targets(torch.arange(7) < 1)
    assert_close(prediction.marginal_log_prob(batch.y_target)[:, 0], compute_conditional_evidence(net, first_target))

    mean, covariance = compute_dense_moments(net, batch.x_context[0], batch.y_context[0], batch.x_target[0])
    assert_close(prediction.mean[0].flatten(), mean)
    assert_close(prediction.covariance[0], covariance)
    assert_close(prediction.variance[0].flatten(), covariance.diag())


def test_densities_obey_the_chain_rule():
    net = make_exact_network()
    x = torch.randn(9).double()
    y = torch.randn(9).double()
    prior = net.condition(x[:0], y[:0])
    chained = prior.predict(x[:4]).log_prob(y[:4]) + prior.condition(x[:4], y[:4]).predict(x[4:]).log_prob(y[4:])
    assert_close(chained, prior.predict(x).log_prob(y))
    batch = pnp.Batch(*(values[None, :, None] for values in (x[:2], y[:2], x[2:], y[2:])))
    assert_close(chained, compute_collapsed_evidence(net, batch)[0])
