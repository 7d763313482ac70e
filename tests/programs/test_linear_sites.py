"""A Pyro program as a source of tasks, and `LinearNP`'s posterior of its sites."""

import random

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.data import ProgramTasks
from tests.programs.examples import X, Y, compute_line_posterior, simulate_line
from tests.support import assert_mean, fit_briefly, make_network


def simulate_many_supports(x):
    size, share = pyro.sample("size", dist.Gamma(2.0, 2.0)), pyro.sample("share", dist.Uniform(0.2, 0.5))
    pyro.sample("parts", dist.Dirichlet(torch.ones(3)))
    pyro.sample("factor", dist.LKJCholesky(3))
    pyro.sample("coin", dist.Bernoulli(0.5))
    pyro.sample("within", dist.Uniform(0, size))
    pyro.deterministic("product", size * share)
    return pyro.sample("y", dist.Normal(size * x + share, 1.0).to_event(2))


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    tasks, net = (
        ProgramTasks(simulate_line, infer="weights", points=(2, 12), keep=3000),
        pnp.LinearNP(1, 1, nodes=32, waves=2),
    )
    pnp.fit(net, tasks, steps=500, progress=False)
    return tasks, net


@pytest.mark.slow
def test_draws_have_the_exact_posterior_and_go_with_their_curve(fitted):
    mean, stddev, _ = compute_line_posterior(X, Y)
    drawn = fitted[1].condition(X, Y).draws(4000, x=torch.tensor([0.0, 1.0]))
    assert ((drawn["weights"].mean(0) - mean).abs() < 0.25 * stddev).all()
    assert_close(drawn["weights"].std(0), stddev, rtol=0.2, atol=0)
    assert torch.corrcoef(torch.stack([drawn["f"][:, 1, 0], drawn["weights"].sum(1)]))[0, 1] > 0.85
    summary = arviz.summary(arviz.from_dict({"posterior": {k: v[None] for k, v in drawn.items()}}), kind="stats")
    assert "weights[1]" in summary.index


@pytest.mark.slow
def test_importance_corrects_the_draws_and_gives_the_evidence(fitted):
    (tasks, net), (mean, stddev, evidence) = fitted, compute_line_posterior(X, Y)
    sampler = tasks.importance(net, X, Y, 2000)
    assert (ess := sampler.get_ESS().item()) > 1000
    assert sampler.get_log_normalizer().item() == pytest.approx(evidence.item(), abs=4 / ess**0.5)
    assert ((sampler.resample(20_000)["weights"].mean(0) - mean).abs() < 4 * stddev / ess**0.5).all()


@pytest.mark.slow
def test_importance_counts_jacobians_and_draws_other_sites_from_their_prior():
    tasks = ProgramTasks(simulate_many_supports, infer=["size", "product"])
    fit_briefly(net := make_network("linear-np"), tasks, "exact")
    x, y = torch.tensor([1.0]), torch.tensor([1.5])
    size, share = dist.Gamma(2.0, 2.0).sample([200_000]), dist.Uniform(0.2, 0.5).sample([200_000])
    assert_mean(
        tasks.importance(net, x, y, 800).log_weights.exp(), dist.Normal(size + share, 1).log_prob(y).exp().mean()
    )


@pytest.mark.slow
def test_the_checks_tell_a_good_network_and_a_strange_context(fitted):
    tasks, net = fitted
    assert min((ranks := tasks.calibration(net)).p_values().values()) > 0.001
    assert len(pnp.plot.ranks(ranks).lines) == 2
    fit_briefly(poor := make_network("linear-np"), tasks, "exact")
    poor.site_head.scale /= 3
    assert max(tasks.calibration(poor).coverage().values()) < 0.7
    assert not tasks.surprise(net, X, Y).flagged
    assert tasks.surprise(net, X, torch.tensor([2.0, -2.0, 2.0, -2.0])).flagged


def test_draws_lie_on_each_support_and_survive_saving(tmp_path):
    tasks = ProgramTasks(simulate_many_supports, infer=["size", "share", "parts", "factor", "product"])
    fit_briefly(net := make_network("linear-np"), tasks, "exact", out=tmp_path)
    drawn = pnp.load(tmp_path).condition(X, Y).draws(50)
    assert_close(drawn, net.condition(X, Y).draws(50))
    assert (drawn["size"] > 0).all() and ((drawn["share"] - 0.35).abs() < 0.15).all()
    assert_close(drawn["parts"].sum(1), torch.ones(50))
    assert_close(drawn["factor"].norm(dim=2), torch.ones(50, 3))
    assert net.condition(torch.rand(2, 3, 1), torch.rand(2, 3, 1)).draws(7)["parts"].shape == (7, 2, 3)


def test_tasks_are_seeded_whatever_the_program_draws_from_and_leave_the_users_state():
    tasks = ProgramTasks(lambda x: np.random.normal(size=len(x)) + random.random() + torch.rand(()).item())
    states = np.random.get_state()[1].tolist(), random.getstate(), torch.get_rng_state().tolist()
    with pyro.poutine.trace() as tracer:
        first, again, other = (tasks.batch(3, split).get_all_points().y for split in ("test", "test", "validation"))
        ProgramTasks(simulate_line).batch(2)
    assert torch.equal(first, again) and first[0, 0] != other[0, 0] and not tracer.trace.nodes
    assert states == (np.random.get_state()[1].tolist(), random.getstate(), torch.get_rng_state().tolist())
    assert tasks.batch(200).context_mask.sum(1).min() == 0


def test_kept_tasks_are_simulated_once_and_a_cache_belongs_to_its_program(tmp_path):
    calls = []

    def counted(x):
        calls.append(1)
        return simulate_line(x)

    batches = [ProgramTasks(counted, keep=100, cache=tmp_path / "kept").batch(300, "train") for _ in range(2)]
    assert len(calls) < 130 and torch.equal(batches[0].y_target, batches[1].y_target)
    with pytest.raises(ValueError, match="holds other tasks"):
        ProgramTasks(lambda x: 2 * simulate_line(x), keep=100, cache=tmp_path / "kept").batch(1, "train")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ProgramTasks(lambda x: 1 / 0), "<lambda> failed on trial task 0: ZeroDivisionError"),
        (lambda: ProgramTasks(lambda x: x.T), r"trial task 0, returned shape \(1, 2\)"),
        (lambda: ProgramTasks(lambda x: simulate_line(x) / 0), "gave a y that is not finite, from {'weights'"),
        (lambda: ProgramTasks(simulate_line, infer="slope"), "has no site 'slope'"),
        (lambda: ProgramTasks(simulate_many_supports, infer="coin").sites, "'coin' is discrete"),
        (lambda: ProgramTasks(simulate_many_supports, infer="within").sites, "support of 'within' differs"),
        (lambda: ProgramTasks(simulate_line, points=5, context=5), "beyond the context"),
        (lambda: fit_briefly(make_network(), ProgramTasks(simulate_line, infer="weights")), "expects a LinearNP"),
        (
            lambda: fit_briefly(make_network("linear-np"), ProgramTasks(simulate_line, infer="weights"), "ml"),
            "objective 'exact'",
        ),
        (lambda: make_network("linear-np").condition(X, Y).draws(1), "infers no sites"),
    ],
)
def test_faults_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def sample_y(mean, scale=1.0):
    return pyro.sample("y", dist.Normal(mean, scale).to_event(2))


def fit_sites(program, infer, **options):
    tasks = ProgramTasks(program, infer=infer, **options)
    net = pnp.LinearNP(1, 1, nodes=8, waves=2)
    fit_briefly(net, tasks, "exact", recipe=dict(steps=2))
    return tasks, net


def test_draws_refuse_a_context_longer_than_training():
    _, net = fit_sites(simulate_line, "weights")
    x = torch.linspace(-1, 1, 60)
    with pytest.raises(ValueError, match="60 points"):
        net.condition(x, x).draws(10)
    assert net.condition(x, x).draws(10, extrapolate=True)["weights"].shape == (10, 2)


def test_degenerate_weights_are_replaced_by_smc():
    tasks, net = fit_sites(lambda x: sample_y((pyro.sample("rate", dist.Uniform(1.0, 9.0)) * x).sin(), 0.01), "rate")
    x = torch.linspace(-2, 2, 30)
    sampler = tasks.importance(net, x, (6 * x).sin(), 300)
    draws = sampler.resample(300)["rate"]
    assert sampler.get_ESS() < 5 and len(draws.unique()) > 200
    assert draws.mean().item() == pytest.approx(6, abs=0.002)


def test_importance_refuses_a_returned_value_that_is_not_the_site_y():
    tasks, net = fit_sites(lambda x: simulate_line(x).exp(), "weights")
    with pytest.raises(ValueError, match="site 'y'"):
        tasks.importance(net, X, Y.exp())


def test_importance_draws_per_point_latents_from_their_prior():
    def simulate(x):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        return sample_y(pyro.sample("state", dist.Normal(level + 0 * x, 0.5).to_event(2)))

    tasks, net = fit_sites(simulate, "level")
    evidence = dist.MultivariateNormal(torch.zeros(4), 1 + 1.25 * torch.eye(4)).log_prob(Y).exp()
    assert_mean(tasks.importance(net, X, Y, 3000).log_weights.exp(), evidence)


def test_a_factor_is_refused():
    def simulate(x):
        pyro.factor("penalty", torch.tensor(-1.0))
        return simulate_line(x)

    with pytest.raises(ValueError, match="penalty"):
        fit_sites(simulate, "weights")


def test_draws_stay_within_a_log_uniform_prior_and_keep_a_deterministic_sign(tmp_path):
    def simulate(x):
        rate = pyro.sample(
            "rate", dist.TransformedDistribution(dist.Uniform(-2.0, 2.0), dist.transforms.ExpTransform())
        )
        pyro.deterministic("half_life", 0.7 / rate)
        return sample_y(torch.exp(-rate * (x + 2)))

    pnp.save(tmp_path, fit_sites(simulate, ["rate", "half_life"])[1])
    draws = pnp.load(tmp_path).condition(X, 0 * Y).draws(1000)
    assert draws["rate"].log().abs().max() < 2 and draws["half_life"].min() > 0


def test_importance_gives_zero_weight_outside_the_likelihoods_support():
    def simulate(x):
        return pyro.sample("y", dist.Uniform(0 * x, pyro.sample("upper", dist.LogNormal(0.0, 0.5))).to_event(2))

    tasks, net = fit_sites(simulate, "upper")
    assert tasks.importance(net, X, [0.2, 0.9, 0.5, 1.0]).resample(100)["upper"].min() >= 1


def test_heavy_tailed_outputs_are_modelled_on_an_asinh_scale():
    def simulate(x):
        return pyro.sample("y", dist.Poisson(pyro.sample("log_rate", dist.Normal(1.0, 3.0)).exp() + 0 * x).to_event(2))

    assert isinstance(fit_sites(simulate, "log_rate")[1].likelihood, pnp.likelihoods.Positive)
    assert isinstance(fit_sites(simulate_line, "weights")[1].likelihood, pnp.likelihoods.Normal)


def test_x_with_a_large_offset_keeps_its_resolution():
    batch = ProgramTasks(torch.randn_like, x_range=(2_460_000, 2_460_001), points=np.int64(20)).batch(5)
    points = batch.get_all_points()
    assert len(points.x[points.mask].unique()) == 100


@pytest.mark.parametrize("vectorized", [False, True])
def test_rare_non_finite_simulations_are_dropped_and_counted(vectorized):
    tasks = ProgramTasks(lambda x: sample_y(pyro.sample("variance", dist.Normal(2.0, 1.0)).sqrt() + 0 * x))
    with pytest.warns(RuntimeWarning, match="not finite"):
        batch = (tasks.get_simulations() if vectorized else tasks).batch(400)
    assert len(batch) == 400 and batch.targets.y.isfinite().all() and 0 < tasks.num_dropped < 40


def test_a_missing_cache_directory_is_created(tmp_path):
    cache = tmp_path / "missing" / "tasks.safetensors"
    ProgramTasks(simulate_line, keep=10, cache=cache).batch(2, "train")
    assert cache.exists()
