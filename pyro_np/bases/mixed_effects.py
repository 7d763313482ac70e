"""The basis for tables: a nonparametric mixed-effects model, whose priors keep it linear until the series show more."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..checks import check_choice, get_choice
from ..likelihoods import LIKELIHOODS, OUTCOMES, Likelihood
from ..likelihoods.base import invert_softplus
from ..likelihoods.combined import combine_likelihoods
from ..linear_gaussian import LinearPredictor, MixturePosterior
from ..linear_gaussian.correlated import CorrelatedMixturePosterior, SerialCorrelation
from ..linear_gaussian.level_shifts import add_level_shifts
from ..nn import sine_features
from ..ranges import Extrapolation
from .base import Basis
from .mixed_effects_features import (
    MEAN_SQUARE,
    NUM_RANDOM_FREQUENCIES,
    compute_random_features,
    compute_variance_features,
    saturate_inputs,
    warp_inputs,
)
from .mixed_effects_priors import FORMS, SERIAL_CORRELATION_PRIORS, Normal
from .spectra import compute_matern_log_spectrum, make_harmonic_frequencies, normalize_amplitudes, repeat_for_cosines

#: The coordinates of u that move a series' hyperparameters. A scale mixture has one more.
U_DIM = 3
#: A random intercept, slope and multiple of the population curve.
_NUM_RANDOM_EFFECTS = 3
#: The prior standard deviations of the population's intercept, slope, and curvature beyond either end of the data.
_POPULATION_TREND_SCALES = (3.0, 2.0, 0.5, 0.5)
#: Of the harmonics of time.
_HALF_PERIOD = 2
#: The prior standard deviation of a level shift's height.
_LEVEL_SHIFT_SCALE = 2.0
#: A short series has too few rows to overcome the general prior odds of extra noise, so it gets this multiple of them.
_NOISE_ODDS_FACTOR = 10
#: How many prior standard deviations a hyperparameter may move, so that a line search cannot overflow.
_MAX_DEVIATIONS = 8
#: Variance functions follow the standardized population curve within this bound.
_MAX_CURVE = 3
#: A lower bound on the noise before it is scaled, which keeps the regression of a large series well conditioned.
_MIN_SOFTPLUS = 1e-4


class DesignMatrices(NamedTuple):
    """The features that depend on no hyperparameter: each `[tasks, points, size]`."""

    time: Tensor
    warped_time: Tensor
    #: Of the fixed effects.
    population: Tensor
    #: Of a series' own process.
    process: Tensor
    #: Of a series' own season and responses to time-varying covariates.
    random_coefficients: Tensor


class MixedEffectsBasis(Basis):
    """Fixed effects with a Gaussian posterior, and random effects for each series.

        f(t, c) = population(t, c) + intercept + slope t + amplitude(t) process(t) + season(t) + response(c)

    The first input t is time, and the others c are covariates. The population curve is linear in fixed features, and
    a root of its posterior covariance gives further columns of the basis. The other terms are a series' own: see
    "Random-Effects Models for Longitudinal Data". u lets their scales differ between series, which gives heavy tails.
    The estimator `VariationalEM` trains it.

    Args:
        form: a key of `mixed_effects_priors.FORMS`.
        outcome: a key of `likelihoods.OUTCOMES`, or one for each output, which names the default likelihood.
        num_frequencies, num_population_frequencies: of a series' own process, and of the population's.
        num_harmonics: of each season.
        time_varying_inputs: the indices of the covariates that change within a series.
        heteroskedastic: whether the noise depends on time and on the series.
        serial_correlation: whether the noise has an Ornstein-Uhlenbeck part, for detail finer than the frequencies.
        scale_mixture: whether a further coordinate of u multiplies the whole series, for sizes that differ widely.
        level_shifts: whether contamination includes a step in a series' level, and favours extra noise in short series.
    """

    input_half_width = 1.0
    supported_extrapolation = (
        Extrapolation.X | Extrapolation.GAPS | Extrapolation.SMALL_CONTEXTS | Extrapolation.LARGE_CONTEXTS
    )
    #: For each input, the strength of `warp_inputs`.
    warp_strength: Tensor
    #: Each season's angular frequency.
    seasonal_frequencies: Tensor
    #: With serial correlation: the usual time between rows.
    time_step: Tensor
    #: With a scale mixture: the mean and standard deviation of a series' log scale, `[2, y_dim]`.
    log_scale_moments: Tensor
    #: The fixed effects' posterior: its mean `[y_dim, P]`, and a root of its covariance `[y_dim * P, y_dim * P]`.
    population_mean: Tensor
    population_root: Tensor

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        form: str = "flexible",
        outcome: str | Sequence[str] = "real",
        num_frequencies: int = 16,
        num_population_frequencies: int = 16,
        num_harmonics: Sequence[int] = (),
        time_varying_inputs: Sequence[int] = (),
        heteroskedastic: bool = True,
        serial_correlation: bool = False,
        scale_mixture: bool = False,
        level_shifts: bool = False,
    ) -> None:
        num_random_features = 2 * NUM_RANDOM_FREQUENCIES
        coefficient_sizes = (
            2 * sum(num_harmonics),
            len(time_varying_inputs),
            num_random_features if time_varying_inputs else 0,
        )
        series_size = _NUM_RANDOM_EFFECTS + 2 * num_frequencies + sum(coefficient_sizes)
        population_size = len(_POPULATION_TREND_SCALES) + 2 * (num_population_frequencies + sum(num_harmonics))
        if x_dim > 1:  # Each covariate has two linear effects and two interactions with time.
            population_size += 4 * (x_dim - 1) + num_random_features
        super().__init__(
            x_dim,
            y_dim,
            u_dim=U_DIM + scale_mixture,
            num_features=y_dim * (series_size + population_size + level_shifts),
        )
        self.form = form
        self.priors = get_choice("form", form, FORMS)
        self.outcomes = [outcome] * y_dim if isinstance(outcome, str) else list(outcome)
        for name in self.outcomes:
            check_choice("outcome", name, OUTCOMES)
        self.num_frequencies = num_frequencies
        self.num_population_frequencies = num_population_frequencies
        self.num_harmonics = list(num_harmonics)
        self.time_varying_inputs = list(time_varying_inputs)
        self.heteroskedastic = heteroskedastic
        self.serial_correlation = serial_correlation
        self.scale_mixture = scale_mixture
        self.level_shifts = level_shifts
        self._coefficient_sizes = coefficient_sizes
        num_hyperparameters = sum(map(len, self.priors.get_optimized_groups().values()))
        #: Each is its distance from its prior's mean, in standard deviations.
        self.whitened_hyperparameters = nn.Parameter(torch.zeros(y_dim, num_hyperparameters))
        #: Below its diagonal: twice the loading of each output on the random effects of earlier ones.
        self.output_mixing = nn.Parameter(torch.zeros(y_dim, y_dim))
        self.register_buffer("warp_strength", torch.ones(x_dim))
        self.register_buffer("seasonal_frequencies", torch.zeros(len(num_harmonics)))
        self.register_buffer("population_mean", torch.zeros(y_dim, population_size))
        self.register_buffer("population_root", torch.zeros(y_dim * population_size, y_dim * population_size))
        if serial_correlation:
            self.posterior_class = CorrelatedMixturePosterior
            self.whitened_correlation = nn.Parameter(torch.zeros(y_dim, len(SERIAL_CORRELATION_PRIORS)))
            self.register_buffer("time_step", torch.ones(()))
        if scale_mixture:
            self.register_buffer("log_scale_moments", torch.zeros(2, y_dim))

    def build_likelihood(self, min_scale: float) -> Likelihood:
        classes = [LIKELIHOODS[OUTCOMES[name]] for name in self.outcomes]
        if len(set(classes)) == 1:
            return classes[0](self.y_dim, min_scale, "heteroskedastic")
        return combine_likelihoods([part(1, min_scale, "heteroskedastic") for part in classes], min_scale)

    def compute_shared(self, x: Tensor, task_index: Tensor, u: Tensor, num_features: int) -> LinearPredictor:
        design = self.compute_design_matrices(x)
        series = self.compute_series_predictor(design, task_index, u[:, :U_DIM])
        root = self.population_root.unflatten(0, self.population_mean.shape).transpose(0, 1).flatten(1)
        population_features = (design.population @ root)[task_index].unflatten(-1, (self.y_dim, -1))
        terms = [series.features, population_features]
        if self.level_shifts:
            shift_time = u[:, self.u_dim, None] if u.shape[1] > self.u_dim else math.inf
            step = _LEVEL_SHIFT_SCALE * (x[task_index, :, 0] >= shift_time)
            terms.append(step[..., None, None] * torch.eye(self.y_dim).to(x))
        features = torch.cat(terms, dim=-1)
        if not self.scale_mixture:
            return LinearPredictor(series.mean, features, series.likelihood_parameters)
        log_scale_mean, log_scale_stddev = self.log_scale_moments
        scale = (log_scale_mean + log_scale_stddev * u[:, U_DIM, None].to(x)).exp()[:, None, :, None]
        noise = _scale_noise(series.likelihood_parameters, scale)
        return LinearPredictor(series.mean * scale[..., 0], features * scale, noise)

    def extend_posterior(self, posterior: MixturePosterior, fixed: MixturePosterior) -> MixturePosterior:
        if not self.level_shifts:
            return posterior
        if posterior.contamination is not None and not self.serial_correlation:
            log_factor = math.log(_NOISE_ODDS_FACTOR) * (posterior.contamination.noise_factor > 1)
            nodes = posterior.nodes._replace(log_weights=posterior.nodes.log_weights + log_factor)
            with torch.no_grad():
                log_joint = posterior.compute_log_joint() + log_factor
            posterior = posterior.extend_nodes(nodes, log_joint, posterior.contamination)
        return add_level_shifts(posterior, fixed)

    def compute_serial_correlation(self) -> SerialCorrelation:
        whitened = self.whitened_correlation.double().clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        logit_fraction, log_lengthscale = _unwhiten(SERIAL_CORRELATION_PRIORS, whitened).T
        return SerialCorrelation(logit_fraction.sigmoid(), self.time_step * log_lengthscale.exp())

    def compute_design_matrices(self, x: Tensor) -> DesignMatrices:
        warped = saturate_inputs(warp_inputs(x, self.warp_strength))
        time = x[..., :1]
        warped_time = warped[..., :1]
        counts = torch.tensor(self.num_harmonics, dtype=torch.long, device=x.device)
        season = sine_features(time * self.seasonal_frequencies.repeat_interleave(counts) * self._get_harmonic_orders())
        overshoot = torch.cat([time - 1, -1 - time], dim=-1).relu()
        population = [
            torch.ones_like(time),
            time,
            overshoot.square() / (1 + overshoot),
            sine_features(warped_time * self._get_frequencies(self.num_population_frequencies)),
            season,
        ]
        if self.x_dim > 1:
            covariates = warped[..., 1:]
            population += [x[..., 1:], covariates]
            population += [covariates * warped_time, covariates * (warped_time.square() - MEAN_SQUARE)]
            population.append(compute_random_features(warped))
        random_coefficients = [season]
        if self.time_varying_inputs:
            varying = warped[..., self.time_varying_inputs]
            random_coefficients += [varying, compute_random_features(torch.cat([warped_time, varying], dim=-1))]
        process = sine_features(warped_time * self._get_frequencies(self.num_frequencies))
        return DesignMatrices(time, warped_time, torch.cat(population, -1), process, torch.cat(random_coefficients, -1))

    def compute_series_predictor(self, design: DesignMatrices, task_index: Tensor, u: Tensor) -> LinearPredictor:
        """A series' own terms, around the posterior mean of the population curve."""
        values = self.compute_hyperparameters()
        time = design.time.expand(-1, -1, self.y_dim)
        population_curve = design.population @ self.population_mean.T
        clamped_time = design.warped_time.expand_as(population_curve).clamp(-1, 1)
        clamped_curve = population_curve.clamp(-_MAX_CURVE, _MAX_CURVE)
        variance_features = compute_variance_features(clamped_time, clamped_curve)

        # This series' departures from the shared hyperparameters, in the order of `Loadings`.
        loadings = torch.stack([values[f"{name}_loadings"] for name in ("amplitude", "noise", "trend")], dim=1)
        departures = torch.einsum("pk,ykm->mpy", u.to(time), loadings)[:, :, None]
        amplitude_shift, noise_shift = departures[:2] + departures[2:4] * clamped_time[task_index]
        random_effect_shift, lengthscale_shift, intercept, slope = departures[4:]

        mean = population_curve[task_index] + intercept + slope * time[task_index] / 2
        noise = values["log_noise"][:, 0]
        if self.heteroskedastic:
            noise = (variance_features * values["log_noise"]).sum(-1)[task_index] + noise_shift
        if self.serial_correlation:
            # The hyperparameter is the noise from one row to the next, which the data identify best.
            fraction, lengthscale = self.compute_serial_correlation()
            noise = _scale_noise(noise, (1 - fraction * (-self.time_step / lengthscale).exp()).rsqrt().to(noise))
        random_effects = self._compute_random_effects(time, clamped_curve, values)
        process, spectrum = self._compute_process(design, variance_features, lengthscale_shift, values)
        terms = [
            random_effects[task_index] * random_effect_shift.exp()[..., None],
            process[task_index] * spectrum * amplitude_shift.exp()[..., None],
            (design.random_coefficients[:, :, None] * self._compute_coefficient_scales(values))[task_index],
        ]
        features = torch.cat(terms, dim=-1)
        if self.y_dim > 1:
            mixing = torch.eye(self.y_dim).to(time) + self.output_mixing.tril(-1) / 2
            features = (mixing[..., None] * features[:, :, None]).flatten(3)
        return LinearPredictor(mean, features, noise.expand_as(mean)[..., None])

    def compute_hyperparameters(self) -> dict[str, Tensor]:
        """Each group of `MixedEffectsPriors` by name: `[y_dim, size]`."""
        groups = self.priors.get_optimized_groups()
        whitened = self.whitened_hyperparameters.clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        values = _unwhiten([*priors for priors in groups.values()], whitened)
        return dict(zip(groups, values.split(list(map(len, groups.values())), dim=1), strict=True))

    def compute_population_scales(self, whitened: Tensor) -> Tensor:
        """The prior standard deviation of each fixed effect, for `[count, 7]` whitened `PopulationScales`."""
        values = _unwhiten(self.priors.population, whitened).T[..., None]
        log_amplitude, log_lengthscale, log_smoothness = values[:3]
        season, linear_effect, time_interaction, nonlinear_effect = values[3:].exp()
        spectrum = self._compute_spectrum(self.num_population_frequencies, log_lengthscale, log_smoothness)
        scales = [
            whitened.new_tensor(_POPULATION_TREND_SCALES).expand(len(whitened), -1),
            log_amplitude.exp() * spectrum,
            season / repeat_for_cosines(self._get_harmonic_orders()),
        ]
        if self.x_dim > 1:
            scales += [scale.expand(-1, 2 * (self.x_dim - 1)) for scale in (linear_effect, time_interaction)]
            scales.append(nonlinear_effect.expand(-1, 2 * NUM_RANDOM_FREQUENCIES))
        return torch.cat(scales, dim=1).repeat(1, self.y_dim)

    @torch.no_grad()
    def inflate_random_effects(self, log_factor: float) -> None:
        """Multiply the standard deviations of the random effects, and the amplitude of a series' own process."""
        groups = self.priors.get_optimized_groups()
        views = dict(zip(groups, self.whitened_hyperparameters.split(list(map(len, groups.values())), 1), strict=True))
        for index, prior in enumerate(self.priors.random_effects):
            views["random_effects"][:, index] += log_factor / prior.scale
        views["log_amplitude"][:, 0] += log_factor / self.priors.log_amplitude.constant.scale

    def _compute_random_effects(self, time: Tensor, curve: Tensor, values: dict[str, Tensor]) -> Tensor:
        slope_on_intercept, curve_on_intercept, curve_on_slope = values["couplings"].T
        columns = [1 + slope_on_intercept * time + curve_on_intercept * curve, time + curve_on_slope * curve, curve]
        return torch.stack(columns, dim=-1) * values["random_effects"].exp()

    def _compute_process(
        self, design: DesignMatrices, variance_features: Tensor, lengthscale_shift: Tensor, values: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The Fourier features of a series' own process for each task, and their amplitudes for each problem."""
        log_lengthscale, log_smoothness, anchoring = values["process"].T
        at_first_time = sine_features(-self._get_frequencies(self.num_frequencies))
        features = design.process[:, :, None] - anchoring.sigmoid()[:, None] * at_first_time
        amplitude = (variance_features * values["log_amplitude"]).sum(-1, keepdim=True).exp()
        log_lengthscale = (log_lengthscale + lengthscale_shift)[..., None]
        return features * amplitude, self._compute_spectrum(
            self.num_frequencies, log_lengthscale, log_smoothness[:, None]
        )

    def _compute_coefficient_scales(self, values: dict[str, Tensor]) -> Tensor:
        """`[y_dim, size]`. A harmonic's scale falls as the inverse of its order."""
        season, linear_response, nonlinear_response = values["random_coefficients"].exp().T[..., None]
        _, num_linear, num_nonlinear = self._coefficient_sizes
        scales = [
            season / repeat_for_cosines(self._get_harmonic_orders()),
            linear_response.expand(-1, num_linear),
            nonlinear_response.expand(-1, num_nonlinear),
        ]
        return torch.cat(scales, dim=1)

    def _compute_spectrum(self, count: int, log_lengthscale: Tensor, log_smoothness: Tensor) -> Tensor:
        scaled_frequencies = self._get_frequencies(count) * log_lengthscale.exp()
        log_spectrum = compute_matern_log_spectrum(scaled_frequencies, log_smoothness.exp())
        return repeat_for_cosines(normalize_amplitudes(log_spectrum))

    def _get_frequencies(self, count: int) -> Tensor:
        return make_harmonic_frequencies(count, _HALF_PERIOD).to(self.warp_strength)

    def _get_harmonic_orders(self) -> Tensor:
        return self.warp_strength.new_tensor([*range(1, count + 1) for count in self.num_harmonics])


def _unwhiten(priors: Sequence[Normal], whitened: Tensor) -> Tensor:
    loc, scale = whitened.new_tensor(priors).T
    return loc + scale * whitened


def _scale_noise(parameter: Tensor, factor: Tensor) -> Tensor:
    """The noise parameter whose softplus is `factor` times that of `parameter`."""
    return invert_softplus(factor * (F.softplus(parameter) + _MIN_SOFTPLUS))
