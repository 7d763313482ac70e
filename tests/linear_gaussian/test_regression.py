"""The dual and primal forms of Bayesian linear regression."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from pyro_np.linear_gaussian import solve_dual, solve_primal


@given(st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_dual_and_primal_forms_equal_the_dense_gaussian(row_count, feature_count, dual):
    design = torch.randn(2, row_count, feature_count).double()
    residual = torch.randn(2, row_count, 3).double()
    blocks = zip(design.split(2, 1), residual.split(2, 1), strict=True)
    posterior = solve_dual(design, residual) if dual else solve_primal(blocks)

    marginal = MultivariateNormal(torch.zeros(row_count).double(), design @ design.mT + torch.eye(row_count))
    log_evidence = posterior.log_evidence - row_count * math.log(2 * math.pi) / 2
    assert_close(log_evidence, marginal.log_prob(residual.permute(2, 0, 1)).T)

    identity = torch.eye(feature_count).double().expand(2, -1, -1)
    covariance = (identity + design.mT @ design).inverse()
    root = posterior.multiply_by_root(identity)
    assert_close(posterior.mean, covariance @ design.mT @ residual)
    assert_close(root @ root.mT, covariance)
    assert_close(posterior.compute_stddev(identity), covariance.diagonal(dim1=1, dim2=2).sqrt())
