"""One loss and its gradients, from our objectives or from any of Pyro's."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from pyro.infer import ELBO, TraceTailAdaptive_ELBO
from pyro.poutine.runtime import effectful
from torch import Tensor

from ..batch import Batch


def check_objective(objective: ELBO) -> ELBO:
    """The objective as `fit` runs it. A Jit ELBO becomes its plain parent: a trace would fix one batch's shapes."""
    if isinstance(objective, type) or not (
        hasattr(objective, "differentiable_loss") or hasattr(objective, "loss_and_grads")
    ):
        raise ValueError(f"the objective is {objective!r}; expected MLNP, SINP or a Pyro ELBO, as an instance")
    if type(objective).__module__.startswith("pyro.") and type(objective).__name__.startswith("Jit"):
        objective = copy.copy(objective)
        objective.__class__ = type(objective).__mro__[1]
    return objective


def has_graph(objective: ELBO) -> bool:
    """Whether the objective returns its loss with a graph. The others call `backward` themselves."""
    return hasattr(objective, "differentiable_loss") and not isinstance(objective, TraceTailAdaptive_ELBO)


def differentiate(loss: Tensor | float, parameters: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    loss = torch.as_tensor(loss, device=parameters[0].device)
    if not loss.requires_grad:
        return loss, [torch.zeros_like(parameter) for parameter in parameters]
    return loss.detach(), list(torch.autograd.grad(loss, parameters, materialize_grads=True))


def backpropagate(
    objective: ELBO, model: Callable, guide: Callable | None, batch: Batch, parameters: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """What `loss_and_grads` gives, leaving each parameter's `grad` as it was."""

    def model_with_parameter(batch: Batch) -> Any:
        # Some ELBOs skip `backward` unless they see a parameter site. This one stays out of Pyro's store.
        effectful(lambda: parameters[0], type="param")(name="pyro_np.weights")
        return model(batch)

    saved_gradients = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        loss = objective.loss_and_grads(model_with_parameter, guide, batch)
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters
        ]
    finally:
        for parameter, gradient in zip(parameters, saved_gradients, strict=True):
            parameter.grad = gradient
    if isinstance(objective, TraceTailAdaptive_ELBO):  # It has a gradient, and no value.
        loss = 0.0
    return torch.as_tensor(loss[0] if isinstance(loss, tuple) else loss).detach().to(parameters[0]), gradients
