"""`ImportanceQuadrature` against a fine Sobol quadrature."""

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.linear_gaussian import ImportanceQuadrature, SobolQuadrature
from tests.linear_gaussian.dense import make_exact_network
from tests.support import assert_mean, make_random_batch, predict_batch


def make_proposing_network(x_dim=1, y_dim=1, **options):
    quadrature = ImportanceQuadrature(8, x_dim=x_dim, y_dim=y_dim)
    return make_exact_network(x_dim, y_dim, nodes=None, quadrature=quadrature, **options)


@torch.no_grad()
def compute_log_evidence(net, points):
    return net.adapt_posterior(net.compute_posterior(points)).compute_log_joint().logsumexp(1)


def test_refinement_finds_a_posterior_that_the_proposal_misses():
    net = make_proposing_network(min_scale=0.01)
    x = torch.linspace(-2, 2, 25, dtype=torch.float64).expand(6, -1)[..., None]
    y = net.predict(x[:, :0], x[:, :0], x).sample()
    points = pnp.Batch(x, y, x).context
    with torch.no_grad():
        log_joint = net.adapt_posterior(net.compute_posterior(points)).compute_log_joint()
    is_refined = log_joint.isfinite().sum(1) > net.quadrature.num_proposed
    effective_size = 1 / log_joint.softmax(1).square().sum(1)
    assert is_refined.any() and (effective_size[is_refined] > 5).all()
    net.quadrature = SobolQuadrature(2048)
    errors = log_joint.logsumexp(1) - compute_log_evidence(net, points)
    assert (errors.abs() < 2 / effective_size.sqrt()).all()  # Two standard errors of a log evidence.


def test_training_nodes_estimate_the_evidence_without_bias():
    net = make_proposing_network()
    batch = make_random_batch(num_context=2, num_targets=3)[:1]
    with torch.no_grad():
        estimates = [-pnp.Exact().differentiable_loss(net.model, None, batch) for _ in range(100)]
    net.quadrature = SobolQuadrature(4096)
    exact = compute_log_evidence(net, batch.get_all_points())
    assert_mean(((estimate - exact).exp() for estimate in estimates), 1)


@pytest.mark.parametrize(("x_dim", "y_dim"), [(1, 1), (2, 2)])
def test_nodes_depend_on_neither_order_nor_batch(x_dim, y_dim):
    net = make_proposing_network(x_dim, y_dim, min_scale=0.01)
    batch = make_random_batch(x_dim, y_dim, num_tasks=7, num_context=6)
    batch.x_context.round_(decimals=0)  # Neighbours then tie.
    expected = predict_batch(net, batch).mean
    for task in range(len(batch)):
        order = torch.randperm(int(batch.context_mask[task].sum()))
        mask = batch.target_mask[task]
        actual = net.predict(batch.x_context[task, order], batch.y_context[task, order], batch.x_target[task, mask])
        assert_close(actual.mean, expected[task, mask])


@pytest.mark.slow
def test_default_fit_trains_a_proposal_that_survives_saving_and_resizing(tmp_path):
    net = pnp.LinearNP(1, 1, waves=8, width=8)
    pnp.fit(net, pnp.data.GPTasks(), steps=80, batch_size=8, progress=False)
    batch = pnp.data.GPTasks(context=(30, 30)).batch(8)
    mixture = net.compute_posterior(batch.context)
    assert net.quadrature._encode(mixture).scale_tril.det().median() < 0.5
    net.nodes = 128
    pnp.save(tmp_path, net)
    loaded = pnp.load(tmp_path)
    assert (loaded.nodes, loaded.quadrature.num_proposed) == (128, 32)
    mask = batch.target_mask
    assert torch.equal(predict_batch(loaded, batch).mean[mask], predict_batch(net, batch).mean[mask])


def test_several_inputs_get_a_lengthscale_each():
    net = pnp.LinearNP(3, 1, waves=8, width=8)
    pnp.fit(net, pnp.data.GPTasks(x_dim=3), steps=1, batch_size=2, progress=False)
    log_lengthscales = net.basis.hypernetwork(torch.eye(net.basis.u_dim))["log_lengthscale"][:, 0]
    assert log_lengthscales[2:5].argmax(1).tolist() == [0, 1, 2]


def test_quadrature_of_other_sizes_is_refused():
    net = pnp.LinearNP(2, 1, quadrature=ImportanceQuadrature())
    with pytest.raises(ValueError, match="x_dim=1"):
        predict_batch(net, make_random_batch(2))
