"""Variational EM for `MixedEffectsBasis`.

With fixed effects beta, hyperparameters theta and series s, it raises the lower bound

    E_q [ sum_s log p(y_s | beta, theta) ] - KL(q(beta) || p(beta)) + log p(theta).

The E-step gives the Gaussian q(beta). The M-step moves theta by L-BFGS, with the expectation estimated from one draw
of beta for each series. Integrating beta out keeps few series from understating their variance, as REML does: see
"Random-Effects Models for Longitudinal Data". A round costs about 15 solves of every series at its active nodes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...bases import MixedEffectsBasis
from ...batch import Points
from ...linear_gaussian import (
    LinearPredictor,
    Nodes,
    ObservationModel,
    PosteriorSolver,
    Problems,
    RegressionPosterior,
)
from ...linear_gaussian.correlated import ResidualFilter
from ...resampling import resample_systematic
from .population import PopulationPosterior

_LBFGS_ITERATIONS = 12
_LBFGS_TOLERANCE = 1e-3
#: Stands for a loss that is not finite, so that the line search backtracks.
_MAX_LOSS = 1e30
#: A node is active for a series in the M-step if it has at least this weight, or is among that series' best few.
#: Long series are costly, so only their best node is always active.
_MIN_ACTIVE_WEIGHT = 0.01
_MIN_ACTIVE_NODES = 3
#: The gradient and Hessian of each series are averaged over this many nodes, resampled by weight.
_NUM_HESSIAN_NODES = 2
#: A prior standard deviation so small that a solve only measures the derivatives in the fixed effects.
_PROBE_SCALE = 1e-3
#: With fewer series than this, the draws of the fixed effects are antithetic, which removes the linear term's noise.
_MAX_ANTITHETIC_SERIES = 32
#: Newton steps on the fixed effects before the first round, if the likelihood is not conjugate.
_NUM_INITIAL_NEWTON_STEPS = 3
#: Long series determine the hyperparameters from about this many rows, so their M-step takes no more series than that.
_MAX_LONG_SERIES_ROWS = 2_500


class Expansion(NamedTuple):
    """The log-likelihood at the fixed effects' current mean, with its gradient and negative Hessian."""

    log_likelihood: Tensor
    gradient: Tensor
    precision: Tensor


class VariationalEMState:
    """The data and the variational parameters. Its steps change `basis`, which is in float64."""

    def __init__(self, basis: MixedEffectsBasis, observation: ObservationModel, groups: Sequence[Points]) -> None:
        """The x of `groups` is in the basis's units."""
        self.basis = basis
        self.observation = observation
        self.groups = [SeriesGroup(basis, observation, points) for points in groups]
        self.population = PopulationPosterior(basis)
        self.antithetic = sum(len(points.x) for points in groups) < _MAX_ANTITHETIC_SERIES
        #: Those of the basis, and any of the likelihood that have a prior.
        self.parameters = list(basis.parameters())
        self.parameters += [value for name, value in observation.likelihood.named_parameters() if "whitened" in name]
        if basis.serial_correlation:
            self.antithetic = False
            self._limit_m_step(_MAX_LONG_SERIES_ROWS)

    def get_state(self) -> list[Tensor]:
        return [
            self.population.proposal_loc,
            self.population.proposal_scale,
            *(group.observed for group in self.groups),
        ]

    def initialize_population(self, nodes: Nodes) -> None:
        for _ in range(1 if self.observation.is_conjugate else _NUM_INITIAL_NEWTON_STEPS):
            self.run_e_step(nodes)

    @torch.no_grad()
    def run_e_step(self, nodes: Nodes) -> float:
        """Update q(beta). Returns the log evidence, less the hyperparameters' penalty."""
        expansions = [group.compute_gradient_and_hessian(nodes) for group in self.groups]
        totals = (torch.stack(terms).sum(0) for terms in zip(*expansions, strict=True))
        return self.population.update(*totals) - self._compute_penalty().item()

    def run_m_step(self) -> None:
        """Optimize the hyperparameters, on the nodes that the latest E-step left active."""
        groups = [group for group in self.groups if group.in_m_step.any()]
        with torch.no_grad():
            for group in groups:
                group.sample_population_errors(self.antithetic)

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = self._compute_penalty()
            loss.backward()
            for group in groups:  # One backward pass each, so that only one group's graph is held.
                group_loss = -group.compute_expected_log_evidence()
                group_loss.backward()
                loss = loss + group_loss
            return loss.detach().nan_to_num(_MAX_LOSS, _MAX_LOSS)

        optimizer = torch.optim.LBFGS(
            self.parameters,
            max_iter=_LBFGS_ITERATIONS,
            tolerance_change=_LBFGS_TOLERANCE,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(compute_loss)
        optimizer.zero_grad()

    def _limit_m_step(self, max_rows: int) -> None:
        lengths = torch.cat([group.observed.any(2).sum(1) for group in self.groups]).cpu()
        order = torch.randperm(len(lengths))
        is_included = (lengths[order].cumsum(0) - lengths[order] < max_rows)[order.argsort()]
        for group, mask in zip(self.groups, is_included.split([len(group.y) for group in self.groups]), strict=True):
            group.in_m_step.copy_(mask)

    def _compute_penalty(self) -> Tensor:
        """-log p(theta) up to a constant, since the parameters are whitened."""
        return torch.nn.utils.parameters_to_vector(self.parameters).square().sum() / 2


class SeriesGroup:
    """Series of similar length, which are solved together."""

    #: The latest E-step's nodes, and which of them are active for each series: `[series, nodes]`.
    nodes: Nodes
    active: Tensor
    #: Draws of the population curve's error at each active problem's points: `[draws, problems, points, y_dim]`.
    population_errors: Tensor

    def __init__(self, basis: MixedEffectsBasis, observation: ObservationModel, points: Points) -> None:
        self.basis = basis
        self.observation = observation
        self.x = points.x
        self.all_observed = points.observed
        #: The entries that training uses.
        self.observed = points.observed.clone()
        self.y = points.y.where(self.observed, observation.likelihood.placeholder)
        self.design = basis.compute_design_matrices(points.x)
        self.in_m_step = torch.ones(len(self.y), dtype=torch.bool, device=self.y.device)
        #: Common random numbers for the draws of the fixed effects.
        self.noise = torch.randn(len(basis.population_root), len(self.y), dtype=torch.float64, device=self.y.device)

    def compute_gradient_and_hessian(self, nodes: Nodes) -> Expansion:
        """Also selects the active nodes."""
        self.nodes = nodes.expand(len(self.y))
        problems = Problems.from_grid(self.nodes.u)
        log_evidence = self._solve(self._compute_predictor(problems), problems.task_index).log_evidence
        log_joint = log_evidence.view_as(self.nodes.log_weights) + self.nodes.log_weights
        weights = log_joint.softmax(1)
        num_series, num_nodes = weights.shape
        min_active = 1 if self.basis.serial_correlation else min(_MIN_ACTIVE_NODES, num_nodes)
        threshold = weights.topk(min_active).values[:, -1:].clamp(max=_MIN_ACTIVE_WEIGHT)
        self.active = (weights >= threshold) & (weights > 0) & self.in_m_step[:, None]

        node_index = resample_systematic(weights, _NUM_HESSIAN_NODES, offset=0.5)
        first_problem = num_nodes * torch.arange(num_series, device=weights.device)[:, None]
        problem_index, counts = (first_problem + node_index).unique(return_counts=True)
        gradients, precisions = self._probe_fixed_effects(problems.select(problem_index))
        fractions = counts[:, None, None] / _NUM_HESSIAN_NODES
        gradient = (fractions * gradients).sum(0)[:, 0]
        return Expansion(log_joint.logsumexp(1).sum(), gradient, (fractions * precisions).sum(0))

    def sample_population_errors(self, antithetic: bool) -> None:
        coefficients = (self.basis.population_root @ self.noise).T.unflatten(1, self.basis.population_mean.shape)
        errors = (self.design.population @ coefficients.mT)[self._get_active_problems().task_index]
        self.population_errors = torch.stack([errors, -errors]) if antithetic else errors[None]

    def compute_expected_log_evidence(self) -> Tensor:
        """sum_s log sum_k p(u_k) exp E_q log p(y_s | u_k, beta), over the active nodes."""
        problems = self._get_active_problems()
        num_draws = len(self.population_errors)
        predictor = self._compute_predictor(problems).map(
            lambda values: values.expand(num_draws, *values.shape).flatten(0, 1)
        )
        predictor = replace(predictor, mean=predictor.mean + self.population_errors.flatten(0, 1))
        log_evidence = self._solve(predictor, problems.task_index.repeat(num_draws)).log_evidence
        expected = log_evidence.view(num_draws, -1).mean(0)
        by_node = expected.new_full(self.active.shape, -math.inf).masked_scatter(self.active, expected)
        return (by_node + self.nodes.log_weights)[self.in_m_step].logsumexp(1).sum()

    def _probe_fixed_effects(self, problems: Problems) -> tuple[Tensor, Tensor]:
        """Each problem's gradient and negative Hessian in the fixed effects, with its random effects integrated out.

        The fixed effects are appended to z with a tiny prior scale. The last block of the primal Cholesky factor is
        then the factor of their Schur complement: the identity plus the scaled Hessian.
        """
        predictor = self._compute_predictor(problems)
        output_selector = _PROBE_SCALE * torch.eye(self.basis.y_dim).to(self.y)[..., None]
        probes = (self.design.population[problems.task_index, :, None, None] * output_selector).flatten(3)
        extended = replace(predictor, features=torch.cat([predictor.features, probes], dim=-1))
        posterior = self._solve(extended, problems.task_index, primal=True)
        fixed = slice(predictor.features.shape[-1], None)
        block = posterior.cholesky[:, fixed, fixed]
        identity = torch.eye(block.shape[-1]).to(block)
        return block @ posterior.whitened[:, fixed] / _PROBE_SCALE, (block @ block.mT - identity) / _PROBE_SCALE**2

    def _get_active_problems(self) -> Problems:
        return Problems.from_grid(self.nodes.u).select(self.active.flatten())

    def _compute_predictor(self, problems: Problems) -> LinearPredictor:
        return self.observation.adapt(self.basis.compute_series_predictor(self.design, problems.task_index, problems.u))

    def _solve(self, predictor: LinearPredictor, series_index: Tensor, primal: bool = False) -> RegressionPosterior:
        y = self.y[series_index]
        solver = PosteriorSolver.from_predictor(self.observation, predictor, y, self.observed[series_index])
        if self.basis.serial_correlation:
            time = self.design.time[series_index, :, 0]
            solver = ResidualFilter(solver, time, self.basis.compute_serial_correlation()).make_solver()
        return solver.solve(primal)
