"""One run of a program at a position: the handler that gives its latents their values and records its sites."""

import math
from collections.abc import Collection
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to

from .observations import compute_log_prob_terms
from .simulator import Message, Simulator, is_deterministic, is_latent
from .sites import MAX_UNCONSTRAINED, get_exact_support
from .structure import Latent, Structure


class StructureError(Exception):
    """A run contradicts what the trial runs showed. Unlike a numerical failure, it is never taken as zero density."""


class _Stop(BaseException):
    """Ends a run early. It is no `Exception`, so that a program's own handlers let it pass."""


class Execution(Messenger):
    """The latents named in `given` take their values from `continuous` and `discrete`, and "y" takes `y` if given.

    A latent that a branch of the program skips keeps its coordinates, under a standard normal or categorical
    pseudo-prior, as in "Bayesian Model Choice via Markov Chain Monte Carlo Methods". The evidence is unchanged.
    """

    def __init__(
        self,
        structure: Structure,
        continuous: Tensor,
        discrete: Tensor,
        given: Collection[str],
        y: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.structure = structure
        self.continuous = continuous
        self.discrete = discrete
        self.given = given
        self.y = y
        self.sites: dict[str, Message] = {}
        self.returned: Any = None
        self._jacobian_arguments: dict[str, tuple[Transform, Tensor]] = {}
        self._pending: set[str] | None = None

    def run(self, simulator: Simulator, x: Tensor, until: Collection[str] | None = None) -> Execution:
        """Run the program to its end, or until it has passed all sites in `until`."""
        self._pending = None if until is None else set(until)
        try:
            with self:
                self.returned = simulator.program(x.clone())
        except _Stop:
            pass
        return self

    def get_position(self) -> Tensor:
        return torch.cat([self._get_coordinates(latent).double() for latent in self.structure.latents])

    def compute_log_priors(self) -> Tensor:
        """The log prior density of each latent's coordinates, given the sites before it: `[latents]`."""
        return torch.stack([self._compute_log_prior(latent).double() for latent in self.structure.latents])

    def compute_log_likelihood(self, observed: Tensor | None) -> Tensor:
        """Of the entries of "y" in `observed`, `[points, y_dim]`, plus any factors."""
        terms = compute_log_prob_terms(self.sites["y"])
        if observed is not None and not self.structure.terms_per_point:
            terms = terms.where(observed.any(), 0)
        elif observed is not None:
            terms = terms.reshape(len(observed), -1)
            terms = terms.where(observed[:, : terms.shape[1]], 0)
        total = terms.sum().double()
        for name in self.structure.factors:
            site = self.sites.get(name)
            if site is not None and site["is_observed"]:
                total = total + compute_log_prob_terms(site).sum()
            elif site is not None and name != "y":  # A scaled latent, whose unscaled density is the prior.
                total = total + (site["scale"] - 1) * site["fn"].log_prob(site["value"]).sum()
        return total

    def _pyro_sample(self, message: Message) -> None:
        name = message["name"]
        if name == "y" and self.y is not None:
            shape = message["fn"].shape()
            if shape.numel() != self.y.numel():
                raise StructureError(f"its site 'y' has shape {tuple(shape)}, and the data {tuple(self.y.shape)}")
            message["value"] = self.y.reshape(shape)
        if message["is_observed"] or name not in self.given:
            return
        latent = self.structure.by_name[name]
        if message["fn"].shape() != latent.shape:
            raise StructureError(f"site {name!r} has shape {tuple(message['fn'].shape())}, not {tuple(latent.shape)}")
        if latent.site is None:
            message["value"] = latent.to_value(self._get_given(latent))
            return
        transform = latent.transform if latent.is_fixed else biject_to(get_exact_support(message["fn"]))
        unconstrained = self._get_given(latent).reshape(latent.unconstrained_shape)
        message["value"] = transform(unconstrained).to(latent.dtype)
        self._jacobian_arguments[name] = (transform, unconstrained)

    def _pyro_post_sample(self, message: Message) -> None:
        name = message["name"]
        if site_is_subsample(message):
            return
        structure = self.structure
        is_known = name in structure.by_name or name in structure.factors or name == "y" or is_deterministic(message)
        if structure.has_density and not is_known:
            kind = "latent" if is_latent(message) else "observed"
            raise StructureError(f"it has the {kind} site {name!r}, which no trial run reached; sample it in every run")
        self.sites[name] = message
        if self._pending is not None:
            self._pending.discard(name)
            if not self._pending:
                raise _Stop

    def _get_given(self, latent: Latent) -> Tensor:
        if latent.site is not None:
            return self.continuous[latent.columns]
        start = latent.offset - len(self.continuous)
        return self.discrete[start : start + latent.size]

    def _get_coordinates(self, latent: Latent) -> Tensor:
        site = self.sites.get(latent.name)
        if latent.name in self.given:
            return self._get_given(latent)
        if site is None and latent.logits is not None:
            return torch.distributions.Categorical(logits=latent.logits).sample()
        if site is None:
            return torch.randn(latent.size)
        value = torch.as_tensor(site["value"])
        if latent.site is None:
            return latent.to_index(value)
        transform = latent.transform if latent.is_fixed else biject_to(get_exact_support(site["fn"]))
        unconstrained = transform.inv(value.double())
        # Rounding can put a value on the boundary of its support. Its coordinate is then that of the nearest other one.
        limit = -math.log(torch.finfo(value.dtype).tiny) if value.is_floating_point() else MAX_UNCONSTRAINED
        return unconstrained.where(~unconstrained.isinf(), limit * unconstrained.sign()).flatten()

    def _compute_log_prior(self, latent: Latent) -> Tensor:
        site = self.sites.get(latent.name)
        coordinates = self._get_given(latent)
        if latent.is_deterministic:
            return torch.zeros(())
        if site is None and latent.logits is not None:
            return latent.logits.gather(1, coordinates.long()[:, None]).sum()
        if site is None:
            return -(coordinates.square() + math.log(2 * math.pi)).sum() / 2
        log_prior = site["fn"].log_prob(site["value"]).sum()
        if latent.site is None:
            return log_prior
        transform, unconstrained = self._jacobian_arguments[latent.name]
        return log_prior + transform.log_abs_det_jacobian(unconstrained, transform(unconstrained)).sum()
