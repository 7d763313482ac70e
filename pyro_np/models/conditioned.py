"""A neural process given a context: the value that `model`, `guide`, `predict` and `evaluate` share."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import modes
from ..batch import Array, Batch, as_batch, as_mask, as_points, as_tensor
from ..checks import check_minimum
from ..nn import TILE_ROWS, Observations, is_hooked
from ..seeding import use_seed
from . import latents
from .function import (
    Function,
    SingleTaskDistribution,
    decode_by_slice,
    is_registered,
    make_grid_bounds_batch,
    sample_site,
)
from .overrides import check_model, is_overridden
from .prediction import Decoder, Prediction, SampledPrediction, Targets
from .scaling import ScaledBatch
from .weights import Snapshot, Version
lazy from .process import NeuralProcess

#: The rows of activations that a GPU decodes at once without a graph.
_GPU_TILE_ROWS = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class Conditioned:
    """A network given a context, from `net.condition`. Predict from it, or pass it to `model` as `known=`.

    >>> known = pnp.NP(1, 1).condition([0.0], [0.3]).condition([1.0], [0.5])
    >>> known.predict([0.2, 0.4]).covariance.shape
    torch.Size([2, 2])
    """

    net: NeuralProcess
    #: The context in the user's units, and the targets once `at` has added some.
    batch: Batch
    #: The same in the network's units.
    task: ScaledBatch
    #: The network's `version` when the context was encoded.
    version: Version
    one_task: bool = False
    #: What the network's `encode` and `prior` gave.
    encoded: Any = None
    prior: Any = None
    #: Set by `at`: what `query` gave, `y_target` with missing entries filled, and the mask of observed ones.
    features: Any = None
    y_target: Any = None
    observed: Any = None
    #: Guides' distributions of z for these targets, where they have been computed already.
    proposals: Mapping[Any, Any] = frozendict()

    @classmethod
    def from_batch(cls, net: NeuralProcess, context: Batch, one_task: bool) -> Self:
        known = cls(net, context, net.scale(context), net.version(), one_task)
        return known if net.has_grid else known._encode()

    # For users

    def predict(
        self,
        x_target: Array,
        num_samples: int = 32,
        seed: int = 0,
        z: Array | None = None,
        *,
        target_mask: Array | None = None,
        extrapolate: bool = False,
    ) -> Prediction:
        """The predictive distribution at `x_target`, mixed over `num_samples` draws from the prior.

        A seed fixes the sampled functions, whatever the other tasks and targets are. `z`, `[samples, tasks, 1, ...]`,
        is decoded instead if given. The results have a gradient if the context, `x_target` or `z` requires one.
        Data far outside the network's training ranges are refused, unless you `extrapolate`.
        """
        check_minimum(1, num_samples=num_samples)
        net = self.net
        x_context, y_context, context_mask = self.batch.context
        x = as_points("x_target", x_target, self.one_task)
        batch = Batch(x_context, y_context, x, None, context_mask, as_mask("target_mask", target_mask, self.one_task))
        if net.ranges is not None and not extrapolate:
            self._check_ranges(batch)
        snapshot = Snapshot(net)
        differentiable = requires_gradient(x_context, y_context, x, z)

        def prepare() -> Conditioned:
            if is_overridden(net, "model"):
                check_model(net, batch)
            if requires_gradient(x_context, y_context) or self.version != snapshot.version:
                return self._recompute().at(batch, query=False)
            return self._detach().at(batch, query=False)

        return snapshot.run(prepare, differentiable)._make_prediction(snapshot, differentiable, num_samples, seed, z)

    def condition(self, x: Array, y: Array, *, context_mask: Array | None = None) -> Conditioned:
        """The process given these points too."""
        new = as_batch(x, y, context_mask=context_mask)[0].to(self.batch.x_context.device)
        if (new.num_tasks, new.x_dim, new.y_dim) != (self.batch.num_tasks, self.net.x_dim, self.net.y_dim):
            raise ValueError(f"the new points are a {new}; expected the tasks and features of {self}")
        joined = self.batch.context.join(new.context)
        x_context, y_context, mask = (values[0] if self.one_task else values for values in joined)
        return self.net.condition(x_context, y_context, context_mask=mask)

    def function(self, name: str, x_range: ArrayLike | None = None, *, extrapolate: bool = False) -> Function:
        """Sample the latents as Pyro sites under `name/`, and return `f`, the noise-free function that they give.

        `f(x)` takes `[..., points, x_dim]` to `[..., points, y_dim]`, with a gradient in x. No plate is opened: the
        sites' batch shape broadcasts against x's `[..., points]`, so keep dim -1 for points, and -2 for several tasks.
        The weights are constants, unless you have registered them with `pyro.module`. A convolutional network lays
        its grid over `x_range`, which x must stay within. x far outside the training range is refused, unless you
        `extrapolate`: `net.rescale` gives the network in your units.

        >>> f = pnp.LinearNP(1, 1).condition([0.0], [0.3]).function("f")
        >>> f(torch.zeros(5, 1)).shape
        torch.Size([5, 1])
        """
        net = self.net
        if not net.latent_dim:
            raise ValueError(f"{type(net).__name__} has no latent; a function expects a network with one")
        if not extrapolate:
            self.check_context()
        frozen = not is_registered(net)
        with net.frozen() if frozen else nullcontext(), net.evaluating():
            if is_overridden(net, "model"):
                check_model(net, self.batch.with_targets_of(Batch(*self.batch.context[:2], self.batch.x_context)))
            if frozen and not requires_gradient(*self.batch.context) and self._frozen_copy.version == net.version():
                known = self._frozen_copy
            else:
                known = self._recompute()
            if net.has_grid:
                known = known.at(make_grid_bounds_batch(known.batch, x_range), query=False)
            return Function(known, *known._sample_sites(f"{name}/"), frozen, extrapolate)

    def draws(self, n: int, seed: int = 0, x: Array | None = None, *, extrapolate: bool = False) -> dict[str, Tensor]:
        """Posterior draws of the sites that a `ProgramTasks` named in `infer`: each `[n, ...]`, or `[n, tasks, ...]`.

        With `x`, the entry "f" holds the noise-free curve that goes with each draw.
        """
        raise ValueError(f"{type(self.net).__name__} infers no sites; draws expects a network fitted to a program's")

    def __repr__(self) -> str:
        num_tasks, num_points, _ = self.batch.x_context.shape
        name = type(self.net).__name__
        return (
            f"Conditioned({name} given {num_points} points of {num_tasks} task(s); see .predict(x), .condition(x, y))"
        )

    # For the program

    def at(self, batch: Batch, query: bool = True) -> Self:
        """This process at the batch's targets. With `query`, all that z does not change is computed for them too."""
        net = self.net
        known = self
        if batch.x_target is not self.batch.x_target or batch.y_target is not self.batch.y_target:
            combined = self.batch.with_targets_of(batch)
            task = net.scale(combined, self.task.context)
            y, observed = _fill_targets(net, batch)
            known = replace(
                self, batch=combined, task=task, y_target=y, observed=observed, features=None, proposals=frozendict()
            )
            if net.has_grid:
                known = known._encode()
        if query and known.features is None:
            known = replace(known, features=net.query(known.encoded, known.task))
        return known

    def predict_targets(self) -> Prediction:
        """`predict` at this batch's own targets, in any range."""
        return self.predict(self.batch.x_target, target_mask=self.batch.target_mask, extrapolate=True)

    def likelihood(self, z: Any) -> Any:
        """p(y | x, z, context) at the targets, with batch shape `[..., tasks, points, y_dim]`."""
        net = self.net
        outputs = net.decode(self.features, None) if z is None else self._decode(z)
        dtype = torch.promote_types(self.batch.y_context.dtype, outputs.dtype)
        outputs = outputs.unflatten(-1, (net.y_dim, net.likelihood.num_params))
        return net.likelihood(outputs, net.scaling.y_shift.to(dtype), net.scaling.y_scale.to(dtype))

    def proposal(self, guide: Any) -> Any:
        """The distribution that `guide`, a learned one or the network itself, samples for these targets."""
        return self.proposals[guide] if guide in self.proposals else guide.posterior(self)

    def get_all_points(self) -> Observations:
        """The context and the targets, each point once, in the network's units: what a guide encodes."""
        return self.net.scaling(self.batch.to(self.net.device).get_all_points(), self.net.dtype)

    def check_context(self) -> None:
        """Refuse a context far outside the network's training ranges. An empty one stands for the prior."""
        if self.net.ranges is not None and self.batch.x_context.numel():
            self._check_ranges(self.batch.drop_targets())

    def check_origin(self, net: NeuralProcess, batch: Batch) -> None:
        """Refuse a `net` or a context other than those that were conditioned on."""
        if net is not self.net:
            raise ValueError("known comes from another network; expected this one's condition(...)")
        if modes.batch_validated.get():  # Comparing values would prevent tracing the training step.
            return
        for expected, actual in zip(self.batch.context, batch.context, strict=True):
            if expected is not actual and not torch.equal(expected.nan_to_num(), actual.to(expected).nan_to_num()):
                raise ValueError("known was given other points; expected condition(...) of this batch's context")

    def compute_outputs(self, z: Any, batch_shape: tuple[int, ...], x: Tensor, /) -> Tensor:
        """The likelihood's inputs at x in the network's units, for latents z with this `batch_shape`."""

        def decode(z: Tensor, x: Tensor) -> Tensor:
            task = self.task._replace(x_target=x, target_mask=torch.ones_like(x[..., 0], dtype=torch.bool))
            return replace(self, task=task, features=self.net.query(self.encoded, task))._decode(z)

        return decode_by_slice(decode, z, batch_shape, x, self.batch.num_tasks).unflatten(-1, (self.net.y_dim, -1))

    def _sample_sites(self, prefix: str) -> tuple[Any, tuple[int, ...]]:
        """The latents, and their batch shape."""
        z, _ = sample_site(prefix + "z", SingleTaskDistribution(self.prior) if self.one_task else self.prior)
        return z, z.shape[: z.dim() - self.prior.event_dim]

    def _check_ranges(self, batch: Batch) -> None:
        assert self.net.ranges is not None
        self.net.ranges.check(batch, self.net.supported_extrapolation)

    @cached_property
    def _frozen_copy(self) -> Self:
        """The same with no graph, for a program that is run many times. `function` reads it with frozen weights."""
        return self._recompute()

    def _recompute(self) -> Self:
        """The same context, encoded again with the network's current weights and the current gradient mode."""
        return self.from_batch(self.net, self.batch.drop_targets(), self.one_task)

    def _encode(self) -> Self:
        net = self.net
        prior = None
        if net.latent_dim:
            prior = latents.checked(net.prior(self.batch), self.batch.num_tasks, net.latent_dim, self.task.grid)
        return replace(self, encoded=net.encode(self.task), prior=prior)

    def _detach(self) -> Self:
        return replace(self, encoded=tree_map_only(Tensor, Tensor.detach, self.encoded))

    def _decode(self, z: Tensor) -> Tensor:
        net = self.net
        num_tasks, num_points, _ = self.task.x_target.shape
        grid_shape = () if self.task.grid is None else self.task.grid.shape
        latent_shape = (num_tasks, 1, *grid_shape, net.latent_dim)
        if z.shape[-len(latent_shape) :] != latent_shape:
            z = z.expand(torch.broadcast_shapes(z.shape, latent_shape))
        sample_shape = z.shape[: -len(latent_shape)]
        z = z.to(self.task.x_target).reshape(-1, *latent_shape)
        rows_per_sample = num_tasks * max(num_points, z[0, 0].numel() // net.latent_dim)
        tile_size = max(1, (TILE_ROWS if z.is_cpu else _GPU_TILE_ROWS) // rows_per_sample)
        if len(z) <= tile_size or torch.is_grad_enabled() or is_hooked(net):
            outputs = net.decode(self.features, z)
        else:
            outputs = torch.cat([net.decode(self.features, tile) for tile in z.split(tile_size)])
        return outputs.reshape(*sample_shape, *outputs.shape[1:])

    def _make_prediction(self, snapshot: Snapshot, differentiable: bool, count: int, seed: int, z: Any) -> Prediction:
        net = self.net
        arguments = self._make_decoder(snapshot, differentiable), net.likelihood, self._describe_targets()
        if z is not None:
            return SampledPrediction(*arguments, self._check_latents(z))
        if not net.latent_dim:
            return SampledPrediction(*arguments, None)
        needs_graph = differentiable and requires_gradient(*self.batch.context)

        def sample_latents(count: int) -> Tensor:
            with torch.set_grad_enabled(needs_graph):
                return snapshot.run(lambda: latents.draw(self.prior, count), needs_graph)

        if is_overridden(net, "prior"):
            with use_seed(seed, net.device):
                seeded_latents = sample_latents(count)
        else:
            with torch.set_grad_enabled(needs_graph):
                seeded_latents = latents.sample_keyed(self.prior, self.task.grid, count, seed)
        return SampledPrediction(*arguments, seeded_latents, sample_latents)

    def _describe_targets(self) -> Targets:
        return Targets(self.task.target_mask, self.net.y_dim, self.one_task)

    def _make_decoder(self, snapshot: Snapshot, differentiable: bool) -> Decoder:
        def decode(points: slice, z: Any) -> Distribution:
            task = self.task._replace(
                x_target=self.task.x_target[:, points], target_mask=self.task.target_mask[:, points]
            )

            def compute_likelihood() -> Distribution:
                return replace(self, task=task, features=self.net.query(self.encoded, task)).likelihood(z)

            likelihood = snapshot.run(compute_likelihood, differentiable)
            return likelihood.expand((1, *likelihood.batch_shape)) if z is None else likelihood

        return decode

    def _check_latents(self, z: Array) -> Tensor:
        """The user's z as `[samples, tasks, 1, ...]`."""
        if not self.net.latent_dim:
            raise ValueError(f"{type(self.net).__name__} has no latent; z expects a network with one")
        samples = as_tensor("z", z)
        shape = (*self.prior.batch_shape, *self.prior.event_shape)
        if samples.shape not in (shape, (*samples.shape[:1], *shape)):
            raise ValueError(f"z has shape {tuple(samples.shape)}; expected {('samples', *shape)}")
        return samples.reshape(-1, *shape).clone()


def requires_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in tree_leaves(values))


def _fill_targets(net: NeuralProcess, batch: Batch) -> tuple[Tensor | None, Tensor]:
    """`y_target` with a placeholder for each missing entry, and the mask of its observed entries."""
    if batch.y_target is None:
        return None, batch.target_mask[..., None].to(net.device)
    targets = batch.to(net.device).targets
    observed = targets.observed
    y = targets.y.where(observed, net.likelihood.placeholder)
    net.likelihood.check(y)
    return y.to(torch.promote_types(y.dtype, net.dtype)), observed
