"""One likelihood for each output."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from .base import Likelihood, TransformedNormal


class ConcatenatedSupport(constraints.Constraint):
    """One constraint for each entry of the last axis. Unlike torch's `cat`, it is discrete only if all of them are."""

    def __init__(self, supports: Iterable[Any]) -> None:
        self.supports = list(supports)
        self.is_discrete = all(support.is_discrete for support in self.supports)

    def check(self, value: Tensor) -> Tensor:
        columns = value.split(1, dim=-1)
        return torch.cat([support.check(column) for support, column in zip(self.supports, columns, strict=True)], -1)


class ConcatenatedDistribution(dist.TorchDistribution):
    """Distributions whose batch shapes end in 1, side by side along that axis."""

    arg_constraints = frozendict()  # type: ignore[assignment]

    def __init__(self, parts: Sequence[Distribution]) -> None:
        self.parts = list(parts)
        super().__init__(torch.Size([*parts[0].batch_shape[:-1], len(parts)]), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return ConcatenatedSupport(part.support for part in self.parts)

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return all(part.has_rsample for part in self.parts)

    @property
    def mean(self) -> Tensor:
        return torch.cat([part.mean for part in self.parts], dim=-1)

    @property
    def variance(self) -> Tensor:
        return torch.cat([part.variance for part in self.parts], dim=-1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> ConcatenatedDistribution:
        return ConcatenatedDistribution([part.expand((*batch_shape[:-1], 1)) for part in self.parts])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.cat([part.sample(sample_shape) for part in self.parts], dim=-1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return torch.cat([part.rsample(sample_shape) for part in self.parts], dim=-1)

    def icdf(self, value: Tensor) -> Tensor:
        columns = value.split(1, dim=-1)
        return torch.cat([part.icdf(column) for part, column in zip(self.parts, columns, strict=True)], dim=-1)

    def log_prob(self, value: Tensor) -> Tensor:
        in_support = self.support.check(value)
        columns = value.where(in_support, 0).split(1, dim=-1)
        log_probs = [part.log_prob(column) for part, column in zip(self.parts, columns, strict=True)]
        return torch.cat(log_probs, dim=-1).where(in_support, -torch.inf)


class CombinedLikelihood(Likelihood):
    """Output i has the likelihood `parts[i]`, which was built for one output and has zero in its support."""

    rescales = True

    def __init__(self, parts: Sequence[Likelihood], min_scale: float) -> None:
        super().__init__(len(parts), min_scale, "heteroskedastic")
        self.parts = nn.ModuleList(parts)
        self.num_params = max(part.num_params for part in parts)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        parts = self._modules.get("parts")  # The base constructor reads this before there are parts.
        return constraints.real if parts is None else ConcatenatedSupport(part.support for part in self._get_parts())

    def forward(self, outputs: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        def make_part(part: Likelihood, output: slice) -> Distribution:
            return part(outputs[..., output, : part.num_params], shift[output], scale[output])

        return ConcatenatedDistribution(self._map_parts(make_part))

    def cdf(self, distribution: Distribution, y: Tensor) -> Tensor:
        assert isinstance(distribution, ConcatenatedDistribution)
        columns = self._map_parts(lambda part, output: part.cdf(distribution.parts[output.start], y[..., output]))
        return torch.cat(columns, dim=-1)

    def bracket(self, distribution: Distribution, level: float) -> tuple[Tensor, Tensor]:
        assert isinstance(distribution, ConcatenatedDistribution)
        brackets = self._map_parts(lambda part, output: part.bracket(distribution.parts[output.start], level))
        lows, highs = zip(*brackets, strict=True)
        return torch.cat(lows, dim=-1), torch.cat(highs, dim=-1)

    def initialize_from_data(self, y: Tensor) -> None:
        self._map_parts(lambda part, output: part.initialize_from_data(y[:, output]))

    def check(self, y: Tensor) -> None:
        self._map_parts(lambda part, output: part.check(y[..., output]))

    def _get_parts(self) -> list[Any]:
        return list(self.parts)

    def _map_parts[T](self, function: Callable[[Any, slice], T]) -> list[T]:
        """`function(part, slice of its output)` for each part."""
        return [function(part, slice(index, index + 1)) for index, part in enumerate(self.parts)]


class CombinedNormal(CombinedLikelihood, TransformedNormal):
    """Each output is Gaussian under a transform of its own, so the whole is conjugate."""

    additive = False

    def standardize(self, y: Tensor, shift: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        results = self._map_parts(lambda part, output: part.standardize(y[..., output], shift[output], scale[output]))
        values, log_jacobians = zip(*(torch.broadcast_tensors(*result) for result in results), strict=True)
        return torch.cat(values, dim=-1), torch.cat(log_jacobians, dim=-1)

    def make_gaussian(self, loc: Tensor, stddev: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        def make_part(part: TransformedNormal, output: slice) -> Distribution:
            return part.make_gaussian(loc[..., output], stddev[..., output], shift[output], scale[output])

        return ConcatenatedDistribution(self._map_parts(make_part))


def combine_likelihoods(parts: Sequence[Likelihood], min_scale: float) -> CombinedLikelihood:
    is_conjugate = all(part.gaussian for part in parts)
    return (CombinedNormal if is_conjugate else CombinedLikelihood)(parts, min_scale)


def split_likelihood(likelihood: Likelihood, y_dim: int) -> list[tuple[Likelihood, int]]:
    """For each output: the likelihood that describes it, and its index among that one's outputs."""
    if isinstance(likelihood, CombinedLikelihood):
        return [(part, 0) for part in likelihood._get_parts()]
    return [(likelihood, index) for index in range(y_dim)]
