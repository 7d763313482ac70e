"""Input features of points: Fourier features of x, and their products with y."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

#: Multiples of this fraction of a half turn cover the plane's directions more evenly than random angles do.
_GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2


class Observations(NamedTuple):
    """Points in a network's units and dtype, with zeros for whatever is missing.

    `x`: `[tasks, points, x_dim]`; `y` and the boolean `observed`: `[tasks, points, y_dim]`;
    `mask`: `[tasks, points]`.
    """

    x: Tensor
    y: Tensor
    observed: Tensor
    mask: Tensor


def sine_features(phases: Tensor) -> Tensor:
    """The Fourier features `[sin(phases), cos(phases)]`: `[..., n] -> [..., 2 n]`."""
    return torch.cat([phases.sin(), phases.cos()], dim=-1)


class Fourier(nn.Module):
    """Fixed Fourier features `[x, sin(x W), cos(x W)]`: `[..., x_dim] -> [..., size]`.

    The columns of W are `count` frequency vectors, whose norms are angular frequencies spaced geometrically over
    `band`. Their directions follow the golden-ratio sequence for `x_dim=2`, and are uniformly random otherwise.
    """

    #: W, `[x_dim, count]`.
    directions: Tensor

    def __init__(self, x_dim: int, count: int, band: tuple[float, float]) -> None:
        super().__init__()
        frequencies = torch.logspace(math.log10(band[0]), math.log10(band[1]), count)
        if x_dim == 2:
            angles = torch.arange(count) * math.pi * _GOLDEN_FRACTION
            unit_vectors = torch.stack([angles.cos(), angles.sin()])
        else:
            unit_vectors = nn.functional.normalize(torch.randn(x_dim, count), dim=0)
        self.register_buffer("directions", unit_vectors * frequencies)
        self.count = count
        self.size = x_dim + 2 * count

    def forward(self, x: Tensor) -> Tensor:
        if not self.count:
            return x
        return torch.cat([x, sine_features(x @ self.directions)], dim=-1)


class PointFeatures(nn.Module):
    """An encoder's input for each observed point: `Observations -> [tasks, points, size]`.

    It concatenates the Fourier features of x, y, an indicator of missing outputs, and the outer product of y with the
    Fourier features. Mean pooling turns that product into empirical Fourier coefficients, which an MLP learns slowly.

    `contrast` is a gain on y. With it, y is also centred within each task before the outer product: at random x, a
    nonzero mean adds only variance to the coefficients.
    """

    def __init__(self, fourier: Fourier, y_dim: int, contrast: float | None = None) -> None:
        super().__init__()
        if contrast is not None and not 0 < contrast < math.inf:
            raise ValueError(f"contrast is {contrast}; expected a positive number, or None")
        self.fourier = fourier
        self.contrast = contrast
        num_products = y_dim * fourier.size if fourier.count else 0
        self.size = fourier.size + 2 * y_dim + num_products

    def forward(self, points: Observations) -> Tensor:
        x_features = self.fourier(points.x)
        y = points.y * (self.contrast or 1)
        is_missing = (~points.observed).to(x_features.dtype)
        features = [x_features, y, is_missing]
        if self.contrast:
            num_observed = points.observed.sum(1, keepdim=True).clamp(min=1)
            y = y - points.observed * y.sum(1, keepdim=True) / num_observed
        if self.fourier.count:
            outer_product = y[..., None] * x_features[..., None, :]
            features.append(outer_product.flatten(-2))
        return torch.cat(features, dim=-1)
