"""Autoregressive densities and samples of conditional networks."""

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import assert_mean, make_network, make_random_batch

X_TARGET = torch.tensor([[0.2], [0.4]], dtype=torch.float64)


def get_unmasked_points(points, task_index):
    mask = points.mask[task_index]
    return points.x[task_index, mask], points.y[task_index, mask]


def test_log_prob_follows_the_chain_rule():
    net = make_network("tnp").double()
    batch = make_random_batch()
    for task_index, actual in enumerate(pnp.autoregressive.log_prob(net, batch)):
        x_context, y_context = get_unmasked_points(batch.context, task_index)
        x, y = get_unmasked_points(batch.targets, task_index)
        expected = 0
        for index in range(len(x)):
            conditioned = net.condition(torch.cat([x_context, x[:index]]), torch.cat([y_context, y[:index]]))
            expected += conditioned.predict(x[index, None]).log_prob(y[index, None])
        assert_close(actual, expected)


def test_samples_follow_the_chain_rule():
    net = make_network("cnp").double()
    samples = pnp.autoregressive.sample(net, [[0.0]], [[1.0]], X_TARGET, 2000)
    assert_mean(samples[:, 0], net.predict([[0.0]], [[1.0]], X_TARGET).mean[0])

    x_context = torch.tensor([[0.0], [0.2]]).expand(2000, -1, -1)
    y_context = torch.cat([torch.ones(2000, 1, 1), samples[:, :1]], 1)
    second_step = net.predict(x_context, y_context, X_TARGET[1:].expand(2000, -1, -1))
    assert_mean(((samples[:, 1:] - second_step.mean) / second_step.stddev) ** 2, 1)


def test_latent_network_is_rejected():
    with pytest.raises(ValueError, match="has a latent"):
        pnp.autoregressive.sample(make_network(), [[0.0]], [[1.0]], X_TARGET)
