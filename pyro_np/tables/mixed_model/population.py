"""The posterior of the fixed effects, with the hyperparameters of their prior integrated out."""

import math

import torch
from torch import Tensor

from ...bases import MixedEffectsBasis
from ...linear_gaussian import solve_dual
from ...numerics import make_normal_sobol_points

#: Adaptive importance sampling: its particles, its iterations in each update, and those that are moment-matched.
_NUM_PARTICLES = 48
_NUM_ADAPTATIONS = 3
_NUM_MATCHED_PARTICLES = 8
#: The weights are tempered by halving until the effective sample size reaches this.
_MIN_EFFECTIVE_SIZE = 6
_MAX_HALVINGS = 40
#: The proposal is this much wider than the weighted particles, within these bounds in prior standard deviations.
_PROPOSAL_INFLATION = 1.3
_PROPOSAL_SCALE_BOUNDS = (0.1, 1.0)
#: Smaller eigenvalues of the data's precision are rounding errors.
_RELATIVE_RANK_TOLERANCE = 1e-11
_ABSOLUTE_RANK_TOLERANCE = 1e-7
_JITTER = 1e-12
#: Stands for a NaN log weight.
_MIN_LOG_WEIGHT = -1e30


class PopulationPosterior:
    """Sets `basis.population_mean` and `population_root`. It keeps a Gaussian proposal for `PopulationScales`."""

    def __init__(self, basis: MixedEffectsBasis) -> None:
        self.basis = basis
        size = len(basis.priors.population)
        self.noise = make_normal_sobol_points(_NUM_PARTICLES, size).to(basis.population_mean)
        self.proposal_loc = self.noise.new_zeros(size)
        self.proposal_scale = self.noise.new_ones(size)

    def update(self, log_likelihood: Tensor, gradient: Tensor, precision: Tensor) -> float:
        """Convert `gradient` and `precision` to Gaussian pseudo-observations, and condition the fixed effects on them.

        Returns the log evidence of the table.
        """
        if not (log_likelihood + precision.sum()).isfinite():
            raise FloatingPointError("the table's evidence is not finite; expected values that its outcome can give")
        eigenvalues, eigenvectors = torch.linalg.eigh(precision)
        in_range = eigenvalues > _RELATIVE_RANK_TOLERANCE * eigenvalues[-1] + _ABSOLUTE_RANK_TOLERANCE
        roots = eigenvalues[in_range].sqrt()
        directions = eigenvectors[:, in_range].T
        design = roots[:, None] * directions
        newton_step = directions @ gradient / roots
        pseudo_observations = (newton_step + design @ self.basis.population_mean.flatten())[:, None]

        for _ in range(_NUM_ADAPTATIONS):
            particles = self.proposal_loc + self.proposal_scale * self.noise
            prior_scales = self.basis.compute_population_scales(particles)
            posterior = solve_dual(design * prior_scales[:, None], pseudo_observations.expand(_NUM_PARTICLES, -1, -1))
            log_ratio = (self.noise.square() - particles.square()).sum(1) / 2 + self.proposal_scale.log().sum()
            log_weights = (posterior.log_evidence[:, 0] + log_ratio).nan_to_num(_MIN_LOG_WEIGHT)
            self._adapt_proposal(particles, log_weights)
        best = log_weights.topk(_NUM_MATCHED_PARTICLES)
        self._match_moments(design, pseudo_observations, prior_scales[best.indices], best.values.softmax(0))
        log_mean_weight = log_weights.logsumexp(0) - math.log(_NUM_PARTICLES)
        return float(log_likelihood + newton_step.square().sum() / 2 + log_mean_weight)

    def _match_moments(self, design: Tensor, observations: Tensor, prior_scales: Tensor, weights: Tensor) -> None:
        """Store the Gaussian with the mean and covariance of the weighted particles' posteriors."""
        posterior = solve_dual(design * prior_scales[:, None], observations.expand(len(weights), -1, -1))
        means = prior_scales * posterior.mean[..., 0]
        mean = weights @ means
        roots = torch.cat([posterior.multiply_by_root(prior_scales.diag_embed()), (means - mean)[..., None]], dim=-1)
        covariance = (weights[:, None, None] * roots @ roots.mT).sum(0)
        self.basis.population_mean.copy_(mean.view_as(self.basis.population_mean))
        self.basis.population_root.copy_(torch.linalg.cholesky(covariance + _JITTER * torch.eye(len(mean)).to(mean)))

    def _adapt_proposal(self, particles: Tensor, log_weights: Tensor) -> None:
        """Moment matching with tempered weights, and a damped scale."""
        inverse_temperatures = 0.5 ** torch.arange(_MAX_HALVINGS).to(particles)
        tempered = (log_weights * inverse_temperatures[:, None]).softmax(1)
        is_degenerate = tempered.square().sum(1) > 1 / _MIN_EFFECTIVE_SIZE
        weights = tempered[is_degenerate.sum().clamp(max=_MAX_HALVINGS - 1)]
        self.proposal_loc.copy_(weights @ particles)
        stddev = (weights @ (particles - self.proposal_loc).square()).sqrt()
        self.proposal_scale.copy_(
            ((self.proposal_scale + _PROPOSAL_INFLATION * stddev) / 2).clamp(*_PROPOSAL_SCALE_BOUNDS)
        )
