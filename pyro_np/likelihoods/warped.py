"""A Gaussian on a transform of y, as in "Warped Gaussian Processes"."""

from functools import cached_property
from typing import Any, NamedTuple

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import constraints

from ..numerics import make_gauss_hermite_rule

_MOMENT_ABSCISSAE = 24
#: Keeps the logit finite outside its domain.
_MIN_DISTANCE = 1e-30
#: Keeps the exponentials in the moments finite in float32.
_MAX_VARIANCE = 40


class Warp(NamedTuple):
    """(g(y) - loc) / scale.

    g is asinh(y / offset), or for a share the logit of y / upper_bound on the interval [-offset, 1 + offset].
    """

    is_share: bool
    offset: Tensor
    loc: Tensor
    scale: Tensor
    upper_bound: Tensor

    def __call__(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The transformed values, and the log of the derivative."""
        if self.is_share:
            y = y / self.upper_bound
            log_lower, log_upper = ((distance + self.offset).clamp(min=_MIN_DISTANCE).log() for distance in (y, 1 - y))
            values = log_lower - log_upper
            log_jacobian = ((1 + 2 * self.offset) / self.upper_bound).log() - log_lower - log_upper
        else:
            values = (y / self.offset).asinh()
            log_jacobian = -y.hypot(self.offset).log()
        return (values - self.loc) / self.scale, log_jacobian - self.scale.log()

    def invert(self, values: Tensor) -> Tensor:
        values = self.loc + self.scale * values
        if self.is_share:
            return ((1 + 2 * self.offset) * values.sigmoid() - self.offset) * self.upper_bound
        return self.offset * values.sinh()


class WarpedNormal(dist.TorchDistribution):
    """y, where `warp(y)` is Normal(loc, scale)."""

    arg_constraints = frozendict()  # type: ignore[assignment]
    support = constraints.real
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, warp: Warp) -> None:
        self.base = dist.Normal(loc, scale, validate_args=False)
        self.warp = warp
        super().__init__(self.base.batch_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> WarpedNormal:
        return WarpedNormal(self.base.loc.expand(batch_shape), self.base.scale, self.warp)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        y = self.warp.invert(self.base.rsample(sample_shape))
        return y.clamp(min=0).minimum(self.warp.upper_bound) if self.warp.is_share else y

    def log_prob(self, value: Tensor) -> Tensor:
        values, log_jacobian = self.warp(value)
        return self.base.log_prob(values) + log_jacobian

    def cdf(self, value: Tensor) -> Tensor:
        return self.base.cdf(self.warp(value)[0])

    def icdf(self, value: Tensor) -> Tensor:
        return self.warp.invert(self.base.icdf(value))

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        return self._integrate_moments() if self.warp.is_share else self._compute_johnson_moments()

    def _compute_johnson_moments(self) -> tuple[Tensor, Tensor]:
        """The closed forms of Johnson's SU distribution."""
        offset = self.warp.offset
        loc = self.warp.loc + self.warp.scale * self.base.loc
        variance = (self.warp.scale * self.base.scale).square().clamp(max=_MAX_VARIANCE)
        mean = offset * (variance / 2).exp() * loc.sinh()
        return mean, offset.square() / 2 * variance.expm1() * (variance.exp() * (2 * loc).cosh() + 1)

    def _integrate_moments(self) -> tuple[Tensor, Tensor]:
        """By Gauss-Hermite quadrature, since a logit-normal distribution has no closed forms."""
        rule = make_gauss_hermite_rule(_MOMENT_ABSCISSAE, self.base.loc.device)
        abscissae = rule.abscissae.to(self.base.loc).view(-1, *[1] * len(self.batch_shape))
        weights = rule.log_weights.exp().to(self.base.loc)
        y = self.warp.invert(self.base.loc + self.base.scale * abscissae)
        mean = y.movedim(0, -1) @ weights
        return mean, (y - mean).square().movedim(0, -1) @ weights
