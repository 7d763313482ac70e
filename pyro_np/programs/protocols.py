"""What this package needs of the networks, which lie in a higher layer."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from ..batch import Array, Batch, Points
from .program import Program
from .sites import Site


class PositionDistribution(Protocol):
    """A distribution over a `Program`'s positions, for each of some tasks: values are `[count, tasks, size]`."""

    def sample(self, count: int) -> Tensor: ...
    def log_prob(self, position: Tensor) -> Tensor: ...


@runtime_checkable
class ProgramNetwork(Protocol):
    """A `ProgramNP`."""

    program: Program

    @property
    def dtype(self) -> torch.dtype: ...
    def check_program(self, program: Program) -> None: ...
    def check_shapes(self, batch: Batch) -> None: ...
    def guide(self, batch: Batch) -> None: ...
    def record_sleep(self, sizes: tuple[int, int], signature: float) -> None: ...
    def build_amortized_posterior(self, points: Points) -> PositionDistribution: ...
    def estimate_log_evidence(self, batch: Batch) -> Tensor: ...


class SiteDistribution(Protocol):
    """The posterior of a `LinearNP`'s unconstrained sites."""

    def sample(self, count: int) -> tuple[Tensor, Tensor]: ...
    def log_prob(self, values: Tensor, entries: Tensor) -> Tensor: ...


class PredictiveDistribution(Protocol):
    def log_prob(self, y: Array) -> Tensor: ...


@runtime_checkable
class HasSitePosterior(Protocol):
    """A `LinearNP` given a context."""

    def site_posterior(self, *, extrapolate: bool = False) -> SiteDistribution: ...


class ConditionedSiteNetwork(Protocol):
    def draws(self, n: int, seed: int = 0, *, extrapolate: bool = False) -> dict[str, Tensor]: ...
    def predict_targets(self) -> PredictiveDistribution: ...


@runtime_checkable
class SiteNetwork(Protocol):
    """A `LinearNP`, which learns the sites in `infer` beside the curves."""

    @property
    def inferred(self) -> Sequence[Site]: ...
    @property
    def needs_initialization(self) -> bool: ...
    def check_shapes(self, batch: Batch) -> None: ...
    def condition(self, x: Array, y: Array, /, *, context_mask: Array | None = None) -> ConditionedSiteNetwork: ...
    def prepare(self, batch: Batch) -> ConditionedSiteNetwork: ...
