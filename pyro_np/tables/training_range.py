"""Where a table's training rows lie, and which rows of another table lie elsewhere."""

import numpy as np

from ..ranges import SIZE_FACTOR, Ranges
from .table import Table

#: For each input, its intervals without a training row.
type Gaps = list[list[list[float]]]

#: As fractions of an input's range: the width from which such an interval counts, and how far into one a row may lie.
_MIN_GAP = 0.04
_GAP_MARGIN = 0.005
#: The fraction of the training range of y by which a value may lie beyond it.
_Y_MARGIN = 0.1


def find_gaps(x: np.ndarray) -> Gaps:
    gaps = []
    for values in map(np.unique, x.T):
        intervals = np.stack([values[:-1], values[1:]], axis=1)
        gaps.append(intervals[np.diff(values) > _MIN_GAP * np.ptp(values)].tolist())
    return gaps


def find_rows_outside(table: Table, ranges: Ranges) -> np.ndarray:
    """The mask of the rows beyond the training x, and of the series that have a y well beyond the training y."""
    x_low, x_high = np.array(ranges.x)
    y_low, y_high = np.array(ranges.y)
    margin = _Y_MARGIN * (y_high - y_low)
    has_unusual_y = ((table.y < y_low - margin) | (table.y > y_high + margin)).any(1)
    return table.spread_over_series(has_unusual_y) | ((table.inputs < x_low) | (table.inputs > x_high)).any(1)


def find_unsupported_rows(table: Table, ranges: Ranges, gaps: Gaps) -> np.ndarray:
    """The mask of the rows that an encoder was not trained for.

    Those are the rows in a gap or beyond the training x, and the series whose context has one or is far too long.
    """
    is_in_gap = np.zeros(len(table.inputs), bool)
    for values, intervals, low, high in zip(table.inputs.T, gaps, *ranges.x, strict=True):
        margin = _GAP_MARGIN * (high - low)
        for start, end in [(-np.inf, low), *intervals, (high, np.inf)]:
            is_in_gap |= (values > start + margin) & (values < end - margin)
    is_too_long = np.diff(table.observed_offsets) > SIZE_FACTOR * max(ranges.context[1], 1)
    return is_in_gap | table.spread_over_series(is_in_gap & table.is_observed) | is_too_long[table.series_index]
