"""`ProgramNP` as a network: training, its model and guide, predictions, checks and storage."""

import copy
import math
import subprocess
import sys

import arviz
import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from scipy import stats
from torch.distributions import MultivariateNormal
from torch.testing import assert_close
lazy import zuko

import pyro_np as pnp
from pyro_np.data import ProgramTasks
from pyro_np.models.program_flow import GaussianMixture, suspend_validation
from pyro_np.programs.distributions import to_position
from pyro_np.programs.program import Strategy
from tests.programs.examples import LINE_NOISE, X, Y, compute_line_posterior, simulate_line
from tests.support import assert_mean, fit_briefly


def fit(net, tasks, *arguments, steps=3, batch_size=8, **options):
    recipe = pnp.recipe("tuned", net, tasks)
    recipe = pnp.Recipe(**vars(recipe) | {"validations": 1, "validation_tasks": 32})
    return pnp.fit(net, tasks, *arguments, steps=steps, batch_size=batch_size, recipe=recipe, progress=False, **options)


def simulate_choice(x):
    index = pyro.sample("shape", dist.Categorical(torch.tensor([0.3, 0.7])))
    height = pyro.sample("height", dist.LogNormal(0.0, 0.5))
    return pyro.sample("y", dist.Normal(height * [x, x.abs()][index], 1.0).to_event(2))


def simulate_walk(x):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.5))
    covariance = scale.square() * (x + 3).minimum(x.T + 3) + 0.1 * torch.eye(len(x))
    return pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance))


def simulate_in_numpy(x):
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    pyro.deterministic("doubled", 2 * level)
    return level.item() + np.random.normal(size=len(x))


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    tasks = ProgramTasks(simulate_line, points=(1, 8))
    net = pnp.ProgramNP(tasks, width=32)
    return tasks, net, fit(net, tasks, steps=150, batch_size=128)


def test_sleep_training_approaches_the_exact_posterior(trained):
    _, net, history = trained
    mean, stddev, log_evidence = compute_line_posterior(X, Y)
    amortized = net.sample_posterior(X, Y, correct=False)
    corrected = net.sample_posterior(X, Y)
    assert (amortized.method, amortized.log_evidence, corrected.method) == ("amortized", None, "importance")
    assert ((amortized.samples["weights"].mean(0) - mean).abs() < stddev).all()
    assert ((amortized.samples["weights"].std(0) / stddev).log2().abs() < 1).all()  # The prior is four times as wide.
    assert corrected.log_evidence == pytest.approx(log_evidence.item(), abs=0.1)
    assert history["posterior_kl"][-1] < 0.8 and history["ess"][-1] > 12
    assert "weights[1]" in arviz.summary(corrected.to_arviz(), kind="stats").index


def test_a_seed_fixes_each_tasks_draws_and_leaves_the_random_state(trained):
    net = trained[1]
    state = torch.get_rng_state()
    with torch.inference_mode():
        batched = net.sample_posterior(torch.stack([X, -X])[..., None], torch.stack([Y, Y])[..., None], 50, seed=3)
    single = net.sample_posterior(X.flip(0), Y.flip(0), 50, seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(batched.samples["weights"][:, 0], single.samples["weights"])
    assert_close(net.condition(X, Y).draws(50, seed=3)["weights"], single.samples["weights"])
    assert batched.log_evidence.shape == (2,)


def test_longer_contexts_are_corrected_or_else_refused(trained):
    net = trained[1]
    x = torch.linspace(-2, 2, 100)
    log_evidence = compute_line_posterior(x, x)[2].item()
    assert net.sample_posterior(x, x).log_evidence == pytest.approx(log_evidence, abs=0.15)
    for arguments, message in ((x, x), "100 points"), ((X, Y + 100), "y_context"), ((10 * X, Y), "x_context"):
        with pytest.raises(ValueError, match=message):
            net.sample_posterior(*arguments, correct=False)


def test_empty_context_gives_the_prior(trained):
    posterior = trained[1].sample_posterior([0.0], [math.nan])
    assert posterior.log_evidence == pytest.approx(0, abs=1e-6)
    assert stats.kstest(posterior.samples["weights"][:, 0], "norm").pvalue > 1e-3


def test_prediction_is_the_exact_posterior_predictive(trained):
    x = torch.tensor([1.5, -0.5])
    y = torch.tensor([-1.0, 0.2])
    prediction = trained[1].predict(X, Y, x, num_samples=2000)
    design = torch.stack([torch.ones(6), torch.cat([X, x])], 1)
    joint = design @ design.T + LINE_NOISE**2 * torch.eye(6)
    gain = joint[4:, :4] @ joint[:4, :4].inverse()
    exact = MultivariateNormal(gain @ Y, joint[4:, 4:] - gain @ joint[:4, 4:])
    assert_close(prediction.mean[:, 0], exact.mean, atol=0.05, rtol=0)
    assert_close(prediction.covariance, exact.covariance_matrix, atol=0.04, rtol=0)
    assert_close(prediction.quantile(0.95)[:, 0], exact.mean + 1.645 * exact.stddev, atol=0.08, rtol=0)
    assert_close(prediction.cdf(exact.mean)[:, 0], torch.full((2,), 0.5), atol=0.03, rtol=0)
    assert prediction.log_prob(y).item() == pytest.approx(exact.log_prob(y).item(), abs=0.08)
    assert prediction.sample((3, 5)).shape == (3, 5, 2, 1)
    draws = trained[1].condition(X, Y).draws(20, x=[1.0])
    assert_close(draws["f"][:, 0, 0], draws["weights"].sum(1))


def test_checks_see_a_guide_that_is_calibrated_but_uninformative(trained):
    tasks, net, _ = trained
    good = pnp.evaluate(net, tasks, num_batches=2)
    poor_net = pnp.ProgramNP(tasks, width=8)
    fit(poor_net, tasks)
    poor = pnp.evaluate(poor_net, tasks, num_batches=2)
    assert good["posterior_kl"].value < 0.8 < 1.5 < poor["posterior_kl"].value
    assert good["ess"].value > 2 * poor["ess"].value
    assert good["coverage"].value == pytest.approx(0.9, abs=0.07) and "KL(posterior || guide)" in repr(good)
    assert min(tasks.calibration(poor_net).coverage().values()) > 0.8


def test_calibration_by_size_joint_calibration_and_surprise(trained):
    tasks, net, _ = trained
    ranks = tasks.calibration(net)
    assert ranks.joint_coverage() == pytest.approx(0.9, abs=0.07)
    assert min(ranks.by_context_size())[0] == 1 and "jointly" in repr(ranks)
    assert not tasks.surprise(net, X, Y).flagged
    assert tasks.surprise(net, X, torch.tensor([3.0, -3.0, 3.0, -3.0])).flagged
    assert tasks.importance(net, X, Y).get_ESS() > 500


def test_plots_draw_the_curves_and_both_sets_of_draws(trained):
    tasks, net, _ = trained
    pnp.plot.curves(net, tasks.batch(1))
    axes = pnp.plot.pairs(net.sample_posterior(X, Y, correct=False), net.sample_posterior(X, Y))
    assert axes.shape == (2, 2) and len(axes[1, 0].collections) == 2


def test_saved_and_copied_networks_give_the_same_draws(trained, tmp_path):
    tasks, net, _ = trained
    pnp.save(tmp_path, net)
    for other in pnp.load(tmp_path, into=pnp.ProgramNP(tasks, width=32)), copy.deepcopy(net):
        assert_close(other.sample_posterior(X, Y).samples, net.sample_posterior(X, Y).samples)
    with pytest.raises(ValueError, match="into="):
        pnp.load(tmp_path)
    with pytest.raises(ValueError, match="tasks="):
        pnp.load(tmp_path, into=pnp.ProgramNP(ProgramTasks(simulate_choice), width=32))


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path):
    def interrupt(record):
        raise KeyboardInterrupt

    tasks = ProgramTasks(simulate_line)
    recipe = pnp.Recipe(
        "quick", "program-np", objective="sleep", steps=4, batch_size=4, validations=2, validation_tasks=4
    )
    whole, interrupted, resumed = (recipe.build_network(tasks, width=16) for _ in range(3))
    pnp.fit(whole, tasks, recipe=recipe, progress=False)
    with pytest.raises(KeyboardInterrupt):
        pnp.fit(interrupted, tasks, recipe=recipe, progress=False, out=tmp_path, callback=interrupt)
    pnp.fit(resumed, tasks, recipe=recipe, progress=False, out=tmp_path, resume=True)
    assert_close(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("program", [simulate_line, simulate_choice, simulate_walk])
def test_model_has_the_programs_density_on_a_ragged_batch(program):
    tasks = ProgramTasks(program, points=(2, 6))
    net = pnp.ProgramNP(tasks, width=8)
    batch = tasks.batch(5)
    trace = poutine.trace(net.model).get_trace(batch)
    trace.compute_log_prob()
    position = to_position(
        net.program.structure,
        {name: site["value"] for name, site in trace.nodes.items() if name in ("z", "shape")},
        (5, 1),
    )
    for task, (x, y, mask) in enumerate(zip(*batch.get_all_points(), strict=True)):
        order = x[mask, 0].argsort()
        values = net.program.compute_values(position[task, None], x[mask][None])
        site = poutine.trace(poutine.condition(program, {k: v[0] for k, v in values.items()})).get_trace(x[mask][order])
        likelihood = site.nodes["y"]["fn"]
        expected = likelihood.log_prob(y[mask][order].reshape(likelihood.shape()))
        assert_close(trace.nodes["y"]["log_prob"][task, 0].float(), expected)
    simulated = Predictive(net.model, num_samples=3, parallel=True)(batch.without_answers())["y"]
    assert simulated.shape[:3] == (3, 5, 1) and simulated.isfinite().all()


@pytest.mark.parametrize("guided", [False, True])
def test_task_importance_gives_the_evidence_with_a_discrete_site(guided):
    net = pnp.ProgramNP(ProgramTasks(simulate_choice), width=8)
    batch = pnp.Batch(X[None, :2, None], Y[None, :2, None], X[None, 2:, None], Y[None, 2:, None])
    heights = dist.LogNormal(0.0, 0.5).sample((200_000, 1))
    evidences = [dist.Normal(heights * x, 1.0).log_prob(Y).sum(1).exp().mean() for x in (X, X.abs())]
    sampler = pnp.TaskImportance(net.model, net.guide if guided else None, 4000).run(batch)
    assert_mean(sampler.log_weights.exp(), 0.3 * evidences[0] + 0.7 * evidences[1])


@pytest.mark.parametrize(
    "objective", [Trace_ELBO(2, vectorize_particles=True), pnp.MLNP(4), pnp.SINP(4), pnp.SINP(4, "em", 0, 1, "wake")]
)
def test_other_objectives_train_the_guide_and_end_its_trust(objective):
    tasks = ProgramTasks(simulate_line, points=(2, 6))
    net = pnp.ProgramNP(tasks, width=8)
    fit(net, tasks)
    before = copy.deepcopy(net.state_dict())
    assert net.is_sleep_trained
    fit(net, tasks, objective)
    assert not net.is_sleep_trained
    assert not torch.equal(net.state_dict()["encoder.head.first.weight"], before["encoder.head.first.weight"])


@pytest.mark.parametrize("guide_class", [pnp.guides.Amortised, pnp.guides.Flow])
def test_library_guides_train_and_propose(guide_class):
    tasks = ProgramTasks(simulate_line, points=(2, 6))
    net = pnp.ProgramNP(tasks, width=8)
    guide = guide_class(net)
    for objective in None, "elbo":
        fit(net, tasks, objective, guide)
    log_evidence = net.sample_posterior(X, Y, proposal=guide).log_evidence
    assert not net.trained and log_evidence == pytest.approx(compute_line_posterior(X, Y)[2].item(), abs=0.15)


def test_linear_np_and_zuko_flows_propose():
    tasks = ProgramTasks(simulate_line, infer="weights", points=(2, 6))
    linear = pnp.LinearNP(1, 1, nodes=8, waves=2)
    fit_briefly(linear, tasks, "exact")
    with suspend_validation():
        net = pnp.ProgramNP(tasks, width=8, flow=zuko.flows.NSF(2, 8, transforms=1))
    fit(net, tasks)
    for proposal in None, linear:
        log_evidence = net.sample_posterior(X, Y, proposal=proposal).log_evidence
        assert log_evidence == pytest.approx(compute_line_posterior(X, Y)[2].item(), abs=0.15)


def test_implicit_gradients_of_the_mixture_are_those_of_its_moments():
    logits = torch.tensor([0.3, -0.2], requires_grad=True)
    loc = torch.tensor([[0.0, 1.0], [1.0, -0.5]], requires_grad=True)
    whitening = torch.tensor([[[1.0, 0], [0.5, 0.8]], [[1.3, 0], [-0.4, 1.0]]], requires_grad=True)
    draws = GaussianMixture(logits.log_softmax(0), loc, whitening.tril()).rsample((200_000,))
    covariance = (whitening.tril().mT @ whitening.tril()).inverse()
    exact = logits.softmax(0) @ (loc.prod(1) + covariance[:, 0, 1])
    gradients = (torch.autograd.grad(value, (logits, loc, whitening)) for value in (draws.prod(1).mean(), exact))
    assert_close(*gradients, atol=0.03, rtol=0)


@pytest.mark.slow
def test_algorithm_1_finds_the_maximum_likelihood_parameters(tmp_path):
    def simulate(x):
        scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
        level = pyro.sample("level", dist.Normal(pyro.param("mean", torch.tensor(0.0)), scale))
        return pyro.sample("y", dist.Normal(level + 0 * x, 1.0).to_event(2))

    y = 2 + 0.6 * torch.randn(60, 1, 1) + torch.randn(60, 5, 1)
    x = torch.rand(60, 5, 1)
    tasks = ProgramTasks(simulate)
    net = pnp.ProgramNP(tasks, width=8)
    objective = pnp.SINP(32, "em", guide_update="wake", grad_particles=None)
    fit(net, [pnp.Batch(x[:, :2], y[:, :2], x[:, 2:], y[:, 2:])], objective, net.guide, steps=200)
    expected = {"mean": y.mean(), "scale": (y.mean(1).var(correction=0) - 1 / 5).sqrt()}
    pnp.save(tmp_path, net)
    pyro.clear_param_store()
    pnp.load(tmp_path, into=pnp.ProgramNP(tasks, width=8))
    assert_close({name: pyro.param(name).detach() for name in expected}, expected, atol=0.03, rtol=0)


def test_program_without_a_density_is_amortized_within_its_training_sizes():
    tasks = ProgramTasks(simulate_in_numpy, infer=["level", "doubled"], points=(2, 6))
    net = pnp.ProgramNP(tasks, width=8)
    with pytest.raises(ValueError, match="untrained"):
        net.sample_posterior(X, Y)
    fit(net, tasks)
    posterior = net.sample_posterior(X, Y, 20)
    assert (posterior.method, posterior.log_evidence) == ("amortized", None)
    assert_close(posterior.samples["doubled"], 2 * posterior.samples["level"])
    assert "log_guide" in pnp.evaluate(net, tasks, num_batches=1).batches
    for size in 1, 7:
        with pytest.raises(ValueError, match=f"{size} points"):
            net.sample_posterior(torch.zeros(size), torch.zeros(size))
    with pytest.raises(ValueError, match="no density"):
        fit(net, tasks, "elbo")


def simulate_per_point_latent(x):
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    return pyro.sample("y", dist.Normal(pyro.sample("state", dist.Normal(level + x, 1.0).to_event(2)), 1.0).to_event(2))


def simulate_hidden_noise(x):
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    return pyro.sample("y", dist.Normal(level + torch.randn_like(x), 1.0).to_event(2))


def simulate_own_generator(x, rng=np.random.default_rng(0)):  # noqa: B008
    return pyro.sample("level", dist.Normal(0.0, 1.0)) + torch.from_numpy(rng.normal(size=x.shape))


@pytest.mark.parametrize(
    ("program", "cause", "strategy"),
    [
        (simulate_per_point_latent, "each point", Strategy.VMAP),
        (simulate_hidden_noise, "outside pyro.sample", Strategy.VMAP),
        (simulate_own_generator, "no site 'y'", Strategy.LOOP),
        (lambda x: simulate_line(x).exp(), "not the value", Strategy.VMAP),
    ],
)
def test_obstacles_to_a_density_and_to_vmap_are_found(program, cause, strategy):
    analyzed = ProgramTasks(program).program
    assert cause in analyzed.structure.density_obstacle
    assert analyzed.simulation_strategy is strategy


@pytest.mark.parametrize(
    "prior",
    [
        dist.Gamma(0.5, 2.0),
        dist.Beta(2.0, 3.0),
        dist.Cauchy(0.0, 1.0),
        dist.Exponential(2.0),
        dist.StudentT(3.0),
        dist.Laplace(0.0, 1.0),
        dist.InverseGamma(3.0, 1.0),
        dist.Weibull(1.0, 2.0),
        dist.MultivariateNormal(torch.zeros(2), torch.eye(2)),
        dist.LKJCholesky(3),
        dist.OneHotCategorical(torch.ones(3)),
        dist.Bernoulli(torch.full((2,), 0.5)).to_event(1),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_vmap_draws_each_family_as_the_loop_does(prior):
    def simulate(x):
        rate = 1 + pyro.sample("value", prior).flatten()[-1].abs().clamp(max=5)
        return pyro.sample("y", dist.NegativeBinomial(rate + 0 * x, 0.5).to_event(2))

    program = ProgramTasks(simulate).program
    assert (program.simulation_strategy, program.density_strategy) == (Strategy.VMAP, Strategy.VMAP)
    x = torch.zeros(2000, 1, 1)
    draws = program.compute_values(program.simulate(x)[0], x)["value"].reshape(2000, -1)
    assert stats.ks_2samp(draws[:, -1], prior.sample((2000,)).reshape(2000, -1)[:, -1]).pvalue > 1e-4


def test_design_function_with_varying_sizes_trains():
    def draw_design(generator):
        return torch.rand(int(torch.randint(2, 6, (), generator=generator)), 2, generator=generator)

    tasks = ProgramTasks(simulate_line, x=draw_design)
    assert set(tasks.batch(50).get_all_points().mask.sum(1).tolist()) == {2, 3, 4, 5}
    net = pnp.ProgramNP(tasks, width=8)
    fit(net, tasks)
    assert net.sample_posterior(torch.rand(3, 2), Y[:3], correct=False).samples["weights"].shape == (1000, 2)


@pytest.mark.slow
def test_kept_simulations_do_not_depend_on_joblib_and_are_cached(tmp_path):
    def keep(**options):
        return ProgramTasks(simulate_in_numpy, keep=70, **options).get_simulations(kept=True).kept

    expected = keep(cache=tmp_path / "cache")
    for backend in "threading", "loky":
        with joblib.parallel_config(backend, n_jobs=2):
            assert_close(keep(), expected)
    assert_close(keep(cache=tmp_path / "cache"), expected)


@pytest.mark.slow
def test_building_a_network_leaves_torchs_validation_on():
    code = (
        "import pyro, pyro_np as pnp, torch\n"
        "pnp.ProgramNP(pnp.data.ProgramTasks(lambda x: pyro.sample('a', pyro.distributions.Normal(0.0, 1.0)) * x))\n"
        "print(torch.distributions.Distribution._validate_args)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"


def test_a_guide_that_was_trained_on_another_program_is_not_trusted(trained, tmp_path):
    def simulate_shifted(x):
        return simulate_line(x + 1)

    pnp.save(tmp_path, trained[1])
    for program, expected in (simulate_line, True), (simulate_shifted, False):
        net = pnp.ProgramNP(ProgramTasks(program, points=(1, 8)), width=32)
        assert pnp.load(tmp_path, into=net).is_sleep_trained == expected


def test_a_discrete_prior_follows_its_trained_param():
    def simulate(x):
        is_high = pyro.sample("is_high", dist.Bernoulli(pyro.param("probability", torch.tensor(0.5))))
        return pyro.sample("y", dist.Normal(is_high + 0 * x, 1.0).to_event(2))

    net = pnp.ProgramNP(ProgramTasks(simulate), width=8)
    pyro.get_param_store()["probability"] = torch.tensor(0.1)
    assert net.sample_posterior([0.0], [0.5]).samples["is_high"].mean().item() == pytest.approx(0.1, abs=0.04)
    fit(net, ProgramTasks(simulate))
    batch = pnp.Batch(torch.zeros(3, 0, 1), torch.zeros(3, 0, 1), torch.zeros(3, 2, 1), torch.ones(3, 2, 1))
    assert pnp.evaluate(net, batch)["joint/held_out"].value < 0
