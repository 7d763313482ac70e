"""Which parts `fit` selects for a `LinearNP`, which it keeps, and which options it refuses."""

import pyro
import pytest
import torch

import pyro_np as pnp
from pyro_np.bases import FourierBasis, MixedEffectsBasis, PeriodicBasis, PixelBasis
from pyro_np.linear_gaussian import LearnedComponents, SobolQuadrature
from tests.bases.documented import RadialBasis
from tests.support import flatten_parameters
from tests.training.sources import SOURCES, fit_quickly, make_linear_network, predict_moments


@pytest.fixture(scope="module", params=SOURCES)
def trained(request):
    """The name of a source, and a network with default parts that was trained on it."""
    net = make_linear_network(request.param)
    fit_quickly(net, request.param)
    return request.param, net


def get_part_names(net):
    return type(net.basis).__name__, type(net.quadrature).__name__, net.config["estimator"]


def test_selected_parts_are_written_to_the_config(trained):
    source, net = trained
    expected = {
        "curves": ("FourierBasis", "ImportanceQuadrature", "gradient"),
        "table": ("MixedEffectsBasis", "SobolQuadrature", "variational-em"),
        "images": ("PixelBasis", "LearnedComponents", "factor-analysis"),
    }[source]
    assert get_part_names(net) == expected
    assert (net.config["basis"]["class"], net.config["quadrature"]["class"]) == expected[:2]
    assert net.provenance["estimator"] == expected[2]


@pytest.mark.parametrize("uses_config", [False, True])
def test_state_dict_loads_into_a_new_network(trained, uses_config):
    source, net = trained
    new_net = pnp.LinearNP(**net.config) if uses_config else make_linear_network(source)
    new_net.load_state_dict(net.state_dict())
    assert get_part_names(new_net) == get_part_names(net)
    assert torch.equal(predict_moments(new_net), predict_moments(net))


def test_config_rebuilds_the_shapes_that_a_plain_dict_of_tensors_has(trained):
    _, net = trained
    new_net = pnp.LinearNP(**net.config)
    new_net.load_state_dict(dict(net.state_dict()))
    assert torch.equal(predict_moments(new_net), predict_moments(net))


def test_network_rebuilt_from_the_config_trains_with_the_same_parts(trained):
    source, net = trained
    new_net = pnp.LinearNP(**net.config)
    fit_quickly(new_net, source)
    assert new_net.config == net.config


def test_network_rebuilt_from_a_fine_tuned_config_keeps_the_pixel_basis():
    net = make_linear_network("images")
    fit_quickly(net, "images", steps=2)
    new_net = pnp.LinearNP(**net.config)
    fit_quickly(new_net, "images", steps=2)
    assert new_net.provenance["estimator"] == net.provenance["estimator"] == "factor-analysis, then gradient"
    assert torch.equal(predict_moments(new_net), predict_moments(net))


def test_gradient_steps_on_a_new_pixel_basis_start_from_factor_analysis():
    """Its loadings start at zero, where their gradient vanishes."""
    net = make_linear_network("images", basis=PixelBasis(4, 4, 1, num_components=3, rank=2))
    fit_quickly(net, "images", steps=2, estimator="gradient")
    assert net.basis.loadings.any()


@pytest.mark.parametrize(
    ("source", "option"),
    [
        *(("table", {name: 5}) for name in ("waves", "rank", "width", "u_dim", "components")),
        *(("images", {name: 5}) for name in ("waves", "width", "u_dim", "nodes")),
        ("table", {"seasonal": True}),
        ("images", {"seasonal": False}),
    ],
    ids=str,
)
def test_option_that_the_selected_basis_does_not_use_is_refused(source, option):
    net = make_linear_network(source, **option)
    initial_parameters = flatten_parameters(net)
    (name,) = option
    with pytest.raises(ValueError, match=f"^{name} is .* does not use"):
        fit_quickly(net, source)
    assert torch.equal(flatten_parameters(net), initial_parameters)


@pytest.mark.parametrize("name", ["waves", "rank", "width", "u_dim", "seasonal"])
def test_option_beside_a_given_basis_is_refused(name):
    with pytest.raises(ValueError, match=f"^{name} is .* a given basis does not use"):
        pnp.LinearNP(1, 1, basis=RadialBasis(1, 1), **{name: 5})


@pytest.mark.parametrize("name", ["nodes", "components"])
def test_option_beside_a_given_quadrature_is_refused(name):
    with pytest.raises(ValueError, match=name):
        pnp.LinearNP(1, 1, quadrature=SobolQuadrature(4), **{name: 5})


@pytest.mark.parametrize(("source", "estimator"), [("table", None), ("images", "factor-analysis")])
@pytest.mark.parametrize(
    "argument", [{"objective": "si"}, {"objective": "elbo"}, {"objective": pnp.Exact(1)}, {"m_steps": 2}], ids=str
)
def test_argument_that_the_estimator_does_not_use_is_refused(source, estimator, argument):
    (name,) = argument
    with pytest.raises(ValueError, match=f"does not use the argument {name}"):
        fit_quickly(make_linear_network(source), source, estimator=estimator, **argument)


def test_objective_for_images_adds_gradient_steps():
    net = make_linear_network("images")
    fit_quickly(net, "images", pnp.MLNP(2), steps=2, batch_size=2)
    assert net.provenance["estimator"] == "factor-analysis, then gradient"
    assert net.provenance["objective"].startswith("MLNP")


@pytest.mark.parametrize(
    ("source", "estimator"),
    [("curves", "variational-em"), ("curves", "factor-analysis"), ("table", "factor-analysis"), ("curves", "adam")],
)
def test_estimator_that_does_not_suit_the_source_is_refused_and_the_default_still_works(source, estimator):
    net = make_linear_network(source)
    with pytest.raises(ValueError, match=estimator):
        fit_quickly(net, source, estimator=estimator)
    fit_quickly(net, source)
    assert net.trained


@pytest.mark.parametrize(
    ("source", "make_basis", "estimator"),
    [
        pytest.param("curves", lambda: PeriodicBasis(1, 1, num_frequencies=8), "gradient", marks=pytest.mark.slow),
        ("curves", lambda: RadialBasis(1, 1), "gradient"),
        ("table", lambda: FourierBasis(1, 1, num_frequencies=4), "gradient"),
        ("table", lambda: MixedEffectsBasis(1, 1, num_frequencies=4), "variational-em"),
        ("images", lambda: RadialBasis(2, 1), "gradient"),
        ("images", lambda: PixelBasis(4, 4, 1, num_components=3, rank=2), "factor-analysis, then gradient"),
    ],
)
def test_given_basis_is_trained_and_never_replaced(source, make_basis, estimator):
    basis = make_basis()
    initial_parameters = flatten_parameters(basis)
    net = make_linear_network(source, basis=basis, nodes=None if basis.num_components else 4)
    fit_quickly(net, source, steps=2)
    assert net.basis is basis
    assert net.provenance["estimator"] == estimator
    assert not torch.equal(flatten_parameters(basis), initial_parameters)


@pytest.mark.parametrize(
    ("source", "make_quadrature"),
    [
        ("curves", lambda: LearnedComponents(3, u_dim=3)),
        ("table", lambda: SobolQuadrature(3)),
        ("images", lambda: LearnedComponents(3)),
    ],
)
def test_given_quadrature_is_never_replaced(source, make_quadrature):
    quadrature = make_quadrature()
    net = make_linear_network(source, quadrature=quadrature)
    fit_quickly(net, source)
    assert net.quadrature is quadrature
    assert predict_moments(net).isfinite().all()


@pytest.mark.parametrize("source", ["curves", "images"])
def test_second_fit_continues_from_the_parts_of_the_first(source):
    net = make_linear_network(source)
    fit_quickly(net, source)
    basis = net.basis
    step_count = net.provenance["steps"]
    fit_quickly(net, source, steps=1, batch_size=2)
    assert net.basis is basis
    assert (net.provenance["estimator"], net.provenance["steps"]) == ("gradient", step_count + 1)


@pytest.mark.parametrize(("num_points", "expected_steps"), [(10, 4687), (100, 2400)])
def test_many_simulations_for_each_value_lengthen_training(num_points, expected_steps):
    def line(x):
        slope = pyro.sample("slope", pyro.distributions.Normal(0.0, 1.0))
        return pyro.sample("y", pyro.distributions.Normal(slope * x, 0.5).to_event(2))

    tasks = pnp.data.ProgramTasks(line, x=torch.linspace(0, 1, num_points), keep=100_000)
    assert pnp.recipe("tuned", "program-np", tasks).steps == expected_steps
