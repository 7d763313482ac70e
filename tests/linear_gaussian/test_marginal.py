"""The marginal distribution of a task's points, and its estimates for training."""

import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.linear_gaussian.dense import (
    assert_mean_gradient,
    compute_collapsed_evidence,
    compute_dense_evidence,
    make_exact_network,
    trace_marginal_site,
)
from tests.support import assert_mean, flatten_gradient, make_random_batch


def test_exact_objective_counts_each_point_once():
    net = make_exact_network()
    batch = make_random_batch()
    loss = pnp.Exact(None, shifted=False).differentiable_loss(net.model, None, batch.including_context())
    assert_close(loss, -compute_dense_evidence(net, batch.get_all_points()).sum())


def test_resampled_nodes_give_an_unbiased_gradient():
    net = make_exact_network()
    batch = make_random_batch()
    expected = flatten_gradient(-compute_dense_evidence(net, batch.get_all_points()).sum(), net.parameters())
    assert_mean_gradient(expected, pnp.Exact(2, shifted=False), net, None, batch, run_count=100)


@torch.no_grad()
def test_randomly_shifted_nodes_give_an_unbiased_evidence():
    net = make_exact_network()
    batch = make_random_batch(num_context=2, num_targets=3)
    site = trace_marginal_site(net, batch)
    estimates = [site["fn"].estimate_log_prob(site["value"], True, None)[:, 0] for _ in range(100)]
    net.nodes = 4096
    expected = compute_collapsed_evidence(net, batch)
    assert_mean(((estimate - expected).exp() for estimate in estimates), 1)
