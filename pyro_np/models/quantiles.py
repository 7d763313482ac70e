"""Quantiles of a mixture, by bisection on its cumulative distribution function."""

from collections.abc import Callable

import torch
from torch import Tensor

#: One wide component can make the initial bracket vastly wider than the mixture, so this far exceeds 53 bits.
_MAX_BISECTIONS = 200
#: Bisection stops once the bracket holds this fraction of the probability `level`.
_RELATIVE_TOLERANCE = 1e-10
#: Each Newton step makes one more order of the derivatives correct.
_NUM_NEWTON_STEPS = 2


@torch.no_grad()
def bisect_quantile(cdf: Callable[[Tensor], Tensor], level: float, low: Tensor, high: Tensor, discrete: bool) -> Tensor:
    """The smallest y between `low` and `high` at which `cdf` reaches `level`."""
    if discrete:
        low = low.floor() - 1
        high = high.ceil()
    low_probability = torch.zeros_like(low)
    high_probability = torch.ones_like(high)
    tolerance = level * max(_RELATIVE_TOLERANCE, torch.finfo(high.dtype).eps)
    for _ in range(_MAX_BISECTIONS):
        middle = ((low + high + 1) / 2).floor() if discrete else (low + high) / 2
        unresolved = (low < middle) & (middle < high) & (discrete | (high_probability - low_probability > tolerance))
        if not unresolved.any():
            break
        probability = cdf(middle)
        is_below = probability < level
        low = middle.where(is_below, low)
        high = high.where(is_below, middle)
        low_probability = probability.where(is_below, low_probability)
        high_probability = high_probability.where(is_below, probability)
    return high


def attach_implicit_gradient(root: Tensor, cdf: Callable[[Tensor], Tensor], pdf: Callable[[Tensor], Tensor]) -> Tensor:
    """Newton steps from the root keep its value, and give it the derivatives of the implicit function theorem."""
    for _ in range(_NUM_NEWTON_STEPS):
        probability = cdf(root)
        density = pdf(root)
        root = root - (probability - probability.detach()) / density.clamp(min=torch.finfo(density.dtype).tiny ** 0.5)
    return root
