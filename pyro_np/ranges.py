"""The training ranges of a network, and the refusal of inputs that lie far outside them."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .batch import Batch
from .checks import check_minimum

#: How far x and y may exceed their ranges, as fractions of those. An attentive network's 90% intervals cover only half
#: of the targets that lie 10% to 20% beyond its x.
X_MARGIN = 0.1
Y_MARGIN = 0.25
#: The margin of x for noise-free values of a network whose predictions hold at any x. Beyond it, `FourierBasis` has
#: lost its fine harmonics: predictions add their variance as noise, which noise-free values omit.
_NOISE_FREE_X_MARGIN = 0.25
#: Data are in other units if they fill less than this fraction of a range, and uniform samples would do so with less
#: than this probability.
MIN_RANGE_FRACTION = 0.01
_MIN_SPAN_PROBABILITY = 1e-4
#: How many times the largest training context is accepted. A ConvCNP's coverage holds at 4, and is 0.7 at 9.
SIZE_FACTOR = 4
#: The relative tolerance around a column that was constant in training.
_CONSTANT_TOLERANCE = 1e-6
_ADVICE = "Train on tasks like this one, or pass extrapolate=True if you will not rely on the uncertainty"
_UNITS_ADVICE = frozendict(
    x="For other units, use net.rescale(x_range=(low, high)).", y="For other units, use net.rescale(y_loc=, y_scale=)."
)


class Extrapolation(enum.Flag):
    """The directions in which a network's predictions stay calibrated beyond its training ranges."""

    NONE = 0
    X = enum.auto()
    Y = enum.auto()
    #: Between the distinct x of training, however far apart they are.
    GAPS = enum.auto()
    SMALL_CONTEXTS = enum.auto()
    LARGE_CONTEXTS = enum.auto()


@dataclass(frozen=True)
class Ranges:
    """The `[lowest, highest]` of each input, of each output, and of the number of points in a context."""

    x: list[list[float]]
    y: list[list[float]]
    context: list[float]

    @classmethod
    def from_batches(cls, batches: Iterable[Batch], earlier: Ranges | None = None) -> Ranges:
        """The union of the ranges of `batches` and of `earlier`."""
        x_rows: list = []
        y_rows: list = []
        context_sizes: list = []
        if earlier is not None:
            x_rows.append(earlier.x)
            y_rows.append(earlier.y)
            context_sizes.append(earlier.context)
        for batch in batches:
            for points in batch.context, batch.targets:
                x, y, mask = (values.numpy(force=True) for values in points)
                x_rows.append(x[mask])
                y_rows.append(y[mask])
            context_sizes.append(batch.context_mask.sum(1).tolist())
        return cls._from_rows(x_rows, y_rows, context_sizes)

    def merge(self, other: Ranges | None) -> Ranges:
        """The union of these ranges and `other`."""
        return (
            self
            if other is None
            else self._from_rows([self.x, other.x], [self.y, other.y], [self.context, other.context])
        )

    @classmethod
    def _from_rows(cls, *row_lists: list) -> Ranges:
        return cls(*(compute_bounds(np.concatenate(rows)).tolist() for rows in row_lists))

    def check(self, batch: Batch, supported: Extrapolation = Extrapolation.NONE) -> None:
        """Refuse a context or targets far outside the ranges, except in the `supported` directions."""
        if Extrapolation.X not in supported:
            self.check_inputs("x_context", batch.x_context[batch.context_mask])
            self.check_inputs("x_target", batch.x_target[batch.target_mask])
        if Extrapolation.Y not in supported:
            _check_values("y_context", batch.y_context[batch.context_mask], self.y, Y_MARGIN, _UNITS_ADVICE["y"])
        self._check_context_sizes(batch.context_mask.sum(1), supported)

    def check_inputs(self, name: str, x: Tensor, margin: float = X_MARGIN) -> None:
        """Refuse rows of x `[rows, x_dim]` that exceed the range by more than the fraction `margin` of it."""
        _check_values(name, x, self.x, margin, _UNITS_ADVICE["x"])

    def check_noise_free_inputs(self, name: str, x: Tensor, supported: Extrapolation) -> None:
        """`check_inputs` for noise-free values, which no network extrapolates far."""
        self.check_inputs(name, x, _NOISE_FREE_X_MARGIN if Extrapolation.X in supported else X_MARGIN)

    def check_input_span(self, name: str, x: Tensor) -> None:
        """Refuse rows of x `[rows, x_dim]` whose distinct values of an input fill very little of its range.

        n uniform samples span at most a fraction f of their range with a probability below n f^(n - 1).
        """
        for column, low, high in zip(x.T, *self.x, strict=True):
            values = column[~column.isnan()].unique().tolist()
            if len(values) < 2 or values[-1] - values[0] >= MIN_RANGE_FRACTION * (high - low):
                continue
            fraction = (values[-1] - values[0]) / (high - low)
            if len(values) * fraction ** (len(values) - 1) < _MIN_SPAN_PROBABILITY:
                raise ValueError(
                    f"{name} runs from {values[0]:.6g} to {values[-1]:.6g}, a tiny part of the {low:.6g} to {high:.6g} "
                    f"that the network was trained on; expected the same units and range. {_UNITS_ADVICE['x']} "
                    "If the units are right, pass extrapolate=True"
                )

    def _check_context_sizes(self, sizes: Tensor, supported: Extrapolation) -> None:
        smallest, largest = self.context
        min_size = smallest // SIZE_FACTOR - SIZE_FACTOR
        max_size = SIZE_FACTOR * max(largest, 1)
        violations = {Extrapolation.SMALL_CONTEXTS: sizes < min_size, Extrapolation.LARGE_CONTEXTS: sizes > max_size}
        for direction, is_outside in violations.items():
            if direction not in supported and is_outside.any():
                raise ValueError(
                    f"a context has {int(sizes[is_outside][0])} points, and the network was trained on {smallest:.0f} "
                    f"to {largest:.0f}; expected {max(min_size, 0):.0f} to {max_size:.0f}. {_ADVICE}"
                )


def _check_values(name: str, values: Tensor, bounds: list[list[float]], margin: float, advice: str) -> None:
    low, high = np.array(bounds)
    tolerance = margin * (high - low) + _CONSTANT_TOLERANCE * np.abs(high) * (high == low)
    is_outside = (values < values.new_tensor(low - tolerance)) | (values > values.new_tensor(high + tolerance))
    if is_outside.any():
        row, column = is_outside.nonzero()[0].tolist()
        raise ValueError(
            f"{name} holds {values[row, column].item():.6g}, far outside the {low[column]:.6g} to "
            f"{high[column]:.6g} that the network was trained on; expected the same units and range. "
            f"{advice} {_ADVICE}"
        )


def compute_bounds(rows: np.ndarray) -> np.ndarray:
    """The lowest and highest value of each column, `[2, ...]`; NaN where it has none."""
    return np.stack([ufunc.reduce(rows.astype(float), axis=0, initial=np.nan) for ufunc in (np.fmin, np.fmax)])


def parse_x_range(x_range: ArrayLike, x_dim: int | None = None, name: str = "x_range") -> np.ndarray:
    """The bounds `[x_dim, 2]` from (low, high), or from such a pair for each input, which then implies `x_dim`."""
    bounds = torch.as_tensor(x_range, dtype=torch.float64).numpy(force=True)
    if x_dim is None:
        x_dim = len(bounds) if bounds.ndim == 2 else 1
    check_minimum(1, x_dim=x_dim)
    has_valid_shape = bounds.shape in ((2,), (x_dim, 2))
    if not (has_valid_shape and np.isfinite(bounds).all() and (bounds[..., 0] < bounds[..., 1]).all()):
        raise ValueError(
            f"{name} is {x_range!r}; expected finite (low, high), or one such pair for each of {x_dim} inputs"
        )
    return np.broadcast_to(bounds, (x_dim, 2)).copy()
