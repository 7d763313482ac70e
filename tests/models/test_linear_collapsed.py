"""`LinearNP.collapsed_model` under Pyro's tools, and the objective `Exact`, which reads its trace."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from torch.testing import assert_close

import pyro_np as pnp
from tests.linear_gaussian.dense import compute_dense_evidence, make_exact_network
from tests.support import assert_mean, flatten_gradient, make_random_batch, predict_batch


@pytest.fixture
def net():
    return make_exact_network()


@pytest.fixture
def batch():
    return make_random_batch()


@pytest.fixture
def evidence(net, batch):
    return compute_dense_evidence(net, batch.get_all_points())


def compute_exact_loss(model, batch):
    return pnp.Exact(grad_nodes=None, shifted=False).differentiable_loss(model, None, batch)


def test_only_sample_site_is_observed(net, batch):
    trace = poutine.util.prune_subsample_sites(poutine.trace(net.collapsed_model).get_trace(batch))
    assert trace.observation_nodes == ["y"]
    assert trace.stochastic_nodes == []


@pytest.mark.parametrize(
    "elbo",
    [
        infer.Trace_ELBO(),
        infer.Trace_ELBO(4, vectorize_particles=True),
        infer.Trace_ELBO(4, max_plate_nesting=2, vectorize_particles=True),
        infer.TraceMeanField_ELBO(),
    ],
)
def test_stock_elbo_has_the_value_and_gradient_of_the_evidence(elbo, net, batch, evidence):
    loss = elbo.differentiable_loss(net.collapsed_model, lambda batch: None, batch)
    assert_close(loss, -evidence.sum())
    assert_close(flatten_gradient(loss, net.parameters()), flatten_gradient(-evidence.sum(), net.parameters()))


@pytest.mark.parametrize(("parallel", "num_samples"), [(False, 100), (True, 2000)])
def test_predictive_samples_the_targets_given_the_context(parallel, num_samples, net):
    batch = make_random_batch(ragged=False)
    samples = infer.Predictive(net.collapsed_model, num_samples=num_samples, parallel=parallel)(batch.without_answers())
    assert samples["y"].shape == (num_samples, 3, 1, 7, 1)
    expected = predict_batch(net, batch)
    residuals = samples["y"][:, :, 0] - expected.mean
    assert_mean(residuals, 0)
    assert_mean(residuals @ residuals.mT, expected.covariance)


def test_conditioned_targets_have_the_predictive_density(net, batch):
    model = poutine.condition(net.collapsed_model, {"y": batch.y_target[:, None]})
    expected = -predict_batch(net, batch).log_prob(batch.y_target).sum()
    assert_close(compute_exact_loss(model, batch.without_answers()), expected)


def test_scale_handler_acts_on_exact(net, batch, evidence):
    with poutine.scale(scale=0.5):
        assert_close(compute_exact_loss(net.model, batch), -0.5 * evidence.sum())
    assert_close(compute_exact_loss(poutine.scale(net.collapsed_model, 3.0), batch), -3 * evidence.sum())


def test_mask_handler_removes_tasks_from_exact(net, batch, evidence):
    mask = torch.tensor([True, False, True])
    with poutine.mask(mask=mask[:, None]):
        assert_close(compute_exact_loss(net.model, batch), -evidence[mask].sum())


def test_exact_adds_the_observed_sites_and_factors_of_a_wrapper(net, batch, evidence):
    def model(batch):
        pyro.factor("penalty", torch.tensor(-2.0))
        pyro.sample("measurement", dist.Bernoulli(0.25), obs=torch.tensor(1.0))
        net.collapsed_model(batch)

    assert_close(compute_exact_loss(model, batch), 2 - torch.tensor(0.25).log() - evidence.sum())


@pytest.mark.parametrize("wrap", [lambda model: poutine.scale(model, 2.0), lambda model: lambda batch: model(batch)])
def test_exact_refuses_a_wrapper_with_latent_sites(wrap, net, batch):
    with pytest.raises(ValueError, match=r"samples \['node', 'z'\].*collapsed_model"):
        compute_exact_loss(wrap(net.model), batch)
