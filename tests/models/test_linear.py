"""`LinearNP` as a Pyro program."""

import pyro
import pytest
import torch
from pyro import infer, poutine
from torch.testing import assert_close

import pyro_np as pnp
from tests.linear_gaussian.dense import assert_mean_gradient, compute_conditional_evidence, make_exact_network
from tests.support import (
    SineTasks,
    assert_mean,
    fit_briefly,
    flatten_gradient,
    flatten_parameters,
    make_network,
    make_random_batch,
    predict_batch,
)


@pytest.mark.parametrize("repeats_context", [False, True])
def test_guide_is_the_posterior(repeats_context):
    net = make_exact_network(y_dim=2)
    batch = make_random_batch(y_dim=2)
    batch = batch.including_context() if repeats_context else batch
    sampler = pnp.TaskImportance(net.model, net.guide, 50).run(batch)
    assert_close(sampler.get_ESS(), torch.full((3,), 50.0).double())
    assert_close(sampler.get_log_normalizer(), predict_batch(net, batch).log_prob(batch.y_target))
    assert_close(sampler.get_log_normalizer(), compute_conditional_evidence(net, batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "uses_guide"),
    [
        (pnp.SINP(256, "em", grad_particles=128), True),
        (pnp.MLNP(64, None), True),
        (pnp.SINP(3000, "em", grad_particles=None), False),
        (pnp.SINP(3000, alpha=1.0, grad_particles=300), False),
        (pnp.MLNP(3000, 300), False),
        (infer.Trace_ELBO(1000, max_plate_nesting=2, vectorize_particles=True), True),
    ],
)
def test_objectives_have_the_gradient_of_the_exact_evidence(objective, uses_guide):
    net = make_exact_network()
    batch = make_random_batch(num_targets=3)
    expected = flatten_gradient(-compute_conditional_evidence(net, batch).sum(), net.parameters())
    assert_mean_gradient(expected, objective, net, net.guide if uses_guide else None, batch, run_count=30)


def test_enumerated_elbo_equals_the_evidence():
    net = make_exact_network()
    batch = make_random_batch()
    loss = infer.TraceEnum_ELBO(max_plate_nesting=2).loss(net.model, infer.config_enumerate(net.guide), batch)
    assert loss == pytest.approx(-compute_conditional_evidence(net, batch).sum().item())


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("program", ["model", "frozen_model"])
def test_predictive_agrees_with_predict(program, parallel):
    net = make_exact_network()
    batch = make_random_batch(ragged=False)
    predictive = infer.Predictive(getattr(net, program), num_samples=1000 if parallel else 150, parallel=parallel)
    samples = predictive(batch.without_answers())
    expected = predict_batch(net, batch)
    assert_mean(samples["y"], expected.mean)
    assert_mean((samples["y"] - expected.mean) ** 2, expected.variance)
    assert_mean(predict_batch(net, batch, z=samples).functions(), expected.mean)


@pytest.mark.slow
def test_nuts_samples_continuous_hyperparameters():
    net = make_exact_network(waves=2, nodes=256)
    batch = make_random_batch(num_tasks=1, num_context=2, num_targets=3)
    mcmc = infer.MCMC(infer.NUTS(net.frozen_model, max_tree_depth=3), 50, 25, disable_progbar=True)
    mcmc.run(batch)
    assert set(mcmc.get_samples()) == {"u", "e"}
    actual = predict_batch(net, batch, z=mcmc.get_samples())
    points = batch.get_all_points()
    expected = net.predict(points.x, points.y, batch.x_target)
    assert ((actual.mean - expected.mean).abs() < 0.7 * expected.latent_variance.sqrt()).all()


def test_learned_guide_samples_the_node_and_trains():
    net = make_network("linear-np")
    guide = pnp.guides.Amortised(net)
    assert set(poutine.trace(guide).get_trace(make_random_batch()).stochastic_nodes) >= {"node", "z"}
    for objective in "elbo", "ml", "si":
        initial_parameters = flatten_parameters(guide)
        pnp.fit(net, SineTasks(), objective, guide, steps=2, batch_size=2, progress=False)
        assert not torch.equal(flatten_parameters(guide), initial_parameters)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: fit_briefly(net, SineTasks(), infer.TraceMeanField_ELBO()), "TraceMeanField_ELBO"),
        (lambda net: fit_briefly(make_network(), SineTasks(), "exact"), "NP has no exact evidence"),
        (lambda net: fit_briefly(net, SineTasks(), "exact", pnp.guides.Amortised(net)), "would not train this guide"),
        (lambda net: pnp.guides.OnPrior(net)(make_random_batch()), "mixture over nodes"),
        (lambda net: net.predict([0.0], [0.0], [1.0], z=torch.zeros(1, 1, net.latent_dim)), "dict of sites"),
        (lambda net: setattr(net, "nodes", 10**9), "at most"),
    ],
)
def test_unsupported_use_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_network("linear-np"))


def test_stock_svi_trains_by_the_exact_objective():
    net = make_network("linear-np")
    batch = SineTasks().batch(4)
    svi = infer.SVI(net.model, None, pyro.optim.Adam({"lr": 0.02}), pnp.Exact())
    losses = [svi.step(batch) for _ in range(30)]
    assert losses[-1] < losses[0] - 20


def test_resumed_run_ends_with_the_same_weights(tmp_path):
    def train(**options):
        torch.manual_seed(0)
        net = make_network("linear-np")
        fit_briefly(net, SineTasks(5, 100), "exact", **options)
        return flatten_parameters(net)

    with pytest.raises(ZeroDivisionError):
        train(out=tmp_path, callback=lambda record: 1 / 0)
    assert torch.equal(train(out=tmp_path, resume=True), train())


def test_failed_factorization_stops_training_with_a_message():
    net = make_network("linear-np")
    net.basis.local_network.output_layer.bias.data.fill_(1e30)
    with pytest.raises(FloatingPointError, match="not finite"):
        fit_briefly(net, SineTasks(), "ml", recipe={"validations": 1})


def test_gp_tasks_take_input_dimensions_context_sizes_and_a_kernel():
    batch = pnp.data.GPTasks(lambda a, b: a @ b.mT, x_dim=3, context=(20, 30)).batch(8)
    context_sizes = batch.context_mask.sum(1)
    assert batch.x_dim == 3
    assert 20 <= context_sizes.min() <= context_sizes.max() <= 30
    slopes = torch.linalg.lstsq(batch.x_context, batch.y_context).solution
    assert (batch.x_target @ slopes - batch.y_target).abs().max() < 0.1
