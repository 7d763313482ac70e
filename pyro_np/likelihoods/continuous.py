"""Likelihoods of continuous outputs."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .base import LocationScale, TransformedNormal
from .warped import Warp, WarpedNormal

#: Before `initialize_from_data`, the transform of a `Positive` is linear below this value.
_DEFAULT_OFFSET = 1e-3
#: With exact zeros, the offset is half of the positive value at this inverse quantile level: the 5th percentile.
_INVERSE_OFFSET_LEVEL = 20
#: Without zeros, it is the smallest value divided by this, so that the transform is a logarithm throughout the data.
_OFFSET_DIVISOR = 10
#: A largest value is a ceiling if at least this fraction of the values, and this many, equal it.
_CEILING_FRACTION = 0.03
_MIN_CEILING_COUNT = 4


class Normal(TransformedNormal):
    """Gaussian noise, the default."""

    @property
    def gaussian(self) -> bool:
        return type(self).family is Normal.family and type(self).forward is Normal.forward

    def family(self, loc: Tensor, scale: Tensor) -> Distribution:
        return dist.Normal(loc, scale, validate_args=False)

    def standardize(self, y: Tensor, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return (y - shift) / scale, -scale.log()

    def make_gaussian(self, loc: Tensor, stddev: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        return self.family(torch.addcmul(shift, loc, scale), stddev * scale)


class Positive(TransformedNormal):
    """Gaussian noise on asinh(y / offset): a logarithm that becomes linear close to zero, so that zeros are allowed."""

    additive = False
    is_share = False
    #: For each output: the offset, and the mean and standard deviation of the transformed training values.
    constants: Tensor

    def __init__(self, y_dim: int, min_scale: float, noise: str) -> None:
        super().__init__(y_dim, min_scale, noise)
        self.register_buffer("constants", torch.tensor([[_DEFAULT_OFFSET], [0.0], [1.0]]).repeat(1, y_dim))

    def initialize_from_data(self, y: Tensor) -> None:
        y = y.to(self.constants.device, torch.float64)
        upper_bound = self._get_upper_bounds().to(y)
        boundary_distance = y.minimum(upper_bound - y) / upper_bound if self.is_share else y
        is_interior = boundary_distance > 0
        sorted_distances = boundary_distance.where(is_interior, math.nan).sort(0).values
        low_quantile = sorted_distances.gather(0, is_interior.sum(0, keepdim=True) // _INVERSE_OFFSET_LEVEL)[0]
        touches_boundary = (boundary_distance <= 0).any(0)
        offset = (low_quantile / 2).where(touches_boundary, sorted_distances[0] / _OFFSET_DIVISOR).nan_to_num(1.0)
        transformed, _ = Warp(self.is_share, offset, torch.zeros_like(offset), torch.ones_like(offset), upper_bound)(y)
        mean = transformed.nanmean(0)
        stddev = (transformed - mean).square().nanmean(0).sqrt()
        self.constants.copy_(torch.stack([offset, mean, stddev.where(stddev > 0, 1)]))

    def forward(self, outputs: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        return self.make_gaussian(outputs[..., 0], self.compute_scale(outputs), shift, scale)

    def standardize(self, y: Tensor, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return self._make_warp(y)(y)

    def make_gaussian(self, loc: Tensor, stddev: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        return WarpedNormal(loc.to(shift), stddev.to(shift), self._make_warp(shift))

    def bracket(self, distribution: Distribution, level: float) -> tuple[Tensor, Tensor]:
        quantile = distribution.icdf(torch.tensor(level, dtype=torch.float64))
        return quantile, quantile

    def _get_upper_bounds(self) -> Tensor:
        """Of a share: `[y_dim]`."""
        return torch.ones_like(self.constants[0])

    def _make_warp(self, like: Tensor) -> Warp:
        offset, loc, scale = self.constants.to(like)
        return Warp(self.is_share, offset, loc, scale, self._get_upper_bounds().to(like))


class Share(Positive):
    """Fractions from 0 to 1, with Gaussian noise on their logit. An offset keeps the logits of 0 and 1 finite."""

    is_share = True
    support = constraints.unit_interval
    placeholder = 0.5

    def get_upper_bound(self, output: int) -> float:
        return float(self._get_upper_bounds()[output])


class Bounded(Share):
    """A `Share` of an upper bound, such as a percentage or a score. `infer_upper_bound` takes it from the data."""

    placeholder = 0.0
    #: `[y_dim]`, as the bits of float64 values, since a cast of the network must not round a bound below its data.
    upper_bound_bits: Tensor

    def __init__(self, y_dim: int, min_scale: float, noise: str) -> None:
        super().__init__(y_dim, min_scale, noise)
        self.register_buffer("upper_bound_bits", torch.full((y_dim,), math.inf, dtype=torch.float64).view(torch.int64))

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        if "upper_bound_bits" not in self._buffers:  # The base constructor asks whether it is discrete.
            return constraints.nonnegative
        return constraints.interval(0.0, self._get_upper_bounds())

    def initialize_from_data(self, y: Tensor) -> None:
        self.upper_bound_bits.copy_(infer_upper_bound(y.double()).view(torch.int64))
        super().initialize_from_data(y)

    def _get_upper_bounds(self) -> Tensor:
        return self.upper_bound_bits.view(torch.float64)


class StudentT(LocationScale):
    """Student's t with 4 degrees of freedom, for data with outliers."""

    def family(self, loc: Tensor, scale: Tensor) -> Distribution:
        return dist.StudentT(4.0, loc, scale, validate_args=False)

    def cdf(self, distribution: dist.StudentT, y: Tensor) -> Tensor:
        """The closed form at 4 degrees of freedom."""
        t = (y - distribution.loc) / distribution.scale
        ratio = t / (4 + t**2).sqrt()
        return 0.5 + 0.75 * ratio - 0.25 * ratio**3


def infer_upper_bound(y: Tensor) -> Tensor:
    """For each column of `[rows, y_dim]`: its largest value if many equal that, and else the next power of ten."""
    largest = y.nan_to_num().amax(0)
    tie_count = (y == largest).sum(0)
    is_ceiling = (tie_count >= _MIN_CEILING_COUNT) & (tie_count >= _CEILING_FRACTION * (~y.isnan()).sum(0))
    return largest.where(is_ceiling, 10 ** largest.log10().ceil()).where(largest > 0, 1)
