"""Regression tasks drawn from Gaussian processes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..checks import get_choice
from ..ranges import parse_x_range
from ..seeding import use_cpu
from ..source import TaskSource, sample_sizes, split_points
from .gaussian_process import CORRELATIONS, KERNELS, Covariance, GaussianProcess, Range

_PAPER_SIZES = (3, 46)
_PAPER_MAX_POINTS = 49
_TUTORIAL_CONTEXT_SIZES = (0, 50)
_TUTORIAL_POINTS = 128
#: Sampling factorizes a dense covariance, which at this size takes 512 MiB for each task.
_MAX_CONTEXT = 8192


class GPTasks(TaskSource):
    """Functions from a Gaussian process, with each of `x_dim` inputs uniform on `x_range`.

    "rbf", "matern" and "periodic" are the paper's tasks: 3 to 46 context points, and at least 3 new ones
    up to 49 in all. The "tutorial-" kernels in `KERNELS` have 128 points, 0 to 50 of them context.
    `context` gives another (minimum, maximum), with 3 to 46 new points, up to 8,192. `kernel` may be a function
    from `[tasks, n, x_dim]` and `[tasks, m, x_dim]` to covariances `[tasks, n, m]`; its tasks have noise of 0.02.
    Each batch carries its `process`.

    Args:
        x_range: (low, high), or such a pair for each input.
        x_dim: the number of inputs, if `x_range` is one pair.
        lengthscale: in the units of x. A number, the (low, high) of a log-uniform prior, or such a pair for each input.
            Each input draws its own. Like the next two, it replaces the named kernel's prior.
        amplitude: the function's standard deviation: a number, or the (low, high) of a log-uniform prior.
        noise: the noise's standard deviation as a fraction of the task's amplitude, given in the same way.

    >>> pnp.data.GPTasks("matern", x_dim=2, context=(10, 10)).batch(4).x_context.shape
    torch.Size([4, 10, 2])
    """

    family = "gp"

    @use_cpu()
    def __init__(
        self,
        kernel: str | Covariance = "rbf",
        x_range: Range | Sequence[Range] = (-2.0, 2.0),
        *,
        x_dim: int | None = None,
        context: tuple[int, int] | None = None,
        lengthscale: float | Range | Sequence[Range] | None = None,
        amplitude: float | Range | None = None,
        noise: float | Range | None = None,
    ) -> None:
        self.user_kernel = kernel if callable(kernel) else None
        self.kernel = kernel if isinstance(kernel, str) else getattr(kernel, "__name__", type(kernel).__name__)
        # A user's kernel takes only its noise from "rbf".
        self.kernels = KERNELS["rbf"] if self.user_kernel else get_choice("kernel", self.kernel, KERNELS)
        self.x_range = x_range
        self._x_bounds = parse_x_range(x_range, x_dim)
        self._shares_x_range = np.ndim(x_range) == 1
        self.x_dim = len(self._x_bounds)
        self.context = context
        priors = {"lengthscale": lengthscale, "amplitude": amplitude, "noise": noise}
        #: The bounds of each log-uniform prior that was given: `[x_dim, 2]` for the lengthscale, otherwise `[1, 2]`.
        self._prior_bounds = {
            name: _parse_prior(name, prior, self.x_dim if name == "lengthscale" else 1)
            for name, prior in priors.items()
            if prior is not None
        }
        self.standardized = self._shares_x_range and not self.user_kernel and not self._prior_bounds
        self._check_options()
        self.options = None if self.user_kernel else self._describe_options()
        names = list(CORRELATIONS)
        self._correlation_indices = torch.tensor([names.index(spec.correlation) for spec in self.kernels])
        bounds = [[spec.amplitude, spec.lengthscale, spec.period, (spec.noise, spec.noise)] for spec in self.kernels]
        self._hyperparameter_bounds = torch.tensor(bounds, dtype=torch.float64)

    @property
    def name(self) -> str:
        return f"a GP with the kernel {self.kernel}" if self.user_kernel else f"gp-{self.kernel}"

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> Batch:
        x, white_noise, context_sizes, target_sizes, process = self.sample_white_noise(num_tasks, generator, split)
        return split_points(x, self.correlate_noise(process, x, white_noise), context_sizes, target_sizes, process)

    def sample_white_noise(
        self, num_tasks: int, generator: torch.Generator, split: str
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, GaussianProcess]:
        """All of a batch's random numbers, as the arguments of `split_points` with standard normal noise for y."""
        context_sizes, target_sizes = self._sample_task_sizes(num_tasks, generator, split)
        process = self._sample_process(num_tasks, generator)
        num_points = int((context_sizes + target_sizes).max())
        x = self._sample_inputs(num_tasks, num_points, generator)
        return x, torch.randn(num_tasks, num_points, 1, generator=generator), context_sizes, target_sizes, process

    def correlate_noise(self, process: GaussianProcess, x: Tensor, white_noise: Tensor) -> Tensor:
        """y = L e for the white noise e, where L L^T is the covariance of y at `x`."""
        cholesky_factor, error_codes = torch.linalg.cholesky_ex(process.noisy(x))
        if error_codes.any():
            raise ValueError(
                f"the kernel {self.kernel} gave a matrix with no Cholesky factor; expected a positive definite one"
            )
        return (cholesky_factor @ white_noise.double()).to(x.dtype)

    @property
    def max_points(self) -> int:
        """The most points that a task can have."""
        if self.context is not None:
            return self.context[1] + _PAPER_SIZES[1]
        return _TUTORIAL_POINTS if self.kernel.startswith("tutorial") else _PAPER_MAX_POINTS

    def _sample_task_sizes(self, num_tasks: int, generator: torch.Generator, split: str) -> tuple[Tensor, Tensor]:
        """The number of context points, and of new target points, in each task."""
        if self.context is not None:
            context_sizes = sample_sizes(*self.context, num_tasks, generator, split)
            return context_sizes, sample_sizes(*_PAPER_SIZES, num_tasks, generator, split)
        if self.kernel.startswith("tutorial"):
            context_sizes = sample_sizes(*_TUTORIAL_CONTEXT_SIZES, num_tasks, generator, split)
            return context_sizes, _TUTORIAL_POINTS - context_sizes
        context_sizes = sample_sizes(*_PAPER_SIZES, num_tasks, generator, split)
        max_target_sizes = _PAPER_MAX_POINTS - context_sizes
        return context_sizes, sample_sizes(_PAPER_SIZES[0], max_target_sizes, num_tasks, generator, split)

    def _sample_inputs(self, num_tasks: int, num_points: int, generator: torch.Generator) -> Tensor:
        x = torch.empty(num_tasks, num_points, self.x_dim)
        if self._shares_x_range:
            return x.uniform_(*self._x_bounds[0].tolist(), generator=generator)
        low, high = torch.tensor(self._x_bounds.T, dtype=x.dtype)
        return low.lerp(high, x.uniform_(generator=generator))

    def _sample_process(self, num_tasks: int, generator: torch.Generator) -> GaussianProcess:
        """Draw each task's kernel, and its hyperparameters from their priors."""
        kernel_index = torch.randint(len(self.kernels), (num_tasks,), generator=generator)
        low, high = self._hyperparameter_bounds[kernel_index].unbind(-1)
        hyperparameters = low.lerp(high, torch.rand(low.shape, generator=generator, dtype=low.dtype))
        amplitude, lengthscale, period, noise = hyperparameters.unbind(-1)
        samples = {
            name: _sample_log_uniform(bounds, num_tasks, generator) for name, bounds in self._prior_bounds.items()
        }
        if "lengthscale" in samples:
            lengthscale = samples["lengthscale"].squeeze(1)
        if "amplitude" in samples:
            amplitude = samples["amplitude"][:, 0]
        if "noise" in samples:
            noise = amplitude * samples["noise"][:, 0]
        correlation_index = self._correlation_indices[kernel_index]
        return GaussianProcess(correlation_index, amplitude, lengthscale, period, noise, self.user_kernel)

    def _check_options(self) -> None:
        if self.user_kernel and self._prior_bounds:
            raise ValueError(
                f"{list(self._prior_bounds)} cannot be set for the function {self.kernel}; expected a named kernel"
            )
        context = self.context
        if context is not None and not (np.shape(context) == (2,) and 0 <= context[0] <= context[1] <= _MAX_CONTEXT):
            raise ValueError(f"context is {context!r}; expected (minimum, maximum) from 0 to {_MAX_CONTEXT:,}")
        if self.x_dim > 1 and any(spec.correlation == "periodic" for spec in self.kernels):
            raise ValueError(f"x_dim is {self.x_dim}; the periodic kernel is positive definite only for x_dim=1")

    def _describe_options(self) -> dict[str, object]:
        """The options as JSON. Saved runs compare them, so all but `x_range` are omitted at their defaults."""
        options: dict[str, object] = {"x_range": np.asarray(self.x_range).tolist()}
        if self.x_dim > 1:
            options["x_dim"] = self.x_dim
        if self.context is not None:
            options["context"] = list(self.context)
        for name, bounds in self._prior_bounds.items():
            is_shared = (bounds == bounds[0]).all()
            options[name] = (bounds[0] if is_shared else bounds).tolist()
        return options


def _parse_prior(name: str, prior: float | Range | Sequence[Range], size: int) -> np.ndarray:
    """The bounds `[size, 2]` of a log-uniform prior that is given as a number, one pair, or `size` pairs."""
    bounds = np.array(prior, float)
    if bounds.shape in ((), (2,), (size, 2)):
        bounds = np.broadcast_to(bounds, (size, 2))
        low, high = bounds.T
        if ((low > 0) & (low <= high) & (high < math.inf)).all():
            return bounds
    raise ValueError(f"{name} is {prior!r}; expected a positive number, or finite (low, high) with 0 < low <= high")


def _sample_log_uniform(bounds: np.ndarray, num_tasks: int, generator: torch.Generator) -> Tensor:
    """`[size, 2]` -> `[tasks, size]`."""
    log_low, log_high = torch.tensor(bounds.T).log()
    uniform = torch.rand(num_tasks, len(bounds), generator=generator, dtype=torch.float64)
    return log_low.lerp(log_high, uniform).exp()
