"""The base class of learned guides."""

from typing import Any

import pyro
import pyro.distributions as dist
from torch import nn

from ..batch import Batch
from ..models import Conditioned, NeuralProcess
from ..models.construction import unwrap_compiled
from ..models.weights import RegisteredModule


class Guide(RegisteredModule):
    """A trainable guide for `net`, which it uses but does not own. Subclasses define `posterior`."""

    net: NeuralProcess

    def __init__(self, net: NeuralProcess, **config: Any) -> None:
        super().__init__()
        if not net.latent_dim:
            raise ValueError(f"{type(net).__name__} has no latent; a guide expects a network with one")
        vars(self)["net"] = unwrap_compiled(net)  # Bypass submodule registration, to exclude its parameters.
        #: The constructor's options, which rebuild the guide.
        self.config = config

    def posterior(self, known: Conditioned) -> dist.TorchDistribution:
        """q(z | context, targets), with batch shape `[tasks, 1]`. `known.get_all_points()` has both."""
        raise NotImplementedError

    def forward(self, batch: Batch, known: Conditioned | None = None) -> None:
        """Sample the site "z". `known` is the network conditioned on the context, if the caller already has it."""
        self.register()
        known = self.net.prepare(batch, known, query=False)
        posterior = known.proposal(self)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            self.net.sample_unguided_sites(known)
            pyro.sample("z", posterior)

    def match_network[M: nn.Module](self, module: M) -> M:
        """Cast `module` to the network's dtype, and move it to the network's device."""
        return module.to(self.net.device, self.net.dtype)
