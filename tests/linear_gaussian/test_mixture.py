"""`linear_gaussian` alone, with no network: polynomial regression whose coefficient scale is uncertain."""

import pyro
import torch
from pyro import poutine
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from pyro_np.likelihoods import Normal
from pyro_np.linear_gaussian import (
    LinearGaussianModel,
    LinearPredictor,
    MarginalDistribution,
    MixturePosterior,
    ObservationModel,
    SobolQuadrature,
)

NOISE_SCALE = 0.3
LIKELIHOOD = Normal(1, 0.0, "heteroskedastic")
QUADRATURE = SobolQuadrature(8)


class PolynomialFeatures:
    """exp(u) (1, x, x^2)."""

    num_features = 3

    def count_active_features(self, x):
        return self.num_features

    def evaluate(self, x, task_index, u, num_features):
        x = x[task_index]
        features = u.exp()[:, None, None] * x[..., None] ** torch.arange(num_features)
        noise = LIKELIHOOD.invert_scale(torch.full_like(x, NOISE_SCALE))
        return LinearPredictor(torch.zeros_like(x), features, noise[..., None])


def make_posterior(x, y):
    model = LinearGaussianModel(PolynomialFeatures(), ObservationModel(LIKELIHOOD, torch.zeros(1), torch.ones(1)))
    return MixturePosterior(model, QUADRATURE(u_dim=1).to(x).expand(len(x)), x, y, torch.ones_like(y, dtype=torch.bool))


def compute_dense_log_joint(x, y):
    """log p(node, y): `[tasks, nodes]`."""
    u, log_weights = QUADRATURE(u_dim=1).to(x)
    design = u.exp()[:, None] * x[:, None] ** torch.arange(3)
    covariance = design @ design.mT + NOISE_SCALE**2 * torch.eye(x.shape[1], dtype=x.dtype)
    return MultivariateNormal(x.new_zeros(x.shape[1]), covariance).log_prob(y.mT) + log_weights


def test_node_weights_equal_the_dense_mixture():
    x, y = torch.randn(2, 4, 6, 1, dtype=torch.float64)
    assert_close(make_posterior(x, y).compute_log_joint(), compute_dense_log_joint(x, y))


def test_marginal_distribution_is_a_site_of_any_pyro_program():
    def model(x, y):
        context = make_posterior(x[:, :2], y[:, :2])
        observed = torch.ones_like(y[:, 2:], dtype=torch.bool)
        with pyro.plate("tasks", len(x), dim=-2):
            pyro.sample("y", MarginalDistribution(context, x[:, 2:], observed, QUADRATURE), obs=y[:, None, 2:])

    x, y = torch.randn(2, 4, 6, 1, dtype=torch.float64)
    expected = compute_dense_log_joint(x, y).logsumexp(1) - compute_dense_log_joint(x[:, :2], y[:, :2]).logsumexp(1)
    assert_close(poutine.trace(model).get_trace(x, y).log_prob_sum(), expected.sum())
