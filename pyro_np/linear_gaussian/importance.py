"""Importance sampling over u from a learned proposal: SI-NP with z integrated out."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor

from ..checks import check_minimum
from ..numerics import make_normal_sobol_points
from .mixture import MixturePosterior
from .model import Problems
from .proposal import Gaussians, ProposalNetwork
from .quadrature import DEFAULT_NUM_NODES, Nodes, Quadrature, SobolQuadrature, sample_shifted_sobol_points

#: A proposal is widened by this factor, since weights are safe only under tails heavier than the posterior's.
_WIDENING = 1.15
#: A longer context takes the fixed nodes: finding neighbours is quadratic, and the proposal has seen no such task.
MAX_PROPOSAL_POINTS = 512
#: A task is refined if its effective sample size is below the first fraction of the proposed nodes, until it has
#: reached the second.
_MIN_ESS_FRACTION = 0.125
_TARGET_ESS_FRACTION = 0.35
_MAX_REFINEMENTS = 5
#: The first refinement adds this many nodes from the prior, and each later one twice the proposed number.
NUM_PRIOR_NODES = 64
#: A refinement tempers the weights, by powers of this ratio, until their effective size exceeds u's size by this.
_TEMPERING_RATIO = 0.7
_NUM_TEMPERATURES = 40
_EXTRA_EFFECTIVE_SIZE = 3
#: Keeps a fitted covariance positive definite, relative to its mean variance.
_COVARIANCE_JITTER = 1e-3
#: Counts and labels say little about u, and each node costs a Newton iteration, so training takes this fraction of the
#: nodes. On validation counts that scored the same; under Gaussian noise, even half of the nodes scored lower.
_NONCONJUGATE_TRAINING_FRACTION = 0.25
#: Training takes one node from the prior for every this many, so that a poor proposal cannot hide a mode.
_NODES_PER_PRIOR_NODE = 4
#: The sleep phase simulates this many tasks at the x of each training task.
_SIMULATIONS_PER_TASK = 4


class ImportanceQuadrature(SobolQuadrature):
    """Self-normalized importance sampling, with `num_proposed` quasi-random nodes from a learned q(u | points).

    Where the effective sample size is low, it adds nodes from the prior, and then from Gaussians fitted to the tempered
    weights, all under the deterministic mixture weights of "Adaptive Multiple Importance Sampling". The nodes are a
    function of one task's points, whatever their order or batch. `Exact` trains the proposal on tasks that it simulates
    from the model, as in the sleep phase of "The Wake-Sleep Algorithm for Unsupervised Neural Networks".

    Programs whose nodes must not move take `num_nodes` fixed Sobol nodes. `SobolQuadrature` is the exactly consistent
    choice, since here conditioning in two steps integrates over other nodes than conditioning in one.

    >>> net = pnp.LinearNP(1, 1, quadrature=pnp.linear_gaussian.ImportanceQuadrature(x_dim=1, y_dim=1, u_dim=3))
    """

    def __init__(
        self,
        num_nodes: int = DEFAULT_NUM_NODES,
        *,
        x_dim: int = 1,
        y_dim: int = 1,
        u_dim: int = 3,
        num_proposed: int = 16,
        width: int = 48,
    ) -> None:
        super().__init__(num_nodes)
        check_minimum(1, x_dim=x_dim, y_dim=y_dim, u_dim=u_dim, width=width)
        check_minimum(_NODES_PER_PRIOR_NODE, num_proposed=num_proposed)
        self.num_proposed = num_proposed
        self.proposal = ProposalNetwork(x_dim, y_dim, u_dim, width)

    def resize(self, num_nodes: int) -> Quadrature:
        """With the same proposal, and its number of nodes scaled alike."""
        SobolQuadrature(num_nodes)  # Refuses a bad count.
        resized = copy.copy(self)
        resized.num_nodes = num_nodes
        resized.num_proposed = max(_NODES_PER_PRIOR_NODE, self.num_proposed * num_nodes // self.num_nodes)
        resized.config = self.config | {"num_nodes": num_nodes, "num_proposed": resized.num_proposed}
        return resized

    def extra_repr(self) -> str:
        return f"num_nodes={self.num_nodes}, num_proposed={self.num_proposed}"

    def adapt(self, mixture: MixturePosterior) -> MixturePosterior:
        point_counts = mixture.observed.any(2).sum(1)
        is_proposed = (point_counts > 0) & (point_counts <= MAX_PROPOSAL_POINTS)
        if not is_proposed.any():
            return mixture
        if is_proposed.all():
            return self._propose(mixture)
        task_index = is_proposed.nonzero()[:, 0]
        fixed_index = (~is_proposed).nonzero()[:, 0]
        proposed = self._propose(_drop_padding(mixture.select_tasks(task_index)))
        nodes, log_joint = _merge_tasks(
            mixture, [(task_index, proposed), (fixed_index, mixture.select_tasks(fixed_index))]
        )
        return replace(mixture, nodes=nodes).extend_nodes(nodes, log_joint)

    def sample_training_nodes(self, mixture: MixturePosterior) -> tuple[Nodes, Tensor | float]:
        if not 0 < mixture.x.shape[1] <= MAX_PROPOSAL_POINTS:
            return super().sample_training_nodes(mixture)
        with torch.no_grad():
            proposal = self._encode(mixture).widen(_WIDENING)
        num_tasks, u_dim = proposal.loc.shape
        fraction = 1 if mixture.model.observation.is_conjugate else _NONCONJUGATE_TRAINING_FRACTION
        num_nodes = max(_NODES_PER_PRIOR_NODE, int(fraction * self.num_proposed))
        num_prior_nodes = num_nodes // _NODES_PER_PRIOR_NODE
        sources = [
            (proposal, num_nodes - num_prior_nodes),
            (Gaussians.make_standard(proposal.loc), num_prior_nodes),
        ]
        device = proposal.loc.device
        u = torch.cat(
            [q.transform(sample_shifted_sobol_points(num_tasks, count, u_dim, device)) for q, count in sources], 1
        )
        log_densities = [q.log_prob(u) + math.log(count) for q, count in sources]
        nodes = Nodes(u, _compute_log_prior(u) - torch.stack(log_densities).logsumexp(0))
        return nodes, self._compute_sleep_objective(mixture) if torch.is_grad_enabled() else 0.0

    def _encode(self, mixture: MixturePosterior) -> Gaussians:
        sizes = {"x_dim": mixture.x.shape[2], "y_dim": mixture.y.shape[2], "u_dim": mixture.nodes.u.shape[2]}
        for name, size in sizes.items():
            if self.config.get(name, size) != size:
                raise ValueError(f"the quadrature has {name}={self.config[name]}; the basis expects {size}")
        values, _ = mixture.model.observation.standardize(mixture.y)
        return self.proposal(mixture.x, values, mixture.observed)

    def _compute_sleep_objective(self, mixture: MixturePosterior) -> Tensor:
        """log q(u | a random subset of the points), for u and y simulated at each task's x: `[tasks]`."""
        with torch.no_grad():
            task_index = torch.arange(mixture.num_tasks, device=mixture.x.device).repeat(_SIMULATIONS_PER_TASK)
            simulated = mixture.select_tasks(task_index)
            u = torch.randn_like(simulated.nodes.u[:, 0])
            num_features = mixture.model.basis.count_active_features(mixture.x)
            predictor = mixture.model.compute_predictor(mixture.x, Problems(u, task_index), num_features)
            offset = predictor.project(mixture.y.new_empty(len(u), num_features, 1).normal_())
            y = mixture.model.observation.make_distribution(predictor.get_outputs(offset).nan_to_num()).sample()
            keep_probability = torch.rand_like(y[:, :1, :1]).sqrt()
            observed = simulated.observed & (torch.rand_like(y[..., :1]) < keep_probability)
        proposal = self._encode(replace(simulated, y=y, observed=observed))
        return proposal.log_prob(u[:, None].double()).view(_SIMULATIONS_PER_TASK, -1).mean(0)

    def _propose(self, mixture: MixturePosterior) -> MixturePosterior:
        proposal = self._encode(mixture).widen(_WIDENING)
        u = proposal.transform(make_normal_sobol_points(self.num_proposed, proposal.loc.shape[1]))
        log_density = proposal.log_prob(u) + math.log(self.num_proposed)
        proposed = replace(mixture, nodes=Nodes(u.to(mixture.x), _compute_log_prior(u) - log_density))
        with torch.no_grad():
            min_ess = _MIN_ESS_FRACTION * self.num_proposed
            needs_refinement = _compute_ess(proposed.compute_log_joint()) < min_ess
            if not needs_refinement.any():
                return proposed
            task_index = needs_refinement.nonzero()[:, 0]
            initial = Gaussians(proposal.loc[task_index], proposal.scale_tril[task_index])
            subset = proposed.select_tasks(task_index)
            log_evidence = proposed.compute_log_joint()[task_index] - subset.nodes.log_weights
            refined = self._refine(_drop_padding(subset), initial, log_evidence)
        all_tasks = torch.arange(mixture.num_tasks, device=task_index.device)
        return proposed.extend_nodes(*_merge_tasks(mixture, [(all_tasks, proposed), (task_index, refined)]))

    def _refine(self, mixture: MixturePosterior, proposal: Gaussians, log_evidence: Tensor) -> MixturePosterior:
        """Adaptive multiple importance sampling. A task stops taking nodes once its effective size suffices."""
        u = mixture.nodes.u.double()
        # Each proposal, with the log of the number of nodes that each task took from it.
        sources = [(proposal, u.new_full((len(u), 1), math.log(self.num_proposed)))]
        log_weights = mixture.nodes.log_weights
        is_active = torch.ones(len(u), dtype=torch.bool, device=u.device)
        for iteration in range(_MAX_REFINEMENTS):
            if iteration == 0:
                proposal = Gaussians.make_standard(proposal.loc)
                count = NUM_PRIOR_NODES
            else:
                proposal = _fit_tempered_gaussian(u, log_evidence + log_weights).widen(_WIDENING)
                count = 2 * self.num_proposed
            new_u = proposal.transform(make_normal_sobol_points(count, u.shape[2]))
            new_nodes = Nodes(new_u.to(mixture.x), torch.zeros_like(new_u[..., 0]))
            new_evidence = replace(mixture, nodes=new_nodes).compute_grid_evidence(is_active[:, None].expand(-1, count))
            sources.append((proposal, (count * is_active.double()).log()[:, None]))
            u = torch.cat([u, new_u], dim=1)
            log_evidence = torch.cat([log_evidence, new_evidence], dim=1).nan_to_num(-math.inf, neginf=-math.inf)
            log_density = torch.stack([q.log_prob(u) + log_count for q, log_count in sources]).logsumexp(0)
            log_weights = (_compute_log_prior(u) - log_density).where(log_evidence != -math.inf, -math.inf)
            is_active &= _compute_ess(log_evidence + log_weights) < _TARGET_ESS_FRACTION * self.num_proposed
            if not is_active.any():
                break
        return mixture.extend_nodes(Nodes(u.to(mixture.x), log_weights), log_evidence + log_weights)


def _compute_log_prior(u: Tensor) -> Tensor:
    return -(u.square() + math.log(2 * math.pi)).sum(-1) / 2


def _compute_ess(log_weights: Tensor) -> Tensor:
    """Along the last axis."""
    return 1 / log_weights.softmax(-1).square().sum(-1)


def _fit_tempered_gaussian(u: Tensor, log_weights: Tensor) -> Gaussians:
    """Moment matching, at the highest inverse temperature that leaves enough nodes to estimate a covariance."""
    u_dim = u.shape[2]
    tempered = log_weights * (_TEMPERING_RATIO ** torch.arange(_NUM_TEMPERATURES).to(u))[:, None, None]
    is_degenerate = _compute_ess(tempered) < u_dim + _EXTRA_EFFECTIVE_SIZE
    index = is_degenerate.sum(0).clamp(max=_NUM_TEMPERATURES - 1)
    weights = tempered[index, torch.arange(len(u), device=u.device)].softmax(1)[..., None]
    loc = (weights * u).sum(1)
    covariance = (weights * (u - loc[:, None])).mT @ (u - loc[:, None])
    jitter = _COVARIANCE_JITTER * covariance.diagonal(dim1=1, dim2=2).mean(1, keepdim=True).expand_as(loc)
    return Gaussians(loc, torch.linalg.cholesky_ex(covariance + jitter.diag_embed()).L)


def _drop_padding(mixture: MixturePosterior) -> MixturePosterior:
    return mixture.append_points(mixture.x[:, :0], mixture.y[:, :0], mixture.observed[:, :0])


def _merge_tasks(mixture: MixturePosterior, parts: list[tuple[Tensor, MixturePosterior]]) -> tuple[Nodes, Tensor]:
    """The nodes and log joint of each part at its task indices, padded with disabled nodes. Later parts overwrite."""
    num_nodes = max(part.nodes.u.shape[1] for _, part in parts)
    u = mixture.nodes.u.new_zeros(mixture.num_tasks, num_nodes, mixture.nodes.u.shape[2])
    log_weights = mixture.y.new_full(u.shape[:2], -math.inf)
    log_joint = log_weights.clone()
    for task_index, part in parts:
        count = part.nodes.u.shape[1]
        u[task_index, :count] = part.nodes.u
        log_weights[task_index, :count] = part.nodes.log_weights
        with torch.no_grad():
            log_joint[task_index, :count] = part.compute_log_joint()
    return Nodes(u, log_weights), log_joint
