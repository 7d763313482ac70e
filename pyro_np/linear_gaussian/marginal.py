"""The distribution of a task's points with u and z integrated out, and a cheaper estimate of its gradient."""

import copy
import math
from dataclasses import replace
from typing import Any, Protocol

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..resampling import resample_systematic
from .mixture import MixturePosterior
from .model import Problems
from .quadrature import Nodes, Quadrature
from .regression import RegressionPosterior

#: Auxiliary observations identify u well, so this many nodes drawn by them suffice for training.
_NUM_RESAMPLED_NODES = 16
#: A pass without a graph pays only if it spares at least this many nodes their gradient.
_MIN_SKIPPED_NODES = 2
#: Stands for a NaN log density, so that such a node is never drawn.
_MIN_LOG_PROB = -1e30


class AuxiliaryObservations(Protocol):
    """Further observed values of each task that are linear in z, such as a simulator's parameters."""

    def compute_prior_log_prob(self, u: Tensor) -> Tensor:
        """log p(values | u) of each task at each of `[nodes, u_dim]`: `[tasks, nodes]`."""

    def compute_log_prob(self, problems: Problems, posterior: RegressionPosterior) -> Tensor:
        """log p(values | u, points): `[problems]`."""


class MarginalDistribution(dist.TorchDistribution):
    """p(y | x, context) = sum_k p(u_k | context) integral p(y | x, u_k, z) p(z | u_k, context) dz.

    The batch shape is `[tasks, 1]` and the event shape `[points, y_dim]`. Entries that are not `observed` are ignored.
    With `auxiliary` observations, `log_prob` is the joint density of y and those. It costs one solve for each task and
    node: O(n F min(n, F)) for n points and F features.
    """

    arg_constraints = frozendict()  # type: ignore[assignment]
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self,
        context: MixturePosterior,
        x: Tensor,
        observed: Tensor,
        quadrature: Quadrature,
        auxiliary: AuxiliaryObservations | None = None,
    ) -> None:
        """`context` may have no points. `quadrature` is the one that gave its nodes."""
        self.context = context
        self.x = x
        self.observed = observed
        self.quadrature = quadrature
        self.auxiliary = auxiliary
        super().__init__(torch.Size([len(x), 1]), observed.shape[1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> MarginalDistribution:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        node = self.context.get_node_distribution().expand(self.batch_shape).sample(sample_shape)
        noise = torch.randn(*node.shape, self.context.model.basis.num_features, device=node.device)
        outputs = self.context.decode(self.context.unwhiten(node, noise), self.x)
        return self.context.model.observation.make_distribution(outputs).sample().unsqueeze(-3)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.estimate_log_prob(value, randomize_nodes=False, grad_nodes=None)

    def estimate_log_prob(self, value: Tensor, randomize_nodes: bool, grad_nodes: int | None) -> Tensor:
        """`log_prob` for training.

        With `randomize_nodes`, the quadrature draws new nodes. By Fisher's identity the gradient is the posterior mean
        of the nodes' gradients, so `grad_nodes` of them, resampled by weight, estimate it without bias. None takes all.
        """
        sample_shape = value.shape[:-4]
        samples = value.expand(*sample_shape, len(self.x), 1, *self.event_shape).unsqueeze(0).flatten(0, -5)
        log_probs = torch.stack([self._estimate_once(y[:, 0], randomize_nodes, grad_nodes) for y in samples])
        log_probs = log_probs.view(*sample_shape, -1, 1)
        return log_probs.expand(torch.broadcast_shapes(log_probs.shape, self.batch_shape))

    def _estimate_once(self, y: Tensor, randomize_nodes: bool, grad_nodes: int | None) -> Tensor:
        context = self.context
        y = y.double().where(self.observed, context.model.observation.likelihood.placeholder)
        joint = replace(
            context,
            x=torch.cat([context.x, self.x], dim=1),
            y=torch.cat([context.y, y], dim=1),
            observed=torch.cat([context.observed, self.observed], dim=1),
        )
        own_objective: Tensor | float = 0.0
        if randomize_nodes and self.auxiliary is not None and self.quadrature.approximates_normal:
            joint = replace(joint, nodes=self._resample_nodes(self.auxiliary))
        elif randomize_nodes:
            nodes, own_objective = self.quadrature.sample_training_nodes(joint)
            joint = replace(joint, nodes=nodes.to(self.x).expand(len(self.x)))
        log_evidence = self._estimate_log_evidence(joint, grad_nodes)
        if isinstance(own_objective, Tensor):  # It adds its gradient, and nothing to the value.
            log_evidence = log_evidence + (own_objective - own_objective.detach())
        if not context.x.shape[1]:
            return log_evidence
        return log_evidence - context.compute_log_joint().logsumexp(1)

    def _estimate_log_evidence(self, joint: MixturePosterior, grad_nodes: int | None) -> Tensor:
        problems = joint.problems
        log_prior = joint.nodes.log_weights
        num_tasks, num_nodes = log_prior.shape
        if grad_nodes is None or grad_nodes + _MIN_SKIPPED_NODES > num_nodes or not torch.is_grad_enabled():
            return (self._compute_terms(joint, problems).view_as(log_prior) + log_prior).logsumexp(1)
        with torch.no_grad():
            log_joint = self._compute_terms(joint, problems).view_as(log_prior) + log_prior
        node_index = resample_systematic(log_joint.softmax(1), grad_nodes)
        problem_index = node_index + num_nodes * torch.arange(num_tasks, device=node_index.device)[:, None]
        distinct, inverse = problem_index.unique(return_inverse=True)
        terms = self._compute_terms(joint, problems.select(distinct))[inverse] + log_prior.gather(1, node_index)
        surrogate = terms.mean(1)
        return log_joint.logsumexp(1) + (surrogate - surrogate.detach())

    def _compute_terms(self, joint: MixturePosterior, problems: Problems) -> Tensor:
        """log p(points, auxiliary observations | u): `[problems]`."""
        if self.auxiliary is None:
            return joint.compute_log_evidence(problems)
        tiles = joint.iterate_posteriors(problems, joint.model.basis.count_active_features(joint.x))
        return torch.cat(
            [posterior.log_evidence + self.auxiliary.compute_log_prob(tile, posterior) for tile, posterior in tiles]
        )

    def _resample_nodes(self, auxiliary: AuxiliaryObservations) -> Nodes:
        """Importance sampling among all nodes, by how well each explains the auxiliary observations alone."""
        u_dim = self.context.nodes.u.shape[2]
        with torch.no_grad():
            pool = self.quadrature.sample_nodes(u_dim, 1, self.x.device, self.quadrature.num_nodes).to(self.x).expand(1)
            log_proposal = auxiliary.compute_prior_log_prob(pool.u[0]).nan_to_num(_MIN_LOG_PROB).log_softmax(1)
            index = resample_systematic(log_proposal.softmax(1), _NUM_RESAMPLED_NODES)
        log_weights = pool.log_weights[0, index] - log_proposal.gather(1, index) - math.log(_NUM_RESAMPLED_NODES)
        return Nodes(pool.u[0, index], log_weights)
