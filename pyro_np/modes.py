"""Execution modes that a caller sets around a network. None of them changes the distribution of a result."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_map

#: Observed sites to evaluate without an autograd graph, because their densities serve only as importance weights.
no_grad_sites: ContextVar[frozenset[str]] = ContextVar("no_grad_sites", default=frozenset())
#: Whether networks skip registering their parameters in Pyro's parameter store.
parameters_hidden = ContextVar("parameters_hidden", default=False)
#: Whether the caller has validated the batch. Checks of its values, which make a GPU synchronize, are then skipped.
batch_validated = ContextVar("batch_validated", default=False)
#: The shape of a convolutional network's grid, if the caller has computed it. Any shape that covers the points will do.
grid_shape: ContextVar[tuple[int, ...]] = ContextVar("grid_shape", default=())


@contextmanager
def exit_inference_mode(values: Any = ()) -> Iterator[Any]:
    """Leave `torch.inference_mode`, for code that calls autograd itself. The grad mode is unchanged.

    Yields the pytree `values` with its inference tensors cloned, since autograd cannot save those for backward.
    """
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield tree_map(_clone_inference_tensors, values)


def _clone_inference_tensors(value: object) -> object:
    """Clone an inference tensor, or copy an object such as a `Batch` with clones of its inference tensors."""
    if isinstance(value, torch.Tensor):
        return value.clone() if value.is_inference() else value
    if isinstance(value, torch.nn.Module):
        return value
    clones = {
        name: attribute.clone()
        for name, attribute in getattr(value, "__dict__", {}).items()
        if isinstance(attribute, torch.Tensor) and attribute.is_inference()
    }
    if not clones:
        return value
    duplicate = copy.copy(value)
    vars(duplicate).update(clones)
    return duplicate
