"""Diagnostic plots of training histories, reports, inference gaps and calibration ranks."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
lazy from matplotlib.axes import Axes

from ..evaluation import Gaps, Report
from .canvas import BLUE, ORANGE, as_array, get_or_create_axes, next_colour

#: The grey of reference lines.
_REFERENCE_COLOR = "0.4"
#: Two bars of this width, and a gap, fill each task's unit interval.
_BAR_WIDTH = 0.4
#: The 95% quantile of sqrt(n) times the Kolmogorov-Smirnov statistic, for large n.
_KOLMOGOROV_QUANTILE = 1.36
#: The empirical CDF is drawn at each percentile.
_NUM_CDF_LEVELS = 101


class RankStatistics(Protocol):
    """The result of simulation-based calibration: each site's fractional rank in each task."""

    @property
    def ranks(self) -> Mapping[str, np.ndarray]: ...


def learning_curve(
    steps: Sequence[float], scores: Sequence[float], ax: Axes | None = None, label: str = "validation"
) -> Axes:
    """The log-likelihood per point against the training step, as `History.plot` draws it."""
    ax = get_or_create_axes(ax)
    ax.plot(steps, scores, marker=".", color=next_colour(ax), label=label)
    ax.set(xlabel="step", ylabel="log-likelihood per point")
    ax.legend()
    return ax


def calibration(report: Report, ax: Axes | None = None) -> Axes:
    """A calibration curve: the held-out coverage of each central interval. A calibrated model is on the diagonal."""
    ax = get_or_create_axes(ax)
    ax.plot([0, 1], [0, 1], ":", color=_REFERENCE_COLOR, label="calibrated")
    levels = list(report.calibration)
    coverages = list(report.calibration.values())
    ax.plot(levels, coverages, "o-", color=BLUE, label=report.settings["model"])
    ax.set(xlabel="nominal level of the interval", ylabel="coverage")
    ax.legend()
    return ax


def latent_scales(report: Report, ax: Axes | None = None) -> Axes:
    """The prior's scale in each latent dimension, largest first. A collapsed prior is at its lower bound."""
    if not report.latent_scales:
        raise ValueError(f"{report.settings['model']} has no latent; expected a report on a network with one")
    ax = get_or_create_axes(ax)
    label = f"trace {report['prior_trace'].value:.3g}, {report.active_dimensions} active"
    ax.semilogy(sorted(report.latent_scales, reverse=True), ".-", color=BLUE, label=label)
    min_latent_scale = report.settings["min_latent_scale"]
    if min_latent_scale:
        ax.axhline(min_latent_scale, ls=":", color=_REFERENCE_COLOR, label="min_latent_scale")
    ax.set(xlabel="latent dimension", ylabel="prior scale")
    ax.legend()
    return ax


def sweep(
    reports: Mapping[float, Report],
    measure: str,
    ax: Axes | None = None,
    *,
    xlabel: str = "context points",
    label: str | None = None,
) -> Axes:
    """One measure, such as "prior_trace", "latent_share" or "guide_kl", against a setting: Figs. 5, 6, 8, 17."""
    ax = get_or_create_axes(ax)
    values, errors = zip(*(report[measure] for report in reports.values()), strict=True)
    ax.errorbar(list(reports), values, errors, marker="o", capsize=2, color=next_colour(ax), label=label or measure)
    ax.set(xlabel=xlabel, ylabel=measure.replace("_", " "))
    ax.legend()
    return ax


def gaps(result: Gaps, ax: Axes | None = None) -> Axes:
    """Table 5's approximation and amortisation gaps, for each task."""
    ax = get_or_create_axes(ax)
    task_index = np.arange(len(result.log_evidence))
    ax.bar(task_index - _BAR_WIDTH / 2, as_array(result.approximation), _BAR_WIDTH, color=BLUE, label="approximation")
    ax.bar(task_index + _BAR_WIDTH / 2, as_array(result.amortisation), _BAR_WIDTH, color=ORANGE, label="amortisation")
    ax.set(xlabel="task", ylabel="gap (nats)")
    ax.legend()
    return ax


def ranks(calibration: RankStatistics, ax: Axes | None = None) -> Axes:
    """Simulation-based calibration: each site's empirical CDF of ranks, minus the uniform CDF.

    `calibration` comes from `ProgramTasks.calibration`. A calibrated site stays inside the Kolmogorov-Smirnov band with
    probability 0.95. An arch indicates a biased posterior, and an S shape one that is too wide or too narrow.
    """
    ax = get_or_create_axes(ax)
    levels = np.linspace(0, 1, _NUM_CDF_LEVELS)
    for name, site_ranks in calibration.ranks.items():
        empirical_cdf = (site_ranks[:, None] <= levels).mean(0)
        ax.plot(levels, empirical_cdf - levels, color=next_colour(ax), label=name)
    num_tasks = min(map(len, calibration.ranks.values()))
    half_width = _KOLMOGOROV_QUANTILE / num_tasks**0.5
    ax.axhspan(-half_width, half_width, color="0.5", alpha=0.15, lw=0)
    ax.set(xlabel="fractional rank of the true value", ylabel="empirical CDF minus uniform CDF")
    ax.legend(fontsize="small")
    return ax
