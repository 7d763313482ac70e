"""Pyro's handlers and inference algorithms work on `net.model`."""

import pyro
import pytest
import torch
from pyro import infer, poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import SineTasks, assert_mean, fit_briefly, flatten_parameters, make_network, make_random_batch

PYRO_OBJECTIVES = [name for name in infer.__all__ if name.endswith("ELBO") and name != "ELBO"] + ["ReweightedWakeSleep"]


@pytest.mark.slow
def test_autoguide_and_nuts_recover_the_posterior_of_a_frozen_model():
    net = make_network(latent_dim=2, min_latent_scale=0.8).double()
    batch = make_random_batch(num_tasks=1)
    initial_parameters = flatten_parameters(net)
    reference = pnp.TaskImportance(net.model, None, 50_000).run(batch)
    reference_samples = reference.resample(5000)["z"]

    guide = autoguide.AutoNormal(net.frozen_model)
    svi = SVI(net.frozen_model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO(16, 2, vectorize_particles=True))
    for _ in range(100):
        svi.step(batch)
    log_weights = pnp.TaskImportance(net.model, guide, 2000).run(batch).log_weights
    assert_mean((log_weights - reference.get_log_normalizer()).exp(), 1)

    mcmc = MCMC(NUTS(net.frozen_model, max_tree_depth=3), 150, 50, disable_progbar=True)
    mcmc.run(batch)
    mean_error = mcmc.get_samples()["z"].mean(0) - reference_samples.mean(0)
    assert (mean_error.abs() < 0.6 * reference_samples.std(0)).all()
    assert torch.equal(flatten_parameters(net), initial_parameters)

    with pytest.raises(ValueError, match="outside"):
        pnp.TaskImportance(net.model, autoguide.AutoMultivariateNormal(net.frozen_model)).run(batch)


@pytest.mark.parametrize("handler", [poutine.condition, poutine.do])
def test_handlers_set_the_latent_value(handler):
    net = make_network().double()
    batch = make_random_batch(ragged=False)
    z = torch.randn(3, 1, 6).double()
    site = poutine.trace(handler(net.model, {"z": z})).get_trace(batch).nodes["y"]
    assert_close(site["fn"].mean, net.predict(batch.x_context, batch.y_context, batch.x_target, z=z).mean)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_samples_have_the_predicted_mean(parallel):
    net = make_network().double()
    batch = make_random_batch(ragged=False)
    samples = Predictive(net.model, num_samples=300, parallel=parallel)(batch.without_answers())["y"]
    assert_mean(samples, net.predict(batch.x_context, batch.y_context, batch.x_target, 4000).mean)


def test_render_model_shows_sites_and_plates():
    graph = pyro.render_model(make_network().model, model_args=(make_random_batch(),))
    assert all(text in graph.source for text in ("z -> y", "tasks", "targets"))


@pytest.mark.filterwarnings("ignore:.*enumerat", "ignore:For TraceTailAdaptive")
@pytest.mark.parametrize("name", PYRO_OBJECTIVES)
def test_fit_accepts_every_pyro_objective(name):
    net = make_network()
    initial_parameters = flatten_parameters(net)
    objective = getattr(infer, name)(num_particles=2, max_plate_nesting=2, vectorize_particles=True)
    fit_briefly(net, SineTasks(), objective)
    assert not torch.equal(flatten_parameters(net), initial_parameters)
    assert flatten_parameters(net).isfinite().all()
