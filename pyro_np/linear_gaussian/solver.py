"""The posterior of z given observations of a linear predictor: exact for a conjugate likelihood, else by Laplace."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from . import laplace
from .model import ObservationModel, PseudoObservations
from .predictor import LinearPredictor
from .regression import RegressionPosterior, solve

#: How many entries of a feature tensor are held at once. This many fit a CPU's second-level cache.
TILE_SIZE = 2**19


@dataclass(frozen=True)
class PosteriorSolver:
    """A batch of regressions, whose points are read in blocks so that memory does not grow with their number."""

    observation: ObservationModel
    #: Gives f at the points with these increasing indices.
    compute_predictor: Callable[[Tensor], LinearPredictor]
    #: `[problems, points, y_dim]`, with a value in the likelihood's support wherever `observed` is false.
    y: Tensor
    observed: Tensor
    num_features: int

    @classmethod
    def from_predictor(
        cls, observation: ObservationModel, predictor: LinearPredictor, y: Tensor, observed: Tensor
    ) -> PosteriorSolver:
        """For a predictor that is already computed at all points."""
        return cls(observation, predictor.select_points, y, observed, predictor.features.shape[-1])

    def solve(self, primal: bool = False) -> RegressionPosterior:
        """In the smaller form, unless `primal`. Its `log_evidence` is log p(y), `[problems]`, in the units of y."""
        num_rows = sum(map(len, self._block_indices)) * self.y.shape[2]
        dual = num_rows <= self.num_features and not primal
        if self.observation.is_conjugate:
            return self._solve_conjugate(dual)
        initial_z = self.y.new_zeros(len(self.y), self._first_predictor.features.shape[-1], 1)
        return laplace.approximate_posterior(self.observation, self._iterate_blocks, initial_z, dual)

    def compute_factors(
        self, predictor: LinearPredictor, posterior: RegressionPosterior, y: Tensor, observed: Tensor
    ) -> PseudoObservations:
        """The Gaussian factor that each observation contributes to `posterior`."""
        if self.observation.is_conjugate:
            return self.observation.convert_observations(predictor, y, observed)[0]
        block = laplace.Block(predictor, y, observed)
        return laplace.expand_log_likelihood(self.observation, block, predictor.project(posterior.mean))

    @property
    def block_size(self) -> int:
        """Points in a block. It always holds a whole dual problem."""
        num_problems, _, y_dim = self.y.shape
        return max(TILE_SIZE // (num_problems * y_dim * self.num_features), self.num_features // y_dim + 1)

    def _solve_conjugate(self, dual: bool) -> RegressionPosterior:
        log_normalizers = []

        def iterate_rows() -> Iterator[tuple[Tensor, Tensor]]:
            for predictor, y, observed in self._iterate_blocks():
                factors, log_normalizer = self.observation.convert_observations(predictor, y, observed)
                log_normalizers.append(log_normalizer.sum((1, 2)))
                yield factors.make_rows(predictor.features)

        posterior = solve(iterate_rows(), dual)
        return replace(posterior, log_evidence=posterior.log_evidence[:, 0] + sum(log_normalizers))

    @cached_property
    def _block_indices(self) -> tuple[Tensor, ...]:
        """Blocks of the points that some problem observes."""
        return self.observed.any(2).any(0).nonzero()[:, 0].split(self.block_size)

    @cached_property
    def _first_predictor(self) -> LinearPredictor:
        """Cached, since it is usually the only block and Newton's method reads it many times."""
        return self.compute_predictor(self._block_indices[0])

    def _iterate_blocks(self) -> Iterator[laplace.Block]:
        for number, indices in enumerate(self._block_indices):
            predictor = self.compute_predictor(indices) if number else self._first_predictor
            yield laplace.Block(predictor, self.y[:, indices], self.observed[:, indices])
