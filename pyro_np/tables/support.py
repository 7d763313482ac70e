"""The values that each output of a table can take: checking observations, and keeping predictions among them."""

from collections.abc import Iterator

import numpy as np
import torch

from ..likelihoods import LocationScale, Positive, Share
from ..likelihoods.combined import split_likelihood
from ..models import NeuralProcess
from .table import Table
from .truncation import MATCHED_LEVELS, ZeroTruncation

#: Bisection ends this close to the mass at zero of a likelihood that also has a density, relative to the training y.
_ZERO_TOLERANCE = 1e-12


class OutputSupport:
    """Values are `[..., rows, y_dim]`, over the table's sorted rows. `matched` holds the `matched_levels` quantiles."""

    def __init__(self, net: NeuralProcess, table: Table) -> None:
        """Refuses a y that the network's likelihood cannot give."""
        assert net.ranges is not None
        self.outputs = split_likelihood(net.likelihood, net.y_dim)
        training_minimum, self.training_maximum = np.array(net.ranges.y)
        self._check_values(net, table)
        #: Data that were never negative get no negative prediction, unless the series itself has a negative value.
        self.is_nonnegative = (training_minimum >= 0) & ~table.spread_over_series(table.y < 0)
        is_unbounded = [isinstance(part, LocationScale) and not isinstance(part, Share) for part, _ in self.outputs]
        self.is_truncated = self.is_nonnegative & is_unbounded
        self.matched_levels = MATCHED_LEVELS if self.is_truncated.any() else ()

    def adjust_moments(
        self, mean: np.ndarray, stddev: np.ndarray, matched: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        mean = mean.copy()
        stddev = stddev.copy()
        for rows, output, truncation in self._iterate_truncations(matched):
            mean[rows, output], stddev[rows, output] = truncation.adjust_moments(
                mean[rows, output], stddev[rows, output]
            )
        return self.constrain(mean, matched[:0], is_observation=False), stddev

    def constrain(self, values: np.ndarray, matched: np.ndarray, is_observation: bool) -> np.ndarray:
        """Quantiles or samples within the support. Unless `is_observation`, they are expected values."""
        values = values.copy()
        for rows, output, truncation in self._iterate_truncations(matched):
            values[..., rows, output] = truncation.apply(values[..., rows, output])
        for output, (part, index) in enumerate(self.outputs):
            column = values[..., output]
            if isinstance(part, Share):
                column[:] = column.clip(0, part.get_upper_bound(index))
            elif is_observation and part.support.is_discrete:
                column[:] = column.round()
            elif not isinstance(part, LocationScale):
                column[np.abs(column) < _ZERO_TOLERANCE * self.training_maximum[output]] = 0
        return np.where(self.is_nonnegative, values.clip(min=0), values)

    def _iterate_truncations(self, matched: np.ndarray) -> Iterator[tuple[np.ndarray, int, ZeroTruncation]]:
        for output, (part, index) in enumerate(self.outputs):
            rows = self.is_truncated[:, output]
            if len(matched) and rows.any():
                log_offset = float(part.constants[0, index]) if isinstance(part, Positive) else None
                low, high = matched[:, rows, output]
                yield rows, output, ZeroTruncation.from_quantiles(low, high, log_offset)

    def _check_values(self, net: NeuralProcess, table: Table) -> None:
        y = torch.from_numpy(table.y).to(net.device)
        is_invalid = (~net.likelihood.support.check(y) & ~y.isnan()).numpy(force=True)
        for name, (part, index), rows in zip(table.columns.y, self.outputs, is_invalid.T, strict=True):
            if rows.any():
                expected = f"0 to {part.get_upper_bound(index):g}" if isinstance(part, Share) else part.support
                reason = f"the model's outcome has a {type(part).__name__} likelihood, which expects {expected}"
                table.refuse(name, rows, f"{reason}. If the value is right, train with outcome='real'")
