"""The posterior of f at target points, for each node that has weight."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from . import solver
from .contamination import compute_outlier_log_weights
from .leave_one_out import compute_cavities, compute_pointwise_log_prob
from .mixture import MixturePosterior
from .model import Problems
from .predictor import LinearPredictor
from .regression import RegressionPosterior
from .solver import PosteriorSolver

#: A node whose log weight is lower changes no statistic of a single point.
_MIN_LOG_WEIGHT = -25.0
#: The posteriors are cached if they fill at most this many tiles, so that a long context is solved only once.
_MAX_CACHED_TILES = 32


class PosteriorPredictive:
    """`mixture` at the targets `x` `[tasks, points, x_dim]`, of which those in `mask` count.

    Tasks have different numbers of active nodes. Results are laid out in `[components, tasks]`, where a task with fewer
    repeats its last one with a weight of zero.
    """

    def __init__(self, mixture: MixturePosterior, x: Tensor, mask: Tensor) -> None:
        self.mixture = mixture
        self.observation = mixture.model.observation
        self.x = x
        self.mask = mask
        self.num_features = max(map(mixture.model.basis.count_active_features, (x, mixture.x)))
        #: `[tasks, nodes]`.
        self.node_log_weights = mixture.compute_log_joint().log_softmax(1)
        self.active = active = ~(self.node_log_weights < _MIN_LOG_WEIGHT)
        self.active_problems = mixture.problems.select(active.flatten())
        self._active_log_weights = self.node_log_weights[active]
        problem_index, is_padding = _index_by_task(active)
        self.problem_index = problem_index.T
        #: `[components, tasks]`.
        self.log_weights = self._active_log_weights[self.problem_index].masked_fill(is_padding.T, -math.inf)

    @property
    def max_slice_size(self) -> int:
        """The most targets whose features fit a tile for one problem."""
        return max(1, solver.TILE_SIZE // (self.mixture.y.shape[2] * self.mixture.model.basis.num_features))

    def compute_marginals(self, points: slice) -> LinearPredictor:
        """Each entry of f alone, with its standard deviation as its one feature: `[components, tasks, points, ...]`."""
        tiles = [self._marginalize_tile(problems, posterior, points) for problems, posterior in self._get_posteriors()]
        return LinearPredictor.concatenate(tiles, dim=0).map(lambda values: values[self.problem_index])

    def compute_joint_log_probs(self, y: Tensor, observed: Tensor, subsets: Sequence[Tensor]) -> Tensor:
        """log p(y in each subset `[tasks, points]` | context): `[subsets, tasks]`.

        The targets can give weight to a node that had almost none, so every node that was not pruned is solved.
        A short context is solved again with them. Otherwise they are a second regression, on the context's posterior.
        """
        possible = self.node_log_weights != -math.inf
        if self.observation.is_conjugate and self.mixture.y[0].numel() <= self.num_features:
            return torch.stack(
                [self._divide_evidences(y, observed & subset[..., None], possible) for subset in subsets]
            )
        tiles = []
        for problems, posterior in self._iterate_posteriors(self.mixture.problems.select(possible.flatten())):
            compute_predictor = self._condition_lazily(problems, posterior)
            task_y = y[problems.task_index]
            masks = ((observed & subset[..., None])[problems.task_index] for subset in subsets)
            solvers = (
                PosteriorSolver(self.observation, compute_predictor, task_y, mask, self.num_features) for mask in masks
            )
            tiles.append(torch.stack([subset_solver.solve().log_evidence for subset_solver in solvers]))
        log_evidence = self.node_log_weights.new_zeros(len(subsets), *possible.shape)
        return (log_evidence.masked_scatter(possible, torch.cat(tiles, dim=1)) + self.node_log_weights).logsumexp(2)

    def compute_pointwise_log_prob(self, y: Tensor, observed: Tensor, points: slice) -> Tensor:
        """The log density of each of these `points` alone, from y and `observed` at them: `[tasks, points]`."""
        tiles = []
        for problems, posterior in self._get_posteriors():
            predictor = self._compute_predictor(problems, points).condition(posterior)
            task_index = problems.task_index
            tiles.append(compute_pointwise_log_prob(self.observation, predictor, y[task_index], observed[task_index]))
        return (torch.cat(tiles)[self.problem_index] + self.log_weights[..., None]).logsumexp(0)

    def compute_leave_one_out_log_prob(self) -> Tensor:
        """log p(each output of a context point | the other points): `[tasks, points, y_dim]`, NaN where it is missing.

        The nodes are reweighted without that point, by dividing by its predictive density.
        """
        mixture = self.mixture
        output_masks = torch.eye(mixture.y.shape[2], dtype=torch.bool, device=self.mask.device)
        possible = self.node_log_weights != -math.inf
        problems = mixture.problems.select(possible.flatten())
        outlier_log_weights = None if mixture.contamination is None else compute_outlier_log_weights(mixture)
        point_tiles = []
        output_tiles = []
        for tile, tile_solver in mixture.iterate_solvers(problems, self.num_features):
            cavities = compute_cavities(tile_solver)
            y = tile_solver.y
            observed = mixture.observed[tile.task_index]
            by_output = [
                compute_pointwise_log_prob(self.observation, cavities, y, observed & mask) for mask in output_masks
            ]
            output_tiles.append(torch.stack(by_output, dim=-1))
            if len(by_output) == 1:
                point_log_prob = by_output[0].where(tile_solver.observed[..., 0], 0)
            else:
                point_log_prob = compute_pointwise_log_prob(self.observation, cavities, y, tile_solver.observed)
            if outlier_log_weights is not None:
                is_outlier = observed & ~tile_solver.observed
                point_log_prob = point_log_prob + outlier_log_weights[tile.task_index].where(is_outlier, 0).sum(2)
            point_tiles.append(point_log_prob)
        log_weights = self.node_log_weights[possible][:, None] - torch.cat(point_tiles)
        log_joint = log_weights[..., None] + torch.cat(output_tiles)
        log_normalizer = _sum_by_task(log_weights, possible)[..., None]
        return (_sum_by_task(log_joint, possible) - log_normalizer).where(mixture.observed, math.nan)

    def compute_covariance(self, mean: Tensor, groups: int) -> Tensor:
        """Of f times `y_scale` within equal runs of targets, given its `mean`: `[tasks, groups, size, size]`."""
        size = mean[0].numel() // groups
        covariance = mean.new_zeros(len(mean), groups, size, size)
        start = 0
        for problems, posterior in self._get_posteriors():
            predictor = self._compute_predictor(problems, slice(None)).condition(posterior)
            weights = self._active_log_weights[start : start + len(problems.u)].exp()
            start += len(weights)
            deviation = predictor.mean - mean[problems.task_index]
            root = torch.cat([predictor.features, deviation[..., None]], dim=-1) * self.observation.y_scale[:, None]
            root = root.flatten(1, 2).unflatten(1, (groups, -1))
            covariance = covariance.index_add(0, problems.task_index, weights[:, None, None, None] * root @ root.mT)
        return covariance

    def _divide_evidences(self, y: Tensor, observed: Tensor, possible: Tensor) -> Tensor:
        """log p(context, targets) - log p(context)."""
        context = self.mixture
        log_joint = (
            context.append_points(self.x, y, observed).compute_grid_evidence(possible) + context.nodes.log_weights
        )
        return (log_joint.logsumexp(1) - context.compute_log_joint().logsumexp(1)).where(observed.flatten(1).any(1), 0)

    def _compute_predictor(self, problems: Problems, points: slice | Tensor) -> LinearPredictor:
        return self.mixture.compute_target_predictor(self.x[:, points], problems, self.num_features)

    def _marginalize_tile(self, problems: Problems, posterior: RegressionPosterior, points: slice) -> LinearPredictor:
        needed = self.mask[problems.task_index, points].any(0)
        needed[:1] = True  # Padding is skipped, and takes the values of the needed point before it.
        predictor = self.mixture.compute_target_predictor(self.x[:, points][:, needed], problems, self.num_features)
        source_index = needed.cumsum(0) - 1
        return predictor.marginalize(posterior).map(lambda values: values[:, source_index])

    def _condition_lazily(
        self, problems: Problems, posterior: RegressionPosterior
    ) -> Callable[[Tensor], LinearPredictor]:
        """f given the context, at the targets with the given indices. It is computed once if the targets are few."""
        if self.mask.shape[1] > max(self.max_slice_size, self.num_features):
            return lambda indices: self._compute_predictor(problems, indices).condition(posterior)
        needed = self.mask[problems.task_index].any(0)
        predictor = self._compute_predictor(problems, needed).condition(posterior)
        position = needed.cumsum(0) - 1
        return lambda indices: predictor.select_points(position[indices])

    def _iterate_posteriors(self, problems: Problems) -> Iterable[tuple[Problems, RegressionPosterior]]:
        num_target_points = min(self.mask.shape[1], max(self.max_slice_size, self.num_features))
        return self.mixture.iterate_posteriors(problems, self.num_features, num_target_points=num_target_points)

    def _get_posteriors(self) -> Iterable[tuple[Problems, RegressionPosterior]]:
        """Of the active problems."""
        num_features = self.mixture.model.basis.num_features
        entry_count = len(self.active_problems.u) * min(self.mixture.y[0].numel(), num_features) * num_features
        if entry_count <= _MAX_CACHED_TILES * solver.TILE_SIZE:
            return self._cached_posteriors
        return self._iterate_posteriors(self.active_problems)

    @cached_property
    def _cached_posteriors(self) -> list[tuple[Problems, RegressionPosterior]]:
        return list(self._iterate_posteriors(self.active_problems))


def _index_by_task(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For the true entries of `mask` `[tasks, nodes]`, listed in order: each task's indices, and which are padding."""
    counts = mask.sum(1, keepdim=True)
    position = torch.arange(int(counts.max()), device=mask.device)
    return counts.cumsum(0) - counts + position.minimum(counts - 1), position >= counts


def _sum_by_task(log_values: Tensor, mask: Tensor) -> Tensor:
    """The log-sum-exp over each task's problems, which are the true entries of `mask`."""
    index, is_padding = _index_by_task(mask)
    is_padding = is_padding.view(*index.shape, *[1] * (log_values.dim() - 1))
    return log_values[index].masked_fill(is_padding, -math.inf).logsumexp(1)
