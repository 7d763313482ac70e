"""`FourierBasis`: several outputs, and extrapolation."""

import math

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import SineTasks


class MirroredSineTasks(SineTasks):
    """The second output is -2 times the first."""

    def sample(self, num_tasks, generator, split="train"):
        batch = super().sample(num_tasks, generator, split)
        factors = torch.tensor([1, -2])
        return pnp.Batch(batch.x_context, batch.y_context * factors, batch.x_target, batch.y_target * factors)


@pytest.mark.slow
def test_observed_output_predicts_a_correlated_one():
    net = pnp.LinearNP(1, 2, waves=8, nodes=8)
    pnp.fit(net, MirroredSineTasks(), steps=250, batch_size=4, progress=False)
    x = torch.linspace(-2, 2, 9)
    mean = net.predict(x, torch.stack([x.sin(), x * math.nan], 1), x).mean[:, 1]
    assert_close(mean, -2 * x.sin(), atol=0.25, rtol=0)


def test_pretrained_prior_samples_have_the_variance_of_its_tasks():
    x = torch.linspace(-2, 2, 40)
    samples = pnp.pretrained("gp-rbf/linear-np").predict(x[:0], x[:0], x).sample(2000, noise=False)
    assert samples.std().item() == pytest.approx(0.61, rel=0.1)


def test_pretrained_prediction_reverts_to_the_prior_beyond_the_training_range():
    x = torch.linspace(-2, 2, 40)
    prediction = pnp.pretrained("gp-rbf/linear-np").predict(x, (3 * x).sin(), torch.tensor([1.0, 4.0, 7.0, 13.0]))
    assert prediction.stddev[0] < 0.05
    assert (prediction.stddev[1:] > 0.4).all()
    assert (prediction.mean[1:].abs() < 0.4).all()


def test_long_lengthscale_keeps_its_variance_beyond_the_training_range():
    net = pnp.LinearNP(1, 1)
    hypernetwork = net.basis.hypernetwork
    with torch.no_grad():
        hyperparameters = hypernetwork.split(hypernetwork.linear_head.bias)
        hyperparameters["log_lengthscale"].fill_(4.0)
        hyperparameters["log_smoothness"].fill_(4.0)
    inside, beyond = net.predict([], [], [0.0, 4.0]).stddev[:, 0]
    assert 0.5 < beyond / inside < 2
