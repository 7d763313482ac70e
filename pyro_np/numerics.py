"""Numerical integration against a standard normal: quasi-Monte Carlo points and one-dimensional rules."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: Half of the width of the trapezoidal rule, in standard deviations. The mass beyond it is 7e-6.
_TRAPEZOID_HALF_WIDTH = 4.5


class NormalRule(NamedTuple):
    """E[g(t)] is about sum_i exp(log_weights[i]) g(abscissae[i]), for t ~ N(0, 1). Both are float64 `[count]`."""

    abscissae: Tensor
    log_weights: Tensor


def make_gauss_hermite_rule(count: int, device: torch.device) -> NormalRule:
    """Gauss-Hermite quadrature, which is exact for polynomials of degree below 2 `count`."""
    abscissae, weights = (torch.tensor(values, device=device) for values in _compute_gauss_hermite(count))
    return NormalRule(abscissae, (weights / weights.sum()).log())


def make_trapezoidal_rule(count: int, device: torch.device) -> NormalRule:
    """Evenly spaced abscissae. They resolve a narrow integrand better than Gauss-Hermite's, which spread wider."""
    bound = _TRAPEZOID_HALF_WIDTH
    abscissae = torch.linspace(-bound, bound, count, dtype=torch.float64, device=device)
    return NormalRule(abscissae, (-abscissae.square() / 2).log_softmax(0))


def make_sobol_points(count: int, dimension: int) -> Tensor:
    """The first Sobol points, centered in their cells: float64 `[count, dimension]` in the open unit cube."""
    if dimension == 0:  # A basis without hyperparameters.
        return torch.zeros(count, 0, dtype=torch.float64)
    cell_width = 1 / 2 ** (count - 1).bit_length()
    return torch.as_tensor(_draw_sobol(count, dimension)) + cell_width / 2


def make_normal_sobol_points(count: int, dimension: int) -> Tensor:
    """Quasi-Monte Carlo points of N(0, I): float64 `[count, dimension]`."""
    return torch.special.ndtri(make_sobol_points(count, dimension))


# The caches hold arrays, since a tensor would keep the device and inference mode of its first caller.


@lru_cache(16)
def _draw_sobol(count: int, dimension: int) -> np.ndarray:
    with torch.device("cpu"):
        return torch.quasirandom.SobolEngine(dimension).draw(count, dtype=torch.float64).numpy()


@lru_cache(4)
def _compute_gauss_hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.hermite_e.hermegauss(count)
