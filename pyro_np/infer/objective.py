"""The base of importance-weighted objectives, which weigh every particle and backpropagate through a subsample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from pyro.infer import ELBO
from torch import Tensor

from .. import modes
from ..checks import check_minimum
from ..resampling import resample_multinomial
from .equations import normalize_weights, score_function
from .gradients import find_leaf_parameters
from .program import BoundProgram, LogDensities, Particles, PlateLayout, ScoreFunctionTerms, Values, join

#: A run of at most `chunk_size / _SMALL_RUN_DIVISOR` particles is dominated by tracing overhead, so building its
#: graph costs less than a second run on the subsample would.
_SMALL_RUN_DIVISOR = 1024


class Subsample(NamedTuple):
    """The particles to backpropagate through. `weights` and `coefficients` are `[particles, tasks]`."""

    draws: Values
    #: Their self-normalized weights in the whole population.
    weights: Tensor
    #: `sum_b coefficients_b f(z_b)` over the subsample is unbiased for `sum_b w_b f(z_b)` over the population.
    coefficients: Tensor


@dataclass(frozen=True)
class Population:
    """All particles of one loss. `log_densities` and the self-normalized `weights` have no graph."""

    program: BoundProgram
    draws: Values
    log_densities: LogDensities
    weights: Tensor
    #: The run of all particles, if it was made with an autograd graph. The gradient then needs no second run.
    differentiable_run: Particles | None
    score_function_terms: ScoreFunctionTerms

    @property
    def has_observations(self) -> Tensor:
        """Whether each task counts towards the loss: boolean `[tasks]`."""
        return self.weights.sum(0) != 0

    def compute_score_function_surrogate(self, log_proposal: Tensor | None) -> Tensor | float:
        """The term that Eq. 9's pathwise gradient lacks, given the density of sites that are not reparameterized."""
        if log_proposal is None:
            return 0.0
        surrogate = score_function(self.log_densities.log_weights, log_proposal)
        return surrogate.where(self.has_observations, 0).sum()

    def subsample(self, count: int | None) -> Subsample:
        """Draw `count` particles for each task by multinomial resampling. None keeps them all."""
        if count is None or len(self.weights) == 1:
            return Subsample(self.draws, self.weights, self.weights)
        index = resample_multinomial(self.weights.T, count).T
        coefficients = (self.weights.sum(0) / count).expand(index.shape)
        if self.differentiable_run is not None:
            # That run is reused whole, so the particles that were not drawn get a coefficient of zero.
            coefficients = torch.zeros_like(self.weights).scatter_add(0, index, coefficients)
            return Subsample(self.draws, self.weights, coefficients)
        return Subsample(self.program.select(self.draws, index), self.weights.gather(0, index), coefficients)

    def replay(self, subsample: Subsample) -> Particles:
        """A run of `subsample` whose graph reaches through its values to the parameters that sampled them."""
        return self.differentiable_run or self.program.run(len(subsample.weights), subsample.draws)


class Objective(ELBO):
    """Adapts a subclass's `differentiable_loss` to the interface that `SVI` expects."""

    def differentiable_loss(self, model: Callable, guide: Callable | None, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def loss(self, model: Callable, guide: Callable | None, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Callable, guide: Callable | None, *args: Any, **kwargs: Any) -> float:
        """Accumulate gradients for `SVI`, unless they or the loss are not finite."""
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        parameters = find_leaf_parameters(loss)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True) if parameters else ()
        gradient_norm = torch.nn.utils.get_total_norm(gradients).to(loss)
        if not (loss + gradient_norm).isfinite():
            raise FloatingPointError(f"the loss ({loss.item()}) or its gradient is not finite; no step was taken")
        for parameter, gradient in zip(parameters, gradients, strict=True):
            # A copy, since autograd may hand one tensor to several parameters.
            parameter.grad = gradient.clone() if parameter.grad is None else parameter.grad.add_(gradient)
        return loss.item()

    def _get_trace(self, *args: Any) -> None:
        raise NotImplementedError("this objective reads traces through BoundProgram")


class ImportanceObjective(Objective):
    """A loss over `num_particles` weighted particles per task, for `SVI` or a torch optimizer.

    `grad_particles=None` backpropagates through all of them. A number backpropagates through that many per
    task, resampled by weight, which gives an unbiased gradient. The loss's value always uses all.
    """

    #: Whether the objective reads log p(z) even where the prior proposes, so that it cancels in the weights.
    _needs_log_prior = True

    def __init__(self, num_particles: int, grad_particles: int | None, max_plate_nesting: int | None) -> None:
        check_minimum(1, num_particles=num_particles)
        if grad_particles is not None:
            check_minimum(1, grad_particles=grad_particles)
        super().__init__(num_particles, max_plate_nesting or float("inf"), vectorize_particles=True)
        self.grad_particles = grad_particles
        #: The layout of the last model and guide, which saves one trace in each later step.
        self._layouts: dict[tuple[Callable, Callable | None], PlateLayout] = {}

    def differentiable_loss(self, model: Callable, guide: Callable | None, *args: Any, **kwargs: Any) -> Tensor:
        """Minus the objective, summed over tasks. With `guide=None` the prior proposes."""
        return self._compute_loss(self._sample_population(model, guide, args, kwargs))

    def _compute_loss(self, population: Population) -> Tensor:
        """A tensor with the value of minus the objective, and the gradient of minus the surrogate."""
        loss = -self._compute_objective(population).sum()
        if not torch.is_grad_enabled():
            return loss
        surrogate = self._compute_surrogate(population)
        return loss - (surrogate - surrogate.detach())

    def _compute_objective(self, population: Population) -> Tensor:
        """Each task's objective, without a graph: `[tasks]`."""
        raise NotImplementedError

    def _compute_surrogate(self, population: Population) -> Tensor:
        """A scalar whose gradient estimates that of the objective, summed over tasks. Its value is unused."""
        raise NotImplementedError

    def _sample_population(self, model: Callable, guide: Callable | None, args: tuple, kwargs: dict) -> Population:
        """Self-normalized importance sampling: propose the particles, and compute their weights."""
        program = BoundProgram(model, guide, args, kwargs, self._layouts.get((model, guide)))
        self._layouts = {(model, guide): program.layout}
        num_particles = self.num_particles if program.layout.has_latents else 1
        uses_all_particles = self.grad_particles is None or num_particles == 1
        is_small = num_particles * _SMALL_RUN_DIVISOR <= program.chunk_size
        differentiable_run = None
        if torch.is_grad_enabled() and (uses_all_particles or is_small):
            differentiable_run = program.run(num_particles)
            draws, log_densities, score_function_terms = self._read_run(differentiable_run)
        else:
            with modes.no_grad_sites.set(program.layout.observed):
                chunks = [self._read_run(particles) for particles in program.chunks(num_particles)]
            draws, log_densities, score_function_terms = (join(list(field)) for field in zip(*chunks, strict=True))
        # A task with no observations gets zero weights. Otherwise Eq. 12 would still shrink its prior.
        has_observations = (log_densities.log_likelihood != 0).any(0)
        weights = normalize_weights(log_densities.log_weights) * has_observations
        return Population(program, draws, log_densities, weights, differentiable_run, score_function_terms)

    def _read_run(self, particles: Particles) -> tuple[Values, LogDensities, ScoreFunctionTerms]:
        with torch.no_grad():
            log_densities = particles.compute_log_densities(prior=self._needs_log_prior)
        return particles.draws, log_densities, particles.compute_score_function_terms()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layouts": {}}
