"""Stationary kernels, and the exact posterior predictive distribution of a Gaussian process."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, Normal

from ..batch import Batch, TaskIndex
from ..seeding import use_cpu

type Range = tuple[float, float]
type Covariance = Callable[[Tensor, Tensor], Tensor]


def _compute_rbf(distance: Tensor, lengthscale: Tensor, period: Tensor) -> Tensor:
    """The squared exponential correlation, exp(-d^2 / (2 l^2))."""
    return (-0.5 * (distance / lengthscale) ** 2).exp()


def _compute_matern32(distance: Tensor, lengthscale: Tensor, period: Tensor) -> Tensor:
    """The Matern 3/2 correlation, (1 + r) exp(-r) with r = sqrt(3) d / l."""
    r = math.sqrt(3) * distance / lengthscale
    return (1 + r) * (-r).exp()


def _compute_matern52(distance: Tensor, lengthscale: Tensor, period: Tensor) -> Tensor:
    """The Matern 5/2 correlation, (1 + r + r^2 / 3) exp(-r) with r = sqrt(5) d / l."""
    r = math.sqrt(5) * distance / lengthscale
    return (1 + r + r**2 / 3) * (-r).exp()


def _compute_periodic(distance: Tensor, lengthscale: Tensor, period: Tensor) -> Tensor:
    """The exp-sine-squared correlation, exp(-2 sin^2(pi d / p) / l^2)."""
    return (-2 * ((math.pi / period * distance).sin() / lengthscale) ** 2).exp()


#: Stationary correlation functions of distance, lengthscale and period.
CORRELATIONS: frozendict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = frozendict(
    {"rbf": _compute_rbf, "matern32": _compute_matern32, "matern52": _compute_matern52, "periodic": _compute_periodic}
)


@dataclass(frozen=True)
class Kernel:
    """A name in `CORRELATIONS`, the uniform priors of its hyperparameters, and the noise's standard deviation.

    The defaults are the paper's.
    """

    correlation: str
    amplitude: Range = (0.1, 1.0)
    lengthscale: Range = (0.1, 0.6)
    period: Range = (0.1, 0.5)
    noise: float = 0.02


# The paper's tasks: the inclusive range of the context's size and of the number of new points, and their maximum sum.
# The tutorial's tasks: the inclusive range of the context's size, and the number of points in all.

_UNIT_AMPLITUDE = (1.0, 1.0)
#: The tutorial's noise-free tasks get this much noise, which keeps their covariance positive definite.
_JITTER = 1e-3
_TUTORIAL_RBF = Kernel("rbf", _UNIT_AMPLITUDE, lengthscale=(0.2, 0.2), noise=_JITTER)
_TUTORIAL_PERIODIC = Kernel("periodic", _UNIT_AMPLITUDE, lengthscale=(0.5, 0.5), period=(0.5, 0.5), noise=_JITTER)
_TUTORIAL_NOISY_MATERN = Kernel("matern32", _UNIT_AMPLITUDE, lengthscale=(0.2, 0.2), noise=math.sqrt(0.1))
#: The kernels of each named source. Each task draws one of them uniformly.
KERNELS = frozendict(
    {
        "rbf": (Kernel("rbf"),),
        "matern": (Kernel("matern52"),),
        "periodic": (Kernel("periodic"),),
        "tutorial-rbf": (_TUTORIAL_RBF,),
        "tutorial-periodic": (_TUTORIAL_PERIODIC,),
        "tutorial-noisy-matern": (_TUTORIAL_NOISY_MATERN,),
        "tutorial-variable-length": (Kernel("matern32", _UNIT_AMPLITUDE, lengthscale=(0.01, 0.3), noise=_JITTER),),
        "tutorial-mixture": (_TUTORIAL_RBF, _TUTORIAL_PERIODIC, _TUTORIAL_NOISY_MATERN),
    }
)


@dataclass(frozen=True)
class GaussianProcess:
    """A zero-mean GP for each task. `correlation_index` indexes `CORRELATIONS`.

    Every tensor is `[tasks]`. `lengthscale` may also be `[tasks, x_dim]`: automatic relevance determination (ARD).
    """

    correlation_index: Tensor
    amplitude: Tensor
    lengthscale: Tensor
    period: Tensor
    noise: Tensor
    #: A user's covariance function, which replaces every field but `noise`.
    kernel: Covariance | None = None

    def __getitem__(self, tasks: TaskIndex) -> GaussianProcess:
        selected: dict = {name: value[tasks] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **selected)

    def covariance(self, x1: Tensor, x2: Tensor) -> Tensor:
        """`[tasks, n, x_dim]`, `[tasks, m, x_dim]` -> `[tasks, n, m]`, in float64 and without the noise."""
        x1 = x1.double()
        x2 = x2.double()
        if self.kernel is not None:
            return _evaluate_user_kernel(self.kernel, x1, x2)
        if self.lengthscale.dim() == 1:
            lengthscale = self.lengthscale[:, None, None]
        else:  # Each input is measured in its own lengthscale.
            x1 = x1 / self.lengthscale[:, None]
            x2 = x2 / self.lengthscale[:, None]
            lengthscale = x1.new_ones(())
        is_1d = x1.shape[2] == 1
        distance = (x1 - x2.mT).abs() if is_1d else (x1[:, :, None] - x2[:, None]).norm(dim=-1)
        period = self.period[:, None, None]
        functions = list(CORRELATIONS.values())
        terms = []
        for index in self.correlation_index.unique().tolist():
            is_selected = self.correlation_index[:, None, None] == index
            terms.append(is_selected * functions[index](distance, lengthscale, period))
        return self.amplitude[:, None, None] ** 2 * sum(terms[1:], terms[0])

    def noisy(self, x: Tensor) -> Tensor:
        """The covariance of y at `x`, K + noise^2 I: `[tasks, points, points]`."""
        return self.covariance(x, x) + self.noise[:, None, None] ** 2 * torch.eye(x.shape[1], device=x.device)

    @use_cpu()
    def marginals(self, batch: Batch) -> Normal:
        """The exact posterior predictive marginal of each target: `[tasks, points, 1]`."""
        batch = batch.to("cpu")
        mean, whitened_cross_covariance = self._condition(batch)
        if self.kernel is None:
            prior_variance = self.amplitude[:, None] ** 2
        else:  # Only the diagonal is needed, so each target is passed as a task of one point.
            single_points = batch.x_target.flatten(0, 1)[:, None]
            prior_variance = self.covariance(single_points, single_points).view(batch.x_target.shape[:2])
        variance = prior_variance + self.noise[:, None] ** 2 - whitened_cross_covariance.square().sum(1)
        return Normal(mean, variance.sqrt()[..., None])

    @use_cpu()
    def log_prob(self, batch: Batch) -> Tensor:
        """The exact joint posterior predictive log density of the targets: `[tasks]`."""
        batch = batch.to("cpu")
        x, y, mask = batch.targets
        mean, whitened_cross_covariance = self._condition(batch)
        covariance = self.noisy(x) - whitened_cross_covariance.mT @ whitened_cross_covariance
        joint = MultivariateNormal(torch.zeros(mask.shape).double(), scale_tril=_factorize_masked(covariance, mask))
        residuals = (y - mean)[..., 0] * mask
        # Each masked point added the log density of a standard normal at zero.
        masked_log_prob = -(~mask).sum(1) * math.log(2 * math.pi) / 2
        return joint.log_prob(residuals) - masked_log_prob

    def _condition(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """GP regression: the posterior mean at the targets, and V = L^-1 K_ct, where L L^T = K_cc + noise^2 I.

        The posterior covariance is K_tt - V^T V. The cost is cubic in the size of the context.
        """
        x, y, mask = batch.context
        cross_covariance = self.covariance(x, batch.x_target) * mask[..., None]
        cholesky_factor = _factorize_masked(self.noisy(x), mask)
        whitened = torch.linalg.solve_triangular(cholesky_factor, torch.cat([y, cross_covariance], -1), upper=False)
        whitened_y = whitened[..., :1]
        whitened_cross_covariance = whitened[..., 1:]
        return whitened_cross_covariance.mT @ whitened_y, whitened_cross_covariance


def _evaluate_user_kernel(kernel: Covariance, x1: Tensor, x2: Tensor) -> Tensor:
    covariance = torch.as_tensor(kernel(x1, x2))
    expected_shape = (*x1.shape[:2], x2.shape[1])
    if covariance.shape != expected_shape or not covariance.isfinite().all():
        raise ValueError(
            f"the kernel gave shape {tuple(covariance.shape)} for inputs {tuple(x1.shape)} and {tuple(x2.shape)}; "
            f"expected finite covariances {expected_shape}"
        )
    return covariance.double()


def _factorize_masked(covariance: Tensor, mask: Tensor) -> Tensor:
    """The Cholesky factor of `covariance`, with masked points replaced by independent standard normals."""
    pair_mask = mask[:, None] & mask[..., None]
    return torch.linalg.cholesky(covariance.where(pair_mask, torch.eye(mask.shape[1])))
