"""The predictive distribution, Eq. 14."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves, tree_map

from ..batch import Array, as_tensor
from ..likelihoods import Likelihood
from .quantiles import attach_implicit_gradient, bisect_quantile

#: The most (component, task, target) triples, and the most (task, target) pairs, that are decoded at once.
_MAX_SLICE_TRIPLES = 2**21
_MAX_SLICE_PAIRS = 2**15
#: 2 GiB in float64.
MAX_COVARIANCE_ENTRIES = 2**28

#: From a slice of the targets and latents to p(y | latents), with batch shape `[samples, tasks, points, y_dim]`.
type Decoder = Callable[[slice, Any], Distribution]


class Targets(NamedTuple):
    """What is predicted."""

    #: `[tasks, points]`.
    mask: Tensor
    y_dim: int
    #: Whether the task was given without its leading axis, which the results then lack too.
    one_task: bool


class Prediction:
    """A mixture, over the latents, of distributions that are independent across points.

    Results are `[tasks, points, y_dim]` in the user's units, without the first axis if the task was given
    without it. They are NaN at masked targets. Statistics are computed for a slice of the targets at a time.

    >>> prediction = pnp.NP(1, 1).predict([0.0], [0.3], [0.2, 0.4])
    >>> prediction.quantile([0.05, 0.95]).shape, prediction.log_prob([0.1, 0.2]).shape
    (torch.Size([2, 2, 1]), torch.Size([]))
    """

    def __init__(self, decode: Decoder, likelihood: Likelihood, targets: Targets, num_components: int) -> None:
        self._decode = decode
        self._likelihood = likelihood
        self._mask, self._y_dim, self._one_task = targets
        self._num_components = num_components
        self._slices = self._split_targets(num_components)

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self.latent_variance + self.noise_variance

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def latent_variance(self) -> Tensor:
        """The part of the variance that comes from z."""
        return self._moments[1]

    @property
    def noise_variance(self) -> Tensor:
        """The part of the variance that remains when z is known."""
        return self._moments[2]

    @property
    def covariance(self) -> Tensor:
        """Of new measurements: `[tasks, points, points]`. With several outputs, entry `point * y_dim + output`."""
        entry_mask = self._mask.repeat_interleave(self._y_dim, dim=1)
        entry_count = entry_mask.numel() * entry_mask.shape[1]
        if entry_count > MAX_COVARIANCE_ENTRIES:
            raise ValueError(f"the covariance has {entry_count:,} entries; expected at most {MAX_COVARIANCE_ENTRIES:,}")
        noise_variance = self.noise_variance.reshape(entry_mask.shape).where(entry_mask, 0)
        covariance = self._compute_latent_covariance(1)[:, 0] + noise_variance.diag_embed()
        return self._drop_task_axis(covariance.where(entry_mask[:, None] & entry_mask[..., None], math.nan))

    @property
    def outlier_probability(self) -> Tensor:
        """That each value of the context is an outlier, in the shape of its y. Only a `LinearNP` has it."""
        raise ValueError("this prediction has no model of outliers; expected a LinearNP's, without z")

    def latent_covariances(self, groups: int) -> Tensor:
        """Of the noise-free values within each of this many equal runs of targets: `[tasks, groups, size, size]`."""
        return self._drop_task_axis(self._compute_latent_covariance(groups))

    def quantile(self, q: float | Sequence[float] | Tensor) -> Tensor:
        """The mixture's own quantile, by bisection. Several levels add a leading axis."""
        levels = torch.as_tensor(q, dtype=torch.float64)
        if levels.dim() > 0:
            return torch.stack([self.quantile(level) for level in levels])
        level = levels.item()
        if not 0 < level < 1:
            raise ValueError(f"q is {level}; expected a probability strictly between 0 and 1")
        return self._map_slices(lambda points: self._compute_quantile(self._get_components(points), level))

    def cdf(self, y: Array) -> Tensor:
        """Each point's probability of being at most y."""
        values = self._check_values(y)
        return self._map_slices(lambda points: self._compute_cdf(self._get_components(points), values[:, points]))

    def sample(self, sample_shape: int | Sequence[int] = (), noise: bool = True) -> Tensor:
        """New functions `[*sample_shape, tasks, points, y_dim]`, each from one new z for all of its points.

        Without `noise`, a draw is the mean function given that z. If z was given, the draws choose among those.
        """
        with torch.no_grad():
            return self._sample(sample_shape, lambda given_z: given_z.sample() if noise else given_z.mean).detach()

    def rsample(self, sample_shape: int | Sequence[int] = (), noise: bool = True) -> Tensor:
        """`sample`, with the graph."""

        def sample_reparameterized(given_z: Distribution) -> Tensor:
            if noise and not given_z.has_rsample:
                name = type(given_z).__name__
                raise ValueError(f"{name} noise cannot be reparameterised; rsample expects noise=False")
            return given_z.rsample() if noise else given_z.mean

        return self._sample(sample_shape, sample_reparameterized)

    def functions(self) -> Tensor:
        """The mean function under each of the seed's draws of z: `[samples, tasks, points, y_dim]`."""
        return self._map_slices(lambda points: self._get_components(points).mean)

    def log_prob(self, y: Array) -> Tensor:
        """The joint log density of all targets, Eq. 39: `[tasks]`. NaN in y is left out."""
        slice_totals = [log_probs.sum((2, 3)) for log_probs in self._iterate_log_probs(y)]
        return self._drop_task_axis(self._log_average(torch.stack(slice_totals).sum(0)))

    def compute_joint_log_probs(self, y: Array, subsets: Sequence[Tensor]) -> Tensor:
        """`log_prob` of each subset `[tasks, points]` of the targets: `[subsets, tasks]`."""
        values = self._check_values(y)
        masked = (self._drop_task_axis(values.where(subset[..., None], math.nan)) for subset in subsets)
        return torch.stack([self.log_prob(subset_values).reshape(-1) for subset_values in masked])

    def marginal_log_prob(self, y: Array) -> Tensor:
        """Each point's own log density: `[tasks, points]`, zero where nothing is observed."""
        slices = [self._log_average(log_probs.sum(3)) for log_probs in self._iterate_log_probs(y)]
        return self._drop_task_axis(torch.cat(slices, dim=1))

    def __repr__(self) -> str:
        num_tasks, num_points = self._mask.shape
        return (
            f"Prediction({num_tasks} task(s) x {num_points} targets x {self._y_dim} output(s): a mixture of "
            f"{self._num_components} {type(self._likelihood).__name__}; "
            "see .mean, .stddev, .quantile(q), .sample(), .log_prob(y))"
        )

    # What a subclass supplies

    def _get_components(self, points: slice) -> Distribution:
        """The mixture's components at these targets, with batch shape `[components, tasks, points, y_dim]`."""
        raise NotImplementedError

    def _sample_latents(self, count: int) -> Any:
        """New latents for `_decode`, with a leading axis of `count`."""
        raise NotImplementedError

    def _average(self, values: Tensor) -> Tensor:
        """The weighted mean over the components."""
        return values.mean(0)

    def _log_average(self, log_values: Tensor) -> Tensor:
        return log_values.logsumexp(0) - math.log(len(log_values))

    def _compute_within_latent_variance(self, points: slice, variance: Tensor) -> Tensor | float:
        """The part of each component's own `variance` that comes from z."""
        return 0.0

    def _compute_latent_covariance(self, groups: int) -> Tensor:
        functions = torch.cat([self._get_components(points).mean for points in self._slices], dim=2).flatten(2)
        centered = (functions - functions.mean(0)).unflatten(2, (groups, -1)).movedim(0, 2)
        return centered.mT @ centered / len(functions)

    # Statistics of the mixture

    @cached_property
    def _moments(self) -> Tensor:
        """The mean, and the two terms of the law of total variance."""

        def compute_moments(points: slice) -> Tensor:
            components = self._get_components(points)
            mean = self._average(components.mean)
            variance = components.variance
            within = self._compute_within_latent_variance(points, variance)
            latent_variance = self._average((components.mean - mean).square() + within)
            return torch.stack([mean, latent_variance, self._average(variance - within)])

        with torch.enable_grad():  # The result is cached, and a later use may need its graph.
            return self._map_slices(compute_moments)

    def _compute_cdf(self, components: Distribution, y: Tensor) -> Tensor:
        return self._average(self._likelihood.cdf(components, y))

    def _compute_quantile(self, components: Distribution, level: float) -> Tensor:
        def cdf(y: Tensor) -> Tensor:
            return self._compute_cdf(components, y)

        discrete = components.support is not None and components.support.is_discrete
        with torch.no_grad():  # Bounds on every component's quantile are bounds on the mixture's.
            low, high = self._likelihood.bracket(components, level)
        root = bisect_quantile(cdf, level, low.amin(0), high.amax(0), discrete)
        if discrete:
            return root
        return attach_implicit_gradient(root, cdf, lambda y: self._average(components.log_prob(y).exp()))

    def _sample(self, sample_shape: int | Sequence[int], sample_y: Callable[[Distribution], Tensor]) -> Tensor:
        shape = (sample_shape,) if isinstance(sample_shape, int) else tuple(sample_shape)
        count = math.prod(shape)
        if not count:
            return self.mean.new_empty(*shape, *self.mean.shape)
        latents = self._sample_latents(count)

        def sample_slice(points: slice) -> Tensor:
            given_z = self._decode(points, latents)
            samples = sample_y(given_z.expand((count, *given_z.batch_shape[1:])))
            return samples.reshape(*shape, *samples.shape[1:])

        return self._map_slices(sample_slice, self._split_targets(count))

    def _iterate_log_probs(self, y: Array) -> Iterator[Tensor]:
        values = self._check_values(y)
        for points in self._slices:
            observed = self._mask[:, points, None] & ~values[:, points].isnan()
            components = self._get_components(points)
            filled = values[:, points].where(observed, self._likelihood.placeholder)
            log_probs = components.log_prob(filled.to(torch.promote_types(filled.dtype, components.mean.dtype)))
            if components.support is not None:
                log_probs = log_probs.where(components.support.check(filled), -math.inf)
            yield log_probs.where(observed, 0)

    # Slices of the targets

    def _get_slice_size(self, num_components: int) -> int:
        return max(1, min(_MAX_SLICE_TRIPLES // num_components, _MAX_SLICE_PAIRS) // len(self._mask))

    def _split_targets(self, num_components: int) -> list[slice]:
        size = self._get_slice_size(num_components)
        return [slice(start, start + size) for start in range(0, max(self._mask.shape[1], 1), size)]

    def _map_slices(self, statistic: Callable[[slice], Tensor], slices: list[slice] | None = None) -> Tensor:
        values = torch.cat([statistic(points) for points in slices or self._slices], dim=-2)
        values = values.where(self._mask[..., None], math.nan)
        return values.squeeze(-3) if self._one_task else values

    def _drop_task_axis(self, values: Tensor) -> Tensor:
        return values[0] if self._one_task else values

    def _check_values(self, y: Array) -> Tensor:
        """The user's y as floating-point `[tasks, points, y_dim]`."""
        values = as_tensor("y", y).to(self._mask.device)
        expected_shape = (*self._mask.shape, self._y_dim)
        if self._one_task:
            values = values[:, None] if values.dim() == 1 else values
            expected_shape = expected_shape[1:]
        if values.shape != expected_shape:
            raise ValueError(f"y has shape {tuple(values.shape)}; expected {expected_shape}, like the prediction")
        values = values if values.is_floating_point() else values.double()
        return values[None] if self._one_task else values


class SampledPrediction(Prediction):
    """The Monte Carlo mixture: one equally weighted component for each draw of the latents."""

    def __init__(
        self,
        decode: Decoder,
        likelihood: Likelihood,
        targets: Targets,
        latents: Any,
        sample_latents: Callable[[int], Any] | None = None,
    ) -> None:
        """`latents` is None for a network without any. Without `sample_latents`, new functions resample `latents`."""
        super().__init__(decode, likelihood, targets, 1 if latents is None else len(tree_leaves(latents)[0]))
        self._latents = latents
        self._sample_new_latents = sample_latents
        self._cached_components = decode(slice(None), latents) if len(self._slices) == 1 else None

    def _get_components(self, points: slice) -> Distribution:
        return self._decode(points, self._latents) if self._cached_components is None else self._cached_components

    def _sample_latents(self, count: int) -> Any:
        if self._sample_new_latents is not None:
            return self._sample_new_latents(count)
        if self._latents is None:
            return None
        num_tasks = len(self._mask)
        index = torch.randint(self._num_components, (count, num_tasks)), torch.arange(num_tasks)
        return tree_map(lambda values: values[index], self._latents)
