"""A program's prior and likelihood as Pyro distributions, with batch shape `[..., tasks, 1]`."""

import copy
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Categorical, constraints

from .batches import TaskGroups
from .execution import Execution
from .program import LogDensities
from .structure import Latent, Structure

#: The site that holds all continuous latents.
CONTINUOUS_SITE = "z"


def get_site_name(latent: Latent) -> str:
    """A discrete latent's site has the latent's name, unless that is the continuous site's."""
    return f"{latent.name}/discrete" if latent.name == CONTINUOUS_SITE else latent.name


def to_sites(structure: Structure, position: Tensor) -> dict[str, Tensor]:
    """Positions `[..., tasks, size]` as the values of the model's sites, `[..., tasks, 1, ...]`."""
    position = position.unsqueeze(-2)
    sites = {get_site_name(latent): latent.to_value(position[..., latent.columns]) for latent in structure.discrete}
    if structure.continuous_size:
        sites[CONTINUOUS_SITE] = position[..., : structure.continuous_size]
    return {name: values.to(position.device) for name, values in sites.items()}


def to_position(structure: Structure, sites: Mapping[str, Tensor], batch_shape: Sequence[int]) -> Tensor:
    """The inverse of `to_sites`, broadcast against `batch_shape`, `[..., tasks, 1]`. An absent site's columns are 0."""
    parts = [sites.get(CONTINUOUS_SITE, torch.zeros(structure.continuous_size))]
    for latent in structure.discrete:
        value = sites.get(get_site_name(latent))
        if value is None:
            parts.append(torch.zeros(latent.size))
        else:
            parts.append(latent.to_index(value, value.shape[: value.dim() - len(latent.shape)]))
    shape = torch.broadcast_shapes(batch_shape, *(part.shape[:-1] for part in parts))
    return torch.cat([part.cpu().double().expand(*shape, -1) for part in parts], dim=-1).squeeze(-2)


class DiscreteSite(dist.TorchDistribution):
    """Independent categories for each entry of a discrete latent, with `logits` `[..., size, categories]`."""

    arg_constraints = frozendict()

    def __init__(self, latent: Latent, logits: Tensor) -> None:
        self.latent = latent
        self.categorical = Categorical(logits=logits, validate_args=False)
        super().__init__(logits.shape[:-2], latent.shape, validate_args=False)

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.nonnegative_integer, len(self.event_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        index = self.categorical.sample(torch.Size(sample_shape))
        return self.latent.to_value(index).to(index.device)

    def log_prob(self, value: Tensor) -> Tensor:
        index = self.latent.to_index(value, value.shape[: value.dim() - len(self.event_shape)])
        return self.categorical.log_prob(index).sum(-1)


class ModelRun:
    """One run of a `ProgramNP`'s model: the values of its sites so far.

    Pyro computes densities after the run, so one vectorized run of the program then gives those of all sites.
    """

    def __init__(self, groups: TaskGroups, device: torch.device) -> None:
        self.groups = groups
        self.structure = groups.program.structure
        self.device = device
        self.values: dict[str, Tensor] = {}
        #: The last draw from the prior, from which later sites take their values.
        self._drawn: dict[str, Tensor] = {}
        self._unused: set[str] = set()
        self._cached: tuple[bool, dict[str, Tensor], LogDensities] | None = None

    def sample_latent(self, name: str, batch_shape: torch.Size) -> Tensor:
        """A draw given the sites before `name`. If those came from the last draw of all latents, so does this one."""
        earlier_names = list(takewhile(lambda key: key != name, self.values))
        latents = {key: self.values[key] for key in earlier_names}
        continues_draw = name in self._unused and all(self._drawn[key] is value for key, value in latents.items())
        if not continues_draw:
            position = to_position(self.structure, latents, batch_shape)
            given = [latent.name for latent in self.structure.latents if self._get_site_name(latent) in latents]
            drawn = self.groups.sample_prior(position.reshape(-1, *position.shape[-2:]), given)
            self._drawn = to_sites(self.structure, drawn.view_as(position).to(self.device)) | latents
            self._unused = set(self._drawn)
        self._unused.discard(name)
        return self._drawn[name]

    def sample_y(self, batch_shape: torch.Size) -> Tensor:
        def read_output(execution: Execution) -> Tensor:
            y = execution.sites["y"]["value"].reshape(-1, self.groups.program.simulator.y_dim)
            return y.to(torch.promote_types(y.dtype, torch.float32))

        position = to_position(self.structure, self.values, batch_shape)
        y = self.groups.map_points(read_output, position.reshape(-1, *position.shape[-2:]))
        return y.reshape(*position.shape[:-1], 1, *y.shape[2:]).to(self.device)

    def compute_log_prob(self, name: str, value: Tensor, batch_shape: torch.Size) -> Tensor:
        values = self.values | {name: value}
        y = values.get("y")
        position = to_position(
            self.structure, values, torch.broadcast_shapes(batch_shape, () if y is None else y.shape[:-2])
        )
        if not self._is_cached(values, position):
            if y is not None:
                y = y.squeeze(-3)
                y = y[None] if y.dim() == 3 else y.expand(*position.shape[:-1], -1, -1).flatten(0, -4)
            log_densities = self.groups.compute_log_densities(position.reshape(-1, *position.shape[-2:]), y)
            self._cached = (torch.is_grad_enabled(), values, log_densities)
        assert self._cached is not None
        log_densities = self._cached[2]
        if name == "y":
            log_prob = log_densities.log_likelihood
        else:
            indices = [i for i, latent in enumerate(self.structure.latents) if self._get_site_name(latent) == name]
            log_prob = log_densities.log_priors[..., indices].sum(-1)
        return log_prob.reshape(*position.shape[:-1], 1).to(self.device)

    def _is_cached(self, values: dict[str, Tensor], position: Tensor) -> bool:
        if self._cached is None:
            return False
        had_gradients, cached_values, log_densities = self._cached
        return (
            had_gradients == torch.is_grad_enabled()
            and log_densities.log_likelihood.numel() == position.shape[:-1].numel()
            and all(cached_values.get(name) is value for name, value in values.items())
        )

    @staticmethod
    def _get_site_name(latent: Latent) -> str:
        return CONTINUOUS_SITE if latent.site is not None else get_site_name(latent)


class ProgramSite(dist.TorchDistribution):
    """The distribution of one of the model's sites under the program, given the run's other sites."""

    arg_constraints = frozendict()

    def __init__(self, run: ModelRun, name: str, event_shape: Sequence[int], is_discrete: bool = False) -> None:
        self.run = run
        self.name = name
        self.is_discrete = is_discrete
        super().__init__(torch.Size([run.groups.num_tasks, 1]), torch.Size(event_shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        base = constraints.nonnegative_integer if self.is_discrete else constraints.real
        return constraints.independent(base, len(self.event_shape))

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.broadcast_shapes(batch_shape, self.batch_shape)
        return expanded

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        batch_shape = torch.Size([*sample_shape, *self.batch_shape])
        return self.run.sample_y(batch_shape) if self.name == "y" else self.run.sample_latent(self.name, batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.run.compute_log_prob(self.name, value, self.batch_shape)
