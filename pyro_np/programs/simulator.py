"""Running a user's Pyro program for one task: seeded, apart from their state, and with errors that name it."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..batch import as_tensor
from ..seeding import use_seed

#: One sample site of a Pyro trace.
type Message = dict[str, Any]

#: Simulations that are not finite are dropped, up to this many plus this fraction of those that were asked for.
MAX_DROPPED_COUNT = 8
MAX_DROPPED_FRACTION = 0.1
#: An error message shows the values of sites with at most this many entries.
MAX_SHOWN_ENTRIES = 4


class NonFiniteSimulation(ValueError):
    """A run gave NaN or infinity, or built a distribution with invalid parameters."""


class Run(NamedTuple):
    """x `[points, x_dim]`, the returned y `[points, y_dim]`, the sample sites in order, and the params' names."""

    x: Tensor
    y: Tensor
    sites: dict[str, Message]
    params: list[str]


@contextmanager
def seed_all_generators(seed: int, other_seed: int | None = None) -> Iterator[None]:
    """Seed torch's global generator, and by `other_seed` if given NumPy's and Python's. Block outer handlers."""
    with use_seed(seed), torch.no_grad(), poutine.block():
        numpy_state = np.random.get_state()
        python_state = random.getstate()
        np.random.seed(seed if other_seed is None else other_seed)
        random.seed(seed if other_seed is None else other_seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def is_deterministic(site: Message) -> bool:
    return bool(site["infer"].get("_deterministic"))


def is_latent(site: Message) -> bool:
    return not site["is_observed"] and site["name"] != "y"


def is_factor(site: Message) -> bool:
    """Whether the site changes the program's density in a way that simulation ignores."""
    if is_deterministic(site):
        return False
    return site["is_observed"] or not (isinstance(site["scale"], int | float) and site["scale"] == 1)


class Simulator:
    """A program, and the names of the sites to infer, which must be finite like its y."""

    def __init__(self, program: Callable[[Tensor], Any], infer: Sequence[str]) -> None:
        if not callable(program):
            raise ValueError(f"the program is {program!r}; expected a function from x to y")
        self.program = program
        self.infer = infer
        self.name: str = getattr(program, "__name__", type(program).__name__)
        #: Set by the first run.
        self.y_dim = 0
        self.num_dropped = 0

    def run(self, x: Tensor, label: str) -> Run:
        """One run. `label` names it in an error."""
        try:
            nodes = poutine.trace(self.program).get_trace(x.clone()).nodes
        except Exception as error:
            raise self.explain_error(error, label) from error
        y = self.as_output(nodes["_RETURN"]["value"], x, label)
        sites = {name: site for name, site in nodes.items() if site["type"] == "sample" and not site_is_subsample(site)}
        values = {name: torch.as_tensor(site["value"]) for name, site in sites.items()}
        checked = {"y": y} | {name: values[name] for name in self.infer if name in values}
        for name, value in checked.items():
            if not value.isfinite().all():
                shown = {key: entry.tolist() for key, entry in values.items() if entry.numel() <= MAX_SHOWN_ENTRIES}
                raise NonFiniteSimulation(
                    f"the program {self.name}, on {label}, gave a {name} that is not finite, from {shown}; "
                    "expected finite values"
                )
        return Run(x, y, sites, [name for name, site in nodes.items() if site["type"] == "param"])

    def run_many(self, count: int, get_x: Callable[[int], Tensor], label: str) -> list[Run]:
        """`count` finite runs, at `get_x(index)`. One that is not finite is dropped and repeated."""
        runs: list[Run] = []
        num_dropped = 0
        while len(runs) < count:
            try:
                runs.append(self.run(get_x(len(runs)), f"{label} task {len(runs)}"))
            except NonFiniteSimulation as error:
                num_dropped += 1
                self.check_dropped(num_dropped, count, error)
        self.count_dropped(num_dropped)
        return runs

    def as_output(self, returned: Any, x: Tensor, label: str) -> Tensor:
        """What the program returned, as `[points, y_dim]`."""
        subject = f"the program {self.name}, on {label},"
        y = as_tensor(f"what {subject} returned", returned).cpu()
        y = y[:, None] if y.dim() == 1 else y
        if y.dim() != 2 or len(y) != len(x) or y.shape[1] != (self.y_dim or y.shape[1]):
            raise ValueError(
                f"{subject} returned shape {tuple(np.shape(returned))} for x of shape {tuple(x.shape)}; "
                f"expected [{len(x)}, {self.y_dim or 'y_dim'}], or [{len(x)}] for one output"
            )
        self.y_dim = y.shape[1]
        return y

    def explain_error(self, error: Exception, label: str) -> ValueError:
        cause = error.__cause__ or error  # Pyro wraps some errors in a table of shapes.
        is_invalid_parameter = isinstance(cause, ValueError) and str(cause).startswith("Expected parameter")
        error_class = NonFiniteSimulation if is_invalid_parameter else ValueError
        return error_class(f"the program {self.name} failed on {label}: {type(cause).__name__}: {cause}")

    def check_dropped(self, num_dropped: int, count: int, example: object) -> None:
        if num_dropped > MAX_DROPPED_COUNT + MAX_DROPPED_FRACTION * count:
            raise ValueError(f"{num_dropped} simulations were not finite, too many to drop among {count}: {example}")

    def count_dropped(self, num_dropped: int) -> None:
        if num_dropped and not self.num_dropped:
            message = (
                f"the program {self.name} gave a simulation that is not finite. ProgramTasks.num_dropped counts them"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.num_dropped += num_dropped
