"""Plots of a network's predictive distribution: curves for one input, and image completions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from ..batch import Batch, Points
from ..models import NeuralProcess, autoregressive
from ..ranges import X_MARGIN, Extrapolation
from ..seeding import use_seed
from .canvas import BLUE, ORANGE, as_array, create_axes, get_or_create_axes

#: The points along a curve: about one for every two pixels of the default figure.
_NUM_CURVE_POINTS = 300
#: Autoregressive samples use every third of them, because each point costs a forward pass.
_AUTOREGRESSIVE_STRIDE = 3
# The minimum numbers of latent samples behind a mean and a standard deviation. Images have more points, so use fewer.
_MIN_CURVE_SAMPLES = 64
_MIN_IMAGE_SAMPLES = 32
#: The RGB of pixels with no value: a blue that no greyscale image contains.
_MISSING_PIXEL_COLOR = (0.0, 0.45, 0.7)
#: The standard deviation that is drawn as white: the largest possible for values in [0, 1].
_MAX_PIXEL_STDDEV = 0.5
# The size of each image's panel, and the margin for the row labels, in inches.
_PANEL_WIDTH = 1.25
_PANEL_HEIGHT = 1.3
_LABEL_WIDTH = 0.3


def curves(
    net: NeuralProcess,
    batch: Batch,
    task: int = 0,
    ax: Axes | None = None,
    *,
    output: int = 0,
    samples: int = 5,
    deviations: float = 2.0,
    x_range: tuple[float, float] | None = None,
    legend: bool = True,
) -> Axes:
    """One task with one input, as in Fig. 3: the mean, a band of `deviations` standard deviations, and samples.

    A latent network's samples are mean functions given z. A conditional one's are autoregressive. If the batch has a
    `process`, the exact GP posterior is drawn too.
    """
    if batch.x_dim != 1:
        raise ValueError(f"the batch has x_dim={batch.x_dim}; curves expects 1")
    task_batch = batch[task].to("cpu")
    ax = get_or_create_axes(ax)
    x_context, y_context = _select_unmasked(task_batch.context)
    if x_range is None:
        x_all = torch.cat([x_context, task_batch.x_target[task_batch.target_mask]])
        x_range = (x_all.min().item(), x_all.max().item())
    x_grid = torch.linspace(*x_range, _NUM_CURVE_POINTS, dtype=torch.float64)[:, None]

    def plot_output(x: Tensor, y: Tensor, line_format: str = "-", **style: Any) -> Line2D:
        """Plot the selected output of `y` `[..., points, y_dim]`, and return the first line."""
        return ax.plot(as_array(x), as_array(y[..., output]).T, line_format, **style)[0]

    num_samples = max(_MIN_CURVE_SAMPLES, samples)
    prediction = net.predict(x_context, y_context, x_grid, num_samples=num_samples, extrapolate=True)
    lower = as_array(prediction.mean - deviations * prediction.stddev)[:, output]
    upper = as_array(prediction.mean + deviations * prediction.stddev)[:, output]
    ax.fill_between(as_array(x_grid[:, 0]), lower, upper, color=BLUE, alpha=0.18, lw=0, label=f"±{deviations:g} sd")
    if samples:
        if net.latent_dim:
            x_samples = x_grid
            y_samples = prediction.functions()[:samples]
        else:
            x_samples = x_grid[::_AUTOREGRESSIVE_STRIDE]
            y_samples = _sample_in_random_order(net, x_context, y_context, x_samples, samples)
        plot_output(x_samples, y_samples, color=BLUE, alpha=0.45, lw=0.7).set_label("samples")
    plot_output(x_grid, prediction.mean, color=BLUE, lw=2, label="mean")
    if task_batch.process is not None:
        exact = task_batch.process.marginals(Batch(x_context[None], y_context[None], x_grid[None]))
        plot_output(x_grid, exact.mean, "--", color=ORANGE, lw=1.3, label="exact GP")
        for offset in (-deviations, deviations):
            plot_output(x_grid, exact.mean + offset * exact.stddev, ":", color=ORANGE, lw=1)
    if task_batch.y_target is not None:
        plot_output(*_select_unmasked(task_batch.targets), "x", color="0.45", ms=3.5, label="held out")
    plot_output(x_context, y_context, "o", color="black", ms=4, label="context")
    _shade_extrapolation(ax, net, x_range)
    ax.set(xlabel="x", ylabel="y")
    if legend:
        ax.legend(fontsize="small", ncols=3)
    return ax


def completions(net: NeuralProcess, batch: Batch, axes: np.ndarray | None = None, *, samples: int = 0) -> np.ndarray:
    """A column for each image of the batch, as in Fig. 4: original, context, mean, samples, and standard deviation."""
    if batch.x_dim != 2 or batch.y_dim not in (1, 3):
        raise ValueError(f"the batch has x_dim={batch.x_dim}, y_dim={batch.y_dim}; images expect 2, and 1 or 3")
    labels = ["original", "context", "mean", *["sample"] * samples, "std. dev."]
    if axes is None:
        figure_size = (_PANEL_WIDTH * len(batch) + _LABEL_WIDTH, _PANEL_HEIGHT * len(labels))
        axes = create_axes(len(labels), len(batch), figsize=figure_size, squeeze=False)
    num_samples = max(_MIN_IMAGE_SAMPLES, samples)
    for task, column in enumerate(np.reshape(axes, (len(labels), -1)).T):
        task_batch = batch[task].to("cpu")
        x, y = _select_unmasked(task_batch.get_all_points())
        x_context, y_context = _select_unmasked(task_batch.context)
        prediction = net.predict(x_context, y_context, x, num_samples=num_samples, extrapolate=True)
        # A conditional network has one function, which fills every sample's row.
        functions = prediction.functions().expand(num_samples, -1, -1)[:samples]
        stddev = prediction.stddev.mean(-1, keepdim=True)
        panels = [(x, y), (x_context, y_context), (x, prediction.mean)]
        panels += [(x, function) for function in functions]
        panels.append((x, stddev / _MAX_PIXEL_STDDEV))
        row_coordinates = x[:, 0].unique()
        column_coordinates = x[:, 1].unique()
        for ax, label, (coordinates, colors) in zip(column, labels, panels, strict=True):
            ax.imshow(_rasterize_pixels(coordinates, colors, row_coordinates, column_coordinates))
            ax.set(xticks=[], yticks=[], ylabel=label if task == 0 else "")
        column[0].set_title(f"{len(x_context)} known", fontsize="small")
    return axes


def _rasterize_pixels(x: Tensor, colors: Tensor, row_coordinates: Tensor, column_coordinates: Tensor) -> np.ndarray:
    """An RGB image on the grid of the sorted coordinates, with `colors` `[points, 1 or 3]` at `x` `[points, 2]`."""
    image = torch.tensor(_MISSING_PIXEL_COLOR).repeat(len(row_coordinates), len(column_coordinates), 1)
    row_index = torch.searchsorted(row_coordinates, x[:, 0].contiguous())
    column_index = torch.searchsorted(column_coordinates, x[:, 1].contiguous())
    image[row_index, column_index] = colors.cpu().float().clamp(0, 1).expand(-1, 3)
    return as_array(image)


def _shade_extrapolation(ax: Axes, net: NeuralProcess, x_range: tuple[float, float]) -> None:
    """Hatch each end of `x_range` that `predict` would refuse as too far outside the training range."""
    if net.ranges is None or Extrapolation.X in net.supported_extrapolation:
        return
    (training_min,), (training_max,) = net.ranges.x
    margin = X_MARGIN * (training_max - training_min)
    for training_end, plot_end in zip((training_min, training_max), x_range, strict=True):
        if not training_min - margin <= plot_end <= training_max + margin:
            ax.axvspan(training_end, plot_end, color="0.5", alpha=0.15, lw=0, hatch="/", label="not trained here")


def _sample_in_random_order(
    net: NeuralProcess, x_context: Tensor, y_context: Tensor, x: Tensor, num_samples: int
) -> Tensor:
    """Autoregressive samples at `x`, drawn in a seeded random order and returned in the order of `x`."""
    with use_seed(0):
        permutation = torch.randperm(len(x))
    samples = autoregressive.sample(net, x_context, y_context, x[permutation], num_samples, extrapolate=True)
    return samples.cpu()[:, permutation.argsort()]


def _select_unmasked(points: Points) -> tuple[Tensor, Tensor]:
    """x and y of the unmasked points of a single task, each `[points, features]`."""
    return points.x[points.mask], points.y[points.mask]
