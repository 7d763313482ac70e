"""Quadratures: the values of the task-level hyperparameters u at which the regressions are solved."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..checks import check_minimum
from ..configuration import ConfiguredModule
from ..numerics import make_normal_sobol_points, make_sobol_points
lazy from .mixture import MixturePosterior

#: A default that resolves three dimensions of u for contexts of up to about a hundred points.
DEFAULT_NUM_NODES = 64
MAX_NUM_NODES = 2**16
#: Training randomizes its nodes at each step, so it needs only this fraction of them, within these bounds.
_TRAINING_FRACTION = 0.25
_MIN_TRAINING_NODES = 16
_MAX_TRAINING_NODES = 256
#: Keeps a shifted point off the faces of the unit cube, where its normal quantile is infinite.
CUBE_MARGIN = 1e-6


class Nodes(NamedTuple):
    """Values of u and their log prior weights. A leading axis of tasks may give each task its own."""

    #: `[(tasks,) nodes, u_dim]`, or component indices `[(tasks,) nodes]` for a basis that has components.
    u: Tensor
    #: `[(tasks,) nodes]`.
    log_weights: Tensor

    def to(self, like: Tensor) -> Nodes:
        """On the device of `like`, with u in its dtype and the weights in float64."""
        u = self.u.to(like) if self.u.is_floating_point() else self.u.to(like.device)
        return Nodes(u, self.log_weights.to(like.device, torch.float64))

    def expand(self, num_tasks: int) -> Nodes:
        """With a leading axis of tasks."""
        if self.log_weights.dim() == 2:
            return self
        return Nodes(self.u.expand(num_tasks, *self.u.shape), self.log_weights.expand(num_tasks, -1))


class Quadrature(ConfiguredModule):
    """A rule for integrating over u:  p(y) = sum_k w_k p(y | u_k).  One object serves training and prediction.

    A subclass passes `num_nodes` to this constructor, and defines `forward`. It may have parameters.
    """

    #: Whether the nodes approximate u ~ N(0, I), so that samplers may treat u as a continuous site with that prior.
    #: Otherwise the prior is the nodes themselves.
    approximates_normal = False

    def __init__(self, num_nodes: int) -> None:
        super().__init__()
        check_minimum(1, nodes=num_nodes)
        if num_nodes > MAX_NUM_NODES:
            raise ValueError(f"nodes is {num_nodes}; expected at most {MAX_NUM_NODES:,}")
        self.num_nodes = int(num_nodes)

    def forward(self, u_dim: int) -> Nodes:
        """u `[num_nodes, u_dim]`, and log weights `[num_nodes]` whose exponentials sum to one."""
        raise NotImplementedError

    def sample_nodes(self, u_dim: int, num_tasks: int, device: torch.device, num_nodes: int | None = None) -> Nodes:
        """Nodes for one training step, which estimate the same integral without bias. By default the fixed ones."""
        u, log_weights = self(u_dim)
        return Nodes(u, log_weights.double().log_softmax(0))

    def sample_training_nodes(self, mixture: MixturePosterior) -> tuple[Nodes, Tensor | float]:
        """`sample_nodes` for the tasks of `mixture`, and any objective `[tasks]` of its own to maximize."""
        u = mixture.nodes.u
        return self.sample_nodes(u.shape[2] if u.is_floating_point() else 0, len(u), u.device), 0.0

    def adapt(self, mixture: MixturePosterior) -> MixturePosterior:
        """The posterior that a prediction uses, given the one at the fixed nodes. By default that one."""
        return mixture

    def resize(self, num_nodes: int) -> Quadrature:
        """The same rule with another number of nodes."""
        raise ValueError(f"nodes is {num_nodes}; {type(self).__name__} has a fixed number, {self.num_nodes}")

    def extra_repr(self) -> str:
        return f"num_nodes={self.num_nodes}"


class SobolQuadrature(Quadrature):
    """Quasi-Monte Carlo integration over u ~ N(0, I), on the first `num_nodes` Sobol points.

    The nodes do not depend on the data, so the process is exactly consistent. Training gives each task fewer nodes
    under a random shift modulo one, from Cranley and Patterson's "Randomization of Number Theoretic Methods for
    Multiple Integration", so that it trains the whole range of u.

    >>> pnp.linear_gaussian.SobolQuadrature(256)(u_dim=3).u.shape
    torch.Size([256, 3])
    """

    approximates_normal = True

    def __init__(self, num_nodes: int = DEFAULT_NUM_NODES) -> None:
        super().__init__(num_nodes)

    def forward(self, u_dim: int) -> Nodes:
        u = make_normal_sobol_points(self.num_nodes, u_dim)
        return Nodes(u, u.new_full((self.num_nodes,), -math.log(self.num_nodes)))

    @property
    def num_training_nodes(self) -> int:
        count = max(_MIN_TRAINING_NODES, int(_TRAINING_FRACTION * self.num_nodes))
        return min(count, _MAX_TRAINING_NODES, self.num_nodes)

    def sample_nodes(self, u_dim: int, num_tasks: int, device: torch.device, num_nodes: int | None = None) -> Nodes:
        num_nodes = num_nodes or self.num_training_nodes
        u = sample_shifted_sobol_points(num_tasks, num_nodes, u_dim, device)
        return Nodes(u, u.new_full((num_tasks, num_nodes), -math.log(num_nodes)))

    def resize(self, num_nodes: int) -> Quadrature:
        return SobolQuadrature(num_nodes)


class LearnedComponents(Quadrature):
    """A finite mixture with learned weights. With `u_dim`, each component has a learned u; otherwise u is its index.

    >>> pnp.linear_gaussian.LearnedComponents(4)(u_dim=0).u
    tensor([0, 1, 2, 3])
    """

    def __init__(self, num_nodes: int, u_dim: int = 0) -> None:
        super().__init__(num_nodes)
        self.logits = nn.Parameter(torch.zeros(num_nodes))
        self.values = nn.Parameter(make_normal_sobol_points(num_nodes, u_dim).float()) if u_dim else None

    def forward(self, u_dim: int) -> Nodes:
        log_weights = self.logits.double().log_softmax(0)
        if self.values is None:
            return Nodes(torch.arange(self.num_nodes, device=self.logits.device), log_weights)
        return Nodes(self.values.clone(), log_weights)  # A copy, so that later training changes no prediction.


def sample_shifted_sobol_points(num_tasks: int, count: int, u_dim: int, device: torch.device) -> Tensor:
    """`[tasks, count, u_dim]`, each N(0, I), from Sobol points under one random shift for each task."""
    shifts = torch.rand(num_tasks, 1, u_dim, device=device)
    points = (make_sobol_points(count, u_dim).to(device) + shifts) % 1
    return torch.special.ndtri(points.clamp(CUBE_MARGIN, 1 - CUBE_MARGIN))
