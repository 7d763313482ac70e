"""A learned Gaussian proposal for u, from statistics of neighbouring points."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..nn import MLP
from .model import HALF_LOG_TWO_PI

#: Differences are seen on a log scale, down to about this size in standardized units.
_MIN_DIFFERENCE = 3e-3
#: Divides logarithms, so that the encoder's inputs have about unit scale.
_LOG_DIVISOR = 2
_NUM_NEIGHBORS = 2
#: Distances that differ by less are ties.
_TIE_TOLERANCE = 1e-9
#: The bounds on the log of the proposal's conditional standard deviations, in those of the prior.
_LOG_SCALE_BOUNDS = (-5.0, 0.5)


class Gaussians(NamedTuple):
    """One for each task: `loc` `[tasks, u_dim]`, and a lower-triangular root of the covariance."""

    loc: Tensor
    scale_tril: Tensor

    @classmethod
    def make_standard(cls, like: Tensor) -> Gaussians:
        return cls(torch.zeros_like(like), torch.ones_like(like).diag_embed())

    def widen(self, factor: float) -> Gaussians:
        return Gaussians(self.loc, self.scale_tril * factor)

    def transform(self, noise: Tensor) -> Tensor:
        """From standard normal `[(tasks,) count, u_dim]` to `[tasks, count, u_dim]`."""
        return self.loc[:, None] + noise.to(self.loc) @ self.scale_tril.mT

    def log_prob(self, u: Tensor) -> Tensor:
        """`[tasks, count, u_dim]` -> `[tasks, count]`."""
        whitened = torch.linalg.solve_triangular(self.scale_tril, (u - self.loc[:, None]).mT, upper=False)
        half_log_det = self.scale_tril.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
        return -whitened.square().sum(1) / 2 - half_log_det - u.shape[-1] * HALF_LOG_TWO_PI


class ProposalNetwork(nn.Module):
    """A deep set. Each point is described by its differences from its two nearest neighbours, and by its distance from
    the line through them, which reveal the lengthscale and the noise. It starts at the prior.
    """

    def __init__(self, x_dim: int, y_dim: int, u_dim: int, width: int) -> None:
        super().__init__()
        self.u_dim = u_dim
        num_point_features = x_dim + 3 * y_dim + _NUM_NEIGHBORS * (x_dim + y_dim)
        self.point_network = MLP(num_point_features, width, width)
        self.task_network = MLP(width + 2 * y_dim + 1, width, width, u_dim * (1 + u_dim))
        with torch.no_grad():
            self.task_network.last.weight.zero_()
            self.task_network.last.bias.zero_()

    def forward(self, x: Tensor, y: Tensor, observed: Tensor) -> Gaussians:
        """From at least one point, `[tasks, points, ...]` in the basis's units. The result is in float64."""
        mask = observed.any(2, keepdim=True)
        counts = observed.sum(1).clamp(min=1)
        mean = y.where(observed, 0).sum(1) / counts
        centered = (y - mean[:, None]).where(observed, 0).to(x)
        log_stddev = (centered.square().sum(1) / counts + _MIN_DIFFERENCE**2).log() / 2
        features = _compute_point_features(x, centered, observed)
        point_count = mask.sum(1)
        pooled = (self.point_network(features).relu() * mask).sum(1) / point_count.clamp(min=1)
        summary = [pooled, mean.asinh().to(x), log_stddev / _LOG_DIVISOR, point_count.to(x).log1p() / _LOG_DIVISOR]
        outputs = self.task_network(torch.cat(summary, dim=1)).double() * (point_count > 0)
        loc = outputs[:, : self.u_dim]
        matrix = outputs[:, self.u_dim :].unflatten(1, (self.u_dim, self.u_dim))
        scale = matrix.diagonal(dim1=1, dim2=2).clamp(*_LOG_SCALE_BOUNDS).exp()
        unit_triangle = matrix.tril(-1) + torch.eye(self.u_dim).to(matrix)
        return Gaussians(loc, scale[..., None] * unit_triangle)


def _compute_point_features(x: Tensor, y: Tensor, observed: Tensor) -> Tensor:
    first, second = _find_neighbors(x.detach(), y.detach(), observed.any(2))

    def subtract_neighbor(index: Tensor) -> tuple[Tensor, Tensor]:
        return x - x.take_along_dim(index, dim=1), y - y.take_along_dim(index, dim=1)

    first_dx, first_dy = subtract_neighbor(first)
    second_dx, second_dy = subtract_neighbor(second)
    direction = first_dx - second_dx
    position = (first_dx * direction).sum(2, keepdim=True) / (
        direction.square().sum(2, keepdim=True) + _MIN_DIFFERENCE**2
    )
    line_error = (first_dy - position * (first_dy - second_dy)) / (1 + position.abs())
    differences = torch.cat([first_dx, first_dy, second_dx, second_dy, line_error], dim=2)
    log_differences = (differences.square() + _MIN_DIFFERENCE**2).log() / 2
    return torch.cat([x, y.asinh(), observed.to(x), log_differences / _LOG_DIVISOR + 1], dim=2)


def _find_neighbors(x: Tensor, y: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The indices `[tasks, points, 1]` of each point's two nearest. A point that lacks one takes itself."""
    distances = torch.cdist(x.double(), x.double(), compute_mode="donot_use_mm_for_euclid_dist")
    # Ties are broken by the neighbour's own values, so that the order of the points does not matter.
    tie_breaker = (x.double().sum(2) * math.e + y.double().sum(2)).tanh()[:, None]
    distances = (distances + _TIE_TOLERANCE * tie_breaker).masked_fill(~mask[:, None], math.inf)
    distances.diagonal(dim1=1, dim2=2).fill_(torch.finfo(distances.dtype).max)
    first = distances.argmin(2, keepdim=True)
    second = distances.scatter(2, first, math.inf).min(2, keepdim=True)
    return first, second.indices.where(second.values.isfinite(), first)
