"""What specifies a mixture of regressions: a feature map and an observation model."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..likelihoods import Likelihood, LocationScale, TransformedNormal
from .predictor import LinearPredictor

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


class FeatureMap(Protocol):
    """What the solver needs of a `pyro_np.bases.Basis`, which documents these members."""

    num_features: int

    @property
    def num_perturbations(self) -> int: ...
    def count_active_features(self, x: Tensor) -> int: ...
    def evaluate(self, x: Tensor, task_index: Tensor, u: Tensor, num_features: int) -> LinearPredictor: ...


class Problems(NamedTuple):
    """A flat list of regressions. Each has a value of u (or a component's index) and the index of its task."""

    u: Tensor
    task_index: Tensor
    #: Under contamination: the factor on the noise scale, and the index of the set of outliers.
    noise_factor: Tensor | None = None
    outlier_set: Tensor | None = None

    @classmethod
    def from_grid(cls, u: Tensor) -> Problems:
        """Every node of every task, task by task, from u `[tasks, nodes, ...]`."""
        num_tasks, num_nodes = u.shape[:2]
        return cls(u.flatten(0, 1), torch.arange(num_tasks, device=u.device).repeat_interleave(num_nodes))

    def select(self, indices: Tensor | slice) -> Problems:
        optional_fields = (None if values is None else values[indices] for values in self[2:])
        return Problems(self.u[indices], self.task_index[indices], *optional_fields)

    def split(self, size: int) -> list[Problems]:
        if len(self.u) <= size:
            return [self]
        return [self.select(slice(start, start + size)) for start in range(0, len(self.u), size)]


class PseudoObservations(NamedTuple):
    """Gaussian factors in g = features z, proportional to exp(-(precision_root (g - value))^2 / 2)."""

    precision_root: Tensor
    value: Tensor

    def make_rows(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened regression's design matrix `[problems, rows, F]` and residual `[problems, rows, 1]`."""
        design = features * self.precision_root.to(features.dtype)[..., None]
        residual = self.precision_root * self.value
        return design.double().flatten(1, 2), residual.flatten(1)[..., None]


@dataclass(frozen=True)
class ObservationModel:
    """A likelihood, with the shift and scale `[y_dim]` that take its outputs to the units of y."""

    likelihood: Likelihood
    y_shift: Tensor
    y_scale: Tensor

    @property
    def is_conjugate(self) -> bool:
        """Whether y, or a fixed transform of it, is Gaussian about f."""
        return self.likelihood.gaussian

    @property
    def gaussian_likelihood(self) -> TransformedNormal:
        assert isinstance(self.likelihood, TransformedNormal)
        return self.likelihood

    def make_distribution(self, outputs: Tensor, dtype: torch.dtype = torch.float64) -> Distribution:
        """p(y | f), from `LinearPredictor.get_outputs`."""
        return self.likelihood(outputs.to(dtype), self.y_shift.to(dtype), self.y_scale.to(dtype))

    def compute_noise_scale(self, predictor: LinearPredictor) -> Tensor:
        """Of a `LocationScale` likelihood, in the units of f."""
        assert isinstance(self.likelihood, LocationScale)
        return self.likelihood.compute_scale(predictor.get_outputs().double())

    def make_marginal(self, predictor: LinearPredictor, dtype: torch.dtype = torch.float64) -> Distribution:
        """p(y) at each entry with z integrated out, for a conjugate likelihood."""
        scale = self.compute_noise_scale(predictor).hypot(predictor.features.norm(dim=-1))
        arguments = predictor.mean, scale, self.y_shift, self.y_scale
        return self.gaussian_likelihood.make_gaussian(*(values.to(dtype) for values in arguments))

    def convert_observations(
        self, predictor: LinearPredictor, y: Tensor, observed: Tensor
    ) -> tuple[PseudoObservations, Tensor]:
        """A conjugate likelihood as Gaussian factors, and the log of each one's normalizing constant."""
        standardized, log_jacobian = self.standardize(y)
        precision_root = 1 / self.compute_noise_scale(predictor)
        log_normalizer = precision_root.log() + log_jacobian - HALF_LOG_TWO_PI
        factors = PseudoObservations(precision_root * observed, standardized - predictor.mean)
        return factors, log_normalizer.where(observed, 0)

    def standardize(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """A continuous y in the units of f, and the log of that map's derivative."""
        if self.is_conjugate:
            return self.gaussian_likelihood.standardize(y, self.y_shift, self.y_scale)
        return (y - self.y_shift) / self.y_scale, -self.y_scale.log()

    def replace_noise_scale(self, predictor: LinearPredictor, scale: Tensor, mask: Tensor) -> LinearPredictor:
        """`predictor` with this noise scale, in the units of f, wherever `mask` is true."""
        assert isinstance(self.likelihood, LocationScale)
        parameter = self.likelihood.invert_scale(scale).where(mask, predictor.likelihood_parameters[..., 0])
        return replace(predictor, likelihood_parameters=parameter[..., None])

    def adapt(self, predictor: LinearPredictor, noise_factor: Tensor | None = None) -> LinearPredictor:
        """Keep the parameters that this likelihood reads, scale each problem's noise, and add any residual variance."""
        parameters = predictor.likelihood_parameters[..., : self.likelihood.num_params - 1]
        adapted = LinearPredictor(predictor.mean, predictor.features, parameters)
        if not isinstance(self.likelihood, LocationScale):
            return adapted
        if noise_factor is not None:
            factor = noise_factor[:, None, None]
            adapted = self.replace_noise_scale(adapted, self.compute_noise_scale(adapted) * factor, factor != 1)
        if predictor.residual_variance is None:
            return adapted
        outputs = self.likelihood.add_variance(adapted.get_outputs(), predictor.residual_variance)
        return replace(adapted, likelihood_parameters=outputs[..., 1:])


@dataclass(frozen=True)
class LinearGaussianModel:
    """y ~ observation(mean(x, u) + features(x, u) z), with z ~ N(0, I)."""

    basis: FeatureMap
    observation: ObservationModel

    def compute_predictor(self, x: Tensor, problems: Problems, num_features: int) -> LinearPredictor:
        """Each problem's f at its task's x `[tasks, points, x_dim]`, in z's first `num_features` coordinates."""
        tasks, task_index = problems.task_index.unique(return_inverse=True)
        predictor = self.basis.evaluate(x[tasks], task_index, problems.u, num_features)
        return self.observation.adapt(predictor, problems.noise_factor)
