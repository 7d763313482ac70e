"""Leave-one-out predictions from a single solve, and the density of one point at a time."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .model import HALF_LOG_TWO_PI, ObservationModel
from .predictor import LinearPredictor
from .solver import PosteriorSolver

#: Keeps a cavity distribution proper where one observation alone determines its f.
_JITTER = 1e-12


class Residuals(NamedTuple):
    """Of each entry under a Gaussian with its leave-one-out mean and variance: `[problems, points, y_dim]`."""

    z_score: Tensor
    log_density: Tensor


def compute_residuals(solver: PosteriorSolver) -> Residuals:
    """For a `LocationScale` likelihood."""
    cavities = compute_cavities(solver)
    values, log_jacobian = solver.observation.standardize(solver.y)
    scale = solver.observation.compute_noise_scale(cavities).hypot(cavities.features.norm(dim=-1))
    z_score = (values - cavities.mean) / scale
    return Residuals(z_score, log_jacobian - z_score.square() / 2 - scale.log() - HALF_LOG_TWO_PI)


def compute_cavities(solver: PosteriorSolver) -> LinearPredictor:
    """f at each point given all other points: the posterior there, divided by that point's own Gaussian factor.

    These are the cavity distributions of "Bayesian Leave-One-Out Cross-Validation Approximations for Gaussian Latent
    Variable Models". With posterior mean m and covariance S of a point's outputs, and its factor's precision P and
    value v, the cavity has mean (I - S P)^-1 (m - S P v) and covariance (I - S P)^-1 S.
    """
    posterior = solver.solve()
    num_points, y_dim = solver.y.shape[1:]
    identity = torch.eye(y_dim).to(solver.y)
    cavities = []
    for indices in torch.arange(num_points).split(solver.block_size):
        predictor = solver.compute_predictor(indices)
        factors = solver.compute_factors(predictor, posterior, solver.y[:, indices], solver.observed[:, indices])
        root = predictor.condition(posterior).features
        covariance = root @ root.mT
        leverage = covariance * factors.precision_root.square()[..., None, :]
        mean = predictor.project(posterior.mean)[..., None] - leverage @ factors.value[..., None]
        moments = torch.cat([mean, covariance], dim=-1)
        if y_dim == 1:
            moments = moments / (1 - leverage).clamp(min=_JITTER)
            features = moments[..., 1:].sqrt()
        else:
            moments = torch.linalg.solve(identity - leverage, moments)
            features = torch.linalg.cholesky_ex(moments[..., 1:] + _JITTER * identity).L
        cavities.append(replace(predictor, mean=predictor.mean + moments[..., 0], features=features))
    return LinearPredictor.concatenate(cavities, dim=1)


def compute_pointwise_log_prob(
    observation: ObservationModel, predictor: LinearPredictor, y: Tensor, observed: Tensor
) -> Tensor:
    """The marginal log density of each point's outputs together: `[problems, points]`.

    Each point is a regression of its own, which keeps its outputs' correlation and misses no narrow peak.
    """
    y_dim = y.shape[2]
    if y_dim == 1 and observation.is_conjugate:
        return observation.make_marginal(predictor).log_prob(y).where(observed, 0)[..., 0]

    def separate_points(values: Tensor) -> Tensor:
        return values.flatten(0, 1)[:, None]

    if y_dim == 1:
        predictor = replace(predictor, features=predictor.features.norm(dim=-1, keepdim=True))
    single_points = predictor.map(separate_points)
    solver = PosteriorSolver.from_predictor(observation, single_points, separate_points(y), separate_points(observed))
    return solver.solve().log_evidence.view(y.shape[:2])
