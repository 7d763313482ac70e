"""Autograd utilities: finding the leaves of a graph, and giving each group of parameters a loss of its own."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node


def find_leaf_parameters(*outputs: Tensor, stop: Iterable[Tensor] = ()) -> list[Tensor]:
    """The leaf tensors that `outputs` depend on, by depth-first search of the graph, without passing through `stop`."""
    visited: set[Node | None] = {tensor.grad_fn for tensor in stop}
    stack: list[Node | None] = [output.grad_fn for output in outputs]
    leaves = []
    while stack:
        node = stack.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        if hasattr(node, "variable"):  # An AccumulateGrad node.
            leaves.append(node.variable)
        stack.extend(input_node for input_node, _ in node.next_functions)
    return leaves


def route_gradients(*groups: tuple[Tensor, list[Tensor]]) -> Tensor:
    """A zero-valued surrogate. For each `(loss, parameters)`, its gradient in `parameters` is that of `loss` alone."""
    all_parameters: list[Tensor] = []
    gradients: list[Tensor] = []
    for loss, parameters in groups:
        if parameters and loss.requires_grad:
            all_parameters += parameters
            gradients += torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    first_loss, _ = groups[0]
    return _PrecomputedGradients.apply(first_loss.detach(), gradients, *all_parameters)


class _PrecomputedGradients(torch.autograd.Function):
    """Zero with the shape and dtype of `prototype`, whose gradients with respect to `parameters` are `gradients`."""

    @staticmethod
    def forward(ctx: Any, prototype: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros_like(prototype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * grad_output for gradient in ctx.gradients)
