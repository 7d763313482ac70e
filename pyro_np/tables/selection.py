"""Model selection: the options that a user left on "auto" are chosen by the evidence of quick fits."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.continuous import infer_upper_bound
from ..models import LinearNP
from ..periodicity import MAX_SEASONS, find_candidate_periods
from ..seeding import use_cpu, use_seed
from .mixed_model import Panel, fit_mixed_model
from .mixed_model.panel import SampleLimits

#: The lower bound on a table's noise, as a fraction of the standard deviation of its values.
MIN_SCALE = 1e-3
#: The subsample of a quick fit. A row of a long series costs more, so those get fewer rows.
_QUICK_LIMITS = SampleLimits(num_rows=3_000, num_series=200, rows_per_series=200)
_QUICK_LONG_LIMITS = SampleLimits(num_rows=1_200, num_series=200, rows_per_series=300)
#: The log Bayes factor by which a choice must beat the default. It is "very strong" in "Bayes Factors".
_MARGIN = 5.0
#: Above this lower quartile, the logarithm of a count is as good as Gaussian, and far quicker to fit.
_LARGE_COUNT = 30
#: With this fraction of exact zeros, a logarithm would spread them far from the other values and inflate the moments.
_MANY_ZEROS = 0.1
#: A largest value is a candidate upper bound if it is within this fraction of `infer_upper_bound`'s.
_BOUND_PROXIMITY = 0.05
#: A period and its rounded value are both tried if they drift apart by this many cycles over the table.
_MIN_DRIFT_CYCLES = 0.02
#: The search for seasons ends after this many candidates have failed.
_MAX_REJECTIONS = 2


def select_panel[T](candidates: Mapping[T, Panel]) -> T:
    """The key of the first candidate, unless another has clearly more evidence."""
    return _select_by_evidence({key: _compute_evidence(_subsample(panel)) for key, panel in candidates.items()})


def list_allowed_outcomes(values: np.ndarray) -> list[str]:
    """The outcomes whose support contains all of one output's values."""
    values = values[~np.isnan(values)]
    if (values < 0).any():
        return ["real"]
    is_whole = (values == values.round()).all()
    is_fraction = (values <= 1).all()
    conditions = {"count": is_whole, "share": is_fraction, "binary": is_whole and is_fraction}
    return ["real", "positive", "zero-inflated", "bounded", *(name for name, holds in conditions.items() if holds)]


@use_cpu()
def select_outcome(panel: Panel, output: int) -> str:
    """The outcome of one output, which is fitted alone."""
    panel = panel._replace(y=panel.y[:, [output]]).select_rows(~panel.y[:, output].isnan())
    candidates = _list_plausible_outcomes(panel.y[:, 0])
    if len(candidates) == 1:
        return candidates[0]
    sample = _subsample(panel)
    upper_bound = float(infer_upper_bound(panel.y))
    is_whole = bool((panel.y == panel.y.round()).all())
    scores = {}
    for outcome in candidates:
        if is_whole:
            scores[outcome] = _compute_discrete_evidence(sample, outcome, upper_bound)
        else:
            scores[outcome] = _compute_evidence(sample._replace(outcome=outcome))
        if outcome in ("bounded", "zero-inflated"):
            scores[outcome] -= _MARGIN  # They must also beat the simpler outcomes clearly.
    return _select_by_evidence(scores)


@use_cpu()
def select_periods(panel: Panel) -> list[float]:
    """Forward selection among the peaks of the periodogram."""
    candidates = find_candidate_periods(panel.x[:, 0].numpy(), panel.y.numpy(), panel.series_index.numpy())
    if not candidates:
        return []
    sample = _subsample(panel)
    selected: tuple[float, ...] = ()
    evidence = _compute_evidence(sample)
    rejection_count = 0
    for period, rounded_period in candidates:
        drift = abs(1 / period - 1 / rounded_period) * panel.time_span
        periods = [rounded_period, period] if drift > _MIN_DRIFT_CYCLES else [rounded_period]
        scores = {value: _compute_evidence(sample._replace(periods=(*selected, value))) for value in periods}
        best = _select_by_evidence(scores)
        if scores[best] > evidence + _MARGIN:
            selected = (*selected, float(best))
            evidence = scores[best]
        else:
            rejection_count += 1
        if len(selected) == MAX_SEASONS or rejection_count == _MAX_REJECTIONS:
            break
    return list(selected)


def _list_plausible_outcomes(values: Tensor) -> Sequence[str]:
    allowed = list_allowed_outcomes(values.numpy())
    if "binary" in allowed:
        return ["binary"]
    if allowed == ["real"] or values.min() == values.max():
        return ["real"]
    has_many_zeros = (values == 0).double().mean() >= _MANY_ZEROS
    is_near_bound = values.max() >= (1 - _BOUND_PROXIMITY) * infer_upper_bound(values[:, None])
    if has_many_zeros and "count" not in allowed:  # A density cannot be compared with the mass of a zero.
        return ["share" if "share" in allowed else "zero-inflated"]
    conditions = {
        "real": True,
        "positive": not has_many_zeros,
        "count": np.quantile(values.numpy(), 0.25) <= _LARGE_COUNT,
        "share": True,
        "bounded": is_near_bound and "share" not in allowed,
        "zero-inflated": has_many_zeros,
    }
    return [outcome for outcome, holds in conditions.items() if holds and outcome in allowed]


def _compute_discrete_evidence(sample: Panel, outcome: str, upper_bound: float) -> float:
    """Dequantization: with uniform noise over its unit, a whole number has a density that bounds its probability."""
    with use_seed(0):
        dequantized = sample.y + torch.rand_like(sample.y) - 0.5
    if outcome == "bounded":
        fractions = sample._replace(outcome="share", y=(dequantized + 0.5) / (upper_bound + 1))
        return _compute_evidence(fractions) - len(sample.y) * math.log(upper_bound + 1)
    values = {"count": sample.y, "zero-inflated": dequantized.where(sample.y > 0, 0)}
    return _compute_evidence(sample._replace(outcome=outcome, y=values.get(outcome, dequantized)))


def _select_by_evidence[T](scores: Mapping[T, float]) -> T:
    default = next(iter(scores))
    return max(scores, key=lambda key: scores[key] + (_MARGIN if key == default else 0))


@use_cpu()
def _subsample(panel: Panel) -> Panel:
    is_long = panel.series_lengths.double().median() > _QUICK_LIMITS.rows_per_series / 4
    with use_seed(0):
        return panel.subsample(_QUICK_LONG_LIMITS if is_long else _QUICK_LIMITS)


@use_cpu()
def _compute_evidence(sample: Panel) -> float:
    with use_seed(0):
        net = LinearNP(sample.x.shape[1], sample.y.shape[1], nodes=1, min_scale=MIN_SCALE)
        return fit_mixed_model(net, sample)
