"""Set convolutions with a cubic B-spline kernel: from points to a regular grid, and interpolation back to points."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import modes
from .features import Observations
from .shortcuts import enable_all_derivatives

#: The most cells in a batch's grids. At 64 channels that is 1 GiB for each layer's activations.
MAX_CELLS = 2**22
#: The channels that `Grid.apply_set_convolution` returns for each output.
SET_CONVOLUTION_CHANNELS = 3
# A cubic B-spline at position p is nonzero on the cells from floor(p) - 1 up to, but excluding, floor(p) + 3.
_SUPPORT_START = -1
_SUPPORT_STOP = 3
# Grid sizes are rounded up to these multiples, because convolution kernels are compiled for each shape.
_SIZE_MULTIPLE_1D = 16
_SIZE_MULTIPLE_2D = 4
#: The `context_end` of an empty context. It precedes cell 0 by more than one cell, so its window is zero.
_EMPTY_CONTEXT_END = -2
#: Added to the density in the local mean's denominator, so that the mean goes to zero in empty cells.
_DENSITY_EPSILON = 0.01
#: How far, in cells, rounding may move a point of an `exact` grid from its cell.
_ON_GRID_TOLERANCE = 0.01


@dataclass(frozen=True)
class Grid:
    """One grid per task, padded to a common `shape`.

    Cell k lies at `anchor + k * spacing`. The anchor is the minimum corner of the context's bounding box, so the grid
    is translation equivariant, and further targets only add cells. `start`, `size` and `context_end` are
    `[tasks, x_dim]`, in cells. With `exact`, every point lies on a cell, as pixels do.
    """

    anchor: Tensor
    spacing: float
    exact: bool
    start: Tensor
    size: Tensor
    context_end: Tensor
    shape: tuple[int, ...]

    @classmethod
    def from_points(
        cls, context: Observations, x: Tensor, mask: Tensor, spacing: float, exact: bool, radius: int
    ) -> Grid:
        """The grid that covers the kernel's support around the context and the targets `x`.

        It raises if the batch would exceed `MAX_CELLS` once padded by `radius`, that of the CNNs' receptive field.
        """
        context_min, context_max = _compute_bounding_box(context.x.detach(), context.mask)
        target_min, target_max = _compute_bounding_box(x.detach(), mask)
        anchor = context_min.nan_to_num(posinf=0)
        min_position = ((target_min.minimum(context_min) - anchor) / spacing).nan_to_num(posinf=0)
        max_position = ((target_max.maximum(context_max) - anchor) / spacing).nan_to_num(neginf=0)
        if exact:
            start = min_position.round()
            stop = max_position.round() + 1
        else:
            start = min_position.floor() + _SUPPORT_START
            stop = max_position.floor() + _SUPPORT_STOP
        multiple = _SIZE_MULTIPLE_1D if x.shape[-1] == 1 else _SIZE_MULTIPLE_2D
        size = ((stop - start) / multiple).ceil() * multiple
        shape = modes.grid_shape.get() or size.amax(0).tolist()
        cell_count = len(x) * math.prod(length + 2 * radius for length in shape)
        if not cell_count <= MAX_CELLS:
            raise ValueError(
                f"{len(x)} task(s) spanning {max(shape) * spacing:.3g} in scaled x need {cell_count:.3g} grid cells "
                f"at spacing {spacing:.3g}; expected at most {MAX_CELLS}. Use fewer tasks at once or a wider spacing"
            )
        context_end = ((context_max - anchor) / spacing).nan_to_num(neginf=_EMPTY_CONTEXT_END)
        return cls(anchor, spacing, exact, start.long(), size.long(), context_end, tuple(map(int, shape)))

    def pad(self, margin: int) -> Grid:
        """The grid with `margin` more cells at each edge. A negative `margin` crops."""
        shape = tuple(length + 2 * margin for length in self.shape)
        return replace(self, start=self.start - margin, size=self.size + 2 * margin, shape=shape)

    def cells(self) -> Tensor:
        """Each cell's integer coordinates k: `[tasks, *shape, x_dim]`."""
        axes = [torch.arange(length, device=self.start.device) for length in self.shape]
        offsets = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1)
        return offsets + self._unsqueeze_cell_axes(self.start)

    def mask(self) -> Tensor:
        """False on the cells that only pad a task's grid to the common shape: `[tasks, *shape]`."""
        return (self.cells() < self._unsqueeze_cell_axes(self.start + self.size)).all(-1)

    def compute_context_window(self) -> Tensor:
        """Weights `[tasks, *shape]` that average over the context's bounding box. Zero for an empty context."""
        cells = self.cells()
        # The last cell has a fractional weight, so that rounding in x cannot move the window by a whole cell.
        overlap = (self._unsqueeze_cell_axes(self.context_end) + 1 - cells).clamp(0, 1)
        weights = (overlap * (cells >= 0)).prod(-1)
        cell_axes = tuple(range(1, weights.dim()))
        return weights / weights.sum(cell_axes, keepdim=True).clamp(min=1)

    def apply_set_convolution(self, points: Observations) -> Tensor:
        """The set convolution of `points`: `[tasks, *shape, 3 y_dim]`.

        The channels are log(1 + density), and the kernel-weighted sum of y divided by 1 + density (a shrunk mean) and
        by the density (the Nadaraya-Watson mean). The cost is linear in the number of points.
        """
        cell_index, weights = self.build_stencil(points.x, points.mask)
        num_tasks = len(cell_index)
        values = torch.cat([points.observed.to(points.y.dtype), points.y], dim=-1)
        contributions = weights[..., None] * values[:, :, None]
        sums = values.new_zeros(num_tasks * math.prod(self.shape), values.shape[-1])
        sums = sums.index_add(0, cell_index.flatten(), contributions.flatten(0, 2))
        density, y_sum = sums.view(num_tasks, *self.shape, -1).chunk(2, dim=-1)
        return torch.cat([density.log1p(), y_sum / (density + 1), y_sum / (density + _DENSITY_EPSILON)], dim=-1)

    def build_stencil(self, x: Tensor, mask: Tensor) -> Stencil:
        """The cells around each point, and their tensor-product cubic B-spline weights. An `exact` grid has one tap."""
        position = (x - self.anchor[:, None]) / self.spacing - self.start[:, None]
        # Masked points get zero weight, and the first position whose support is inside the grid.
        position = position.where(mask[..., None], -_SUPPORT_START)
        if self.exact:
            neighbors = position.round()[..., None]
            if not modes.batch_validated.get() and ((position - neighbors[..., 0]).abs() > _ON_GRID_TOLERANCE).any():
                raise ValueError(f"x lies between cells; on_grid expects steps of {self.spacing:.6g}")
            taps = torch.ones_like(neighbors)
        else:
            offsets = torch.arange(_SUPPORT_START, _SUPPORT_STOP, device=x.device)
            neighbors = position.detach().floor()[..., None] + offsets
            taps = _evaluate_cubic_bspline((position[..., None] - neighbors).abs())
        # Accumulate the row-major index into `[tasks, *shape]`, and the product of the weights, one axis at a time.
        cell_index = torch.arange(len(x), device=x.device)[:, None, None]
        weights = mask[..., None].to(x.dtype)
        for axis, length in enumerate(self.shape):
            axis_index = neighbors[:, :, axis, None].long().clamp(0, length - 1)
            cell_index = (cell_index[..., None] * length + axis_index).flatten(2)
            weights = (weights[..., None] * taps[:, :, axis, None]).flatten(2)
        return Stencil(cell_index, weights)

    def _unsqueeze_cell_axes(self, per_task: Tensor) -> Tensor:
        """Reshape `[tasks, x_dim]` so that it broadcasts against `cells()`."""
        return per_task.view(len(per_task), *[1] * len(self.shape), -1)


class Stencil(NamedTuple):
    """A sparse interpolation matrix: flat cell indices and their weights, each `[tasks, points, taps]`."""

    cells: Tensor
    weights: Tensor

    def interpolate(self, field: Tensor) -> Tensor:
        """Interpolate `[samples, tasks, *shape, channels]` to `[samples, tasks, points, channels]`."""
        num_samples = len(field)
        num_channels = field.shape[-1]
        table = field.reshape(num_samples, -1, num_channels)
        sample_offsets = torch.arange(num_samples, device=field.device).view(-1, 1, 1, 1) * table.shape[1]
        cell_index = self.cells + sample_offsets
        bags = cell_index.flatten(0, 2)
        bag_weights = self.weights.expand(num_samples, -1, -1, -1).flatten(0, 2)

        def sum_fused(rows: Tensor, weights: Tensor) -> Tensor:
            return F.embedding_bag(bags, rows, per_sample_weights=weights, mode="sum")

        def sum_eagerly(rows: Tensor, weights: Tensor) -> Tensor:
            return (rows[bags] * weights[..., None]).sum(1)

        values = enable_all_derivatives(sum_fused, sum_eagerly, table.flatten(0, 1), bag_weights)
        return values.view(*cell_index.shape[:3], num_channels)


def _evaluate_cubic_bspline(distance: Tensor) -> Tensor:
    """The cardinal cubic B-spline at a nonnegative `distance`, in its truncated power form."""
    return ((2 - distance).relu() ** 3 - 4 * (1 - distance).relu() ** 3) / 6


def _compute_bounding_box(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The minimum and maximum unmasked x of each task, `[tasks, x_dim]`: inf and -inf where there is none."""

    def compute_minimum(values: Tensor) -> Tensor:
        unmasked = values.where(mask[..., None], math.inf)
        # One point of padding, because `amin` raises on an empty axis.
        return F.pad(unmasked, (0, 0, 0, 1), value=math.inf).amin(1)

    return compute_minimum(x), -compute_minimum(-x)
