"""The basis for curves and surfaces: a Hilbert-space Gaussian process whose spectrum u sets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..checks import check_choice, check_minimum
from ..likelihoods import LIKELIHOODS, OUTCOMES, Likelihood
from ..linear_gaussian import LinearPredictor
from ..linear_gaussian.covariance import CovarianceMixturePosterior
from ..linear_gaussian.factorized import FactorizedPredictor, FeatureBlock
from ..nn import sine_features
from ..numerics import make_normal_sobol_points, make_sobol_points
from ..ranges import Extrapolation
from .base import Basis
from .extrapolation import (
    INNER_WINDOW,
    INPUT_HALF_WIDTH,
    OUTER_WINDOW,
    compute_extrapolation_variance,
    compute_outer_weight,
)
from .networks import HyperNetwork, LocalNetwork, LocalOutputs, exponentiate
from .spectra import compute_matern_log_spectrum, make_harmonic_frequencies, normalize_amplitudes, repeat_for_cosines

#: Default numbers of frequencies. Random features of several inputs need more than harmonics of one.
_NUM_HARMONICS = 64
_NUM_RANDOM_FREQUENCIES = 128
#: There is one coarse frequency for this many fine ones.
_COARSE_DIVISOR = 4
#: The most independent latent processes that several outputs mix, as in the linear model of coregionalization.
_MAX_PROCESSES = 4
#: The slopes of the soft steps that locate x relative to a changepoint.
_STEP_SLOPES = (1.0, 4.0, 16.0, 64.0)
#: The local network's variance is measured at this many inputs.
_NUM_PROBES = 16
#: With a lengthscale for each input, their coordinates of u start here.
_FIRST_INPUT_COORDINATE = 2
#: The standard deviation of the change in log lengthscale for a task that is noisier than training. It scored higher
#: than 0 and 0.5 on noisy validation curves, whether they were smoother than those of training, rougher or alike.
_LENGTHSCALE_PERTURBATION = 0.8
# The hypernetwork's outputs are divided by these, which lowers their effective learning rates.
_SLOPE_DIVISOR = 10
_CHANGEPOINT_DIVISOR = 4
_SPECTRUM_DIVISOR = 2


class InitialValues(NamedTuple):
    """The hyperparameters at u = 0 before training, in standardized units, and their derivatives in u."""

    log_amplitude: float = -0.6
    #: The noise scale before its softplus.
    noise: float = -2.5
    noise_slope: float = 0.3
    #: The coordinate of u that moves the lengthscale. The second moves the amplitudes, and the last the noise.
    lengthscale_coordinate: int = 0
    #: For one input. It grows with the root of their number, as distances do.
    lengthscale: float = INPUT_HALF_WIDTH / 5
    log_smoothness: float = 2.0
    log_trend_amplitude: float = -2.5
    log_slope: float = 0.6
    seasonal_lengthscale: float = 0.3
    seasonal_log_amplitude: float = -1.5


class Spectrum(NamedTuple):
    """Amplitudes are `[problems, processes, frequencies]`."""

    #: `[frequencies, x_dim]`, or `[problems, processes or 1, frequencies, x_dim]` where they depend on u.
    frequencies: Tensor
    amplitudes: Tensor
    #: `[frequencies]`: 1 for a frequency that fades beyond the training inputs, and 0 for one that continues.
    fades: Tensor


class FourierBasis(Basis):
    """Fourier features with a Matern spectrum that u sets, a linear trend, and features from a network of x and u.

        f(x) = mean(x, u) + learned(x, u) z_1 + gain(x, u) [ trend(x) z_2 + sum_k a_k(u) (sin w_k x, cos w_k x) z_3k ]

    For one input the w_k are harmonics: "Hilbert Space Methods for Reduced-Rank Gaussian Process Regression". For
    several they are quasi-random, and u sets their lengthscales: "Random Features for Large-Scale Kernel Machines". A
    hypernetwork gives the lengthscale, smoothness, amplitude and a free correction of each a_k.

    Args:
        num_frequencies: each gives a sine and a cosine. By default 64, and 128 for several inputs.
        rank: the number of learned features.
        width: of the hidden layers.
        heteroskedastic: whether the likelihood's parameters depend on x and u.
        outcome: a key of `likelihoods.OUTCOMES`, which names the default likelihood.
        per_input_lengthscales: whether u starts with a coordinate for each input's lengthscale (automatic relevance
            determination). They follow its first two, and one more follows them.
        offset_scales: for each output, the prior standard deviation of a further constant in each task.

    >>> pnp.bases.FourierBasis(1, 1, num_frequencies=8)(torch.zeros(2, 5, 1), torch.zeros(2, 3)).features.shape
    torch.Size([2, 5, 1, 26])
    """

    extrapolates_by_noise = True
    posterior_class = CovarianceMixturePosterior
    initial_values = InitialValues()
    frequencies: Tensor
    coarse_frequencies: Tensor

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        u_dim: int = 3,
        num_frequencies: int | None = None,
        rank: int = 4,
        width: int = 32,
        heteroskedastic: bool = True,
        num_likelihood_parameters: int = 1,
        outcome: str = "real",
        per_input_lengthscales: bool = False,
        offset_scales: Sequence[float] = (),
    ) -> None:
        if num_frequencies is None:
            num_frequencies = _NUM_HARMONICS if x_dim == 1 else _NUM_RANDOM_FREQUENCIES
        check_minimum(1, u_dim=u_dim, num_frequencies=num_frequencies, rank=rank, width=width)
        num_processes = min(y_dim, _MAX_PROCESSES)
        num_coarse = math.ceil(num_frequencies / _COARSE_DIVISOR)
        num_inner_features = rank + len(offset_scales) + num_processes * (1 + x_dim + 2 * num_frequencies)
        num_features = num_inner_features + num_processes * 2 * num_coarse
        super().__init__(
            x_dim, y_dim, u_dim=u_dim, num_features=num_features, num_likelihood_parameters=num_likelihood_parameters
        )
        #: The leading features, which are all that are not zero within the training inputs.
        self.num_inner_features = num_inner_features
        self.rank = rank
        self.outcome = check_choice("outcome", outcome, OUTCOMES)
        self.offset_scales = list(offset_scales)
        if len(offset_scales) not in (0, y_dim):
            raise ValueError(f"offset_scales is {offset_scales}; expected none, or one for each of {y_dim} outputs")
        if per_input_lengthscales:
            check_minimum(x_dim + _FIRST_INPUT_COORDINATE + 1, u_dim=u_dim)
        self.heteroskedastic = heteroskedastic
        self.supported_extrapolation = Extrapolation.SMALL_CONTEXTS | Extrapolation.X
        if x_dim == 1:  # Random features are too few for a long context.
            self.supported_extrapolation |= Extrapolation.LARGE_CONTEXTS
        self.register_buffer("frequencies", _make_frequencies(num_frequencies, x_dim, INNER_WINDOW.end))
        self.register_buffer("coarse_frequencies", _make_frequencies(num_coarse, x_dim, OUTER_WINDOW.end))
        # The seasonal entries serve `PeriodicBasis`, whose weights have the same shapes.
        shapes = dict(
            log_lengthscale=(num_processes, x_dim),
            seasonal_log_lengthscale=(num_processes, x_dim),
            log_smoothness=(num_processes, 1),
            seasonal_log_smoothness=(num_processes, 1),
            log_amplitude=(num_processes, 1),
            seasonal_log_amplitude=(num_processes, 1),
            spectrum_correction=(num_processes, num_frequencies),
            log_trend_amplitude=(num_processes, 1 + x_dim),
            mixing=(y_dim, num_processes),
            intercept=(y_dim, 1 + num_likelihood_parameters),
            slope=(y_dim, x_dim),
            changepoint=(x_dim,),
            film_scale=(width,),
            film_shift=(width,),
            seasonal_frequency_offset=(1,),
        )
        self.hypernetwork = HyperNetwork(u_dim, width, shapes)
        self.local_network = LocalNetwork(x_dim, y_dim, 1 + num_likelihood_parameters, rank, width)
        self._initialize_hyperparameters(per_input_lengthscales)

    def count_active_features(self, x: Tensor) -> int:
        return self.num_features if (x.abs() > INNER_WINDOW.start).any() else self.num_inner_features

    @property
    def is_factorized(self) -> bool:
        return self.uses_shared_computation and type(self).compute_shared is FourierBasis.compute_shared

    @property
    def num_perturbations(self) -> int:
        """One, which multiplies the lengthscales. A subclass that reads u itself might take it for its last entry."""
        return int(self.is_factorized)

    def get_output_scale_ratio(self) -> Tensor:
        return (1 + torch.tensor(self.offset_scales or [0.0] * self.y_dim).square()).sqrt()

    def build_likelihood(self, min_scale: float) -> Likelihood:
        return LIKELIHOODS[OUTCOMES[self.outcome]](self.y_dim, min_scale, "heteroskedastic")

    def compute_shared(self, x: Tensor, task_index: Tensor, u: Tensor, num_features: int) -> LinearPredictor:
        return self.compute_factorized(x, task_index, u, num_features).materialize()

    def compute_factorized(self, x: Tensor, task_index: Tensor, u: Tensor, num_features: int) -> FactorizedPredictor:
        """`compute_shared` with the Fourier features left as products of sines, amplitudes and gains."""
        u, perturbation = u.to(x.dtype).tensor_split([self.u_dim], dim=1)
        problem_x = x[task_index]
        hyperparameters = self.hypernetwork(u)
        if perturbation.shape[1]:
            log_factor = _LENGTHSCALE_PERTURBATION * perturbation[..., None]
            hyperparameters["log_lengthscale"] = hyperparameters["log_lengthscale"] + log_factor
        local = self._run_local_network(problem_x, u, hyperparameters)
        mixing = local.gain[..., None]
        if self.y_dim > 1:
            mixing = hyperparameters["mixing"][:, None] * mixing
        predictor = self._compute_local_predictor(problem_x, local, mixing, hyperparameters)

        def make_block(spectrum: Spectrum, compute_envelope: Callable[[Tensor], Tensor] | None = None) -> FeatureBlock:
            is_shared = spectrum.frequencies.dim() == 2
            inputs = x if is_shared else problem_x
            sines = _compute_sines(inputs, spectrum.frequencies[None, None] if is_shared else spectrum.frequencies)
            if compute_envelope is not None:
                sines = sines * compute_envelope(inputs)
            return FeatureBlock(sines, repeat_for_cosines(spectrum.amplitudes), task_index if is_shared else None)

        fine, coarse = self._compute_spectra(u, hyperparameters)
        if num_features == self.num_inner_features:
            return FactorizedPredictor(predictor, mixing, [make_block(fine)])
        blocks = [
            make_block(fine, lambda x: 1 - (1 - INNER_WINDOW(x)[..., None, None]) * repeat_for_cosines(fine.fades)),
            make_block(coarse, lambda x: compute_outer_weight(x, INNER_WINDOW(x))[..., None, None]),
        ]
        inner_weight = INNER_WINDOW(problem_x)
        if (inner_weight < 1).any():
            outer_weight = compute_outer_weight(problem_x, inner_weight)
            faded = (1 - inner_weight.square())[..., None] * (fine.amplitudes.square() * fine.fades).sum(-1)[:, None]
            restored = outer_weight.square()[..., None] * coarse.amplitudes.square().sum(-1)[:, None]
            lost_variance = (mixing.square() * (faded - restored).relu()[:, :, None]).sum(-1)
            local_variance = self._measure_local_variance(u, hyperparameters)
            variance = lost_variance + compute_extrapolation_variance(problem_x, inner_weight, local_variance)
            predictor = replace(predictor, residual_variance=variance)
        return FactorizedPredictor(predictor, mixing, blocks)

    def _compute_local_predictor(
        self, x: Tensor, local: LocalOutputs, mixing: Tensor, hyperparameters: dict[str, Tensor]
    ) -> LinearPredictor:
        """The mean, the likelihood's parameters, and the features other than the Fourier ones."""
        outputs = local.outputs + hyperparameters["intercept"][:, None]
        mean = outputs[..., 0] + x @ hyperparameters["slope"].mT / _SLOPE_DIVISOR
        parameters = outputs[..., 1:]
        if not self.heteroskedastic:
            intercept = self.hypernetwork.split(self.hypernetwork.linear_head.bias)["intercept"]
            parameters = intercept[:, 1:].expand_as(parameters)
        trend = F.pad(x / INPUT_HALF_WIDTH, (1, 0), value=1.0)[:, :, None]
        features = [
            local.features,
            FeatureBlock(trend, exponentiate(hyperparameters["log_trend_amplitude"])).mix(mixing),
        ]
        if self.offset_scales:
            features.append(x.new_tensor(self.offset_scales).diag().expand(*mean.shape, -1))
        return LinearPredictor(mean, torch.cat(features, dim=-1), parameters)

    def _run_local_network(self, x: Tensor, u: Tensor, hyperparameters: dict[str, Tensor]) -> LocalOutputs:
        positions = self._compute_positions(x, u, hyperparameters)
        clamped_x = x.clamp(-INNER_WINDOW.start, INNER_WINDOW.start)
        return self.local_network(clamped_x, positions, hyperparameters["film_scale"], hyperparameters["film_shift"])

    def _compute_positions(self, x: Tensor, u: Tensor, hyperparameters: dict[str, Tensor]) -> Tensor:
        """Soft steps at a changepoint, which u's last coordinate moves uniformly over the training inputs."""
        changepoint = INPUT_HALF_WIDTH * (2 * torch.special.ndtr(u[:, -1:]) - 1)
        changepoint = changepoint + hyperparameters["changepoint"] / _CHANGEPOINT_DIVISOR
        distance = x.clamp(-INNER_WINDOW.start, INNER_WINDOW.start) - changepoint[:, None]
        return (distance[..., None] * x.new_tensor(_STEP_SLOPES)).tanh()

    def _compute_spectra(
        self, u: Tensor, hyperparameters: dict[str, Tensor], count: int | None = None
    ) -> tuple[Spectrum, Spectrum]:
        """Of the first `count` fine frequencies, by default all, and of the coarse ones."""
        lengthscale = exponentiate(hyperparameters["log_lengthscale"])
        amplitude = exponentiate(hyperparameters["log_amplitude"])
        correction = self._get_spectrum_correction(hyperparameters)[..., :count]
        frequencies = self.frequencies[:count]
        coarse_frequencies = self.coarse_frequencies
        if self.x_dim > 1:
            amplitudes = amplitude * normalize_amplitudes(correction)
            coarse_amplitudes = (amplitude / len(coarse_frequencies) ** 0.5).expand(-1, -1, len(coarse_frequencies))
            frequencies = frequencies / lengthscale[:, :, None]
            coarse_frequencies = coarse_frequencies / lengthscale[:, :, None]
        else:
            smoothness = exponentiate(hyperparameters["log_smoothness"])
            log_spectrum = compute_matern_log_spectrum(frequencies[:, 0] * lengthscale, smoothness)
            amplitudes = amplitude * normalize_amplitudes(log_spectrum + correction)
            log_spacing_ratio = math.log(INNER_WINDOW.end / OUTER_WINDOW.end)
            coarse_log_spectrum = compute_matern_log_spectrum(coarse_frequencies[:, 0] * lengthscale, smoothness)
            coarse_log_spectrum = coarse_log_spectrum + log_spacing_ratio
            # A long lengthscale has nearly all of its spectrum below the fine frequencies, so take the larger total.
            log_total = log_spectrum.logsumexp(-1, keepdim=True).maximum(
                coarse_log_spectrum.logsumexp(-1, keepdim=True)
            )
            coarse_amplitudes = amplitude * ((coarse_log_spectrum - log_total) / 2).exp()
        fine = Spectrum(frequencies, amplitudes, amplitudes.new_ones(amplitudes.shape[-1]))
        return fine, Spectrum(coarse_frequencies, coarse_amplitudes, amplitudes.new_ones(len(self.coarse_frequencies)))

    def _get_spectrum_correction(self, hyperparameters: dict[str, Tensor]) -> Tensor:
        return hyperparameters["spectrum_correction"] / _SPECTRUM_DIVISOR

    def _measure_local_variance(self, u: Tensor, hyperparameters: dict[str, Tensor]) -> Tensor:
        """How much the local network's part of f varies over the training inputs: `[problems, y_dim]`."""
        probes = INPUT_HALF_WIDTH * (2 * make_sobol_points(_NUM_PROBES, self.x_dim) - 1)
        local = self._run_local_network(probes.to(u).expand(len(u), -1, -1), u, hyperparameters)
        return local.outputs[..., 0].var(1) + local.features.var(1).sum(-1)

    @torch.no_grad()
    def _initialize_hyperparameters(self, per_input_lengthscales: bool) -> None:
        """Start with tasks that differ in lengthscale, amplitude and noise, each along a coordinate of u."""
        initial = self.initial_values
        head = self.hypernetwork.linear_head
        value = self.hypernetwork.split(head.bias.zero_())
        slope = self.hypernetwork.split(head.weight.zero_())
        value["log_lengthscale"].fill_(math.log(initial.lengthscale * self.x_dim**0.5))
        value["seasonal_log_lengthscale"].fill_(math.log(initial.seasonal_lengthscale))
        value["log_amplitude"].fill_(initial.log_amplitude)
        value["seasonal_log_amplitude"].fill_(initial.seasonal_log_amplitude)
        value["log_trend_amplitude"].fill_(initial.log_trend_amplitude)
        value["intercept"][:, 1:] = initial.noise
        slope["intercept"][:, 1:, -1] = initial.noise_slope
        amplitude_coordinate = min(1, self.u_dim - 1)
        slope["log_trend_amplitude"][..., amplitude_coordinate] = initial.log_slope
        for prefix in "", "seasonal_":
            value[f"{prefix}log_smoothness"].fill_(initial.log_smoothness)
            slope[f"{prefix}log_lengthscale"][..., initial.lengthscale_coordinate] = initial.log_slope
            slope[f"{prefix}log_amplitude"][..., amplitude_coordinate] = initial.log_slope
        for index in range(self.x_dim if per_input_lengthscales else 0):
            slope["log_lengthscale"][:, index, _FIRST_INPUT_COORDINATE + index] = initial.log_slope
        for output, weights in enumerate(value["mixing"]):
            weights[output % len(weights)] = 1


def _make_frequencies(count: int, x_dim: int, half_period: float) -> Tensor:
    if x_dim == 1:
        return make_harmonic_frequencies(count, half_period)[:, None]
    return make_normal_sobol_points(count, x_dim).float()


def _compute_sines(x: Tensor, frequencies: Tensor) -> Tensor:
    """`[problems, points, processes, 2 * count]`, from `frequencies` `[problems or 1, processes, count, x_dim]`."""
    matrix = frequencies.flatten(1, 2).mT
    phases = x * matrix if x.shape[-1] == 1 else x @ matrix
    return sine_features(phases.unflatten(-1, frequencies.shape[1:3]))
