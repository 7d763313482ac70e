"""A conditional normalizing flow."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import AffineTransform, Transform, constraints

from ..checks import check_minimum
from ..models import Conditioned, NeuralProcess
from ..models.latents import as_latent
from ..nn import MLP
from .gaussian import OnPrior


class Flow(OnPrior):
    """`OnPrior` with `layers` affine coupling layers (RealNVP) on its base noise, conditioned on the task.

    It equals the prior at initialization. For a `ConvNP` the couplings mix the channels of each cell.
    """

    def __init__(self, net: NeuralProcess, layers: int = 2, width: int = 64, refinements: int = 2) -> None:
        check_minimum(1, layers=layers, width=width)
        super().__init__(net, refinements, features=width)
        self.config = {"layers": layers, "width": width, "refinements": refinements}
        conditioners = [MLP(net.latent_dim + width, width, 2 * net.latent_dim) for _ in range(layers)]
        for conditioner in conditioners:
            for parameter in conditioner.last.parameters():
                nn.init.zeros_(parameter)
        self.conditioners = self.match_network(nn.ModuleList(conditioners))

    def posterior(self, known: Conditioned) -> dist.TorchDistribution:
        loc, scale, features = self.compute_loc_and_scale(known)
        base = dist.Normal(torch.zeros_like(loc), 1.0, validate_args=False).to_event(1)
        channel_parity = torch.arange(loc.shape[-1], device=loc.device) % 2
        transforms: list[Transform] = [
            _AffineCoupling(conditioner, features, mask=channel_parity == depth % 2)
            for depth, conditioner in enumerate(self.conditioners)
        ]
        transforms.append(AffineTransform(loc, scale, event_dim=1))
        return as_latent(dist.TransformedDistribution(base, transforms, validate_args=False), known.task.grid)


class _AffineCoupling(Transform):
    """`y = x exp(s) + t` on the channels in `mask`, where s and t depend on the other channels and on `features`.

    Pyro's couplings cache their last input, which drops Eq. 29's gradient when z is scored again.
    """

    domain = constraints.real_vector
    codomain = constraints.real_vector
    bijective = True

    def __init__(self, conditioner: nn.Module, features: Tensor, mask: Tensor) -> None:
        super().__init__()
        self.conditioner = conditioner
        self.features = features
        self.mask = mask

    def _compute_shift_and_log_scale(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """t and s. They read only the channels that the layer leaves unchanged, so `x` may be its input or output."""
        inputs = torch.cat([x * ~self.mask, self.features.expand(*x.shape[:-1], -1)], dim=-1)
        shift, raw_log_scale = self.conditioner(inputs).chunk(2, dim=-1)
        return shift * self.mask, raw_log_scale.tanh() * self.mask

    def _call(self, x: Tensor) -> Tensor:
        shift, log_scale = self._compute_shift_and_log_scale(x)
        return x * log_scale.exp() + shift

    def _inverse(self, y: Tensor) -> Tensor:
        shift, log_scale = self._compute_shift_and_log_scale(y)
        return (y - shift) / log_scale.exp()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        _, log_scale = self._compute_shift_and_log_scale(x)
        return log_scale.sum(-1)
