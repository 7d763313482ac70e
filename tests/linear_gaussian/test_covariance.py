"""The covariance form of the solve agrees with the form in features."""

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.linear_gaussian import MixturePosterior
from tests.linear_gaussian.dense import make_exact_network
from tests.support import flatten_gradient, make_random_batch, predict_batch


def compute_results(net, batch):
    prediction = predict_batch(net, batch)
    loss = pnp.Exact(None, shifted=False).differentiable_loss(net.model, None, batch)
    moments = prediction.mean.nan_to_num(), prediction.stddev.nan_to_num()
    return *moments, prediction.log_prob(batch.y_target), loss, flatten_gradient(loss, net.parameters())


@pytest.mark.parametrize(
    ("x_dim", "y_dim", "options"),
    [(1, 1, {}), (1, 2, {"seasonal": True}), (2, 2, {}), (1, 1, {"likelihood": "student-t"})],
)
@pytest.mark.parametrize("x_scale", [0.3, 2.0], ids=["inside", "beyond"])
def test_predictions_and_gradients_equal_those_from_features(x_dim, y_dim, options, x_scale):
    net = make_exact_network(x_dim, y_dim, **options)
    batch = make_random_batch(x_dim, y_dim, num_tasks=9, num_context=9, num_targets=9)
    context, targets = (points._replace(x=x_scale * points.x) for points in (batch.context, batch.targets))
    batch = pnp.Batch(*context[:2], *targets[:2], context.mask, targets.mask)
    assert net.compute_posterior(batch.context).uses_covariance
    actual = compute_results(net, batch)
    net.basis.posterior_class = MixturePosterior
    tolerance = 2e-2 if "likelihood" in options else 1e-7  # Newton's method stops at a tolerance.
    assert_close(actual, compute_results(net, batch), atol=tolerance, rtol=tolerance)


def test_offsets_between_tasks_do_not_erase_their_signal():
    def make_batch():
        x = 4 * torch.rand(8, 30, 1) - 2
        y = 2000 * torch.rand(8, 1, 1) + (3 * x + 6.3 * torch.rand(8, 1, 1)).sin() + 0.02 * torch.randn(x.shape)
        return pnp.Batch(x[:, :25], y[:, :25], x[:, 25:], y[:, 25:])

    net = pnp.LinearNP(1, 1, waves=12, nodes=8, seasonal=False)
    pnp.fit(net, [make_batch() for _ in range(4)], steps=20, progress=False)
    batch = make_batch()
    prediction = predict_batch(net, batch)
    assert prediction.stddev.median() < 0.3
    assert (prediction.mean - batch.y_target).abs().median() < 0.1
