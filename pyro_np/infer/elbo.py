"""The ELBO of a fully reparameterized program, computed without reading any tensor's value."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributions import kl_divergence

from .objective import Objective
from .program import BoundProgram, Particles, PlateLayout, sum_log_prob_per_task


class PathwiseELBO(Objective):
    """Eq. 6:  E_q [ ln p(T | z) + ln p(z | C) - ln q(z) ].  With `analytic_kl`, the last two terms are -KL(q || p).

    It has the value and gradient of Pyro's `Trace_ELBO`, or of its `TraceMeanField_ELBO` with `analytic_kl`. Those
    convert each loss to a Python number, which makes a GPU synchronize and cannot be traced.
    """

    def __init__(self, num_particles: int = 1, analytic_kl: bool = False) -> None:
        super().__init__(num_particles, vectorize_particles=True)
        self.analytic_kl = analytic_kl
        #: The layout of the last model and guide, which saves one trace in each later step.
        self._layouts: dict[tuple[Callable, Callable | None], PlateLayout] = {}

    def differentiable_loss(self, model: Callable, guide: Callable | None, *args: Any, **kwargs: Any) -> Tensor:
        """Minus the ELBO, summed over tasks."""
        program = BoundProgram(model, guide, args, kwargs, self._layouts.get((model, guide)))
        self._layouts = {(model, guide): program.layout}
        particles = program.run(self.num_particles)
        if particles.latents.keys() != particles.guide_sites.keys():
            raise ValueError(
                f"the guide has the sites {list(particles.guide_sites)}; expected exactly {list(particles.latents)}"
            )
        terms = [self._compute_site_term(particles, name) for name in particles.model_sites]
        return -sum(terms[1:], terms[0]) / self.num_particles

    def _compute_site_term(self, particles: Particles, name: str) -> Tensor:
        """One model site's part of the ELBO, summed over particles and tasks."""
        model_site = particles.model_sites[name]
        if model_site["is_observed"]:
            return sum_log_prob_per_task(model_site, particles.layout).sum()
        guide_site = particles.guide_sites[name]
        if not guide_site["fn"].has_rsample:
            raise ValueError(f"site {name!r} has no rsample; a pathwise gradient expects a reparameterized guide")
        if self.analytic_kl and guide_site["mask"] is None:
            try:
                return -kl_divergence(guide_site["fn"], model_site["fn"]).sum()
            except NotImplementedError:
                pass  # There is no closed form, as for a flow.
        log_prior = sum_log_prob_per_task(model_site, particles.layout)
        return (log_prior - sum_log_prob_per_task(guide_site, particles.layout)).sum()
