"""A neural process as a random function inside a user's Pyro program."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from pyro import poutine
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..batch import Array, Batch, as_tensor
from ..ranges import parse_x_range
lazy from .conditioned import Conditioned

#: How far x may exceed a grid's bounds through float32 rounding, as a fraction of their largest magnitude.
_GRID_TOLERANCE = 2**-22


class Function:
    """One draw of the latents. Called on x `[..., points, x_dim]`, it gives noise-free values `[..., points, y_dim]`.

    The latents' batch shape broadcasts against x's `[..., points]`.
    """

    def __init__(
        self, known: Conditioned, latent: Any, batch_shape: tuple[int, ...], frozen: bool, extrapolate: bool
    ) -> None:
        self._known = known
        self._latent = latent
        self._batch_shape = tuple(batch_shape)
        self._frozen = frozen
        self._extrapolate = extrapolate

    def __call__(self, x: Array) -> Tensor:
        net = self._known.net
        x = as_tensor("x", x).to(net.device)
        x = x[:, None] if x.dim() == 1 and net.x_dim == 1 else x
        shape = self._broadcast_shape(x)
        self._check_range(x.detach())
        latent_shape = (1,) * (len(shape) - len(self._batch_shape)) + self._batch_shape
        if latent_shape[-1] == 1:
            latent_shape = latent_shape[:-1]
        elif self._known.batch.num_tasks == 1:  # Each point has a function of its own.
            x = x[..., None, :]
        else:
            raise ValueError(f"the latents have the batch shape {self._batch_shape}; expected 1 in the points' dim, -1")

        def reshape(values: Tensor) -> Tensor:
            return values.reshape((*latent_shape, *values.shape[len(self._batch_shape) :]))

        scaling = net.scaling
        dtype = torch.promote_types(x.dtype, net.dtype)
        with net.frozen() if self._frozen else nullcontext(), net.evaluating():
            scaled_x = ((x - scaling.x_shift) / scaling.x_scale).to(net.dtype)
            outputs = self._known.compute_outputs(tree_map(reshape, self._latent), latent_shape, scaled_x)
            values = net.likelihood(outputs.to(dtype), scaling.y_shift.to(dtype), scaling.y_scale.to(dtype)).mean
        return values.reshape(*shape, net.y_dim)

    def _broadcast_shape(self, x: Tensor) -> torch.Size:
        x_dim = self._known.net.x_dim
        if x.dim() < 2 or x.shape[-1] != x_dim:
            raise ValueError(f"x has shape {tuple(x.shape)}; expected [..., points, {x_dim}]")
        try:
            return torch.broadcast_shapes(self._batch_shape, x.shape[:-1])
        except RuntimeError as error:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, and the function's latents the batch shape {self._batch_shape}; "
                "expected those to broadcast. Keep plate dim -1 for the points, and give your other plates dim=-2 and "
                "beyond"
            ) from error

    def _check_range(self, x: Tensor) -> None:
        net = self._known.net
        x = x.flatten(0, -2)
        if net.has_grid:
            bounds = self._known.batch.x_target[0]
            low, high = bounds
            tolerance = _GRID_TOLERANCE * bounds.abs().amax(0)
            if ((x < low - tolerance) | (x > high + tolerance)).any():
                raise ValueError(f"x leaves the function's x_range, {bounds.tolist()}; expected a wider one")
        if net.ranges is not None and not self._extrapolate:
            net.ranges.check_noise_free_inputs("x", x, net.supported_extrapolation)


def sample_site(name: str, distribution: dist.TorchDistribution, **options: Any) -> tuple[Tensor, bool]:
    """`pyro.sample`, and whether a handler supplied the value.

    `Predictive(parallel=True)` takes the event dims of given samples for plate dims, and so puts their leading axis
    too far right. That axis is moved back here.
    """
    with poutine.trace() as tracer:
        value = pyro.sample(name, distribution, **options)
    site = tracer.trace.nodes[name]
    sample_counts = [frame.size for frame in site["cond_indep_stack"] if frame.name == "_num_predictive_samples"]
    if site["is_observed"] and value.dim() > distribution.event_dim and sample_counts == [len(value)]:
        value = value[:, *[None] * (len(site["fn"].shape()) - value.dim())]
    return value, site["is_observed"]


def is_registered(net: nn.Module) -> bool:
    """Whether the user has put the network's weights into Pyro's store, as `pyro.module` does."""
    registered = pyro.get_param_store()._param_to_name
    return any(parameter in registered for parameter in net.parameters())


def make_grid_bounds_batch(context: Batch, x_range: ArrayLike | None) -> Batch:
    """The context, with the two corners of `x_range` as its targets."""
    if x_range is None:
        raise ValueError("x_range is None; a convolutional network's function expects (low, high) for its grid")
    corners = context.x_context.new_tensor(parse_x_range(x_range, context.x_dim).T).expand(len(context), -1, -1)
    return context.with_targets_of(Batch(*context.context[:2], corners))


def decode_by_slice(
    decode: Callable[[Tensor, Tensor], Tensor], z: Tensor, latent_shape: tuple[int, ...], x: Tensor, num_tasks: int
) -> Tensor:
    """`decode(z [samples, tasks, 1, ...], x [tasks, points, x_dim])`, once for each distinct slice of x."""
    batch_shape = torch.broadcast_shapes(latent_shape, x.shape[:-2])
    event_shape = z.shape[len(latent_shape) :]
    if num_tasks > 1:  # The last batch axis is the tasks', which `decode` takes together.
        slice_shape = x.shape[:-3]
        sample_shape = batch_shape[:-1]
        x = x.expand(*slice_shape, num_tasks, -1, -1)
    else:
        slice_shape = x.shape[:-2]
        sample_shape = batch_shape
    x_slices = x.reshape(-1, num_tasks, *x.shape[-2:])
    slice_index = torch.arange(len(x_slices)).view(slice_shape).expand(sample_shape).flatten()
    z = z.expand(*batch_shape, *event_shape).reshape(-1, num_tasks, 1, *event_shape)
    outputs = torch.cat([decode(z[slice_index == index], x_slice) for index, x_slice in enumerate(x_slices)])
    return outputs[slice_index.argsort(stable=True).argsort()]


class SingleTaskDistribution(dist.TorchDistribution):
    """A distribution with batch shape `[1, 1]`, without those axes."""

    arg_constraints = frozendict()  # type: ignore[assignment]

    def __init__(self, base: dist.TorchDistribution) -> None:
        self.base = base
        self.has_rsample = base.has_rsample
        super().__init__(torch.Size(), base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base.support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.sample(sample_shape).reshape(self.shape(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.rsample(sample_shape).reshape(self.shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        shape = value.shape[: value.dim() - self.event_dim]
        return self.base.log_prob(value.reshape(*shape, 1, 1, *self.event_shape)).reshape(shape)
