"""Running a function of one task on many, by `torch.func.vmap` or by a loop."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self

import pyro
import torch
from pyro import poutine
from pyro.poutine import runtime
from torch import Tensor
from torch.distributions import dirichlet
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ..seeding import GLOBAL_STATE_LOCK

#: vmap runs on chunks whose largest intermediate tensor has about this many entries, which bounds the memory.
CHUNK_ENTRIES = 2**21
#: A chunk has at least this many runs where that is under 16 times the above, to share Python's overhead.
MIN_CHUNK_SIZE = 256
MAX_CHUNK_ENTRIES = 2**25

_IN_PLACE_SAMPLERS = frozenset(
    getattr(Tensor, name)
    for name in ("normal_", "uniform_", "cauchy_", "exponential_", "log_normal_", "geometric_", "bernoulli_", "random_")
)


class VmapCompatibility(TorchFunctionMode):
    """Rewrites the calls of `torch.distributions` that vmap refuses, or that would fail a whole batch for one run."""

    def __enter__(self) -> Self:
        # Beta and Dirichlet sample through an autograd function that vmap refuses, and that no mode sees.
        self._dirichlet_function = dirichlet._Dirichlet
        dirichlet._Dirichlet = SimpleNamespace(apply=torch._sample_dirichlet)  # type: ignore[misc, assignment]
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        dirichlet._Dirichlet = self._dirichlet_function  # type: ignore[misc]
        super().__exit__(*exception)

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _IN_PLACE_SAMPLERS:
            # A tensor that is the same in every run cannot take different draws in place, so fill a batched one. The
            # original becomes NaN, so that a caller that reads it in place of the result fails the comparison.
            original = args[0]
            batched = torch.rand(original.shape, device=original.device).to(original.dtype)
            if original.is_floating_point():
                original.fill_(torch.nan)
            return func(batched, *args[1:], **kwargs)
        if func is torch.linalg.cholesky:
            factor, status = torch.linalg.cholesky_ex(*args, **kwargs)
            return factor.where((status == 0)[..., None, None], torch.nan)
        return func(*args, **kwargs)


class LargestTensorMeter(TorchFunctionMode):
    """Records the number of entries of the largest tensor that is computed inside it."""

    max_entries = 1

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result._base is None:
            self.max_entries = max(self.max_entries, result.numel())
        return result

    def get_chunk_size(self) -> int:
        return max(1, CHUNK_ENTRIES // self.max_entries, min(MIN_CHUNK_SIZE, MAX_CHUNK_ENTRIES // self.max_entries))


@contextmanager
def isolate_program() -> Iterator[None]:
    """Run a program as if nothing enclosed it, without validation, which vmap cannot run.

    Outer handlers see only its `pyro.param` sites, and its plates may take the dimensions and names of outer ones.
    """
    allocator = runtime._DIM_ALLOCATOR
    with GLOBAL_STATE_LOCK:
        outer_plates = allocator._stack
        torch_validates = torch.distributions.Distribution._validate_args
        allocator._stack = []
        try:
            with (
                pyro.validation_enabled(False),
                poutine.block(hide_fn=lambda message: message["type"] != "param"),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over that one operator.
                warnings.filterwarnings("ignore", "An output with one or more elements")  # Inside vmap's own rules.
                yield
        finally:
            allocator._stack = outer_plates
            torch.distributions.Distribution.set_default_validate_args(torch_validates)


def map_by_vmap[T](function: Callable[..., T], arguments: Sequence[Tensor], chunk_size: int) -> T:
    """`function` over the leading axis of the arguments. One that is expanded along that axis is not batched."""
    in_dims = tuple(None if index and not argument.stride(0) else 0 for index, argument in enumerate(arguments))

    def run_compatibly(*values: Tensor) -> T:
        with VmapCompatibility():
            return function(*values)

    mapped = torch.func.vmap(run_compatibly, in_dims, randomness="different")
    results = []
    for chunk in zip(*(argument.split(chunk_size) for argument in arguments), strict=True):
        results.append(mapped(*(part if dim == 0 else part[0] for part, dim in zip(chunk, in_dims, strict=True))))
    return concatenate(results)


def map_by_loop[T](function: Callable[..., T], arguments: Sequence[Tensor], tolerated: tuple[type, ...]) -> T:
    """The same by a loop. A run that raises one of `tolerated` gives NaN, unless every run does."""
    results: list[Any] = []
    for values in zip(*arguments, strict=True):
        try:
            results.append(function(*values))
        except tolerated as error:  # type: ignore[misc]
            results.append(error)
    template = next((result for result in results if not isinstance(result, Exception)), None)
    if template is None:
        raise results[0]
    failure = tree_map(lambda values: torch.full_like(values, torch.nan if values.is_floating_point() else 0), template)
    results = [failure if isinstance(result, Exception) else result for result in results]
    return tree_map(lambda *columns: torch.stack(columns), *results)


def concatenate[T](results: Sequence[T]) -> T:
    return results[0] if len(results) == 1 else tree_map(lambda *columns: torch.cat(columns), *results)


def are_close(first: Any, second: Any) -> bool:
    """Whether two results agree up to float32's rounding, which differs between batched and single operators."""
    pairs = zip(tree_leaves(first), tree_leaves(second), strict=True)
    return all(
        left.shape == right.shape and torch.allclose(left.double(), right.double(), 1e-3, 1e-3, equal_nan=True)
        for left, right in pairs
    )
