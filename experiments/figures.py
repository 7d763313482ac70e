"""Figures, drawn from the stored results alone."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_np.plot.canvas import BLUE, ORANGE, PALETTE

from .examples import decode_png
from .records import Result

#: The content of each panel, by row name and column name.
Panels = dict[tuple[str, str], Any]
#: A mean and its standard error, by model and then by the swept value.
Lines = dict[str, dict[int, tuple[float, float]]]
#: A study's figures by name. A figure whose runs are all missing is None.
Figures = dict[str, Figure | None]

_MODEL_COLORS = dict(zip(("SI-NP", "ML-NP", "NP", "CNP"), PALETTE, strict=False))
_LEGEND_HEIGHT_INCHES = 0.4


def draw_grid(
    panels: Panels, draw_panel: Callable[[Axes, Any], None], panel_size: tuple[float, float] = (3.4, 2.1)
) -> Figure | None:
    """Call `draw_panel(ax, content)` for each of `panels`. Rows and columns are ordered by first occurrence."""
    if not panels:
        return None
    rows = list(dict.fromkeys(row for row, _ in panels))
    columns = list(dict.fromkeys(column for _, column in panels))
    width, height = panel_size
    figure = Figure((width * len(columns), height * len(rows) + _LEGEND_HEIGHT_INCHES), layout="constrained")
    for (row, column), content in panels.items():
        ax = figure.add_subplot(len(rows), len(columns), rows.index(row) * len(columns) + columns.index(column) + 1)
        ax.set_title(f"{row}, {column}", fontsize="medium")
        draw_panel(ax, content)
    handles = {
        label: handle for ax in figure.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if handles:
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def iterate_examples(results: list[Result], name: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the source name, the label and the example `name` of each result that has one."""
    for result in results:
        if name in result["examples"]:
            yield result["settings"]["source"]["name"], result["settings"]["label"], result["examples"][name]


def draw_curve(ax: Axes, example: dict[str, Any], num_stddevs: int = 3, output_index: int = 0) -> None:
    mean = np.array(example["mean"][output_index])
    half_width = num_stddevs * np.array(example["stddev"][output_index])
    x = np.linspace(example["range"][0], example["range"][1], len(mean))
    ax.fill_between(x, mean - half_width, mean + half_width, color=BLUE, alpha=0.18, lw=0, label=f"±{num_stddevs} sd")
    for sample in example.get("samples", []):
        ax.plot(x, sample[output_index], color=BLUE, alpha=0.5, lw=0.6, label="samples")
    ax.plot(x, mean, color=BLUE, lw=1.5, label="mean")
    ax.set(xlabel="x", ylabel="y")
    if "exact" in example:
        ax.plot(x, example["exact"][output_index], "--", color=ORANGE, lw=0.9, label="exact GP")
    for name, marker, color in ("held_out", "x", "0.45"), ("context", "o", "black"):
        points = example[name]
        if points:
            ax.plot(points[0], points[1 + output_index], marker, color=color, ms=3, label=name.replace("_", " "))


def draw_completions(ax: Axes, example: dict[str, Any]) -> None:
    row_labels = example["rows"]
    context_sizes = example["known"]
    extent = (-0.5, len(context_sizes) - 0.5, len(row_labels) - 0.5, -0.5)
    ax.imshow(decode_png(example["png"]), extent=extent, interpolation="nearest")
    ax.set_xticks(range(len(context_sizes)), context_sizes)
    ax.set_yticks(range(len(row_labels)), row_labels)
    ax.set_xlabel("known pixels")
    ax.tick_params(length=0, labelsize="small")


def average_over_seeds(runs: list[Result], scoring: str, measure: str) -> tuple[float, float]:
    """Return `measure` and its standard error over test batches, each averaged over the seeds."""
    mean, error = np.array([run["scores"][scoring][measure] for run in runs], dtype=float).mean(0)
    return mean, error


def draw_sweep(ax: Axes, lines: Lines, x_label: str) -> None:
    for label, line in lines.items():
        means, errors = zip(*line.values(), strict=True)
        ax.errorbar(list(line), means, errors, marker="o", ms=3, color=_MODEL_COLORS[label], label=label)
    ax.set_xlabel(x_label)
