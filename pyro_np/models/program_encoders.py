"""From a data set to a vector: `ProgramNP`'s scaling and its two encoders."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import modes
from ..nn import MLP, Observations

#: A value's robust scale is this quantile of its distance from the median: the standard deviation, for a Gaussian.
SCALE_QUANTILE = 0.68
#: Outputs are resolved on a logarithmic scale down to this quantile of their nonzero magnitudes.
SMALL_QUANTILE = 0.02
#: The features of one output: one that is linear around its median, and one that is logarithmic in its magnitude.
FEATURES_PER_OUTPUT = 2
NUM_BLOCKS = 3
POINT_WIDTH = 64
NUM_FREQUENCIES = 16
#: With one input, frequencies are multiples of this: half a cycle over a standardized uniform range.
BASE_FREQUENCY = math.pi / math.sqrt(12)
#: Keeps the logarithm of the distance between two equal inputs finite, in standardized units.
MIN_GAP = 1e-4


class Float64Buffers(nn.Module):
    """A module whose buffers keep their dtype whatever it is cast to."""

    def _apply(self, fn, recurse: bool = True) -> Self:  # type: ignore[no-untyped-def]
        return super()._apply(lambda buffer: buffer.to(fn(buffer).device), recurse)


def compute_robust_scaling(values: Tensor) -> tuple[Tensor, Tensor]:
    """The median and a positive scale along the first axis, ignoring NaN."""
    median = values.nanmedian(0).values.nan_to_num(0)
    distances = (values - median).abs()
    scale = distances.nanquantile(SCALE_QUANTILE, dim=0)
    scale = scale.where(scale > 0, distances.nanmean(0))
    return median, scale.where(scale > 0, 1)


class OutputScaling(Float64Buffers):
    """Standardized features `[..., rows, 2 * y_dim]` of y, which resolve both small values and heavy tails.

    Each feature is asinh((y - center) / width). Each row of a fixed design has its own constants.
    """

    center: Tensor
    width: Tensor
    mean: Tensor
    stddev: Tensor

    def __init__(self, num_rows: int, y_dim: int) -> None:
        super().__init__()
        for name, value in ("center", 0.0), ("width", 1.0), ("mean", 0.0), ("stddev", 1.0):
            self.register_buffer(name, torch.full((num_rows, FEATURES_PER_OUTPUT * y_dim), value, dtype=torch.float64))

    def initialize_from_data(self, y: Tensor) -> None:
        """From draws `[count, rows, y_dim]` with NaN where missing."""
        y = y.to(self.center)
        median, scale = compute_robust_scaling(y)
        small = y.abs().where(y != 0, math.nan).nanquantile(SMALL_QUANTILE, dim=0).nan_to_num(1)
        self.center.copy_(torch.cat([median, torch.zeros_like(median)], dim=-1))
        self.width.copy_(torch.cat([scale, small], dim=-1))
        features = self._compress(y)
        self.mean.copy_(features.nanmean(0).nan_to_num(0))
        stddev = (features - self.mean).square().nanmean(0).sqrt()
        self.stddev.copy_(stddev.where(stddev > torch.finfo(torch.float32).eps, 1))

    def forward(self, y: Tensor) -> Tensor:
        return (self._compress(y) - self.mean) / self.stddev

    def _compress(self, y: Tensor) -> Tensor:
        scaled = (torch.cat([y, y], dim=-1) - self.center) / self.width
        # asinh, by operators that are vectorized on a CPU.
        return (scaled.abs() + scaled.hypot(torch.ones_like(self.width))).log().copysign(scaled)


class ResidualHead(nn.Module):
    """A linear layer, pre-normalized residual blocks, and a linear layer `last` unless `outputs` is None."""

    def __init__(self, inputs: int, width: int, outputs: int | None) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(NUM_BLOCKS)
        )
        self.last = nn.Identity() if outputs is None else nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)


class DesignEncoder(nn.Module):
    """For a fixed design: a residual network on the features of all rows, and on which of them are observed."""

    def __init__(self, num_rows: int, y_dim: int, width: int, outputs: int | None = None) -> None:
        super().__init__()
        self.head = ResidualHead(num_rows * (FEATURES_PER_OUTPUT * y_dim + 1), width, outputs)

    def forward(self, points: Observations, grid: None = None) -> Tensor:
        is_missing = (~points.mask[..., None]).to(points.y)
        return self.head(torch.cat([points.y, is_missing], dim=-1).flatten(1))[:, None]


class SetEncoder(nn.Module):
    """For random inputs: the mean of each point's features, as in "Deep Sets", and then a residual network.

    A point's features are Fourier features of x, their products with y, which pool to its periodogram, and the steps
    from the previous point, which describe rough and Markov processes. Points come sorted, with masked ones last.
    """

    frequencies: Tensor

    def __init__(self, x_dim: int, y_dim: int, width: int, outputs: int | None = None) -> None:
        super().__init__()
        magnitudes = BASE_FREQUENCY * torch.arange(1, NUM_FREQUENCIES + 1) / x_dim
        directions = F.normalize(torch.randn(x_dim, NUM_FREQUENCIES), dim=0)
        self.register_buffer("frequencies", directions * magnitudes)
        self.y_dim = y_dim
        x_features = x_dim + 2 * NUM_FREQUENCIES
        step_features = 2 + 3 * FEATURES_PER_OUTPUT * y_dim
        self.point_network = MLP(x_features + FEATURES_PER_OUTPUT * y_dim + step_features, POINT_WIDTH, 2 * POINT_WIDTH)
        pooled_features = 2 * POINT_WIDTH + x_features * (1 + y_dim)
        self.head = ResidualHead(2 * pooled_features + 2, width, outputs)

    def forward(self, points: Observations, grid: None = None) -> Tensor:
        task_index, point_index = _list_points(points.mask)
        x = points.x[task_index, point_index]
        y = points.y[task_index, point_index]
        phases = x @ self.frequencies
        x_features = torch.cat([x, phases.sin(), phases.cos()], dim=1)

        has_previous = (point_index > 0)[:, None].to(x)
        gap = (x - x.roll(1, 0)).norm(dim=1, keepdim=True) + MIN_GAP
        step = y - y.roll(1, 0)
        # A diffusion's steps scale with the root of the gap.
        step_features = [
            torch.ones_like(gap),
            gap.log() / 2,
            step,
            (step.abs() + gap.sqrt() / 10).log(),
            step * y.sign(),
        ]
        learned = self.point_network(torch.cat([x_features, y, torch.cat(step_features, dim=1) * has_previous], dim=1))
        products = (x_features[:, :, None] * y[:, None, : self.y_dim]).flatten(1)
        features = torch.cat([learned.relu(), x_features, products], dim=1)
        if modes.batch_validated.get():
            features = features * points.mask.reshape(-1, 1)

        count = points.mask.sum(1, keepdim=True).to(x)
        mean = features.new_zeros(len(count), features.shape[1]).index_add(0, task_index, features) / count.clamp(min=1)
        log_count = count.log1p() / 2
        return self.head(torch.cat([mean, mean * log_count, log_count, count.clamp(min=1).rsqrt()], dim=1))[:, None]


def _list_points(mask: Tensor) -> tuple[Tensor, ...]:
    """The task and point indices of the unmasked points. A traced step, whose shapes are static, lists all points."""
    if not modes.batch_validated.get():
        return mask.nonzero(as_tuple=True)
    index = torch.arange(mask.numel(), device=mask.device)
    return index // mask.shape[1], index % mask.shape[1]
