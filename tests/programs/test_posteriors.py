"""`ProgramNP.sample_posterior` against exact posteriors, on programs of many kinds. Networks here are untrained."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal

import pyro_np as pnp
from pyro_np.data import ProgramTasks
from pyro_np.programs import correction
from pyro_np.programs.program import Strategy
from tests.programs.examples import X, Y, compute_line_posterior, simulate_line

#: A Kolmogorov-Smirnov distance that 700 independent draws exceed once in a thousand times.
MAX_DISTANCE = 0.075
EVIDENCE_TOLERANCE = 0.15


def sample_posterior(program, x_data, y_data, **options):
    return pnp.ProgramNP(ProgramTasks(program, **options), width=8).sample_posterior(x_data, y_data)


def assert_distribution(draws, cdf):
    assert stats.kstest(draws.double().numpy(), cdf).statistic < MAX_DISTANCE


def assert_matches_grid(posterior, name, grid, log_joint):
    """`log_joint` is the unnormalized posterior density of one scalar on an even grid."""
    assert_distribution(posterior.samples[name], lambda v: np.interp(v, grid, log_joint.softmax(0).cumsum(0)))
    log_evidence = log_joint.logsumexp(0) + (grid[1] - grid[0]).log()
    assert posterior.log_evidence == pytest.approx(log_evidence.item(), abs=EVIDENCE_TOLERANCE)


@pytest.mark.parametrize(("num_points", "method"), [(1, "importance"), (300, "smc")])
def test_vector_site_has_the_conjugate_posterior_and_evidence(num_points, method):
    x = torch.rand(num_points)
    y = 0.3 - x + 0.5 * torch.randn(num_points)
    posterior = sample_posterior(simulate_line, x, y)
    mean, stddev, log_evidence = compute_line_posterior(x, y)
    assert posterior.method == method
    assert posterior.log_evidence == pytest.approx(log_evidence.item(), abs=EVIDENCE_TOLERANCE)
    for index in range(2):
        assert_distribution(posterior.samples["weights"][:, index], stats.norm(mean[index], stddev[index]).cdf)


def test_simplex_site_with_categorical_outputs_in_a_plate():
    def simulate(x):
        probs = pyro.sample("probs", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Categorical(probs))

    counts = torch.tensor([30, 0, 9])
    posterior = sample_posterior(simulate, np.linspace(-2, 2, 39), torch.arange(3).repeat_interleave(counts).numpy())
    for index, count in enumerate(counts.tolist()):
        assert_distribution(posterior.samples["probs"][:, index], stats.beta(1 + count, 2 + 39 - count).cdf)
    log_evidence = (1 + counts).lgamma().sum() - math.lgamma(42) + math.lgamma(3)
    assert posterior.log_evidence == pytest.approx(log_evidence.item(), abs=EVIDENCE_TOLERANCE)


def test_heavy_tailed_prior_with_counts_far_in_its_tail():
    def simulate(x):
        return pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.HalfCauchy(1.0)).expand(len(x))).to_event(1))

    y = torch.tensor([5030.0, 4910, 5101])
    grid = torch.linspace(4500, 5500, 2001, dtype=torch.float64)
    log_joint = dist.HalfCauchy(1.0).log_prob(grid) + dist.Poisson(grid[:, None]).log_prob(y.double()).sum(1)
    assert_matches_grid(sample_posterior(simulate, [0.0, 1.0, 2.0], y), "rate", grid, log_joint)


def test_both_modes_of_a_symmetric_posterior_keep_their_weights():
    def simulate(x):
        return pyro.sample("y", dist.Normal(pyro.sample("root", dist.Normal(0.3, 1.0)) ** 2 + 0 * x, 0.02).to_event(2))

    y = torch.full((5,), 2.0)
    grid = torch.linspace(-2, 2, 40_001, dtype=torch.float64)
    log_joint = dist.Normal(0.3, 1.0).log_prob(grid) + dist.Normal(grid[:, None] ** 2, 0.02).log_prob(y).sum(1)
    assert_matches_grid(sample_posterior(simulate, torch.zeros(5), y), "root", grid, log_joint)


def test_support_that_depends_on_another_site_and_likelihood_with_bounded_support():
    def simulate(x):
        limit = pyro.sample("limit", dist.Uniform(1.0, 2.0))
        upper = pyro.sample("upper", dist.Uniform(0.0, limit))
        pyro.deterministic("gap", limit - upper)
        return pyro.sample("y", dist.Uniform(0 * x, upper).to_event(2))

    posterior = sample_posterior(simulate, X, [0.2, 0.9, 0.5, 0.7])
    grid = torch.linspace(0.9, 1.9999, 4000, dtype=torch.float64)
    assert_matches_grid(posterior, "upper", grid, (2 / grid.clamp(min=1)).log().log() - 4 * grid.log())
    torch.testing.assert_close(posterior.samples["gap"], posterior.samples["limit"] - posterior.samples["upper"])


def test_log_uniform_prior_keeps_its_bounds_and_factor_is_applied():
    def simulate(x):
        rate = pyro.sample(
            "rate", dist.TransformedDistribution(dist.Uniform(-2.0, 2.0), dist.transforms.ExpTransform())
        )
        pyro.factor("penalty", -rate)
        return pyro.sample("y", dist.Normal(rate * x, 3.0).to_event(2))

    grid = torch.linspace(math.exp(-2), math.exp(2), 8000, dtype=torch.float64)
    log_joint = -(4 * grid).log() - grid + dist.Normal(grid[:, None] * X, 3.0).log_prob(Y).sum(1)
    assert_matches_grid(sample_posterior(simulate, X, Y), "rate", grid, log_joint)


@pytest.mark.parametrize("branches", [False, True])
def test_discrete_site_has_the_posterior_odds_of_its_evidences(branches):
    def simulate(x):
        has_slope = pyro.sample("has_slope", dist.Bernoulli(0.2))
        mean = pyro.sample("offset", dist.Normal(0.0, 1.0)) + 0 * x
        if not branches:
            mean = mean + has_slope * pyro.sample("slope", dist.Normal(0.0, 1.0)) * x
        elif has_slope:
            mean = mean + pyro.sample("slope", dist.Normal(0.0, 1.0)) * x
        return pyro.sample("y", dist.Normal(mean, 0.5).to_event(2))

    net = pnp.ProgramNP(ProgramTasks(simulate), width=8)
    posterior = net.sample_posterior(X, Y)
    flat = MultivariateNormal(torch.zeros(4), 1 + 0.25 * torch.eye(4)).log_prob(Y) + math.log(0.8)
    sloped = compute_line_posterior(X, Y)[2] + math.log(0.2)
    assert net.program.density_strategy is (Strategy.VMAP_BY_CATEGORY if branches else Strategy.VMAP)
    assert posterior.samples["has_slope"].mean().item() == pytest.approx(
        (sloped - flat).sigmoid().item(), abs=MAX_DISTANCE
    )
    assert posterior.log_evidence == pytest.approx(sloped.logaddexp(flat).item(), abs=EVIDENCE_TOLERANCE)
    assert torch.equal(posterior.samples["slope"].isnan(), (posterior.samples["has_slope"] == 0) & branches)


def test_discrete_site_whose_prior_depends_on_a_continuous_one():
    def simulate(x):
        level = pyro.sample("level", dist.Binomial(3, pyro.sample("probability", dist.Beta(1.0, 1.0))))
        return pyro.sample("y", dist.Normal(level + 0 * x, 1.0).to_event(2))

    posterior = sample_posterior(simulate, [0.0], [2.5])
    weights = dist.Normal(torch.arange(4.0), 1.0).log_prob(torch.tensor(2.5)).softmax(0).tolist()
    components = [stats.beta(1 + level, 4 - level) for level in range(4)]
    assert_distribution(posterior.samples["probability"], lambda v: np.dot(weights, [c.cdf(v) for c in components]))


@pytest.mark.slow
def test_numpy_program_with_a_density_takes_the_loop():
    def simulate(x):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0)).item()
        return pyro.sample("y", dist.Normal(torch.from_numpy(np.abs(slope) * x.numpy()), 2.0).to_event(2))

    net = pnp.ProgramNP(ProgramTasks(simulate), width=8)
    grid = torch.linspace(-6, 6, 4000, dtype=torch.float64)
    log_joint = dist.Normal(0.0, 1.0).log_prob(grid) + dist.Normal(grid[:, None].abs() * X, 2.0).log_prob(Y).sum(1)
    assert net.program.density_strategy is Strategy.LOOP
    assert_matches_grid(net.sample_posterior(X, Y), "slope", grid, log_joint)


def test_dependent_points_with_a_missing_y_run_on_the_observed_x_alone():
    def compute_covariance(x, lengthscale):
        return (-(x[:, None] - x).abs() / lengthscale).exp() + 0.01 * torch.eye(len(x))

    def simulate(x):
        covariance = compute_covariance(x[:, 0], pyro.sample("lengthscale", dist.Uniform(0.1, 3.0)))
        return pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance))

    net = pnp.ProgramNP(ProgramTasks(simulate), width=8)
    posterior = net.sample_posterior([*X.flip(0).tolist(), 0.7], [*Y.flip(0).tolist(), math.nan])
    grid = torch.linspace(0.1, 3, 1000)
    log_likelihood = MultivariateNormal(torch.zeros(4), compute_covariance(X, grid[:, None, None])).log_prob(Y)
    assert net.program.density_strategy is Strategy.VMAP
    assert_matches_grid(posterior, "lengthscale", grid, log_likelihood - math.log(2.9))
    with pytest.raises(ValueError, match="dependent"):
        net.predict(X, Y, X)


def test_fixed_design_with_several_outputs_masks_each_missing_entry():
    design = np.array([[1.0], [1.0], [-2.0]])

    def simulate(x):  # It ignores x, as programs with a fixed design often do.
        mean = pyro.sample("slope", dist.Normal(0.0, 1.0)) * torch.tensor([[1.0, 0.5], [3.0, 1.0], [-2.0, 2.0]])
        return pyro.sample("y", dist.Normal(mean, 1.0).to_event(2))

    y = torch.tensor([[math.nan, math.nan], [1.5, math.nan], [-1.0, 0.5]])
    grid = torch.linspace(-3, 3, 2000)
    log_likelihood = dist.Normal(grid[:, None] * torch.tensor([3.0, -2.0, 2.0]), 1.0).log_prob(y[~y.isnan()]).sum(1)
    posterior = sample_posterior(simulate, design, y, x=design)
    assert_matches_grid(posterior, "slope", grid, dist.Normal(0.0, 1.0).log_prob(grid) + log_likelihood)


def test_x_with_a_large_offset_stays_in_float64():
    def simulate(x):
        return simulate_line(x - 2_460_000)

    posterior = sample_posterior(simulate, X.double() + 2_460_000, Y, x_range=(2_459_998, 2_460_002))
    assert posterior.log_evidence == pytest.approx(compute_line_posterior(X, Y)[2].item(), abs=EVIDENCE_TOLERANCE)


@pytest.mark.slow
def test_centered_hierarchical_program_reaches_the_neck_of_its_funnel():
    stddev = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
    y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])

    def simulate(x):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        scale = pyro.sample("scale", dist.HalfCauchy(5.0))
        with pyro.plate("schools", 8):
            return pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(mean, scale)), x[:, 0]))

    grid = torch.linspace(0.005, 80, 8000)
    covariance = 25 + (stddev.square() + grid[:, None].square()).diag_embed()
    log_joint = dist.HalfCauchy(5.0).log_prob(grid) + MultivariateNormal(torch.zeros(8), covariance).log_prob(y)
    assert_matches_grid(sample_posterior(simulate, stddev, y, x=stddev), "scale", grid, log_joint)


@pytest.mark.slow
def test_thirty_coefficients_have_the_conjugate_evidence():
    design = torch.randn(60, 30)

    def simulate(x):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(30), 1.0).to_event(1))
        return pyro.sample("y", dist.Normal(x @ weights, 2.0).to_event(1))

    marginal = MultivariateNormal(torch.zeros(60), design @ design.T + 4 * torch.eye(60))
    y = marginal.sample()
    posterior = sample_posterior(simulate, None, y, x=design)
    assert posterior.log_evidence == pytest.approx(marginal.log_prob(y).item(), abs=EVIDENCE_TOLERANCE)


def test_proposal_that_lost_a_mode_is_overruled_by_the_prior():
    def simulate(x):
        return pyro.sample("y", dist.Normal(pyro.sample("root", dist.Normal(0.0, 1.0)) ** 2 + 0 * x, 1e-4).to_event(2))

    def guide(batch):
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            pyro.sample("z", dist.Normal(torch.ones(1), 6e-5).to_event(1))

    posterior = pnp.ProgramNP(ProgramTasks(simulate), width=8).sample_posterior([0.0], [1.0], proposal=guide)
    assert (posterior.samples["root"] > 0).double().mean().item() == pytest.approx(0.5, abs=0.1)


def test_populations_that_never_agree_raise(monkeypatch):
    monkeypatch.setattr(correction, "MAX_EVIDENCE_SPREAD", 0.0)
    monkeypatch.setattr(correction, "ATTEMPTS", ((False, 1),))
    with pytest.raises(ValueError, match="log evidences differ"):
        sample_posterior(simulate_line, X, 5 * Y)


def test_impossible_data_raise():
    def simulate(x):
        return pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0)) + 0 * x).to_event(2))

    with pytest.raises(ValueError, match="zero density"):
        sample_posterior(simulate, [0.0, 1.0], [1.0, -1.0])
