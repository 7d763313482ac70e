"""A table's series, and its population, as a network predicts them."""

import math
import re
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import FigureBase

from ..models import NeuralProcess
from ..ranges import Extrapolation
from ..tables import Columns, Table, predict_table, sample_table
from ..tables.predictions import RANGE_FLAG_COLUMN
from ..tables.schema import get_table_schema
from ..tables.table import TableSource
from .canvas import BLUE, ORANGE, create_axes, get_or_create_axes
lazy from ..tables.io import dates

_MAX_PANELS = 12
_PANELS_PER_ROW = 4
#: The population plot: the most observed and sampled series, and the points of its grid.
_MAX_OBSERVED_SERIES = 40
_MAX_SAMPLED_SERIES = 5
_GRID_SIZE = 60


def series(
    net: NeuralProcess,
    predictions: pd.DataFrame,
    figure: FigureBase | None = None,
    *,
    output: int = 0,
    samples: int = 3,
    decimal: str | None = None,
    day_first: bool | None = None,
) -> np.ndarray:
    """The first 12 series of `predict_table`'s result against their first x, a panel each. Returns the axes.

    A network with a latent also draws `samples` noise-free curves of each.
    """
    table = Table(predictions, get_table_schema(net).columns, decimal, day_first)
    name = table.columns.y[output]
    panel_count = min(len(table.ids), _MAX_PANELS)
    shape = math.ceil(panel_count / _PANELS_PER_ROW), min(panel_count, _PANELS_PER_ROW)
    if figure is None:
        axes = create_axes(*shape, squeeze=False, figsize=(11, 2.4 * shape[0]))
    else:
        axes = figure.subplots(*shape, squeeze=False)
    quantile_labels = [label for label in predictions if re.fullmatch(rf"{re.escape(name)}_q\d+", str(label))]
    level = 1 - 2 * float("0." + quantile_labels[0].rpartition("_q")[2])
    labels = f"{name}_mean", *quantile_labels, RANGE_FLAG_COLUMN
    mean, low, high, is_flagged = (predictions[label].to_numpy()[table.order] for label in labels)
    x = _to_axis_values(table.x[:, 0], table.columns)
    for index, ax in enumerate(axes.flat[:panel_count]):
        rows = table.get_rows(index)
        interval_label = f"{100 * level:.4g}% interval"
        ax.fill_between(x[rows], low[rows], high[rows], color=BLUE, alpha=0.18, lw=0, label=interval_label)
        ax.plot(x[rows], mean[rows], color=BLUE, label="mean")
        if samples and net.latent_dim and not np.isnan(mean[rows]).all():
            curves = np.where(np.isnan(mean[rows]), np.nan, _sample_curves(net, table, index, samples)[..., output])
            if np.nanmin(low) >= 0:
                curves = curves.clip(min=0)
            ax.plot(x[rows], curves.T, color=BLUE, alpha=0.45, lw=0.7)[0].set_label("samples")
        ax.plot(x[rows], table.y[rows, output], "o", color="black", ms=4, label="known")
        ax.plot(x[rows], np.where(is_flagged, mean, np.nan)[rows], "x", color=ORANGE, label="outside training range")
        _set_labels(ax, table.ids[index], table.columns.x[0], name)
    for ax in axes.flat[panel_count:]:
        ax.set_visible(False)
    handles, labels = axes[0, 0].get_legend_handles_labels()
    figure = axes[0, 0].figure
    # Only a constrained layout can make room outside the panels, which are too small to hold the legend.
    location = "outside upper center" if figure.get_constrained_layout() else "upper center"
    figure.legend(handles, labels, loc=location, ncols=len(labels), fontsize="small")
    return axes


def population(
    net: NeuralProcess, table: TableSource, ax: Axes | None = None, *, output: int = 0, **parse_options: Any
) -> Axes:
    """The mean curve and 90% band of a new series, over the table's first 40, with sampled series. Returns the axes.

    With covariates, the curve and band are averaged over those of the series shown.
    """
    data = Table(table, get_table_schema(net).columns, **parse_options)
    columns = data.columns
    name = columns.y[output]
    ax = get_or_create_axes(ax)
    for index in range(min(len(data.ids), _MAX_OBSERVED_SERIES)):
        rows = data.get_observed_rows(np.array([index]))
        x = _to_axis_values(data.inputs[rows, 0], columns, from_origin=True)
        ax.plot(x, data.y[rows, output], ".-", color="0.7", lw=0.5, ms=2)

    unobserved = data.frame.iloc[data.order[data.series_index < _MAX_OBSERVED_SERIES]][list(data.labels.values())]
    unobserved[[data.labels[y] for y in columns.y]] = np.nan
    has_fixed_covariates = not columns.time_varying and not data.has_varying_covariates
    uses_grid = len(columns.x) == 1 and has_fixed_covariates and Extrapolation.GAPS in net.supported_extrapolation
    predictions = predict_table(net, unobserved, grid=_GRID_SIZE if uses_grid else None, **parse_options)
    predicted = Table(predictions, columns, **parse_options)
    statistics = predictions.iloc[predicted.order][[f"{name}_{suffix}" for suffix in ("mean", "q05", "q95")]]
    by_time = statistics.groupby(predicted.inputs[:, 0].round(6))
    curves = by_time.mean()[by_time.size() == by_time.size().max()]
    x = _to_axis_values(curves.index.to_numpy(), columns, from_origin=True)
    mean, low, high = curves.to_numpy().T
    ax.fill_between(x, low, high, color=BLUE, alpha=0.18, lw=0, label="90% of new series")
    ax.plot(x, mean, color=BLUE, lw=2.5, label="population mean")

    if net.latent_dim:
        sample = sample_table(net, predictions[list(unobserved)], 1, noise=False, **parse_options)
        sampled_y = sample[data.labels[name]].to_numpy(float)[predicted.order]
        for index in range(min(len(predicted.ids), _MAX_SAMPLED_SERIES)):
            rows = predicted.get_rows(index)
            x = _to_axis_values(predicted.inputs[rows, 0], columns, from_origin=True)
            ax.plot(x, sampled_y[rows], color=ORANGE, lw=1, label=None if index else "sampled series")
    x_label = columns.x[0]
    if columns.origin == "first":
        x_label = f"{x_label if _get_time_type(columns) == 'number' else 'days'} since the first row"
    _set_labels(ax, "The population", x_label, name)
    ax.legend(fontsize="small")
    return ax


def _sample_curves(net: NeuralProcess, table: Table, index: int, count: int) -> np.ndarray:
    context = table.get_observed_rows(np.array([index]))
    targets = table.inputs[table.get_rows(index)]
    prediction = net.predict(table.inputs[context], table.y[context], targets, count, index, extrapolate=True)
    return prediction.functions().numpy(force=True)


def _get_time_type(columns: Columns) -> str:
    assert columns.x_types is not None
    return columns.x_types[0]


def _to_axis_values(x: np.ndarray, columns: Columns, from_origin: bool = False) -> np.ndarray:
    is_date = _get_time_type(columns) == "date" and not (from_origin and columns.origin == "first")
    return dates.to_timestamps(x).to_numpy() if is_date else x


def _set_labels(ax: Axes, title: str, x_label: str, y_label: str) -> None:
    """The user's text is not parsed as mathematics."""
    ax.set_title(title, parse_math=False)
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    ax.tick_params("x", labelrotation=30)
