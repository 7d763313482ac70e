"""Synthetic series, which keep an encoder from memorizing a small table."""

import numpy as np

from .table import Table

_BLEND_PROBABILITY = 0.7
#: Up to this many training series, added noise doubles the variance between them.
_FEW_SERIES = 8


class Augmentation:
    """Blends and noise, made from `training_series` alone. `rows` is `[tasks, points]` throughout."""

    def __init__(self, table: Table, training_series: np.ndarray) -> None:
        self.table = table
        self.training_series = training_series
        self._input_ranks = np.unique(table.inputs, axis=0, return_inverse=True)[1].ravel()
        #: A key of each row's series and input, which increases with the rows.
        self._row_keys = table.series_index * len(self._input_ranks) + self._input_ranks

    def blend_series(self, rows: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Mixup of each task with two other series, where those are observed at all of its x.

        The three weights sum to 1 and so do their squares, which keeps the population's mean and covariance.
        """
        angles = rng.uniform(0, 2 * np.pi, len(rows)) * (rng.random(len(rows)) < _BLEND_PROBABILITY)
        weights = (1 + 2 * np.cos(angles + 2 * np.pi / 3 * np.arange(3)[:, None])) / 3
        original = self.table.y[rows]
        partners = rng.choice(self.training_series, (2, len(rows), 1))
        blended = (weights[..., None, None] * np.stack([original, *self._look_up_y(partners, rows)])).sum(0)
        is_complete = ((np.isnan(blended) == np.isnan(original)).all(-1) | ~mask).all(-1)
        return np.where(is_complete[:, None, None], blended, original)

    def sample_noise(self, series: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The difference of two random series, shifted along x and reflected at both ends.

        It has the data's own scale and roughness, and decays as the number of training series grows.
        """
        table = self.table
        offsets = table.observed_offsets[:-1]
        lengths = np.diff(table.observed_offsets)
        ranks = np.searchsorted(table.observed_rows, rows) - offsets[series, None]
        fractions = (ranks + 0.5) / lengths[series, None]
        shifted_fractions = np.abs((fractions + 2 * rng.random((len(rows), 1))) % 2 - 1)
        pairs = rng.choice(self.training_series, (2, len(rows), 1))
        shifted_ranks = np.minimum((shifted_fractions * lengths[pairs]).astype(int), lengths[pairs] - 1)
        first, second = table.y[table.observed_rows[offsets[pairs] + shifted_ranks]]
        decay = min(1, _FEW_SERIES / len(self.training_series))
        return decay * np.nan_to_num(first - second) / np.sqrt(2)

    def _look_up_y(self, series: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The y of other `series` at the inputs of `rows`; NaN where they have no such row, or several."""
        keys = series * len(self._input_ranks) + self._input_ranks[rows]
        start = np.searchsorted(self._row_keys, keys, "left")
        stop = np.searchsorted(self._row_keys, keys, "right")
        y = self.table.y[start.clip(max=len(self._row_keys) - 1)]
        return np.where((stop - start == 1)[..., None], y, np.nan)
