"""Pruning quadrature nodes by successive halving, for contexts so long that nearly all weight falls on one node.

See "Non-stochastic Best Arm Identification and Hyperparameter Optimization". Each round scores the active nodes on a
growing subset of the points, so the cost is about that of solving a few nodes in full.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..seeding import hash_keys

#: With at least this many context points, prune nodes until `MIN_ACTIVE_NODES` remain.
PRUNE_MIN_POINTS = 8192
MIN_ACTIVE_NODES = 3
_INITIAL_SUBSET_SIZE = 384
#: Each round has this many times as many points, and keeps one node in `_REDUCTION` by each of its two rankings.
_GROWTH = 3
_REDUCTION = 16


@torch.no_grad()
def prune_nodes(compute_log_evidence: Callable[[Tensor, Tensor], Tensor], active: Tensor, num_points: int) -> Tensor:
    """Narrow the mask `active` `[tasks, nodes]`.

    `compute_log_evidence(point_indices, active)` gives `[tasks, nodes]`, with -inf at inactive nodes. A node survives
    if it leads on the subset, or would lead on all points at its rate of gain since the previous round.
    """
    if num_points < PRUNE_MIN_POINTS:
        return active
    order = hash_keys(torch.arange(num_points, device=active.device)).argsort()
    size = _INITIAL_SUBSET_SIZE
    previous = compute_log_evidence(order[: size // _GROWTH], active)
    while _GROWTH * size < num_points and active.sum(1).max() > MIN_ACTIVE_NODES:
        current = compute_log_evidence(order[:size], active)
        gain_per_point = (current - previous) / (size - size // _GROWTH)
        extrapolated = (current + gain_per_point * (num_points - size)).where(active, -math.inf)
        keep_count = max(1, int(active.sum(1).max()) // _REDUCTION)
        survivors = torch.cat([scores.topk(keep_count).indices for scores in (current, extrapolated)], dim=1)
        active = active & torch.zeros_like(active).scatter(1, survivors, True)
        previous = current
        size *= _GROWTH
    return active
