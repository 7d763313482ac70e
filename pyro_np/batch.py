"""`Batch`, the data structure of tasks, and the validation of its shapes, masks and missing values."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Normal

from . import modes

type Array = Tensor | np.ndarray
type TaskIndex = slice | Tensor | list[int]

_CONTEXT_FIELDS = frozenset({"x_context", "y_context", "context_mask"})
_TARGET_FIELDS = frozenset({"x_target", "y_target", "target_mask", "target_in_context"})
#: The fields of a `Batch` whose second axis is its points.
POINT_FIELDS = _CONTEXT_FIELDS | _TARGET_FIELDS


class Points(NamedTuple):
    """`x`, `y`: `[tasks, points, features]`; `mask`: `[tasks, points]`.

    Masked points hold zeros. `y` is NaN only where a point lacks some of its outputs.
    """

    x: Tensor
    y: Tensor
    mask: Tensor

    @property
    def observed(self) -> Tensor:
        """The mask of observed outputs: boolean `[tasks, points, y_dim]`."""
        return self.mask[..., None] & ~self.y.isnan()

    def join(self, other: Points) -> Points:
        """Concatenate `other` along the points axis."""
        return Points(*(torch.cat(pair, dim=1) for pair in zip(self, other, strict=True)))

    def to(self, device: torch.device) -> Points:
        return Points(*(values.to(device) for values in self))

    def packed(self) -> Points:
        """Move each task's unmasked points to the front, and drop the padding that all tasks then share."""
        if self.mask.all():
            return self
        max_count = int(self.mask.sum(1).max())
        point_index = (~self.mask).argsort(dim=1, stable=True)[:, :max_count]
        return Points(*(_gather_points(values, point_index) for values in self))


class Process(Protocol):
    """The stochastic process that generated a batch, for sources whose exact posterior predictive is known."""

    @property
    def noise(self) -> Tensor: ...
    def __getitem__(self, tasks: TaskIndex) -> Process: ...
    def marginals(self, batch: Batch) -> Normal: ...
    def log_prob(self, batch: Batch) -> Tensor: ...


class Batch:
    """Tasks, each a context and new target points.

    Values are `[tasks, points, features]`, masks boolean `[tasks, points]`, as tensors or NumPy arrays.
    A masked point, or one whose y is all NaN, acts as if it were deleted: the batch stores it masked,
    with zeros. `process` is the generating process, for sources that know it.

    >>> pnp.Batch(torch.zeros(4, 3, 2), torch.zeros(4, 3, 1), torch.zeros(4, 5, 2))
    Batch(4 tasks, 3 context and 5 target points, x_dim=2, y_dim=1)
    """

    y_target: Tensor | None
    #: Which targets repeat a context point, `[tasks, points]`; None while all of them are new.
    target_in_context: Tensor | None = None
    #: A simulator's inferred sites in unconstrained space, `[tasks, size]`.
    sites: Tensor | None = None
    #: Whether the targets contain every context point, so that they alone are `get_all_points()`.
    _targets_hold_all_points = False

    def __init__(
        self,
        x_context: Array,
        y_context: Array,
        x_target: Array,
        y_target: Array | None = None,
        context_mask: Array | None = None,
        target_mask: Array | None = None,
        *,
        process: Process | None = None,
    ) -> None:
        x_context = _as_float_points("x_context", x_context)
        y_context = _as_float_points("y_context", y_context)
        x_target = _as_float_points("x_target", x_target)
        y_target = None if y_target is None else _as_float_points("y_target", y_target)
        _check_task_shapes(x_context, y_context, x_target, y_target)
        context = _mask_missing_points("context", x_context, y_context, context_mask)
        targets = _mask_missing_points("target", x_target, y_target, target_mask)
        self.x_context, self.y_context, self.context_mask = context
        self.x_target = targets.x
        self.target_mask = targets.mask
        self.y_target = None if y_target is None else targets.y
        self.process = process

    @property
    def num_tasks(self) -> int:
        return self.x_context.shape[0]

    @property
    def x_dim(self) -> int:
        return self.x_context.shape[2]

    @property
    def y_dim(self) -> int:
        return self.y_context.shape[2]

    @property
    def context(self) -> Points:
        return Points(self.x_context, self.y_context, self.context_mask)

    @property
    def targets(self) -> Points:
        if self.y_target is None:
            raise ValueError("this batch has no y_target; expected observed targets, which scores and guides read")
        return Points(self.x_target, self.y_target, self.target_mask)

    def including_context(self) -> Batch:
        """The paper's form, whose targets are the context followed by the new points. Idempotent."""
        if self.target_in_context is not None:
            return self
        return self._replace(
            x_target=torch.cat([self.x_context, self.x_target], dim=1),
            y_target=None if self.y_target is None else torch.cat([self.y_context, self.y_target], dim=1),
            target_mask=torch.cat([self.context_mask, self.target_mask], dim=1),
            target_in_context=torch.cat([self.context_mask, torch.zeros_like(self.target_mask)], dim=1),
            _targets_hold_all_points=True,
        )

    def get_all_points(self) -> Points:
        """Every observed point exactly once, whether or not the targets include the context."""
        if self.y_target is None:
            return self.context
        if self._targets_hold_all_points:
            return self.targets
        if self.target_in_context is None:
            return self.context.join(self.targets)
        return self.context.join(self.keep_targets(~self.target_in_context).targets)

    def mark_context_points(self) -> Tensor:
        """Which of `get_all_points()` are context points: boolean `[tasks, points]`."""
        if self.y_target is None:
            return self.context_mask
        if self._targets_hold_all_points and self.target_in_context is not None:
            return self.target_in_context
        return torch.cat([self.context_mask, torch.zeros_like(self.target_mask)], dim=1)

    def keep_targets(self, keep: Tensor) -> Batch:
        """The same batch, with the targets outside `keep` (`[tasks, points]`) masked."""
        mask = self.target_mask & keep
        return self._replace(
            x_target=self.x_target.where(mask[..., None], 0),
            y_target=None if self.y_target is None else self.y_target.where(mask[..., None], 0),
            target_mask=mask,
            _targets_hold_all_points=False,
        )

    def without_answers(self) -> Batch:
        """The same batch with no `y_target`, so that a model samples it."""
        return self._replace(y_target=None)

    def drop_targets(self) -> Batch:
        """The same batch with no targets."""
        return self._replace(
            x_target=self.x_target[:, :0],
            y_target=None,
            target_mask=self.target_mask[:, :0],
            target_in_context=None,
            process=None,
        )

    def with_targets_of(self, other: Batch) -> Batch:
        """A batch with this one's context and the targets of `other`."""
        if (other.num_tasks, other.x_dim) != (self.num_tasks, self.x_dim):
            raise ValueError(f"the targets are those of {other}; expected the num_tasks and x_dim of {self}")
        return other._replace(x_context=self.x_context, y_context=self.y_context, context_mask=self.context_mask)

    def packed(self, limit: int | None = None) -> Batch:
        """Drop the targets' shared padding. Of a task with more than `limit` targets, keep a uniform random subset."""
        max_count = int(self.target_mask.sum(1).max())
        kept_count = min(max_count, limit or max_count)
        if kept_count == self.target_mask.shape[1]:
            return self
        sort_keys = (~self.target_mask).float()
        if kept_count < max_count:
            # Jitter below 1 shuffles the unmasked points, and still sorts them before the masked ones.
            sort_keys = sort_keys + torch.rand_like(sort_keys) / 2
        point_index = sort_keys.argsort(dim=1, stable=True)[:, :kept_count]

        def gather_targets(name: str, values: Tensor) -> Tensor:
            return _gather_points(values, point_index) if name in _TARGET_FIELDS else values

        holds_all_points = self._targets_hold_all_points and kept_count == max_count
        return self._map_tensors(gather_targets)._replace(_targets_hold_all_points=holds_all_points)

    def pad(self, num_context: int, num_targets: int) -> Batch:
        """The same tasks, with masked points appended up to these sizes."""

        def pad_points(name: str, values: Tensor) -> Tensor:
            if name not in POINT_FIELDS:
                return values
            padding = (num_context if name in _CONTEXT_FIELDS else num_targets) - values.shape[1]
            if padding < 0:
                raise ValueError(f"cannot pad {self} to {num_context} and {num_targets}; expected no fewer points")
            feature_padding = (0, 0) if values.dim() == 3 else ()
            return torch.constant_pad_nd(values, (*feature_padding, 0, padding)) if padding else values

        return self._map_tensors(pad_points)

    def get_tensors(self) -> dict[str, Tensor]:
        """Every tensor field, by name."""
        return {name: values for name, values in vars(self).items() if isinstance(values, Tensor)}

    def with_tensors(self, tensors: dict[str, Tensor]) -> Batch:
        """A copy with these fields replaced, without validation: the inverse of `get_tensors`."""
        return self._replace(**tensors)

    def to(self, *args: Any, **kwargs: Any) -> Batch:
        """Move or cast the values as `Tensor.to` does. Masks stay boolean."""
        is_on_device = args == (self.x_context.device,) and args == (self.x_target.device,)
        if is_on_device and not kwargs:
            return self
        device = self.x_context[:0].to(*args, **kwargs).device

        def convert(name: str, values: Tensor) -> Tensor:
            return values.to(*args, **kwargs) if values.is_floating_point() else values.to(device)

        return self._map_tensors(convert)

    def __len__(self) -> int:
        return self.num_tasks

    def __getitem__(self, tasks: int | TaskIndex) -> Batch:
        """Select tasks by index. An integer gives a batch of one."""
        index = [tasks] if isinstance(tasks, int | np.integer) else tasks
        if isinstance(index, Tensor):
            index = index.cpu()  # `process` stays on the CPU.
        process = None if self.process is None else self.process[index]
        return self._map_tensors(lambda _, values: values[index])._replace(process=process)

    def __repr__(self) -> str:
        return (
            f"Batch({self.num_tasks} tasks, {self.x_context.shape[1]} context and "
            f"{self.x_target.shape[1]} target points, x_dim={self.x_dim}, y_dim={self.y_dim})"
        )

    def _replace(self, **changes: object) -> Batch:
        """A shallow copy with the given fields replaced, without validation."""
        batch = copy.copy(self)
        vars(batch).update(changes)
        return batch

    def _map_tensors(self, transform: Callable[[str, Tensor], Tensor]) -> Batch:
        """A copy with `transform(name, values)` in place of each tensor field."""
        return self.with_tensors({name: transform(name, values) for name, values in self.get_tensors().items()})


def as_tensor(name: str, array: Array | ArrayLike) -> Tensor:
    """Convert the argument `name` to a tensor. Lists keep double precision; NumPy's masked entries become NaN."""
    if isinstance(array, Tensor):
        return array
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        array = array.astype(float).filled(np.nan)
    try:
        return torch.from_numpy(np.array(array))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from error


def as_batch(
    x_context: Array,
    y_context: Array,
    x_target: Array | None = None,
    context_mask: Array | None = None,
    target_mask: Array | None = None,
) -> tuple[Batch, bool]:
    """Convert the arguments of `predict` to a `Batch`. Also return whether they were one task with no task axis."""
    x_context = as_tensor("x_context", x_context)
    y_context = as_tensor("y_context", y_context)
    one_task = x_context.dim() < 3 and y_context.dim() < 3
    x_context = as_points("x_context", x_context, one_task)
    y_context = as_points("y_context", y_context, one_task)
    x_target = x_context[:, :0] if x_target is None else as_points("x_target", x_target, one_task)
    context_mask = as_mask("context_mask", context_mask, one_task)
    target_mask = as_mask("target_mask", target_mask, one_task)
    return Batch(x_context, y_context, x_target, None, context_mask, target_mask), one_task


def as_points(name: str, array: Array, one_task: bool) -> Tensor:
    """Convert to `[tasks, points, features]`. With `one_task`, `array` is `[points, features]` or `[points]`."""
    values = as_tensor(name, array)
    if not one_task:
        return _as_float_points(name, values)
    if values.dim() not in (1, 2):
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected one task's [points] or [points, features]")
    if values.dim() == 1:
        values = values[:, None]
    return _as_float_points(name, values[None])


def as_mask(name: str, mask: Array | None, one_task: bool) -> Tensor | None:
    """Convert to `[tasks, points]`. With `one_task`, `mask` is `[points]`."""
    if mask is None:
        return None
    mask = as_tensor(name, mask)
    return mask[None] if one_task else mask


def _gather_points(values: Tensor, point_index: Tensor) -> Tensor:
    """Select `point_index` `[tasks, count]` from `values` `[tasks, points, ...]`."""
    task_index = torch.arange(len(point_index), device=point_index.device)[:, None]
    return values[task_index, point_index]


def _as_float_points(name: str, array: Array) -> Tensor:
    """Check that `array` is real and `[tasks, points, features]`. Integers and booleans become float64."""
    values = as_tensor(name, array)
    if values.dim() != 3 or values.shape[2] == 0:
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected [tasks, points, features]")
    if values.is_complex():
        raise ValueError(f"{name} has dtype {values.dtype}; expected real numbers")
    return values if values.is_floating_point() else values.double()


def _check_task_shapes(x_context: Tensor, y_context: Tensor, x_target: Tensor, y_target: Tensor | None) -> None:
    num_tasks, num_context_points, x_dim = x_context.shape
    num_target_points = x_target.shape[1]
    y_dim = y_context.shape[2]
    if num_tasks == 0:
        raise ValueError(f"x_context has shape {tuple(x_context.shape)}; expected at least one task")
    _check_shape("y_context", y_context, (num_tasks, num_context_points, y_dim), "the tasks and points of x_context")
    _check_shape("x_target", x_target, (num_tasks, num_target_points, x_dim), "the tasks and features of x_context")
    if y_target is not None:
        reason = "the points of x_target and the features of y_context"
        _check_shape("y_target", y_target, (num_tasks, num_target_points, y_dim), reason)


def _check_shape(name: str, values: Tensor, expected: tuple[int, ...], reason: str) -> None:
    if values.shape != expected:
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected {expected}: {reason}")


def _mask_missing_points(role: str, x: Tensor, y: Tensor | None, mask: Array | None) -> Points:
    """Copy the points, mask those whose y is all NaN, and zero the masked ones. `role` is "context" or "target".

    Zeroing is needed because a masked NaN still gives NaN gradients.
    """
    if mask is None:
        mask = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    else:
        mask = as_tensor(f"{role}_mask", mask).to(x.device)
        if mask.dtype != torch.bool:
            raise ValueError(f"{role}_mask has dtype {mask.dtype}; expected booleans")
        _check_shape(f"{role}_mask", mask, tuple(x.shape[:2]), f"the tasks and points of x_{role}")
    if y is None:
        y = x[..., :0].detach()
    checks_values = not modes.batch_validated.get()
    if not x.numel() or (checks_values and mask.all() and _has_finite_sum(x, y)):
        return Points(x.clone(), y.clone(), mask.clone())
    if y.shape[-1]:
        mask = mask & ~y.isnan().all(-1)
    x = x.where(mask[..., None], 0)
    y = y.where(mask[..., None], 0)
    if checks_values:
        _check_entries(f"x_{role}", x, ~x.isfinite(), "finite inputs (mask a point to leave it out)")
        _check_entries(f"y_{role}", y, y.isinf(), "finite outputs, or NaN for missing ones")
    return Points(x, y, mask)


def _has_finite_sum(x: Tensor, y: Tensor) -> bool:
    """A sufficient test that all entries are finite, which costs one reduction of each tensor."""
    return math.isfinite((x.detach().sum() + y.detach().sum()).item())


def _check_entries(name: str, values: Tensor, is_invalid: Tensor, expected: str) -> None:
    if is_invalid.any():
        task, point, feature = is_invalid.nonzero()[0].tolist()
        value = values[task, point, feature].item()
        raise ValueError(f"{name} holds {value} at task {task}, point {point}; expected {expected}")
