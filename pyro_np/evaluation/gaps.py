"""The inference gap of Table 5, decomposed into the approximation gap and the amortization gap."""

from collections.abc import Callable
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..batch import Batch
from ..infer import AnnealedImportance, TaskImportance
from ..infer.program import BoundProgram
from ..models import NeuralProcess
from ..models.construction import unwrap_compiled
from ..models.latents import as_latent
from ..modes import exit_inference_mode
from ..nn import Grid
from ..seeding import use_seed

#: Samples for each reported ELBO. Its standard error is 1/16 of the log weights' standard deviation.
_ELBO_PARTICLES = 256
#: Samples of the guide, whose moments initialize the optimized Gaussian.
_INITIALIZATION_PARTICLES = 64
#: Samples for each stochastic gradient of that Gaussian's ELBO.
_GRADIENT_PARTICLES = 8
#: Adam's initial rate, in units of the guide's standard deviation. It decays linearly to zero.
_LEARNING_RATE = 0.1
#: Chains of annealed importance sampling for each task. Each costs one gradient or more per temperature.
_ANNEALING_CHAINS = 16


class Gaps(NamedTuple):
    """Nats for each task, `[tasks]`: its log evidence, the best Gaussian's ELBO, and the guide's ELBO."""

    log_evidence: Tensor
    best_elbo: Tensor
    guide_elbo: Tensor

    @property
    def approximation(self) -> Tensor:
        """The approximation gap: KL(best diagonal Gaussian || posterior)."""
        return self.log_evidence - self.best_elbo

    @property
    def amortisation(self) -> Tensor:
        """The amortization gap: the best Gaussian's ELBO minus the guide's. It can be negative for a flow."""
        return self.best_elbo - self.guide_elbo


def inference_gaps(
    net: NeuralProcess, batch: Batch, guide: Callable | None = None, *, steps: int = 300, seed: int = 0
) -> Gaps:
    """Decompose the gap between the log evidence of `batch`'s targets and the ELBO of `guide`, by default `net.guide`.

    `steps` is the number of temperatures of annealed importance sampling, which estimates the evidence, and the number
    of gradient steps that fit each task's best diagonal Gaussian.

    >>> pnp.inference_gaps(pnp.NP(1, 1), pnp.data.GPTasks().batch(2), steps=2).amortisation.shape
    torch.Size([2])
    """
    net = unwrap_compiled(net)
    if not net.latent_dim:
        raise ValueError(f"{type(net).__name__} has no latent; inference gaps expect a network with one")
    guide = guide or net.guide
    with use_seed(seed, net.device), exit_inference_mode(batch) as batch, torch.no_grad(), net.frozen():
        grid = net.scale(batch).grid
        guide_elbo = _estimate_elbo(net, guide, batch)
        best_gaussian = _fit_gaussian_guide(net, guide, batch, grid, steps)
        best_elbo = _estimate_elbo(net, best_gaussian, batch)
        log_evidence = AnnealedImportance(net.model, _ANNEALING_CHAINS, steps).run(batch).get_log_normalizer()
    return Gaps(log_evidence, best_elbo, guide_elbo)


def _estimate_elbo(net: NeuralProcess, guide: Callable, batch: Batch) -> Tensor:
    """The mean log importance weight of each task: `[tasks]`."""
    sampler = TaskImportance(net.model, guide, _ELBO_PARTICLES, keep_latents=False).run(batch)
    return sampler.log_weights.mean(0)


def _fit_gaussian_guide(net: NeuralProcess, guide: Callable, batch: Batch, grid: Grid | None, steps: int) -> Callable:
    """Non-amortized mean-field variational inference for each task, in coordinates whitened by `guide`'s moments."""
    z = BoundProgram(net.model, guide, (batch,), {}).run(_INITIALIZATION_PARTICLES).latents["z"]
    initial_loc = z.mean(0)
    initial_scale = z.std(0)
    whitened_loc = torch.zeros_like(initial_loc, requires_grad=True)
    whitened_log_scale = torch.zeros_like(initial_loc, requires_grad=True)

    def gaussian_guide(batch: Batch) -> None:
        normal = dist.Normal(initial_loc + initial_scale * whitened_loc, initial_scale * whitened_log_scale.exp())
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            pyro.sample("z", as_latent(normal, grid))

    program = BoundProgram(net.model, gaussian_guide, (batch,), {})
    optimizer = torch.optim.Adam([whitened_loc, whitened_log_scale])
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = -program.run(_GRADIENT_PARTICLES).compute_log_densities().log_weights.sum()
            loss.backward()
        optimizer.step()
    return gaussian_guide
