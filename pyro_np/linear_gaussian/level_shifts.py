"""A level shift in the first input, as further nodes of a contaminated mixture.

    f(t) += height 1[t >= shift time]

The height is one more coefficient of z, so it is integrated out. The shift time is an extra last column of u, which is
infinite at every other node. Its candidates are the largest jumps between consecutive leave-one-out residuals, as in
Tsay's "Outliers, Level Shifts, and Variance Changes in Time Series". A task without such a jump does not change.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from .mixture import Contamination, MixturePosterior
from .quadrature import Nodes

#: The prior odds of a shift at a given time.
_SHIFT_ODDS = 1e-3
_NUM_CANDIDATES = 2
#: The smallest jump between z-scores that is tried. On clean data, the standard deviation of a jump is about 1.6.
MIN_JUMP = 5.0
#: A shift has this many points on each side. One point alone is an outlier.
_MIN_SEGMENT = 2


def add_level_shifts(posterior: MixturePosterior, fixed: MixturePosterior) -> MixturePosterior:
    """`posterior`, followed by the nodes of `fixed` at each candidate time. `fixed` has no contamination."""
    if fixed.y.shape[1] < 2 * _MIN_SEGMENT:
        return posterior
    with torch.no_grad():
        shift_times = _find_shift_times(fixed)
        if shift_times.isinf().all():
            return posterior
        repeated_times = shift_times.repeat_interleave(fixed.nodes.u.shape[1], dim=1)
        u = torch.cat([fixed.nodes.u.repeat(1, _NUM_CANDIDATES, 1), repeated_times[..., None]], dim=-1)
        log_weights = fixed.nodes.log_weights.repeat(1, _NUM_CANDIDATES) + math.log(_SHIFT_ODDS)
        log_weights = log_weights.where(repeated_times.isfinite(), -math.inf)
        shifted_log_joint = replace(fixed, nodes=Nodes(u, log_weights)).compute_log_joint()
        log_joint = torch.cat([posterior.compute_log_joint(), shifted_log_joint], dim=1)
    nodes = Nodes(
        torch.cat([F.pad(posterior.nodes.u, (0, 1), value=math.inf), u], dim=1),
        torch.cat([posterior.nodes.log_weights, log_weights], dim=1).where(log_joint != -math.inf, -math.inf),
    )
    contamination = posterior.contamination
    if contamination is not None:
        padding = (0, u.shape[1])
        noise_factor = F.pad(contamination.noise_factor, padding, value=1)
        contamination = Contamination(noise_factor, F.pad(contamination.outlier_set, padding), contamination.outliers)
    return posterior.extend_nodes(nodes, log_joint, contamination)


def compute_shift_probability(posterior: MixturePosterior, u_dim: int) -> Tensor:
    """The probability that each point lies after a level shift: `[tasks, points]`."""
    if posterior.nodes.u.shape[2] == u_dim:
        return torch.zeros_like(posterior.y[..., 0])
    is_after = posterior.x[:, None, :, 0] >= posterior.nodes.u[..., u_dim:]
    return (posterior.compute_log_joint().detach().softmax(1)[..., None] * is_after).sum(1)


def _find_shift_times(clean: MixturePosterior) -> Tensor:
    """`[tasks, candidates]`, midway between two points, and infinite where there is no candidate."""
    z_scores = clean.compute_standardized_residuals(clean.compute_log_joint().nan_to_num(-math.inf).argmax(1))
    time, order = clean.x[..., 0].where(clean.observed.any(2), math.inf).sort(dim=1, stable=True)
    jumps = z_scores.where(clean.observed, 0).take_along_dim(order[..., None], dim=1).diff(dim=1).abs().amax(2)
    count_before = torch.arange(1, time.shape[1], device=time.device)
    count_after = time.isfinite().sum(1, keepdim=True) - count_before
    is_allowed = (count_before.minimum(count_after) >= _MIN_SEGMENT) & (time.diff(dim=1) > 0)
    largest, index = jumps.where(is_allowed, 0).topk(_NUM_CANDIDATES)
    midpoints = (time[:, 1:] + time[:, :-1]) / 2
    return midpoints.gather(1, index).where(largest > MIN_JUMP, math.inf)
