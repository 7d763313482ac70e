"""How `FourierBasis` continues beyond the training inputs, which fill [-INPUT_HALF_WIDTH, INPUT_HALF_WIDTH].

Its harmonics would repeat there. So they fade out, coarser harmonics with coefficients of their own fade in, and the
variance that those cannot carry becomes noise.
"""

import math
from typing import NamedTuple

from torch import Tensor

from .base import Basis

INPUT_HALF_WIDTH = Basis.input_half_width
#: The local network may go on as a line that varied as much within the training range: a uniform variable on an
#: interval of length w has the variance w^2 / 12.
_SLOPE_VARIANCE_FACTOR = 12
#: Keeps the gradient of a square root finite at zero.
_MIN_VARIANCE = 1e-20


class Window(NamedTuple):
    """A Tukey window: 1 within `start` of the origin and 0 beyond `end`, which is half of its harmonics' period."""

    start: float
    end: float

    def __call__(self, x: Tensor) -> Tensor:
        """The product over the inputs: `[..., x_dim] -> [...]`."""
        progress = ((x.abs() - self.start) / (self.end - self.start)).clamp(0, 1)
        return (0.5 + 0.5 * (math.pi * progress).cos()).prod(-1)


#: Of the fine harmonics, with a margin of 5% around the training inputs; and of the coarse ones.
INNER_WINDOW = Window(1.05 * INPUT_HALF_WIDTH, 1.5 * INPUT_HALF_WIDTH)
OUTER_WINDOW = Window(3.2 * INPUT_HALF_WIDTH, 4 * INPUT_HALF_WIDTH)


def compute_outer_weight(x: Tensor, inner_weight: Tensor) -> Tensor:
    """The factor on the coarse harmonics. Until they too fade, its square and `inner_weight`'s sum to one."""
    complement = (1 - inner_weight.square()).clamp(min=_MIN_VARIANCE).sqrt()
    return complement * (inner_weight < 1) * OUTER_WINDOW(x)


def compute_extrapolation_variance(x: Tensor, inner_weight: Tensor, local_variance: Tensor) -> Tensor:
    """The uncertainty of the local network, which is constant beyond the training inputs: `[problems, points, y_dim]`.

    `local_variance` `[problems, y_dim]` is how much it varies within them.
    """
    squared_distance = (x.abs() - INNER_WINDOW.start).relu().square().sum(-1) / (2 * INPUT_HALF_WIDTH) ** 2
    factor = 1 - inner_weight.square() + _SLOPE_VARIANCE_FACTOR * squared_distance
    return factor[..., None] * local_variance[:, None]
