"""Running a program over a padded batch of tasks, at any number of positions for each."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Points
from .execution import Execution
from .program import LogDensities, Program
from .target import fill_missing


class _Group(NamedTuple):
    """Tasks that share one vmap call. x is `[tasks, rows, x_dim]` in the program's order."""

    task_index: Tensor
    x: Tensor
    #: The batch's point that each row holds, and whether it holds one: `[tasks, rows]`.
    point_index: Tensor
    mask: Tensor


class TaskGroups:
    """A batch's x `[tasks, points, x_dim]` and mask, as the program takes them.

    Padding is masked where that changes no other point's density. Otherwise tasks are grouped by size.
    Positions are `[count, tasks, size]`, and y is `[count, tasks, points, y_dim]` with NaN where it is missing.
    """

    def __init__(self, program: Program, x: Tensor, mask: Tensor) -> None:
        self.program = program
        self.num_tasks, self.num_points = mask.shape
        point_index = torch.arange(self.num_points, dtype=torch.float64, device="cpu").expand(self.num_tasks, -1)
        points, _ = program.arrange(Points(x, point_index[..., None], mask))
        task_index = torch.arange(self.num_tasks, device="cpu")
        whole = _Group(task_index, points.x, points.y[..., 0].long(), points.mask)
        self.is_on_design = program.is_on_design(points) and bool(
            program.structure.terms_per_point or points.mask.all()
        )
        if self.is_on_design:
            self.groups = [whole]
            return
        counts = points.mask.sum(1)
        lengths = counts.max().expand_as(counts) if program.structure.is_pointwise else counts
        self.groups = [self._select(whole, lengths == length, length) for length in lengths.unique().tolist()]

    def sample_prior(self, position: Tensor, given: Collection[str]) -> Tensor:
        parts = [self.program.sample_prior(x, flat_position, given) for _, flat_position, x in self._iterate(position)]
        return self._join(parts, len(position))

    def compute_log_densities(self, position: Tensor, y: Tensor | None) -> LogDensities:
        """Each is `[count, tasks, ...]`. Without y, the log-likelihood is zero."""
        parts = []
        for group, flat_position, x in self._iterate(position):
            if y is None:
                until = self.program.structure.by_name
                log_priors = self.program.apply(Execution.compute_log_priors, flat_position, x, until=until)
                parts.append(LogDensities(log_priors, torch.zeros_like(log_priors[:, 0])))
            else:
                parts.append(self.program.compute_log_densities(flat_position, x, *self._gather(group, x, y)))
        return LogDensities(*(self._join(list(column), len(position)) for column in zip(*parts, strict=True)))

    def map_points(self, function: Callable[[Execution], Tensor], position: Tensor, y: Tensor | None = None) -> Tensor:
        """`function`'s values `[rows, ...]` for each run, at the batch's points: `[count, tasks, points, ...]`."""
        count = len(position)
        parts = []
        for group, flat_position, x in self._iterate(position):
            filled_y = None if y is None else self._gather(group, x, y)[0]
            values = self.program.apply(function, flat_position, x, filled_y)
            # Rows without a point are written to one further point, which is dropped.
            point_index = group.point_index.where(group.mask, self.num_points).repeat(count, 1)
            run_index = torch.arange(len(values), device="cpu")[:, None].expand_as(point_index)
            scattered = values.new_zeros(len(values), self.num_points + 1, *values.shape[2:])
            parts.append(scattered.index_put((run_index, point_index), values)[:, :-1])
        return self._join(parts, count)

    def _select(self, whole: _Group, is_member: Tensor, length: int) -> _Group:
        trial_x = self.program.get_trial_x(0)
        task_index = whole.task_index[is_member]
        if not length:  # The program needs a point to run at. Nothing is observed there.
            mask = torch.zeros(len(task_index), len(trial_x), dtype=torch.bool, device="cpu")
            return _Group(task_index, trial_x.expand(len(task_index), -1, -1), mask.long(), mask)
        x, point_index, mask = (values[is_member, :length] for values in whole[1:])
        return _Group(task_index, x.where(mask[..., None], trial_x[0]), point_index, mask)

    def _iterate(self, position: Tensor) -> Iterator[tuple[_Group, Tensor, Tensor]]:
        """Each group, with its positions and x flattened over `[count, tasks]`."""
        for group in self.groups:
            x = group.x[:1] if self.is_on_design else group.x
            flat_position = position.cpu()[:, group.task_index].flatten(0, 1)
            x = x.expand(len(flat_position), -1, -1) if len(x) == 1 else x.repeat(len(position), 1, 1)
            yield group, flat_position, x

    def _gather(self, group: _Group, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
        count = len(x) // len(group.task_index)
        y = torch.nn.functional.pad(y.cpu(), (0, 0, 0, 1))[:, group.task_index[:, None], group.point_index]
        y = y.expand(count, -1, -1, -1).flatten(0, 1)
        mask = group.mask.repeat(count, 1) & ~y.isnan().all(-1)
        return fill_missing(self.program, Points(x, y.where(mask[..., None], math.nan), mask))

    def _join(self, parts: list[Tensor], count: int) -> Tensor:
        joined = torch.cat([part.unflatten(0, (count, -1)) for part in parts], dim=1)
        return joined[:, torch.cat([group.task_index for group in self.groups]).argsort()]
