"""Bucketing: the few shapes to which a source's batches are padded, since each shape needs a graph of its own."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from torch import Tensor

from ...batch import POINT_FIELDS, Batch

MAX_SHAPES = 8
#: The candidates for a further shape combine at most this many quantiles of each size.
_QUANTILE_COUNT = 12


class StepShape(NamedTuple):
    """Everything about a batch that tracing fixes."""

    #: What padding cannot change: the batch's fields, with their dtypes and other axes.
    signature: tuple[object, ...]
    num_context: int
    num_targets: int
    #: The grid of a convolutional network, or `()`.
    grid_shape: tuple[int, ...]

    @classmethod
    def from_batch(cls, batch: Batch, grid_shape: tuple[int, ...] = ()) -> StepShape:
        signature = tuple(_describe_field(name, value) for name, value in vars(batch).items() if name != "process")
        return cls(signature, batch.x_context.shape[1], batch.x_target.shape[1], grid_shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.num_context, self.num_targets, *self.grid_shape

    @property
    def cost(self) -> int:
        """A task's points and grid cells, to which a step's time is roughly proportional."""
        return self.num_context + self.num_targets + math.prod(self.grid_shape)

    def covers(self, other: StepShape) -> bool:
        """Whether a batch of shape `other` can be padded to this one."""
        return all(map(operator.ge, self.sizes, other.sizes, strict=False)) and self.signature == other.signature

    def with_sizes(self, sizes: Sequence[int]) -> StepShape:
        num_context, num_targets, *grid_shape = sizes
        return StepShape(self.signature, num_context, num_targets, tuple(grid_shape))


def select_shapes(samples: Sequence[StepShape], min_saving: float) -> list[StepShape]:
    """At most `MAX_SHAPES` shapes for batches like `samples`, cheapest first.

    Each signature gets the smallest shape that covers its samples. Shapes are then added greedily, while one saves more
    than the fraction `min_saving` of the samples' padded cost.
    """
    shapes = []
    candidates = []
    for signature, _ in Counter(sample.signature for sample in samples).most_common(MAX_SHAPES):
        group = [sample for sample in samples if sample.signature == signature]
        sizes_by_axis = list(zip(*(sample.sizes for sample in group), strict=True))
        shapes.append(group[0].with_sizes([max(sizes) for sizes in sizes_by_axis]))
        candidates += [group[0].with_sizes(sizes) for sizes in product(*map(_select_quantiles, sizes_by_axis))]
    covered = [sample for sample in samples if find_shape(shapes, sample) is not None]
    while len(shapes) < MAX_SHAPES:
        costs = [min(shape.cost for shape in shapes if shape.covers(sample)) for sample in covered]
        savings = [_compute_saving(candidate, covered, costs) for candidate in candidates]
        if max(savings) <= min_saving * sum(costs):
            break
        shapes.append(candidates[savings.index(max(savings))])
    return sorted(shapes, key=lambda shape: shape.cost)


def find_shape(shapes: Sequence[StepShape], actual: StepShape) -> StepShape | None:
    """The first of `shapes` that covers `actual`."""
    return next((shape for shape in shapes if shape.covers(actual)), None)


def _compute_saving(candidate: StepShape, samples: list[StepShape], costs: list[int]) -> int:
    candidate_cost = candidate.cost
    pairs = zip(samples, costs, strict=True)
    return sum(cost - candidate_cost for sample, cost in pairs if cost > candidate_cost and candidate.covers(sample))


def _select_quantiles(sizes: Sequence[int]) -> list[int]:
    """Evenly spaced order statistics, with the maximum among them."""
    stride = math.ceil(len(sizes) / _QUANTILE_COUNT)
    return sorted(set(sorted(sizes, reverse=True)[::stride]))


def _describe_field(name: str, value: object) -> object:
    if not isinstance(value, Tensor):
        return name, repr(value)
    shape = value.shape
    return name, value.dtype, shape[:1] + shape[2:] if name in POINT_FIELDS else shape
