"""Resampling: drawing indices in proportion to weights, by inverting their cumulative distribution.

Weights are `[..., size]` and need not be normalized. Indices are `[..., count]`. NaN weights give valid indices and do
not raise, so that they reach the loss, where training skips the step. The schemes are compared in "Comparison of
Resampling Schemes for Particle Filtering".
"""

import torch
from torch import Tensor


def invert_cdf(weights: Tensor, levels: Tensor) -> Tensor:
    """The index at which the cumulative weight first exceeds each of `levels`, `[..., count]` in [0, 1)."""
    cumulative = weights.cumsum(-1).contiguous()
    thresholds = levels.to(cumulative) * cumulative[..., -1:]
    indices = torch.searchsorted(cumulative, thresholds.contiguous(), right=True)
    return indices.clamp(max=weights.shape[-1] - 1)


def resample_multinomial(weights: Tensor, count: int) -> Tensor:
    """Multinomial resampling: `count` independent draws."""
    levels = torch.rand(*weights.shape[:-1], count, dtype=weights.dtype, device=weights.device)
    return invert_cdf(weights, levels)


def resample_systematic(weights: Tensor, count: int, offset: float | None = None) -> Tensor:
    """Systematic resampling: `count` evenly spaced levels with one `offset` in [0, 1), which is random by default.

    Each index is drawn within one of its expected number of times. The indices are sorted.
    """
    shape = (*weights.shape[:-1], 1)
    if offset is None:
        offsets = torch.rand(shape, device=weights.device)
    else:
        offsets = torch.full(shape, offset, device=weights.device)
    levels = (offsets + torch.arange(count, device=weights.device)) / count
    return invert_cdf(weights, levels)
