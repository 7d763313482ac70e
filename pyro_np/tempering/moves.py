"""Markov moves for many chains at once. Each chain is accepted or rejected alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: A trajectory has diverged once a momentum, whose components start as standard normals, exceeds this.
MAX_MOMENTUM = 1e3
#: Differential-evolution steps are log-uniform over this many decades below the size that suits a Gaussian.
STEP_DECADES = 1.5
#: The fraction of differential-evolution steps that take a whole difference, which can cross between modes.
MODE_JUMP_FRACTION = 0.15


class Trajectory(NamedTuple):
    """Where Hamiltonian dynamics ended, and the log Metropolis ratio of moving there."""

    position: Tensor
    log_ratio: Tensor


def move_hamiltonian(
    compute_gradient: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    step_size: Tensor,
    num_leapfrogs: int,
) -> Trajectory:
    """Propose by leapfrog steps, as in "MCMC using Hamiltonian dynamics". It takes `num_leapfrogs + 1` gradients.

    `compute_gradient` maps positions `[..., size]` to their log density `[...]` and its gradient. `step_size`
    broadcasts against positions, so a step for each coordinate acts as a diagonal mass matrix.
    """
    step = step_size * (0.5 + torch.rand_like(start[..., :1]))  # Jitter breaks periodic orbits.
    momentum = torch.randn_like(start)
    position = start
    log_density, gradient = compute_gradient(start)
    initial_log_joint = log_density - momentum.square().sum(-1) / 2
    diverged = torch.zeros_like(log_density, dtype=torch.bool)
    for _ in range(num_leapfrogs):
        momentum = momentum + step / 2 * gradient
        position = position + step * momentum
        diverged |= ~(momentum.abs().amax(-1) < MAX_MOMENTUM)
        position = start.where(diverged[..., None], position)  # The density need not accept NaN.
        log_density, gradient = compute_gradient(position)
        momentum = momentum + step / 2 * gradient
    log_ratio = log_density - momentum.square().sum(-1) / 2 - initial_log_joint
    return Trajectory(position, log_ratio.where(~(diverged | log_ratio.isnan()), -math.inf))


def propose_differential_evolution(position: Tensor, others: Tensor) -> Tensor:
    """A symmetric proposal: add a multiple of the difference between two of `others`, `[groups, count, size]`.

    See "A Markov Chain Monte Carlo version of the genetic algorithm Differential Evolution".
    """
    groups, count, size = position.shape
    pair_index = torch.randint(others.shape[1], (2, groups, count, 1), device=position.device)
    first, second = (others.take_along_dim(index, dim=1) for index in pair_index)
    gaussian_step = 2.38 / math.sqrt(2 * size)
    uniform = torch.rand_like(position[..., :1])
    step = gaussian_step * 10 ** (-STEP_DECADES * uniform.square())
    step = step.where(torch.rand_like(uniform) > MODE_JUMP_FRACTION, 1)
    return position + step * (first - second)
