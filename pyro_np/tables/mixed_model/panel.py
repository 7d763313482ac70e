"""A table's observed rows as panel data."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...batch import Points

#: A series joins a group if it has at least half of the longest one's rows, less this many.
_PADDING_ALLOWANCE = 8
#: A long series is subsampled in runs of this many consecutive rows, which show its serial correlation.
_RUN_LENGTH = 20
#: Each value of a covariate that has at most `_MAX_STRATA` is a stratum, from which a subsample keeps this many rows.
_MAX_STRATA = 16
_ROWS_PER_STRATUM = 12


class SampleLimits(NamedTuple):
    num_rows: int
    num_series: int
    rows_per_series: int


class Panel(NamedTuple):
    """Rows `[rows, features]` in the user's units, sorted by `series_index` and then by time."""

    x: Tensor
    y: Tensor
    series_index: Tensor
    #: For all outputs, or for each.
    outcome: str | Sequence[str] = "real"
    #: Of the seasons, in the units of the first input.
    periods: Sequence[float] = ()
    #: Of `MixedEffectsBasis`.
    form: str = "flexible"

    @property
    def series_lengths(self) -> Tensor:
        return self.series_index.unique_consecutive(return_counts=True)[1]

    @property
    def time_span(self) -> float:
        return float(self.x[:, 0].max() - self.x[:, 0].min())

    def select_rows(self, rows: Tensor) -> Panel:
        return self._replace(x=self.x[rows], y=self.y[rows], series_index=self.series_index[rows])

    def subsample(self, limits: SampleLimits) -> Panel:
        """Random series, with about `rows_per_series` rows each at most, until another limit is reached.

        The sample is stratified: the series and rows that represent each category come first.
        """
        _, row_series, lengths = self.series_index.unique_consecutive(return_inverse=True, return_counts=True)
        order = torch.randperm(len(lengths))
        kept_lengths = lengths.clamp(max=limits.rows_per_series)
        if len(lengths) <= limits.num_series and len(self.x) <= min(limits.num_rows, int(kept_lengths.sum())):
            return self
        is_required_row = self._sample_strata()
        is_required = torch.zeros_like(lengths, dtype=torch.bool).index_fill(0, row_series[is_required_row], True)
        order = order[(~is_required[order]).byte().argsort(stable=True)][: limits.num_series]
        rows_before = kept_lengths[order].cumsum(0) - kept_lengths[order]
        in_kept_series = torch.isin(row_series, order[rows_before < limits.num_rows])

        rows_to_end = lengths.cumsum(0)[row_series] - 1 - torch.arange(len(row_series))
        run_index = torch.arange(len(row_series)) + rows_to_end % _RUN_LENGTH  # The last row of each run.
        is_kept_run = torch.rand(len(row_series))[run_index] * lengths[row_series] < limits.rows_per_series
        is_latest_run = rows_to_end < _RUN_LENGTH
        return self.select_rows((in_kept_series & (is_kept_run | is_latest_run)) | is_required_row)

    def _sample_strata(self) -> Tensor:
        """A mask of random rows, `_ROWS_PER_STRATUM` for each value of each discrete covariate."""
        is_sampled = torch.zeros(len(self.x), dtype=torch.bool)
        for values in self.x[:, 1:].T:
            distinct = values.unique()
            for value in distinct if len(distinct) <= _MAX_STRATA else ():
                rows = (values == value).nonzero()[:, 0]
                is_sampled[rows[torch.randperm(len(rows))[:_ROWS_PER_STRATUM]]] = True
        return is_sampled

    def iterate_groups(self, max_rows: int, max_series: int | None = None) -> Iterator[Points]:
        """Series of similar length together, with about `max_rows` rows in each group, padding included."""
        remaining = sorted(torch.arange(len(self.x)).split(self.series_lengths.tolist()), key=len, reverse=True)
        while remaining:
            longest = len(remaining[0])
            similar_count = sum(len(rows) + _PADDING_ALLOWANCE > longest / 2 for rows in remaining)
            count = min(max(1, max_rows // longest), similar_count, max_series or similar_count)
            index = pad_sequence(remaining[:count], batch_first=True, padding_value=-1)
            remaining = remaining[count:]
            yield Points(self.x[index], self.y[index], index >= 0)

    def count_time_steps(self) -> float:
        """How many median time steps of a series the whole span holds."""
        steps = self.x[:, 0].diff()[self.series_index.diff() == 0]
        return self.time_span / float(steps[steps > 0].median()) if steps.any() else 1.0

    def find_time_varying_inputs(self) -> list[int]:
        """The indices of the inputs, after the first, that change within some series."""
        changes = (self.x[:, 1:].diff(dim=0) != 0)[self.series_index.diff() == 0]
        return (changes.any(0).nonzero()[:, 0] + 1).tolist()
