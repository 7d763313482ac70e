"""Monte Carlo maximum likelihood, Eq. 9."""

from torch import Tensor

from .equations import log_mean_weight, weighted_sum
from .objective import ImportanceObjective, Population


class MLNP(ImportanceObjective):
    """Eq. 9: `log mean_b p(y | z_b)`, with `z_b` from the prior. With a guide, the importance-weighted bound.

    `grad_particles` is described in `ImportanceObjective`. Plates are found by running the model, so
    `max_plate_nesting` is accepted, as by Pyro's objectives, but never needed.

    >>> pnp.MLNP(16).differentiable_loss(pnp.NP(1, 1).model, None, pnp.data.GPTasks().batch(4)).backward()
    """

    _needs_log_prior = False

    def __init__(
        self, num_particles: int = 8, grad_particles: int | None = 1, max_plate_nesting: int | None = None
    ) -> None:
        super().__init__(num_particles, grad_particles, max_plate_nesting)

    def _compute_objective(self, population: Population) -> Tensor:
        return log_mean_weight(population.log_densities.log_weights).where(population.has_observations, 0)

    def _compute_surrogate(self, population: Population) -> Tensor:
        # The gradient of a log-mean-exp is the weighted mean of the gradients of the log weights.
        subsample = population.subsample(self.grad_particles)
        log_weights = population.replay(subsample).compute_log_densities(prior=False).log_weights
        pathwise_surrogate = weighted_sum(subsample.coefficients, log_weights).sum()
        score_function_surrogates = map(population.compute_score_function_surrogate, population.score_function_terms)
        return pathwise_surrogate + sum(score_function_surrogates)

    def __repr__(self) -> str:
        return f"MLNP(num_particles={self.num_particles}, grad_particles={self.grad_particles})"
