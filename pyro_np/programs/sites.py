"""A continuous site as a flat unconstrained vector, described in a form that is saved as JSON."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyro.distributions.constraints as pyro_constraints
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Transform, TransformedDistribution, biject_to, constraints

#: A value on the boundary of its support is infinite when unconstrained. It is clamped to this, which float32 holds.
MAX_UNCONSTRAINED = 1e30


class Site(NamedTuple):
    """`support` holds the class and attributes of the site's constraint, and under "bounds" any narrower range."""

    name: str
    shape: Sequence[int]
    support: dict[str, Any]

    @classmethod
    def from_value(cls, name: str, value: Tensor, support: constraints.Constraint) -> Site:
        if constraints.is_dependent(support) or support.is_discrete:
            raise ValueError(f"site {name!r} is discrete, or has no fixed support; expected a continuous site")
        site = cls(name, list(value.shape), _describe_constraint(support))
        try:
            _ = site.transform
        except (NotImplementedError, KeyError) as error:
            raise ValueError(f"site {name!r} lies on {support}; expected a support that biject_to knows") from error
        return site

    @property
    def transform(self) -> Transform:
        return biject_to(_build_constraint(self.support))

    @property
    def unconstrained_shape(self) -> Sequence[int]:
        return self.transform.inverse_shape(torch.Size(self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.unconstrained_shape)

    def to_unconstrained(self, values: Tensor) -> Tensor:
        """`[tasks, *shape]` -> `[tasks, size]`."""
        unconstrained = self.transform.inv(values.double()).reshape(len(values), -1)
        return unconstrained.clamp(-MAX_UNCONSTRAINED, MAX_UNCONSTRAINED)

    def to_constrained(self, unconstrained: Tensor) -> tuple[Tensor, Tensor]:
        """`[..., size]` -> `[..., *shape]`, and the log Jacobian determinant of that map `[...]`."""
        transform = self.transform
        batch_shape = unconstrained.shape[:-1]
        unconstrained = unconstrained.reshape((*batch_shape, *self.unconstrained_shape))
        values = transform(unconstrained)
        return values, transform.log_abs_det_jacobian(unconstrained, values).reshape(*batch_shape, -1).sum(-1)

    def with_bounds(self, low: float | None, high: float | None) -> Site:
        """The same site and coordinates, known to take values only from `low` to `high`. None is unbounded."""
        if low is None and high is None:
            return self.without_bounds()
        return self._replace(support=self.support | {"bounds": [low, high]})

    def without_bounds(self) -> Site:
        return self._replace(support={key: value for key, value in self.support.items() if key != "bounds"})

    def clamp_to_bounds(self, values: Tensor) -> Tensor:
        return values.clamp(*self.support["bounds"]) if "bounds" in self.support else values


def get_base_distribution(distribution: Distribution) -> Distribution:
    """The distribution under any `.to_event()`."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def get_transformed_bounds(distribution: Distribution) -> tuple[Tensor, Tensor] | None:
    """The range of a `TransformedDistribution` with a bounded base. It declares its last codomain, which is wider."""
    distribution = get_base_distribution(distribution)
    if type(distribution).support is not TransformedDistribution.support:
        return None
    assert isinstance(distribution, TransformedDistribution)
    if any(transform.domain.event_dim or not transform.bijective for transform in distribution.transforms):
        return None
    base_support = get_exact_support(get_base_distribution(distribution.base_dist))
    if not hasattr(base_support, "lower_bound") and not hasattr(base_support, "upper_bound"):
        return None
    first = torch.as_tensor(getattr(base_support, "lower_bound", -math.inf))
    second = torch.as_tensor(getattr(base_support, "upper_bound", math.inf))
    for transform in distribution.transforms:
        first = transform(first)
        second = transform(second)
    return first.minimum(second), first.maximum(second)


def get_exact_support(distribution: Distribution) -> constraints.Constraint:
    """The declared support, narrowed by `get_transformed_bounds`."""
    declared = distribution.support
    if declared is None:
        raise NotImplementedError(f"{type(distribution).__name__} declares no support")
    bounds = get_transformed_bounds(distribution)
    if bounds is None:
        return declared
    low, high = bounds
    support: constraints.Constraint
    if (high - low).isfinite().all():
        support = constraints.interval(low, high)
    elif low.isfinite().all():
        support = constraints.greater_than(low)
    elif high.isfinite().all():
        support = constraints.less_than(high)
    else:
        return declared
    return constraints.independent(support, len(distribution.event_shape))


def _describe_constraint(value: Any) -> Any:
    if isinstance(value, constraints.Constraint):
        attributes = {name: _describe_constraint(attribute) for name, attribute in vars(value).items()}
        return {"class": type(value).__name__} | attributes
    return value.tolist() if isinstance(value, Tensor) else value


def _build_constraint(description: Any) -> Any:
    if isinstance(description, list):
        return torch.tensor(description, dtype=torch.float64)
    if not isinstance(description, dict):
        return description
    constraint = object.__new__(_CONSTRAINT_CLASSES[description["class"]])
    for name, attribute in description.items():
        if name not in ("class", "bounds"):
            vars(constraint)[name] = _build_constraint(attribute)
    return constraint


_CONSTRAINT_CLASSES = {
    name: value
    for name, value in (vars(constraints) | vars(pyro_constraints)).items()
    if isinstance(value, type) and issubclass(value, constraints.Constraint)
}
