"""Validation, moments and sampling of a latent's prior, for any distribution family."""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..nn import Grid
from ..seeding import hash_keys, sample_keyed_normal

#: Samples for a Monte Carlo variance. It serves only diagnostics, where a relative error of 18% is enough.
_VARIANCE_SAMPLES = 64


def as_latent(elementwise: dist.TorchDistribution, grid: Grid | None) -> Distribution:
    """Reinterpret the batch axes after `[tasks, 1]` as event axes, and mask the padding cells of `grid`."""
    if grid is not None:
        mask = grid.mask()[:, None]
        if not elementwise.event_shape:
            mask = mask[..., None]  # The channels are a batch axis too.
        elementwise = elementwise.mask(mask)
    return elementwise.to_event(len(elementwise.batch_shape) - 2)


def checked(prior: dist.TorchDistribution, num_tasks: int, latent_dim: int, grid: Grid | None) -> Distribution:
    """Validate the type and shapes of a subclass's prior, and expand it to batch shape `[tasks, 1]`."""
    family = type(prior).__name__
    if not isinstance(prior, dist.torch_distribution.TorchDistributionMixin):
        raise ValueError(f"prior gave a {family} of {type(prior).__module__}; expected one of pyro.distributions")
    batch_shape = (num_tasks, 1)
    event_shape = (latent_dim,) if grid is None else (*grid.shape, latent_dim)
    if prior.event_shape != event_shape or prior.batch_shape not in ((), (1,), (1, 1), batch_shape):
        raise ValueError(
            f"prior gave a {family} with batch shape {tuple(prior.batch_shape)} and event shape "
            f"{tuple(prior.event_shape)}; expected {batch_shape} and {event_shape}"
        )
    return prior if prior.batch_shape == batch_shape else prior.expand(batch_shape)


def get_elementwise_distribution(distribution: Distribution) -> Distribution:
    """Unwrap any `.mask()` and `.to_event()` from `distribution`."""
    while isinstance(distribution, torch.distributions.Independent | dist.MaskedDistribution):
        distribution = distribution.base_dist
    return distribution


def variance(prior: Distribution) -> Tensor:
    """The variance in closed form, or a Monte Carlo estimate for a family with none, such as a flow."""
    try:
        return prior.variance
    except NotImplementedError:
        return prior.sample((_VARIANCE_SAMPLES,)).var(0)


def draw(prior: Distribution, num_samples: int) -> Tensor:
    """Sample latents, reparameterized if gradients are enabled."""
    if not torch.is_grad_enabled():
        return prior.sample((num_samples,))
    if not prior.has_rsample:
        family = type(get_elementwise_distribution(prior)).__name__
        raise ValueError(
            f"a {family} prior cannot be reparameterised, which a gradient with respect to the context needs; pass z="
        )
    return prior.rsample((num_samples,))


def sample_keyed(prior: Distribution, grid: Grid | None, num_samples: int, seed: int) -> Tensor:
    """Sample a Gaussian `prior` with counter-based noise, keyed by channel and grid cell and not by batch position."""
    keys = torch.arange(prior.event_shape[-1], device=prior.mean.device)[None, None]
    if grid is not None:
        for coordinate in grid.cells().unbind(-1):
            keys = hash_keys(keys) + coordinate[:, None, ..., None]
    return prior.mean + prior.stddev * sample_keyed_normal(keys, num_samples, seed)
