"""The covariance form of the solve: Gaussian process regression on the prior covariance K of f at the points.

It is the dual form of `regression.py` with A A^T = W^1/2 K W^1/2, for the precisions W of the observations. A
stationary basis gives K in one matrix product for all nodes of a task, and every Newton step reuses it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol, Self, cast

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from . import laplace, solver
from .factorized import FactorizedPredictor
from .mixture import GPU_TILE_FACTOR, Contamination, MixturePosterior
from .model import ObservationModel, Problems, PseudoObservations
from .predictive import PosteriorPredictive
from .predictor import LinearPredictor
from .quadrature import Nodes
from .regression import MIN_VARIANCE, add_identity, factorize

#: A tile is padded to its longest task, so a new one starts at a task this much shorter, once it has enough problems
#: to pay for the overhead of its calls.
_MIN_LENGTH_RATIO = 0.75
_MIN_TILE_PROBLEMS = 48
#: A tile holds no float32 features, so larger ones save more in overhead than they lose in cache misses.
_CPU_TILE_FACTOR = 2
#: Solutions are kept for later use if their factors have at most this many entries: 128 MiB.
_MAX_CACHED_ENTRIES = 2**24
#: For a tile's size, a target counts as this fraction of a context point, whose features are held for each problem.
_TARGET_FRACTION = 0.25


class FactorizedFeatureMap(Protocol):
    @property
    def is_factorized(self) -> bool: ...
    def compute_factorized(
        self, x: Tensor, task_index: Tensor, u: Tensor, num_features: int
    ) -> FactorizedPredictor: ...


class CovarianceSolution(NamedTuple):
    """With L L^T = I + W^1/2 K W^1/2, and the pseudo-observations v of the entries as rows."""

    cholesky: Tensor
    #: W^1/2 and L^-1 W^1/2 v, each `[problems, rows, 1]`.
    precision_root: Tensor
    whitened: Tensor
    #: `[problems]`.
    log_evidence: Tensor

    @classmethod
    def from_factors(cls, covariance: Tensor, factors: PseudoObservations) -> CovarianceSolution:
        root = factors.precision_root.flatten(1)[..., None]
        cholesky, half_log_det = factorize(add_identity(covariance * root * root.mT))
        whitened = solve_triangular(cholesky, root * factors.value.flatten(1)[..., None], upper=False)
        return cls(cholesky, root, whitened, -whitened.square().sum((1, 2)) / 2 - half_log_det)

    def compute_mean(self, cross_covariance: Tensor) -> Tensor:
        """The posterior mean of f less its prior mean, from `[problems, rows, other rows]`."""
        coefficients = self.precision_root * solve_triangular(self.cholesky.mT, self.whitened, upper=True)
        return (coefficients.mT @ cross_covariance)[:, 0]

    def compute_moments(self, cross_covariance: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        """That mean and the posterior variance, each in the shape of `prior_variance`."""
        explained = solve_triangular(self.cholesky, self.precision_root * cross_covariance, upper=False)
        mean = (self.whitened.mT @ explained).view_as(prior_variance)
        return mean, prior_variance - explained.square().sum(1).view_as(prior_variance)


def solve_covariance(observation: ObservationModel, block: laplace.Block, covariance: Tensor) -> CovarianceSolution:
    """Exactly for a conjugate likelihood, and else by the Laplace approximation. `log_evidence` is log p(y)."""
    if observation.is_conjugate:
        factors, log_normalizer = observation.convert_observations(*block)
        solution = CovarianceSolution.from_factors(covariance, factors)
        return solution._replace(log_evidence=solution.log_evidence + log_normalizer.sum((1, 2)))

    def take_newton_step(offset: Tensor) -> Tensor:
        factors = laplace.expand_log_likelihood(observation, block, offset)
        return CovarianceSolution.from_factors(covariance, factors).compute_mean(covariance).view_as(offset)

    mode = laplace.find_mode(take_newton_step, torch.zeros_like(block.y))
    factors = laplace.expand_log_likelihood(observation, block, mode)
    solution = CovarianceSolution.from_factors(covariance, factors)
    moments = solution.compute_moments(covariance, covariance.diagonal(dim1=1, dim2=2).reshape(mode.shape))
    correction = laplace.correct_evidence(observation, block, factors, *moments)
    return solution._replace(log_evidence=solution.log_evidence + correction)


class SolvedTile(NamedTuple):
    """Problems whose tasks have similar numbers of points, without further padding."""

    #: Their indices in the list that was solved.
    problem_index: Tensor
    problems: Problems
    predictor: FactorizedPredictor
    solution: CovarianceSolution


class CachedTile(NamedTuple):
    node_index: Tensor
    tile: SolvedTile


@dataclass(frozen=True)
class CovarianceMixturePosterior(MixturePosterior):
    """For a `FactorizedFeatureMap`. It takes the covariance form wherever the points are fewer than the features."""

    #: The solutions behind `compute_log_joint` without a graph.
    cached_tiles: list[CachedTile] = field(default_factory=list, init=False)

    @property
    def uses_covariance(self) -> bool:
        basis = self.model.basis
        return cast(FactorizedFeatureMap, basis).is_factorized and 0 < self.y[0].numel() <= basis.num_features

    def compute_log_evidence(self, problems: Problems) -> Tensor:
        if not self.uses_covariance:
            return super().compute_log_evidence(problems)
        tiles = self.iterate_solved_tiles(problems, self.model.basis.count_active_features(self.x))
        return _gather_log_evidence(tiles)

    def compute_grid_evidence(self, active: Tensor) -> Tensor:
        entry_count = int(active.sum()) * self.y[0].numel() ** 2
        if not self.uses_covariance or torch.is_grad_enabled() or entry_count > _MAX_CACHED_ENTRIES:
            return super().compute_grid_evidence(active)
        problems = self.problems.select(active.flatten())
        tiles = list(self.iterate_solved_tiles(problems, self.model.basis.count_active_features(self.x)))
        node_index = active.nonzero()[:, 1]
        self.cached_tiles[:] = [CachedTile(node_index[tile.problem_index], tile) for tile in tiles]
        return self.y.new_full(active.shape, -math.inf).masked_scatter(active, _gather_log_evidence(tiles))

    def extend_nodes(self, nodes: Nodes, log_joint: Tensor, contamination: Contamination | None = None) -> Self:
        extended = super().extend_nodes(nodes, log_joint, contamination)
        extended.cached_tiles.extend(self.cached_tiles)
        return extended

    def compute_standardized_residuals(self, node_index: Tensor) -> Tensor:
        """From the cached factors: the residual at row i is (B^-1 r)_i / sqrt(B^-1_ii), for B = L L^T."""
        is_best = [cached.node_index == node_index[cached.tile.problems.task_index] for cached in self.cached_tiles]
        is_supported = self.model.observation.is_conjugate and self.y.shape[2] == 1
        if not is_best or not is_supported:
            return super().compute_standardized_residuals(node_index)
        residuals = torch.zeros_like(self.y)
        is_missing = torch.ones_like(node_index, dtype=torch.bool)
        for (_, tile), mask in zip(self.cached_tiles, is_best, strict=True):
            cholesky = tile.solution.cholesky[mask]
            inverse = solve_triangular(cholesky, torch.eye(cholesky.shape[1]).to(cholesky), upper=False)
            task_index = tile.problems.task_index[mask]
            tile_residuals = inverse.mT @ tile.solution.whitened[mask] / inverse.norm(dim=1)[..., None]
            residuals[task_index, : cholesky.shape[1]] = tile_residuals
            is_missing[task_index] = False
        if is_missing.any():
            others = self.select_tasks(is_missing.nonzero()[:, 0])
            residuals[is_missing] = others.compute_standardized_residuals(node_index[is_missing])
        return residuals

    def make_predictive(self, x: Tensor, mask: Tensor) -> PosteriorPredictive:
        return CovariancePredictive(self, x, mask) if self.uses_covariance else super().make_predictive(x, mask)

    def compute_factorized(self, x: Tensor, problems: Problems, num_features: int) -> FactorizedPredictor:
        tasks, task_index = problems.task_index.unique_consecutive(return_inverse=True)
        basis = cast(FactorizedFeatureMap, self.model.basis)
        predictor = basis.compute_factorized(x[tasks], task_index, problems.u, num_features)
        return predictor._replace(local=self.model.observation.adapt(predictor.local, problems.noise_factor))

    def iterate_solved_tiles(self, problems: Problems, num_features: int, min_points: int = 1) -> Iterator[SolvedTile]:
        """Tiles are sized as if each task had at least `min_points`."""
        max_rows = solver.TILE_SIZE * (_CPU_TILE_FACTOR if self.x.is_cpu else GPU_TILE_FACTOR) // num_features
        lengths = _count_leading_points(self.observed.any(2))[problems.task_index]
        for index, length in _group_by_length(lengths, problems.task_index, max_rows, min_points):
            tile = problems.select(index)
            points = slice(length)
            predictor = self.compute_factorized(self.x[:, points], tile, num_features)
            local = self.apply_known_noise(predictor.local, tile, points)
            block = laplace.Block(local, self.y[tile.task_index, points], self.get_inliers(tile)[:, points])
            solution = solve_covariance(self.model.observation, block, predictor.compute_covariance(predictor))
            yield SolvedTile(index, tile, predictor, solution)


class CovariancePredictive(PosteriorPredictive):
    """Marginals from the covariance between the context and the targets."""

    mixture: CovarianceMixturePosterior

    def compute_marginals(self, points: slice) -> LinearPredictor:
        x = self.x[:, points]
        if not x.shape[1]:
            return super().compute_marginals(points)
        lengths = _count_leading_points(self.mask[:, points])
        marginals = []
        positions = []
        for position, tile in self._get_solved_tiles():
            length = int(lengths[tile.problems.task_index].max())
            targets = self.mixture.compute_factorized(x[:, :length], tile.problems, self.num_features)
            cross_covariance = tile.predictor.compute_covariance(targets)
            mean, variance = tile.solution.compute_moments(cross_covariance, targets.compute_variance())
            stddev = variance.clamp(min=MIN_VARIANCE).sqrt()
            marginal = replace(targets.local, mean=targets.local.mean + mean, features=stddev[..., None])
            if length < x.shape[1]:  # Padding takes the values of the last target.
                column = torch.arange(x.shape[1], device=x.device).clamp(max=length - 1)
                marginal = marginal.map(partial(torch.index_select, dim=1, index=column))
            marginals.append(marginal)
            positions.append(position)
        # Inactive problems, whose position is -1, sort first.
        order = torch.cat(positions).argsort()[-len(self.active_problems.u) :]
        return LinearPredictor.concatenate(marginals, dim=0).map(lambda values: values[order[self.problem_index]])

    def _get_solved_tiles(self) -> Iterable[tuple[Tensor, SolvedTile]]:
        """With each problem's position among `active_problems`. They are kept if there are several slices."""
        is_reused = self.mask.shape[1] > self.max_slice_size
        entry_count = len(self.active_problems.u) * self.mixture.y[0].numel() * self.num_features
        return self._kept_tiles if is_reused and entry_count <= _MAX_CACHED_ENTRIES else self._iterate_solved_tiles()

    @cached_property
    def _kept_tiles(self) -> list[tuple[Tensor, SolvedTile]]:
        return list(self._iterate_solved_tiles())

    def _iterate_solved_tiles(self) -> Iterator[tuple[Tensor, SolvedTile]]:
        mixture = self.mixture
        min_points = int(_TARGET_FRACTION * min(self.mask.shape[1], self.max_slice_size))
        is_unsolved = torch.ones_like(self.active_problems.task_index, dtype=torch.bool)
        has_same_features = self.num_features == mixture.model.basis.count_active_features(mixture.x)
        if has_same_features and min_points <= mixture.x.shape[1] and not torch.is_grad_enabled():
            positions = (self.active.flatten().cumsum(0) - 1).view_as(self.active).where(self.active, -1)
            for node_index, tile in mixture.cached_tiles:
                position = positions[tile.problems.task_index, node_index]
                if 2 * (position >= 0).sum() > len(position):  # Otherwise solving again costs less.
                    is_unsolved[position[position >= 0]] = False
                    yield position, tile
        remaining = is_unsolved.nonzero()[:, 0]
        for tile in mixture.iterate_solved_tiles(self.active_problems.select(remaining), self.num_features, min_points):
            yield remaining[tile.problem_index], tile


def _gather_log_evidence(tiles: Iterable[SolvedTile]) -> Tensor:
    indices, log_evidences = zip(*((tile.problem_index, tile.solution.log_evidence) for tile in tiles), strict=True)
    return torch.cat(log_evidences)[torch.cat(indices).argsort()]


def _count_leading_points(mask: Tensor) -> Tensor:
    """How many of each row's first entries hold all of its true ones, and at least one."""
    return (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp(min=1)


def _group_by_length(
    lengths: Tensor, task_index: Tensor, max_rows: int, min_length: int
) -> Iterator[tuple[Tensor, int]]:
    """Tiles of problem indices, longest first, and each one's length. A task is split only if it exceeds a tile."""
    order = lengths.argsort(descending=True, stable=True)
    run_sizes = task_index[order].unique_consecutive(return_counts=True)[1]
    run_lengths = lengths[order][run_sizes.cumsum(0) - 1].tolist()
    start = size = length = 0
    # A last run of length zero ends the last tile.
    for run_size, run_length in zip([*run_sizes.tolist(), max_rows], [*run_lengths, 0], strict=True):
        max_size = max(1, max_rows // max(length, min_length, 1))
        is_shorter = run_length < _MIN_LENGTH_RATIO * length and size >= _MIN_TILE_PROBLEMS
        if size and (size + run_size > max_size or is_shorter):
            for index in order[start : start + size].split(max_size):
                yield index, length
            start += size
            size = 0
        length = length if size else run_length
        size += run_size
