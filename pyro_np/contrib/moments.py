"""The joint mean and covariance of a conditioned network at many small groups of points, as optimizers ask for them."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..linear_gaussian.model import Problems
from ..linear_gaussian.regression import RegressionPosterior
from ..models import Conditioned, LinearNP
from ..models.conditioned import requires_gradient
from ..models.overrides import is_overridden
from ..resampling import resample_systematic

#: A sampled latent is averaged over this many draws. Their seed is fixed, so the moments are smooth in x.
_NUM_LATENT_SAMPLES = 256
#: Quadrature nodes of lower posterior weight are skipped.
_MIN_NODE_WEIGHT = 1e-6
#: The regressions are cached if their design matrices have at most this many entries: 128 MiB.
_MAX_CACHED_ENTRIES = 2**24


class Moments(NamedTuple):
    """Of the noise-free function within each group of points, in the units of y."""

    #: `[tasks, groups, points, y_dim]`.
    mean: Tensor
    #: `[tasks, groups, size, size]`, with entry `point * y_dim + output`.
    covariance: Tensor
    #: The variance that an observation adds: `[tasks, groups, points, y_dim]`.
    noise_variance: Tensor


class MomentSolver(Protocol):
    def compute_moments(self, x: Tensor) -> Moments:
        """At x `[tasks, groups, points, x_dim]`, with a gradient in x and in the context."""
        ...


def make_moment_solver(known: Conditioned, max_nodes: int) -> MomentSolver:
    net = known.net
    is_gaussian = net.likelihood.gaussian and net.likelihood.additive
    if isinstance(net, LinearNP) and is_gaussian and not is_overridden(net, "model"):
        return MixtureMomentSolver(net, known, max_nodes)
    return PredictionMomentSolver(known)


class PredictionMomentSolver:
    """Reads the moments from `predict`, for any network with a latent."""

    def __init__(self, known: Conditioned) -> None:
        self.known = known

    def compute_moments(self, x: Tensor) -> Moments:
        prediction = self.known.predict(x.flatten(1, 2), _NUM_LATENT_SAMPLES, extrapolate=True)
        shape = (*x.shape[:3], -1)
        covariance = prediction.latent_covariances(x.shape[1])
        return Moments(prediction.mean.reshape(shape), covariance, prediction.noise_variance.reshape(shape))


class MixtureMomentSolver:
    """The law of total covariance over a `LinearNP`'s quadrature nodes, at each of which f is Gaussian.

    It keeps at most `max_nodes` for each task, solves their regressions once for all calls, and evaluates the basis
    once at each point. The cost of a call is linear in the nodes, the features, the context and the points.
    """

    def __init__(self, net: LinearNP, known: Conditioned, max_nodes: int) -> None:
        self.net = net
        with torch.set_grad_enabled(requires_gradient(*known.batch.context)):
            self.mixture = net.adapt_posterior(known.encoded)
            weights = _thin_weights(self.mixture.compute_log_joint().softmax(1), max_nodes)
        is_active = weights != 0
        self._problems = self.mixture.problems.select(is_active.flatten())
        self._weights = (weights / weights.sum(1, keepdim=True))[is_active]
        entry_count = len(self._weights) * self.mixture.y[0].numel() * self.net.latent_dim
        self._can_cache = entry_count <= _MAX_CACHED_ENTRIES and not weights.requires_grad
        self._cached_posteriors: dict[tuple[int, int], list[tuple[Problems, RegressionPosterior]]] = {}

    def compute_moments(self, x: Tensor) -> Moments:
        observation = self.mixture.model.observation
        layout = GroupLayout(x.shape[1], x.shape[2], _count_shared_points(x), self.net.y_dim)
        points = layout.pack(x)
        mask = torch.ones_like(points[..., 0], dtype=torch.bool)
        points = self.net.scaling.inputs(points, mask, self.net.dtype)
        num_features = max(map(self.mixture.model.basis.count_active_features, (points, self.mixture.x)))

        mean_tiles = []
        noise_tiles = []
        within_tiles = []
        for problems, posterior in self._get_posteriors(num_features, points.shape[1]):
            predictor = self.mixture.compute_target_predictor(points, problems, num_features).condition(posterior)
            mean_tiles.append(predictor.mean)
            noise_tiles.append(observation.compute_noise_scale(predictor).square())
            within_tiles.append(layout.compute_gram_entries(predictor.features))
        node_means = torch.cat(mean_tiles)
        mean = self._average(node_means)
        between = layout.compute_gram_entries((node_means - mean[self._problems.task_index])[..., None])
        covariance = layout.assemble_covariance(self._average(torch.cat(within_tiles) + between))
        noise_variance = self._average(torch.cat(noise_tiles))

        entry_scale = observation.y_scale.repeat(layout.num_points)
        return Moments(
            layout.unpack(observation.y_shift + observation.y_scale * mean).to(x.dtype),
            (entry_scale[:, None] * covariance * entry_scale).to(x.dtype),
            layout.unpack(observation.y_scale.square() * noise_variance).to(x.dtype),
        )

    def _average(self, values: Tensor) -> Tensor:
        """The weighted mean over each task's nodes: `[problems, ...] -> [tasks, ...]`."""
        weighted = values * self._weights.view(-1, *[1] * (values.dim() - 1))
        total = weighted.new_zeros(self.mixture.num_tasks, *values.shape[1:])
        return total.index_add(0, self._problems.task_index, weighted)

    def _get_posteriors(self, num_features: int, num_points: int) -> Iterable[tuple[Problems, RegressionPosterior]]:
        """Tiles of regressions that suit `num_points`, rounded up to a power of two so that few tilings are cached."""
        num_points = 1 << (num_points - 1).bit_length()
        tiles = self.mixture.iterate_posteriors(self._problems, num_features, num_target_points=num_points)
        if not self._can_cache:
            return tiles
        key = num_features, num_points
        if key not in self._cached_posteriors:
            self._cached_posteriors[key] = list(tiles)
        return self._cached_posteriors[key]


class GroupLayout(NamedTuple):
    """Groups that begin with the same `num_shared` points, stored as those points and then each group's own.

    Noisy expected improvement puts the same baseline before each of hundreds of candidates.
    """

    num_groups: int
    num_points: int
    num_shared: int
    y_dim: int

    def pack(self, x: Tensor) -> Tensor:
        """`[tasks, groups, points, features] -> [tasks, packed points, features]`."""
        return torch.cat([x[:, 0, : self.num_shared], x[:, :, self.num_shared :].flatten(1, 2)], dim=1)

    def unpack(self, values: Tensor) -> Tensor:
        """The inverse of `pack`."""
        shared = values[:, None, : self.num_shared].expand(-1, self.num_groups, -1, -1)
        own = values[:, self.num_shared :].unflatten(1, (self.num_groups, -1))
        return torch.cat([shared, own], dim=2)

    def compute_gram_entries(self, root: Tensor) -> Tensor:
        """The entries of root root^T that some group needs, `[problems, entries]`.

        `root` is `[problems, packed points, y_dim, rank]`.
        """
        rows = root.flatten(1, 2)
        shared_size = self.num_shared * self.y_dim
        own_rows = rows[:, shared_size:].unflatten(1, (self.num_groups, -1))
        own_entries = (own_rows @ own_rows.mT).flatten(1)
        if not shared_size:
            return own_entries
        return torch.cat([(rows @ rows[:, :shared_size].mT).flatten(1), own_entries], dim=1)

    def assemble_covariance(self, entries: Tensor) -> Tensor:
        """Each group's matrix `[tasks, groups, size, size]`, from the result of `compute_gram_entries`."""
        shared_size = self.num_shared * self.y_dim
        own_size = self.num_points * self.y_dim - shared_size
        own_block = entries[:, -self.num_groups * own_size**2 :].unflatten(1, (self.num_groups, own_size, own_size))
        if not shared_size:
            return own_block
        shared_columns = entries[:, : -self.num_groups * own_size**2].unflatten(1, (-1, self.y_dim * shared_size))
        left = self.unpack(shared_columns).unflatten(-1, (self.y_dim, shared_size)).flatten(2, 3)
        right = torch.cat([left[:, :, shared_size:].mT, own_block], dim=2)
        return torch.cat([left, right], dim=3)


def _thin_weights(weights: Tensor, max_nodes: int) -> Tensor:
    """Unnormalized `[tasks, nodes]` with at most `max_nodes` other than zero in each task.

    Negligible weights are dropped. If too many remain, systematic resampling replaces each by a count, which keeps the
    gradient of its logarithm.
    """
    weights = weights.masked_fill(weights < _MIN_NODE_WEIGHT, 0)
    has_excess = (weights > 0).sum(1, keepdim=True) > max_nodes
    if not has_excess.any():
        return weights
    constants = weights.detach()
    index = resample_systematic(constants, max_nodes, offset=0.5)
    counts = torch.zeros_like(constants).scatter_add(1, index, constants.new_ones(index.shape))
    return (counts * weights / constants.clamp(min=_MIN_NODE_WEIGHT)).where(has_excess, weights)


def _count_shared_points(x: Tensor) -> int:
    """How many leading points, short of all, are equal in every group. With a gradient, each copy needs its own."""
    if requires_gradient(x) or x.shape[1] == 1:
        return 0
    is_shared = (x == x[:, :1]).all((0, 1, 3))
    return int(is_shared[:-1].cumprod(0).sum())
