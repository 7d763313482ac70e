"""The built-in likelihoods and a user-defined one, through a network's predictions."""

import math

import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import assert_mean, fit_briefly, make_network, make_random_batch, predict_batch


@pytest.mark.parametrize("likelihood", ["normal", "student-t", "bernoulli", "poisson"])
def test_moments_and_quantiles_match_samples(likelihood):
    net = make_network(likelihood=likelihood, min_latent_scale=0.9).double()
    prediction = net.predict([[0.0]], [[1.0]], [[0.3], [0.9]], num_samples=20_000)
    samples = prediction.sample(2000)
    assert_mean(samples, prediction.mean)
    assert_mean((samples - prediction.mean) ** 2, prediction.variance)

    quantile = prediction.quantile(0.8)
    assert_mean((samples <= quantile).double(), prediction.cdf(quantile))
    assert (prediction.cdf(quantile) >= 0.8 - 1e-6).all()
    assert (prediction.cdf(quantile - 1e-3) < 0.8).all()


def test_student_t_quantile_matches_scipy():
    prediction = make_network("cnp", likelihood="student-t").predict([[0.0]], [[1.0]], [[0.3]])
    expected = scipy.stats.t.ppf(0.95, 4, prediction.mean.item(), prediction.stddev.item() / math.sqrt(2))
    assert prediction.quantile(0.95).item() == pytest.approx(expected, rel=1e-6)


def test_custom_likelihood_trains_and_loads_with_into(tmp_path):
    class Laplace(pnp.likelihoods.LocationScale):
        def family(self, loc, scale):
            return dist.Laplace(loc, scale)

    net = make_network(likelihood=Laplace)
    batch = make_random_batch()
    fit_briefly(net, pnp.data.GPTasks(), out=tmp_path)
    with pytest.raises(ValueError, match="into="):
        pnp.load(tmp_path)
    loaded = pnp.load(tmp_path, into=make_network(likelihood=Laplace))
    assert_close(predict_batch(loaded, batch).mean, predict_batch(net, batch).mean, equal_nan=True)


def test_poisson_rejects_values_outside_its_support():
    with pytest.raises(ValueError, match="Poisson"):
        make_network(likelihood="poisson").model(make_random_batch())


def test_noise_and_latent_scales_respect_their_lower_bounds():
    net = make_network(min_scale=0.4, min_latent_scale=0.3, noise="homoskedastic")
    batch = make_random_batch(ragged=False)
    with torch.no_grad():
        net.likelihood.log_noise.fill_(-50)
        net.latent_encoder.head.last.bias.fill_(-50)
    assert_close(predict_batch(net, batch).noise_variance, torch.full((3, 7, 1), 0.16).double())
    assert_close(net.prior(batch).stddev, torch.full((3, 1, 6), 0.3))
