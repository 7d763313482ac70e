"""Refusing tasks whose units are not those that a trained network has learned."""

import numpy as np

from ..models import NeuralProcess
from ..ranges import compute_bounds
from ..source import TaskSource

#: Data are in other units if they stretch a network's range this many times, or fill only this fraction of it.
_MAX_STRETCH = 20
_MIN_FRACTION = 0.01
#: Without recorded ranges, the range is taken to be this many standard deviations either side of the mean.
_NUM_DEVIATIONS = 3


def check_units(net: NeuralProcess, tasks: TaskSource) -> None:
    x, y = tasks.get_training_rows()
    _check_columns(net, "x", *compute_bounds(x.numpy(force=True)))
    if net.likelihood.rescales:
        _check_columns(net, "y", *compute_bounds(y.numpy(force=True)))


def _check_columns(net: NeuralProcess, name: str, low: np.ndarray, high: np.ndarray) -> None:
    shift = getattr(net.scaling, f"{name}_shift").numpy(force=True)
    scale = getattr(net.scaling, f"{name}_scale").numpy(force=True)
    if net.ranges is None:
        trained_low = shift - _NUM_DEVIATIONS * scale
        trained_high = shift + _NUM_DEVIATIONS * scale
    else:
        trained_low, trained_high = np.array(getattr(net.ranges, name))
    width = np.where(trained_high > trained_low, trained_high - trained_low, scale)
    is_translation_equivariant = name == "x" and net.has_grid
    span = high - low if is_translation_equivariant else np.fmax(high, trained_high) - np.fmin(low, trained_low)
    is_narrow = (high > low) & (high - low < _MIN_FRACTION * width) & (net.ranges is not None)
    in_other_units = (span > _MAX_STRETCH * width) | is_narrow
    if in_other_units.any():
        column = in_other_units.argmax()
        raise ValueError(
            f"{name} runs from {low[column]:.6g} to {high[column]:.6g}, and this trained network's units are those of "
            f"{trained_low[column]:.6g} to {trained_high[column]:.6g}; expected the same units. Convert the data, or "
            "fit a new network. If you only initialised its weights, call net.mark_untrained() first"
        )
