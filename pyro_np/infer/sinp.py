"""The self-normalized importance-weighted objective, Eq. 12, and Algorithm 1 around it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..checks import check_choice
from .equations import expected_log_joint, wake_loss, weighted_sum
from .gradients import find_leaf_parameters, route_gradients
from .objective import ImportanceObjective, Population, Subsample
from .program import BoundProgram, LogDensities, Particles, Values

GRADIENTS = ("pathwise", "em")
GUIDE_UPDATES = ("wake", "dreg", "iwae")


class SINP(ImportanceObjective):
    """Eq. 12 and Eq. 38: `sum_b w_b [log p(y | z_b) + (1 - alpha) log p(z_b)]`, the weights held constant.

    `gradient="em"` also holds z fixed, as in Eq. 33. `"pathwise"` lets gradients flow through z, as the
    authors' code does; with `alpha=1` and no guide that is `MLNP`'s gradient.

    Parameters that only the guide uses get `guide_update` in place of Eq. 12, which would shrink the guide
    to a point: `"wake"` is Eq. 29, the wake phase of reweighted wake-sleep, `"dreg"` is its doubly reparameterized
    form, and `"iwae"` is the doubly reparameterized gradient of the importance-weighted bound. Other arguments are as
    in `MLNP`.

    >>> net = pnp.NP(1, 1)
    >>> guide = pnp.guides.OnPrior(net)
    >>> pnp.SINP(16, "em").differentiable_loss(net.model, guide, pnp.data.GPTasks().batch(4)).backward()
    """

    def __init__(
        self,
        num_particles: int = 8,
        gradient: str = "pathwise",
        alpha: float = 0.0,
        grad_particles: int | None = 1,
        guide_update: str = "iwae",
        max_plate_nesting: int | None = None,
    ) -> None:
        super().__init__(num_particles, grad_particles, max_plate_nesting)
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha is {alpha}; expected a number from 0 to 1")
        self.gradient = check_choice("gradient", gradient, GRADIENTS)
        self.alpha = alpha
        self.guide_update = check_choice("guide_update", guide_update, GUIDE_UPDATES)

    def e_step(self, model: Callable, guide: Callable | None, *args: Any, **kwargs: Any) -> Callable[[], Tensor]:
        """Fix particles and weights, and return Algorithm 1's loss on them, for any number of M-steps."""
        guide_is_separate = guide is not None and _get_owner(guide) is not _get_owner(model)
        if self.gradient != "em" or (guide_is_separate and self.guide_update != "wake"):
            raise ValueError(
                f"{self!r} differentiates through z; fixed particles expect gradient='em' and guide_update='wake'"
            )
        with torch.no_grad():
            population = self._sample_population(model, guide, args, kwargs)

        def compute_m_step_loss() -> Tensor:
            # Bind again, because the shared encoding of the context is stale after an optimizer step.
            program = BoundProgram(model, guide, args, kwargs, population.program.layout)
            with torch.no_grad():
                log_densities = program.run(len(population.weights), population.draws).compute_log_densities()
            return self._compute_loss(replace(population, program=program, log_densities=log_densities))

        return compute_m_step_loss

    def _compute_objective(self, population: Population) -> Tensor:
        log_likelihood, log_prior, _ = population.log_densities
        return expected_log_joint(population.weights, log_likelihood, log_prior, self.alpha)

    def _compute_surrogate(self, population: Population) -> Tensor:
        subsample = population.subsample(self.grad_particles)
        if self.gradient == "pathwise":
            particles = population.replay(subsample)
        else:
            particles = population.program.run(len(subsample.weights), _detach_values(subsample.draws))
        log_densities = particles.compute_log_densities()
        model_surrogate = self._compute_model_surrogate(population, subsample, particles, log_densities)
        if log_densities.log_proposal is None:
            return model_surrogate

        proposed_values = [site["value"] for site in particles.guide_sites.values()]
        model_parameters = find_leaf_parameters(model_surrogate, stop=proposed_values)
        guide_parameters = _find_other_parameters(log_densities.log_proposal, model_parameters)
        if not guide_parameters:
            return model_surrogate
        if self.guide_update == "wake":
            guide_surrogate = _compute_wake_surrogate(population)
        else:
            self._check_reparameterized(particles, model_parameters)
            if self.gradient != "pathwise":  # That run's z was detached.
                log_densities = population.replay(subsample).compute_log_densities()
            guide_surrogate = self._compute_dreg_surrogate(population.program, subsample, log_densities.log_weights)
        return route_gradients((model_surrogate, model_parameters), (guide_surrogate, guide_parameters))

    def _compute_model_surrogate(
        self, population: Population, subsample: Subsample, particles: Particles, log_densities: LogDensities
    ) -> Tensor:
        """Eq. 12 on the subsample. A pathwise gradient adds `MLNP`'s score-function term for sites with no rsample."""
        log_likelihood, log_prior, _ = log_densities
        surrogate = expected_log_joint(subsample.coefficients, log_likelihood, log_prior, self.alpha).sum()
        population_log_prob = population.score_function_terms.by_prior
        if self.gradient != "pathwise" or population_log_prob is None:
            return surrogate
        # The score-function term replaces those sites' part of the prior term, which estimates the same gradient.
        subsample_log_prob = particles.compute_score_function_terms().by_prior
        assert subsample_log_prob is not None
        replaced_term = (1 - self.alpha) * weighted_sum(subsample.coefficients, subsample_log_prob).sum()
        return surrogate + population.compute_score_function_surrogate(population_log_prob) - replaced_term

    def _compute_dreg_surrogate(self, program: BoundProgram, subsample: Subsample, log_weights: Tensor) -> Tensor:
        """The guide's surrogate from "Doubly Reparameterized Gradient Estimators for Monte Carlo Objectives".

        Its gradient is  sum_b c_b (d ln omega_b / d z_b) (d z_b / d phi),  with c_b = w_b^2 for the importance-weighted
        bound, and c_b = w_b - w_b^2 for the wake phase. The subsample's coefficients supply one factor of w_b.
        """
        # Adding ln q at a detached z cancels the score term of the weights' gradient, and leaves the path derivative.
        path_log_weights = log_weights + program.log_guide(_detach_values(subsample.draws))
        factor = 1 - subsample.weights if self.guide_update == "dreg" else subsample.weights
        return weighted_sum(subsample.coefficients * factor, path_log_weights).sum()

    def _check_reparameterized(self, particles: Particles, model_parameters: list[Tensor]) -> None:
        """Raise if a parameter of the guide alone reaches a site that has no `rsample`."""
        log_prob = particles.compute_score_function_terms().by_guide
        if log_prob is not None and _find_other_parameters(log_prob, model_parameters):
            raise ValueError(
                f"the guide learns a site that cannot be reparameterised, which guide_update={self.guide_update!r} "
                "expects. guide_update='wake' takes any latent"
            )

    def __repr__(self) -> str:
        return (
            f"SINP(num_particles={self.num_particles}, gradient={self.gradient!r}, alpha={self.alpha}, "
            f"grad_particles={self.grad_particles}, guide_update={self.guide_update!r})"
        )


def _compute_wake_surrogate(population: Population) -> Tensor:
    """Minus Eq. 29. It does not run the decoder, so it uses every particle and not a subsample."""
    log_proposal = population.program.log_guide(_detach_values(population.draws))
    return -wake_loss(population.weights, log_proposal).sum()


def _find_other_parameters(output: Tensor, excluded: list[Tensor]) -> list[Tensor]:
    """The parameters that `output` depends on, other than `excluded`."""
    excluded_ids = {id(parameter) for parameter in excluded}
    return [parameter for parameter in find_leaf_parameters(output) if id(parameter) not in excluded_ids]


def _get_owner(function: Callable) -> object:
    """The instance of a bound method, or else `function` itself."""
    return getattr(function, "__self__", function)


def _detach_values(values: Values) -> Values:
    return {name: value.detach() for name, value in values.items()}
