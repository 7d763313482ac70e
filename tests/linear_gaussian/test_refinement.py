"""`RefinedQuadrature` against a fine Sobol quadrature."""

import math

import torch
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.linear_gaussian import RefinedQuadrature, SobolQuadrature
from tests.support import make_random_batch, predict_batch


class ToneBasis(pnp.bases.Basis):
    """A sinusoid whose frequency, from 10 to 110, is set by u's first coordinate."""

    def __init__(self):
        super().__init__(1, 1, u_dim=2, num_features=2)

    def forward(self, x, u):
        phase = x * (10 + 100 * torch.special.ndtr(u[:, :1, None]))
        features = torch.stack([phase.sin(), phase.cos()], dim=-1)
        return pnp.linear_gaussian.LinearPredictor(x.new_zeros(1, 1, 1), features, x.new_full((1, 1, 1, 1), -3.0))


def make_network(quadrature):
    return pnp.LinearNP(1, 1, basis=ToneBasis(), quadrature=quadrature, contamination=False).double()


@torch.no_grad()
def test_refinement_resolves_a_mode_narrower_than_the_spacing_of_the_nodes():
    x = 4 * torch.rand(8, 12, 1, dtype=torch.float64) - 2
    y = (x * (20 + 80 * torch.rand(8, 1, 1))).sin() + 0.05 * torch.randn_like(x)

    def compute_log_joint(quadrature):
        net = make_network(quadrature)
        return net.adapt_posterior(net.compute_posterior(pnp.Batch(x, y, x).context)).compute_log_joint()

    exact = compute_log_joint(SobolQuadrature(2**14)).logsumexp(1)
    refined = compute_log_joint(RefinedQuadrature(512))
    standard_errors = refined.softmax(1).square().sum(1).sqrt()
    assert ((refined.logsumexp(1) - exact).abs() < 2 * standard_errors).all()
    assert (compute_log_joint(SobolQuadrature(512)).logsumexp(1) - exact).abs().max() > math.log(10)


def test_refined_prediction_depends_on_no_other_task():
    net = make_network(RefinedQuadrature(256))
    batch = make_random_batch(num_tasks=4)
    batch.context_mask[0] = False
    together = predict_batch(net, batch).stddev
    for task in range(len(batch)):
        mask = batch.target_mask[task]
        assert_close(predict_batch(net, batch[task]).stddev[0, mask], together[task, mask])


def test_periodic_curves_get_refined_nodes_that_can_be_saved_and_fixed(tmp_path):
    net = pnp.LinearNP(1, 1, nodes=8, waves=8, width=8, seasonal=True)
    pnp.fit(net, pnp.data.GPTasks("tutorial-periodic"), steps=1, progress=False, out=tmp_path)
    loaded = pnp.load(tmp_path)
    assert type(loaded.quadrature) is RefinedQuadrature
    loaded.use_fixed_nodes()
    assert type(loaded.quadrature) is SobolQuadrature
