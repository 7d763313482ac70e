"""Tasks from any Pyro program."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..batch import Array, Batch
from ..checks import check_minimum
from ..seeding import derive_seed, use_cpu
from ..source import Network, TaskSource, sample_sizes, split_points
from . import diagnostics
from .cache import load_or_simulate
from .designs import Design, FixedDesign, Range, SampledDesign, UniformDesign
from .importance import ProgramImportance
from .program import Program
from .protocols import ProgramNetwork, SiteNetwork
from .simulations import Simulations
from .simulator import Run, Simulator, is_deterministic, is_factor, seed_all_generators
from .sites import Site, get_transformed_bounds

type Sizes = int | tuple[int, int]

DEFAULT_MAX_POINTS = 50
#: Runs whose values identify the program in a cache.
NUM_FINGERPRINT_RUNS = 4
#: A deterministic site is taken to keep its sign if it does so in this many runs.
NUM_SIGN_RUNS = 1000
#: y has heavy tails if its standard deviation is this many times its median absolute deviation. A Gaussian's is 1.5.
HEAVY_TAIL_RATIO = 15


class ProgramTasks(TaskSource):
    """Tasks from `program(x)`, which draws one task's y, `[points, y_dim]` or `[points]`, at x `[points, x_dim]`.

    The program is written for one task. By default x is uniform on `x_range` and sorted by its first input. The global
    generators of torch, NumPy and Python are seeded for it, and restored. A simulation that is not finite is dropped
    and counted in `num_dropped`; more than about a tenth of such are refused.

    Args:
        x_range: (low, high), or such a pair for each input.
        infer: the sites whose posterior is wanted. For a `ProgramNP` the default is all of them.
        x: in place of `x_range`, a fixed design `[points, x_dim]`, or a function of a `torch.Generator` that draws one.
        x_dim: the number of inputs, if `x_range` is one pair.
        points: how many a task has, or (fewest, most). Of a fixed design, they are a random subset.
        context: how many of them are its context. By default from none to all but one.
        keep: for a slow program, run it for this many training tasks, and train on random points of those.
        cache: a file in which those tasks are kept for later runs.

    >>> def line(x):
    ...     return pyro.sample("slope", pyro.distributions.Normal(0.0, 1.0)) * x
    >>> pnp.data.ProgramTasks(line, infer="slope").batch(4).sites.shape
    torch.Size([4, 1])
    """

    @use_cpu()
    def __init__(
        self,
        program: Callable[[Tensor], Any],
        x_range: Range = (-2.0, 2.0),
        infer: str | Sequence[str] = (),
        *,
        x: Array | Callable[[torch.Generator], Array] | None = None,
        x_dim: int | None = None,
        points: Sizes | None = None,
        context: Sizes | None = None,
        keep: int | None = None,
        cache: str | Path | None = None,
    ) -> None:
        self.infer = list(dict.fromkeys([infer] if isinstance(infer, str) else infer))
        self.family = "inference" if self.infer else "other"
        self.simulator = Simulator(program, self.infer)
        self.x_range = x_range
        with seed_all_generators(0):
            self.design = _build_design(x, x_range, x_dim)
        self.x_dim = self.design.x_dim

        context_sizes = _as_sizes("context", context or 0, 0)
        default_points = (context_sizes[0] + 2, max(DEFAULT_MAX_POINTS, context_sizes[1] + 1))
        self.points = _as_sizes("points", (self.design.sizes or default_points) if points is None else points, 1)
        _check_points(self.design, self.points)
        self.context = (0, self.points[1] - 1) if context is None else context_sizes
        if self.context[0] >= self.points[0] or self.context[1] >= self.points[1]:
            raise ValueError(f"context is {context} and points {points}; expected a point beyond the context")
        #: The sizes of the data sets that a `ProgramNP` is trained on.
        self.data_sizes = self.points
        if points is None and self.design.sizes is None:
            self.data_sizes = (max(1, self.context[0]), self.points[1])

        if keep is not None or cache is not None:
            check_minimum(1, keep=keep)  # type: ignore[arg-type]
        self.keep = None if keep is None else int(keep)
        self.cache = None if cache is None else Path(cache)
        with seed_all_generators(0):
            self._trials = self.simulator.run_many(4, lambda index: self.design.sample(self.points[index % 2]), "trial")
        self._sites, self._site_obstacle = self._describe_sites()

    @property
    def name(self) -> str:
        return f"the program {self.simulator.name}"

    @property
    def num_dropped(self) -> int:
        """How many simulations were dropped so far because they were not finite."""
        return self.simulator.num_dropped

    @cached_property
    def program(self) -> Program:
        """The program as functions of many values of its latents at once."""
        return Program(self.simulator, self.design, self.points)

    @cached_property
    def sites(self) -> list[Site]:
        """The sites in `infer` as a `LinearNP` learns them, which must be continuous with a fixed support."""
        if self._site_obstacle is not None:
            raise ValueError(f"{self._site_obstacle}. A LinearNP cannot infer it, and a ProgramNP can")
        return [self._add_bounds(site) for site in self._sites]

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> Batch:
        total = sample_sizes(*self.points, num_tasks, generator, split)
        context = sample_sizes(self.context[0], (total - 1).clamp(max=self.context[1]), num_tasks, generator, split)
        seed = derive_seed(split, int(torch.randint(2**62, (), generator=generator)))
        if self.keep and split == "train":
            index = torch.randint(self.keep, (num_tasks,), generator=generator)
            x, y, sites = (self._kept[name][index] for name in ("x", "y", "sites"))
        else:
            x, y, sites = self.simulate(num_tasks, seed, split, int(total.max()))
        is_padding = y.isnan().all(-1)
        if isinstance(self.design, SampledDesign):
            total = (~is_padding).sum(1)
            context = context.minimum(total - 1)
        if self.design.allows_shuffling:
            order = (torch.rand(x.shape[:2], generator=generator) + is_padding).argsort(1)[..., None]
            x = x.take_along_dim(order, 1)
            y = y.take_along_dim(order, 1)
        batch = split_points(x, y, context, total - context)
        batch.sites = sites if self._sites else None
        return batch

    @use_cpu()
    def simulate(self, count: int, seed: int, label: str, x: int | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x, y and the unconstrained `sites` of `count` tasks, run one by one at this x or at this many random points.

        Tasks with fewer points than others are padded with a y of NaN.
        """
        with seed_all_generators(seed):
            designs = [x if isinstance(x, Tensor) else self.design.sample(x) for _ in range(count)]
            runs = self.simulator.run_many(count, designs.__getitem__, f"seed {seed}'s {label}")
        columns = [torch.empty(count, 0)]
        for site in self._sites:
            values = torch.stack([torch.as_tensor(self._get_site(run, site.name)["value"]) for run in runs])
            columns.append(site.to_unconstrained(values.cpu()))
        outputs = [run.y for run in runs]
        if len({len(y) for y in outputs}) > 1:
            outputs = list(pad_sequence([y.double() for y in outputs], batch_first=True, padding_value=torch.nan))
        return pad_sequence(designs, batch_first=True), torch.stack(outputs), torch.cat(columns, dim=1)

    def prepare_for_training(self, net: Network) -> TaskSource:
        if isinstance(net, ProgramNetwork):
            net.check_program(self.program)
            return self.get_simulations(kept=True)
        for name, site in self._trials[0].sites.items():
            if is_factor(site):
                raise ValueError(
                    f"{self.name} weights its runs at the site {name!r}, which simulation ignores; "
                    f"{type(net).__name__} expects no factor, observed or scaled site. A ProgramNP applies them"
                )
        if self.infer and not isinstance(net, SiteNetwork):
            raise ValueError(f"{type(net).__name__} cannot infer {self.infer}; infer expects a LinearNP or a ProgramNP")
        if self.infer and not net.needs_initialization:
            diagnostics.check_sites(self.sites, net)
        return self

    def select_outcome(self) -> str:
        """The outcome type for a `LinearNP`: "positive", an asinh scale, if a few tasks would set the scale of y."""
        y = self.get_training_rows()[1].double()
        distances = (y - y.nanmedian(0).values).abs()
        typical = distances.where(distances > 0, torch.nan).nanmedian(0).values
        stddev = distances.square().nanmean(0).sqrt()
        return "positive" if (stddev > HEAVY_TAIL_RATIO * typical).any() else "real"

    def get_simulations(self, kept: bool = False) -> Simulations:
        """The tasks as a `ProgramNP` reads them. With `kept`, training reads the `keep` tasks, which are made now."""
        simulations = Simulations(self.program, self.data_sizes)
        if kept and self.keep:
            simulations.keep(self.keep, self.cache, self._compute_fingerprint, self._sites)
        return simulations

    def get_identity(self) -> dict[str, Any]:
        return {"options": None, "sites": [list(site.without_bounds()) for site in self.sites], "keep": self.keep}

    # Checks

    def calibration(
        self, net: SiteNetwork | ProgramNetwork, num_tasks: int = 300, draws: int = 199, seed: int = 0
    ) -> diagnostics.Ranks:
        """Simulation-based calibration: each true site's rank among the network's amortized draws, on test tasks."""
        return diagnostics.compute_ranks(self, net, num_tasks, draws, seed)

    def surprise(
        self, net: SiteNetwork | ProgramNetwork, x: Array, y: Array, num_tasks: int = 300, seed: int = 0
    ) -> diagnostics.Surprise:
        """A prior predictive check: how one context's density under `net` ranks among simulations at the same x."""
        return diagnostics.compute_surprise(self, net, x, y, num_tasks, seed)

    def importance(
        self, net: SiteNetwork | ProgramNetwork, x: Array, y: Array, num_samples: int = 1000, seed: int = 0
    ) -> ProgramImportance:
        """Weigh the network's draws by the program's own density, given that its site "y" took these values.

        Sites that the network does not infer come from their prior. `get_ESS()` says how close the network was, and
        `resample(n)` gives corrected draws `[n, ...]`.
        """
        if not isinstance(net, ProgramNetwork):
            diagnostics.check_sites(self.sites, net)
        return ProgramImportance(self.program, net, num_samples, seed).run(x, y)

    def _get_site(self, run: Run, name: str) -> dict[str, Any]:
        if name not in run.sites:
            raise ValueError(f"{self.name} has no site {name!r}; expected to infer some of {list(run.sites)}")
        return run.sites[name]

    def _describe_sites(self) -> tuple[list[Site], str | None]:
        """The sites in `infer`, or none and the reason why a `LinearNP` cannot infer them."""
        sites = []
        for name in self.infer:
            messages = [run.sites[name] for run in self._trials if name in run.sites]
            if not messages:  # It may lie in a rare branch. The longer analysis finds it, or refuses the name.
                _ = self.program
            if len(messages) < len(self._trials):
                return [], f"some runs of {self.name} have no site {name!r}"
            try:
                described = [Site.from_value(name, torch.as_tensor(m["value"]), m["fn"].support) for m in messages]
            except ValueError as error:
                return [], str(error)
            if any(site != described[0] for site in described):
                return [], f"the shape or support of {name!r} differs between tasks of {self.name}"
            sites.append(described[0])
        return sites, None

    def _add_bounds(self, site: Site) -> Site:
        """The site with the range of its values, where that is narrower than the support which it declares."""
        messages = [run.sites[site.name] for run in self._trials]
        if is_deterministic(messages[0]):
            values = self._sign_trials[site.name]
            return site.with_bounds(0.0 if (values >= 0).all() else None, 0.0 if (values <= 0).all() else None)
        bounds = [get_transformed_bounds(message["fn"]) for message in messages]
        ranges = {(pair[0].min().item(), pair[1].max().item()) for pair in bounds if pair is not None}
        if len(ranges) != 1:
            return site
        return site.with_bounds(*(bound if abs(bound) < torch.inf else None for bound in ranges.pop()))

    @cached_property
    def _sign_trials(self) -> dict[str, Tensor]:
        """Values of the inferred sites in many runs: the kept ones, if the program is slow."""
        columns = self._kept["sites"] if self.keep else self.simulate(NUM_SIGN_RUNS, 0, "trial", self.points[0])[2]
        parts = columns.split([site.size for site in self._sites], dim=1)
        return {site.name: part for site, part in zip(self._sites, parts, strict=True)}

    def _compute_fingerprint(self) -> Tensor:
        simulated = self.simulate(NUM_FINGERPRINT_RUNS, 0, "trial", self.points[1])
        digest = hashlib.sha256(b"".join(values.numpy().tobytes() for values in simulated)).digest()
        return torch.tensor([self.keep, *digest[:16]])

    @cached_property
    def _kept(self) -> dict[str, Tensor]:
        def simulate_kept() -> dict[str, Tensor]:
            assert self.keep is not None
            x, y, sites = self.simulate(self.keep, derive_seed("kept"), "kept", self.points[1])
            return {"x": x, "y": y, "sites": sites}

        if self.cache is None:
            return simulate_kept()
        return load_or_simulate(self.cache, self._compute_fingerprint(), simulate_kept, f"{self.keep} of {self.name}")


def _build_design(x: Array | Callable[[torch.Generator], Array] | None, x_range: Range, x_dim: int | None) -> Design:
    if x is None:
        return UniformDesign(x_range, x_dim)
    design = SampledDesign(x) if callable(x) else FixedDesign(x)
    if x_dim not in (None, design.x_dim):
        raise ValueError(f"x_dim is {x_dim}; expected the {design.x_dim} inputs of x")
    return design


def _check_points(design: Design, points: tuple[int, int]) -> None:
    if design.sizes is None or points == design.sizes:
        return
    if not isinstance(design, FixedDesign) or not design.allows_shuffling or points[1] > design.sizes[1]:
        raise ValueError(
            f"points is {points} and x has {design.sizes[1]} rows; "
            "expected fewer points only of a fixed design with distinct rows"
        )


def _as_sizes(name: str, sizes: Sizes, minimum: int) -> tuple[int, int]:
    bounds = (sizes, sizes) if isinstance(sizes, Integral) else sizes
    if not isinstance(bounds, Sequence | np.ndarray) or len(bounds) != 2:
        raise ValueError(f"{name} is {sizes!r}; expected a whole number, or (fewest, most)")
    low, high = bounds
    check_minimum(minimum, **{name: low})
    check_minimum(low, **{name: high})
    return int(low), int(high)
