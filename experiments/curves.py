"""Non-Gaussian function families and observations, with the task sizes of the SI-NP paper."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import pyro_np as pnp
from pyro_np.source import sample_sizes, split_points

#: The paper's tasks have at least this many context points and targets each, and at most `_MAX_POINTS` in total.
_MIN_POINTS = 3
_MAX_POINTS = 49
_NOISE_SCALE = 0.02
_NUM_PARAMETERS = 3


class ParametricTasks(pnp.data.TaskSource):
    """y = `function(x, u)` plus Gaussian noise, for x on [-2, 2] and three uniform parameters `u` for each task."""

    standardized = True

    def __init__(self, name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._name = name
        self.function = function

    @property
    def name(self) -> str:
        return self._name

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> pnp.Batch:
        num_context = sample_sizes(_MIN_POINTS, _MAX_POINTS - _MIN_POINTS, num_tasks, generator, split)
        num_targets = sample_sizes(_MIN_POINTS, _MAX_POINTS - num_context, num_tasks, generator, split)
        num_points = int((num_context + num_targets).max())
        x = 4 * torch.rand(num_tasks, num_points, 1, generator=generator) - 2
        parameters = torch.rand(_NUM_PARAMETERS, num_tasks, 1, 1, generator=generator)
        y = self.function(x, parameters) + _NOISE_SCALE * torch.randn(x.shape, generator=generator)
        return split_points(x, y, num_context, num_targets)


class DiscreteGPTasks(pnp.data.GPTasks):
    """RBF functions f observed as "poisson" counts with rate exp(1 + f), or as "bernoulli" labels with logit 3 f."""

    def __init__(self, likelihood_name: str) -> None:
        super().__init__()
        self.likelihood_name = likelihood_name
        self.standardized = False

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> pnp.Batch:
        latent = super().sample(num_tasks, generator, split)
        y_context = self._sample_observations(latent.y_context, generator)
        y_target = self._sample_observations(latent.targets.y, generator)
        return pnp.Batch(
            latent.x_context, y_context, latent.x_target, y_target, latent.context_mask, latent.target_mask
        )

    def _sample_observations(self, f: Tensor, generator: torch.Generator) -> Tensor:
        if self.likelihood_name == "poisson":
            return torch.poisson((1 + f).exp(), generator)
        return (3 * f).sigmoid().bernoulli(generator=generator)


def compute_step(x: Tensor, u: Tensor) -> Tensor:
    """One jump, at a position in [-2, 2] and between two levels in [-1, 1]."""
    position = 4 * u[0] - 2
    return torch.where(x < position, 2 * u[1] - 1, 2 * u[2] - 1)


def compute_logistic(x: Tensor, u: Tensor) -> Tensor:
    """Logistic growth with a height in [0.5, 1.5], a rate in [1, 6] and a midpoint in [-1, 1]."""
    height = 0.5 + u[0]
    rate = 1 + 5 * u[1]
    return height * (rate * (x - 2 * u[2] + 1)).sigmoid()


def compute_sawtooth(x: Tensor, u: Tensor) -> Tensor:
    """A sawtooth wave with a frequency in [1, 2], and a random direction and phase."""
    frequency = 1 + u[0]
    direction = (u[1] - 0.5).sign()
    return (frequency * x * direction + u[2]) % 1


_FUNCTIONS = {"steps": compute_step, "logistic": compute_logistic, "sawtooth": compute_sawtooth}
SOURCES: frozendict[str, Callable[[], pnp.data.TaskSource]] = frozendict(
    {
        **{kernel: partial(pnp.data.GPTasks, kernel) for kernel in ("rbf", "matern", "periodic")},
        **{name: partial(ParametricTasks, name, function) for name, function in _FUNCTIONS.items()},
        **{f"rbf-{x_dim}d": partial(pnp.data.GPTasks, x_dim=x_dim) for x_dim in (2, 5)},
    }
)
