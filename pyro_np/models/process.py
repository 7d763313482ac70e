"""The one Pyro model and guide of every neural process."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from pyro.infer import ELBO
from torch import Tensor, nn
from torch.distributions import Distribution

from .. import modes
from ..batch import Array, Batch, as_batch
from ..checks import check_choice, check_minimum, get_choice
from ..likelihoods import LIKELIHOODS, Likelihood
from ..nn import Grid, Observations
from ..ranges import Extrapolation, Ranges
from ..source import Schema, TaskSource
from .conditioned import Conditioned, requires_gradient
from .construction import TrackedModule
from .function import Function
from .latents import as_latent
from .prediction import Prediction
from .rescaling import rescale_network
from .scaling import ScaledBatch, Scaling
from .weights import RegisteredModule

#: Starts the latent's scale near its lower bound, where z is informative.
_SIGMOID_OFFSET = 2
#: The entries of `provenance` that a notebook shows.
_DISPLAYED_KEYS = ("data", "objective", "steps", "command", "scores")


class NeuralProcess(TrackedModule, RegisteredModule):
    """A conditional prior p(z | context) and a likelihood p(y | x, z, context), Eq. 2.

    An architecture defines `decode`, and as it needs them `encode`, `query` and `build_grid`. One with a
    latent passes `latent_dim`, defines `set_encoder`, and sets `latent_encoder = set_encoder(...)`.

    Args:
        min_scale: the lower bound on the predictive scale, in standardized units.
        likelihood: a name in `likelihoods.LIKELIHOODS`, such as "student-t" or "poisson", or a `Likelihood` subclass.
        noise: "heteroskedastic" or "homoskedastic".
        min_latent_scale: the lower bound on the latent's scale. Far below 0.1, SI-NP stops using z.
        latent_link: "sigmoid" keeps that scale under 1; "exp" is the paper's, unbounded.
    """

    # The Pyro program. `known` is `condition`'s result for the batch's context, if the caller already has it.

    def model(self, batch: Batch, known: Conditioned | None = None) -> Tensor | None:
        """Sites "z" `[tasks, 1, ...]` and "y" `[tasks, points, y_dim]`. Without `y_target`, y is sampled."""
        self.register()
        known = self.prepare(batch, known)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            z = pyro.sample("z", known.prior) if self.latent_dim else None
            return self.sample_targets(known, z)

    def guide(self, batch: Batch, known: Conditioned | None = None) -> None:
        """The vanilla NP's guide: the prior's encoder on context and targets, Eq. 7."""
        if self.latent_dim:
            self.register()
            known = self.prepare(batch, known, query=False)
            with pyro.plate("tasks", batch.num_tasks, dim=-2):
                pyro.sample("z", known.proposal(self))

    def sample_targets(self, known: Conditioned, z: Any) -> Tensor | None:
        """The site "y", given the latents."""
        y = known.y_target
        num_points = known.observed.shape[1]
        if not num_points:  # Pyro has no empty plates.
            return None
        needs_no_graph = y is not None and "y" in modes.no_grad_sites.get()
        with torch.no_grad() if needs_no_graph else nullcontext(), pyro.plate("targets", num_points, dim=-1):
            return pyro.sample("y", known.likelihood(z).mask(known.observed).to_event(1), obs=y)

    def frozen_model(self, batch: Batch) -> Tensor | None:
        """`continuous_model` with its weights hidden, for autoguides and NUTS."""
        with self.frozen():
            return self.continuous_model(batch)

    @property
    def continuous_model(self) -> Callable[..., Tensor | None]:
        """`model`, or if that has a discrete site, its form for gradient-based samplers."""
        return self.model

    # From data to the program

    def condition(self, x_context: Array, y_context: Array, *, context_mask: Array | None = None) -> Conditioned:
        """The process given these points: all that is computed from the context alone, once, with its graph.

        Values are `[tasks, points, features]`. One task may be `[points, features]`, or `[points]`.
        """
        batch, one_task = as_batch(x_context, y_context, context_mask=context_mask)
        return self.conditioned.from_batch(self, batch, one_task)

    def function(self, name: str, x_range: ArrayLike | None = None, *, extrapolate: bool = False) -> Function:
        """`Conditioned.function` with no context: the trained prior over functions, inside any Pyro program."""
        with torch.no_grad():
            empty = self.condition(*(self.scaling.x_shift.new_empty(0, size) for size in (self.x_dim, self.y_dim)))
        return empty.function(name, x_range, extrapolate=extrapolate)

    def prepare(self, batch: Batch, known: Conditioned | None = None, query: bool = True) -> Conditioned:
        """The process given the batch's context, ready at its targets."""
        self.check_shapes(batch)
        if known is None:
            known = self.condition(batch.x_context, batch.y_context, context_mask=batch.context_mask)
        else:
            known.check_origin(self, batch)
        return known.at(batch, query)

    def share(
        self, model: Callable, guide: Any, batch: Batch, known: Conditioned | None = None
    ) -> tuple[Callable, Callable | None]:
        """`model` and `guide` with one `known` passed to both, so that running them again encodes nothing.

        Our objectives and estimators call this once for each loss. A function without that argument stays as it is.
        """
        if model == self.frozen_model:  # Nothing of the network's will have a graph.
            with self.frozen():
                shared_model, guide = self.share(self.continuous_model, guide, batch, known)
            return partial(_run_frozen, self, shared_model), guide
        if not any(map(_takes_known, (model, guide))):
            return model, guide
        known = self.prepare(batch, known)
        guide_module = self if guide == self.guide and self.latent_dim else guide
        if _takes_known(guide) and hasattr(guide_module, "posterior"):
            known = replace(known, proposals={guide_module: known.proposal(guide_module)})
        bound_model = partial(model, known=known) if _takes_known(model) else model
        return bound_model, partial(guide, known=known) if _takes_known(guide) else guide

    def predict(
        self,
        x_context: Array,
        y_context: Array,
        x_target: Array,
        num_samples: int = 32,
        seed: int = 0,
        z: Array | None = None,
        *,
        context_mask: Array | None = None,
        target_mask: Array | None = None,
        extrapolate: bool = False,
    ) -> Prediction:
        """`condition(x_context, y_context).predict(x_target)`: the predictive distribution, Eq. 14."""
        with self.evaluating():
            with torch.set_grad_enabled(requires_gradient(x_context, y_context)):
                known = self.condition(x_context, y_context, context_mask=context_mask)
            return known.predict(x_target, num_samples, seed, z, target_mask=target_mask, extrapolate=extrapolate)

    def rescale(
        self,
        x_range: ArrayLike | None = None,
        y_loc: ArrayLike = 0.0,
        y_scale: ArrayLike = 1.0,
        *,
        from_range: ArrayLike | None = None,
    ) -> Self:
        """A copy in other units: its training range of x maps onto `x_range`, and its y is `y_loc + y_scale * y`.

        `x_range` is (low, high), or such a pair for each input. `from_range` replaces the training range that `fit`
        recorded. `y_loc` and `y_scale` are numbers, or have one value for each output. A positive y takes no `y_loc`,
        and counts, labels and fractions take neither. A guide's weights serve the copy unchanged.

        >>> net = pnp.pretrained("gp-rbf/linear-np").rescale(x_range=(1950, 2020), y_loc=14.0, y_scale=0.5)
        >>> net.predict([1960.0, 2000.0], [13.9, 14.4], [2000.0]).mean.round(decimals=1)
        tensor([[14.4000]], dtype=torch.float64)
        """
        return rescale_network(self, x_range, y_loc, y_scale, from_range)

    # What an architecture supplies

    #: The class of `condition`'s result.
    conditioned: type[Conditioned] = Conditioned
    #: Whether there is a grid, which covers the targets too, so that encoding must wait for them.
    has_grid = False
    #: Where predictions stay calibrated beyond the training ranges.
    supported_extrapolation = Extrapolation.NONE
    #: Whether `predict` integrates the latents out, so that scores need no particles.
    marginalizes_latents = False
    #: Whether the model has a discrete site, which a mean-field ELBO cannot sample.
    has_discrete_latents = False
    #: The description and weights of the guide that it was loaded with, which saving it again keeps.
    saved_guide: Any = None
    latent_encoder: nn.Module

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        latent_dim: int = 0,
        *,
        min_scale: float = 0.01,
        likelihood: str | type[Likelihood] = "normal",
        noise: str = "heteroskedastic",
        min_latent_scale: float = 0.1,
        latent_link: str = "sigmoid",
    ) -> None:
        super().__init__()
        check_minimum(1, x_dim=x_dim, y_dim=y_dim)
        for name, lower_bound in (("min_scale", min_scale), ("min_latent_scale", min_latent_scale)):
            if not 0 <= lower_bound < 1:
                raise ValueError(f"{name} is {lower_bound}; expected at least 0 and less than 1")
        self.x_dim = x_dim
        self.y_dim = y_dim
        self.latent_dim = latent_dim
        self.min_scale = min_scale
        self.min_latent_scale = min_latent_scale
        self.latent_link = check_choice("latent_link", latent_link, ("sigmoid", "exp"))
        family = likelihood if isinstance(likelihood, type) else get_choice("likelihood", likelihood, LIKELIHOODS)
        self.likelihood = family(y_dim, min_scale, noise)
        #: The size of the last axis that `decode` returns.
        self.num_outputs = y_dim * self.likelihood.num_params
        self.scaling = Scaling(x_dim, y_dim)
        #: A log of what `fit` did: data, estimator, objective, steps. It is saved, like the ranges and the schema.
        self.provenance: dict[str, Any] = {}
        #: The x, y and context sizes that `fit` has trained on. `predict` refuses what lies far outside them.
        self.ranges: Ranges | None = None
        #: What it needs to know of its source, such as a table's columns.
        self.schema: Schema | None = None

    def build_grid(self, context: Observations, x_target: Tensor, target_mask: Tensor) -> Grid | None:
        """The grid that a latent function lives on."""
        return None

    def set_encoder(self, y_dim: int, outputs: int) -> nn.Module:
        """A new module `(Observations, grid) -> [tasks, 1, ..., outputs]`, for the prior or a guide."""
        raise ValueError(f"{type(self).__name__} defines no set_encoder, which a learned guide expects")

    def encode(self, task: ScaledBatch) -> Any:
        """Whatever is computed from the context and does not depend on z."""
        return None

    def query(self, encoded: Any, task: ScaledBatch) -> Any:
        """Whatever is computed for each target and does not depend on z."""
        return task.x_target

    def decode(self, features: Any, z: Any) -> Tensor:
        """`query`'s result and z `[samples, tasks, 1, ...]` -> `[samples, tasks, points, num_outputs]`.

        Without a latent, z is None and there is no sample axis.
        """
        raise NotImplementedError

    def prior(self, batch: Batch) -> Distribution:
        """p(z | context), with batch shape `[tasks, 1]`: a diagonal Gaussian, unless a subclass gives another."""
        if not self.latent_dim:
            raise ValueError(f"{type(self).__name__} has no latent; expected a network with one")
        task = self.scale(batch)
        return self.gaussian(self.latent_encoder(task.context, task.grid), task.grid)

    def posterior(self, known: Conditioned) -> Distribution:
        """What `guide` samples."""
        return self.gaussian(self.latent_encoder(known.get_all_points(), known.task.grid), known.task.grid)

    def sample_unguided_sites(self, known: Conditioned) -> None:
        """Within a learned guide, sample from their prior the sites that it has no encoder for."""

    def gaussian(self, outputs: Tensor, grid: Grid | None = None) -> Distribution:
        """The latent whose location and unconstrained scale are the two halves of an encoder's outputs."""
        loc, unconstrained = outputs.chunk(2, dim=-1)
        if self.latent_link == "exp":
            excess_scale = (unconstrained / 2).exp()
        else:
            excess_scale = (1 - self.min_latent_scale) * (unconstrained - _SIGMOID_OFFSET).sigmoid()
        return as_latent(dist.Normal(loc, self.min_latent_scale + excess_scale, validate_args=False), grid)

    # What training, evaluation and storage ask of a network

    @property
    def needs_initialization(self) -> bool:
        """Whether nothing has trained it, so that `fit` calls `initialize_from_data`."""
        return not self.trained and self.ranges is None

    def initialize_from_data(self, tasks: TaskSource) -> None:
        """Estimate the scaling of x and y, and the likelihood's constants. No parameter changes."""
        if tasks.standardized:
            return
        x, y = tasks.get_training_rows()
        self.scaling.initialize_from_data(x, y if self.likelihood.rescales else torch.zeros_like(y))
        self.likelihood.initialize_from_data(y)

    def check_objective(self, objective: ELBO, train_model: bool) -> None:
        """Refuse an objective that cannot train this network."""

    def check_rescalable(self) -> None:
        """Refuse `rescale` if the units are not set yet, or if state other than `scaling` depends on them."""
        if self.needs_initialization:
            raise ValueError("the network is untrained, and fit will set its units; rescale expects a trained one")
        if self.schema is not None:
            raise ValueError(
                f"the network's {type(self.schema).__name__} fixes its units, so rescale cannot change them; "
                "expected data converted to those units, or a new network fitted to them"
            )

    def describe_inference(self) -> dict[str, Any]:
        """The settings that a report names beside its scores."""
        return {"min_latent_scale": self.min_latent_scale if self.latent_dim else None}

    @property
    def evaluation_cost(self) -> int:
        """How many ordinary tasks one task costs in `evaluate`, whose default batches are that much smaller."""
        return 1

    def get_deferred_options(self) -> dict[str, Any]:
        """The entries of `config` that were left for `fit` to choose, with their current values."""
        return {}

    def set_deferred_options(self, config: Mapping[str, Any]) -> None:
        """Adopt those entries from the `config` of a network whose weights are about to be loaded."""

    def check_shapes(self, batch: Batch) -> None:
        if not isinstance(batch, Batch):
            raise ValueError(f"received a {type(batch).__name__}; expected a pyro_np.Batch")
        for name, values, size in (("x", batch.x_context, self.x_dim), ("y", batch.y_context, self.y_dim)):
            if values.shape[2] != size:
                raise ValueError(
                    f"{name}_context has shape {tuple(values.shape)}; expected [tasks, points, {size}] "
                    f"for a network with {name}_dim={size}. Are two axes swapped?"
                )

    def scale(self, batch: Batch, context: Observations | None = None) -> ScaledBatch:
        """Check `batch`, and bring it to the network's units, dtype and device. Its `context` may be there already."""
        self.check_shapes(batch)
        dtype = self.dtype
        batch = batch.to(self.device)
        if context is None:
            context = self.scaling(batch.context, dtype)
            self.likelihood.check(batch.y_context.where(context.observed, self.likelihood.placeholder))
        x = self.scaling.inputs(batch.x_target, batch.target_mask, dtype)
        return ScaledBatch(context, x, batch.target_mask, self.build_grid(context, x, batch.target_mask))

    # As a torch module

    @property
    def device(self) -> torch.device:
        return self.scaling.x_shift.device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(self, batch: Batch) -> Tensor | None:
        """`model`, for `torch.func.functional_call` and the like."""
        return self.model(batch)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:  # type: ignore[override]
        if fn(torch.empty(0, dtype=torch.float32, device=self.device)).device.type == "mps":
            raise ValueError("the device 'mps' has no float64, which scaling and the solve use; expected cpu or cuda")
        return super()._apply(fn, recurse)

    def _get_state_metadata(self) -> dict[str, Any]:
        return super()._get_state_metadata() | {"deferred_options": self.get_deferred_options()}

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:  # type: ignore[override]
        self.set_deferred_options(metadata.get("deferred_options", {}))
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def extra_repr(self) -> str:
        options = {name: _abbreviate(value) for name, value in self.config.items() if value is not None}
        return ", ".join(f"{name}={text}" for name, text in options.items())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows: the options and the training, where `print` gives every layer."""
        parameter_count = sum(parameter.numel() for parameter in self.parameters())
        signature = textwrap.fill(f"{type(self).__name__}({self.extra_repr()})", 100, subsequent_indent="    ")
        log = [f"{key}: {self.provenance[key]}" for key in _DISPLAYED_KEYS if key in self.provenance]
        printer.text(
            "\n".join([signature, f"{parameter_count:,} weights", *(log if self.trained else ["not trained"])])
        )


def _abbreviate(option: Any) -> str:
    """A part, or its description, is shown by its class."""
    if isinstance(option, nn.Module):
        return type(option).__name__
    return option["class"] if isinstance(option, Mapping) and "class" in option else repr(option)


def _takes_known(function: Callable | None) -> bool:
    function = getattr(function, "forward", function)
    if inspect.ismethod(function):
        return "known" in _get_parameter_names(function.__func__)
    return function is not None and "known" in inspect.signature(function).parameters


@cache
def _get_parameter_names(function: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _run_frozen(net: NeuralProcess, model: Callable, batch: Batch) -> Any:
    with net.frozen():
        return model(batch)
