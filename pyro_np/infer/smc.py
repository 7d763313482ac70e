"""Sequential Monte Carlo for any Pyro model in the plate "tasks"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..checks import check_minimum
from ..modes import exit_inference_mode
from ..tempering import TemperingResult, run_smc
from .annealing import get_continuous_model
from .chains import Chains
from .program import BoundProgram, Values, isolate_inference

#: Each half of the particles fits the other's proposals, which needs a few.
MIN_PARTICLES = 16


class TaskSMC:
    """Posterior draws and evidence for any Pyro model with continuous latents in a plate named "tasks".

    `num_samples` particles per task are tempered from the prior to the posterior by `tempering.run_smc`. Its moves need
    no gradient. With `differentiable`, Hamiltonian moves are added where they pay.

    >>> sampler = pnp.TaskSMC(pnp.NP(1, 1, latent_dim=2).model, 32).run(pnp.data.GPTasks().batch(3))
    >>> sampler.get_log_normalizer().shape, sampler.get_samples()["z"].shape
    (torch.Size([3]), torch.Size([32, 3, 1, 2]))
    """

    def __init__(self, model: Callable, num_samples: int = 1000, differentiable: bool = True) -> None:
        check_minimum(MIN_PARTICLES, num_samples=num_samples)
        self.model = get_continuous_model(model)
        self.num_samples = num_samples
        self.differentiable = differentiable
        self._result: TemperingResult | None = None
        self._samples: Values = {}

    def run(self, *args: Any, **kwargs: Any) -> TaskSMC:
        """Sample each task of the model's arguments."""
        with isolate_inference(), exit_inference_mode((args, kwargs)) as (args, kwargs):
            program = BoundProgram(self.model, None, args, kwargs)
            if not program.layout.has_latents:
                raise ValueError("the model has no latent site; expected some to sample")
            chains = Chains(program)

            def compute_log_densities(position: Tensor) -> tuple[Tensor, Tensor]:
                chunks = [chains.compute_log_densities(chunk) for chunk in position.split(program.chunk_size)]
                log_prior, log_likelihood = (torch.cat(column) for column in zip(*chunks, strict=True))
                return log_prior, log_prior + log_likelihood

            start = chains.sample_prior(self.num_samples + self.num_samples % 2)
            self._result = run_smc(compute_log_densities, start, self.differentiable)
            self._samples, _ = chains.to_latents(self._result.position[: self.num_samples])
        return self

    def get_log_normalizer(self) -> Tensor:
        """Each task's estimated log evidence: `[tasks]`."""
        return self._get_result().log_evidence

    def get_samples(self) -> Values:
        """Equally weighted draws: site name -> `[num_samples, ...]`, as `Predictive` takes them."""
        self._get_result()
        return self._samples

    def _get_result(self) -> TemperingResult:
        if self._result is None:
            raise ValueError("there are no particles yet; call run(batch) first")
        return self._result
