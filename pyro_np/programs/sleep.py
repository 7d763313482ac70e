"""The sleep phase of the wake-sleep algorithm, also called neural posterior estimation."""

from collections.abc import Callable

import torch
from pyro import poutine
from torch import Tensor

from ..batch import Batch
from ..infer.objective import Objective
from ..infer.sites import get_random_sites
from .distributions import to_sites
from .protocols import ProgramNetwork
from .simulations import SimulatedBatch


class Sleep(Objective):
    """Maximizes log q(z | points) over a program's simulations, which minimizes the mean KL(posterior || q).

    It is `ProgramNP`'s default objective. It needs no density, and its optimum covers every mode of the posterior.
    """

    def differentiable_loss(self, model: Callable, guide: Callable | None, batch: Batch) -> Tensor:  # type: ignore[override]
        """Minus the objective, summed over tasks."""
        net = getattr(model, "__self__", None)
        if not isinstance(net, ProgramNetwork) or not isinstance(batch, SimulatedBatch):
            raise ValueError("Sleep expects a ProgramNP's model, and batches of ProgramTasks.get_simulations()")
        guide = guide or net.guide
        loss = -compute_log_guide(net, guide, batch).sum()
        if guide == net.guide and loss.requires_grad:
            net.record_sleep(batch.sizes, batch.signature)
        return loss

    def __repr__(self) -> str:
        return "Sleep()"


def compute_log_guide(net: ProgramNetwork, guide: Callable, batch: SimulatedBatch) -> Tensor:
    """The guide's log density of the latents that gave each task: `[tasks]`."""
    position = batch.sites if guide == net.guide else batch.sites.to(net.dtype)  # Ours keeps float64.
    values = to_sites(net.program.structure, position)
    sites = get_random_sites(poutine.trace(poutine.condition(guide, values)).get_trace(batch))
    if sites.keys() != values.keys():
        raise ValueError(f"the guide has the sites {list(sites)}; the sleep phase expects exactly {list(values)}")
    log_probs = [site["fn"].log_prob(site["value"]).reshape(batch.num_tasks) for site in sites.values()]
    return torch.stack(log_probs).sum(0)
