"""Per-point statistics of a prediction: gathered from importance-sampling chunks, or read from exact marginals."""

import math
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from ..infer.program import Particles
from ..models import Conditioned
from ..models.latents import get_elementwise_distribution


class Marginals:
    """Each tensor is `[tasks, points, y_dim]`, except `log_probs`, which is `[tasks, points]`."""

    y: Tensor
    observed: Tensor
    mean: Tensor
    latent_variance: Tensor
    noise_variance: Tensor
    log_probs: Tensor
    #: The probability integral transform of y, randomized if y is discrete. None if the likelihood has no `cdf`.
    pit: Tensor | None = None

    def get_log_weights(self, subset: str) -> Tensor:
        """Each particle's log-likelihood of this subset of the points: `[particles, tasks]`."""
        raise NotImplementedError


class SampledMarginals(Marginals):
    """Pass `add` as the `on_chunk` of a `TaskImportance` that proposes from the prior. Moments are merged online."""

    def __init__(self, known: Conditioned, subsets: dict[str, Tensor]) -> None:
        self.likelihood = known.net.likelihood
        self.subsets = subsets
        self.observed = known.observed
        self.particle_count = 0
        self._log_weights: dict[str, list[Tensor]] = {name: [] for name in subsets}
        self._log_density_sum = torch.full(self.observed.shape[:2], -math.inf, device=self.observed.device)
        self.mean = self.latent_variance = self.noise_variance = torch.zeros((), device=self.observed.device)

    def add(self, chunk: Particles) -> None:
        site = chunk.model_sites["y"]
        self.y = site["value"]
        log_probs = site["fn"].log_prob(self.y)
        for name, subset in self.subsets.items():
            self._log_weights[name].append(log_probs.where(subset, 0).sum(-1))
        self.particle_count += len(log_probs)
        self._log_density_sum = self._log_density_sum.logaddexp(log_probs.logsumexp(0))
        self.log_probs = self._log_density_sum - math.log(self.particle_count)

        # Chan, Golub and LeVeque's update of the mean and variance.
        components = get_elementwise_distribution(site["fn"])
        fraction = len(log_probs) / self.particle_count
        chunk_mean = components.mean.mean(0)
        difference = chunk_mean - self.mean
        chunk_variance = (components.mean - chunk_mean).square().mean(0) + (1 - fraction) * difference**2
        self.mean = self.mean + fraction * difference
        self.latent_variance = (1 - fraction) * self.latent_variance + fraction * chunk_variance
        self.noise_variance = (1 - fraction) * self.noise_variance + fraction * components.variance.mean(0)
        with suppress(NotImplementedError):
            pit = self.likelihood.cdf(components, self.y).mean(0)
            if self.likelihood.support.is_discrete:
                pit = pit - torch.rand_like(pit) * components.log_prob(self.y).exp().mean(0)
            self.pit = pit if self.pit is None else self.pit.lerp(pit, fraction)

    def get_log_weights(self, subset: str) -> Tensor:
        return torch.cat(self._log_weights[subset])


class ExactMarginals(Marginals):
    """From a prediction that needs no particles."""

    def __init__(self, known: Conditioned, subsets: dict[str, Tensor]) -> None:
        self._prediction = prediction = known.predict_targets()
        self._subsets = subsets
        self._y_with_gaps = known.batch.targets.y
        self.y = known.y_target
        self.observed = known.observed
        self.mean = prediction.mean
        self.latent_variance = prediction.latent_variance
        self.noise_variance = prediction.noise_variance
        self.log_probs = prediction.marginal_log_prob(self._y_with_gaps)
        with suppress(NotImplementedError):
            self.pit = prediction.cdf(self.y)
            if known.net.likelihood.support.is_discrete:
                self.pit = self.pit.lerp(prediction.cdf(self.y - 1), torch.rand_like(self.pit))

    def get_log_weights(self, subset: str) -> Tensor:
        """One particle, whose weight is the evidence."""
        return self._joint_log_probs[subset][None]

    @cached_property
    def _joint_log_probs(self) -> dict[str, Tensor]:
        log_probs = self._prediction.compute_joint_log_probs(self._y_with_gaps, list(self._subsets.values()))
        return dict(zip(self._subsets, log_probs, strict=True))
