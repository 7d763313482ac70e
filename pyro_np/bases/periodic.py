"""The basis for curves with a season whose period may differ between tasks."""

import math
from typing import Any

import torch
from torch import Tensor

from .extrapolation import INPUT_HALF_WIDTH
from .fourier import FourierBasis, InitialValues, Spectrum
from .networks import exponentiate
from .spectra import compute_matern_log_spectrum, normalize_amplitudes

#: The distribution of the log frequency is piecewise uniform between this many quantiles, which omit the extremes.
_NUM_QUANTILES = 17
_EXTREME_LEVEL = 0.02
#: Before `initialize_from_data`, from 2^1 to 2^5 cycles within the training inputs.
_DEFAULT_LOG2_CYCLES = (1, 5)
#: The fraction of the frequencies that are harmonics of the season.
_SEASONAL_FRACTION = 3 / 8
#: The inverse width, in radians, of the pulse that marks the start of each cycle.
_PULSE_SHARPNESS = 3.0
#: The evidence is so sharp in a frequency that training may move it only slowly.
_FREQUENCY_OFFSET_DIVISOR = 1000
# Scale the phase inputs and the learned features up at initialization, and the other inputs down. Otherwise the
# independent harmonic coefficients absorb a waveform common to all tasks, and the local network gets little gradient.
_PHASE_INPUT_GAIN = 6
_OTHER_INPUT_GAIN = 0.1
_LEARNED_FEATURE_GAIN = 10


class PeriodicBasis(FourierBasis):
    """`FourierBasis` of one input, with 3/8 of its frequencies replaced by the harmonics of a season.

    u's first coordinate sets the season's frequency, and its last the phase of a waveform that tasks share. The
    harmonics continue beyond the training inputs. The options are `FourierBasis`'s.
    """

    initial_values = InitialValues(log_amplitude=-3.0, noise=-1.5, noise_slope=0.0, lengthscale_coordinate=-1)
    #: Evenly spaced quantiles of the season's log angular frequency.
    log_frequency_quantiles: Tensor

    def __init__(self, x_dim: int, y_dim: int, **options: Any) -> None:
        if x_dim != 1:
            raise ValueError(f"x_dim is {x_dim}; a PeriodicBasis expects one input")
        super().__init__(x_dim, y_dim, **options)
        self.num_harmonics = int(_SEASONAL_FRACTION * len(self.frequencies))
        self.register_buffer("log_frequency_quantiles", torch.zeros(_NUM_QUANTILES))
        if self.frequencies.is_meta:  # A module without storage has shapes only.
            return
        cycles = torch.logspace(*_DEFAULT_LOG2_CYCLES, _NUM_QUANTILES, base=2)
        self.initialize_from_data(math.pi / INPUT_HALF_WIDTH * cycles)
        with torch.no_grad():
            network = self.local_network
            plain_weights, phase_weights, sine_weights = network.input_layer.weight.split(network.input_sizes, dim=1)
            plain_weights.mul_(_OTHER_INPUT_GAIN)
            sine_weights.mul_(_OTHER_INPUT_GAIN)
            phase_weights.mul_(_PHASE_INPUT_GAIN)
            network.get_feature_weights().mul_(_LEARNED_FEATURE_GAIN)

    def initialize_from_data(self, frequencies: Tensor) -> None:
        """Give the season's angular frequency the empirical distribution of these, in the basis's units."""
        levels = torch.linspace(_EXTREME_LEVEL, 1 - _EXTREME_LEVEL, _NUM_QUANTILES).to(frequencies)
        self.log_frequency_quantiles.copy_(frequencies.log().quantile(levels))

    def _compute_frequency(self, u: Tensor, hyperparameters: dict[str, Tensor]) -> Tensor:
        """By the inverse CDF of u's first coordinate: `[problems, 1]`."""
        position = torch.special.ndtr(u[:, :1]) * (_NUM_QUANTILES - 1)
        index = position.detach().long().clamp(max=_NUM_QUANTILES - 2)
        quantiles = self.log_frequency_quantiles
        log_frequency = quantiles[index].lerp(quantiles[index + 1], position - index)
        return (log_frequency + hyperparameters["seasonal_frequency_offset"] / _FREQUENCY_OFFSET_DIVISOR).exp()

    def _compute_positions(self, x: Tensor, u: Tensor, hyperparameters: dict[str, Tensor]) -> Tensor:
        """The sine and cosine of the phase, and an even and an odd pulse at the start of each cycle."""
        initial_phase = math.pi * (2 * torch.special.ndtr(u[:, -1:]) - 1)
        phase = x * self._compute_frequency(u, hyperparameters)[:, None] - initial_phase[:, None]
        sine = phase.sin()
        cosine = phase.cos()
        pulse = 1 / (1 + _PULSE_SHARPNESS**2 * 2 * (1 - cosine))
        return torch.stack([sine, cosine, 2 * pulse, 2 * _PULSE_SHARPNESS * sine * pulse], dim=-1)

    def _compute_spectra(
        self, u: Tensor, hyperparameters: dict[str, Tensor], count: int | None = None
    ) -> tuple[Spectrum, Spectrum]:
        count = len(self.frequencies) - self.num_harmonics
        fine, coarse = super()._compute_spectra(u, hyperparameters, count)
        orders = torch.arange(1, self.num_harmonics + 1).to(u)
        lengthscale = exponentiate(hyperparameters["seasonal_log_lengthscale"])
        smoothness = exponentiate(hyperparameters["seasonal_log_smoothness"])
        log_spectrum = compute_matern_log_spectrum(orders * lengthscale, smoothness)
        log_spectrum = log_spectrum + self._get_spectrum_correction(hyperparameters)[..., count:]
        amplitudes = exponentiate(hyperparameters["seasonal_log_amplitude"]) * normalize_amplitudes(log_spectrum)
        harmonics = (self._compute_frequency(u, hyperparameters) * orders)[:, None, :, None]
        combined = Spectrum(
            frequencies=torch.cat([fine.frequencies.expand(len(u), 1, -1, -1), harmonics], dim=2),
            amplitudes=torch.cat([fine.amplitudes, amplitudes], dim=-1),
            fades=torch.cat([fine.fades, torch.zeros_like(orders)]),
        )
        return combined, coarse
