"""A pair plot of a program's posterior."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..programs.posterior import Posterior
from .canvas import PALETTE, as_array, create_axes

MAX_ENTRIES = 12
MAX_SCATTERED_DRAWS = 1000
NUM_BINS = 40
#: The axes leave out this fraction of each posterior's draws on either side, so that heavy tails do not set them.
TAIL_FRACTION = 0.002
PANEL_INCHES = 1.9
MIN_FIGURE_INCHES = 5.0


def pairs(*posteriors: Posterior, names: Sequence[str] | None = None, labels: Sequence[str] | None = None) -> Any:
    """Histograms of each entry of the sites and scatter plots of each pair, with a colour for each posterior.

    To see what the correction changed, pass a data set's amortized posterior and its corrected one. `names` chooses
    sites or entries such as "weights[1]", and `labels` replaces the posteriors' methods in the legend.
    """
    if not posteriors or not all(isinstance(posterior, Posterior) for posterior in posteriors):
        raise ValueError("expected one or more results of ProgramNP.sample_posterior")
    entries = [{name: as_array(v.double()) for name, v in each.get_entries().items()} for each in posteriors]
    shown = [name for name in entries[0] if names is None or name in names or name.split("[")[0] in names]
    if not 0 < len(shown) <= MAX_ENTRIES:
        raise ValueError(f"names selects {len(shown)} of the entries {list(entries[0])}; expected 1 to {MAX_ENTRIES}")
    size = len(shown)
    inches = max(MIN_FIGURE_INCHES, PANEL_INCHES * size)
    axes = create_axes(size, size, figsize=(inches, inches), sharex="col", squeeze=False)
    limits = {name: _compute_limits([draws[name] for draws in entries]) for name in shown}
    labels = labels or [posterior.method for posterior in posteriors]
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.set_axis_off()
            continue
        x_name = shown[column]
        y_name = shown[row]
        for index, (draws, label) in enumerate(zip(entries, labels, strict=True)):
            color = PALETTE[index % len(PALETTE)]
            if row == column:
                ax.hist(
                    draws[x_name],
                    NUM_BINS,
                    range=limits[x_name],
                    density=True,
                    histtype="step",
                    color=color,
                    label=label,
                )
            else:
                x, y = (draws[name][:MAX_SCATTERED_DRAWS] for name in (x_name, y_name))
                ax.scatter(x, y, s=4, alpha=0.35, lw=0, color=color)
        ax.set(xlim=limits[x_name], xlabel=x_name if row == size - 1 else "")
        if row == column:
            ax.set(yticks=[])
        else:
            ax.set(ylim=limits[y_name], ylabel="" if column else y_name)
    axes[0, -1].legend(*axes[0, 0].get_legend_handles_labels(), fontsize="small")
    return axes


def _compute_limits(draws: Sequence[np.ndarray]) -> tuple[float, float]:
    finite = [values[np.isfinite(values)] for values in draws]
    bounds = [np.quantile(values, [TAIL_FRACTION, 1 - TAIL_FRACTION]) for values in finite if len(values)] or [
        np.zeros(2)
    ]
    low = float(np.min(bounds))
    high = float(np.max(bounds))
    margin = (high - low) / NUM_BINS or 0.5
    return low - margin, high + margin
