"""A model's latents as unconstrained positions, for samplers that move many chains and tasks at once.

Pyro's own HMC accepts or rejects a batch of tasks as a whole.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to

from ..tempering import move_hamiltonian
from .program import BoundProgram, Values, join

#: Draws from the prior, from which the scale of each coordinate and of the log-likelihood are estimated.
NUM_PILOT_DRAWS = 64
#: Stands in for a standard deviation of the log-likelihood that is not finite.
MAX_LIKELIHOOD_STDDEV = 1e6


class Move(NamedTuple):
    """The new positions, the log-likelihood at the old ones, and the probability of acceptance."""

    position: Tensor
    previous_log_likelihood: Tensor
    acceptance: Tensor


class Chains:
    """A program's latents as unconstrained positions `[chains, tasks, size]`."""

    def __init__(self, program: BoundProgram) -> None:
        self.program = program
        self.task_axis = program.layout.depth + 1 + program.layout.task_dim
        self.transforms: dict[str, Transform] = {}
        self.shapes: dict[str, torch.Size] = {}
        sites = {name: site for name, site in program.run(1).model_sites.items() if not site["is_observed"]}
        second_run = program.run(1).model_sites
        for name, site in sites.items():
            support = site["fn"].support
            if support.is_discrete:
                raise ValueError(f"site {name!r} is discrete; annealing and SMC expect continuous latents")
            transform = biject_to(support)
            unconstrained = transform.inv(site["value"])
            if not torch.allclose(biject_to(second_run[name]["fn"].support)(unconstrained), transform(unconstrained)):
                raise ValueError(
                    f"the support of {name!r} depends on another latent; annealing and SMC expect a fixed one"
                )
            self.transforms[name] = transform
            self.shapes[name] = unconstrained.movedim(self.task_axis, 1).shape[2:]
        pilot = [(chunk.latents, chunk.compute_log_densities(prior=False)) for chunk in program.chunks(NUM_PILOT_DRAWS)]
        latents, densities = (join(list(column)) for column in zip(*pilot, strict=True))
        #: The prior's standard deviation in each coordinate, which scales Hamiltonian moves.
        self.scale = self.to_position(latents).std(0)
        self.likelihood_stddev = densities.log_likelihood.double().std(0).nan_to_num(MAX_LIKELIHOOD_STDDEV)

    def sample_prior(self, count: int) -> Tensor:
        return self.to_position(join([chunk.latents for chunk in self.program.chunks(count)]))

    def to_position(self, latents: Values) -> Tensor:
        """Values with a leading particle axis, as positions."""
        parts = [self.transforms[name].inv(latents[name]).movedim(self.task_axis, 1) for name in self.shapes]
        return torch.cat([part.reshape(*part.shape[:2], -1) for part in parts], dim=-1)

    def to_latents(self, position: Tensor) -> tuple[Values, Tensor]:
        """The sites' values, and the log Jacobian determinant of that map `[chains, tasks]`."""
        parts = position.split([math.prod(shape) for shape in self.shapes.values()], dim=-1)
        latents = {}
        log_jacobian = torch.zeros_like(position[..., 0])
        for (name, shape), part in zip(self.shapes.items(), parts, strict=True):
            unconstrained = part.reshape(*part.shape[:2], *shape).movedim(1, self.task_axis)
            latents[name] = self.transforms[name](unconstrained)
            terms = self.transforms[name].log_abs_det_jacobian(unconstrained, latents[name])
            log_jacobian = log_jacobian + terms.movedim(self.task_axis, 1).reshape(*part.shape[:2], -1).sum(2)
        return latents, log_jacobian

    def compute_log_densities(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The log prior density of the positions, and their log-likelihood."""
        latents, log_jacobian = self.to_latents(position)
        densities = self.program.run(len(position), latents).compute_log_densities()
        return densities.log_prior + log_jacobian, densities.log_likelihood

    def move(self, start: Tensor, beta: Tensor, step_size: Tensor, num_leapfrogs: int) -> Move:
        """One Hamiltonian move under prior x likelihood^beta. `beta` and `step_size` are `[tasks]`."""
        log_likelihoods = []

        @torch.enable_grad()
        def compute_gradient(position: Tensor) -> tuple[Tensor, Tensor]:
            position = position.detach().requires_grad_()
            log_prior, log_likelihood = self.compute_log_densities(position)
            log_density = log_prior + beta * log_likelihood
            (gradient,) = torch.autograd.grad(log_density.sum(), position)
            log_likelihoods.append(log_likelihood.detach())
            return log_density.detach(), gradient

        trajectory = move_hamiltonian(compute_gradient, start, step_size.to(start)[:, None] * self.scale, num_leapfrogs)
        acceptance = trajectory.log_ratio.clamp(max=0).exp()
        accepted = torch.rand_like(acceptance) < acceptance
        return Move(trajectory.position.where(accepted[..., None], start), log_likelihoods[0], acceptance)
