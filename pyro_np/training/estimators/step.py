"""One gradient step, as two functions of tensors that never read a value on the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyro
import torch
from pyro.infer import ELBO
from torch import Tensor
from torch.distributions import Distribution

from ... import modes
from ...batch import Batch
from ...infer import Exact
from ...infer.objective import Objective
from ...models import NeuralProcess
from ...seeding import GLOBAL_STATE_LOCK
from .. import losses
from ..optimizer import Optimizer


@dataclass(frozen=True)
class StepProgram:
    """What a step differentiates: an objective of a network's model and of a guide."""

    net: NeuralProcess
    guide: Callable | None
    objective: ELBO

    def compute_sums(self, batch: Batch, parameters: list[Tensor]) -> list[Tensor]:
        """The loss, the number of scored points and each parameter's gradient, all summed over tasks."""
        loss, gradients = self._compute_gradients(batch, parameters)
        return [loss, self.count_scored_points(batch), *gradients]

    def count_scored_points(self, batch: Batch) -> Tensor:
        return (batch.get_all_points().mask if isinstance(self.objective, Exact) else batch.target_mask).sum()

    def _compute_gradients(self, batch: Batch, parameters: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        net = self.net
        objective = self.objective
        if not losses.has_graph(objective):  # It may call `backward` for each particle, so they share no graph.
            return losses.backpropagate(objective, net.model, self.guide, batch, parameters)
        if isinstance(objective, Objective):  # Ours call `share` themselves.
            return losses.differentiate(objective.differentiable_loss(net.model, self.guide, batch), parameters)
        model, guide = net.share(net.model, self.guide, batch)
        return losses.differentiate(objective.differentiable_loss(model, guide, batch), parameters)


def apply_sums(optimizer: Optimizer, sums: list[Tensor], rate: float | Tensor) -> Tensor:
    """Update the parameters from `StepProgram.compute_sums`. Returns the loss per point, or NaN for a skipped step."""
    loss, point_count, *gradients = sums
    point_count = point_count.clamp(min=1)
    loss = loss / point_count
    is_finite = optimizer.step(loss, list(torch._foreach_div(gradients, point_count)), rate)
    return loss.where(is_finite, torch.nan)


@contextmanager
def skip_validation(grid_shape: tuple[int, ...] = ()) -> Iterator[None]:
    """Turn off our checks of values, and Pyro's and torch's, for a batch that was validated on the host.

    `grid_shape` is that of a convolutional network, which would otherwise be read from the batch's values.
    """
    with GLOBAL_STATE_LOCK, modes.batch_validated.set(True), modes.grid_shape.set(grid_shape):
        # Pyro overwrites this flag with its own, and `torch.compile` turns it off for good.
        torch_validates = Distribution._validate_args
        try:
            with pyro.validation_enabled(False):
                yield
        finally:
            Distribution.set_default_validate_args(torch_validates)
