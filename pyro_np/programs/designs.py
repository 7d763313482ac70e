"""Designs: where a program's inputs x come from, and the order in which the program expects its points."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import Array, Points, as_tensor

type Range = Sequence[float] | Sequence[Sequence[float]]

#: x is float32, like a program's own constants, unless that would round it by more than this fraction of its range.
MAX_RELATIVE_ROUNDING = 1e-4
#: A point is on a fixed design's row if they differ by at most this many roundings.
MATCH_ROUNDINGS = 4
#: Draws of a design function, from which its sizes and its order are found.
NUM_TRIAL_DESIGNS = 32


class Design:
    """A distribution over x `[points, x_dim]`. Randomness is torch's global generator."""

    x_dim: int
    dtype: torch.dtype
    #: The fewest and most points of a draw, if the design decides them.
    sizes: tuple[int, int] | None = None
    #: Whether the program gets its points sorted by the first input.
    is_sorted = True
    #: Whether `arrange` restores the order of points that were shuffled.
    allows_shuffling = True

    def sample(self, num_points: int) -> Tensor:
        """One draw. `num_points` applies only to a design without `sizes`."""
        raise NotImplementedError

    def sample_groups(self, count: int, num_points: int) -> list[Tensor]:
        """`count` draws, stacked by size: each group is `[tasks, points, x_dim]`."""
        groups: dict[int, list[Tensor]] = {}
        for _ in range(count):
            x = self.sample(num_points)
            groups.setdefault(len(x), []).append(x)
        return [torch.stack(group) for group in groups.values()]

    def arrange(self, points: Points) -> tuple[Points, Tensor]:
        """The points in the program's order with masked ones last, and each one's new index `[tasks, points]`."""
        keys = points.x[..., 0] if self.is_sorted else torch.zeros_like(points.x[..., 0])
        order = keys.where(points.mask, torch.inf).argsort(dim=1, stable=True)
        x, y = (values.take_along_dim(order[..., None], dim=1) for values in (points.x, points.y))
        return Points(x.to(self.dtype), y, points.mask.gather(1, order)), order.argsort(1)


class UniformDesign(Design):
    """Inputs that are independent and uniform on `x_range`."""

    def __init__(self, x_range: Range, x_dim: int | None) -> None:
        bounds = np.array(x_range, float)
        has_valid_shape = bounds.shape in ((2,), (x_dim or len(bounds), 2)) if bounds.ndim else False
        if not has_valid_shape or not np.isfinite(bounds).all() or not (np.diff(bounds) > 0).all():
            raise ValueError(f"x_range is {x_range}; expected finite (low, high), or one such pair for each input")
        self.x_dim = x_dim or (1 if bounds.ndim == 1 else len(bounds))
        corners = torch.from_numpy(bounds).expand(self.x_dim, 2).T
        self.dtype = _select_dtype(corners)
        self.low, self.high = corners.to(self.dtype)

    def sample(self, num_points: int) -> Tensor:
        return self.sample_groups(1, num_points)[0][0]

    def sample_groups(self, count: int, num_points: int) -> list[Tensor]:
        x = self.low.lerp(self.high, torch.rand(count, num_points, self.x_dim, dtype=self.dtype))
        return [x.take_along_dim(x[..., :1].argsort(1), dim=1)]


class FixedDesign(Design):
    """The same x in every task, in the order given."""

    def __init__(self, x: Array) -> None:
        self.x = _as_design("x", x)
        self.dtype = self.x.dtype
        self.x_dim = self.x.shape[1]
        self.sizes = (len(self.x), len(self.x))
        self.is_sorted = _is_sorted(self.x)
        #: How many earlier rows equal each row.
        self.repeat_index = (self.x[:, None] == self.x).all(-1).tril(-1).sum(1)
        self.allows_shuffling = not self.repeat_index.any()

    def sample(self, num_points: int) -> Tensor:
        return self.x

    def sample_groups(self, count: int, num_points: int) -> list[Tensor]:
        return [self.x.expand(count, -1, -1)]

    def is_in_order(self, points: Points) -> bool:
        """Whether each unmasked point is the row of the design with the same index."""
        return points.x.shape[1] == len(self.x) and bool(self._match_rows(points.x)[points.mask].all())

    def place(self, points: Points) -> tuple[Points, Tensor] | None:
        """The points on the design's rows, with the other rows masked, and each point's row. None if one has no row.

        Points with equal x fill the design's equal rows in order.
        """
        num_tasks = len(points.x)
        num_rows = len(self.x)
        design = self.x.expand(num_tasks, -1, -1)
        if self.is_in_order(points):
            return Points(design, points.y, points.mask), torch.arange(num_rows).expand(num_tasks, -1)
        is_equal = self._match_rows(points.x[:, :, None]) & points.mask[..., None]
        is_match = is_equal & (is_equal.cumsum(1) - 1 == self.repeat_index)
        if (points.mask & ~is_match.any(2)).any():
            return None
        row_index = (is_match * torch.arange(num_rows)).amax(2)
        task_index = torch.arange(num_tasks)[:, None].expand_as(row_index)
        filled = (task_index[points.mask], row_index[points.mask])
        y = points.y.new_zeros(num_tasks, num_rows, points.y.shape[2]).index_put(filled, points.y[points.mask])
        mask = torch.zeros(num_tasks, num_rows, dtype=torch.bool).index_put(filled, torch.tensor(True))
        return Points(design, y, mask), row_index

    def _match_rows(self, x: Tensor) -> Tensor:
        """Where x, broadcast against the design, equals it up to rounding."""
        tolerance = MATCH_ROUNDINGS * torch.finfo(self.dtype).eps * self.x.abs().amax(0)
        return ((x - self.x).abs() <= tolerance).all(-1)


class SampledDesign(Design):
    """Draws of a user's function. The program gets points sorted if the function's are, and else in the order given."""

    def __init__(self, function: Callable[[torch.Generator], Array]) -> None:
        self.function = function
        trials = [self._call() for _ in range(NUM_TRIAL_DESIGNS)]
        self.dtype = max((x.dtype for x in trials), key=lambda dtype: dtype.itemsize)
        self.x_dim = trials[0].shape[1]
        self.sizes = (min(map(len, trials)), max(map(len, trials)))
        self.is_sorted = all(map(_is_sorted, trials))
        self.allows_shuffling = self.is_sorted

    def sample(self, num_points: int) -> Tensor:
        x = self._call()
        if x.shape[1] != self.x_dim:
            raise ValueError(f"the function x returned shape {tuple(x.shape)}; expected [points, {self.x_dim}]")
        return x.to(self.dtype)

    def _call(self) -> Tensor:
        return _as_design("what the function x returned", self.function(torch.default_generator))


def _as_design(name: str, array: Any) -> Tensor:
    x = as_tensor(name, array).detach().cpu()
    x = x[:, None] if x.dim() == 1 else x
    if x.dim() != 2 or not x.numel() or not x.isfinite().all():
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected finite values [points, x_dim]")
    if isinstance(array, Tensor) and x.is_floating_point():
        return x.clone()
    return x.to(_select_dtype(x.double()))


def _select_dtype(x: Tensor) -> torch.dtype:
    width = x.amax(0) - x.amin(0)
    rounding = torch.finfo(torch.float32).eps * x.abs().amax(0)
    if ((rounding > MAX_RELATIVE_ROUNDING * width) & (width > 0)).any():
        return torch.float64
    return torch.get_default_dtype()


def _is_sorted(x: Tensor) -> bool:
    return bool((x[:, 0].diff() >= 0).all())
