"""Diagonal Gaussian guides."""

from typing import cast

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..checks import check_minimum
from ..models import Conditioned, NeuralProcess
from ..models.latents import as_latent, get_elementwise_distribution
from ..modes import exit_inference_mode
from ..nn import MLP
from .base import Guide

#: The soft bound on |log b|. It keeps the guide's scale within a factor of 20 of the prior's.
_MAX_LOG_SCALE = 3
#: The soft bound on one refinement step, in standard deviations of the prior.
_MAX_STEP = 2


class Amortised(Guide):
    """An amortized Gaussian with a separate encoder on context and targets. Pyro's ELBO is then Eq. 6."""

    def __init__(self, net: NeuralProcess) -> None:
        super().__init__(net)
        self.encoder = self.match_network(net.set_encoder(net.y_dim, 2 * net.latent_dim))

    def posterior(self, known: Conditioned) -> dist.TorchDistribution:
        grid = known.task.grid
        return self.net.gaussian(self.encoder(known.get_all_points(), grid), grid)


class OnPrior(Guide):
    """`N(mu + sigma a, sigma b)`: a Gaussian in the whitened coordinates of the prior `N(mu, sigma)`.

    It needs a diagonal Gaussian prior, and equals it at initialization.

    An encoder gives a and b. Then a takes `refinements` steps of gradient ascent on the log joint density, with learned
    step sizes: iterative amortized inference. Each step costs one forward and backward pass of the decoder. The
    gradient tracks the decoder, whose inverse the encoder would otherwise have to relearn whenever it changes.
    """

    def __init__(self, net: NeuralProcess, refinements: int = 2, features: int = 0) -> None:
        check_minimum(0, refinements=refinements, features=features)
        super().__init__(net, refinements=refinements, features=features)
        self.refinements = refinements
        #: The encoder's outputs: a, the unbounded log b, the step sizes, and the features.
        self.output_sizes = [net.latent_dim, net.latent_dim, refinements * net.latent_dim, features]
        num_outputs = sum(self.output_sizes)
        self.encoder = self.match_network(net.set_encoder(net.y_dim, num_outputs))
        output_layer = cast(MLP, self.encoder.head).last
        for parameter in output_layer.parameters():
            nn.init.zeros_(parameter[: num_outputs - features])

    def posterior(self, known: Conditioned) -> dist.TorchDistribution:
        loc, scale, _ = self.compute_loc_and_scale(known)
        return as_latent(dist.Normal(loc, scale, validate_args=False), known.task.grid)

    def compute_loc_and_scale(self, known: Conditioned) -> tuple[Tensor, Tensor, Tensor]:
        """The Gaussian's location and scale, and `features` further outputs of the encoder, for subclasses."""
        prior = get_elementwise_distribution(known.prior)
        if not isinstance(prior, torch.distributions.Normal):
            family = "mixture over nodes" if prior is None else type(prior).__name__
            raise ValueError(
                f"the prior is a {family}; {type(self).__name__} expects a diagonal Gaussian. Amortised takes any prior"
            )
        known = known.at(known.batch)
        prior_loc = prior.mean
        prior_scale = prior.stddev
        outputs = self.encoder(known.get_all_points(), known.task.grid)
        whitened_loc, raw_log_scale, step_sizes, features = outputs.split(self.output_sizes, dim=-1)
        whitened_scale = _soft_clamp(raw_log_scale, _MAX_LOG_SCALE).exp()
        if self.refinements:
            for step_size in step_sizes.chunk(self.refinements, dim=-1):
                likelihood_gradient = self._compute_likelihood_gradient(known, prior_loc + prior_scale * whitened_loc)
                joint_gradient = (prior_scale * likelihood_gradient - whitened_loc).detach()
                # b^2 approximates the inverse Hessian, so a step size of 1 gives Newton's step.
                step = step_size * whitened_scale**2 * joint_gradient
                whitened_loc = whitened_loc + _soft_clamp(step, _MAX_STEP)
        return prior_loc + prior_scale * whitened_loc, prior_scale * whitened_scale, features

    def _compute_likelihood_gradient(self, known: Conditioned, z: Tensor) -> Tensor:
        """The gradient of log p(y_target | z) with respect to z, with no graph."""
        y = known.y_target
        if y is None or y.numel() == 0:
            return torch.zeros_like(z)
        if z.is_inference():  # Autograd cannot save inference tensors, so condition again outside that mode.
            with exit_inference_mode((known.batch, z)) as (batch, z):
                return self._compute_likelihood_gradient(self.net.prepare(batch), z)
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            log_likelihood = known.likelihood(z).log_prob(y).where(known.observed, 0).sum()
            return torch.autograd.grad(log_likelihood, z)[0]


def _soft_clamp(values: Tensor, bound: float) -> Tensor:
    """A smooth map onto (-`bound`, `bound`) with slope 1 at zero."""
    return bound * (values / bound).tanh()
