"""The gradients of MLNP and SINP on user-defined models, against Pyro's objectives and exact answers."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import RenyiELBO, ReweightedWakeSleep
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.seeding import use_seed
from tests.conjugate_model import FreeGuide, LinearGaussian
from tests.support import assert_mean, compute_loss, flatten_gradient, make_network, make_random_batch


def wrap_with_seed(function):
    def call_seeded(y):
        with use_seed(7):
            return function(y)

    return call_seeded


def compute_seeded_gradient(objective, model, guide, y, parameters):
    """Return the gradient under common random numbers: every objective gets the same particles."""
    if guide is None:
        model = wrap_with_seed(model)
    else:
        guide = wrap_with_seed(guide)
    parameters = list(parameters)
    if hasattr(objective, "differentiable_loss"):
        return flatten_gradient(objective.differentiable_loss(model, guide, y), parameters)

    def registered_model(y):
        for index, parameter in enumerate(parameters):
            pyro.param(f"weights{index}", parameter)
        return model(y)

    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    pyro.clear_param_store()
    objective.loss_and_grads(registered_model, guide, y)
    return torch.cat([parameter.grad.flatten() for parameter in parameters])


def sample_gradient(objective, model, guide, y, parameters):
    return flatten_gradient(objective.differentiable_loss(model, guide, y), parameters)


def make_renyi_elbo():
    return RenyiELBO(alpha=0, num_particles=7, max_plate_nesting=2, vectorize_particles=True)


@pytest.fixture
def model():
    return LinearGaussian()


def test_mlnp_gradient_matches_renyi_elbo(model):
    y = model.simulate()
    actual = compute_seeded_gradient(pnp.MLNP(7, None), model, None, y, model.parameters())
    expected = compute_seeded_gradient(make_renyi_elbo(), model, model.prior_guide, y, model.parameters())
    assert_close(actual, expected)


def test_guided_mlnp_gradient_matches_renyi_elbo(model):
    y = model.simulate()
    guide = FreeGuide()
    parameters = [*model.parameters(), *guide.parameters()]
    actual = compute_seeded_gradient(pnp.MLNP(7, None), model, guide, y, parameters)
    expected = compute_seeded_gradient(make_renyi_elbo(), model, guide, y, parameters)
    assert_close(actual, expected)


def test_em_gradient_matches_renyi_elbo_with_a_detached_proposal(model):
    def detached_guide(y):
        model.prior_guide(y, detach=True)

    y = model.simulate()
    actual = compute_seeded_gradient(pnp.SINP(7, "em", grad_particles=None), model, None, y, model.parameters())
    expected = compute_seeded_gradient(make_renyi_elbo(), model, detached_guide, y, model.parameters())
    assert_close(actual, expected)


@pytest.mark.parametrize("alpha", [0.0, 0.3, 1.0])
def test_pathwise_gradient_is_mlnp_gradient_plus_a_log_scale_penalty(model, alpha):
    y = model.simulate()
    objective = pnp.SINP(7, alpha=alpha, grad_particles=None)
    actual = compute_seeded_gradient(objective, model, None, y, model.parameters())
    penalty_gradient = flatten_gradient((1 - alpha) * len(y) * model.log_scale.sum(), model.parameters())
    mlnp_gradient = compute_seeded_gradient(pnp.MLNP(7, None), model, None, y, model.parameters())
    assert_close(actual, mlnp_gradient + penalty_gradient)


@pytest.mark.parametrize("part", ["model", "guide"])
def test_em_with_eq_29_matches_reweighted_wake_sleep_on_one_task(model, part):
    y = model.simulate(1)
    guide = FreeGuide(1)
    parameters = list((model if part == "model" else guide).parameters())
    wake_sleep = ReweightedWakeSleep(7, insomnia=1.0, max_plate_nesting=2, vectorize_particles=True)
    actual = compute_seeded_gradient(pnp.SINP(7, "em", 0.0, None, "wake"), model, guide, y, parameters)
    expected = compute_seeded_gradient(wake_sleep, model, guide, y, parameters)
    assert_close(actual, expected)


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize(
    "make_objective",
    [
        lambda grad_particles: pnp.MLNP(7, grad_particles),
        lambda grad_particles: pnp.SINP(7, grad_particles=grad_particles, guide_update="iwae"),
        lambda grad_particles: pnp.SINP(7, "em", 0.2, grad_particles, "wake"),
        lambda grad_particles: pnp.SINP(7, "em", 0.2, grad_particles, "dreg"),
    ],
    ids=["ml", "pathwise-iwae", "em-wake", "em-dreg"],
)
def test_single_gradient_particle_is_unbiased(model, make_objective, guided):
    y = model.simulate()
    guide = FreeGuide()
    parameters = [*model.parameters(), *guide.parameters()]
    proposal = guide if guided else None
    objective = make_objective(1)
    samples = [compute_seeded_gradient(objective, model, proposal, y, parameters) for _ in range(250)]
    assert torch.stack(samples).std(0).max() > 0.1
    assert_mean(samples, compute_seeded_gradient(make_objective(None), model, proposal, y, parameters))


def test_single_gradient_particle_is_unbiased_with_transformed_latents_and_nested_plates():
    theta = torch.tensor([0.3, -0.2, 0.5], dtype=torch.float64, requires_grad=True)
    y = torch.randn(3, 4, 5, dtype=torch.float64)

    def model(y):
        with pyro.plate("tasks", 3, dim=-3):
            flow = [dist.transforms.AffineTransform(theta[0], theta[1].exp()), dist.transforms.SoftplusTransform()]
            scale = pyro.sample("scale", dist.TransformedDistribution(dist.Normal(0 * theta[0], 1), flow))
            with pyro.plate("groups", 4, dim=-2):
                loc = pyro.sample("loc", dist.Normal(theta[2], scale))
                with pyro.plate("points", 5, dim=-1):
                    pyro.sample("y", dist.Normal(loc, 3.0), obs=y)

    objective = pnp.SINP(6)
    samples = [compute_seeded_gradient(objective, model, None, y, [theta]) for _ in range(250)]
    assert_mean(samples, compute_seeded_gradient(pnp.SINP(6, grad_particles=None), model, None, y, [theta]))


@pytest.mark.parametrize("objective", [pnp.MLNP(4000, 500), pnp.SINP(4000, "em", grad_particles=None)])
def test_gradient_converges_to_the_evidence_gradient_with_many_particles(model, objective):
    y = model.simulate()
    samples = [sample_gradient(objective, model, None, y, model.parameters()) for _ in range(30)]
    assert_mean(samples, flatten_gradient(-model.evidence(y).sum(), model.parameters()))


@pytest.mark.parametrize(
    ("update", "reference"), [("dreg", pnp.SINP(5, "em", 0.0, None, "wake")), ("iwae", pnp.MLNP(5, None))]
)
@pytest.mark.slow
def test_doubly_reparameterized_updates_are_unbiased(model, update, reference):
    y = model.simulate()
    guide = FreeGuide()
    objective = pnp.SINP(5, grad_particles=None, guide_update=update)
    differences = []
    for _ in range(400):
        gradient = sample_gradient(objective, model, guide, y, guide.parameters())
        reference_gradient = sample_gradient(reference, model, guide, y, guide.parameters())
        differences.append(gradient - reference_gradient)
    assert_mean(differences, 0)


def test_loss_value_uses_every_particle(model):
    y = model.simulate()
    with use_seed(1):
        log_evidence = pnp.TaskImportance(model, None, 7).run(y).get_log_normalizer()
    for objective in pnp.MLNP(7, 1), pnp.MLNP(7, None):
        with use_seed(1):
            loss = objective.differentiable_loss(model, None, y)
        assert_close(loss.detach(), -log_evidence.sum())


def test_em_increases_the_exact_evidence_monotonically(model):
    y = LinearGaussian().simulate(20) + 1
    objective = pnp.SINP(3000, "em", grad_particles=None)
    log_evidences = [model.evidence(y).sum().item()]
    for _ in range(5):
        compute_m_step_loss = objective.e_step(model, None, y)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=6, line_search_fn="strong_wolfe")

        def closure(compute_m_step_loss=compute_m_step_loss):
            model.zero_grad()
            loss = compute_m_step_loss()
            loss.backward()
            return loss

        optimizer.step(closure)
        log_evidences.append(model.evidence(y).sum().item())
    assert (torch.tensor(log_evidences).diff() > 0).all()


@pytest.mark.parametrize("update", ["wake", "dreg", "iwae"])
def test_guide_update_recovers_the_exact_posterior(update):
    model = LinearGaussian(noise=0.5, orthogonal=True).requires_grad_(False)
    y = model.simulate()
    guide = FreeGuide()
    objective = pnp.SINP(200 if update == "wake" else 10, "em", 0.0, None, update)
    optimizer = torch.optim.Adam(guide.parameters(), betas=(0.9, 0.9))
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.06 * (1 - step / 300) ** 2
        optimizer.zero_grad()
        objective.differentiable_loss(model, guide, y).backward()
        optimizer.step()
    posterior = model.posterior(y)
    assert_close(guide.loc[:, 0], posterior.mean, atol=0.03, rtol=0)
    assert_close(guide.log_scale.exp()[:, 0], posterior.stddev, atol=0.03, rtol=0)


def test_discrete_latent_gradient_is_unbiased_and_its_guide_is_rejected():
    logit = torch.tensor(0.3, requires_grad=True)
    y = torch.tensor([[0.2], [1.5]])

    def model(y):
        with pyro.plate("tasks", 2, dim=-2):
            z = pyro.sample("z", dist.Bernoulli(logits=logit))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    likelihood_0 = dist.Normal(0.0, 1.0).log_prob(y).exp()
    likelihood_1 = dist.Normal(1.0, 1.0).log_prob(y).exp()
    log_evidence = likelihood_0.lerp(likelihood_1, logit.sigmoid()).log().sum()
    expected = flatten_gradient(-log_evidence, [logit])
    objective = pnp.SINP(2000, "em", grad_particles=None)
    assert_mean((sample_gradient(objective, model, None, y, [logit]) for _ in range(30)), expected)

    # The expectation of Eq. 9 with two particles, by enumerating their four joint values.
    p = logit.sigmoid()
    both_0 = (1 - p) ** 2 * likelihood_0.log()
    both_1 = p**2 * likelihood_1.log()
    mixed = 2 * p * (1 - p) * ((likelihood_0 + likelihood_1) / 2).log()
    expected = flatten_gradient(-(both_0 + both_1 + mixed).sum(), [logit])
    for objective in pnp.MLNP(2), pnp.SINP(2, alpha=0.5):
        assert_mean((sample_gradient(objective, model, None, y, [logit]) for _ in range(800)), expected)

    def guide(y):
        with pyro.plate("tasks", 2, dim=-2):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("guide_logit", torch.tensor(0.0))))

    with pytest.raises(ValueError, match="cannot be reparameterised"):
        pnp.SINP().differentiable_loss(model, guide, y)


def test_large_batch_backpropagates_through_one_particle_after_a_small_batch():
    net = make_network()
    objective = pnp.MLNP(8)
    particle_counts = []

    def record_particle_count(module, inputs, output):
        if output.requires_grad:
            particle_counts.append(len(output))

    compute_loss(objective, net, make_random_batch(num_tasks=1))
    net.decoder.register_forward_hook(record_particle_count)
    compute_loss(objective, net, make_random_batch(num_tasks=40, num_targets=50, ragged=False))
    assert particle_counts == [1]
