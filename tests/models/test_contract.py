"""What every architecture and every basis of `LinearNP` promises, under each objective."""

import copy
import math
import pickle
from functools import partial

import pyro
import pytest
import torch
from pyro import poutine
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.bases import BASES, FourierBasis, MixedEffectsBasis, PeriodicBasis, PixelBasis
from pyro_np.linear_gaussian import LearnedComponents, SobolQuadrature
from pyro_np.seeding import use_seed
from tests.bases.documented import GaussHermite, RadialBasis
from tests.support import (
    LATENT_MODELS,
    OBJECTIVES,
    SMALL_CONFIGS,
    compute_loss,
    flatten_gradient,
    flatten_parameters,
    make_network,
    make_random_batch,
    predict_batch,
)

Y_DIM = 2
SMALL_FOURIER = dict(num_frequencies=8, rank=2, width=8)
SMALL_MIXED_EFFECTS = dict(num_frequencies=3, num_population_frequencies=3, num_harmonics=[1])
#: A factory of a basis and a quadrature. `FourierBasis` with `SobolQuadrature` is the architecture "linear-np".
PARTS = {
    "fourier-components": lambda: (FourierBasis(1, Y_DIM, **SMALL_FOURIER), LearnedComponents(3, u_dim=3)),
    "periodic-sobol": lambda: (PeriodicBasis(1, Y_DIM, **SMALL_FOURIER), SobolQuadrature(4)),
    "periodic-components": lambda: (PeriodicBasis(1, Y_DIM, **SMALL_FOURIER), LearnedComponents(3, u_dim=3)),
    "pixel-components": lambda: (PixelBasis(3, 2, Y_DIM, num_components=3, rank=4), LearnedComponents(3)),
    "mixed-sobol": lambda: (MixedEffectsBasis(1, Y_DIM, **SMALL_MIXED_EFFECTS), SobolQuadrature(4)),
    "mixed-components": lambda: (MixedEffectsBasis(1, Y_DIM, **SMALL_MIXED_EFFECTS), LearnedComponents(3, u_dim=3)),
    "documented": lambda: (RadialBasis(2, Y_DIM, num_centers=6), GaussHermite(u_dim=2, order=2)),
}


def make_linear_network(make_parts):
    """With perturbed weights, since those of `PixelBasis` and `MixedEffectsBasis` start at zero."""
    basis, quadrature = make_parts()
    net = pnp.LinearNP(basis.x_dim, Y_DIM, basis=basis, quadrature=quadrature, min_scale=0.2)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        if isinstance(basis, MixedEffectsBasis):
            basis.population_mean.normal_(std=0.1)
            basis.population_root.normal_(std=0.1)
            basis.seasonal_frequencies.fill_(5.0)
    return net


ARCHITECTURES = {
    f"{name}-{x_dim}d": partial(make_network, name, x_dim, Y_DIM) for name in SMALL_CONFIGS for x_dim in (1, 2)
}
NETWORKS = ARCHITECTURES | {name: partial(make_linear_network, make_parts) for name, make_parts in PARTS.items()}
#: The other parts take one objective on each of `LinearNP`'s programs: `collapsed_model`, and `model` with `guide`.
CASES = [(name, objective) for name in ARCHITECTURES for objective in OBJECTIVES]
CASES += [(name, objective) for name in PARTS for objective in ("exact", "elbo")]

every_network = pytest.mark.parametrize("name", NETWORKS)
every_case = pytest.mark.parametrize(("name", "objective"), CASES)


@pytest.fixture
def net(name):
    return NETWORKS[name]().double()


@pytest.fixture
def batch(net):
    return make_random_batch(net.x_dim, Y_DIM)


def make_objective(net, objective):
    """`LinearNP` refuses the mean-field ELBO, and takes `Exact` in its place."""
    is_exact = isinstance(net, pnp.LinearNP) and objective in ("exact", "mean-field")
    return pnp.Exact() if is_exact else OBJECTIVES[objective]()


def compute_loss_and_gradient(objective, net, batch):
    with use_seed(3):
        loss = compute_loss(make_objective(net, objective), net, batch)
    return loss.detach(), flatten_gradient(loss, net.parameters())


def compute_moments(net, batch):
    prediction = predict_batch(net, batch, num_samples=4)
    return torch.stack([prediction.mean, prediction.stddev]).nan_to_num()


def shuffle_points(points):
    order = torch.randperm(points.x.shape[1])
    return pnp.Points(*(values[:, order] for values in points))


def make_batch(context, targets):
    return pnp.Batch(context.x, context.y, targets.x, targets.y, context.mask, targets.mask)


def test_every_built_in_basis_is_tested():
    assert {type(make_parts()[0]) for make_parts in PARTS.values()} >= set(BASES.values())


@every_case
def test_gradients_reach_each_parameter(net, batch, objective):
    compute_loss(make_objective(net, objective), net, batch).backward()
    gradients = {name: parameter.grad for name, parameter in net.named_parameters()}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.any()] == []


@every_case
def test_order_of_points_does_not_matter(net, batch, objective):
    context = shuffle_points(batch.context)
    shuffled = make_batch(context, shuffle_points(batch.targets))
    assert_close(compute_loss_and_gradient(objective, net, shuffled), compute_loss_and_gradient(objective, net, batch))
    assert_close(compute_moments(net, make_batch(context, batch.targets)), compute_moments(net, batch))


@every_case
@pytest.mark.parametrize("marker", ["mask", "nan"])
def test_masking_equals_deleting(net, batch, objective, marker):
    def pad_points(points, x_filler):
        fillers = (x_filler, 1e30, False) if marker == "mask" else (x_filler, math.nan, True)
        padding = (torch.full_like(values[:, :2], filler) for values, filler in zip(points, fillers, strict=True))
        return pnp.Points(*padding).join(points)

    padded = make_batch(pad_points(batch.context, math.inf), pad_points(batch.targets, math.nan))
    assert_close(compute_loss_and_gradient(objective, net, padded), compute_loss_and_gradient(objective, net, batch))


@every_case
def test_empty_contexts_repeated_inputs_and_missing_outputs_stay_finite(net, objective):
    for num_context in 0, 1, 4:
        regular = make_random_batch(net.x_dim, Y_DIM, num_context=num_context, ragged=False)
        x_context = regular.x_context.clone()
        y_context = regular.y_context.clone()
        x_target = regular.x_target.clone()
        y_target = regular.y_target.clone()
        x_context[0] = x_target[0] = 0.5
        y_context[1, :, 0] = y_target[1, ::2, 1] = y_target[2] = math.nan
        batch = pnp.Batch(x_context, y_context, x_target, y_target)
        assert all(values.isfinite().all() for values in compute_loss_and_gradient(objective, net, batch))
        assert net.predict(x_context, y_context, x_target).log_prob(y_target).isfinite().all()


@every_network
def test_task_does_not_depend_on_the_other_tasks(net, batch):
    assert_close(compute_moments(net, batch[1]), compute_moments(net, batch)[:, 1:2])
    assert_close(
        predict_batch(net, batch[1]).log_prob(batch.y_target[1:2]),
        predict_batch(net, batch).log_prob(batch.y_target)[1:2],
    )


@every_network
def test_target_does_not_depend_on_the_other_targets(net, batch):
    x_target = torch.cat([batch.x_target[:, :1], 3 * batch.x_target], dim=1)
    other = pnp.Batch(batch.x_context, batch.y_context, x_target, None, batch.context_mask)
    assert_close(compute_moments(net, other)[:, :, 0], compute_moments(net, batch)[:, :, 0])


@every_network
def test_loaded_copied_and_pickled_networks_predict_the_same(name, net, batch, tmp_path):
    compute_loss(pnp.SINP(2), net, batch)
    pnp.save(tmp_path, net)
    loaded = pnp.load(tmp_path, into=NETWORKS[name]().double() if name == "documented" else None)
    for duplicate in loaded, copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert torch.equal(compute_moments(duplicate, batch), compute_moments(net, batch))


@every_network
def test_predict_and_the_model_give_one_density(net, batch):
    trace = poutine.trace(net.model).get_trace(batch)
    trace.compute_log_prob()
    z = trace.nodes["z"]["value"] if net.latent_dim else None
    z = {"node": trace.nodes["node"]["value"], "z": z} if "node" in trace.nodes else z
    assert_close(predict_batch(net, batch, z=z).log_prob(batch.y_target), trace.nodes["y"]["log_prob"].sum(1))


@every_network
def test_float32_agrees_with_float64(net, batch):
    assert_close(compute_moments(copy.deepcopy(net).float(), batch), compute_moments(net, batch), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("architecture", ["cnp", "linear-np", *LATENT_MODELS])
def test_two_networks_train_independently_under_svi(architecture, objective):
    first = make_network(architecture)
    second = copy.deepcopy(first)
    batch = make_random_batch()
    optimizer = pyro.optim.Adam({"lr": 0.01})
    initial_parameters = flatten_parameters(first)
    for net, other in (first, second), (second, first):
        other_parameters = flatten_parameters(other)
        guide = net.guide if objective in ("elbo", "mean-field") else None
        with use_seed(0):
            pyro.infer.SVI(net.model, guide, optimizer, make_objective(net, objective)).step(batch)
        assert torch.equal(flatten_parameters(other), other_parameters)
    assert torch.equal(flatten_parameters(first), flatten_parameters(second))
    assert not torch.equal(flatten_parameters(first), initial_parameters)
