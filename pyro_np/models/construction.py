"""Detecting whether anything has trained a module since its construction."""

import math
from typing import Any

import torch
from torch import nn

from ..configuration import ConfiguredModule

#: Casting to float32 and back moves no checksum by this relative amount, and any training step does.
_CHECKSUM_TOLERANCE = 1e-10


class TrackedModule(ConfiguredModule):
    """A module that keeps a checksum of each initial parameter."""

    _initial_checksums: dict[str, float]

    @property
    def trained(self) -> bool:
        """Whether a weight has changed since construction, by `fit`, by `SVI` or in any other way."""
        current = self._compute_checksums()
        initial = self._initial_checksums
        common_names = current.keys() & initial.keys()  # A parametrization renames a weight, and trains nothing.
        if not common_names:
            return True
        return any(not math.isclose(current[name], initial[name], rel_tol=_CHECKSUM_TOLERANCE) for name in common_names)

    def mark_untrained(self) -> None:
        """Take the current weights as the initial ones, after an initialization of your own."""
        self._initial_checksums = self._compute_checksums()

    def _finish_construction(self) -> None:
        self.mark_untrained()

    def _compute_checksums(self) -> dict[str, float]:
        return {
            name: parameter.detach().float().cpu().double().square().sum().item()
            for name, parameter in self.named_parameters()
            if not (parameter.is_meta or nn.parameter.is_lazy(parameter))
        }

    # A state dict carries the checksums, so that a copy of an untrained network's weights is untrained too.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if hasattr(state, "_metadata"):
            state._metadata[kwargs.get("prefix", "")[:-1]].update(self._get_state_metadata())
        return state

    def _get_state_metadata(self) -> dict[str, Any]:
        return {"first_weights": self._initial_checksums}

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:  # type: ignore[override]
        self._initial_checksums = metadata.get("first_weights", self._initial_checksums)
        super()._load_from_state_dict(state, prefix, metadata, *args)


def unwrap_compiled[T](module: T) -> T:
    """The module inside `torch.compile`'s wrapper, which compiles only `forward`."""
    return getattr(module, "_orig_mod", module) if isinstance(module, torch.nn.Module) else module
