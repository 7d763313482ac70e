"""The priors of `MixedEffectsBasis`'s hyperparameters, in standardized units.

They were chosen on validation splits of four public tables, and on simulated curves with an early peak.
"""

import math
from typing import NamedTuple

#: A log standard deviation that removes a term.
_DISABLED = -12.0


class Normal(NamedTuple):
    """An independent Gaussian prior. With a `scale` of zero the hyperparameter is fixed."""

    loc: float
    scale: float


_ZERO = Normal(0.0, 0.0)
_OFF = Normal(_DISABLED, 0.0)


class RandomEffectScales(NamedTuple):
    """The log standard deviations of a series' random effects."""

    intercept: Normal = Normal(-0.7, 1.0)
    slope: Normal = Normal(-1.5, 1.0)
    #: Of its multiple of the population curve.
    curve: Normal = Normal(-2.0, 1.0)


class RandomEffectCouplings(NamedTuple):
    """The entries below the diagonal of the random effects' unit lower-triangular factor."""

    slope_on_intercept: Normal = Normal(0.0, 0.7)
    curve_on_intercept: Normal = Normal(0.0, 0.7)
    curve_on_slope: Normal = Normal(0.0, 0.7)


class VarianceFunction(NamedTuple):
    """The coefficients of a log scale on five functions of time."""

    constant: Normal
    linear: Normal = _ZERO
    quadratic: Normal = _ZERO
    population_curve: Normal = _ZERO
    #: Of a term that decays quickly after the first time point.
    initial: Normal = _ZERO


class ResidualProcess(NamedTuple):
    """A series' own Matern process."""

    log_lengthscale: Normal = Normal(-0.2, 0.7)
    log_smoothness: Normal = Normal(0.4, 0.5)
    #: The logit of the fraction of its value at the first time point that is subtracted throughout.
    anchoring: Normal = Normal(0.0, 1.5)


class RandomCoefficientScales(NamedTuple):
    """The log standard deviations of a series' own season, and of its responses to time-varying covariates."""

    season: Normal = Normal(-2.5, 1.5)
    linear_response: Normal = Normal(-2.5, 1.5)
    nonlinear_response: Normal = Normal(-2.5, 1.5)


class Loadings(NamedTuple):
    """How one coordinate of u moves a series' hyperparameters. With the trends, a quiet start may end loud."""

    log_amplitude: Normal = Normal(0.0, 0.15)
    log_noise: Normal = Normal(0.0, 0.15)
    log_amplitude_trend: Normal = Normal(0.0, 0.1)
    log_noise_trend: Normal = Normal(0.0, 0.1)
    log_random_effect_scale: Normal = Normal(0.0, 0.1)
    log_lengthscale: Normal = Normal(0.0, 0.15)
    intercept: Normal = Normal(0.0, 0.1)
    slope: Normal = Normal(0.0, 0.1)


class PopulationScales(NamedTuple):
    """Of the fixed effects: the population's Matern process, its season, and the covariates' effects."""

    log_amplitude: Normal = Normal(-1.0, 1.5)
    log_lengthscale: Normal = Normal(-0.2, 0.7)
    log_smoothness: Normal = Normal(0.9, 0.5)
    log_season: Normal = Normal(-1.5, 1.5)
    log_linear_effect: Normal = Normal(-1.5, 1.0)
    log_time_interaction: Normal = Normal(-2.0, 1.0)
    log_nonlinear_effect: Normal = Normal(-2.5, 1.0)


class SerialCorrelationPriors(NamedTuple):
    """Of the Ornstein-Uhlenbeck part of the noise. They are wide enough for white noise and for a random walk."""

    #: Of the noise variance.
    logit_fraction: Normal = Normal(0.0, 3.0)
    #: In time steps.
    log_lengthscale: Normal = Normal(1.5, 2.0)


SERIAL_CORRELATION_PRIORS = SerialCorrelationPriors()
_TIME_COEFFICIENTS = Normal(0.0, 0.3), Normal(0.0, 0.4), Normal(0.0, 0.5)
_NO_LOADINGS = Loadings(*[_ZERO] * len(Loadings._fields))


class MixedEffectsPriors(NamedTuple):
    """All priors. The defaults are those of the flexible model."""

    random_effects: RandomEffectScales = RandomEffectScales()
    couplings: RandomEffectCouplings = RandomEffectCouplings()
    log_amplitude: VarianceFunction = VarianceFunction(Normal(-1.3, 1.2), Normal(0.0, 0.5), *_TIME_COEFFICIENTS)
    log_noise: VarianceFunction = VarianceFunction(Normal(-2.0, 1.5), Normal(0.0, 0.4), *_TIME_COEFFICIENTS)
    process: ResidualProcess = ResidualProcess()
    random_coefficients: RandomCoefficientScales = RandomCoefficientScales()
    #: One for each coordinate of u. They start as a series' overall scale, its noise, and their trends.
    amplitude_loadings: Loadings = Loadings(
        Normal(0.3, 0.15), Normal(0.1, 0.15), log_random_effect_scale=Normal(0.1, 0.1)
    )
    noise_loadings: Loadings = Loadings(log_noise=Normal(0.25, 0.15))
    trend_loadings: Loadings = Loadings(log_amplitude_trend=Normal(0.4, 0.1), log_noise_trend=Normal(0.3, 0.1))
    #: These are integrated over, and the others are optimized.
    population: PopulationScales = PopulationScales()

    def get_optimized_groups(self) -> dict[str, tuple[Normal, ...]]:
        """By name, in the order of `MixedEffectsBasis.whitened_hyperparameters`."""
        return {name: priors for name, priors in self._asdict().items() if name != "population"}


def _make_homogeneous_priors(**groups: tuple[Normal, ...]) -> MixedEffectsPriors:
    """Series share their hyperparameters, and have a correlated random intercept and slope."""
    return MixedEffectsPriors(
        random_effects=RandomEffectScales(Normal(-0.7, 2.0), Normal(-1.5, 2.0), _OFF),
        couplings=RandomEffectCouplings(Normal(0.0, 1.0), _ZERO, _ZERO),
        amplitude_loadings=_NO_LOADINGS,
        noise_loadings=_NO_LOADINGS,
        trend_loadings=_NO_LOADINGS,
        **groups,  # type: ignore[arg-type]
    )


#: The default, and two restricted models that reports use as baselines.
FORMS: frozendict[str, MixedEffectsPriors] = frozendict(
    {
        "flexible": MixedEffectsPriors(),
        "GP": _make_homogeneous_priors(
            log_amplitude=VarianceFunction(Normal(-1.3, 2.0), linear=Normal(0.0, 1.0)),
            log_noise=VarianceFunction(Normal(-2.0, 2.0), linear=Normal(0.0, 1.0)),
            process=ResidualProcess(Normal(-0.2, 1.0), Normal(math.log(1.5), 0.0), anchoring=_OFF),
        ),
        "mixed model": _make_homogeneous_priors(
            log_amplitude=VarianceFunction(_OFF),
            log_noise=VarianceFunction(Normal(-2.0, 2.0)),
            random_coefficients=RandomCoefficientScales(_OFF, _OFF, _OFF),
            population=PopulationScales(
                log_amplitude=_OFF,
                log_lengthscale=_ZERO,
                log_smoothness=_ZERO,
                log_linear_effect=Normal(0.0, 1.0),
                log_time_interaction=_OFF,
                log_nonlinear_effect=_OFF,
            ),
        ),
    }
)
