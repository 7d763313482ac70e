"""Fixed nodes, with further ones around the best: for a posterior of u that has many narrow modes, as a period does."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics import make_sobol_points
from ..resampling import resample_systematic
from .mixture import MixturePosterior
from .quadrature import CUBE_MARGIN, Nodes, Quadrature, SobolQuadrature


class Round(NamedTuple):
    """One round of refinement. Its boxes lie in the unit cube of u's prior quantiles."""

    #: The power of the weights by which the boxes' centers are resampled. Below 1, it keeps the minor modes.
    inverse_temperature: float
    #: A box's side along the first coordinate, in spacings of the fixed nodes, and along each other coordinate.
    first_side: float
    other_side: float


#: The best fixed node may be several spacings from its mode, since few of its neighbours fit the other coordinates.
_ROUNDS = (Round(0.4, 12.0, 1.0), Round(0.8, 3.0, 0.5))
#: Each round adds one node for this many fixed ones, in this many boxes.
_FIXED_NODES_PER_NEW_NODE = 8
_NUM_BOXES = 32


class Boxes(NamedTuple):
    """Uniform kernels in the unit cube: their lowest `corners` `[tasks, boxes, u_dim]`, and their common `sides`."""

    corners: Tensor
    sides: Tensor

    @classmethod
    def from_centers(cls, centers: Tensor, sides: Tensor) -> Boxes:
        """A box that would leave the cube is shifted into it."""
        return cls((centers - sides / 2).clamp(torch.zeros_like(sides), 1 - sides), sides)

    def make_points(self, count_per_box: int) -> Tensor:
        """Sobol points in each box: `[tasks, boxes * count_per_box, u_dim]`."""
        corners = self.corners.repeat_interleave(count_per_box, dim=1)
        return corners + self.sides * make_sobol_points(*corners.shape[1:]).to(corners)

    def sum_densities(self, points: Tensor) -> Tensor:
        """Over each task's boxes, at its `points`: `[tasks, points]`."""
        offsets = points[:, :, None] - self.corners[:, None]
        return ((offsets >= 0) & (offsets < self.sides)).all(-1).sum(2) / self.sides.prod()


class RefinedQuadrature(SobolQuadrature):
    """`SobolQuadrature` for an evidence that is sharp in u's first coordinate, refined by "Population Monte Carlo".

    A prediction resamples the nodes by their weight given the context, and adds nodes in a small box around each. All
    nodes then take the deterministic mixture weights of "Adaptive Multiple Importance Sampling". They are a function of
    one task's points. Programs whose nodes must not move take the fixed ones.

    >>> net = pnp.LinearNP(1, 1, seasonal=True, quadrature=pnp.linear_gaussian.RefinedQuadrature(256))
    """

    @property
    def num_training_nodes(self) -> int:
        """Half of the nodes. With fewer, a basis learns to cover the gaps between them by a larger noise."""
        return max(super().num_training_nodes, self.num_nodes // 2)

    def resize(self, num_nodes: int) -> Quadrature:
        return RefinedQuadrature(num_nodes)

    def adapt(self, mixture: MixturePosterior) -> MixturePosterior:
        nodes_per_box = self.num_nodes // (_FIXED_NODES_PER_NEW_NODE * _NUM_BOXES)
        if not nodes_per_box or not mixture.observed.any():
            return mixture
        with torch.no_grad():
            return self._refine(mixture, nodes_per_box)

    def _refine(self, mixture: MixturePosterior, nodes_per_box: int) -> MixturePosterior:
        """Population Monte Carlo: resample centers, draw from a kernel at each, and reweigh all nodes."""
        u = mixture.nodes.u
        quantiles = torch.special.ndtr(u.double())
        log_weights = mixture.nodes.log_weights
        log_evidence = (mixture.compute_log_joint() - log_weights).nan_to_num(-math.inf, neginf=-math.inf)
        has_points = mixture.observed.flatten(1).any(1, keepdim=True)  # A task without any keeps the fixed nodes.
        kernels: list[Boxes] = []
        for inverse_temperature, first_side, other_side in _ROUNDS:
            tempered_weights = (inverse_temperature * log_evidence + log_weights).softmax(1)
            center_index = resample_systematic(tempered_weights, _NUM_BOXES, offset=0.5)
            sides = quantiles.new_tensor([first_side / self.num_nodes] + [other_side] * (u.shape[2] - 1))
            centers = quantiles.take_along_dim(center_index[..., None], dim=1)
            kernels.append(Boxes.from_centers(centers, sides))
            new_quantiles = kernels[-1].make_points(nodes_per_box)
            new_u = torch.special.ndtri(new_quantiles.clamp(CUBE_MARGIN, 1 - CUBE_MARGIN)).to(u)
            new_nodes = Nodes(new_u, torch.zeros_like(new_quantiles[..., 0]))
            u = torch.cat([u, new_u], dim=1)
            quantiles = torch.cat([quantiles, new_quantiles], dim=1)
            new_evidence = replace(mixture, nodes=new_nodes).compute_log_joint().where(has_points, -math.inf)
            log_evidence = torch.cat([log_evidence, new_evidence], dim=1).nan_to_num(-math.inf, neginf=-math.inf)
            box_density = sum(boxes.sum_densities(quantiles) for boxes in kernels)
            density = self.num_nodes + nodes_per_box * has_points * box_density
            log_weights = -density.log().where(log_evidence != -math.inf, math.inf)
        return mixture.extend_nodes(Nodes(u, log_weights), log_evidence + log_weights)
