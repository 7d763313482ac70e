"""Truncating a predictive distribution below at zero, for data that were never negative.

Each row's distribution is matched by a Gaussian at its 5% and 95% quantiles, after the likelihood's transform of y.
The increasing map that takes this Gaussian to its truncation is then applied to quantiles and samples alike. That is
exact for a Gaussian prediction, and works in log space, so it holds when nearly all of the mass is negative.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy import special

#: The levels at which a prediction is matched.
MATCHED_LEVELS = (0.05, 0.95)
#: A bound this many standard deviations below the location changes nothing.
_NEGLIGIBLE_DEVIATIONS = 8.0
_MOMENT_ABSCISSAE = 32


@dataclass(frozen=True)
class ZeroTruncation:
    """For the rows of one output. `transform` is increasing with `transform(0) = 0`, and `inverse` undoes it."""

    loc: np.ndarray
    scale: np.ndarray
    transform: Callable[[np.ndarray], np.ndarray]
    inverse: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def from_quantiles(cls, low: np.ndarray, high: np.ndarray, log_offset: float | None) -> ZeroTruncation:
        """From the quantiles at `MATCHED_LEVELS`. With `log_offset` the transform is asinh(y / log_offset)."""

        def transform(y: np.ndarray) -> np.ndarray:
            return y if log_offset is None else np.arcsinh(y / log_offset)

        def inverse(values: np.ndarray) -> np.ndarray:
            return values if log_offset is None else log_offset * np.sinh(values)

        scale = (transform(high) - transform(low)) / np.ptp(special.ndtri(MATCHED_LEVELS))
        return cls((transform(low) + transform(high)) / 2, scale, transform, inverse)

    def apply(self, y: np.ndarray) -> np.ndarray:
        """Map values `[..., rows]` of the untruncated distribution to the same levels of the truncated one."""
        is_active = self._is_active
        result = y.clip(min=0)
        result[..., is_active] = self._map_deviations(
            (self.transform(y[..., is_active]) - self.loc[is_active]) / self.scale[is_active]
        )
        return result

    def adjust_moments(self, mean: np.ndarray, stddev: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Change the moments `[rows]` as truncation changes the matched Gaussian's, by Gauss-Hermite quadrature."""
        is_active = self._is_active
        abscissae, weights = np.polynomial.hermite_e.hermegauss(_MOMENT_ABSCISSAE)
        weights /= weights.sum()
        original = self.inverse(self.loc[is_active] + self.scale[is_active] * abscissae[:, None])
        truncated = self._map_deviations(abscissae[:, None])
        original_variance, variance = (weights @ (y - weights @ y) ** 2 for y in (original, truncated))
        shrinkage = variance / original_variance
        mean = mean.copy()
        stddev = stddev.copy()
        mean[is_active] = weights @ truncated + shrinkage * (mean[is_active] - weights @ original)
        stddev[is_active] *= np.sqrt(shrinkage)
        return mean.clip(min=0), stddev

    @property
    def _is_active(self) -> np.ndarray:
        return (self.loc < _NEGLIGIBLE_DEVIATIONS * self.scale) & (self.scale > 0)

    def _map_deviations(self, deviations: np.ndarray) -> np.ndarray:
        """Multiply each survival probability by the probability of a positive value, at the active rows."""
        loc = self.loc[self._is_active]
        scale = self.scale[self._is_active]
        log_survival = special.log_ndtr(-deviations) + special.log_ndtr(loc / scale)
        return self.inverse((loc - scale * special.ndtri_exp(log_survival)).clip(min=0))
