"""The Laplace approximation for a likelihood that is not Gaussian, with a Gauss-Hermite correction of its evidence.

Newton's method finds the mode of p(z | y). Each iteration replaces the log-likelihood by Gaussian pseudo-observations
and solves that regression: iteratively reweighted least squares, as in "Gaussian Processes for Machine Learning",
section 3.4. It costs one conjugate solve for each iteration, and there are usually four to eight.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..likelihoods import LocationScale
from ..numerics import make_gauss_hermite_rule
from .model import ObservationModel, PseudoObservations
from .predictor import LinearPredictor
from .regression import RegressionPosterior, solve

_MAX_ITERATIONS = 40
#: Newton's method stops once no coordinate moves further. Two more iterations follow, with a graph.
_TOLERANCE = 1e-3
#: The furthest that a pseudo-observation lies from f. It keeps an exponential link from overshooting.
_MAX_STEP = 3.0
#: The step of the central differences, which serve any likelihood that has a `log_prob`.
_DIFFERENCE_STEP = 1e-4
#: Keeps a pseudo-observation finite where the log-likelihood is flat.
_MIN_CURVATURE = 1e-10
_MIN_VARIANCE = 1e-30
_CORRECTION_ABSCISSAE = 12


class Block(NamedTuple):
    """Some points of a batch of regressions."""

    predictor: LinearPredictor
    y: Tensor
    observed: Tensor


def approximate_posterior(
    observation: ObservationModel, iterate_blocks: Callable[[], Iterable[Block]], z: Tensor, dual: bool
) -> RegressionPosterior:
    """The Gaussian at the mode, starting from z `[problems, F, 1]`. Its `log_evidence` is `[problems]`."""

    def take_newton_step(z: Tensor) -> RegressionPosterior:
        rows = (
            expand_log_likelihood(observation, block, block.predictor.project(z)).make_rows(block.predictor.features)
            for block in iterate_blocks()
        )
        return solve(rows, dual)

    z = find_mode(lambda z: take_newton_step(z).mean, z)
    posterior = take_newton_step(z)
    log_evidence = posterior.log_evidence[:, 0]
    for block in iterate_blocks():
        factors = expand_log_likelihood(observation, block, block.predictor.project(z))
        variance = block.predictor.condition(posterior).features.square().sum(-1)
        mean = block.predictor.project(posterior.mean)
        log_evidence = log_evidence + correct_evidence(observation, block, factors, mean, variance)
    return replace(posterior, log_evidence=log_evidence)


def find_mode(take_newton_step: Callable[[Tensor], Tensor], position: Tensor) -> Tensor:
    """Iterate to the fixed point. One last step, with a graph, has the derivative of the implicit function."""
    with torch.no_grad():
        for _ in range(_MAX_ITERATIONS):
            previous = position
            position = take_newton_step(position)
            if not position.numel() or not (position - previous).abs().max() > _TOLERANCE:
                break
    return take_newton_step(position)


def expand_log_likelihood(observation: ObservationModel, block: Block, offset: Tensor) -> PseudoObservations:
    """The second-order Taylor expansion of each log-likelihood around f = mean + `offset`, as a Gaussian factor."""
    predictor, y, observed = block
    stencil = torch.stack([offset - _DIFFERENCE_STEP, offset, offset + _DIFFERENCE_STEP])
    distribution = observation.make_distribution(predictor.get_outputs(stencil))
    below, center, above = distribution.log_prob(y)
    gradient = (above - below) / (2 * _DIFFERENCE_STEP)
    curvature = (2 * center - above - below) / _DIFFERENCE_STEP**2
    if isinstance(observation.likelihood, LocationScale):
        # A heavy-tailed log density is convex in its tails, so take the secant's curvature where that is larger.
        distance = (y - distribution.mean[1]).abs() / observation.y_scale
        curvature = curvature.maximum(gradient.abs() / distance.clamp(min=_DIFFERENCE_STEP))
    # A higher curvature damps the step and leaves the mode where it is.
    curvature = curvature.maximum(gradient.abs() / _MAX_STEP).clamp(min=_MIN_CURVATURE)
    return PseudoObservations(curvature.sqrt() * observed, offset + gradient / curvature)


def correct_evidence(
    observation: ObservationModel, block: Block, factors: PseudoObservations, mean: Tensor, variance: Tensor
) -> Tensor:
    """sum_i log E[ p(y_i | f_i) / factor_i(f_i) ], where f_i's offset has this `mean` and `variance`: `[problems]`.

    It restores the likelihood's constants, and the skewness that the expansions miss.
    """
    predictor, y, observed = block
    abscissae, log_weights = make_gauss_hermite_rule(_CORRECTION_ABSCISSAE, y.device)
    offset = mean + variance.clamp(min=_MIN_VARIANCE).sqrt() * abscissae.view(-1, 1, 1, 1)
    log_likelihood = observation.make_distribution(predictor.get_outputs(offset)).log_prob(y)
    log_factor = -(factors.precision_root * (offset - factors.value)).square() / 2
    log_ratio = (log_likelihood - log_factor + log_weights.view(-1, 1, 1, 1)).logsumexp(0)
    return log_ratio.where(observed, 0).sum((1, 2))
