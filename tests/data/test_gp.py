"""Tasks drawn from Gaussian processes, and their exact posterior."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from pyro_np.data import GPTasks, load
from pyro_np.data.gaussian_process import KERNELS
from tests.support import assert_mean

ARD_OPTIONS = frozendict(
    x_range=[(5, 15), (470, 550)], lengthscale=[(1, 10), (8, 80)], amplitude=(2, 50), noise=(0.001, 0.5)
)


@given(st.sampled_from(list(KERNELS)), st.integers(0, 2**40))
def test_batches_are_reproducible_differ_by_split_and_have_valid_sizes(kernel, seed):
    batch = GPTasks(kernel).batch(3, "test", seed)
    repeated = GPTasks(kernel).batch(3, "test", seed)
    validation = GPTasks(kernel).batch(3, "validation", seed)
    assert torch.equal(batch.y_target, repeated.y_target)
    assert not torch.equal(batch.y_target[:, 0], validation.y_target[:, 0])

    num_context = batch.context_mask.sum(1)
    num_targets = batch.target_mask.sum(1)
    if kernel.startswith("tutorial"):
        assert (num_context <= 50).all()
        assert (num_context + num_targets == 128).all()
    else:
        assert (num_context >= 3).all()
        assert (num_targets >= 3).all()
        assert (num_context + num_targets <= 49).all()


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        *((kernel, {}) for kernel in ("rbf", "matern", "periodic", "tutorial-mixture")),
        ("periodic", {"lengthscale": (0.5, 2), "noise": 0.1}),
        ("matern", ARD_OPTIONS),
    ],
)
def test_exact_posterior_is_calibrated_and_satisfies_bayes_rule(kernel, options):
    batch = GPTasks(kernel, **options).batch(300)
    marginals = batch.process.marginals(batch)
    standardized_residuals = (batch.y_target - marginals.mean) / marginals.stddev
    assert_mean(standardized_residuals[:, 0] ** 2, 1)

    task = batch[0]

    def compute_log_density(points):
        x = points.x[points.mask].double()
        y = points.y[points.mask].double()[:, 0]
        covariance = task.process.noisy(x[None])[0]
        return MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y)

    expected = compute_log_density(task.get_all_points()) - compute_log_density(task.context)
    assert_close(task.process.log_prob(task)[0], expected, rtol=1e-5, atol=1e-4)


def test_inputs_lie_in_x_range():
    points = GPTasks(x_range=(4, 8)).batch().get_all_points()
    assert 4 <= points.x[points.mask].min() < points.x.max() <= 8


def test_each_input_lies_in_its_own_range():
    points = GPTasks("matern", **ARD_OPTIONS).batch().get_all_points()
    x = points.x[points.mask]
    assert_close(x.amin(0), torch.tensor([5.0, 470.0]), rtol=0.02, atol=0)
    assert_close(x.amax(0), torch.tensor([15.0, 550.0]), rtol=0.02, atol=0)


def test_priors_are_log_uniform_and_noise_is_relative_to_amplitude():
    process = GPTasks("matern", **ARD_OPTIONS, context=(0, 0)).batch(400).process
    samples = [*process.lengthscale.T, process.amplitude, process.noise / process.amplitude]
    quantiles = []
    for values, (low, high) in zip(samples, [(1, 10), (8, 80), (2, 50), (0.001, 0.5)], strict=True):
        quantile = (values / low).log() / math.log(high / low)
        assert 0 <= quantile.min() < quantile.max() <= 1
        assert_mean(quantile, 1 / 2)
        quantiles.append(quantile)
    assert_mean(quantiles[0] * quantiles[1], 1 / 4)


def test_ard_covariance_scales_each_input_by_its_lengthscale():
    process = GPTasks(x_dim=2, lengthscale=[(1, 1), (4, 4)], amplitude=3).batch(1).process
    covariance = process.covariance(torch.zeros(1, 1, 2), torch.tensor([[[2.0, 4.0]]]))
    assert covariance.item() == pytest.approx(9 * math.exp(-(2**2 + 1**2) / 2))


def test_load_rebuilds_the_source_from_json_options():
    tasks = GPTasks("matern", **ARD_OPTIONS)
    loaded = load(tasks.name, **json.loads(json.dumps(tasks.options)))
    assert loaded.options == tasks.options
    assert torch.equal(loaded.batch().y_target, tasks.batch().y_target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x_range": [(0, 1), (0, 1)], "x_dim": 3}, "each of 3 inputs"),
        ({"x_range": [(0, 1), (1, 0)]}, "x_range is"),
        ({"lengthscale": (0, 1)}, "lengthscale is"),
        ({"amplitude": (2, 1)}, "amplitude is"),
        ({"noise": [(0.1, 0.2), (0.1, 0.2)], "x_dim": 2}, "noise is"),
        ({"kernel": lambda x1, x2: x1 @ x2.mT, "noise": 0.1}, "expected a named kernel"),
    ],
)
def test_invalid_ranges_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        GPTasks(**options)
