"""Likelihoods of labels and counts."""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn import functional as F
lazy from scipy import special

from .base import Likelihood

#: The bounds of the exponential link. Above the upper one a rate grows linearly, so that it cannot overflow.
_MIN_LOG_RATE = -30
_MAX_LOG_RATE = 20
#: The lower bound on the coefficient of variation of a negative binomial's rate.
_MIN_RATE_VARIATION = 0.01


class Bernoulli(Likelihood):
    """Outputs of 0 or 1, with a logistic link."""

    support = constraints.boolean

    def forward(self, outputs: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        return dist.Bernoulli(logits=outputs[..., 0].to(shift.dtype), validate_args=False)

    def cdf(self, distribution: Distribution, y: Tensor) -> Tensor:
        return torch.where(y >= 1, 1, (y >= 0) * (1 - distribution.mean))


class Poisson(Likelihood):
    """Counts, with a log link. The output is scaled by the training counts' coefficient of variation, up to one."""

    rescales = True
    support = constraints.nonnegative_integer

    def forward(self, outputs: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        typical_count = shift.clamp(min=1)
        variation = (scale.clamp(min=1) / typical_count).clamp(max=1)
        log_rate = typical_count.log() + outputs[..., 0] * variation
        rate = log_rate.clamp(_MIN_LOG_RATE, _MAX_LOG_RATE).exp() * (1 + (log_rate - _MAX_LOG_RATE).relu())
        return dist.Poisson(rate, validate_args=False)

    def cdf(self, distribution: Distribution, y: Tensor) -> Tensor:
        return (y >= 0) * torch.special.gammaincc(y.floor().clamp(min=0) + 1, distribution.mean)


class NegativeBinomial(Poisson):
    """Overdispersed counts: a gamma-Poisson mixture. The second output sets the rate's coefficient of variation."""

    num_params = 2

    def forward(self, outputs: Tensor, shift: Tensor, scale: Tensor) -> Distribution:
        rate = super().forward(outputs, shift, scale).mean
        concentration = (_MIN_RATE_VARIATION + F.softplus(outputs[..., 1].to(rate) + 1)) ** -2
        return dist.NegativeBinomial(concentration, logits=(rate / concentration).log(), validate_args=False)

    def cdf(self, distribution: dist.NegativeBinomial, y: Tensor) -> Tensor:
        """The regularized incomplete beta function, which torch lacks."""
        arguments = distribution.total_count, y.floor().clamp(min=0) + 1, (-distribution.logits).sigmoid()
        probability = special.betainc(*(values.double().numpy(force=True) for values in arguments))
        return (y >= 0) * torch.from_numpy(probability).to(distribution.logits)
