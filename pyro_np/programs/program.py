"""A user's program as functions of many positions at once: simulation, prior, density and the values of its sites."""

import enum
import math
import random
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..batch import Points
from ..seeding import use_cpu
from .designs import Design, FixedDesign
from .execution import Execution, StructureError
from .simulator import Simulator, seed_all_generators
from .structure import analyze_program
from .vectorization import (
    LargestTensorMeter,
    VmapCompatibility,
    are_close,
    concatenate,
    isolate_program,
    map_by_loop,
    map_by_vmap,
)

#: A run that raises one of these, as at an overflow or a singular matrix, has zero density.
NUMERICAL_ERRORS = (ArithmeticError, ValueError, RuntimeError)
#: Runs on which vmap must match the loop.
NUM_COMPARED_RUNS = 6


class Strategy(enum.Enum):
    """How a program is run on many positions."""

    VMAP = "vmap"
    #: vmap within each value of the discrete latents, on which the program may then branch.
    VMAP_BY_CATEGORY = "vmap by category"
    LOOP = "loop"


class LogDensities(NamedTuple):
    """Each latent's log prior `[count, latents]`, and the log-likelihood `[count]`. Zero density is -inf, never NaN."""

    log_priors: Tensor
    log_likelihood: Tensor

    @property
    def log_prior(self) -> Tensor:
        return self.log_priors.sum(-1)

    @property
    def log_joint(self) -> Tensor:
        return self.log_prior + self.log_likelihood


class Program:
    """Positions are `[count, size]`, as `Structure` defines them, and x is `[count, points, x_dim]`. All is on the CPU.

    Simulation and densities are each run by `torch.func.vmap` if that has matched the plain loop, and else by the loop.
    """

    @use_cpu()
    def __init__(self, simulator: Simulator, design: Design, sizes: tuple[int, int]) -> None:
        self.simulator = simulator
        self.design = design
        self.sizes = sizes
        self.structure = analyze_program(simulator, design, sizes)
        self._chunk_sizes: dict[int, int] = {}

    @property
    def name(self) -> str:
        return f"the program {self.simulator.name}"

    def find_params(self) -> dict[str, Tensor]:
        """The unconstrained values of the program's `pyro.param` sites, created if Pyro's store lacks them."""
        store = pyro.get_param_store()
        if not all(name in store for name in self.structure.params):
            with seed_all_generators(0):
                self.simulate(self.get_trial_x(0).expand(NUM_COMPARED_RUNS, -1, -1), Strategy.LOOP)
        return {name: store._params[name] for name in self.structure.params if name in store}

    def check_density(self, purpose: str) -> None:
        if not self.structure.has_density:
            raise ValueError(
                f"{self.name} has no density, since {self.structure.density_obstacle}; {purpose} expects one"
            )

    def check_no_factors(self, purpose: str) -> None:
        if self.structure.factors:
            raise ValueError(
                f"{self.name} weights its runs at the site {self.structure.factors[0]!r}, which simulation ignores; "
                f"{purpose} expects no factor, observed or scaled site"
            )

    def simulate(self, x: Tensor, strategy: Strategy | None = None) -> tuple[Tensor, Tensor]:
        """Positions from the prior, and their y `[count, points, y_dim]`. A run that fails gives NaN."""
        position, given = self._draw_categories(torch.zeros(len(x), self.structure.size, dtype=torch.float64), ())

        def simulate_one(continuous: Tensor, discrete: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            execution = Execution(self.structure, continuous, discrete, given).run(self.simulator, x)
            y = self.simulator.as_output(execution.returned, x, "a simulated task")
            return execution.get_position(), y if y.is_floating_point() else y.to(torch.get_default_dtype())

        return self._map(simulate_one, position, [x], strategy or self.simulation_strategy)

    def sample_prior(self, x: Tensor, position: Tensor | None = None, given: Collection[str] = ()) -> Tensor:
        """Positions from the prior, in which the latents in `given` keep their columns of `position`."""
        if position is None:
            position = torch.zeros(len(x), self.structure.size, dtype=torch.float64)
        position, given = self._draw_categories(position, given)
        names = self.structure.by_name

        def sample_one(continuous: Tensor, discrete: Tensor, x: Tensor) -> Tensor:
            return Execution(self.structure, continuous, discrete, given).run(self.simulator, x, names).get_position()

        return self._map(sample_one, position, [x], self.density_strategy)

    def compute_log_densities(
        self, position: Tensor, x: Tensor, y: Tensor, observed: Tensor | None = None, strategy: Strategy | None = None
    ) -> LogDensities:
        """At data y `[count, points, y_dim]`, of which only the entries in `observed` count if it is given."""
        assert self.structure.example_y is not None

        def compute(execution: Execution, *masks: Tensor) -> tuple[Tensor, Tensor]:
            return execution.compute_log_priors(), execution.compute_log_likelihood(*masks or [None])

        masks = [] if observed is None else [observed]
        log_densities = self.apply(compute, position, x, y, masks, strategy=strategy)
        return LogDensities(*(values.where(values.isfinite(), -math.inf) for values in log_densities))

    def compute_values(self, position: Tensor, x: Tensor, names: Collection[str] | None = None) -> dict[str, Tensor]:
        """Sites `[count, ...]`, by default the reported ones, each in its support. One that a branch skips is NaN."""
        values = {}
        computed = {}
        names = self.structure.reported if names is None else names
        for name in names:
            latent = self.structure.by_name.get(name)
            if latent is None or latent.is_optional or not (latent.is_fixed or latent.site is None):
                computed[name] = self.structure.available[name]
            elif latent.site is None:
                values[name] = latent.to_value(position[:, latent.columns])
            else:
                values[name] = latent.site.to_constrained(position[:, latent.columns])[0].to(latent.dtype)

        def read_sites(execution: Execution) -> dict[str, Tensor]:
            sites = execution.sites
            dtypes = {name: torch.promote_types(example.dtype, torch.float32) for name, example in computed.items()}
            return {
                name: sites[name]["value"].to(dtype) if name in sites else torch.full(computed[name].shape, math.nan)
                for name, dtype in dtypes.items()
            }

        if computed:
            values |= self.apply(read_sites, position, x, until=computed)
        return {name: values[name] for name in names}

    def apply[T](
        self,
        function: Callable[..., T],
        position: Tensor,
        x: Tensor,
        y: Tensor | None = None,
        arguments: Sequence[Tensor] = (),
        *,
        until: Collection[str] | None = None,
        strategy: Strategy | None = None,
    ) -> T:
        """Stack `function(execution, *arguments)` over runs at the positions, in which the site "y" takes `y`."""
        given = self.structure.by_name

        def run_one(continuous: Tensor, discrete: Tensor, x: Tensor, *rest: Tensor) -> T:
            value = None if y is None else rest[-1].to(self.structure.example_y.dtype)  # type: ignore[union-attr]
            execution = Execution(self.structure, continuous, discrete, given, value).run(self.simulator, x, until)
            return function(execution, *rest[: len(arguments)])

        rest = [*arguments] if y is None else [*arguments, y]
        return self._map(run_one, position, [x, *rest], strategy or self.density_strategy)

    def arrange(self, points: Points) -> tuple[Points, Tensor]:
        """A batch's points as the program takes them, and each one's new index. A fixed design gets all of its rows."""
        points = points.to(torch.device("cpu"))
        if isinstance(self.design, FixedDesign):
            placed = self.design.place(points)
            if placed is not None and (self.structure.terms_per_point or placed[0].mask.all()):
                return placed
        return self.design.arrange(points)

    def is_on_design(self, points: Points) -> bool:
        """Whether arranged points have all rows of the fixed design."""
        design = self.design
        return (
            isinstance(design, FixedDesign)
            and points.x.shape[1:] == design.x.shape
            and bool((points.x == design.x).all())
        )

    # Choosing between vmap and the loop

    @cached_property
    def simulation_strategy(self) -> Strategy:
        """vmap must repeat the loop's draws from the same torch seed, and use no other generator."""

        def matches(strategy: Strategy) -> bool:
            num_finite = 0
            for seed in range(NUM_COMPARED_RUNS):
                x = self.get_trial_x(seed)[None]
                with seed_all_generators(seed, other_seed=0):
                    states = _get_other_generator_states()
                    actual = self.simulate(x, strategy)
                    if _get_other_generator_states() != states:
                        return False
                with seed_all_generators(seed, other_seed=1), VmapCompatibility():
                    expected = self.simulate(x, Strategy.LOOP)
                if not are_close(actual, expected):
                    return False
                num_finite += bool(actual[1].isfinite().all())
            return num_finite > 0

        return self._select_strategy(matches)

    @cached_property
    def density_strategy(self) -> Strategy:
        if not self.structure.has_density:
            return self.simulation_strategy
        x = self.get_trial_x(0).expand(NUM_COMPARED_RUNS, -1, -1)
        with seed_all_generators(0):
            position, y = self.simulate(x, Strategy.LOOP)
            expected = self.compute_log_densities(position, x, y, None, Strategy.LOOP)
            return self._select_strategy(
                lambda strategy: are_close(self.compute_log_densities(position, x, y, None, strategy), expected)
            )

    @cached_property
    def is_differentiable(self) -> bool:
        """Whether vmap gives finite gradients of the density. They only speed up moves, which stay exact without."""
        if self.density_strategy is Strategy.LOOP or self.structure.discrete:
            return False
        x = self.get_trial_x(0).expand(NUM_COMPARED_RUNS, -1, -1)
        with seed_all_generators(0), torch.inference_mode(False), torch.enable_grad():
            position, y = (values.detach() for values in self.simulate(x))
            try:
                log_likelihood = self.compute_log_densities(position.requires_grad_(), x, y).log_likelihood
                (gradient,) = torch.autograd.grad(log_likelihood.sum(), position)
            except NUMERICAL_ERRORS:
                return False
        return bool(gradient.isfinite().all(1).any())

    def _select_strategy(self, matches: Callable[[Strategy], bool]) -> Strategy:
        self._is_comparing = True
        try:
            for strategy in [Strategy.VMAP, Strategy.VMAP_BY_CATEGORY][: 1 + bool(self.structure.discrete)]:
                with suppress(ValueError):
                    if matches(strategy):
                        return strategy
        finally:
            self._is_comparing = False
        return Strategy.LOOP

    #: While strategies are compared, a failure of vmap is raised. Later, the loop takes over that one call.
    _is_comparing = False

    def get_trial_x(self, seed: int) -> Tensor:
        with seed_all_generators(seed):
            return self.design.sample(self.sizes[1])

    # Running

    def _draw_categories(self, position: Tensor, given: Collection[str]) -> tuple[Tensor, set[str]]:
        """Draw the discrete latents whose prior is fixed before the program runs, so that it may branch on them."""
        position = position.clone()
        drawn = [latent for latent in self.structure.discrete if latent.is_fixed and latent.name not in given]
        for latent in drawn:
            prior = torch.distributions.Categorical(logits=latent.logits, validate_args=False)
            position[:, latent.columns] = prior.sample((len(position),)).to(position)
        return position, {*given, *(latent.name for latent in drawn)}

    @use_cpu()
    def _map[T](
        self,
        function: Callable[..., T],
        position: Tensor,
        arguments: list[Tensor],
        strategy: Strategy,
    ) -> T:
        """`function(continuous, discrete, x, ...)` over the leading axis of the position and the arguments."""
        position = position.cpu().double() if torch.is_grad_enabled() else position.detach().cpu().double()
        size = self.structure.continuous_size
        arguments = [position[:, :size], position[:, size:].detach().long(), *arguments]
        try:
            with isolate_program():
                if strategy is not Strategy.LOOP:
                    try:
                        return self._map_by_vmap(function, arguments, strategy)
                    except NUMERICAL_ERRORS:
                        if self._is_comparing:
                            raise
                return map_by_loop(function, arguments, NUMERICAL_ERRORS)
        except StructureError as error:
            raise ValueError(f"{self.name} cannot run at {arguments[2].shape[1]} points: {error}") from error
        except Exception as error:
            raise self.simulator.explain_error(error, f"x of shape {tuple(arguments[2].shape[1:])}") from error

    def _map_by_vmap[T](self, function: Callable[..., T], arguments: list[Tensor], strategy: Strategy) -> T:
        chunk_size = self._get_chunk_size(arguments[2][0])
        if strategy is Strategy.VMAP:
            return map_by_vmap(function, arguments, chunk_size)
        categories, group_index = arguments[1].unique(dim=0, return_inverse=True)
        results = []
        for index, category in enumerate(categories):
            (rows,) = (group_index == index).nonzero(as_tuple=True)
            group = [values[rows] if values.stride(0) else values[: len(rows)] for values in arguments]
            group[1] = category.expand(len(rows) + 1, -1)[1:]  # Expanded, so unbatched, even for a single row.
            results.append(map_by_vmap(function, group, chunk_size))
        original_order = group_index.argsort(stable=True).argsort()
        return tree_map(lambda values: values[original_order], concatenate(results))

    def _get_chunk_size(self, x: Tensor) -> int:
        if len(x) not in self._chunk_sizes:
            x = x.clone()
            with seed_all_generators(0), LargestTensorMeter() as meter, suppress(Exception):
                self.simulator.program(x)
            self._chunk_sizes[len(x)] = meter.get_chunk_size()
        return self._chunk_sizes[len(x)]


def _get_other_generator_states() -> tuple:
    _, key, index, *_ = np.random.get_state()
    return key.tobytes(), index, random.getstate()  # type: ignore[union-attr]
