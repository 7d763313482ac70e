"""Candidate periods of a table's seasons, from the periodogram pooled over its series.

Each series is detrended by its own cubic. The strongest significant peak is refined by its evidence and regressed
out with its harmonics, and the search repeats. The FFT costs O(n log n), so any number of cycles can be found.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
lazy from scipy import fft, special

from .harmonic_regression import compute_periodic_evidence

MAX_SEASONS = 3
MAX_HARMONICS = 8

#: The search reads at most this many series and rows of each output, and series of at least `_MIN_ROWS` rows.
_MAX_SERIES = 200
_MAX_ROWS = 60_000
_MIN_ROWS = 8
_TREND_DEGREE = 3
#: Steps within this fraction of the median are the same step: rounded times, or months of different lengths.
_STEP_TOLERANCE = 0.2
#: Standardized residuals are clipped here, so that an outlier does not raise the whole periodogram.
_MAX_RESIDUAL = 4.0
#: A period must repeat this often within the longest series. A further one that is not a year needs more cycles,
#: since a few swings of a trend would pass for it.
_MIN_CYCLES = 1.75
_MIN_FURTHER_CYCLES = 4
#: Bins of the FFT in one time step, frequencies in one cycle over the span, and the most bins over all series.
_BINS_PER_STEP = 2
_OVERSAMPLING = 4
_MAX_BINS = 2**23
#: The probability that noise gives some significant peak, and the least ratio of a peak to its background.
_FALSE_ALARM_PROBABILITY = 0.05
_MIN_PEAK_RATIO = 3.0
_BACKGROUND_POINTS = 256
#: Peaks within this many cycles over the span of an earlier harmonic are its sidebands.
_SIDEBAND_CYCLES = 1.5
#: The harmonics that refine a frequency, and the rounds in which a grid of `_REFINEMENT_POINTS` zooms in.
_REFINEMENT_HARMONICS = 3
_REFINEMENT_ROUNDS = 4
_REFINEMENT_POINTS = 7
#: A whole number of steps, or a year in days or weeks, is offered if it drifts by less than this over the span.
_MAX_DRIFT_CYCLES = 0.25
_STEPS_PER_YEAR = (365.25 * 24, 365.25, 365.25 / 7)


class Candidate(NamedTuple):
    #: The one with the highest evidence.
    period: float
    #: The nearest calendar period, if it is close, and else `period`.
    rounded_period: float


class _Group(NamedTuple):
    """Series that have the same times, counted from their first: `[rows]` and `[rows, series]`."""

    time: np.ndarray
    values: np.ndarray


def find_candidate_periods(time: np.ndarray, y: np.ndarray, series_index: np.ndarray) -> list[Candidate]:
    """The periods of all outputs `[rows, y_dim]`, strongest first within each. Rows are sorted by series and time."""
    candidates: list[Candidate] = []
    for values in y.T:
        is_observed = ~np.isnan(values)
        groups = _group_series(time[is_observed], values[is_observed], series_index[is_observed])
        if groups:
            candidates += _search(groups, [candidate.period for candidate in candidates])
    return candidates


def count_harmonics(period: float, step: float) -> int:
    """The harmonics up to the Nyquist frequency of a time step, within `MAX_HARMONICS`."""
    return max(1, min(MAX_HARMONICS, round(period / step) // 2))


def _group_series(time: np.ndarray, values: np.ndarray, series_index: np.ndarray) -> list[_Group]:
    """The longest series, detrended and standardized."""
    series_rows = np.split(np.arange(len(time)), np.flatnonzero(np.diff(series_index)) + 1)
    columns: dict[bytes, list[np.ndarray]] = {}
    row_count = 0
    for rows in sorted(series_rows, key=len, reverse=True)[:_MAX_SERIES]:
        if len(rows) < _MIN_ROWS or row_count >= _MAX_ROWS:
            break
        if np.ptp(time[rows]) > 0:
            columns.setdefault((time[rows] - time[rows[0]]).tobytes(), []).append(values[rows])
            row_count += len(rows)
    groups = []
    for key, series in columns.items():
        group = _Group(np.frombuffer(key), np.stack(series, axis=1))
        residuals = _regress_out(group, []).values
        scale = residuals.std(0)
        is_varying = scale > 1e-9 * np.abs(group.values).max(0)
        if is_varying.any():
            standardized = residuals[:, is_varying] / scale[is_varying]
            groups.append(_Group(group.time, standardized.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)))
    return groups


def _search(groups: list[_Group], known_periods: Sequence[float]) -> Iterator[Candidate]:
    span = max(group.time[-1] for group in groups)
    steps = np.concatenate([np.diff(group.time) for group in groups])
    step, is_regular = _estimate_step(steps[steps > 0])

    def list_harmonics(period: float) -> list[float]:
        return [order / period for order in range(1, count_harmonics(period, step) + 1)]

    removed = [*list_harmonics(period) for period in known_periods]
    for _ in range(MAX_SEASONS):
        residuals = [_regress_out(group, removed) for group in groups]
        frequency = _find_peak(residuals, span, step, removed)
        if frequency is None:
            return
        period = 1 / _refine_frequency(residuals, frequency, span, step)
        rounded_period = _round_period(period, span, step) if is_regular else period
        is_year = np.isclose(rounded_period / step, _STEPS_PER_YEAR).any()
        if not removed or is_year or span / period >= _MIN_FURTHER_CYCLES:
            yield Candidate(period, rounded_period)
        removed += list_harmonics(period)


def _estimate_step(steps: np.ndarray) -> tuple[float, bool]:
    """The mean of the steps near the median, and whether those are the majority."""
    median = np.quantile(steps, 0.5, method="lower")
    is_near = np.abs(steps / median - 1) < _STEP_TOLERANCE
    return float(steps[is_near].mean()), bool(is_near.mean() > 0.5)


def _regress_out(group: _Group, frequencies: Sequence[float]) -> _Group:
    """The residuals of each series on a polynomial trend and on sinusoids of these frequencies."""
    trend = np.polynomial.legendre.legvander(2 * group.time / group.time[-1] - 1, _TREND_DEGREE)
    phases = 2 * np.pi * group.time[:, None] * np.array(frequencies)
    design = np.hstack([trend, np.sin(phases), np.cos(phases)])
    coefficients = np.linalg.lstsq(design.T @ design, design.T @ group.values, rcond=1e-10)[0]
    return _Group(group.time, group.values - design @ coefficients)


def _find_peak(groups: list[_Group], span: float, step: float, removed: Sequence[float]) -> float | None:
    """The fundamental of the strongest peak that stands significantly above the median power within an octave."""
    frequencies, power, series_count = _compute_periodogram(groups, span, step)
    if len(frequencies) < 2 * _OVERSAMPLING:
        return None
    knots = np.geomspace(frequencies[0], frequencies[-1], 2 + 4 * math.ceil(math.log2(frequencies[-1] * span)))
    # Frequencies spaced evenly in the logarithm make the median unbiased on a power-law spectrum.
    neighbors = np.searchsorted(frequencies, knots[:, None] * np.geomspace(0.5, 2, _BACKGROUND_POINTS))
    is_inside = (neighbors > 0) & (neighbors < len(frequencies))
    medians = [np.median(power[indices[inside]]) for indices, inside in zip(neighbors, is_inside, strict=True)]
    background = np.exp(np.interp(np.log(frequencies), np.log(knots), np.log(np.maximum(medians, 1e-12))))
    # The pooled power of noise has a gamma distribution, and the test is corrected for the number of frequencies.
    tail_probability = _FALSE_ALARM_PROBABILITY * _OVERSAMPLING / len(frequencies)
    threshold = special.gammainccinv(series_count, tail_probability) / special.gammainccinv(series_count, 0.5)
    is_significant = power > max(threshold, _MIN_PEAK_RATIO) * background
    for frequency in removed:
        is_significant &= np.abs(frequencies - frequency) * span > _SIDEBAND_CYCLES
    if not is_significant.any():
        return None
    peak = float(frequencies[np.where(is_significant, power, 0).argmax()])
    for fundamental in (peak / 3, peak / 2):
        if is_significant[np.abs(frequencies - fundamental) * span < 1 / _OVERSAMPLING].any():
            return fundamental
    return peak


def _compute_periodogram(groups: list[_Group], span: float, step: float) -> tuple[np.ndarray, np.ndarray, int]:
    """Frequencies up to Nyquist's, the summed power there, and the number of series. Times are rounded to bins."""
    bin_width = max(step / _BINS_PER_STEP, _OVERSAMPLING * span / _MAX_BINS)
    bin_count = 2 * _BINS_PER_STEP * math.ceil(_OVERSAMPLING * span / bin_width / (2 * _BINS_PER_STEP))
    series = [(group.time, values) for group in groups for values in group.values.T][: max(1, _MAX_BINS // bin_count)]
    power = np.zeros(bin_count // 2 + 1)
    for time, values in series:
        binned = np.bincount(np.round(time / bin_width).astype(int), values, bin_count)
        power += np.abs(fft.rfft(binned)) ** 2
    frequencies = fft.rfftfreq(bin_count, bin_width)
    is_searched = (frequencies * span >= _MIN_CYCLES) & (frequencies * step <= 0.5 + 1e-9)
    return frequencies[is_searched], power[is_searched], len(series)


def _refine_frequency(groups: list[_Group], frequency: float, span: float, step: float) -> float:
    """Maximize the evidence of the harmonic regression on ever finer grids."""
    num_harmonics = min(_REFINEMENT_HARMONICS, count_harmonics(1 / frequency, step))

    def compute_log_evidence(group: _Group, frequencies: np.ndarray) -> np.ndarray:
        duration = group.time[-1]
        x, y, cycles = map(torch.from_numpy, (2 * group.time / duration - 1, group.values, frequencies * duration))
        options = {"num_harmonics": num_harmonics, "num_trend_terms": _TREND_DEGREE + 1}
        return compute_periodic_evidence(x, y, cycles, **options).numpy()

    half_width = 1 / (_OVERSAMPLING * span)
    for _ in range(_REFINEMENT_ROUNDS):
        grid = frequency + np.linspace(-half_width, half_width, _REFINEMENT_POINTS)
        frequency = float(grid[np.sum([compute_log_evidence(group, grid) for group in groups], axis=0).argmax()])
        half_width /= (_REFINEMENT_POINTS - 1) / 2
    return frequency


def _round_period(period: float, span: float, step: float) -> float:
    for step_count in (*_STEPS_PER_YEAR, max(2, round(period / step))):
        if abs(span / period - span / (step * step_count)) < _MAX_DRIFT_CYCLES:
            return step * step_count
    return period
