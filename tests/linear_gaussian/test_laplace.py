"""The Laplace approximation against importance sampling."""

import math

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.linear_gaussian.dense import make_exact_network
from tests.support import assert_mean, make_random_batch, predict_batch


@pytest.mark.parametrize("likelihood", ["poisson", "bernoulli", "student-t"])
def test_laplace_evidence_and_guide_are_close_to_the_models(likelihood):
    def compute_y(x):
        return (2 * x.sin()).exp().round() if likelihood == "poisson" else (x > 0).double()

    net = make_exact_network(likelihood=likelihood)
    design = make_random_batch(num_context=8, num_targets=5)
    x_context = design.x_context
    x_target = design.x_target
    batch = pnp.Batch(
        x_context, compute_y(x_context), x_target, compute_y(x_target), design.context_mask, design.target_mask
    )
    sampler = pnp.TaskImportance(net.model, net.guide, 20_000).run(batch)
    prediction = predict_batch(net, batch)
    assert (sampler.get_ESS() > 2000).all()
    assert_close(prediction.log_prob(batch.y_target), sampler.get_log_normalizer(), atol=0.1, rtol=0)
    first_target = batch.y_target.where(torch.arange(5)[:, None] < 1, math.nan)
    assert_close(
        prediction.marginal_log_prob(batch.y_target)[:, 0], prediction.log_prob(first_target), atol=1e-3, rtol=0
    )

    single_task = net.predict(x_context[0], batch.y_context[0], x_target[0])
    samples = single_task.sample(4000)
    quantile = single_task.quantile(0.7)
    assert_mean(samples, single_task.mean)
    assert_mean((samples <= quantile).double(), single_task.cdf(quantile))
    assert_close(single_task.covariance.diag(), single_task.variance[:, 0], rtol=1e-3, atol=0)
