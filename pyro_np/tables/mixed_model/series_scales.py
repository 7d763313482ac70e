"""The scale of each series, for a table whose series differ in size by orders of magnitude.

    y = center + exp(log scale of the series) * (the mixed model),    log scale ~ Normal

Training divides each series by an estimate of its scale. Prediction integrates over the scale by quadrature.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .panel import Panel

#: A scale is estimated from at least this many differences between rows, and `_MIN_SERIES` series must have one.
_MIN_DIFFERENCES = 3
_MIN_SERIES = 5
#: The standard deviation of the log scales, beyond their sampling error, that u's other coordinates cannot cover.
_MIN_LOG_SCALE_STDDEV = 1.0
#: If the series' levels exceed their scales by more than this, then the levels do not follow the scales.
_MAX_LEVEL_RATIO = 300.0


class SeriesScales(NamedTuple):
    """`center` and the moments are `[y_dim]`. The outputs of a series share one standardized log scale."""

    center: Tensor
    log_scale_mean: Tensor
    log_scale_stddev: Tensor
    #: Of each row's series: `[rows, y_dim]`.
    log_scales: Tensor

    def normalize(self, panel: Panel) -> Panel:
        """The series of the original `panel` that have a scale, divided by it. Their mean square is one."""
        normalized = panel._replace(y=(panel.y - self.center) / self.log_scales.exp())
        return normalized.select_rows(self.log_scales.isfinite().all(1))


def estimate_series_scales(panel: Panel) -> SeriesScales | None:
    """From the root mean square of each series' first differences. None unless those differ widely."""
    _, row_series, lengths = panel.series_index.unique_consecutive(return_inverse=True, return_counts=True)

    def sum_by_series(values: Tensor, index: Tensor) -> Tensor:
        return values.new_zeros(len(lengths), values.shape[1]).index_add(0, index, values.nan_to_num())

    is_same_series = row_series.diff() == 0
    differences = panel.y.diff(dim=0)[is_same_series]
    counts = sum_by_series(differences.isfinite().double(), row_series[1:][is_same_series])
    mean_squares = sum_by_series(differences.square(), row_series[1:][is_same_series]) / counts
    is_usable = ((counts >= _MIN_DIFFERENCES) & (mean_squares > 0)).all(1)
    if is_usable.sum() < max(_MIN_SERIES, len(lengths) / 2):
        return None
    log_scales = mean_squares[is_usable].log() / 2
    # The interquartile range is not moved by a few series with outliers. That of a Gaussian is 1.35.
    robust_variance = ((log_scales.quantile(0.75, dim=0) - log_scales.quantile(0.25, dim=0)) / 1.35).square()
    if (robust_variance - (1 / counts[is_usable]).mean(0)).max() < _MIN_LOG_SCALE_STDDEV**2:
        return None

    deviations = log_scales - log_scales.mean(0)
    scores = deviations[:, robust_variance.argmax()]
    scores = scores / scores.square().mean().sqrt()
    log_scale_stddev = (scores[:, None] * deviations).mean(0)
    means = sum_by_series(panel.y, row_series) / sum_by_series(panel.y.isfinite().double(), row_series)
    center = ((-2 * log_scales).softmax(0) * means[is_usable]).sum(0)
    all_scores = scores.new_full((len(lengths),), torch.nan).masked_scatter(is_usable, scores)
    row_log_scales = log_scales.mean(0) + log_scale_stddev * all_scores[row_series, None]
    level_ratio = ((panel.y - center) / row_log_scales.exp()).square().nanmean(0).sqrt()
    if level_ratio.max() > _MAX_LEVEL_RATIO:
        return None
    log_ratio = level_ratio.log()
    return SeriesScales(center, log_scales.mean(0) + log_ratio, log_scale_stddev, row_log_scales + log_ratio)
