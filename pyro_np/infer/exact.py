"""The marginal likelihood as an objective, for a model whose latents are integrated out."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from ..checks import check_minimum
from .objective import Objective
from .sites import Site, get_random_sites


@runtime_checkable
class CollapsibleModel(Protocol):
    """An object whose `model` has a form without latent sites."""

    def model(self, *args: Any, **kwargs: Any) -> Any: ...
    def collapsed_model(self, *args: Any, **kwargs: Any) -> Any: ...


@runtime_checkable
class QuadratureDistribution(Protocol):
    """A distribution whose density is a sum over nodes, and has a cheaper estimate for training."""

    def estimate_log_prob(self, value: Tensor, randomize_nodes: bool, grad_nodes: int | None) -> Tensor: ...


class Exact(Objective):
    """The log marginal likelihood, read from the trace of a model that has only observed sites. It needs no particles.

    It is `LinearNP`'s default, and takes `net.model` to mean `net.collapsed_model`: the density of all of a task's
    points, each counted once. With `shifted`, the quadrature is randomized at each step, which trains the whole range
    of u. `grad_nodes` nodes of each task, resampled by weight, are backpropagated through; None takes all.

    >>> pnp.Exact().differentiable_loss(pnp.LinearNP(1, 1).model, None, pnp.data.GPTasks().batch(4)).backward()
    """

    def __init__(self, grad_nodes: int | None = 3, shifted: bool = True) -> None:
        check_minimum(1, grad_nodes=1 if grad_nodes is None else grad_nodes)
        super().__init__(max_plate_nesting=2)
        self.grad_nodes = grad_nodes
        self.shifted = shifted

    def differentiable_loss(self, model: Callable, guide: Callable | None, *args: Any, **kwargs: Any) -> Tensor:
        """Minus the sum of the sites' log densities, under their scales and masks."""
        owner = getattr(model, "__self__", model)
        if isinstance(owner, CollapsibleModel) and model in (owner, owner.model):
            model = owner.collapsed_model
        if guide is not None and getattr(guide, "__self__", None) is not owner:
            with poutine.block():
                guide_sites = get_random_sites(poutine.trace(guide).get_trace(*args, **kwargs))
            if guide_sites:
                raise ValueError(
                    "the objective 'exact' would not train this guide; expected 'elbo', 'ml' or 'si' with one"
                )
        sites = get_random_sites(poutine.trace(model).get_trace(*args, **kwargs))
        latent_names = [name for name, site in sites.items() if not site["is_observed"]]
        if latent_names:
            name = getattr(owner, "__name__", type(owner).__name__)
            raise ValueError(
                f"{name} has no exact evidence, since it samples {latent_names}; the objective 'exact' expects only "
                "observed sites, as in a LinearNP's collapsed_model on a batch with y_target"
            )
        return -sum((self._compute_log_prob(site).sum() for site in sites.values()), torch.zeros(()))

    def _compute_log_prob(self, site: Site) -> Tensor:
        if isinstance(site["fn"], QuadratureDistribution):
            log_prob = site["fn"].estimate_log_prob(site["value"], self.shifted, self.grad_nodes)
        else:
            log_prob = site["fn"].log_prob(site["value"])
        return scale_and_mask(log_prob, site["scale"], site["mask"])

    def __repr__(self) -> str:
        return f"Exact(grad_nodes={self.grad_nodes}, shifted={self.shifted})"
