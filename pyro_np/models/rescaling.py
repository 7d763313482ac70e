"""A trained network in other units. Only its standardization changes: the weights see the same values as before."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..likelihoods import Likelihood, Positive
from ..ranges import parse_x_range
lazy from .process import NeuralProcess

#: The entries of `provenance` that name data or scores in the original units.
_UNIT_DEPENDENT_KEYS = ("data", "source", "path", "scores", "command")


class AffineMap(NamedTuple):
    """new = loc + scale * old, for each feature."""

    loc: np.ndarray
    scale: np.ndarray

    @property
    def is_identity(self) -> bool:
        return bool((self.loc == 0).all() and (self.scale == 1).all())

    def map_bounds(self, bounds: list[list[float]]) -> list[list[float]]:
        return (self.loc + self.scale * np.array(bounds, float)).tolist()

    def update_standardization(self, shift: Tensor, scale: Tensor) -> None:
        """In place, so that (new - shift) / scale equals what (old - shift) / scale was."""
        shift.mul_(shift.new_tensor(self.scale)).add_(shift.new_tensor(self.loc))
        scale.mul_(scale.new_tensor(self.scale))


def rescale_network[N: NeuralProcess](
    net: N, x_range: ArrayLike | None, y_loc: ArrayLike, y_scale: ArrayLike, from_range: ArrayLike | None
) -> N:
    """See `NeuralProcess.rescale`."""
    net.check_rescalable()
    x_map = _make_input_map(net, x_range, from_range)
    y_map = _make_output_map(net, y_loc, y_scale)
    rescaled = copy.deepcopy(net)
    scaling = rescaled.scaling
    x_map.update_standardization(scaling.x_shift, scaling.x_scale)
    if not y_map.is_identity:
        _rescale_likelihood(rescaled.likelihood, y_map)
        y_map.update_standardization(scaling.y_shift, scaling.y_scale)
    if net.ranges is not None:
        rescaled.ranges = replace(net.ranges, x=x_map.map_bounds(net.ranges.x), y=y_map.map_bounds(net.ranges.y))
    _log_rescaling(rescaled.provenance, x_map, y_map)
    return rescaled


def _make_input_map(net: NeuralProcess, x_range: ArrayLike | None, from_range: ArrayLike | None) -> AffineMap:
    if x_range is None:
        if from_range is not None:
            raise ValueError(f"from_range is {from_range} and x_range is None; expected the x_range to map it onto")
        return AffineMap(np.zeros(net.x_dim), np.ones(net.x_dim))
    new_low, new_high = parse_x_range(x_range, net.x_dim).T
    if from_range is not None:
        old_low, old_high = parse_x_range(from_range, net.x_dim, "from_range").T
    elif net.ranges is None:
        raise ValueError("the network records no training range of x, which only fit does; rescale expects from_range=")
    else:
        old_low, old_high = np.array(net.ranges.x, float)
        if (old_low == old_high).any():
            raise ValueError(f"input {(old_low == old_high).argmax()} was constant in training; expected from_range=")
    scale = (new_high - new_low) / (old_high - old_low)
    return AffineMap(new_low - scale * old_low, scale)


def _make_output_map(net: NeuralProcess, y_loc: ArrayLike, y_scale: ArrayLike) -> AffineMap:
    y_map = AffineMap(_parse_per_output("y_loc", y_loc, net.y_dim), _parse_per_output("y_scale", y_scale, net.y_dim))
    if not (y_map.scale > 0).all():
        raise ValueError(f"y_scale is {y_scale!r}; expected positive values")
    return y_map


def _parse_per_output(name: str, value: ArrayLike, y_dim: int) -> np.ndarray:
    values = torch.as_tensor(value, dtype=torch.float64).numpy(force=True)
    if values.shape not in ((), (y_dim,)) or not np.isfinite(values).all():
        raise ValueError(f"{name} is {value!r}; expected a finite number, or one for each of {y_dim} outputs")
    return np.broadcast_to(values, (y_dim,)).copy()


def _rescale_likelihood(likelihood: Likelihood, y_map: AffineMap) -> None:
    """Update the likelihood's own constants, or refuse a map that its family is not closed under."""
    name = type(likelihood).__name__
    if isinstance(likelihood, Positive) and not likelihood.is_share:
        if y_map.loc.any():
            raise ValueError(f"y_loc is {y_map.loc.tolist()}; a {name} likelihood keeps its zero, and expects y_loc=0")
        offset = likelihood.constants[0]  # It transforms y / offset.
        offset.mul_(offset.new_tensor(y_map.scale))
    elif not (likelihood.rescales and likelihood.additive):
        raise ValueError(f"a {name} likelihood is no location-scale family; rescale expects y_loc=0 and y_scale=1")


def _log_rescaling(provenance: dict[str, Any], x_map: AffineMap, y_map: AffineMap) -> None:
    """Record the maps, and nest the entries that no longer hold, so that nothing scores it on the original source."""
    original = {key: provenance.pop(key) for key in (*_UNIT_DEPENDENT_KEYS, "rescaled") if key in provenance}
    provenance["rescaled"] = {
        "x_loc": x_map.loc.tolist(),
        "x_scale": x_map.scale.tolist(),
        "y_loc": y_map.loc.tolist(),
        "y_scale": y_map.scale.tolist(),
        "from": original,
    }
