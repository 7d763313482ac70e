"""A module's parameters: registration in Pyro's parameter store, freezing, change detection and snapshots."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import pyro
import torch
from torch import Tensor, nn

from .. import modes
from ..seeding import GLOBAL_STATE_LOCK

#: Modules whose output depends on `training`.
_MODE_DEPENDENT_MODULES = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)
#: The live module that holds each name in Pyro's parameter store.
_modules_by_name: WeakValueDictionary[str, nn.Module] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Version:
    """A fingerprint of a module's state, for cache invalidation.

    `metadata` has the training flags, and each tensor's identity, version counter, dtype and device. Fused optimizers
    and writes through `.data` do not increment that counter, so the tensors' `norms` are compared too.
    """

    metadata: list[object]
    norms: Sequence[Tensor]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Version):
            return NotImplemented
        return self.metadata == other.metadata and all(map(torch.equal, self.norms, other.norms, strict=True))


class RegisteredModule(nn.Module):
    """A module that stock `SVI` can train alongside other instances of its class.

    Pyro's parameter store keeps the first tensor registered under a name and silently ignores later ones. So each live
    module has a unique name, and evicts the stale entries that an earlier module left under that name.
    """

    def register(self) -> None:
        """Declare each trainable parameter as a `pyro.param` site of the running program."""
        if modes.parameters_hidden.get():
            return
        module_name = self._reserve_store_name()
        store = pyro.get_param_store()
        for parameter_name, parameter in self.named_parameters():
            site_name = pyro.params.param_with_module_name(module_name, parameter_name)
            if site_name in store and store._params[site_name] is not parameter:
                del store[site_name]
            if parameter.requires_grad:
                pyro.param(site_name, parameter)

    def _reserve_store_name(self) -> str:
        """This module's name in the store. The first call reserves the lowest free one of "NP_1", "NP_2" and so on."""
        for name, module in _modules_by_name.items():
            if module is self:
                return name
        candidates = (f"{type(self).__name__}_{number}" for number in count(1))
        name = next(candidate for candidate in candidates if candidate not in _modules_by_name)
        _modules_by_name[name] = self
        return name

    @property
    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Inside this block the parameters are constants, to Pyro and to autograd."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        try:
            for parameter in trainable:
                parameter.requires_grad_(False)
            with modes.parameters_hidden.set(True):
                yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_(True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside this block the module is in evaluation mode, in case a subclass uses dropout."""
        with GLOBAL_STATE_LOCK:
            training = [module for module in self.modules() if module.training]
            try:
                for module in training:
                    vars(module)["training"] = False
                yield
            finally:
                for module in training:
                    vars(module)["training"] = True

    @torch.no_grad()
    def version(self) -> Version:
        """A fingerprint that changes with training, casting, moving, or the mode of dropout and normalization."""
        tensors: list[Tensor] = []
        metadata: list[object] = []
        for module in self.modules():
            state = (*module._parameters.values(), *module._buffers.values())
            tensors += [tensor for tensor in state if tensor is not None]
            if isinstance(module, _MODE_DEPENDENT_MODULES):
                metadata.append(module.training)
        for tensor in tensors:
            counter = None if tensor.is_inference() else tensor._version  # Inference tensors have no counter.
            metadata.append((id(tensor), counter, tensor.dtype, tensor.device))
        norms = torch._foreach_norm([tensor for tensor in tensors if tensor.is_floating_point()])
        return Version(metadata, norms)

    def __getstate__(self) -> dict[str, Any]:
        for parameter in self.parameters():
            # Pyro's weak reference cannot be pickled. `pyro.param` sets it again.
            vars(parameter).pop("unconstrained", None)
        return super().__getstate__()


class Snapshot(nn.Module):
    """A detached copy of a network's parameters and buffers, so that later training does not change a lazy result."""

    def __init__(self, net: RegisteredModule) -> None:
        super().__init__()
        self.net = net
        with net.evaluating():
            self.version = net.version()
            state = (*self.named_parameters(), *self.named_buffers())
            self.copies = {name: tensor.detach().clone() for name, tensor in state}

    def forward[T](self, function: Callable[[], T]) -> T:
        return function()

    def run[T](self, function: Callable[[], T], differentiable: bool) -> T:
        """Call `function` with the copies swapped into the network, in evaluation mode.

        With `differentiable`, gradients reach its inputs and not the parameters. Otherwise the swap is skipped while
        the network is unchanged.
        """
        with torch.set_grad_enabled(differentiable), self.net.evaluating():
            if differentiable or self.net.version() != self.version:
                return torch.func.functional_call(self, self.copies, function)
            return function()
