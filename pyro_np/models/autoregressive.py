"""Autoregressive sampling and scoring with conditional networks: each target joins the context of the next.

Targets are taken in the order given, and the result depends on that order. A random order works best.
"""

import torch
from torch import Tensor

from ..batch import Array, Batch, Points, as_batch
from ..checks import check_minimum
from ..seeding import use_seed
from .process import NeuralProcess

#: The most context points that one forward pass of `log_prob` encodes, which bounds its memory.
_MAX_POINTS_PER_PASS = 2**13


@torch.no_grad()
def sample(
    net: NeuralProcess,
    x_context: Array,
    y_context: Array,
    x_target: Array,
    num_samples: int = 1,
    seed: int = 0,
    *,
    extrapolate: bool = False,
) -> Tensor:
    """Ancestral samples `[num_samples, tasks, points, y_dim]`, noise included. Arguments are as in `predict`.

    The cost is one forward pass for each target.
    """
    check_minimum(1, num_samples=num_samples)
    batch, one_task = as_batch(x_context, y_context, x_target)
    _check_conditional(net)
    if net.ranges is not None and not extrapolate:
        net.ranges.check(batch, net.supported_extrapolation)
    task_index = list(range(batch.num_tasks)) * num_samples
    batch = batch[task_index].to(net.device)
    context = batch.context
    with use_seed(seed, net.device):
        for x, mask in zip(batch.x_target.split(1, dim=1), batch.target_mask.split(1, dim=1), strict=True):
            y = net.predict(context.x, context.y, x, context_mask=context.mask, extrapolate=True).sample()
            context = context.join(Points(x, y, mask))
    num_context_points = batch.x_context.shape[1]
    samples = context.y[:, num_context_points:].unflatten(0, (num_samples, -1))
    return samples[:, 0] if one_task else samples


@torch.no_grad()
def log_prob(net: NeuralProcess, batch: Batch) -> Tensor:
    """The joint log density of the new targets by the chain rule, `sum_i log p(y_i | context, y_<i)`: `[tasks]`.

    Each factor is evaluated as a task of its own, so the cost is quadratic in the number of targets.
    """
    _check_conditional(net)
    batch = batch.to(net.device)
    if batch.target_in_context is not None:
        batch = batch.keep_targets(~batch.target_in_context)
    targets = batch.targets
    points = batch.context.join(targets)
    num_points = points.x.shape[1]
    # Each point's index among the targets. It is negative for context points, which precede every target.
    target_order = torch.arange(num_points, device=net.device) - batch.x_context.shape[1]
    total = torch.zeros(batch.num_tasks, dtype=torch.float64, device=net.device)
    factors = targets.mask.nonzero()
    if not len(factors):
        return total
    factors_per_pass = max(1, _MAX_POINTS_PER_PASS // num_points)
    for chunk in factors.split(factors_per_pass):
        task_index, target_index = chunk.unbind(1)
        context_mask = points.mask[task_index] & (target_order < target_index[:, None])
        conditioned = net.condition(points.x[task_index], points.y[task_index], context_mask=context_mask)
        prediction = conditioned.predict(targets.x[task_index, target_index, None], extrapolate=True)
        log_density = prediction.log_prob(targets.y[task_index, target_index, None])
        total.index_add_(0, task_index, log_density.double())
    return total


def _check_conditional(net: NeuralProcess) -> None:
    if net.latent_dim:
        raise ValueError(f"{type(net).__name__} has a latent; autoregression expects a conditional network")
