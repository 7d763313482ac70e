"""The predictive distribution: its statistics, samples and gradients."""

import time
from concurrent.futures import ThreadPoolExecutor

import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import LATENT_MODELS, SMALL_CONFIGS, SineTasks, assert_mean, fit_briefly, make_network

X_CONTEXT = torch.tensor([[-1.0], [0.5], [0.9]]).double()
Y_CONTEXT = torch.tensor([[0.3], [-0.2], [0.1]]).double()
X_TARGET = torch.linspace(-1.93, 1.87, 5)[:, None].double()
STATISTICS = {
    "mean": lambda prediction: prediction.mean,
    "stddev": lambda prediction: prediction.stddev,
    "quantile": lambda prediction: prediction.quantile(0.95),
    "log_prob": lambda prediction: prediction.log_prob(X_TARGET.sin()),
}


@pytest.mark.parametrize("name", SMALL_CONFIGS)
@pytest.mark.parametrize("statistic", STATISTICS)
def test_input_gradients_match_finite_differences(name, statistic):
    net = make_network(name).double()

    def compute_statistic(y_context, x_target):
        return STATISTICS[statistic](net.predict(X_CONTEXT, y_context, x_target, num_samples=4))

    inputs = Y_CONTEXT.clone().requires_grad_(), X_TARGET.clone().requires_grad_()
    assert torch.autograd.gradcheck(compute_statistic, inputs, eps=1e-5, atol=2e-3, rtol=0.01, fast_mode=True)


def test_mean_is_differentiable_in_z():
    net = make_network().double()
    z = torch.randn(3, 1, 1, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: net.predict(X_CONTEXT, Y_CONTEXT, X_TARGET, z=z).mean, z)


@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_sampled_functions_are_differentiable_in_x(name):
    net = make_network(name).double()
    x = torch.tensor([[0.31], [0.77]], dtype=torch.float64, requires_grad=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert torch.autograd.gradcheck(lambda x: net.predict([[0.0]], [[1.0]], x, num_samples=2).functions(), x)


@pytest.mark.parametrize("name", LATENT_MODELS)
def test_samples_are_distinct_and_match_the_covariance(name):
    prediction = make_network(name).double().predict(X_CONTEXT, Y_CONTEXT, X_TARGET, num_samples=4000)
    assert len(prediction.sample(500, noise=False).unique(dim=0)) == 500
    centered = (prediction.sample(2000) - prediction.mean)[..., 0]
    assert_mean(centered[:, None] * centered[..., None], prediction.covariance)
    assert_close(prediction.covariance.diag(), prediction.variance[:, 0])


def test_sample_shares_one_z_across_points():
    prediction = make_network().predict([[0.0]], [[1.0]], torch.randn(9, 1), z=torch.randn(4, 1, 1, 6))
    matches = (prediction.sample(50, noise=False)[:, None] == prediction.functions()).flatten(2).all(2)
    assert matches.any(1).all()
    assert matches.any(0).all()


@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_chunked_prediction_shares_z_and_ignores_later_training(name):
    net = make_network(name)
    x = torch.linspace(-1, 1, 40_000)[:, None]
    expected = net.predict([[0.0]], [[1.0]], x[::7000], num_samples=2).functions()
    chunked = net.predict([[0.0]], [[1.0]], x, num_samples=2)
    fit_briefly(net, pnp.data.GPTasks(), steps=1)
    assert_close(chunked.functions()[:, ::7000], expected, atol=1e-5, rtol=1e-4)


def test_rsample_is_differentiable_and_sample_is_detached():
    y_context = Y_CONTEXT.clone().requires_grad_()
    prediction = make_network().double().predict(X_CONTEXT, y_context, X_TARGET)
    assert torch.autograd.grad(prediction.rsample(3).sum(), y_context)[0].all()
    assert not prediction.sample(3).requires_grad


def test_one_dimensional_arrays_are_treated_as_one_task():
    net = make_network().double()
    actual = net.predict(*(values[:, 0].numpy() for values in (X_CONTEXT, Y_CONTEXT, X_TARGET)))
    expected = net.predict(X_CONTEXT, Y_CONTEXT, X_TARGET)
    assert_close(actual.mean, expected.mean)
    assert_close(actual.log_prob(X_TARGET[:, 0].numpy()), expected.log_prob(X_TARGET))


def test_seeded_results_are_thread_safe():
    class SlowNormal(dist.Normal):
        def sample(self, sample_shape=()):
            time.sleep(0.01)  # Lets the other thread run inside the seeded region.
            return super().sample(sample_shape)

    class SlowPriorNP(pnp.NP):
        def prior(self, batch):
            return SlowNormal(torch.zeros(batch.num_tasks, 1, self.latent_dim), 1.0).to_event(1)

    net = SlowPriorNP(1, 1, **SMALL_CONFIGS["np"])

    def compute_results(seed):
        report = pnp.evaluate(net, SineTasks(), num_batches=2, batch_size=2, seed=seed)
        return net.predict(X_CONTEXT, Y_CONTEXT, X_TARGET, seed=seed).mean.tolist(), report.batches

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compute_results, range(6))) == [compute_results(seed) for seed in range(6)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_quantile_inverts_the_cdf_with_one_extreme_mixture_component(dtype):
    net = make_network(gated=False).to(dtype)
    z = torch.randn(100, 1, 1, 6, dtype=dtype)
    z[0] *= 1e15
    prediction = net.predict(X_CONTEXT.to(dtype), Y_CONTEXT.to(dtype), X_TARGET.to(dtype), z=z)
    assert prediction.stddev.min() > 1e9
    assert_close(prediction.cdf(prediction.quantile([0.3])[0]), torch.full_like(prediction.mean, 0.3))
