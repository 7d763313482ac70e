"""A small `LinearNP`, and its densities as dense Gaussians: the reference for the exact identities."""

import torch
from pyro import poutine
from torch.distributions import MultivariateNormal

import pyro_np as pnp
from tests.support import assert_mean, flatten_gradient, make_network


def make_exact_network(x_dim=1, y_dim=1, **options):
    """A float64 `LinearNP` with perturbed weights, a y scaling, and enough noise to spread the weight over nodes.

    Every test of an exact identity builds its network here.
    """
    if "basis" in options:  # A given basis and quadrature take no options for their sizes.
        options |= dict(width=32, waves=None, rank=None, nodes=None)
    net = make_network("linear-np", x_dim, y_dim, **{"min_scale": 0.4, "contamination": False} | options).double()
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        if isinstance(net.likelihood, pnp.likelihoods.LocationScale):
            net.scaling.y_shift.fill_(0.3)
            net.scaling.y_scale.fill_(1.7)
    return net


def make_dense_gaussians(net, x):
    """p(y | u) at each quadrature node, for one task's x `[points, x_dim]`, with y flattened."""
    u = net.get_nodes().to(x).u
    task_index = torch.zeros(len(u), dtype=torch.long)
    predictor = net.make_observation_model().adapt(net.basis.evaluate(x[None], task_index, u, net.latent_dim))
    noise = net.likelihood(predictor.get_outputs(), net.scaling.y_shift, net.scaling.y_scale)
    root = (predictor.features * net.scaling.y_scale[:, None]).flatten(1, 2)
    return MultivariateNormal(noise.loc.flatten(1), root @ root.mT + noise.variance.flatten(1).diag_embed())


def compute_dense_log_joint(net, x, y):
    """log p(node, y) of one task: `[nodes]`."""
    return make_dense_gaussians(net, x).log_prob(y.flatten()) + net.get_nodes().log_weights


def compute_dense_evidence(net, points):
    """log p(y) of each task's unmasked `points`: `[tasks]`."""
    tasks = zip(*points, strict=True)
    return torch.stack([compute_dense_log_joint(net, x[mask], y[mask]).logsumexp(0) for x, y, mask in tasks])


def compute_conditional_evidence(net, batch):
    """log p(targets | context): `[tasks]`."""
    return compute_dense_evidence(net, batch.context.join(batch.targets)) - compute_dense_evidence(net, batch.context)


def trace_marginal_site(net, batch):
    """The site "y" of `net.collapsed_model`."""
    return poutine.trace(net.collapsed_model).get_trace(batch).nodes["y"]


def compute_collapsed_evidence(net, batch):
    """The log density of all of each task's points under `net.collapsed_model`: `[tasks]`."""
    site = trace_marginal_site(net, batch)
    return site["fn"].log_prob(site["value"])[:, 0]


def assert_mean_gradient(expected, objective, net, guide, batch, run_count):
    """Assert that the gradient of `objective` has the mean `expected` in 12 random directions, with a small error."""
    directions = torch.randn(len(expected), 12, dtype=torch.float64)
    losses = (objective.differentiable_loss(net.model, guide, batch) for _ in range(run_count))
    samples = [flatten_gradient(loss, net.parameters()) @ directions for loss in losses]
    assert_mean(samples, expected @ directions)
    standard_error = torch.stack(samples).std(0).norm() / run_count**0.5
    assert standard_error < 0.15 * (expected @ directions).norm(), "the estimate is too noisy to detect a bias"
