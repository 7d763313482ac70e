"""Importance sampling and annealing against exact evidence."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.ops.stats import fit_generalized_pareto
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.infer.pareto import pareto_k
from tests.conjugate_model import FreeGuide, LinearGaussian
from tests.support import assert_mean

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("guided", [False, True])
def test_importance_finds_each_tasks_evidence(guided):
    model = LinearGaussian()
    y = model.simulate()
    sampler = pnp.TaskImportance(model, FreeGuide() if guided else None, 200_000).run(y)
    assert sampler.log_weights.shape == (200_000, 3)
    error = (1 / sampler.get_ESS() - 1 / 200_000).sqrt()
    assert error.max() < 0.02
    assert ((sampler.get_log_normalizer() - model.evidence(y)).abs() < 4 * error).all()


def test_the_exact_posterior_gives_equal_weights():
    model, guide = LinearGaussian(orthogonal=True), FreeGuide()
    y = model.simulate()
    guide.loc.copy_(model.posterior(y).mean[:, None])
    guide.log_scale.copy_(model.posterior(y).stddev.log()[:, None])
    sampler = pnp.TaskImportance(model, guide, 10).run(y)
    assert_close(sampler.log_weights, model.evidence(y).expand(10, -1))
    assert_close(sampler.get_ESS(), torch.full((3,), 10.0).double())


def test_resampling_draws_from_each_tasks_posterior():
    model = LinearGaussian()
    y = model.simulate()
    draws = pnp.TaskImportance(model, None, 100_000).run(y).resample(1000)["z"]
    assert_mean(draws[:, :, 0], model.posterior(y).mean)


def test_methods_that_would_mix_tasks_refuse():
    model = LinearGaussian()
    sampler = pnp.TaskImportance(model).run(model.simulate())
    for method in sampler, sampler.marginal, sampler.information_criterion:
        with pytest.raises(NotImplementedError, match="resample"):
            method()


def test_pareto_k_is_pyros_for_each_task():
    log_weights = torch.randn(900, 3, dtype=torch.float64) * torch.tensor([0.3, 1.0, 3.0])
    for ours, column in zip(pareto_k(log_weights), log_weights.T, strict=True):
        top = (column - column.max()).exp().sort().values[-91:]
        assert ours == pytest.approx(fit_generalized_pareto(top[1:] - top[0])[0], abs=0.02)


@pytest.mark.slow
def test_annealing_is_within_a_nat_where_the_prior_is_off_by_hundreds():
    model = LinearGaussian(latents=24, points=40, noise=0.3)
    y = model.simulate()
    from_prior = pnp.TaskImportance(model, None, 1000).run(y).get_log_normalizer() - model.evidence(y)
    annealed = pnp.AnnealedImportance(model, 16, 800).run(y).get_log_normalizer() - model.evidence(y)
    print(f"errors from the prior: {from_prior}; annealed: {annealed}")
    assert from_prior.max() < -200
    assert annealed.abs().max() < 1


@pytest.mark.slow
def test_the_bracket_holds_the_truth_and_narrows():
    model, widths = LinearGaussian(latents=6, points=10, noise=0.2), []
    for steps in 8, 400:
        lower, upper, observations = pnp.AnnealedImportance(model, 4, steps).bracket(model.simulate(100))
        truth = model.evidence(observations["y"])
        for slack in truth - lower, upper - truth:
            assert slack.mean() > -3 * slack.std() / 10
        widths.append((upper - lower).mean())
    print(f"bracket widths: {widths}")
    assert widths[1] < 0.5 < 2 < widths[0]


def test_annealing_a_constrained_latent():
    counts = torch.tensor([[3.0, 5, 4, 6], [0, 1, 0, 0]], dtype=torch.float64)

    def model(counts):
        with pyro.plate("tasks", 2, dim=-2):
            rate = pyro.sample("rate", dist.Gamma(counts.new_tensor(2.0), 1.0))
            with pyro.plate("points", 4, dim=-1):
                pyro.sample("y", dist.Poisson(rate), obs=counts)

    shape = 2 + counts.sum(1)
    exact = shape.lgamma() - shape * math.log(5) - (counts + 1).lgamma().sum(1)
    assert_mean((pnp.AnnealedImportance(model, 400, 40).run(counts).log_weights - exact).exp(), 1)


def test_smc_finds_each_tasks_evidence_and_posterior():
    model = LinearGaussian(latents=4, points=10, noise=0.2)
    y = model.simulate()
    sampler = pnp.TaskSMC(model, 600).run(y)
    assert_close(sampler.get_log_normalizer(), model.evidence(y), atol=0.15, rtol=0)
    assert_mean(sampler.get_samples()["z"][:, :, 0], model.posterior(y).mean)
