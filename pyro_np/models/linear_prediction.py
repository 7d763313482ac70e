"""`LinearNP`'s predictive distribution."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..batch import Array
from ..linear_gaussian import Latent, LinearPredictor, MixturePosterior
from ..linear_gaussian.correlated import CorrelatedPredictive
from ..numerics import make_trapezoidal_rule
from .prediction import Decoder, Prediction, Targets

#: A likelihood that is not conjugate is mixed over this many values of each f.
_NUM_ABSCISSAE = 48
#: Under a nonlinear link, correlations are estimated from this many functions, which gives an error of 1/64.
_NUM_CORRELATION_SAMPLES = 4096


class Runner(Protocol):
    """Calls a function with the network's weights as they were when the prediction was made."""

    def __call__[T](self, function: Callable[[], T]) -> T: ...


class LinearPrediction(Prediction):
    """A mixture over the quadrature nodes, at each of which f is Gaussian. No statistic depends on sampled latents."""

    def __init__(
        self,
        mixture: MixturePosterior,
        x: Tensor,
        targets: Targets,
        dtype: torch.dtype,
        *,
        context_mask: Tensor,
        run: Runner,
        decode: Decoder,
        sample_latents: Callable[[int, int | None], Latent],
        seeded_draws: tuple[int, int],
    ) -> None:
        """`sample_latents` takes a count and an optional seed. `seeded_draws` are those two for `functions`."""
        self._observation = mixture.model.observation
        self._dtype = dtype
        self._context_mask = context_mask
        self._run = run
        self._sample_seeded_latents = sample_latents
        self._seeded_draws = seeded_draws
        self._predictive = run(lambda: mixture.make_predictive(x, targets.mask))
        self._rule = make_trapezoidal_rule(_NUM_ABSCISSAE, x.device)
        self._cached_marginals: tuple[slice, LinearPredictor] | None = None
        num_components = len(self._predictive.log_weights) * (1 if self._observation.is_conjugate else _NUM_ABSCISSAE)
        super().__init__(decode, self._observation.likelihood, targets, num_components)

    @property
    def outlier_probability(self) -> Tensor:
        probability = self._run(self._predictive.mixture.compute_outlier_probability)
        return self._drop_task_axis(unpack_context(probability, self._context_mask)).to(self._dtype)

    def functions(self) -> Tensor:
        latents = self._sample_seeded_latents(*self._seeded_draws)
        return self._map_slices(lambda points: self._decode(points, latents).mean, self._split_targets(len(latents.z)))

    def sample(self, sample_shape: int | Sequence[int] = (), noise: bool = True) -> Tensor:
        shape = (sample_shape,) if isinstance(sample_shape, int) else tuple(sample_shape)
        count = math.prod(shape)
        predictive = self._predictive
        if not (count and isinstance(predictive, CorrelatedPredictive)):
            return super().sample(shape, noise)
        # Serially correlated noise joins each point's own distribution through a Gaussian copula.
        with torch.no_grad():
            latents = self._sample_latents(count)
            residuals = self._run(lambda: predictive.sample_residuals(count, noise))
            margin = torch.finfo(self._dtype).eps
            levels = torch.special.ndtr(residuals).to(self._dtype).clamp(margin, 1 - margin)

            def sample_slice(points: slice) -> Tensor:
                y = self._decode(points, latents).icdf(levels[:, :, points])
                return y.reshape(*shape, *y.shape[1:])

            return self._map_slices(sample_slice, self._split_targets(count))

    def log_prob(self, y: Array) -> Tensor:
        return self._drop_task_axis(self.compute_joint_log_probs(y, [self._mask])[0])

    def compute_joint_log_probs(self, y: Array, subsets: Sequence[Tensor]) -> Tensor:
        values, observed, in_support = self._fill_values(y)
        log_probs = self._run(lambda: self._predictive.compute_joint_log_probs(values, observed & in_support, subsets))
        impossible = (torch.stack(list(subsets)) & ~in_support.all(2)).any(2)
        return log_probs.masked_fill(impossible, -math.inf).to(self._dtype)

    def marginal_log_prob(self, y: Array) -> Tensor:
        if self._observation.is_conjugate and self._y_dim == 1:
            return super().marginal_log_prob(y)
        if not self._mask.shape[1]:
            return self.mean[..., 0]
        values, observed, in_support = self._fill_values(y)
        usable = observed & in_support

        def compute_slice(points: slice) -> Tensor:
            return self._predictive.compute_pointwise_log_prob(values[:, points], usable[:, points], points)

        log_probs = self._run(lambda: torch.cat(list(map(compute_slice, self._slices)), dim=1))
        log_probs = log_probs.where(in_support.all(2), -math.inf).where(observed.any(2), 0)
        return self._drop_task_axis(log_probs.to(self._dtype))

    def context_log_prob(self) -> Tensor:
        """The leave-one-out log density of each output of the context: `[tasks, points, y_dim]`.

        Points come in their order, without the masked ones.
        """
        return self._drop_task_axis(self._run(self._predictive.compute_leave_one_out_log_prob))

    def _get_marginals(self, points: slice) -> LinearPredictor:
        if self._cached_marginals is None or self._cached_marginals[0] != points:
            self._cached_marginals = points, self._run(lambda: self._predictive.compute_marginals(points))
        return self._cached_marginals[1]

    def _get_components(self, points: slice) -> Distribution:
        marginals = self._get_marginals(points)
        if self._observation.is_conjugate:
            return self._observation.make_marginal(marginals, self._dtype)
        offsets = marginals.features[..., 0] * self._rule.abscissae.view(-1, 1, 1, 1, 1)
        return self._observation.make_distribution(marginals.get_outputs(offsets).flatten(0, 1), self._dtype)

    def _sample_latents(self, count: int) -> Latent:
        return self._sample_seeded_latents(count, None)

    @cached_property
    def _component_log_weights(self) -> Tensor:
        log_weights = self._predictive.log_weights
        if not self._observation.is_conjugate:
            log_weights = (self._rule.log_weights[:, None, None] + log_weights).flatten(0, 1)
        return log_weights.to(self._dtype)

    def _average(self, values: Tensor) -> Tensor:
        return (self._component_log_weights.exp()[..., None, None] * values).sum(0)

    def _log_average(self, log_values: Tensor) -> Tensor:
        return (self._component_log_weights[..., None] + log_values).logsumexp(0)

    def _compute_within_latent_variance(self, points: slice, variance: Tensor) -> Tensor | float:
        if not self._observation.is_conjugate:
            return 0.0
        # Under a transform of y, the variance is split in the ratio that it has before the transform.
        marginals = self._get_marginals(points)
        stddev = marginals.features[..., 0]
        total_stddev = self._observation.compute_noise_scale(marginals).hypot(stddev)
        return variance * (stddev / total_stddev).square().to(self._dtype)

    def _compute_latent_covariance(self, groups: int) -> Tensor:
        if self._likelihood.additive:
            mean = (self.mean.nan_to_num() - self._observation.y_shift) / self._observation.y_scale
            mean = mean.reshape(*self._mask.shape, -1)
            return self._run(lambda: self._predictive.compute_covariance(mean, groups)).to(self._dtype)
        # Monte Carlo correlations, scaled by the exact variances.
        num_tasks = len(self._mask)
        samples = self._decode(slice(None), self._sample_seeded_latents(_NUM_CORRELATION_SAMPLES, 0)).mean
        samples = samples.reshape(len(samples), num_tasks, groups, -1).movedim(0, 2)
        normalized = torch.nn.functional.normalize(samples - samples.mean(2, keepdim=True), dim=2)
        root = normalized * self.latent_variance.reshape(num_tasks, groups, 1, -1).nan_to_num().sqrt()
        return root.mT @ root

    def _get_slice_size(self, num_components: int) -> int:
        return min(super()._get_slice_size(num_components), self._predictive.max_slice_size)

    def _fill_values(self, y: Array) -> tuple[Tensor, Tensor, Tensor]:
        """y with placeholders, the mask of its observed entries, and that of those in the likelihood's support."""
        values = self._check_values(y).double()
        observed = self._mask[..., None] & ~values.isnan()
        in_support = (self._likelihood.support.check(values) & values.isfinite()) | ~observed
        return values.where(observed & in_support, self._likelihood.placeholder), observed, in_support


def unpack_context(values: Tensor, context_mask: Tensor) -> Tensor:
    """From a posterior's points, which have no gaps, to those of the user's context, with zeros where it is masked."""
    mask = context_mask.to(values.device)
    is_point = torch.arange(values.shape[1], device=values.device) < mask.sum(1, keepdim=True)
    unpacked = values.new_zeros(*mask.shape, values.shape[2])
    unpacked[mask] = values[is_point]
    return unpacked
