"""Standardization: the affine maps from the user's units to a network's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Points
from ..nn import Grid, Observations

#: A column is constant if its standard deviation is below this fraction of its mean: float64 rounding error.
_CONSTANT_TOLERANCE = 1e-14


class ScaledBatch(NamedTuple):
    """A batch in a network's units, without `y_target`. Only convolutional networks have a grid."""

    context: Observations
    x_target: Tensor
    target_mask: Tensor
    grid: Grid | None


class Scaling(nn.Module):
    """The shift and scale of x and y. They stay float64 whatever the network is cast to."""

    x_shift: Tensor
    x_scale: Tensor
    y_shift: Tensor
    y_scale: Tensor

    def __init__(self, x_dim: int, y_dim: int) -> None:
        super().__init__()
        for name, size in (("x", x_dim), ("y", y_dim)):
            self.register_buffer(f"{name}_shift", torch.zeros(size, dtype=torch.float64))
            self.register_buffer(f"{name}_scale", torch.ones(size, dtype=torch.float64))

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        """Set the mean and standard deviation of `[rows, features]` samples, ignoring NaN. Constants keep scale 1."""
        for values, shift, scale in ((x, self.x_shift, self.x_scale), (y, self.y_shift, self.y_scale)):
            values = values.double()
            mean = values.nanmean(0).nan_to_num()
            stddev = (values - mean).square().nanmean(0).sqrt()
            varies = stddev > _CONSTANT_TOLERANCE * mean.abs()
            shift.copy_(mean)
            scale.copy_(stddev.where(varies, 1))

    def inputs(self, x: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """Standardize `x` in float64, cast it to `dtype`, and zero the masked points."""
        standardized = (x - self.x_shift) / self.x_scale
        return standardized.to(dtype).where(mask[..., None], 0)

    def forward(self, points: Points, dtype: torch.dtype) -> Observations:
        """Standardize x and y, and zero the missing outputs."""
        observed = points.observed
        x = self.inputs(points.x, points.mask, dtype)
        y = (points.y - self.y_shift) / self.y_scale
        return Observations(x, y.to(dtype).where(observed, 0), observed, points.mask)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Scaling:
        """Apply only the device change of `Module.to` and its relatives, so that the buffers stay float64."""
        return super()._apply(lambda buffer: buffer.to(fn(buffer).device), recurse)
