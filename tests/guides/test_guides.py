"""The built-in guides and a user-defined one, on the built-in networks."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.guides import GUIDES
from tests.support import (
    LATENT_MODELS,
    OBJECTIVES,
    assert_mean,
    compute_loss,
    fit_briefly,
    flatten_gradient,
    flatten_parameters,
    make_network,
    make_random_batch,
)

every_guide = pytest.mark.parametrize("guide_class", GUIDES.values())
TASKS = pnp.data.GPTasks()


def perturb_parameters(guide):
    with torch.no_grad():
        for parameter in guide.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    return guide


def make_custom_guide(net):
    def guide(batch):
        prior = net.prior(batch)
        shift = pyro.param("shift", torch.zeros(net.latent_dim))
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            pyro.sample("z", dist.Normal(prior.mean + shift * prior.stddev, prior.stddev).to_event(1))

    return guide


@every_guide
@pytest.mark.parametrize("name", LATENT_MODELS)
@pytest.mark.parametrize("objective", ["elbo", "ml", "si"])
def test_trained_guide_scores_the_same_after_loading(guide_class, name, objective, tmp_path):
    net = make_network(name)
    guide = guide_class(net)
    initial_parameters = flatten_parameters(guide)
    fit_briefly(net, TASKS, objective, guide, steps=2, out=tmp_path)
    assert not torch.equal(flatten_parameters(guide), initial_parameters)

    loaded_net = pnp.load(tmp_path)
    loaded_guide = pnp.load_guide(tmp_path, loaded_net)
    options = dict(num_batches=1, batch_size=3, num_particles=4)
    expected = pnp.evaluate(net, TASKS, guide, **options)
    actual = pnp.evaluate(loaded_net, TASKS, loaded_guide, **options)
    assert actual.batches == expected.batches
    assert "guide_kl" in expected.batches


@every_guide
@pytest.mark.parametrize("name", LATENT_MODELS)
@pytest.mark.slow
def test_importance_weights_are_unbiased_for_the_evidence(guide_class, name):
    net = make_network(name, latent_dim=2, min_latent_scale=0.5).double()
    batch = make_random_batch(num_targets=3)
    guide = guide_class(net)
    if guide_class is pnp.guides.Amortised:
        guide.encoder.load_state_dict(net.latent_encoder.state_dict())
    log_evidence = pnp.TaskImportance(net.model, None, 20_000, keep_latents=False).run(batch).get_log_normalizer()
    log_weights = pnp.TaskImportance(net.model, perturb_parameters(guide), 1000).run(batch).log_weights
    assert_mean((log_weights - log_evidence).exp(), 1)


@pytest.mark.parametrize("guide_class", [pnp.guides.OnPrior, pnp.guides.Flow])
def test_residual_guides_equal_the_prior_at_initialization(guide_class):
    net = make_network().double()
    batch = make_random_batch()
    site = poutine.trace(guide_class(net)).get_trace(batch).nodes["z"]
    assert_close(site["fn"].log_prob(site["value"]), net.prior(batch).log_prob(site["value"]))


@every_guide
@pytest.mark.parametrize("update", ["wake", "dreg", "iwae"])
def test_guide_update_does_not_change_the_model_gradient(guide_class, update):
    net = make_network().double()
    batch = make_random_batch()
    guide = perturb_parameters(guide_class(net))
    proposal = poutine.trace(guide).get_trace(batch).nodes["z"]["fn"]
    z = proposal.sample((5,))

    def conditioned_model(batch):
        with poutine.condition(data={"z": z}), pyro.plate("particles", 5, dim=-3):
            return net.model(batch)

    trace = poutine.trace(conditioned_model).get_trace(batch)
    trace.compute_log_prob()
    log_joint = trace.nodes["z"]["log_prob"][..., 0] + trace.nodes["y"]["log_prob"].sum(-1)
    weights = (log_joint - proposal.log_prob(z)[..., 0]).softmax(0).detach()
    expected = flatten_gradient(-(weights * log_joint).sum(), net.parameters())  # Eq. 33.

    class FixedParticles(poutine.messenger.Messenger):
        """Gives the site the value `z`, with the gradient of a reparameterized sample."""

        def _pyro_sample(self, msg):
            if msg["name"] == "z" and msg["value"] is None and len(msg["fn"].batch_shape) == 3:
                sample = msg["fn"].rsample()
                msg["value"] = z + sample - sample.detach()

    with FixedParticles():
        loss = compute_loss(pnp.SINP(5, "em", 0.0, None, update), net, batch, guide)
    gradient = flatten_gradient(loss, [*net.parameters(), *guide.parameters()])
    assert_close(gradient[: len(expected)], expected)
    assert gradient[len(expected) :].any()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_plain_function_works_as_a_guide(objective):
    net = make_network()
    guide = make_custom_guide(net)
    fit_briefly(net, TASKS, OBJECTIVES[objective](), guide)
    assert pyro.param("shift").all()
    assert "make_custom_guide" in str(pnp.evaluate(net, TASKS, guide, num_batches=2, batch_size=2))


def test_multiple_m_steps_respect_train_model_and_require_em():
    net = make_network()
    guide = pnp.guides.OnPrior(net)
    initial_parameters = flatten_parameters(net)
    objective = pnp.SINP(3, "em", guide_update="wake")
    fit_briefly(net, TASKS, objective, guide, m_steps=3, train_model=False)
    assert torch.equal(flatten_parameters(net), initial_parameters)
    assert guide.encoder.head.last.weight.any()

    fit_briefly(net, TASKS, objective, guide, m_steps=3)
    assert not torch.equal(flatten_parameters(net), initial_parameters)

    with pytest.raises(ValueError, match="gradient='em'"):
        fit_briefly(net, TASKS, pnp.SINP(), m_steps=2)
