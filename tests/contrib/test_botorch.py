"""A network as a BoTorch model."""

import pytest
import torch
from botorch.acquisition.objective import ExpectationPosteriorTransform, PosteriorTransform
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.models.transforms.input import InputPerturbation
from botorch.sampling import SobolQMCNormalSampler
from torch.testing import assert_close

import pyro_np as pnp
from pyro_np.contrib.botorch import Surrogate
from tests.support import make_network

TRAIN_X = torch.tensor([[-1.5], [-0.6], [0.1], [0.9], [1.6]], dtype=torch.float64)
TRAIN_Y = 0.6 * torch.sin(2 * TRAIN_X)
#: `Surrogate` skips nodes whose weight is below 1e-6.
TOLERANCE = frozendict(rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def prior():
    return pnp.pretrained("gp-rbf/linear-np")


def sample_uniform(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def get_covariance(posterior):
    """With entry `point * outputs + output`, as in `Prediction.covariance`."""
    num_points, num_outputs = posterior.mean.shape[-2:]
    index = torch.arange(num_points * num_outputs).view(num_outputs, num_points).T.flatten()
    return posterior.distribution.covariance_matrix[..., index[:, None], index]


def assert_same_posterior(actual, expected):
    assert_close(actual.mean, expected.mean, **TOLERANCE)
    assert_close(get_covariance(actual), get_covariance(expected), **TOLERANCE)


@pytest.mark.parametrize(
    ("name", "likelihood"), [("np", "normal"), ("linear-np", "normal"), ("linear-np", "student-t")]
)
def test_posterior_matches_predict(name, likelihood):
    net = make_network(name, 2, 2, likelihood=likelihood).double()
    net.scaling.y_shift.copy_(torch.tensor([0.3, -0.2]))
    net.scaling.y_scale.copy_(torch.tensor([0.5, 2.0]))
    x = sample_uniform(4, 2)
    y = sample_uniform(4, 2)
    candidates = sample_uniform(3, 4, 2)
    candidates[:, :2] = x[:2]  # A shared baseline, which is evaluated once.
    model = Surrogate(net, x[:3], y[:3])
    expected = net.predict(x, y, candidates[1], 256)
    for new_x in x[3:], x[3:].expand(3, -1, -1):
        posterior = model.condition_on_observations(new_x, y[3:]).posterior(candidates, observation_noise=True)
        assert_close(posterior.mean[1], expected.mean, **TOLERANCE)
        assert_close(get_covariance(posterior)[1], expected.covariance, **TOLERANCE)
    assert_close(model.posterior(candidates, [1]).variance, model.posterior(candidates).variance[..., 1:])


@pytest.mark.parametrize("name", ["np", "linear-np"])
def test_gradients_reach_candidates_and_new_observations(name):
    model = Surrogate(make_network(name), TRAIN_X, TRAIN_Y)

    def compute_moments(candidates, new_x, new_y):
        posteriors = model.posterior(candidates), model.condition_on_observations(new_x, new_y).posterior(candidates)
        return tuple(values for posterior in posteriors for values in (posterior.mean, get_covariance(posterior)))

    candidates = sample_uniform(1, 2, 1).repeat(2, 1, 1)
    inputs = [values.requires_grad_() for values in (candidates, sample_uniform(1, 1), sample_uniform(1, 1))]
    assert torch.autograd.gradcheck(compute_moments, inputs, fast_mode=True)


def test_batches_of_data_and_candidates_broadcast():
    net = make_network("linear-np")
    x = sample_uniform(1, 2, 4, 1)
    y = sample_uniform(1, 2, 4, 1)
    candidates = sample_uniform(5, 3, 1, 2, 1)
    mean = Surrogate(net, x, y).posterior(candidates).mean
    assert mean.shape == (5, 3, 2, 2, 1)
    assert_close(mean[4, 2, 1], Surrogate(net, x[0, 1], y[0, 1]).posterior(candidates[4, 2, 0]).mean)


def test_resampled_nodes_approximate_the_whole_mixture(prior):
    full, thinned = (Surrogate(prior, TRAIN_X, TRAIN_Y, max_nodes=count) for count in (prior.nodes, 16))
    expected = full.posterior(TRAIN_X + 0.3)
    actual = thinned.posterior(TRAIN_X + 0.3)
    assert len(thinned._solver._weights) <= 16 < len(full._solver._weights)
    # The standard error of 16 independent nodes is at most a quarter of the standard deviation.
    assert ((actual.mean - expected.mean).abs() < expected.variance.sqrt() / 4).all()
    assert_close(actual.variance.sqrt(), expected.variance.sqrt(), rtol=1 / 4, atol=0)


def test_transforms_equal_rescaling(prior):
    x = 1985 + 17.5 * TRAIN_X
    y = 14 + 3 * TRAIN_Y
    transformed = Surrogate(
        prior.rescale((0, 1)),
        x,
        y,
        input_transform=Normalize(1, bounds=torch.tensor([[1950.0], [2020.0]])),
        outcome_transform=Standardize(1),
    )
    rescaled = Surrogate(prior.rescale((1950, 2020), y.mean(), y.std()), x, y)
    transformed.train()  # As `fit_gpytorch_mll` would. The transforms must not be fitted again.
    assert_close(transformed.train_inputs[0], (x - 1950) / 70)
    assert_close(transformed.train_targets, (y[:, 0] - y.mean()) / y.std())
    conditioned = [model.condition_on_observations(x[:1] + 5, y[:1]) for model in (transformed, rescaled)]
    for pair in (transformed, rescaled), conditioned:
        assert_same_posterior(*(model.posterior(x + 2, observation_noise=True) for model in pair))


def test_nonlinear_outcome_transform_gives_lognormal_moments(prior):
    posterior = Surrogate(prior, TRAIN_X, TRAIN_Y.exp(), outcome_transform=Log()).posterior(TRAIN_X + 0.3)
    log_posterior = Surrogate(prior, TRAIN_X, TRAIN_Y).posterior(TRAIN_X + 0.3)
    assert_close(posterior.mean, (log_posterior.mean + log_posterior.variance / 2).exp())


def test_output_indices_select_from_the_outcome_transform():
    y = torch.cat([TRAIN_Y, 100 - 30 * TRAIN_Y], dim=1)
    model = Surrogate(make_network("linear-np", 1, 2), TRAIN_X, y, outcome_transform=Standardize(2))
    assert_close(model.posterior(TRAIN_X, [1]).mean, model.posterior(TRAIN_X).mean[:, 1:])
    assert model.train_inputs[0].shape == (2, 5, 1)


def test_expectation_transform_averages_input_perturbations():
    y = torch.cat([TRAIN_Y, -TRAIN_Y], dim=1)
    perturbation = InputPerturbation(torch.tensor([[-0.1], [0.1]], dtype=torch.float64))
    net = make_network("linear-np", 1, 2)
    model = Surrogate(net, TRAIN_X, y, input_transform=perturbation)
    actual = model.posterior(TRAIN_X[:3], posterior_transform=ExpectationPosteriorTransform(2)).mean
    means = [Surrogate(net, TRAIN_X, y).posterior(TRAIN_X[:3] + offset).mean for offset in (-0.1, 0.1)]
    assert_close(actual, sum(means) / 2)


def test_posterior_transform_receives_x(prior):
    class RecordingTransform(PosteriorTransform):
        def evaluate(self, Y, X=None):
            return Y

        def forward(self, posterior, X=None):
            self.inputs = X
            return posterior

    transform = RecordingTransform()
    Surrogate(prior, TRAIN_X, TRAIN_Y).posterior(TRAIN_X, posterior_transform=transform)
    assert torch.equal(transform.inputs, TRAIN_X)


def test_known_noise_replaces_the_learned_noise(prior):
    variance = torch.tensor([[2e-4], [2e-4], [1e6], [2e-4], [2e-4]], dtype=torch.float64)
    posterior = Surrogate(prior, TRAIN_X, TRAIN_Y + (variance > 1), variance).posterior(TRAIN_X)
    is_precise = variance[:, 0] < 1
    assert_close(posterior.variance[is_precise], variance[is_precise], rtol=0.05, atol=0)
    deleted = Surrogate(prior, TRAIN_X[is_precise], TRAIN_Y[is_precise], variance[is_precise])
    assert_same_posterior(posterior, deleted.posterior(TRAIN_X))


def test_new_observations_and_fantasies_take_the_mean_known_noise(prior):
    variance = torch.linspace(0.01, 0.05, 5, dtype=torch.float64)[:, None]
    model = Surrogate(prior, TRAIN_X, 10 * TRAIN_Y, 100 * variance, outcome_transform=Standardize(1))
    noise = model.posterior(TRAIN_X, observation_noise=True).variance - model.posterior(TRAIN_X).variance
    assert_close(noise, torch.full_like(noise, 3.0))
    sampler = SobolQMCNormalSampler(torch.Size([3]))
    fantasy = model.fantasize(TRAIN_X[:2] + 0.2, sampler)
    assert_close(fantasy.train_Yvar[:, 5:], model.train_Yvar.mean().expand(3, 2, 1))
    precise = model.fantasize(TRAIN_X[:1] + 0.2, sampler, observation_noise=torch.tensor([[2e-4]], dtype=torch.float64))
    expected_variance = 2e-4 * (10 * TRAIN_Y).var().expand(3, 1, 1)
    assert_close(precise.posterior(TRAIN_X[:1] + 0.2).variance, expected_variance, rtol=0.05, atol=0)


def test_known_and_learned_noise_can_be_mixed(prior):
    new_x = TRAIN_X[:1] + 0.3
    model = Surrogate(prior, TRAIN_X, TRAIN_Y)
    conditioned = model.condition_on_observations(new_x, 0 * new_x, noise=torch.full_like(new_x, 1e8))
    assert_same_posterior(*(each.posterior(TRAIN_X, observation_noise=True) for each in (conditioned, model)))


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (TRAIN_X / 1000, TRAIN_Y, "train_X runs from -0.0015 to 0.0016.*rescale"),
        (TRAIN_X * 1000, TRAIN_Y, "train_X holds -1500.*rescale"),
        (TRAIN_X, TRAIN_Y + 1000, "y_context holds.*rescale"),
    ],
)
def test_data_in_other_units_are_refused(prior, x, y, message):
    with pytest.raises(ValueError, match=message):
        Surrogate(prior, x, y)
    assert Surrogate(prior, x, y, extrapolate=True).posterior(x).mean.isfinite().all()


def test_outlier_is_discounted_unless_contamination_is_off():
    net = pnp.pretrained("gp-rbf/linear-np")
    x = torch.linspace(-2, 2, 40, dtype=torch.float64)[:, None]
    f = 0.7 * torch.sin(2 * x)
    y = f + 1.5 * (torch.arange(40) == 20)[:, None]
    assert (Surrogate(net, x, y).posterior(x).mean - f).abs().max() < 0.1
    net.contamination = False
    assert (Surrogate(net, x, y).posterior(x).mean - f)[20] > 0.3


def test_two_close_points_are_no_evidence_of_other_units(prior):
    x = torch.tensor([[0.5], [0.51]], dtype=torch.float64)
    assert Surrogate(prior, x, x).posterior(x).mean.isfinite().all()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cnp", (TRAIN_X, TRAIN_Y), "has no latent"),
        ("np", (TRAIN_X, TRAIN_Y[:, 0]), r"expected \[..., n, 1\] and \[..., n, 1\]"),
        ("np", (TRAIN_X, TRAIN_Y, TRAIN_Y.abs()), "known noise expects a LinearNP"),
        ("linear-np", (TRAIN_X, TRAIN_Y, TRAIN_Y[:2].abs()), "train_Yvar has shape"),
    ],
)
def test_invalid_arguments_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        Surrogate(make_network(name), *arguments)
