"""`function`: a network as a prior over functions in a user's Pyro program."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from torch.testing import assert_close

from tests.support import LATENT_MODELS, assert_mean, flatten_parameters, make_network

X = torch.linspace(-1, 1, 5)[:, None]
X_CONTEXT = torch.tensor([[-0.5], [0.4], [0.9]])
Y_CONTEXT = torch.tensor([[0.3], [-0.2], [0.1]])
every_latent_model = pytest.mark.parametrize("name", [*LATENT_MODELS, "linear-np"])


def make_hierarchical_model(process):
    """Return a model in which each of three groups observes a shared function plus its own."""

    def model(y=None):
        shared_function = process.function("shared", (-1, 1))
        with pyro.plate("groups", 3, dim=-2):
            group_function = process.function("individual", (-1, 1))
            with pyro.plate("points", len(X), dim=-1):
                f = pyro.deterministic("f", (shared_function(X) + group_function(X))[..., 0], event_dim=0)
                return pyro.sample("y", dist.Normal(f, 0.5), obs=y)

    return model


@every_latent_model
@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_moments_match_predict(name, parallel):
    conditioned = make_network(name).condition(X_CONTEXT, Y_CONTEXT)

    def model():
        f = conditioned.function("f", (-1, 1))
        with pyro.plate("points", len(X)):
            pyro.sample("y", dist.Delta(f(X)[..., 0]))

    y = infer.Predictive(model, num_samples=1000 if parallel else 100, parallel=parallel)()["y"]
    expected = conditioned.predict(X, 4000)
    assert y.shape[1:] == (5,)
    assert_mean(y, expected.mean[:, 0], 5)
    assert_mean((y - expected.mean[:, 0]) ** 2, expected.latent_variance[:, 0], 6)


@every_latent_model
@pytest.mark.parametrize("with_context", [False, True])
def test_hierarchical_model_supports_svi_nuts_and_predictive(name, with_context):
    net = make_network(name)
    model = make_hierarchical_model(net.condition(X_CONTEXT, Y_CONTEXT) if with_context else net)
    initial_parameters = flatten_parameters(net)
    y = model()

    guide = infer.autoguide.AutoNormal(model)
    elbo = infer.Trace_ELBO(7, max_plate_nesting=2, vectorize_particles=True)
    svi = infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), elbo)
    assert all(svi.step(y) < float("inf") for _ in range(3))

    mcmc = infer.MCMC(infer.NUTS(model, max_tree_depth=2), 4, 2, disable_progbar=True)
    mcmc.run(y)
    samples = mcmc.get_samples()
    assert {site.split("/")[0] for site in samples} == {"shared", "individual"}

    parallel_f = infer.Predictive(model, samples, parallel=True)()["f"]
    sequential_f = infer.Predictive(model, samples, parallel=False)()["f"]
    assert_close(parallel_f.reshape(4, 3, 5), sequential_f.reshape(4, 3, 5), atol=1e-4, rtol=1e-4)
    assert "individual/" in str(pyro.infer.inspect.get_model_relations(model, (y,)))
    assert torch.equal(flatten_parameters(net), initial_parameters)
    assert all(parameter.grad is None for parameter in net.parameters())


@every_latent_model
def test_sampled_function_is_consistent_across_calls_and_shapes(name):
    net = make_network(name).double()
    with poutine.trace() as tracer, pyro.plate("groups", 2, dim=-2):
        batched_f = net.function("f", (-1, 1))
    nodes = tracer.trace.nodes
    second_group_values = {site: nodes[site]["value"][1, 0] for site in nodes if site.startswith("f/")}
    second_f = poutine.condition(net.function, second_group_values)("f", (-1, 1))
    x = torch.rand(2, 4, 1).double() * 0.9
    assert_close(batched_f(x)[1], second_f(x[1]))
    assert_close(second_f(x), torch.stack([second_f(x[0]), second_f(x[1])]))
    assert_close(batched_f(x[0])[1, 2:], second_f(x[0, 2:]))
    assert torch.autograd.gradcheck(second_f, x[0].clone().requires_grad_())


@every_latent_model
def test_each_task_is_conditioned_on_its_own_context(name):
    net = make_network(name)
    x = torch.rand(2, 3, 1)
    y = 2 * torch.randn(2, 3, 1)
    with pyro.plate("draws", 2000, dim=-3):
        samples = net.condition(x, y).function("f", (-1, 1))(X)
    assert_mean(samples, net.predict(x, y, X.expand(2, -1, -1), 4000).mean, 6)


def test_pyro_module_makes_the_network_trainable():
    net = make_network("linear-np")
    hierarchical_model = make_hierarchical_model(net.condition(X_CONTEXT, Y_CONTEXT))
    initial_parameters = flatten_parameters(net)

    def model(y):
        pyro.module("prior", net)
        hierarchical_model(y)

    svi = infer.SVI(model, infer.autoguide.AutoNormal(model), pyro.optim.Adam({}), infer.Trace_ELBO())
    for _ in range(2):
        svi.step(torch.ones(3, 5))
    assert not torch.equal(flatten_parameters(net), initial_parameters)


def test_components_are_enumerated_and_coefficients_require_their_component():
    net = make_network("linear-np", components=3)

    def model(y=None):
        f = net.function("f")
        with pyro.plate("points", len(X)):
            return pyro.sample("y", dist.Normal(f(X)[..., 0], 0.5), obs=y)

    mcmc = infer.MCMC(infer.NUTS(model, max_tree_depth=2), 3, 2, disable_progbar=True)
    mcmc.run(model())
    with pytest.raises(ValueError, match="site 'f/e' is conditioned but 'f/node' is not"):
        infer.Predictive(model, mcmc.get_samples())()


@pytest.mark.parametrize(
    ("call_function", "message"),
    [
        (lambda: make_network("cnp").function("f"), "has no latent"),
        (lambda: make_network("conv-np").function("f"), "x_range"),
        (lambda: make_network("conv-np").function("f", (0, 1))(X), "leaves the function's x_range"),
        (lambda: make_network().function("f")(X.T), r"expected \[..., points, 1\]"),
    ],
)
def test_invalid_use_is_rejected(call_function, message):
    with pytest.raises(ValueError, match=message):
        call_function()


@every_latent_model
def test_render_model_shows_the_sites_of_both_functions(name):
    graph = pyro.render_model(make_hierarchical_model(make_network(name)))
    assert all(text in graph.source for text in ("shared", "individual", "groups", "-> y"))
