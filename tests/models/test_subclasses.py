"""A network remains a Pyro program when a subclass overrides its parts, or a larger program calls it."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import (
    SMALL_CONFIGS,
    SineTasks,
    assert_mean,
    fit_briefly,
    flatten_gradient,
    flatten_parameters,
    make_network,
    make_random_batch,
    predict_batch,
)


def make_instance(network_class):
    return network_class(1, 1, **SMALL_CONFIGS["np"])


class ShiftedNP(pnp.NP):
    """Overrides `model` with a different density of y."""

    def model(self, batch):
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            pyro.sample("z", self.prior(batch))
            with pyro.plate("targets", batch.x_target.shape[1], dim=-1):
                return pyro.sample("y", dist.Normal(batch.x_target + 100, 0.1).to_event(1), obs=batch.y_target)


class DeterministicSiteNP(pnp.NP):
    """Overrides `model` without changing its density."""

    def model(self, batch):
        return pyro.deterministic("copy", super().model(batch))


def test_predict_rejects_an_override_only_if_it_changes_the_density():
    batch = make_random_batch()
    net = make_instance(DeterministicSiteNP)
    reference = make_network()
    with pytest.raises(ValueError, match=r"ShiftedNP\.model changes the site 'y'"):
        predict_batch(make_instance(ShiftedNP), batch)
    reference.load_state_dict(net.state_dict())
    assert_close(predict_batch(net, batch).mean, predict_batch(reference, batch).mean, equal_nan=True)


class FlowPriorNP(pnp.NP):
    def prior(self, batch):
        return dist.TransformedDistribution(super().prior(batch), [dist.transforms.SoftplusTransform()])


class MixturePriorNP(pnp.NP):
    def prior(self, batch):
        mean = super().prior(batch).mean
        components = dist.Normal(torch.stack([mean - 1, mean + 1], dim=-2), 0.7).to_event(1)
        return dist.MixtureSameFamily(dist.Categorical(logits=torch.zeros(components.batch_shape)), components)


@pytest.mark.parametrize("network_class", [FlowPriorNP, MixturePriorNP])
def test_non_gaussian_prior_supports_predict_evaluate_and_fit(network_class):
    net = make_instance(network_class)
    batch = SineTasks().batch(2)
    samples = infer.Predictive(net.model, num_samples=2000, parallel=True)(batch.without_answers())["y"]
    assert_mean(samples, predict_batch(net, batch, num_samples=20_000).mean)
    assert pnp.evaluate(net, batch)["prior_trace"].value > 0

    initial_parameters = flatten_parameters(net)
    fit_briefly(net, SineTasks(), pnp.SINP(3, "em"))
    assert not torch.equal(flatten_parameters(net), initial_parameters)


def test_guides_accept_a_mixture_prior_or_reject_it_by_name():
    net = make_instance(MixturePriorNP)
    guide = pnp.guides.Amortised(net)
    fit_briefly(net, SineTasks(), pnp.SINP(3), guide)
    assert pnp.evaluate(net, SineTasks().batch(2), guide)["guide_kl"].value > 0
    for guide_class in pnp.guides.OnPrior, pnp.guides.Flow:
        with pytest.raises(ValueError, match=f"MixtureSameFamily; {guide_class.__name__} expects"):
            guide_class(net)(SineTasks().batch(2))


class TemperedNP(pnp.NP):
    def model(self, batch, known=None):
        conditioned = self.prepare(batch, known)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            with poutine.scale(scale=0.1):
                z = pyro.sample("z", conditioned.prior)
            return self.sample_targets(conditioned, z)

    def guide(self, batch, known=None):
        with poutine.scale(scale=0.1):
            super().guide(batch, known)


class GlobalLatentNP(pnp.NP):
    def model(self, batch, known=None):
        pyro.sample("global", dist.Normal(0.0, 1.0))
        return super().model(batch, known)

    def guide(self, batch, known=None):
        pyro.sample("global", dist.Normal(pyro.param("global_loc", torch.tensor(3.0)), 1.0))
        super().guide(batch, known)


@pytest.mark.parametrize("network_class", [TemperedNP, GlobalLatentNP])
def test_trace_elbo_trains_scaled_sites_and_global_latents(network_class):
    net = make_instance(network_class)
    initial_parameters = flatten_parameters(net)
    history = fit_briefly(net, SineTasks(), infer.Trace_ELBO(max_plate_nesting=2))
    assert not torch.equal(flatten_parameters(net), initial_parameters)
    assert -10 < history[-1]["log_likelihood"] < 0
    if network_class is GlobalLatentNP:
        assert pyro.param("global_loc") < 3


@pytest.mark.parametrize("objective_class", [pnp.MLNP, pnp.SINP])
def test_gradient_flows_through_a_sampled_y_into_a_later_site(objective_class):
    net = make_network().double()

    def program(observation):
        y = net.model(SineTasks().batch(4).without_answers()).sum((-2, -1))[..., None]
        # All particles have equal weight, so `observation` affects the gradient only through y.
        with pyro.plate("tasks", dim=-2):
            pyro.sample("total", dist.Normal(y - y.detach(), 1.0), obs=torch.full((4, 1), observation))

    def compute_bias_gradient(grad_particles):
        loss = objective_class(8, grad_particles=grad_particles).differentiable_loss(program, None, 1.0)
        return flatten_gradient(loss, [net.decoder.rest.last.bias])[0]

    assert_close(compute_bias_gradient(1), compute_bias_gradient(None))
    assert compute_bias_gradient(1).abs() > 1


class OffsetNP(pnp.NP):
    def model(self, batch):
        offset = pyro.param("offset", torch.tensor(0.0))
        super().model(pnp.Batch(batch.x_context, batch.y_context, batch.x_target, batch.y_target - offset))
        return offset.item()


def test_param_site_of_a_subclass_is_saved_and_loads_only_into_that_class(tmp_path):
    net = make_instance(OffsetNP)
    batch = SineTasks().batch(2)
    fit_briefly(net, SineTasks())
    trained_offset = net.model(batch)
    pnp.save(tmp_path, net)
    pyro.clear_param_store()
    assert pnp.load(tmp_path, into=make_instance(OffsetNP)).model(batch) == trained_offset != 0
    with pytest.raises(ValueError, match="expected the saved OffsetNP"):
        pnp.load(tmp_path, into=make_network())
