"""The colour palette, and the creation of axes, for all plots."""

from typing import Any

import numpy as np
from torch import Tensor
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes

# From Okabe and Ito's palette, which stays distinct for the colour-blind.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, ORANGE = PALETTE[:2]
#: The width and height, in inches, of a figure with one pair of axes.
_FIGURE_SIZE = (6.4, 3.6)


def next_colour(ax: Axes) -> str:
    """A colour-blind-safe colour for one more labelled curve on `ax`."""
    handles, _ = ax.get_legend_handles_labels()
    return PALETTE[len(handles) % len(PALETTE)]


def as_array(values: Tensor) -> np.ndarray:
    """Convert a tensor on any device, with or without a graph, for matplotlib."""
    return values.numpy(force=True)


def get_or_create_axes(ax: Axes | None) -> Axes:
    return create_axes(figsize=_FIGURE_SIZE) if ax is None else ax


def create_axes(*shape: int, **options: Any) -> Any:
    """The `Axes`, or array of them, of `pyplot.subplots(*shape, **options)` with constrained layout."""
    _, axes = pyplot.subplots(*shape, layout="constrained", **options)
    return axes
