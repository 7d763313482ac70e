"""Frequencies and spectral densities of stationary Gaussian processes.

A sum of sines and cosines with independent Gaussian coefficients approximates a stationary process if each variance is
the spectral density at its frequency: "Hilbert Space Methods for Reduced-Rank Gaussian Process Regression".
"""

import math

import torch
from torch import Tensor


def make_harmonic_frequencies(count: int, half_period: float) -> Tensor:
    """(k + 1/2) pi / `half_period` for k < `count`: the midpoint rule over the spectrum."""
    return (torch.arange(count) + 0.5) * math.pi / half_period


def compute_matern_log_spectrum(scaled_frequencies: Tensor, smoothness: Tensor) -> Tensor:
    """The Matern log spectral density up to a constant, at frequency times lengthscale. Its limit is the RBF's."""
    return -(smoothness + 0.5) * (scaled_frequencies.square() / (2 * smoothness)).log1p()


def normalize_amplitudes(log_spectrum: Tensor) -> Tensor:
    """Amplitudes whose squares are proportional to the spectrum and sum to one."""
    return (log_spectrum.log_softmax(-1) / 2).exp()


def repeat_for_cosines(values: Tensor) -> Tensor:
    """Values of each frequency, laid out as `sine_features` lays out its sines and cosines."""
    return torch.cat([values, values], dim=-1)
