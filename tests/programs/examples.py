"""Programs with known posteriors."""

import pyro
import pyro.distributions as dist
import torch
from torch.distributions import MultivariateNormal

X = torch.tensor([-1.5, 0.2, 0.3, 1.0])
Y = torch.tensor([1.0, 0.4, -0.3, -0.8])
LINE_NOISE = 0.5


def simulate_line(x):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    return pyro.sample("y", dist.Normal(weights[0] + weights[1] * x[:, 0], LINE_NOISE).to_event(1))


def compute_line_posterior(x, y):
    """The weights' posterior mean and standard deviation, and the log evidence."""
    design = torch.stack([torch.ones_like(x), x], 1)
    variance = LINE_NOISE**2
    covariance = (torch.eye(2) + design.T @ design / variance).inverse()
    log_evidence = MultivariateNormal(0 * y, design @ design.T + variance * torch.eye(len(x))).log_prob(y)
    return covariance @ design.T @ y / variance, covariance.diag().sqrt(), log_evidence
