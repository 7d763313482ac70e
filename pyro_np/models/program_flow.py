"""`ProgramNP`'s conditional flow: Zuko's spline couplings over a mixture of Gaussians."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints
lazy import zuko

from ..resampling import resample_multinomial

NUM_COUPLINGS = 3
NUM_BINS = 8
COUPLING_WIDTH = 64
#: The couplings run once for each draw, so they read a projection of the context that is this wide.
COUPLING_CONTEXT = 32
MAX_COMPONENTS = 8
#: Components are dropped until all of their parameters number at most this, as they grow with the dimension squared.
MAX_MIXTURE_PARAMETERS = 1500
#: The components start at this scale, with means this far apart, in standardized units.
INITIAL_SCALE = 0.8
INITIAL_SEPARATION = 0.6
#: Bounds a component's log precision, beyond which float32 could not resolve its mean.
MAX_LOG_PRECISION = 12.0


@contextmanager
def suspend_validation() -> Iterator[None]:
    """Zuko's distributions need torch's validation off, and importing Zuko turns it off for good. This undoes that."""
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)


class GaussianMixture(Distribution):
    """Component k whitens z by `whitening[k] @ (z - loc[k])`, where `whitening` is lower triangular.

    Shapes are `[..., components]`, `[..., components, size]` and `[..., components, size, size]`.
    """

    arg_constraints = frozendict()  # type: ignore[assignment]
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, log_weights: Tensor, loc: Tensor, whitening: Tensor) -> None:
        self.log_weights = log_weights
        self.loc = loc
        self.whitening = whitening
        self.log_precision = whitening.diagonal(dim1=-2, dim2=-1).log()
        super().__init__(loc.shape[:-2], loc.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        log_densities = self.log_precision - (self._whiten(value).square() + math.log(2 * math.pi)) / 2
        return (self.log_weights + log_densities.sum(-1)).logsumexp(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            count = math.prod(sample_shape)
            component_index = resample_multinomial(self.log_weights.exp(), count)
            noise = torch.randn(*self.batch_shape, 1, *self.event_shape, count).to(self.loc)
            candidates = self.loc[..., None] + torch.linalg.solve_triangular(self.whitening, noise, upper=False)
            chosen = candidates.take_along_dim(component_index[..., None, None, :], dim=-3).squeeze(-3)
            value = chosen.movedim(-1, 0).reshape(*sample_shape, *self.batch_shape, *self.event_shape)
        return self._attach_gradient(value) if torch.is_grad_enabled() and self.loc.requires_grad else value

    def _whiten(self, value: Tensor) -> Tensor:
        return torch.einsum("...ij,...j->...i", self.whitening, value[..., None, :] - self.loc)

    def _attach_gradient(self, value: Tensor) -> Tensor:
        """As in "Implicit Reparameterization Gradients": each entry keeps its CDF given the earlier entries."""
        entries = list(value.unbind(-1))
        log_weights = self.log_weights
        for index in range(len(entries)):
            row = self.whitening[..., index, :]
            whitened = (row * (torch.stack(entries, dim=-1)[..., None, :] - self.loc)).sum(-1)
            weights = log_weights.softmax(-1)
            cdf = (weights * torch.special.ndtr(whitened)).sum(-1)
            log_densities = self.log_precision[..., index] - (whitened.square() + math.log(2 * math.pi)) / 2
            shift = (cdf.detach() - cdf) / (weights * log_densities.exp()).sum(-1).detach()
            entries[index] = entries[index] + shift
            whitened = whitened + row[..., index].detach() * shift[..., None]
            log_weights = log_weights + self.log_precision[..., index] - whitened.square() / 2
        return torch.stack(entries, dim=-1)


@dataclass(frozen=True)
class StaticMask:
    """A coupling's mask whose number of true entries is known, so that Zuko indexes by it without reading a value."""

    values: Tensor
    true_count: int

    def nonzero(self) -> Tensor:
        return self.values.nonzero_static(size=self.true_count)

    def __invert__(self) -> StaticMask:
        return StaticMask(~self.values, len(self.values) - self.true_count)


class MixtureFlow(nn.Module):
    """A context `[..., width]` -> a distribution over `[..., size]`, like one of Zuko's conditional flows.

    The mixture gives sharp and separate modes, which splines alone learn slowly. The couplings of "Neural Spline
    Flows" bend it.
    """

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.size = size
        self.sizes = [1, size, size, size * (size - 1) // 2]
        self.num_components = max(1, min(MAX_COMPONENTS, MAX_MIXTURE_PARAMETERS // sum(self.sizes)))
        self.mixture_head = nn.Linear(width, self.num_components * sum(self.sizes))
        self.projection = nn.Linear(width, COUPLING_CONTEXT)
        with suspend_validation():
            self.couplings = nn.ModuleList(self._build_coupling(index) for index in range(NUM_COUPLINGS))
        with torch.no_grad():
            self.mixture_head.weight.zero_()
            _, loc, log_precision, _ = self.mixture_head.bias.zero_().view(self.num_components, -1).split(self.sizes, 1)
            loc.normal_(0, INITIAL_SEPARATION if self.num_components > 1 else 0)
            log_precision.fill_(-math.log(INITIAL_SCALE))

    def forward(self, context: Tensor) -> Distribution:
        outputs = self.mixture_head(context).unflatten(-1, (self.num_components, -1))
        logits, loc, log_precision, off_diagonal = outputs.split(self.sizes, dim=-1)
        rows, columns = torch.tril_indices(self.size, self.size, -1, device=context.device)
        unit_triangular = torch.ones_like(loc).diag_embed()
        unit_triangular[..., rows, columns] = off_diagonal
        precision = (MAX_LOG_PRECISION * (log_precision / MAX_LOG_PRECISION).tanh()).exp()
        base = GaussianMixture(logits[..., 0].log_softmax(-1), loc, unit_triangular * precision[..., None, :])
        projected = self.projection(context)
        transforms = [self._condition_coupling(coupling, projected) for coupling in self.couplings]
        return zuko.distributions.NormalizingFlow(zuko.transforms.ComposedTransform(*transforms), base)

    def _condition_coupling(self, coupling: nn.Module, context: Tensor) -> Transform:
        if not isinstance(coupling, zuko.flows.GeneralCouplingTransform):  # One entry has no mask.
            return coupling(context)
        mask = StaticMask(coupling.mask, coupling.hyper.in_features - COUPLING_CONTEXT)
        return zuko.transforms.CouplingTransform(partial(coupling.meta, context), mask)

    def _build_coupling(self, index: int) -> nn.Module:
        """A coupling that starts as the identity. Successive ones transform alternate entries, then the first half."""
        entries = torch.arange(self.size)
        is_constant = entries % 2 == index if index < 2 else entries >= self.size // 2
        options = {} if self.size == 1 else {"mask": is_constant}
        coupling = zuko.flows.GeneralCouplingTransform(
            self.size,
            COUPLING_CONTEXT,
            univariate=zuko.transforms.MonotonicRQSTransform,
            shapes=[(NUM_BINS,), (NUM_BINS,), (NUM_BINS - 1,)],
            hidden_features=(COUPLING_WIDTH, COUPLING_WIDTH),
            **options,
        )
        for parameter in coupling.hyper[-1].parameters():
            nn.init.zeros_(parameter)
        return coupling
