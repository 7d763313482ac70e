"""Regression with serially correlated noise, in time linear in the number of points.

    y(t) = f(t) + noise_scale(t) (sqrt(rho) a(t) + sqrt(1 - rho) white noise)

a is an Ornstein-Uhlenbeck process in the first input. Given z, the Kalman filter predicts a from the residuals of
other points. That prediction is linear in z, so it turns a `LinearPredictor` into another with independent noise.
Conditioning each point on the earlier ones gives the innovations form, whose evidence is that of the whole model: see
"Time Series Analysis by State Space Methods". The likelihood must be conjugate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from .mixture import MixturePosterior
from .model import Problems
from .predictive import PosteriorPredictive
from .predictor import LinearPredictor
from .regression import RegressionPosterior
from .solver import PosteriorSolver
from .state_space import State, run_kalman_filter, sample_process

#: A block of points is conditioned on at least this many neighbours on each side, which bounds the memory. It is exact
#: for a shorter context, and the filter forgets further points geometrically.
_MIN_NEIGHBORS = 512


class SerialCorrelation(NamedTuple):
    """Both are float64 `[y_dim]`."""

    #: rho: the correlated fraction of the noise variance.
    fraction: Tensor
    lengthscale: Tensor

    def compute_correlations(self, lags: Tensor) -> Tensor:
        """Of a at time lags `[problems, points]`: `[problems, points, y_dim, 1]`. A lag may be infinite."""
        is_finite = lags.isfinite()[..., None]
        return ((-lags[..., None].where(is_finite, 0).abs() / self.lengthscale).exp() * is_finite)[..., None]


@runtime_checkable
class CorrelatedFeatureMap(Protocol):
    def compute_serial_correlation(self) -> SerialCorrelation: ...


@dataclass(frozen=True)
class ResidualFilter:
    """The correlated noise of the points of `solver`, whose times are `[problems, points]`."""

    solver: PosteriorSolver
    time: Tensor
    correlation: SerialCorrelation

    def make_solver(self) -> CorrelatedSolver:
        solver = self.solver
        innovations = replace(solver, compute_predictor=self.condition_on_earlier)
        arguments = solver.observation, self.condition_on_others, solver.y, solver.observed, solver.num_features
        return CorrelatedSolver(*arguments, innovations)

    def condition_on_earlier(self, indices: Tensor) -> LinearPredictor:
        """The points `indices`, each given the residuals of the points before it."""
        return self._condition_own_points(indices, two_sided=False)

    def condition_on_others(self, indices: Tensor) -> LinearPredictor:
        """The points `indices`, each given the residuals of all other points."""
        return self._condition_own_points(indices, two_sided=True)

    def condition_targets(self, predictor: LinearPredictor, time: Tensor) -> LinearPredictor:
        """`predictor` at new times `[problems, targets]`, given the residuals of all points."""
        if not time.shape[1] or not self.time.shape[1]:
            return predictor
        next_rank = torch.searchsorted(self._sorted.values, time.contiguous(), right=True)
        window = self._read_window(next_rank)
        return self._absorb(predictor, window.predict(time, next_rank - 1, next_rank))

    def _condition_own_points(self, indices: Tensor, two_sided: bool) -> LinearPredictor:
        if not len(indices):
            return self.solver.compute_predictor(indices)
        rank = self._sorted.indices.argsort(1)[:, indices]
        window = self._read_window(rank)
        predictor = window.predictor.select_points(torch.searchsorted(window.indices, indices.to(window.indices)))
        state = window.predict(self.time[:, indices], rank - 1, rank + 1 if two_sided else None)
        return self._absorb(predictor, state)

    @cached_property
    def _sorted(self) -> torch.return_types.sort:
        return self.time.sort(dim=1, stable=True)

    def _read_window(self, ranks: Tensor) -> _Window:
        """The points around these ranks in time, with their residuals and features as observations of a."""
        start = max(0, int(ranks.min()) - _MIN_NEIGHBORS)
        order = self._sorted.indices[:, start : int(ranks.max()) + _MIN_NEIGHBORS + 1]
        indices, positions = order.unique(return_inverse=True)
        predictor = self.solver.compute_predictor(indices)
        observed = self.solver.observed[:, indices]
        factors, _ = self.solver.observation.convert_observations(predictor, self.solver.y[:, indices], observed)
        fraction = self.correlation.fraction
        columns = torch.cat([factors.value[..., None], predictor.features.double()], dim=-1)
        values = columns * (factors.precision_root / fraction.sqrt())[..., None]
        precisions = (observed * fraction / (1 - fraction))[..., None]
        if not (positions.diff(dim=1) > 0).all() or positions.shape[1] < len(indices):
            problems = torch.arange(len(positions), device=positions.device)[:, None]
            values = values[problems, positions]
            precisions = precisions[problems, positions]
        time = self._sorted.values[:, start : start + order.shape[1]]
        return _Window(_Observations(time, precisions, values, self.correlation), start, indices, predictor)

    def _absorb(self, predictor: LinearPredictor, state: State) -> LinearPredictor:
        """Move the predicted part of the noise into f. Column 0 of `state` is of the residual at z = 0."""
        observation = self.solver.observation
        fraction = self.correlation.fraction
        noise_scale = observation.compute_noise_scale(predictor)
        loading = noise_scale * fraction.sqrt()
        remaining_scale = noise_scale * (1 - fraction + fraction * state.variance[..., 0]).sqrt()
        return replace(
            predictor,
            mean=predictor.mean + loading * state.mean[..., 0],
            features=torch.addcmul(predictor.features.double(), loading[..., None], state.mean[..., 1:], value=-1),
            likelihood_parameters=observation.gaussian_likelihood.invert_scale(remaining_scale)[..., None],
        )


@dataclass(frozen=True)
class CorrelatedSolver(PosteriorSolver):
    """It solves the innovations form. Its own predictor is given all other points, as leave-one-out needs."""

    innovations: PosteriorSolver

    def solve(self, primal: bool = False) -> RegressionPosterior:
        return self.innovations.solve(primal)


class CorrelatedMixturePosterior(MixturePosterior):
    """For a basis that is a `CorrelatedFeatureMap`."""

    @property
    def correlation(self) -> SerialCorrelation:
        basis = self.model.basis
        assert isinstance(basis, CorrelatedFeatureMap)
        return basis.compute_serial_correlation()

    def make_solver(self, problems: Problems, num_features: int) -> PosteriorSolver:
        return self._make_filter(problems, num_features).make_solver()

    def compute_target_predictor(self, x: Tensor, problems: Problems, num_features: int) -> LinearPredictor:
        predictor = super().compute_target_predictor(x, problems, num_features)
        # The x of one task may come in several slices.
        context_problems = problems._replace(task_index=problems.task_index % self.num_tasks)
        time = x[problems.task_index, :, 0].double()
        return self._make_filter(context_problems, num_features).condition_targets(predictor, time)

    def make_predictive(self, x: Tensor, mask: Tensor) -> PosteriorPredictive:
        return CorrelatedPredictive(self, x, mask)

    def _make_filter(self, problems: Problems, num_features: int) -> ResidualFilter:
        time = self.x[problems.task_index, :, 0].double()
        return ResidualFilter(super().make_solver(problems, num_features), time, self.correlation)


class CorrelatedPredictive(PosteriorPredictive):
    """The noise of the targets is correlated too, which joint densities and samples must include."""

    mixture: CorrelatedMixturePosterior

    def compute_joint_log_probs(self, y: Tensor, observed: Tensor, subsets: Sequence[Tensor]) -> Tensor:
        """The evidence of the context and a subset together, divided by that of the context."""
        context = self.mixture
        log_evidences = []
        for subset in subsets:
            joint = replace(
                context,
                x=torch.cat([context.x, self.x], dim=1),
                y=torch.cat([context.y, y], dim=1),
                observed=torch.cat([context.observed, observed & subset[..., None]], dim=1),
            )
            log_evidences.append(joint.compute_log_joint().logsumexp(1))
        return torch.stack(log_evidences) - context.compute_log_joint().logsumexp(1)

    def sample_residuals(self, count: int, with_white_noise: bool) -> Tensor:
        """The targets' noise given z and the context, in its standard deviations: `[count, tasks, points, y_dim]`.

        By Matheron's rule, it is a prior draw less the prediction of that draw from its own noisy values at the
        context. That does not depend on the node.
        """
        context = self.mixture
        correlation = context.correlation
        fraction = correlation.fraction[:, None]
        context_time, order = context.x[..., 0].double().sort(1)
        target_time = self.x[..., 0].double()
        tasks = torch.arange(len(order), device=order.device)[:, None]

        time, joint_order = torch.cat([context_time, target_time], dim=1).sort(1)
        noise = torch.randn(*time.shape, len(fraction), count, dtype=time.dtype, device=time.device)
        prior = sample_process(correlation.compute_correlations(_compute_steps(time)), noise)
        at_context, errors = prior[tasks, joint_order.argsort(1)].tensor_split([order.shape[1]], dim=1)
        variance = torch.ones_like(errors[..., :1])
        if order.shape[1]:
            values = at_context + (1 / fraction - 1).sqrt() * torch.randn_like(at_context)
            precisions = context.observed[tasks, order][..., None] * fraction / (1 - fraction)
            next_rank = torch.searchsorted(context_time, target_time.contiguous(), right=True)
            observations = _Observations(context_time, precisions, values, correlation)
            mean, variance = observations.predict(target_time, next_rank - 1, next_rank)
            errors = errors - mean
        residuals = fraction.sqrt() * errors
        if with_white_noise:
            residuals = residuals + (1 - fraction).sqrt() * torch.randn_like(errors)
        return (residuals / (1 - fraction + fraction * variance).sqrt()).movedim(-1, 0)


def _compute_steps(time: Tensor) -> Tensor:
    """The lag of each point behind the one before it, which is infinite at the first."""
    return time.diff(dim=1, prepend=torch.full_like(time[:, :1], math.inf))


class _Observations(NamedTuple):
    """Noisy observations of a, sorted by time."""

    time: Tensor
    precisions: Tensor
    values: Tensor
    correlation: SerialCorrelation

    def predict(self, time: Tensor, previous_rank: Tensor, next_rank: Tensor | None) -> State:
        """a at `time`, given the points up to `previous_rank`, and those from `next_rank` on unless that is None."""
        state = self._predict_forward(time, previous_rank)
        if next_rank is None:
            return state
        # The process is reversible, so the backward filter is the forward filter of the reversed points.
        reversed_points = _Observations(
            self.time.flip(1), self.precisions.flip(1), self.values.flip(1), self.correlation
        )
        return state.combine(reversed_points._predict_forward(time, self.time.shape[1] - 1 - next_rank))

    def _predict_forward(self, time: Tensor, rank: Tensor) -> State:
        correlations = self.correlation.compute_correlations(_compute_steps(self.time))
        filtered = run_kalman_filter(correlations, self.precisions, self.values)
        valid_rank = rank.clamp(0, self.time.shape[1] - 1)
        lags = (time - self.time.gather(1, valid_rank)).where(rank >= 0, math.inf)
        return filtered.gather(valid_rank).propagate(self.correlation.compute_correlations(lags))


class _Window(NamedTuple):
    """The observations from the rank `start` on, and the predictor at their sorted `indices`."""

    observations: _Observations
    start: int
    indices: Tensor
    predictor: LinearPredictor

    def predict(self, time: Tensor, previous_rank: Tensor, next_rank: Tensor | None) -> State:
        next_rank = None if next_rank is None else next_rank - self.start
        return self.observations.predict(time, previous_rank - self.start, next_rank)
