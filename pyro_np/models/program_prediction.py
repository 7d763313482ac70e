"""A `ProgramNP`'s predictive distribution: the program's own likelihood, mixed over posterior draws."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..batch import Array, Points
from ..likelihoods import Likelihood
from ..programs.batches import TaskGroups
from ..programs.execution import Execution
from ..programs.observations import compute_log_prob_terms
from ..programs.program import Program
from ..programs.sites import get_base_distribution
from ..programs.target import fill_missing
from ..seeding import use_seed
from .prediction import SampledPrediction, Targets

#: Draws of y for each run, where its distribution has no formula for a moment or for its CDF.
NUM_MONTE_CARLO_DRAWS = 256
#: Quantiles are those of this many draws of y, which gives a Gaussian's 5% point to 0.02 standard deviations.
NUM_QUANTILE_DRAWS = 8192
#: Those are drawn for as many targets at once as give this many values.
MAX_QUANTILE_ENTRIES = 2**23


class ProgramLikelihood(Likelihood):
    """Stands in a `ProgramNP` for the likelihood, which is the program's and has no parameters or units of its own."""

    num_params = 0
    rescales = False


class TargetDistribution(dist.TorchDistribution):
    """p(y | latents) at the targets, with batch shape `[samples, tasks, targets, y_dim]`. Each use runs the program.

    If a point's value may depend on the other points' x, the program runs at the context's too.
    """

    arg_constraints = frozendict()
    support = None

    def __init__(self, program: Program, context: Points, x: Tensor, mask: Tensor, position: Tensor) -> None:
        self.position = position
        self.device = x.device
        self.y_dim = program.simulator.y_dim
        self.groups = TaskGroups(program, x, mask)
        if not (program.structure.is_pointwise or self.groups.is_on_design):
            self.groups = TaskGroups(program, torch.cat([x, context.x.to(x)], 1), torch.cat([mask, context.mask], 1))
        super().__init__(torch.Size([len(position), *mask.shape, self.y_dim]), validate_args=False)

    @cached_property
    def mean(self) -> Tensor:
        return self._compute_moment("mean", torch.mean)

    @cached_property
    def variance(self) -> Tensor:
        return self._compute_moment("variance", torch.var)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> Distribution:
        return self if tuple(batch_shape) == self.batch_shape else super().expand(batch_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        count = math.prod(sample_shape)

        def draw(execution: Execution) -> Tensor:
            return (
                self._as_float(execution.sites["y"]["fn"].sample((count,)))
                .reshape(count, -1, self.y_dim)
                .movedim(0, -1)
            )

        return self._map(draw).movedim(-1, 0).reshape(*sample_shape, *self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """The density of dependent outputs is divided equally among them."""

        def compute(execution: Execution) -> Tensor:
            terms = compute_log_prob_terms(execution.sites["y"]).reshape(-1, execution.structure.terms_per_point)
            return (terms * terms.shape[1] / self.y_dim).expand(-1, self.y_dim)

        return self._map(compute, value)

    def cdf(self, value: Tensor) -> Tensor:
        def compute(execution: Execution) -> Tensor:
            site = execution.sites["y"]
            distribution = get_base_distribution(site["fn"])
            try:
                return distribution.cdf(site["value"]).reshape(-1, self.y_dim)
            except NotImplementedError:
                is_below = distribution.sample((NUM_MONTE_CARLO_DRAWS,)) <= site["value"]
                return self._as_float(is_below).mean(0).reshape(-1, self.y_dim)

        is_discrete = self.groups.program.structure.has_discrete_y
        with use_seed(0):
            return self._map(compute, value.floor() if is_discrete else value)

    def _compute_moment(self, name: str, estimate: Callable[[Tensor, int], Tensor]) -> Tensor:
        def compute(execution: Execution) -> Tensor:
            distribution = execution.sites["y"]["fn"]
            try:
                moment = getattr(distribution, name)
            except NotImplementedError:
                moment = estimate(self._as_float(distribution.sample((NUM_MONTE_CARLO_DRAWS,))), 0)
            return moment.reshape(-1, self.y_dim)

        with use_seed(0):
            return self._map(compute)

    def _map(self, function: Callable[[Execution], Tensor], y: Tensor | None = None) -> Tensor:
        num_targets = self.batch_shape[2]
        if y is not None:
            y = y[None] if y.dim() == 3 else y
            y = torch.nn.functional.pad(y, (0, 0, 0, self.groups.num_points - num_targets), value=math.nan)
        return self.groups.map_points(function, self.position, y)[:, :, :num_targets].to(self.device)

    @staticmethod
    def _as_float(values: Tensor) -> Tensor:
        return values.to(torch.promote_types(values.dtype, torch.float32))


class ProgramPrediction(SampledPrediction):
    """Mixed over the first `num_samples` of the posterior draws `position`, `[count, tasks, size]`.

    New functions come from all of them. Quantiles are estimated from seeded draws, since y may have any distribution.
    """

    def __init__(
        self,
        program: Program,
        likelihood: Likelihood,
        context: Points,
        x: Tensor,
        targets: Targets,
        position: Tensor,
        num_samples: int,
    ) -> None:
        def decode(points: slice, position: Tensor) -> Distribution:
            return TargetDistribution(program, context, x[:, points], targets.mask[:, points], position)

        def sample_latents(count: int) -> Tensor:
            return position[torch.randint(len(position), (count,), device="cpu")]

        self._program = program
        super().__init__(decode, likelihood, targets, position[:num_samples], sample_latents)

    def quantile(self, q: float | Sequence[float] | Tensor) -> Tensor:
        levels = torch.as_tensor(q, dtype=torch.float64, device="cpu")
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q is {levels.tolist()}; expected probabilities strictly between 0 and 1")
        ranks = (levels * NUM_QUANTILE_DRAWS).long()

        def compute_quantiles(points: slice) -> Tensor:
            with use_seed(0):
                draws = self._decode(points, self._sample_latents(NUM_QUANTILE_DRAWS)).sample()
            return draws.sort(0).values[ranks.to(draws.device)]

        size = max(1, MAX_QUANTILE_ENTRIES // (NUM_QUANTILE_DRAWS * len(self._mask) * self._y_dim))
        slices = [slice(start, start + size) for start in range(0, max(self._mask.shape[1], 1), size)]
        return self._map_slices(compute_quantiles, slices)

    def _compute_cdf(self, components: Distribution, y: Tensor) -> Tensor:
        return self._average(components.cdf(y))

    def _iterate_log_probs(self, y: Array) -> Iterator[Tensor]:
        values = self._check_values(y)
        fill_missing(self._program, Points(values, values, self._mask & ~values.isnan().all(-1)))  # For its refusals.
        return super()._iterate_log_probs(y)
