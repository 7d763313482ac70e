"""The density of a program's site "y", whole or point by point. Nothing here reads a value, so vmap can run it."""

import math

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import Distribution, constraints

from .simulator import Message
from .sites import get_base_distribution, get_transformed_bounds


def count_terms_per_point(site: Message, num_points: int) -> int:
    """How many independent terms each point has: one for each output, or one in all. 0 if the points are dependent."""
    distribution = get_base_distribution(site["fn"])
    sizes = [size for size in distribution.batch_shape if size > 1] or [1]
    if num_points > 1 and sizes[0] != num_points:
        return 0
    num_terms = math.prod(sizes) // num_points
    return num_terms if num_terms == 1 or distribution.event_shape.numel() == 1 else 0


def compute_log_prob_terms(site: Message) -> Tensor:
    """The site's independent log density terms, with its scale and mask, and -inf outside its support."""
    distribution = get_base_distribution(site["fn"])
    value = site["value"]
    log_prob = distribution.log_prob(value)
    for is_valid in _check_validity(distribution, value):
        log_prob = log_prob.where(is_valid, -math.inf)
    mask = site["mask"]
    if isinstance(mask, Tensor):
        mask = mask.reshape(*mask.shape, *[1] * (len(site["fn"].event_shape) - len(distribution.event_shape)))
    return scale_and_mask(log_prob, site["scale"], mask)


def _check_validity(distribution: Distribution, value: Tensor) -> list[Tensor]:
    """What validation would check, where `log_prob` could otherwise be finite for an impossible value."""
    checks = []
    bounds = get_transformed_bounds(distribution)
    if bounds is not None and not distribution.event_shape:
        checks.append((bounds[0] <= value) & (value <= bounds[1]))
    try:
        support = distribution.support
    except NotImplementedError:
        return checks
    if support is None or constraints.is_dependent(support) or support.event_dim != len(distribution.event_shape):
        return checks
    if getattr(support, "base_constraint", support) is not constraints.real:
        checks.append(support.check(value))
    if support.is_discrete:  # Continuous families give NaN for invalid parameters by themselves.
        for name, constraint in distribution.arg_constraints.items():
            parameter = vars(distribution).get(name)
            if isinstance(parameter, torch.Tensor) and name in ("rate", "probs") and not constraint.event_dim:
                checks.append(constraint.check(parameter))
    return checks
