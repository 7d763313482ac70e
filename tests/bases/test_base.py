"""A user's own basis and quadrature, as docs/extending.md defines them."""

from dataclasses import replace

import pyro
import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.bases.documented import BLOCKS, GaussHermite, RadialBasis
from tests.linear_gaussian.dense import compute_collapsed_evidence, compute_dense_evidence, make_exact_network
from tests.support import SineTasks, compute_rmse, fit_briefly, make_random_batch, predict_batch

MAX_EXAMPLE_LINES = 25


def make_custom_network():
    return pnp.LinearNP(1, 1, basis=RadialBasis(1, 1, num_centers=12), quadrature=GaussHermite(u_dim=2, order=3))


@pytest.mark.parametrize("name", ["RadialBasis", "GaussHermite"])
def test_documented_part_is_short(name):
    (block,) = [block for block in BLOCKS if f"class {name}(" in block]
    assert len(block.splitlines()) <= MAX_EXAMPLE_LINES


def test_documented_quadrature_has_the_moments_of_a_standard_normal():
    u, log_weights = GaussHermite(u_dim=2, order=3)(2)
    moments = torch.stack([log_weights.exp() @ u**power for power in range(5)])
    assert_close(moments, torch.tensor([1.0, 0, 1, 0, 3])[:, None].expand(-1, 2))


def test_custom_parts_give_the_dense_evidence():
    net = make_exact_network(2, 2, basis=RadialBasis(2, 2), quadrature=GaussHermite(u_dim=2))
    batch = make_random_batch(2, 2)
    assert_close(compute_collapsed_evidence(net, batch), compute_dense_evidence(net, batch.get_all_points()))


def test_custom_parts_train_under_fit_and_load_into_a_new_network(tmp_path):
    net = make_custom_network()
    tasks = SineTasks(offset=50, amplitude=10)
    history = pnp.fit(net, tasks, steps=120, batch_size=4, progress=False, out=tmp_path)
    assert history[-1]["log_likelihood"] > history[0]["log_likelihood"] + 0.5
    assert compute_rmse(net, tasks) < 0.1 * tasks.amplitude

    batch = tasks.batch(2)
    loaded = pnp.load(tmp_path, into=make_custom_network())
    assert torch.equal(predict_batch(loaded, batch).mean, predict_batch(net, batch).mean)
    with pytest.raises(ValueError, match=r"RadialBasis.*into="):
        pnp.load(tmp_path)


def test_custom_parts_train_under_stock_svi():
    net = make_custom_network()
    batch = SineTasks().batch(4)
    svi = pyro.infer.SVI(
        net.collapsed_model, lambda batch: None, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO()
    )
    losses = [svi.step(batch) for _ in range(30)]
    assert losses[-1] < losses[0] - 20


def test_custom_quadrature_loads_beside_a_selected_basis(tmp_path):
    def build_network():
        return pnp.LinearNP(1, 1, quadrature=GaussHermite(u_dim=3, order=2), waves=4)

    net = build_network()
    fit_briefly(net, SineTasks(), "exact", out=tmp_path)
    batch = SineTasks().batch(2)
    loaded = pnp.load(tmp_path, into=build_network())
    assert torch.equal(predict_batch(loaded, batch).mean, predict_batch(net, batch).mean)


def test_loading_into_other_parts_is_refused(tmp_path):
    pnp.save(tmp_path, make_custom_network())
    with pytest.raises(ValueError, match="basis="):
        pnp.load(tmp_path, into=pnp.LinearNP(1, 1, basis=RadialBasis(1, 1), quadrature=GaussHermite(2, order=3)))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda predictor: (predictor.mean, predictor.features), "returned a tuple; expected a LinearPredictor"),
        (lambda predictor: replace(predictor, features=predictor.features[:, :, 0]), "features of shape"),
        (lambda predictor: replace(predictor, features=predictor.features[..., :1]), "features of shape"),
        (lambda predictor: replace(predictor, mean=predictor.mean[0]), "mean of shape"),
    ],
)
def test_malformed_predictor_is_refused(corrupt, message):
    net = make_custom_network()
    net.basis.register_forward_hook(lambda module, arguments, predictor: corrupt(predictor))
    with pytest.raises(ValueError, match=message):
        _ = net.predict([0.0, 1.0], [0.0, 1.0], [0.5]).mean


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: dict(basis=RadialBasis(2, 1)), "x_dim=2"),
        (lambda: dict(basis=RadialBasis), "expected an instance of Basis"),
        (lambda: dict(basis=pnp.bases.FourierBasis(1, 1, num_likelihood_parameters=0)), "parameters=0"),
        (lambda: dict(basis=RadialBasis(1, 1), quadrature=GaussHermite(u_dim=3)), r"u of shape \(125, 3\)"),
    ],
)
def test_incompatible_parts_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pnp.LinearNP(1, 1, **options()).predict([0.0], [0.0], [0.5])


def test_assigned_parts_are_saved_and_never_replaced(tmp_path):
    net = pnp.LinearNP(1, 1)
    basis = pnp.bases.FourierBasis(1, 1, num_frequencies=4)
    net.basis = basis
    net.quadrature = pnp.linear_gaussian.SobolQuadrature(5)
    assert net.latent_dim == basis.num_features
    fit_briefly(net, SineTasks(), "exact", out=tmp_path)
    assert net.basis is basis
    loaded = pnp.load(tmp_path)
    assert (loaded.nodes, loaded.latent_dim) == (5, basis.num_features)


def test_basis_without_hyperparameters_is_one_bayesian_regression():
    class SinusoidBasis(pnp.bases.Basis):
        def __init__(self):
            super().__init__(1, 1, u_dim=0, num_features=2)
            self.noise = torch.nn.Parameter(torch.full((1, 1, 1, 1), -3.0))

        def forward(self, x, u):
            return pnp.bases.LinearPredictor(torch.zeros_like(x), torch.stack([x.sin(), x.cos()], dim=-1), self.noise)

    net = pnp.LinearNP(1, 1, basis=SinusoidBasis(), nodes=1)
    fit_briefly(net, SineTasks(), "exact")
    assert compute_rmse(net, SineTasks()) < 0.05
