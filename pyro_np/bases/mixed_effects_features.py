"""The fixed functions of the inputs from which `MixedEffectsBasis` is built."""

import math

import torch
from torch import Tensor

from ..nn import sine_features
from ..numerics import make_normal_sobol_points

#: Random features of several inputs: their number of frequencies, and the range of their inverse lengthscales.
NUM_RANDOM_FREQUENCIES = 24
_INVERSE_LENGTHSCALES = (1, 4)
#: Centres the square of a uniform variable on [-1, 1].
MEAN_SQUARE = 1 / 3
#: Warped inputs stay within this distance of [-1, 1], and so inside the half period of the Fourier features.
_SATURATION = 0.8
#: The rate at which a variance function's initial term decays with warped time.
_INITIAL_DECAY = 6


def warp_inputs(x: Tensor, strength: Tensor) -> Tensor:
    """A logarithmic map of [-1, 1] onto itself, which is the identity as `strength` nears 0. It is linear below -1."""
    scaled = strength * (x + 1) / 2
    return 2 * (scaled.relu().log1p() - (-scaled).relu()) / strength.log1p() - 1


def saturate_inputs(x: Tensor) -> Tensor:
    """The identity on [-1, 1], and bounded beyond it, so that Fourier features do not repeat."""
    clamped = x.clamp(-1, 1)
    return clamped + _SATURATION * ((x - clamped) / _SATURATION).tanh()


def compute_variance_features(time: Tensor, population_curve: Tensor) -> Tensor:
    """The five functions of `VarianceFunction`, on a new last axis."""
    initial = (-_INITIAL_DECAY * (time + 1)).exp()
    return torch.stack([torch.ones_like(time), time, time.square() - MEAN_SQUARE, population_curve, initial], dim=-1)


def compute_random_features(x: Tensor) -> Tensor:
    """Random Fourier features of all inputs together, with a total variance of one."""
    directions = make_normal_sobol_points(NUM_RANDOM_FREQUENCIES, x.shape[-1]).to(x)
    magnitudes = torch.linspace(*_INVERSE_LENGTHSCALES, NUM_RANDOM_FREQUENCIES).to(x) / math.sqrt(x.shape[-1])
    return sine_features(x @ directions.T * magnitudes) / math.sqrt(NUM_RANDOM_FREQUENCIES)
