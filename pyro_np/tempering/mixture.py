"""Mixtures of multivariate Student t distributions, fitted to particles to serve as proposals."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..resampling import resample_multinomial

MAX_COMPONENTS = 8
#: A component is allowed for each this many particles per dimension. Fewer would overfit its covariance.
PARTICLES_PER_COMPONENT_DIMENSION = 10
#: EM reads at most this many particles per component and dimension, since more hardly improve a proposal.
MAX_PARTICLES_PER_COMPONENT_DIMENSION = 40
EM_ITERATIONS = 6
#: The degrees of freedom are this plus the dimension: tails heavier than a Gaussian's, at a small cost in acceptance.
BASE_DEGREES_OF_FREEDOM = 6
#: Added to each variance, relative to the coordinate's squared scale, so that duplicate particles give no singularity.
RELATIVE_JITTER = 1e-10


@dataclass(frozen=True)
class StudentMixture:
    """One mixture for each group. Points are `[groups, count, size]`.

    `log_weights` is `[groups, components]`, `loc` `[groups, components, size]`, and `scale_tril` and its inverse
    `whitening` are `[groups, components, size, size]`.
    """

    log_weights: Tensor
    loc: Tensor
    scale_tril: Tensor
    whitening: Tensor

    @classmethod
    def fit(cls, points: Tensor, max_components: int = MAX_COMPONENTS) -> Self:
        """Fit by EM from k-means++ centres, as in "Robust mixture modelling using the t distribution".

        An iteration costs O(groups x count x components x size^2).
        """
        count, size = points.shape[1:]
        affordable = count // (PARTICLES_PER_COMPONENT_DIMENSION * (size + 1))
        num_components = max(1, min(max_components, affordable))
        max_count = MAX_PARTICLES_PER_COMPONENT_DIMENSION * num_components * (size + 1)
        points = points[:, :: math.ceil(count / max_count)]

        centered = points - points.median(1, keepdim=True).values
        scale = centered.abs().median(1).values.maximum(centered.abs().mean(1) / count)
        scale = scale.where(scale > 0, 1)
        jitter = RELATIVE_JITTER * scale.square()
        responsibilities = _assign_to_centers((centered / scale[:, None]).asinh(), num_components)
        mixture = cls._maximize(points, responsibilities, responsibilities, jitter)
        for _ in range(EM_ITERATIONS - 1):
            distances = mixture._compute_squared_distances(points)
            responsibilities = mixture._compute_component_log_probs(distances).softmax(1)
            precisions = (mixture.degrees_of_freedom + size) / (mixture.degrees_of_freedom + distances)
            mixture = cls._maximize(points, responsibilities, responsibilities * precisions, jitter)
        return mixture

    @property
    def degrees_of_freedom(self) -> int:
        return BASE_DEGREES_OF_FREEDOM + self.loc.shape[-1]

    def sample(self, count: int) -> Tensor:
        groups, _, size = self.loc.shape
        component_index = resample_multinomial(self.log_weights.exp(), count)
        normal = torch.randn(groups, count, size + self.degrees_of_freedom, device=self.loc.device).to(self.loc)
        noise = normal[..., :size] / normal[..., size:].square().mean(-1, keepdim=True).sqrt()
        candidates = self.loc[:, :, None] + noise[:, None] @ self.scale_tril.mT
        return candidates.take_along_dim(component_index[:, None, :, None], dim=1)[:, 0]

    def log_prob(self, points: Tensor) -> Tensor:
        return self._compute_component_log_probs(self._compute_squared_distances(points)).logsumexp(1)

    def _compute_squared_distances(self, points: Tensor) -> Tensor:
        """Mahalanobis distances `[groups, components, count]`."""
        whitened = self.whitening @ (points.mT.contiguous()[:, None] - self.loc[..., None])
        return whitened.square().sum(2)

    def _compute_component_log_probs(self, squared_distances: Tensor) -> Tensor:
        size = self.loc.shape[-1]
        freedom = self.degrees_of_freedom
        exponent = (freedom + size) / 2
        constant = math.lgamma(exponent) - math.lgamma(freedom / 2) - size / 2 * math.log(freedom * math.pi)
        half_log_det = self.scale_tril.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        log_normalizers = self.log_weights - half_log_det + constant
        return log_normalizers[..., None] - exponent * (1 + squared_distances / freedom).log()

    @classmethod
    def _maximize(cls, points: Tensor, responsibilities: Tensor, weights: Tensor, jitter: Tensor) -> Self:
        """The M-step. Each covariance is shrunk towards its diagonal by one pseudo-observation."""
        counts = responsibilities.sum(-1)
        loc = weights @ points / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(points.dtype).tiny)
        residuals = points.mT.contiguous()[:, None] - loc[..., None]
        scatter = (residuals * weights[:, :, None]) @ residuals.mT
        effective_counts = counts.clamp(min=1)[..., None]
        variances = scatter.diagonal(dim1=-2, dim2=-1) / effective_counts
        shrinkage = variances / effective_counts.square() + jitter[:, None]
        covariance = scatter / effective_counts[..., None] + shrinkage.diag_embed()
        scale_tril, status = torch.linalg.cholesky_ex(covariance)
        diagonal_scale = (variances + shrinkage).sqrt().diag_embed()
        scale_tril = scale_tril.where((status == 0)[..., None, None], diagonal_scale)
        identity = torch.eye(points.shape[-1], dtype=points.dtype, device=points.device)
        whitening = torch.linalg.solve_triangular(scale_tril, identity, upper=False)
        return cls((counts / counts.sum(1, keepdim=True)).log(), loc, scale_tril, whitening)


def _assign_to_centers(points: Tensor, num_centers: int) -> Tensor:
    """One-hot assignments `[groups, num_centers, count]` to the nearest of centres chosen by k-means++."""
    distances: list[Tensor] = []
    nearest_distance = torch.ones_like(points[..., 0])
    for _ in range(num_centers):
        center = points.take_along_dim(resample_multinomial(nearest_distance, 1)[..., None], dim=1)
        distance = (points - center).square().sum(-1)
        nearest_distance = nearest_distance.minimum(distance) if distances else distance
        distances.append(distance)
    assignment = torch.stack(distances, dim=-1).argmin(-1)
    return torch.nn.functional.one_hot(assignment, num_centers).mT.to(points).contiguous()
