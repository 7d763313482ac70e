"""How `LinearNP` holds its basis, quadrature and site head, and keeps its `config` true to them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..bases import BASES, Basis
from ..configuration import ConfiguredModule, build_module
from ..likelihoods import Likelihood, LocationScale, Normal
from ..linear_gaussian import (
    QUADRATURES,
    ImportanceQuadrature,
    Quadrature,
    RefinedQuadrature,
    SobolQuadrature,
)
from ..programs.sites import Site
from ..ranges import Extrapolation
from .linear_options import QUADRATURE_OPTIONS, PartOptions
from .linear_sites import SiteHead
from .process import NeuralProcess
from .weights import Version

type Description = Mapping[str, Any]

_PART_CLASSES: frozendict[str, Mapping[str, type[ConfiguredModule]]] = frozendict(
    basis=BASES, quadrature=QUADRATURES, site_head={"SiteHead": SiteHead}
)


class LinearParts(NeuralProcess):
    """The base class of `LinearNP`. A part is either given by the user, or selected by `fit` and replaceable."""

    basis: Basis
    quadrature: Quadrature
    site_head: SiteHead | None
    _dtype_marker: Tensor

    def _initialize_parts(
        self,
        options: PartOptions,
        basis: Basis | Description | None,
        quadrature: Quadrature | Description | None,
        site_head: Description | None,
    ) -> None:
        self.options = options
        self._requested_likelihood = type(self.likelihood)
        self.register_buffer("_dtype_marker", torch.zeros(0), persistent=False)
        #: The names of the parts that the user supplied, which nothing replaces.
        self.given_parts: set[str] = set()
        if isinstance(basis, Basis):
            self.options.check_only(QUADRATURE_OPTIONS, "a given basis")
        if isinstance(quadrature, Quadrature) and (options.nodes or options.components):
            raise ValueError("received a quadrature beside nodes or components; expected only one of them")
        basis = self._resolve_part("basis", basis, Basis) or self.build_fourier_basis()
        quadrature = self._resolve_part("quadrature", quadrature, Quadrature) or self.options.build_quadrature(basis)
        self._install_parts(basis, quadrature, self._resolve_part("site_head", site_head, SiteHead))

    def __setattr__(self, name: str, value: Any) -> None:
        """A basis or quadrature that is assigned counts as given, and is checked and written to `config`."""
        if name not in ("basis", "quadrature") or not isinstance(value, Basis | Quadrature):
            super().__setattr__(name, value)
            return
        parts = {part_name: getattr(self, part_name) for part_name in _PART_CLASSES}
        parts[name] = value
        self.set_parts(**parts)
        self.given_parts.add(name)
        self._record_part(name)

    @property
    def nodes(self) -> int:
        """The number of quadrature nodes. Raise it after training for a finer integral over u."""
        return self.quadrature.num_nodes

    @nodes.setter
    def nodes(self, count: int) -> None:
        self.add_module("quadrature", self.quadrature.resize(count))
        self.options = replace(self.options, nodes=count)
        self._record_part("quadrature")

    @property
    def contamination(self) -> bool | None:
        """Whether predictions allow for outliers and extra noise."""
        return self._contamination is not False and self._supports_contamination

    @contamination.setter
    def contamination(self, enabled: bool | None) -> None:
        if enabled and not self._supports_contamination:
            parts = f"{type(self.basis).__name__} with a {type(self.likelihood).__name__} likelihood"
            raise ValueError(f"contamination is True, which {parts} does not use; expected it to be left out")
        self._contamination = self.config["contamination"] = enabled

    @property
    def _supports_contamination(self) -> bool:
        return self.basis.allows_contamination and isinstance(self.likelihood, LocationScale)

    def use_fixed_nodes(self) -> None:
        """Replace a quadrature that adapts to the context by the fixed Sobol nodes that it holds."""
        if isinstance(self.quadrature, ImportanceQuadrature | RefinedQuadrature):
            self.quadrature = SobolQuadrature(self.nodes)
            self._record_part("quadrature")

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters(), self._dtype_marker).dtype  # A user's basis may have no parameters.

    @property
    def inferred(self) -> list[Site]:
        """The sites that `Conditioned.draws` gives."""
        return [] if self.site_head is None else self.site_head.sites

    def build_fourier_basis(self, **defaults: Any) -> Basis:
        """A new basis of the sizes that the options ask for. `defaults` go to `PartOptions.build_fourier_basis`."""
        parameter_count = self.build_likelihood().num_params - 1
        return self.options.build_fourier_basis(self.x_dim, self.y_dim, parameter_count, **defaults)

    def build_likelihood(self, basis: Basis | None = None) -> Likelihood:
        """Of the class that the constructor was given, unless that is `Normal`: then `basis` chooses."""
        if basis is not None and self._requested_likelihood is Normal:
            return basis.build_likelihood(self.min_scale)
        # The basis always gives the noise, which grows beyond the training x even where it is constant within them.
        return self._requested_likelihood(self.y_dim, self.min_scale, "heteroskedastic")

    def set_parts(self, basis: Basis, quadrature: Quadrature, site_head: SiteHead | None = None) -> None:
        """Take these parts, move them to the network's device and dtype, and write them to `config`."""
        device = self.device
        dtype = self.dtype
        self._install_parts(basis, quadrature, site_head)
        self.to(device, dtype)
        for name in _PART_CLASSES:
            self._record_part(name)

    def _resolve_part[T: ConfiguredModule](self, name: str, part: T | Description | None, base: type[T]) -> T | None:
        if part is None:
            return None
        if not isinstance(part, base | Mapping):
            raise ValueError(f"{name} is {part!r}; expected an instance of {base.__name__}")
        if not (isinstance(part, Mapping) and part.get("selected")):
            self.given_parts.add(name)
        return build_module(part, _PART_CLASSES[name]) if isinstance(part, Mapping) else part  # type: ignore[return-value]

    def _install_parts(self, basis: Basis, quadrature: Quadrature, site_head: SiteHead | None) -> None:
        likelihood = self.likelihood if basis is self._modules.get("basis") else self.build_likelihood(basis)
        self._check_parts(basis, quadrature, likelihood)
        self.likelihood = likelihood
        self.add_module("quadrature", quadrature)
        self.add_module("basis", basis)
        self.site_head = site_head
        self.latent_dim = basis.num_features
        self.num_outputs = self.y_dim * likelihood.num_params
        self.supported_extrapolation = basis.supported_extrapolation
        if basis.extrapolates_by_noise and not isinstance(likelihood, LocationScale):
            self.supported_extrapolation &= ~Extrapolation.X

    def _check_parts(self, basis: Basis, quadrature: Quadrature, likelihood: Likelihood) -> None:
        name = type(basis).__name__
        if (basis.x_dim, basis.y_dim) != (self.x_dim, self.y_dim):
            raise ValueError(
                f"{name} has x_dim={basis.x_dim} and y_dim={basis.y_dim}; expected {self.x_dim} and {self.y_dim}"
            )
        if basis.num_likelihood_parameters < likelihood.num_params - 1:
            raise ValueError(
                f"{name} has num_likelihood_parameters={basis.num_likelihood_parameters}; "
                f"a {type(likelihood).__name__} likelihood expects {likelihood.num_params - 1}"
            )
        if basis.num_components is not None:
            has_indices = not quadrature.approximates_normal and quadrature.num_nodes == basis.num_components
            if not has_indices:
                raise ValueError(
                    f"the quadrature is {quadrature}; {name} expects LearnedComponents({basis.num_components})"
                )

    def _record_part(self, name: str) -> None:
        part = getattr(self, name)
        is_selected = part is not None and name not in self.given_parts
        self.config[name] = part.describe() | {"selected": True} if is_selected else part

    def get_deferred_options(self) -> dict[str, Any]:
        return {name: self.config.get(name) for name in (*_PART_CLASSES, "estimator") if name not in self.given_parts}

    def set_deferred_options(self, config: Mapping[str, Any]) -> None:
        current = self.get_deferred_options()
        changes = {name: config[name] for name, value in current.items() if config.get(name) not in (None, value)}
        self.config["estimator"] = changes.pop("estimator", current["estimator"])
        if changes:
            parts = {name: getattr(self, name) for name in _PART_CLASSES}
            with torch.random.fork_rng(devices=[]):  # Their initial weights are about to be overwritten.
                parts |= {name: self._resolve_part(name, part, ConfiguredModule) for name, part in changes.items()}
            self.set_parts(**parts)

    def version(self) -> Version:
        version = super().version()
        return replace(version, metadata=[*version.metadata, self.quadrature, self.basis, self.contamination])
