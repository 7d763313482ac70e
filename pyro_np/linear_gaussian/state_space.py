"""The Kalman filter of an Ornstein-Uhlenbeck process a(t) with unit variance, which is a Matern 1/2 process.

    a_i = phi_i a_(i-1) + N(0, 1 - phi_i^2),    phi_i = exp(-(t_i - t_(i-1)) / lengthscale)

Both recursions of the filter are associative, so they run as parallel scans: O(n) work in O(log n) tensor operations,
as in "Temporal Parallelization of Bayesian Smoothers". Points are on axis 1 throughout.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type Elements = tuple[Tensor, ...]

#: Keeps the precision of a state finite.
_MIN_VARIANCE = 1e-14


class State(NamedTuple):
    """A Gaussian over a(t). Each column of `mean` belongs to one column of observations."""

    #: `[problems, points, y_dim, columns]`.
    mean: Tensor
    #: `[problems, points, y_dim, 1]`.
    variance: Tensor

    def gather(self, indices: Tensor) -> State:
        """At the points `indices`, `[problems, count]`."""
        problems = torch.arange(len(indices), device=indices.device)[:, None]
        return State(self.mean[problems, indices], self.variance[problems, indices])

    def propagate(self, correlation: Tensor) -> State:
        """The state at another time, whose correlation with this one is phi. At zero that is the prior."""
        return State(correlation * self.mean, 1 - correlation.square() * (1 - self.variance))

    def combine(self, other: State) -> State:
        """Given the observations of both, which lie on opposite sides: their product, divided by the prior."""
        precision = 1 / self.variance.clamp(min=_MIN_VARIANCE)
        other_precision = 1 / other.variance.clamp(min=_MIN_VARIANCE)
        variance = 1 / (precision + other_precision - 1)
        return State(variance * precision * self.mean + variance * other_precision * other.mean, variance)


def run_kalman_filter(correlations: Tensor, precisions: Tensor, values: Tensor) -> State:
    """p(a_i | observations up to i), where `values_i ~ N(a_i, 1 / precisions_i)`.

    `correlations` holds phi_i, which is zero at the first point. A precision of zero is a missing observation.
    """
    # The Riccati recursion is the Moebius map P -> (a P + b) / (c P + 1).
    squared = correlations.square()
    denominator = 1 + precisions * (1 - squared)
    maps = squared / denominator, (1 - squared) / denominator, precisions * squared / denominator
    _, variance, _ = scan_associative(_compose_moebius_maps, maps)
    gain = precisions * variance
    _, mean = scan_associative(_compose_affine_maps, ((1 - gain) * correlations, gain * values))
    return State(mean, variance)


def sample_process(correlations: Tensor, noise: Tensor) -> Tensor:
    """The draws of a(t) that standard normal `noise` stands for."""
    return scan_associative(_compose_affine_maps, (correlations, (1 - correlations.square()).sqrt() * noise))[1]


def scan_associative(compose: Callable[[Elements, Elements], Elements], elements: Elements) -> Elements:
    """The cumulative composition along axis 1, by the odd-even recursion of "Prefix Sums and Their Applications"."""
    count = elements[0].shape[1]
    if count < 2:
        return elements
    pairs = compose(_select(elements, slice(0, -1, 2)), _select(elements, slice(1, None, 2)))
    at_odd = scan_associative(compose, pairs)
    at_even = compose(_select(at_odd, slice((count - 1) // 2)), _select(elements, slice(2, None, 2)))
    results = []
    for original, odd, even in zip(elements, at_odd, at_even, strict=True):
        result = torch.empty_like(original)
        result[:, :1] = original[:, :1]
        result[:, 1::2] = odd
        result[:, 2::2] = even
        results.append(result)
    return tuple(results)


def _select(elements: Elements, points: slice) -> Elements:
    return tuple(values[:, points] for values in elements)


def _compose_affine_maps(first: Elements, second: Elements) -> Elements:
    (first_slope, first_offset), (second_slope, second_offset) = first, second
    return second_slope * first_slope, torch.addcmul(second_offset, second_slope, first_offset)


def _compose_moebius_maps(first: Elements, second: Elements) -> Elements:
    """The product of the matrices [[a, b], [c, 1]], normalized to the same form."""
    (a1, b1, c1), (a2, b2, c2) = first, second
    normalizer = c2 * b1 + 1
    return (a2 * a1 + b2 * c1) / normalizer, (a2 * b1 + b2) / normalizer, (c2 * a1 + c1) / normalizer
