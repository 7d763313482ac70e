"""The Pareto k diagnostic, for every task at once."""

import math

import torch
from torch import Tensor

#: The tail is a fifth of the particles, and the fit needs a tail of at least five.
_MIN_PARTICLES = 25
# The paper's tail size is min(B / 5, 3 sqrt(B)) for B particles.
_TAIL_DIVISOR = 5
_TAIL_SQRT_FACTOR = 3
# Zhang and Stephens's grid has 30 + sqrt(tail size) points, on a scale of 3 times the tail's first quartile.
_MIN_GRID_SIZE = 30
_QUARTILE_FACTOR = 3
#: Keeps the grid finite where a quarter of the tail ties with the threshold.
_MIN_QUARTILE = 1e-300
# The paper's weakly informative prior on k counts as 10 observations at 0.5.
_PRIOR_COUNT = 10
_PRIOR_K = 0.5
#: Above this k, the paper finds that no practical number of particles gives a reliable estimate.
_MAX_RELIABLE_K = 0.7


def pareto_k(log_weights: Tensor) -> Tensor:
    """The shape k of a generalized Pareto distribution fitted to the largest weights: `[particles, tasks] -> [tasks]`.

    This is Zhang and Stephens's estimate with the weak prior of "Pareto Smoothed Importance Sampling".
    It is NaN with fewer than 25 particles, and -inf where the largest weights are all equal.
    """
    num_particles = len(log_weights)
    if num_particles < _MIN_PARTICLES:
        return torch.full_like(log_weights[0], math.nan)
    tail_size = math.ceil(min(num_particles / _TAIL_DIVISOR, _TAIL_SQRT_FACTOR * math.sqrt(num_particles)))
    # In ascending order. The first is the threshold, and the rest are the tail.
    largest_log_weights = log_weights.double().topk(tail_size + 1, dim=0).values.flip(0)
    weights = (largest_log_weights - largest_log_weights[-1]).exp()
    exceedances = weights[1:] - weights[0]
    shape = _fit_pareto_shape(exceedances)
    k = (tail_size * shape + _PRIOR_COUNT * _PRIOR_K) / (tail_size + _PRIOR_COUNT)
    return k.where(exceedances[-1] != 0, -math.inf).to(log_weights.dtype)


def _fit_pareto_shape(exceedances: Tensor) -> Tensor:
    """Zhang and Stephens's estimate of k from ascending `exceedances` `[tail, tasks]`.

    With theta = -k / sigma, the maximum likelihood k is mean ln(1 - theta x). The estimate takes theta to be the mean
    of a grid of values, weighted by their profile likelihood.
    """
    tail_size = len(exceedances)
    grid_size = _MIN_GRID_SIZE + int(math.sqrt(tail_size))
    grid = 1 - (grid_size / (torch.arange(grid_size).to(exceedances) + 0.5)).sqrt()
    first_quartile = exceedances[int(tail_size / 4 + 0.5) - 1].clamp(min=_MIN_QUARTILE)
    thetas = 1 / exceedances[-1] + grid[:, None] / (_QUARTILE_FACTOR * first_quartile)
    shapes = (-thetas[:, None] * exceedances).log1p().mean(1)
    profile_log_likelihood = tail_size * ((-thetas / shapes).log() - shapes - 1)
    theta = (thetas * profile_log_likelihood.nan_to_num(-math.inf).softmax(0)).sum(0)
    return (-theta * exceedances).log1p().mean(0)


def pareto_threshold(num_particles: int) -> float:
    """The same paper's limit on k, min(1 - 1 / log10(B), 0.7): 0.34 for 32 particles, 0.5 for 100, 0.7 from 2,200."""
    return min(1 - 1 / math.log10(max(num_particles, 2)), _MAX_RELIABLE_K)
