"""The references and scores by which `ProgramNP` is measured."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from experiments.reference_posteriors import compute_reference
from experiments.sbibm import compute_c2st


def test_the_reference_is_the_conjugate_posterior():
    def simulate(x):
        return pyro.sample("y", dist.Normal(pyro.sample("level", dist.Normal(0.0, 1.0)) + 0 * x, 0.01).to_event(2))

    reference = compute_reference(simulate, torch.zeros(1, 1), torch.ones(1, 1))
    assert reference.log_evidence == pytest.approx(dist.Normal(0.0, 1.0).log_prob(torch.tensor(1.0)).item(), abs=0.03)
    assert reference.compute_distance("level", 1 + 0.01 * torch.randn(4000)) < 0.04
    assert reference.compute_distance("level", 1.01 + 0.01 * torch.randn(4000)) == pytest.approx(0.383, abs=0.04)


@pytest.mark.slow
def test_c2st_is_the_best_accuracy_between_two_gaussians():
    assert compute_c2st(torch.randn(1000, 1), 2 + torch.randn(1000, 1)) == pytest.approx(0.841, abs=0.04)
