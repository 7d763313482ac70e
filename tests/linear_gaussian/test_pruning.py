"""Pruning quadrature nodes by successive halving."""

import torch
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.linear_gaussian import pruning


def test_pruned_nodes_give_the_same_prediction(monkeypatch):
    net = pnp.pretrained("gp-rbf/linear-np")
    x = 4 * torch.rand(2000) - 2
    y = (3 * x).sin() + 0.02 * torch.randn(2000)
    expected = net.predict(x, y, x[:50])
    monkeypatch.setattr(pruning, "PRUNE_MIN_POINTS", 2000)
    conditioned = net.condition(x, y)
    assert conditioned.encoded.compute_log_joint().isfinite().sum() <= 8
    actual = conditioned.predict(x[:50])
    assert ((actual.mean - expected.mean).abs() < 0.05 * expected.stddev).all()
    assert_close(actual.log_prob(y[:50]), expected.log_prob(y[:50]), atol=0.3, rtol=0)
