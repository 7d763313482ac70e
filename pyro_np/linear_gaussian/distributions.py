"""The distributions of the latent variables: the node, u itself, and the coefficients z."""

from collections.abc import Callable
from typing import Any, NoReturn

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from .model import HALF_LOG_TWO_PI

MEAN_FIELD_ERROR = "TraceMeanField_ELBO cannot sample LinearNP's discrete node; expected Trace_ELBO or TraceEnum_ELBO"


class NodeDistribution(dist.Categorical):
    """A categorical distribution over the quadrature nodes."""

    #: Called for each draw, and not for a value that a handler supplies.
    on_sample: Callable[[], None] = staticmethod(lambda: None)

    def expand(self, batch_shape: Any, _instance: Any = None) -> NodeDistribution:
        expanded = NodeDistribution(logits=self.logits.expand(*batch_shape, -1), validate_args=False)
        expanded.on_sample = self.on_sample
        return expanded

    def sample(self, sample_shape: Any = ()) -> Tensor:
        self.on_sample()
        # NaN weights must reach the loss, where `fit` skips the step.
        return dist.Categorical(self.probs.nan_to_num(1.0), validate_args=False).sample(sample_shape)


@register_kl(NodeDistribution, NodeDistribution)
def _refuse_mean_field(*_: NodeDistribution) -> NoReturn:
    raise ValueError(MEAN_FIELD_ERROR)


class CoefficientDistribution(dist.TorchDistribution):
    """p(z | node, points): the Gaussian at `index` among those with `means` and precisions `L @ L.mT`.

    Many particles share few Gaussians, so the factors `precision_cholesky` are never copied for each.
    """

    arg_constraints = frozendict()  # type: ignore[assignment]
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, means: Tensor, precision_cholesky: Tensor, index: Tensor) -> None:
        self.means = means
        self.precision_cholesky = precision_cholesky
        self.index = index
        super().__init__(index.shape, means.shape[1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.means[self.index]

    def expand(self, batch_shape: Any, _instance: Any = None) -> CoefficientDistribution:
        return CoefficientDistribution(self.means, self.precision_cholesky, self.index.expand(batch_shape))

    def unwhiten(self, noise: Tensor) -> Tensor:
        """z = mean + L^-T `noise`."""

        def divide(rows: Tensor, cholesky: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(cholesky.mT, rows.mT, upper=True).mT

        return self.mean + apply_by_group(divide, noise.double(), self.precision_cholesky, self.index)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.unwhiten(torch.randn(self.shape(sample_shape), dtype=torch.float64, device=self.means.device))

    def log_prob(self, value: Tensor) -> Tensor:
        whitened = apply_by_group(torch.matmul, value - self.mean, self.precision_cholesky, self.index)
        half_log_det = self.precision_cholesky.diagonal(dim1=1, dim2=2).log().sum(1)[self.index]
        return half_log_det - whitened.square().sum(-1) / 2 - self.event_shape[0] * HALF_LOG_TWO_PI


class HyperparameterDistribution(dist.TorchDistribution):
    """p(u | points) = N(u; 0, I) p(points | u) / p(points). Its density is continuous, and it samples among `nodes`."""

    arg_constraints = frozendict()  # type: ignore[assignment]
    support = constraints.real_vector

    def __init__(
        self, nodes: Tensor, node_distribution: NodeDistribution, compute_log_ratio: Callable[[Tensor], Tensor]
    ) -> None:
        """`compute_log_ratio(u)` is log p(points | u) - log p(points)."""
        self.nodes = nodes
        self.node_distribution = node_distribution
        self.compute_log_ratio = compute_log_ratio
        super().__init__(node_distribution.batch_shape, nodes.shape[1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> HyperparameterDistribution:
        return HyperparameterDistribution(
            self.nodes, self.node_distribution.expand(batch_shape), self.compute_log_ratio
        )

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.nodes[self.node_distribution.sample(sample_shape)]

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        return self.compute_log_ratio(value) - (value.square() / 2 + HALF_LOG_TWO_PI).sum(-1)


def apply_by_group(
    function: Callable[[Tensor, Tensor], Tensor], rows: Tensor, matrices: Tensor, index: Tensor
) -> Tensor:
    """`function(row, matrices[index])` for `rows` `[..., size]`, without a copy of a matrix for each row."""
    shape = torch.broadcast_shapes(rows.shape[:-1], index.shape)
    rows = rows.expand(*shape, -1).reshape(shape.numel(), -1)
    index = index.expand(shape).flatten()
    if len(rows) <= 2 * len(matrices):  # Few copies cost less than a loop.
        return function(rows[:, None], matrices[index]).reshape(*shape, -1)
    order = index.argsort()
    groups = rows[order].split(index.bincount(minlength=len(matrices)).tolist())
    results = torch.cat([function(group, matrix) for group, matrix in zip(groups, matrices.unbind(), strict=True)])
    return results[order.argsort()].reshape(*shape, -1)
