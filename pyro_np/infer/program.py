"""Vectorized execution of any Pyro model and guide over particles, and per-task log densities from their traces."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .. import modes
from ..seeding import GLOBAL_STATE_LOCK, preserve_rng_state
from .equations import log_importance_weights
from .sites import Site, check_guide, check_site, get_random_sites, get_task_plate, is_delta

type Values = dict[str, Tensor]

#: Particles are run in chunks whose largest site has about this many elements, which bounds memory.
_CHUNK_ELEMENTS = 2**21


class LogDensities(NamedTuple):
    """log p(y | z), log p(z) and log q(z), each `[particles, tasks]`. Without a guide, q is None."""

    log_likelihood: Tensor
    log_prior: Tensor
    log_proposal: Tensor | None

    @property
    def log_weights(self) -> Tensor:
        if self.log_proposal is None:
            return self.log_likelihood
        return log_importance_weights(self.log_likelihood, self.log_prior, self.log_proposal)


class ScoreFunctionTerms(NamedTuple):
    """The log density `[particles, tasks]` of the sites with no `rsample` that the prior, and the guide, sampled."""

    by_prior: Tensor | None
    by_guide: Tensor | None


@dataclass(frozen=True)
class PlateLayout:
    """The plate structure of a model and guide, inferred from one trace."""

    #: The `max_plate_nesting` of the model and guide.
    depth: int
    task_dim: int
    #: The largest site's elements per element of the arguments. A ratio, because later arguments may be far larger.
    site_size_ratio: float
    has_latents: bool
    observed: frozenset[str]

    @property
    def particle_dim(self) -> int:
        """The dim of the particle plate, left of every other plate."""
        return -self.depth - 1


@runtime_checkable
class SharesComputation(Protocol):
    """The owner of a model method, such as a network, that can precompute what its model and guide have in common."""

    def share(self, model: Callable, guide: Callable | None, batch: Any) -> tuple[Callable, Callable | None]: ...


class BoundProgram:
    """A model and an optional guide, bound to their arguments. Particles lie left of every plate."""

    def __init__(
        self, model: Callable, guide: Callable | None, args: tuple, kwargs: dict, layout: PlateLayout | None = None
    ) -> None:
        if isinstance(guide, poutine.guide.GuideMessenger):
            raise ValueError("a GuideMessenger hides its density from traces; expected a plain callable guide")
        self.model, self.guide = share_computation(model, guide, args, kwargs)
        self.args = args
        self.kwargs = kwargs
        self._argument_size = max(1, _count_tensor_elements([*args, *kwargs.values()]))
        self.layout = layout or self._infer_layout()
        largest_site_size = self.layout.site_size_ratio * self._argument_size
        #: The particles in each of `chunks`.
        self.chunk_size = max(1, round(_CHUNK_ELEMENTS / largest_site_size))

    def run(self, num_particles: int, given: Values | None = None) -> Particles:
        """Sample particles, or replay the `given` values, which keep their autograd graph."""
        model_sites, guide_sites = self._trace_guide_and_model(given or {}, num_particles)
        return Particles(self.layout, model_sites, guide_sites)

    def chunks(self, num_particles: int) -> Iterator[Particles]:
        """Sample `num_particles` in runs of at most `chunk_size`."""
        for start in range(0, num_particles, self.chunk_size):
            yield self.run(min(self.chunk_size, num_particles - start))

    def log_guide(self, given: Values) -> Tensor:
        """The guide's log density of `given`, without running the model: `[particles, tasks]`."""
        assert self.guide is not None
        num_particles = len(next(iter(given.values())))
        sites = self._trace_sites(self.guide, given, num_particles)
        first, *rest = (sum_log_prob_per_task(site, self.layout) for site in sites.values())
        return sum(rest, first)

    def select(self, values: Values, index: Tensor) -> Values:
        """Gather the particles `index` `[count, tasks]` from `values`, separately for each task."""
        task_axis = self.layout.task_dim - self.layout.particle_dim
        selected = {}
        for name, value in values.items():
            index_shape = [1] * value.dim()
            index_shape[0], index_shape[task_axis] = index.shape
            selected[name] = value.take_along_dim(index.view(index_shape), dim=0)
        return selected

    def _trace_sites(
        self, function: Callable, given: Values, num_particles: int | None, is_model: bool = False
    ) -> dict[str, Site]:
        """Trace `function` with `given` replayed, inside a particle plate unless `num_particles` is None."""
        plate: AbstractContextManager = nullcontext()
        if num_particles is not None:
            plate = pyro.plate("particles", num_particles, dim=self.layout.particle_dim)
        with poutine.trace() as tracer, _Replay(given, is_model), plate:
            function(*self.args, **self.kwargs)
        return get_random_sites(tracer.trace)

    def _trace_guide_and_model(
        self, given: Values, num_particles: int | None
    ) -> tuple[dict[str, Site], dict[str, Site]]:
        """Trace the guide, then replay its values in the model. Returns the model's sites and the guide's."""
        guide_sites = {} if self.guide is None else self._trace_sites(self.guide, given, num_particles)
        proposed = {name: site["value"] for name, site in guide_sites.items()}
        model_sites = self._trace_sites(self.model, given | proposed, num_particles, is_model=True)
        check_guide(model_sites, guide_sites)
        return model_sites, guide_sites

    def _infer_layout(self) -> PlateLayout:
        """Trace once with no particle plate, hidden from outer handlers and leaving the random state unchanged."""
        with preserve_rng_state(), poutine.block(), modes.parameters_hidden.set(True):
            model_sites, guide_sites = self._trace_guide_and_model({}, None)
        sites = [*model_sites.values(), *guide_sites.values()]
        if not sites:
            raise ValueError("the model has no sample sites; expected at least one target point")
        for site in sites:
            check_site(site)
        task_dims = {get_task_plate(site).dim for site in sites}
        if len(task_dims) > 1:
            raise ValueError(f"plate 'tasks' has dims {sorted(task_dims)}; expected one dim in model and guide")
        plate_dims = [frame.dim for site in sites for frame in site["cond_indep_stack"] if frame.vectorized]
        largest_site_size = max(math.prod(site["fn"].batch_shape + site["fn"].event_shape) for site in sites)
        return PlateLayout(
            depth=-min(plate_dims),
            task_dim=task_dims.pop(),
            site_size_ratio=max(1, largest_site_size) / self._argument_size,
            has_latents=any(not site["is_observed"] for site in sites),
            observed=frozenset(name for name, site in model_sites.items() if site["is_observed"]),
        )


@dataclass(frozen=True)
class Particles:
    """The sites of one vectorized run. Densities are computed on demand, with a graph only if gradients are enabled."""

    layout: PlateLayout
    model_sites: dict[str, Site]
    guide_sites: dict[str, Site]

    @property
    def latents(self) -> Values:
        """The model's latent values."""
        return {name: site["value"] for name, site in self.model_sites.items() if not site["is_observed"]}

    @property
    def draws(self) -> Values:
        """The values that `BoundProgram.run` needs to replay this run: the latents and the guide's auxiliary values."""
        return self.latents | {name: site["value"] for name, site in self.guide_sites.items()}

    def compute_score_function_terms(self) -> ScoreFunctionTerms:
        """Each term is None if it has no sites, or if gradients are disabled."""
        if not torch.is_grad_enabled():
            return ScoreFunctionTerms(None, None)
        unguided_sites = {name: site for name, site in self.model_sites.items() if name not in self.guide_sites}
        return ScoreFunctionTerms(
            by_prior=self._sum_nonreparameterized_log_probs(unguided_sites),
            by_guide=self._sum_nonreparameterized_log_probs(self.guide_sites),
        )

    def compute_log_densities(self, prior: bool = True) -> LogDensities:
        """With `prior=False` and no guide, log p(z) is left at zero, since it cancels in the weights."""
        needs_prior = prior or bool(self.guide_sites)
        observed_log_probs = {}
        latent_log_probs = {}
        for name, site in self.model_sites.items():
            if site["is_observed"]:
                observed_log_probs[name] = sum_log_prob_per_task(site, self.layout)
            elif needs_prior:
                latent_log_probs[name] = sum_log_prob_per_task(site, self.layout)
        zeros = self._create_zeros()
        log_likelihood = sum(observed_log_probs.values(), zeros)
        log_proposal = None
        if self.guide_sites:
            guide_log_probs = {
                name: sum_log_prob_per_task(site, self.layout) for name, site in self.guide_sites.items()
            }
            # The prior is the proposal of each latent that the guide omits.
            log_proposal = sum((latent_log_probs | guide_log_probs).values(), zeros)
        return LogDensities(log_likelihood, sum(latent_log_probs.values(), zeros), log_proposal)

    def _create_zeros(self) -> Tensor:
        """Zeros `[particles, tasks]` on the sites' device."""
        site = next(iter(self.model_sites.values()))
        batch_shape = site["fn"].batch_shape
        return torch.zeros(batch_shape[0], batch_shape[self.layout.task_dim], device=site["value"].device)

    def _sum_nonreparameterized_log_probs(self, sites: dict[str, Site]) -> Tensor | None:
        log_probs = [
            sum_log_prob_per_task(site, self.layout)
            for site in sites.values()
            if not site["is_observed"] and not site["fn"].has_rsample
        ]
        return sum(log_probs[1:], log_probs[0]) if log_probs else None


def _count_tensor_elements(arguments: list[object]) -> int:
    """The elements of the tensors among `arguments`, and among their attributes, such as those of a `Batch`."""
    attributes = [*getattr(argument, "__dict__", {}).values() for argument in arguments]
    return sum(value.numel() for value in arguments + attributes if isinstance(value, Tensor))


def share_computation(
    model: Callable, guide: Callable | None, args: tuple, kwargs: dict
) -> tuple[Callable, Callable | None]:
    """Prepare `model` and `guide` for repeated runs on these arguments.

    If `model` is a method of a `SharesComputation`, their common work, such as encoding the context, is done once.
    """
    owner = getattr(model, "__self__", None)
    if isinstance(owner, SharesComputation) and len(args) == 1 and not kwargs:
        return owner.share(model, guide, *args)
    return model, guide


def sum_log_prob_per_task(site: Site, layout: PlateLayout) -> Tensor:
    """A site's log density, summed within each task: `[particles, tasks]`."""
    check_site(site, particles_dim=layout.particle_dim)
    try:
        log_prob = site["fn"].log_prob(site["value"])
    except (NotImplementedError, KeyError) as error:  # Pyro raises KeyError for a flow with no inverse.
        raise ValueError(
            f"site {site['name']!r} has no density at a given value; expected a distribution with log_prob, "
            "and a flow with an inverse"
        ) from error
    if site["mask"] is not None:
        log_prob = log_prob.where(torch.as_tensor(site["mask"], device=log_prob.device), 0)
    by_task = log_prob.movedim(layout.task_dim, 1)
    return by_task.reshape(*by_task.shape[:2], -1).sum(2)


@contextmanager
def isolate_inference() -> Iterator[None]:
    """For estimators that train nothing: disable gradients, and hide every site from outer handlers."""
    with GLOBAL_STATE_LOCK, torch.no_grad(), poutine.block(), modes.parameters_hidden.set(True):
        yield


def join(parts: list[Any]) -> Any:
    """Concatenate chunks of `LogDensities`, `ScoreFunctionTerms` or values along the particle axis."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], dict):
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    fields = (None if chunks[0] is None else torch.cat(chunks) for chunks in zip(*parts, strict=True))
    return type(parts[0])(*fields)


class _Replay(Messenger):
    """Sets latent sites to `values`. A guide's `Delta` sites are not set, since it recomputes them from its others."""

    def __init__(self, values: Values, is_model: bool) -> None:
        super().__init__()
        self.values = values
        self.is_model = is_model

    def _pyro_sample(self, msg: Site) -> None:
        name = msg["name"]
        if name not in self.values or msg["is_observed"]:
            return
        if not self.is_model and is_delta(msg):
            return
        value = self.values[name]
        expected_shape = msg["fn"].batch_shape + msg["fn"].event_shape
        if _pad_shape(value.shape, len(expected_shape)) != _pad_shape(expected_shape, value.dim()):
            raise ValueError(
                f"site {name!r} was proposed with shape {tuple(value.shape)}; expected {tuple(expected_shape)}"
            )
        msg["value"] = value


def _pad_shape(shape: tuple[int, ...], min_dims: int) -> tuple[int, ...]:
    """Prepend axes of size 1 until `shape` has at least `min_dims` axes."""
    return (1,) * (min_dims - len(shape)) + tuple(shape)
