"""The SMC core on targets with known normalizers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal
from torch.testing import assert_close

from pyro_np.tempering import StudentMixture, run_smc
from tests.support import assert_mean


def temper(compute_log_target, size, num_tasks=2, differentiable=False):
    def compute_log_densities(position):
        return Normal(0.0, 1.0).log_prob(position).sum(-1), compute_log_target(position)

    return run_smc(compute_log_densities, torch.randn(1000, num_tasks, size, dtype=torch.float64), differentiable)


def test_each_task_reaches_its_own_target_and_normalizer():
    loc = torch.tensor([[1.0], [-0.5]])
    scale = torch.tensor([[0.01], [0.8]])
    log_normalizer = torch.tensor([3.0, -40.0], dtype=torch.float64)
    result = temper(lambda position: Normal(loc, scale).log_prob(position).sum(-1) + log_normalizer, 3)
    assert_close(result.log_evidence, log_normalizer, atol=0.1, rtol=0)
    assert_close(result.path_log_evidence, log_normalizer, atol=0.6, rtol=0)
    assert_mean(result.position, loc)
    assert_mean((result.position - loc).square(), scale.square())


def test_modes_of_different_widths_get_their_weights():
    def compute_log_target(position):
        narrow = Normal(1.0, 0.03).log_prob(position).sum(-1) + math.log(0.7)
        return narrow.logaddexp(Normal(-1.0, 0.2).log_prob(position).sum(-1) + math.log(0.3))

    assert_mean((temper(compute_log_target, 2).position[..., 0] > 0).double(), 0.7)


def test_nan_counts_as_zero_density():
    result = temper(lambda position: Normal(0.0, 1.0).log_prob(position).sum(-1) + 0 * position[..., 0].log(), 2)
    assert result.position[..., 0].min() > 0
    assert result.log_evidence.tolist() == pytest.approx([-math.log(2)] * 2, abs=0.1)


@pytest.mark.slow
def test_hamiltonian_moves_keep_a_target_that_no_mixture_fits():
    gradient_calls = []

    def compute_log_target(position):
        gradient_calls.append(position.requires_grad)
        return -position.abs().sum(-1) - position.shape[-1] * math.log(2)

    result = temper(compute_log_target, 40, num_tasks=1, differentiable=True)
    assert any(gradient_calls)
    assert_mean(result.position.abs().mean(-1), 1.0)


@given(size=st.integers(1, 4), log_scale=st.floats(-8, 8))
def test_a_fitted_mixtures_density_is_that_of_its_draws(size, log_scale):
    torch.manual_seed(0)
    target = Normal(torch.zeros(size, dtype=torch.float64), math.exp(log_scale))
    mixture = StudentMixture.fit(1.3 * target.sample((1, 200)), max_components=2)
    draws = mixture.sample(2000)
    assert_mean((target.log_prob(draws).sum(-1) - mixture.log_prob(draws)).exp()[0], 1.0)
