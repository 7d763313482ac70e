"""Detecting a period before any gradient step: the evidence is too sharp in a frequency for gradient ascent to find it.

A series is compared under two Bayesian linear regressions: harmonics of one frequency beside a quadratic, and an RBF
process. The frequency is integrated over a grid, as in Bretthorst's "Bayesian Spectrum Analysis and Parameter
Estimation". The cost is O(frequencies x points x harmonics^2).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..linear_gaussian.regression import solve
from ..nn import sine_features

#: The fewest and most cycles within the range of x that are tried, and the spacing of that grid.
_MIN_CYCLES = 2.0
_MAX_CYCLES = 64.0
_CYCLE_STEP = 0.08
#: The best frequency is refined on this many points within one step either side.
_NUM_REFINEMENTS = 33
_NUM_HARMONICS = 8
#: A harmonic's prior variance falls as its order to this power.
_HARMONIC_DECAY = 1.5
_NUM_TREND_TERMS = 3
#: Noise levels, in standard deviations of y. The grid search takes the largest, whose peaks it cannot miss.
_PERIODIC_NOISE_LEVELS = (0.03, 0.1, 0.35)
_SMOOTH_NOISE_LEVELS = (0.03, 0.1, 0.3, 0.7)
#: The RBF process: its frequencies, their half period, and its lengthscales 2^-5 to 2^0 of half the range.
_NUM_SMOOTH_FREQUENCIES = 48
_SMOOTH_HALF_PERIOD = 1.5
_LOG2_LENGTHSCALES = (-5, 0, 8)


class Period(NamedTuple):
    """The most probable number of cycles within the range of x, and the log Bayes factor against a smooth curve."""

    cycles: float
    log_bayes_factor: float


def detect_period(x: Tensor, y: Tensor) -> Period:
    """Of one series `[points]` in float64, whose x is scaled so that its range is [-1, 1]."""
    y = (y - y.mean()) / y.std()
    distinct_x = x.unique()
    # Above the Nyquist frequency of a lattice, a season is an alias of a slower one.
    max_cycles = min(_MAX_CYCLES, 1 / distinct_x.diff().min().item()) if len(distinct_x) > 1 else 0
    if max_cycles <= _MIN_CYCLES:
        return Period(0.0, -math.inf)
    grid = torch.arange(_MIN_CYCLES, max_cycles, _CYCLE_STEP).to(x)
    log_prior = (-grid.log()).log_softmax(0)
    log_joint = compute_periodic_evidence(x, y, grid) + log_prior
    refined = grid[log_joint.argmax()] + torch.linspace(-1, 1, _NUM_REFINEMENTS).to(x) * _CYCLE_STEP
    refined_evidence = torch.stack(
        [compute_periodic_evidence(x, y, refined, noise) for noise in _PERIODIC_NOISE_LEVELS]
    )
    refined_cell_count = (_NUM_REFINEMENTS // 2) * len(_PERIODIC_NOISE_LEVELS) * len(grid)
    log_evidence = max(log_joint.logsumexp(0), refined_evidence.logsumexp((0, 1)) - math.log(refined_cell_count))
    cycles = refined[refined_evidence.amax(0).argmax()]
    return Period(float(cycles), float(log_evidence - _compute_smooth_evidence(x, y)))


def compute_periodic_evidence(
    x: Tensor,
    y: Tensor,
    cycles: Tensor,
    noise: float = _PERIODIC_NOISE_LEVELS[-1],
    num_harmonics: int = _NUM_HARMONICS,
    num_trend_terms: int = _NUM_TREND_TERMS,
) -> Tensor:
    """At each of `cycles`, for standardized y `[points]`, or summed over independent series `[points, series]`."""
    orders = torch.arange(1, num_harmonics + 1).to(x)
    variances = (-_HARMONIC_DECAY * orders.log()).softmax(0)
    harmonics = _compute_features(x, math.pi * cycles[:, None] * orders, variances[None])
    trend = torch.stack([x**power for power in range(num_trend_terms)], dim=1)
    return _compute_evidence(torch.cat([harmonics, trend.expand(len(cycles), -1, -1)], dim=-1), y, noise)


def _compute_smooth_evidence(x: Tensor, y: Tensor) -> Tensor:
    """The highest evidence of an RBF process over its lengthscales and noise levels."""
    frequencies = (torch.arange(_NUM_SMOOTH_FREQUENCIES).to(x) + 0.5) * math.pi / _SMOOTH_HALF_PERIOD
    lengthscales = torch.logspace(*_LOG2_LENGTHSCALES, base=2).to(x)
    variances = (-(frequencies * lengthscales[:, None]).square() / 2).softmax(1)
    features = _compute_features(x, frequencies[None], variances)
    return torch.stack([_compute_evidence(features, y, noise) for noise in _SMOOTH_NOISE_LEVELS]).max()


def _compute_features(x: Tensor, frequencies: Tensor, variances: Tensor) -> Tensor:
    """`[models, points, 2 * count]`, from `frequencies` and `variances` that broadcast to `[models, count]`."""
    return sine_features(x[:, None] * frequencies[:, None]) * variances.sqrt().repeat(1, 2)[:, None]


def _compute_evidence(features: Tensor, y: Tensor, noise: float) -> Tensor:
    rows = features / noise, (y / noise).reshape(len(y), -1).expand(len(features), -1, -1)
    return solve([rows], dual=len(y) <= features.shape[-1]).log_evidence.sum(1) - y.numel() * math.log(noise)
