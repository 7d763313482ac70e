"""A likelihood for amounts that are often exactly zero."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints
from torch.nn import functional as F

from .base import Likelihood

#: The Gaussian priors of f's loadings on the logit of a positive value and on its standardized logarithm.
_LOADING_LOCS = (1.5, 0.7)
_LOADING_SCALES = (1.5, 0.7)
#: Added to the second output, so that a typical initial value gives noise close to the spread of the logarithms.
_NOISE_OFFSET = 1.5
#: Keeps the moments finite in float32.
_MAX_LOG_AMOUNT = 40


class HurdleLogNormal(dist.TorchDistribution):
    """Zero with probability sigmoid(-logits), and otherwise LogNormal(loc, scale). `log_prob(0)` is a log mass."""

    arg_constraints = frozendict()  # type: ignore[assignment]
    support = constraints.nonnegative

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor) -> None:
        self.logits, loc, scale = torch.broadcast_tensors(logits, loc, scale)
        self.amount = dist.LogNormal(loc, scale, validate_args=False)
        super().__init__(self.logits.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> HurdleLogNormal:
        return HurdleLogNormal(self.logits.expand(batch_shape), self.amount.loc, self.amount.scale)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        amount = self.amount.sample(sample_shape)
        return amount * (torch.rand_like(amount) < self.logits.sigmoid())

    def log_prob(self, value: Tensor) -> Tensor:
        is_positive = value > 0
        log_density = F.logsigmoid(self.logits) + self.amount.log_prob(value.where(is_positive, 1))
        return log_density.where(is_positive, F.logsigmoid(-self.logits))

    def cdf(self, value: Tensor) -> Tensor:
        survival = 1 - self.amount.cdf(value.where(value > 0, 1)) * (value > 0)
        return (value >= 0) * (1 - self.logits.sigmoid() * survival)

    @property
    def mean(self) -> Tensor:
        return self.logits.sigmoid() * self.amount.mean

    @property
    def variance(self) -> Tensor:
        return self.logits.sigmoid() * (self.amount.variance + (-self.logits).sigmoid() * self.amount.mean.square())


class ZeroInflated(Likelihood):
    """Cragg's hurdle model, in which one latent f moves both the chance of a positive value and its size:

        logit p(y > 0) = a + b f,    log y | y > 0 ~ Normal(c + s d f, s noise)

    a, c and s are the training data's own, and the loadings b and d are learned. See "Some Statistical Models for
    Limited Dependent Variables with Application to the Demand for Durable Goods".
    """

    num_params = 2
    support = constraints.nonnegative
    #: a, c and s: `[3, y_dim]`.
    constants: Tensor

    def __init__(self, y_dim: int, min_scale: float, noise: str) -> None:
        super().__init__(y_dim, min_scale, noise)
        self.min_scale = min_scale
        #: b and d, each as its distance from its prior's mean in standard deviations.
        self.whitened_loadings = nn.Parameter(torch.zeros(y_dim, 2))
        self.register_buffer("constants", torch.tensor([[0.0], [0.0], [1.0]]).repeat(1, y_dim))

    def initialize_from_data(self, y: Tensor) -> None:
        log_odds = ((y > 0).sum(0) + 0.5).log() - ((y == 0).sum(0) + 0.5).log()
        log_amounts = y.where(y > 0, math.nan).log()
        mean = log_amounts.nanmean(0).nan_to_num()
        stddev = (log_amounts - mean).square().nanmean(0).sqrt()
        self.constants.copy_(torch.stack([log_odds, mean, stddev.where(stddev > self.min_scale, self.min_scale)]))

    def forward(self, outputs: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        f, noise = outputs.to(shift.dtype).unbind(-1)
        log_odds, log_mean, log_stddev = self.constants.to(f)
        loadings = f.new_tensor(_LOADING_LOCS) + f.new_tensor(_LOADING_SCALES) * self.whitened_loadings.to(f)
        logit_loading, amount_loading = loadings.T
        loc = (log_mean + log_stddev * amount_loading * f).clamp(max=_MAX_LOG_AMOUNT)
        noise_scale = log_stddev * (self.min_scale + F.softplus(noise + _NOISE_OFFSET))
        return HurdleLogNormal(log_odds + logit_loading * f, loc, noise_scale)
