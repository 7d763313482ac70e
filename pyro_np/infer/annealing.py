"""Annealed importance sampling, forwards for a lower bound on the evidence and backwards for an upper one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from ..checks import check_minimum
from ..modes import exit_inference_mode
from .chains import Chains
from .equations import effective_sample_size, log_mean_weight
from .program import BoundProgram, Values, isolate_inference, share_computation
from .sites import get_random_sites

#: The pilot run takes a quarter of the steps, within these limits, with at most this many chains.
MIN_PILOT_STEPS = 30
MAX_PILOT_STEPS = 100
MAX_PILOT_CHAINS = 4
#: Step sizes start at this fraction of the prior's scale, and adapt at this rate towards this acceptance.
INITIAL_STEP_SIZE = 0.5
ADAPTATION_RATE = 0.6
TARGET_ACCEPTANCE = 0.75
#: Keeps the schedule defined, and nearly linear, for a likelihood that is constant.
MIN_SCHEDULE_GROWTH = 1e-3


def get_continuous_model(model: Callable) -> Callable:
    """`model`, or for a network's own model, the network's form without discrete sites."""
    owner = getattr(model, "__self__", None)
    if model == getattr(owner, "model", None):
        return getattr(owner, "continuous_model", model)
    return model


class Bracket(NamedTuple):
    """Stochastic bounds `[tasks]` on the log evidence of the simulated `observations`."""

    lower: Tensor
    upper: Tensor
    observations: Values


class AnnealedImportance:
    """Evidence for any Pyro model whose sites lie in a plate named "tasks", with continuous latents.

    The method is that of "Annealed Importance Sampling".
    `num_samples` chains per task move from the prior to the posterior through `num_steps` temperatures,
    with one Hamiltonian move of `num_leapfrogs` steps at each. A short pilot run sets each task's
    temperatures and step sizes. The measured run then adapts nothing, so its weights stay unbiased.

    >>> sampler = pnp.AnnealedImportance(pnp.NP(1, 1).model, 2, 5, 1)
    >>> sampler.run(pnp.data.GPTasks().batch(3)).get_log_normalizer().shape
    torch.Size([3])
    """

    def __init__(self, model: Callable, num_samples: int = 16, num_steps: int = 500, num_leapfrogs: int = 5) -> None:
        check_minimum(1, num_samples=num_samples, num_steps=num_steps, num_leapfrogs=num_leapfrogs)
        self.model = get_continuous_model(model)
        self.num_samples = num_samples
        self.num_steps = num_steps
        self.num_leapfrogs = num_leapfrogs
        #: After `run`: `[chains, tasks]`.
        self.log_weights: Tensor | None = None

    def run(self, *args: Any, **kwargs: Any) -> AnnealedImportance:
        """Anneal each task of the model's arguments."""
        with isolate_inference(), exit_inference_mode((args, kwargs)) as (args, kwargs):
            program = BoundProgram(self.model, None, args, kwargs)
            if program.layout.has_latents:
                chains = Chains(program)
                start = chains.sample_prior(self.num_samples)
                self.log_weights = self._anneal(chains, start, *self._tune(chains))
            else:
                self.log_weights = program.run(1).compute_log_densities().log_weights.expand(self.num_samples, -1)
        return self

    def get_log_normalizer(self) -> Tensor:
        """Each task's estimated log evidence: `[tasks]`. In expectation it is a lower bound."""
        return log_mean_weight(self._get_log_weights())

    def get_ESS(self) -> Tensor:
        """Each task's effective number of chains: `[tasks]`."""
        return effective_sample_size(self._get_log_weights())

    def bracket(self, *args: Any, **kwargs: Any) -> Bracket:
        """Replace the observations by draws from the model, and bound their evidence from both sides.

        The latents that made those draws are exact posterior samples, so chains can run back from them, as in
        "Sandwiching the marginal likelihood using bidirectional Monte Carlo". A narrow bracket shows that
        these settings suffice for data like the model's own.
        """
        with isolate_inference(), exit_inference_mode((args, kwargs)) as (args, kwargs):
            model, _ = share_computation(self.model, None, args, kwargs)
            sites = get_random_sites(poutine.trace(poutine.uncondition(model)).get_trace(*args, **kwargs))
            values = {name: site["value"] for name, site in sites.items()}
            observations = {k: v for k, v in values.items() if sites[k]["infer"].get("was_observed")}
            if len(observations) in (0, len(values)):
                raise ValueError(f"the model's sites are {list(values)}; expected both latent and observed ones")
            chains = Chains(BoundProgram(poutine.condition(model, observations), None, args, kwargs))
            betas, step_sizes = self._tune(chains)
            self.log_weights = self._anneal(chains, chains.sample_prior(self.num_samples), betas, step_sizes)
            templates = chains.program.run(1).latents
            exact = chains.to_position({name: values[name].reshape_as(value) for name, value in templates.items()})
            exact = exact.expand(self.num_samples, -1, -1)
            upper = -log_mean_weight(self._anneal(chains, exact, betas.flip(0), step_sizes.flip(0)))
        return Bracket(self.get_log_normalizer(), upper, observations)

    def _anneal(self, chains: Chains, position: Tensor, betas: Tensor, step_sizes: Tensor) -> Tensor:
        """Log weights of chains that start in equilibrium at `betas[0]`."""
        log_weights = torch.zeros(position.shape[:2], dtype=betas.dtype, device=betas.device)
        for previous, beta, step_size in zip(betas[:-1], betas[1:], step_sizes[1:], strict=True):
            position, log_likelihood, _ = chains.move(position, beta, step_size, self.num_leapfrogs)
            log_weights += (beta - previous) * log_likelihood
        return log_weights

    def _tune(self, chains: Chains) -> tuple[Tensor, Tensor]:
        """Inverse temperatures and step sizes, each `[num_steps + 1, tasks]`."""
        # Geometric beyond 1 / likelihood_stddev: each step then adds about the same variance to the log weights.
        growth = chains.likelihood_stddev.log1p().clamp(min=MIN_SCHEDULE_GROWTH)

        def build_schedule(num_steps: int) -> Tensor:
            return (torch.linspace(0, 1, num_steps + 1).to(growth)[:, None] * growth).expm1() / growth.expm1()

        num_pilot_steps = min(max(self.num_steps // 4, MIN_PILOT_STEPS), MAX_PILOT_STEPS)
        position = chains.sample_prior(min(self.num_samples, MAX_PILOT_CHAINS))
        step_size = torch.full_like(growth, INITIAL_STEP_SIZE)
        step_sizes = []
        for beta in build_schedule(num_pilot_steps):
            position, _, acceptance = chains.move(position, beta, step_size, self.num_leapfrogs)
            step_size = step_size * (ADAPTATION_RATE * (acceptance.mean(0) - TARGET_ACCEPTANCE)).exp()
            step_sizes.append(step_size)
        nearest_pilot_step = torch.linspace(0, num_pilot_steps, self.num_steps + 1).round().long()
        return build_schedule(self.num_steps), torch.stack(step_sizes)[nearest_pilot_step]

    def _get_log_weights(self) -> Tensor:
        if self.log_weights is None:
            raise ValueError("there are no weights yet; call run(batch) first")
        return self.log_weights
