"""The base classes of likelihoods."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.nn import functional as F

from .. import modes
from ..checks import check_choice

#: The smallest value that the softplus is inverted at, where a scale is at or below its lower bound.
_MIN_SOFTPLUS = 1e-6


class Likelihood(nn.Module):
    """Subclass this, or `LocationScale`, and pass the class as a network's `likelihood`.

    `forward` gets `[..., y_dim, num_params]` and returns a Pyro distribution with batch shape
    `[..., y_dim]`. `shift` and `scale` undo the scaling of y, and matter only if `rescales` is set.
    """

    num_params = 1
    #: Whether the network sees y standardized. Labels are not.
    rescales = False
    support: constraints.Constraint = constraints.real
    #: A value in the support, which stands in for missing ones.
    placeholder = 0.0
    #: Whether the mean of y is linear in the first output.
    additive = False

    def __init__(self, y_dim: int, min_scale: float, noise: str) -> None:
        super().__init__()
        check_choice("noise", noise, ("heteroskedastic", "homoskedastic"))
        is_continuous = self.rescales and not self.support.is_discrete
        if noise == "homoskedastic" and not is_continuous:
            raise ValueError(f"{type(self).__name__} has no scale; homoskedastic noise expects one that has")

    @property
    def gaussian(self) -> bool:
        """Whether y, or a fixed transform of it, is Gaussian about the first output."""
        return False

    def forward(self, outputs: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        raise NotImplementedError

    def cdf(self, distribution: Distribution, y: Tensor) -> Tensor:
        """The cumulative distribution function, which quantiles and coverage need."""
        return distribution.cdf(y)

    def bracket(self, distribution: Distribution, level: float) -> tuple[Tensor, Tensor]:
        """Lower and upper bounds on the quantile at `level`, here by Cantelli's inequality."""
        odds_root = math.sqrt(level / (1 - level))
        return distribution.mean - distribution.stddev / odds_root, distribution.mean + distribution.stddev * odds_root

    def initialize_from_data(self, y: Tensor) -> None:
        """Estimate any constants from training values `[rows, y_dim]`, which may hold NaN."""

    def check(self, y: Tensor) -> None:
        """Refuse observations outside the support."""
        if self.support is constraints.real or modes.batch_validated.get():
            return
        in_support = self.support.check(y)
        if not in_support.all():
            value = y[~in_support][0].item()
            raise ValueError(f"y holds {value}; a {type(self).__name__} likelihood expects {self.support}")


class LocationScale(Likelihood):
    """A family with a location and a scale of at least `min_scale`. Subclasses define `family`.

    The scale is predicted for each point or, with homoskedastic noise, learned once for each output.
    """

    rescales = True
    additive = True

    def __init__(self, y_dim: int, min_scale: float, noise: str) -> None:
        super().__init__(y_dim, min_scale, noise)
        self.min_scale = min_scale
        self.log_noise = nn.Parameter(torch.zeros(y_dim)) if noise == "homoskedastic" else None
        self.num_params = 2 if self.log_noise is None else 1

    def family(self, loc: Tensor, scale: Tensor) -> Distribution:
        raise NotImplementedError

    def forward(self, outputs: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        return self.family(torch.addcmul(shift, outputs[..., 0], scale), self.compute_scale(outputs) * scale)

    def compute_scale(self, outputs: Tensor) -> Tensor:
        """min_scale + (1 - min_scale) softplus(second output), in the network's units."""
        unconstrained = outputs[..., 1].contiguous() if self.log_noise is None else self.log_noise
        return self.min_scale + (1 - self.min_scale) * F.softplus(unconstrained)

    def invert_scale(self, scale: Tensor) -> Tensor:
        """The second output at which `compute_scale` gives `scale`."""
        return invert_softplus(((scale - self.min_scale) / (1 - self.min_scale)).clamp(min=_MIN_SOFTPLUS))

    def add_variance(self, outputs: Tensor, variance: Tensor) -> Tensor:
        """`outputs` with `variance` added to the square of their scale."""
        unconstrained = self.invert_scale((self.compute_scale(outputs).square() + variance).sqrt())
        return torch.stack([outputs[..., 0], unconstrained.where(variance > 0, outputs[..., 1])], dim=-1)


class TransformedNormal(LocationScale):
    """Gaussian noise on a fixed, increasing transform of y. It is conjugate to a Gaussian prior on the location."""

    @property
    def gaussian(self) -> bool:
        return True

    def standardize(self, y: Tensor, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The transformed y in the network's units, and the log of that map's derivative."""
        raise NotImplementedError

    def make_gaussian(self, loc: Tensor, stddev: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        """The distribution of y, if `standardize(y)` is Normal(loc, stddev)."""
        raise NotImplementedError


def invert_softplus(value: Tensor) -> Tensor:
    return value + (-(-value).expm1()).log()
