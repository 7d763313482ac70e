"""The linear predictor of a generalized linear model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .regression import RegressionPosterior


@dataclass(frozen=True)
class LinearPredictor:
    """f = mean + features z at some points, for z ~ N(0, I), in the network's units."""

    #: `[problems, points, y_dim]`.
    mean: Tensor
    #: `[problems, points, y_dim, num_features]`.
    features: Tensor
    #: The likelihood's inputs after f, such as the noise scale before its softplus: `[problems, points, y_dim, count]`.
    likelihood_parameters: Tensor
    #: The variance of f that the features omit, `[problems, points, y_dim]`. It is added to that of the noise.
    residual_variance: Tensor | None = None

    @classmethod
    def concatenate(cls, parts: Sequence[LinearPredictor], dim: int) -> LinearPredictor:
        """Along the problems (`dim` 0) or the points (`dim` 1)."""
        if len(parts) == 1:
            return parts[0]
        mean = torch.cat([part.mean for part in parts], dim)
        features = torch.cat([part.features for part in parts], dim)
        return cls(mean, features, torch.cat([part.likelihood_parameters for part in parts], dim))

    def map(self, function: Callable[[Tensor], Tensor]) -> LinearPredictor:
        """Apply an operation on the leading axes to every tensor."""
        variance = None if self.residual_variance is None else function(self.residual_variance)
        parameters = function(self.likelihood_parameters)
        return LinearPredictor(function(self.mean), function(self.features), parameters, variance)

    def select_points(self, indices: Tensor) -> LinearPredictor:
        """At the points with these strictly increasing `indices`."""
        if len(indices) == self.mean.shape[1]:
            return self
        return self.map(lambda values: values[:, indices])

    def get_outputs(self, offset: Tensor | None = None) -> Tensor:
        """The likelihood's inputs at f = mean + `offset`: `[..., problems, points, y_dim, num_params]`."""
        f = self.mean if offset is None else self.mean + offset
        parameters = self.likelihood_parameters.to(f.dtype).expand(*f.shape, -1)
        return torch.cat([f[..., None], parameters], dim=-1)

    def project(self, z: Tensor) -> Tensor:
        """features z, for z `[problems, num_features, 1]`."""
        return (self.features.flatten(1, 2).double() @ z).view(self.mean.shape)

    def condition(self, posterior: RegressionPosterior) -> LinearPredictor:
        """The same f under `posterior`, whitened: in terms of a new z ~ N(0, I)."""
        prior = replace(self, features=self.features.double())
        features = posterior.multiply_by_root(prior.features.flatten(1, 2)).reshape(self.features.shape)
        return replace(self, mean=self.mean + prior.project(posterior.mean), features=features)

    def marginalize(self, posterior: RegressionPosterior) -> LinearPredictor:
        """Each entry of f under `posterior`, alone: its one feature is its standard deviation."""
        prior = replace(self, features=self.features.double())
        stddev = posterior.compute_stddev(prior.features.flatten(1, 2)).view(*self.mean.shape, 1)
        return replace(self, mean=self.mean + prior.project(posterior.mean), features=stddev)
