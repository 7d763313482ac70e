"""The posterior given some points: a weight for each quadrature node, and at each node a Gaussian over z."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from . import solver
from .distributions import CoefficientDistribution, NodeDistribution, apply_by_group
from .leave_one_out import Residuals, compute_residuals
from .model import LinearGaussianModel, Problems
from .predictor import LinearPredictor
from .pruning import prune_nodes
from .quadrature import Nodes
from .regression import RegressionPosterior
from .solver import PosteriorSolver
lazy from .predictive import PosteriorPredictive

#: Tiles are this many times larger on a GPU, which has no small cache to fit and pays for each kernel launch.
GPU_TILE_FACTOR = 64
#: Decoding given latents makes one pass over its features, so its tiles are this many times larger.
_DECODING_TILE_FACTOR = 8


class Latent(NamedTuple):
    """Whole functions. `node` is a node's index `[..., tasks, 1]`, or u itself `[..., tasks, 1, u_dim]`."""

    node: Tensor
    z: Tensor


class Contamination(NamedTuple):
    """How each node departs from the clean model. A node's weight includes the density of its outliers."""

    #: `[tasks, nodes]`: the factor on the noise scale, and the index among `outliers`.
    noise_factor: Tensor
    outlier_set: Tensor
    #: Boolean `[sets, points, y_dim]`: the entries that the regression leaves out.
    outliers: Tensor


@dataclass(frozen=True)
class MixturePosterior:
    """p(node, z | points) for each task.

    The evidence is computed when it is first needed, since the graph of a long context is large and seldom used.
    """

    model: LinearGaussianModel
    #: With a leading axis of tasks.
    nodes: Nodes
    #: `[tasks, points, x_dim]`, in the basis's units.
    x: Tensor
    #: Float64 `[tasks, points, y_dim]`, with a value in the likelihood's support wherever `observed` is false.
    y: Tensor
    observed: Tensor
    #: Known noise scales of the leading points, in the units of f: `[tasks, points, y_dim]`, with 0 where unknown.
    noise_scale: Tensor | None = None
    contamination: Contamination | None = None
    #: `compute_log_joint`'s results, by whether they have a graph.
    _log_joints: dict[bool, Tensor] = field(default_factory=dict, init=False)

    @property
    def num_tasks(self) -> int:
        return len(self.x)

    @property
    def problems(self) -> Problems:
        """Every node of every task, task by task."""
        problems = Problems.from_grid(self.nodes.u)
        if self.contamination is None:
            return problems
        noise_factor, outlier_set, _ = self.contamination
        return problems._replace(noise_factor=noise_factor.flatten(), outlier_set=outlier_set.flatten())

    def select_tasks(self, index: Tensor) -> Self:
        """Of a posterior without contamination."""
        nodes = Nodes(self.nodes.u[index], self.nodes.log_weights[index])
        noise_scale = None if self.noise_scale is None else self.noise_scale[index]
        points = dict(x=self.x[index], y=self.y[index], observed=self.observed[index])
        return replace(self, nodes=nodes, noise_scale=noise_scale, **points)  # type: ignore[arg-type]

    def extend_nodes(self, nodes: Nodes, log_joint: Tensor, contamination: Contamination | None = None) -> Self:
        """With `nodes` that begin with its own u, and their `log_joint` without a graph. A zero weight disables one."""
        posterior = replace(self, nodes=nodes, contamination=contamination)
        posterior._log_joints[False] = log_joint
        return posterior

    def append_points(self, x: Tensor, y: Tensor, observed: Tensor) -> Self:
        """Given these points too, at the same nodes. Each task's own come first, and needless padding is dropped."""
        x, y, observed = (torch.cat(pair, dim=1) for pair in ((self.x, x), (self.y, y), (self.observed, observed)))
        is_missing = ~observed.any(2)
        order = is_missing.argsort(dim=1, stable=True)[:, : int((~is_missing).sum(1).max()), None]
        x, y, observed = (values.take_along_dim(order, dim=1) for values in (x, y, observed))
        return replace(self, x=x, y=y, observed=observed)

    # The nodes

    def compute_log_joint(self) -> Tensor:
        """log p(node) + log p(points | node): `[tasks, nodes]`. It is -inf at pruned nodes."""
        has_graph = torch.is_grad_enabled()
        if not has_graph and True in self._log_joints:
            return self._log_joints[True].detach()
        if has_graph not in self._log_joints:
            self._log_joints[has_graph] = self.compute_grid_evidence(self._find_active_nodes()) + self.nodes.log_weights
        return self._log_joints[has_graph]

    def compute_log_evidence(self, problems: Problems) -> Tensor:
        """log p(points | u): `[problems]`."""
        tiles = self.iterate_posteriors(problems, self.model.basis.count_active_features(self.x))
        return torch.cat([posterior.log_evidence for _, posterior in tiles])

    def get_node_distribution(self) -> NodeDistribution:
        """p(node | points), with batch shape `[tasks, 1]`."""
        return NodeDistribution(logits=self.compute_log_joint()[:, None], validate_args=False)

    def compute_standardized_residuals(self, node_index: Tensor) -> Tensor:
        """Each entry's leave-one-out z-score at its task's node `node_index`: `[tasks, points, y_dim]`."""
        first_problem = self.nodes.u.shape[1] * torch.arange(self.num_tasks, device=node_index.device)
        return self.compute_residuals(self.problems.select(first_problem + node_index)).z_score

    def compute_residuals(self, problems: Problems) -> Residuals:
        solvers = self.iterate_solvers(problems, self.model.basis.count_active_features(self.x))
        tiles = [compute_residuals(tile_solver) for _, tile_solver in solvers]
        return Residuals(*map(torch.cat, zip(*tiles, strict=True)))

    def compute_outlier_probability(self) -> Tensor:
        """Of each entry: `[tasks, points, y_dim]`."""
        if self.contamination is None:
            return torch.zeros_like(self.y)
        _, outlier_set, outliers = self.contamination
        weights = self.compute_log_joint().detach().softmax(1)
        set_weights = weights.new_zeros(len(outliers)).index_add(0, outlier_set.flatten(), weights.flatten())
        # Every set but the empty one belongs to one task.
        task_index = outlier_set.new_zeros(len(outliers)).scatter(0, outlier_set.flatten(), self.problems.task_index)
        return torch.zeros_like(self.y).index_add(0, task_index, set_weights[:, None, None] * outliers)

    def detach(self) -> Self:
        """The same posterior, whose nodes and weights are constants."""
        with torch.no_grad():
            log_joint = self.compute_log_joint()
        nodes = Nodes(self.nodes.u.detach(), self.nodes.log_weights.detach())
        detached = self.extend_nodes(nodes, log_joint, self.contamination)
        detached._log_joints[True] = log_joint
        return detached

    def compute_grid_evidence(self, active: Tensor) -> Tensor:
        """log p(points | node) where `active` `[tasks, nodes]` is true, and -inf elsewhere."""
        log_evidence = self.compute_log_evidence(self.problems.select(active.flatten()))
        return log_evidence.new_full(active.shape, -math.inf).masked_scatter(active, log_evidence)

    def prune_nodes(self, active: Tensor) -> Tensor:
        """Narrow the mask `[tasks, nodes]` by successive halving. A task's nodes must share their outliers."""
        if not self.nodes.u.is_floating_point():  # Components differ too much for a subset of the points to rank them.
            return active

        def compute_subset_evidence(indices: Tensor, active: Tensor) -> Tensor:
            subset = replace(self, x=self.x[:, indices], y=self.y[:, indices], observed=self.observed[:, indices])
            if self.noise_scale is not None:
                subset = replace(subset, noise_scale=self._pad(self.noise_scale)[:, indices])
            if self.contamination is not None:
                outliers = self.contamination.outliers[:, indices]
                subset = replace(subset, contamination=self.contamination._replace(outliers=outliers))
            return subset.compute_grid_evidence(active)

        return prune_nodes(compute_subset_evidence, active, int(self.observed.any(2).sum(1).min()))

    def _find_active_nodes(self) -> Tensor:
        active = self.nodes.log_weights != -math.inf
        return self.prune_nodes(active) if self.contamination is None else active

    # The coefficients

    def get_coefficient_distribution(self, node: Tensor) -> CoefficientDistribution:
        """p(z | node, points), in the primal form, whose factor does not depend on the order of the points."""
        problems, index = self.find_distinct_problems(node)
        tiles = self.iterate_posteriors(problems, self.model.basis.num_features, primal=True)
        posteriors = [posterior for _, posterior in tiles]
        means = torch.cat([posterior.mean[..., 0] for posterior in posteriors])
        return CoefficientDistribution(means, torch.cat([posterior.cholesky for posterior in posteriors]), index)

    def unwhiten(self, node: Tensor, noise: Tensor) -> Latent:
        """The functions that standard normal `noise` stands for."""
        if not self.x.shape[1]:
            return Latent(node, noise)
        return Latent(node, self.get_coefficient_distribution(node).unwhiten(noise))

    def compute_target_predictor(self, x: Tensor, problems: Problems, num_features: int) -> LinearPredictor:
        """f at the targets x `[tasks, points, x_dim]`, as a function of z."""
        return self.model.compute_predictor(x, problems, num_features)

    def make_predictive(self, x: Tensor, mask: Tensor) -> PosteriorPredictive:
        return PosteriorPredictive(self, x, mask)

    def decode(self, latent: Latent, x: Tensor, x_index: Tensor | None = None) -> Tensor:
        """The likelihood's inputs at x `[tasks, points, x_dim]`: `[..., tasks, points, y_dim, num_params]`.

        `x_index` gives the slice of x for each latent, if that is not its own task's.
        """
        problems, index = self.find_distinct_problems(latent.node, x_index)
        num_features = self.model.basis.count_active_features(x)
        entries_per_point = len(problems.u) * self.y.shape[2] * num_features
        z = latent.z[..., :num_features].double()
        outputs = []
        for x_slice in x.split(max(1, _DECODING_TILE_FACTOR * solver.TILE_SIZE // entries_per_point), dim=1):
            predictor = self.compute_target_predictor(x_slice, problems, num_features)
            offset = apply_by_group(torch.matmul, z, predictor.features.flatten(1, 2).double().mT, index)[..., 0, :]
            mean, parameters = (values[index[..., 0]] for values in (predictor.mean, predictor.likelihood_parameters))
            selected = LinearPredictor(mean, predictor.features, parameters)
            outputs.append(selected.get_outputs(offset.unflatten(-1, predictor.mean.shape[1:])))
        return torch.cat(outputs, dim=-3)

    def find_distinct_problems(self, node: Tensor, x_index: Tensor | None = None) -> tuple[Problems, Tensor]:
        """The distinct problems among a `Latent`'s `node`, and each entry's index among them.

        With `x_index`, which broadcasts against `node`, that replaces each task's index, and tasks share their nodes.
        """
        if node.is_floating_point():
            task_index = torch.arange(self.num_tasks, device=node.device)[:, None] if x_index is None else x_index
            shape = torch.broadcast_shapes(node.shape[:-1], task_index.shape)
            problems = Problems(node.expand(*shape, -1).reshape(shape.numel(), -1), task_index.expand(shape).flatten())
            return problems, torch.arange(shape.numel(), device=node.device).view(shape)
        num_nodes = self.nodes.u.shape[1]
        if x_index is None:
            first_problem = num_nodes * torch.arange(self.num_tasks, device=node.device)[:, None]
            keys, index = (first_problem + node).unique(return_inverse=True)
            return self.problems.select(keys), index
        keys, index = (node + num_nodes * x_index).unique(return_inverse=True)
        return Problems(self.nodes.u[0, keys % num_nodes], keys // num_nodes), index

    # Tiles of problems

    def iterate_posteriors(
        self, problems: Problems, num_features: int, primal: bool = False, num_target_points: int = 0
    ) -> Iterator[tuple[Problems, RegressionPosterior]]:
        """Tiles of `problems`, with their posteriors of z's first `num_features` coordinates."""
        if primal:  # The factor is then as large as the features of this many points.
            num_target_points = max(num_target_points, num_features // self.y.shape[2])
        for tile, tile_solver in self.iterate_solvers(problems, num_features, num_target_points):
            yield tile, tile_solver.solve(primal)

    def iterate_solvers(
        self, problems: Problems, num_features: int, num_target_points: int = 0
    ) -> Iterator[tuple[Problems, PosteriorSolver]]:
        """Tiles of `problems` whose features at the context, or at `num_target_points`, fit the cache."""
        num_rows = max(1, num_target_points, self.x.shape[1]) * self.y.shape[2]
        tile_size = solver.TILE_SIZE * (1 if self.x.is_cpu else GPU_TILE_FACTOR)
        for tile in problems.split(max(1, tile_size // (num_rows * num_features))):
            yield tile, self.make_solver(tile, num_features)

    def make_solver(self, problems: Problems, num_features: int) -> PosteriorSolver:
        def compute_predictor(indices: Tensor) -> LinearPredictor:
            predictor = self.model.compute_predictor(self.x[:, indices], problems, num_features)
            return self.apply_known_noise(predictor, problems, indices)

        y = self.y[problems.task_index]
        return PosteriorSolver(self.model.observation, compute_predictor, y, self.get_inliers(problems), num_features)

    def get_inliers(self, problems: Problems) -> Tensor:
        """The entries that each problem observes: `[problems, points, y_dim]`."""
        observed = self.observed[problems.task_index]
        if self.contamination is None or problems.outlier_set is None:
            return observed
        return observed & ~self._pad(self.contamination.outliers[problems.outlier_set])

    def apply_known_noise(
        self, predictor: LinearPredictor, problems: Problems, indices: Tensor | slice
    ) -> LinearPredictor:
        if self.noise_scale is None:
            return predictor
        scale = self._pad(self.noise_scale)[:, indices][problems.task_index]
        return self.model.observation.replace_noise_scale(predictor, scale, scale > 0)

    def _pad(self, values: Tensor) -> Tensor:
        """With zeros for the points that have been appended."""
        return F.pad(values, (0, 0, 0, self.y.shape[1] - values.shape[1]))
