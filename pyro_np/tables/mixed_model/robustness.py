"""Keeping outliers and level shifts out of training, by hard EM on `LinearNP`'s contamination model.

Hyperparameters that were fitted to contaminated rows would explain them, and the search would then find nothing. So
EM starts from the longest run of each series that has no large jump, and the search decides about the other rows.
"""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...linear_gaussian import LinearGaussianModel, Nodes
from ...linear_gaussian.contamination import add_contamination
from ...linear_gaussian.level_shifts import compute_shift_probability
from .variational_em import SeriesGroup

#: A first difference is a large jump if its distance from the median is this many times that distance's 90th
#: percentile. For Gaussian differences that is five standard deviations.
_JUMP_LEVEL = 0.9
_JUMP_FACTOR = 3.0
#: Training leaves out a row that is this probably an outlier, or on the shorter side of a level shift.
_EXCLUSION_PROBABILITY = 0.9
#: For the scale of y, values are clipped this many central ranges beyond that range.
_CENTRAL_LEVELS = (0.02, 0.98)
_WINSORIZING_RANGES = 2


def winsorize(y: Tensor) -> Tensor:
    """Clip each column of `[rows, y_dim]` far beyond its central range, so that a typing error sets no scale."""
    low, high = torch.from_numpy(np.nanquantile(y.numpy(), _CENTRAL_LEVELS, axis=0))
    margin = (_WINSORIZING_RANGES * (high - low)).where(high > low, math.inf)
    return y.clamp(low - margin, high + margin)


def keep_longest_runs(groups: Sequence[SeriesGroup]) -> None:
    """Set each group's `observed` to the starting rows of EM."""
    differences = []
    for group in groups:
        values, _ = group.observation.standardize(group.y)
        differences.append(values.where(group.all_observed, math.nan).diff(dim=1))
    pooled = torch.cat([values.flatten(0, 1) for values in differences])
    if not len(pooled):
        return
    median = pooled.nanmedian(0).values
    threshold = _JUMP_FACTOR * (pooled - median).abs().nanquantile(_JUMP_LEVEL, dim=0)
    for group, values in zip(groups, differences, strict=True):
        is_jump = ((values - median).abs() > threshold) & (threshold > 0)
        run_index = F.pad(is_jump.any(2).cumsum(1), (1, 0))
        run_lengths = torch.zeros_like(run_index).scatter_add(1, run_index, group.all_observed.any(2).long())
        group.observed.copy_(group.all_observed & (run_index == run_lengths.argmax(1, keepdim=True))[..., None])


def exclude_contaminated_rows(groups: Sequence[SeriesGroup], nodes: Nodes) -> None:
    """Revise `observed` by the posterior of each series that has excluded rows."""
    basis = groups[0].basis
    if basis.serial_correlation:  # A long series is costly, and its outliers stand out at any node.
        nodes = Nodes(torch.zeros_like(nodes.u[:1]), torch.zeros_like(nodes.log_weights[:1]))
    if basis.scale_mixture:  # The rows are normalized already.
        basis = copy.deepcopy(basis)
        basis.log_scale_moments.zero_()
        nodes = nodes._replace(u=F.pad(nodes.u, (0, 1)))
    for group in groups:
        series = (group.observed != group.all_observed).flatten(1).any(1).nonzero()[:, 0]
        if not len(series):
            continue
        observed = group.all_observed[series]
        model = LinearGaussianModel(basis, group.observation)
        clean = basis.posterior_class(model, nodes.expand(len(series)), group.x[series], group.y[series], observed)
        posterior = basis.extend_posterior(add_contamination(clean, clean), clean)
        is_outlier = posterior.compute_outlier_probability() > _EXCLUSION_PROBABILITY
        shift_probability = compute_shift_probability(posterior, basis.u_dim)[..., None]
        is_after = (shift_probability > _EXCLUSION_PROBABILITY) & observed
        is_mostly_after = 2 * is_after.sum(1, keepdim=True) > observed.sum(1, keepdim=True)
        group.observed[series] = observed & ~is_outlier & (is_after == is_mostly_after)
