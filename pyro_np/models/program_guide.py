"""`ProgramNP`'s amortized posterior: categories for the discrete latents, and a flow for the rest given those."""

from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints
from torch.nn import functional as F

from ..programs.distributions import DiscreteSite
from ..programs.structure import Structure
from .program_encoders import Float64Buffers, compute_robust_scaling
from .program_flow import suspend_validation

#: A coordinate has heavy tails if this quantile of its distance from the median exceeds this many robust scales.
TAIL_QUANTILE = 0.995
HEAVY_TAIL_SCALES = 8.0
#: Coordinates are compressed logarithmically beyond this many scales, if their tails are heavy and if not.
HEAVY_TAIL_START = 1.0
LIGHT_TAIL_START = 20.0


class LatentScaling(Float64Buffers):
    """Maps unconstrained latents z to the flow's coordinates t = c asinh((z - shift) / (c scale))."""

    shift: Tensor
    scale: Tensor
    tail_start: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in ("shift", 0.0), ("scale", 1.0), ("tail_start", LIGHT_TAIL_START):
            self.register_buffer(name, torch.full((size,), value, dtype=torch.float64))

    def initialize_from_data(self, z: Tensor) -> None:
        z = z.to(self.shift)
        shift, scale = compute_robust_scaling(z)
        has_heavy_tails = (z - shift).abs().nanquantile(TAIL_QUANTILE, dim=0) > HEAVY_TAIL_SCALES * scale
        self.shift.copy_(shift)
        self.scale.copy_(scale)
        self.tail_start.copy_(torch.where(has_heavy_tails, HEAVY_TAIL_START, LIGHT_TAIL_START))

    def standardize(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """t, and the log Jacobian determinant."""
        ratio = (z - self.shift) / (self.scale * self.tail_start)
        return self.tail_start * ratio.asinh(), -(self.scale.log() + ratio.square().log1p() / 2).sum(-1)

    def restore(self, standardized: Tensor) -> Tensor:
        return self.shift + self.scale * self.tail_start * (standardized.double() / self.tail_start).sinh()


class PosteriorHead(nn.Module):
    """The modules after the encoder. Discrete entries are independent given the data, and the flow depends on them."""

    def __init__(self, structure: Structure, width: int, flow: nn.Module | None) -> None:
        super().__init__()
        self.flow = flow
        self.scaling = LatentScaling(structure.continuous_size)
        num_categories = sum(structure.category_counts)
        if num_categories:
            self.logits = nn.Linear(width, num_categories)
            self.category_network = nn.Sequential(
                nn.Linear(width + num_categories, width), nn.SiLU(), nn.Linear(width, width)
            )


class ContinuousPosterior(dist.TorchDistribution):
    """q(z | points, discrete latents), in float64 and in the program's unconstrained coordinates."""

    arg_constraints = frozendict()
    support = constraints.real_vector

    def __init__(self, head: PosteriorHead, context: Tensor) -> None:
        assert head.flow is not None
        self.scaling = head.scaling
        self.context = context
        with suspend_validation():
            self.flow = head.flow(context)
        self.has_rsample = self.flow.has_rsample
        super().__init__(context.shape[:-1], head.scaling.shift.shape, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad(), suspend_validation():
            return self.scaling.restore(self.flow.sample(torch.Size(sample_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with suspend_validation():
            return self.scaling.restore(self.flow.rsample(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        standardized, log_jacobian = self.scaling.standardize(value.to(self.context.device))
        with suspend_validation():
            return self.flow.log_prob(standardized.to(self.context)) + log_jacobian


class AmortizedPosterior:
    """q(latents | points) for each task of an encoder's `context`, `[tasks, 1, width]`."""

    def __init__(self, structure: Structure, head: PosteriorHead, context: Tensor) -> None:
        self.structure = structure
        self.head = head
        self.context = context
        #: Each discrete latent's distribution, with batch shape `[tasks, 1]`.
        self.discrete: list[DiscreteSite] = []
        if structure.discrete:
            sizes = [latent.logits.numel() for latent in structure.discrete]  # type: ignore[union-attr]
            for latent, logits in zip(structure.discrete, head.logits(context).split(sizes, dim=-1), strict=True):
                prior_logits = latent.logits.to(logits) if latent.is_fixed else 0  # type: ignore[union-attr]
                self.discrete.append(DiscreteSite(latent, logits.unflatten(-1, (latent.size, -1)) + prior_logits))

    def get_continuous(self, indices: Sequence[Tensor]) -> ContinuousPosterior:
        """Given each discrete latent's category indices `[..., tasks, 1, size]`."""
        if not indices:
            return ContinuousPosterior(self.head, self.context)
        batch_shape = torch.broadcast_shapes(self.context.shape[:-1], *(index.shape[:-1] for index in indices))
        inputs = [self.context]
        for site, index in zip(self.discrete, indices, strict=True):
            inputs.append(F.one_hot(index, site.categorical.logits.shape[-1]).flatten(-2).to(self.context))
        joined = torch.cat([values.expand(*batch_shape, -1) for values in inputs], dim=-1)
        return ContinuousPosterior(self.head, self.context + self.head.category_network(joined))

    def sample(self, count: int) -> Tensor:
        """Positions `[count, tasks, size]`."""
        indices = [site.categorical.sample((count,)) for site in self.discrete]
        parts = [index.double() for index in indices]
        if self.structure.continuous_size:
            parts.insert(0, self.get_continuous(indices).sample(() if indices else (count,)))
        return torch.cat(parts, dim=-1).squeeze(-2)

    def log_prob(self, position: Tensor) -> Tensor:
        position = position.to(self.context.device).unsqueeze(-2)
        indices = [position[..., site.latent.columns].long() for site in self.discrete]
        log_prob = position.new_zeros(())
        for site, index in zip(self.discrete, indices, strict=True):
            log_prob = log_prob + site.categorical.log_prob(index).sum(-1)
        if self.structure.continuous_size:
            log_prob = log_prob + self.get_continuous(indices).log_prob(position[..., : self.structure.continuous_size])
        return log_prob.squeeze(-1)
