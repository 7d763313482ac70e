"""A contaminated likelihood: each task may have much more noise than expected, and each entry may be an outlier.

    noise scale = factor x the model's,   factor in {1, 2, 4, 8, 16, 32}
    an outlier  ~ Cauchy(the task's median, 3),   in the units of f, independently of f

See Box and Tiao's "A Bayesian Approach to Some Outlier Problems". A *scenario* is a factor and a set of outliers. There
are too many to sum over, so a greedy search on leave-one-out residuals finds the few that have weight, and they become
further nodes of the mixture. A task whose residuals look clean costs one extra solve, and its answers do not change.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics import make_normal_sobol_points
from .leave_one_out import Residuals
from .mixture import Contamination, MixturePosterior
from .quadrature import Nodes

#: A ladder in steps of 3 leaves a noise between two rungs poorly fitted.
NOISE_FACTORS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
#: The prior odds of each factor above 1, of a task's first outlier, and of each further one.
_NOISE_ODDS = 1e-3
_FIRST_OUTLIER_ODDS = 1e-3
_FURTHER_OUTLIER_ODDS = 0.03
_OUTLIER_SCALE = 3.0
#: At most one observed entry in this many is an outlier. Beyond that the data are in other units.
_ENTRIES_PER_OUTLIER = 4
#: A task is searched if its largest residual would occur in about this fraction of clean tasks or fewer.
_OUTLIER_FALSE_ALARM_RATE = 1 / 300
#: It is also searched if twice the noise would have at least these posterior odds, were its residuals independent.
_MIN_NOISE_ODDS = 0.03
#: The search scores scenarios at the best clean nodes and the first fixed ones. Long contexts get one of each.
_NUM_BEST_PROBES = 3
_NUM_FIXED_PROBES = 7
_MAX_PROBED_POINTS = 512
#: It ends after this many rounds, or this many in a row without a better scenario.
_MAX_ROUNDS = 24
_MAX_STALLED_ROUNDS = 2
#: A round adds the entries whose squared residual is at least this fraction of the largest. An outlier inflates its
#: neighbours' residuals too, but less than its own.
_ADMISSION_FRACTION = 0.6
#: This many scenarios are kept, if they score within this many nats of the best. The probes are coarse.
_NUM_SCENARIOS = 3
_SCORE_MARGIN = 12.0


class Scenarios(NamedTuple):
    """Each is `[tasks, scenarios, ...]`."""

    noise_factor: Tensor
    outliers: Tensor
    #: The log of the prior odds and of the outliers' density. It is -inf for padding.
    log_weight: Tensor


def flag_tasks(z_scores: Tensor, observed: Tensor) -> Tensor:
    """The mask of the tasks whose leave-one-out z-scores `[tasks, points, y_dim]` call for a search."""
    squared_z = z_scores.square().where(observed, 0).flatten(1)
    counts = observed.flatten(1).sum(1).clamp(min=1)
    has_outlier = squared_z.amax(1) > 2 * (counts / _OUTLIER_FALSE_ALARM_RATE).log()
    doubling_log_odds = (1 - 1 / 4) / 2 * squared_z.sum(1) - counts * math.log(2) + math.log(_NOISE_ODDS)
    return has_outlier | (doubling_log_odds > math.log(_MIN_NOISE_ODDS))


@torch.no_grad()
def find_scenarios(clean: MixturePosterior, fixed: MixturePosterior) -> tuple[Tensor, Scenarios] | None:
    """The indices of the tasks that may be contaminated, and their scenarios. None if there are no such tasks.

    `clean` is the posterior without contamination, and `fixed` the same at the quadrature's fixed nodes.
    """
    if not clean.y.shape[1]:
        return None
    log_joint = clean.compute_log_joint()
    z_scores = clean.compute_standardized_residuals(log_joint.nan_to_num(-math.inf).argmax(1))
    task_index = flag_tasks(z_scores, clean.observed).nonzero()[:, 0]
    if not len(task_index):
        return None
    is_long = clean.observed.any(2).sum(1)[task_index] > _MAX_PROBED_POINTS
    best_index = log_joint[task_index].topk(min(_NUM_BEST_PROBES, log_joint.shape[1])).indices
    probes = torch.cat(
        [clean.nodes.u[task_index[:, None], best_index], fixed.nodes.u[task_index, :_NUM_FIXED_PROBES]], 1
    )
    probe_mask = torch.ones(probes.shape[:2], dtype=torch.bool, device=probes.device)
    probe_mask[is_long] = False
    probe_mask[:, [0, best_index.shape[1]]] = True
    return task_index, _search_scenarios(fixed.select_tasks(task_index), probes, probe_mask)


@torch.no_grad()
def _compute_scenario_log_joint(fixed: MixturePosterior, scenarios: Scenarios) -> Tensor:
    """At every fixed node under every scenario: `[tasks, scenarios, nodes]`."""
    num_tasks, num_scenarios = scenarios.log_weight.shape
    log_joint = fixed.y.new_full((num_tasks, num_scenarios, fixed.nodes.log_weights.shape[1]), -math.inf)
    task_index, scenario_index = (scenarios.log_weight != -math.inf).nonzero().unbind(1)
    if not len(task_index):
        return log_joint
    copies = fixed.select_tasks(task_index)
    outliers = scenarios.outliers[task_index, scenario_index]
    active = copies.nodes.log_weights != -math.inf
    copies = _apply_one_scenario(copies, scenarios.noise_factor[task_index, scenario_index], outliers)
    copies = replace(copies, nodes=_perturb_nodes(fixed, copies.nodes, copies.problems.noise_factor))
    active = copies.prune_nodes(active)
    log_weights = copies.nodes.log_weights + scenarios.log_weight[task_index, scenario_index, None]
    log_joint[task_index, scenario_index] = copies.compute_grid_evidence(active) + log_weights
    return log_joint


def add_contamination(clean: MixturePosterior, fixed: MixturePosterior) -> MixturePosterior:
    """`clean`, followed by the nodes of `fixed` under each scenario that has weight."""
    result = find_scenarios(clean, fixed)
    if result is None:
        return clean
    task_index, scenarios = result
    log_joint = _compute_scenario_log_joint(fixed.select_tasks(task_index), scenarios)
    _, num_scenarios, num_nodes = log_joint.shape

    def append(clean_values: Tensor, searched_values: Tensor, padding: float) -> Tensor:
        """`[tasks, clean nodes]` and `[searched tasks, scenarios, nodes or 1]` -> `[tasks, all nodes]`."""
        values = clean_values.new_full((clean.num_tasks, num_scenarios, num_nodes), padding)
        values[task_index] = searched_values.to(values)
        return torch.cat([clean_values, values.flatten(1)], dim=1)

    with torch.no_grad():
        clean_log_joint = clean.compute_log_joint()
    clean_log_weights = clean.nodes.log_weights.masked_fill(clean_log_joint == -math.inf, -math.inf)
    log_weights = fixed.nodes.log_weights[task_index, None] + scenarios.log_weight[..., None]
    nodes = Nodes(
        torch.cat([clean.nodes.u, *[fixed.nodes.u] * num_scenarios], dim=1),
        append(clean_log_weights, log_weights.masked_fill(log_joint == -math.inf, -math.inf), -math.inf),
    )
    outliers = scenarios.outliers.flatten(0, 1)
    outlier_set = 1 + torch.arange(len(outliers), device=outliers.device).view(-1, num_scenarios, 1)
    contamination = Contamination(
        noise_factor=append(torch.ones_like(clean_log_joint), scenarios.noise_factor[..., None], 1),
        outlier_set=append(torch.zeros_like(clean_log_joint, dtype=torch.long), outlier_set, 0),
        outliers=torch.cat([torch.zeros_like(outliers[:1]), outliers]),
    )
    nodes = _perturb_nodes(fixed, nodes, contamination.noise_factor)
    return clean.extend_nodes(nodes, append(clean_log_joint, log_joint, -math.inf), contamination)


def apply_best_scenario(fixed: MixturePosterior) -> MixturePosterior:
    """For a program whose nodes must not change: the most probable scenario, as known noise scales and missing entries.

    The noise scales are those of the scenario's best node.
    """
    contaminated = add_contamination(fixed, fixed)
    if contaminated.contamination is None:
        return fixed
    with torch.no_grad():
        log_joint = contaminated.compute_log_joint()
        first_problem = log_joint.shape[1] * torch.arange(len(log_joint), device=log_joint.device)
        best = contaminated.problems.select(first_problem + log_joint.argmax(1))
        assert best.noise_factor is not None
        predictor = fixed.model.compute_predictor(fixed.x, best, fixed.model.basis.count_active_features(fixed.x))
        noise_scale = fixed.model.observation.compute_noise_scale(predictor) * (best.noise_factor > 1)[:, None, None]
    known_scale = noise_scale if fixed.noise_scale is None else fixed.noise_scale
    return replace(fixed, observed=contaminated.get_inliers(best), noise_scale=known_scale)


def compute_outlier_log_weights(mixture: MixturePosterior) -> Tensor:
    """log [ prior odds x density ] of each entry as a further outlier, in the units of y: `[tasks, points, y_dim]`."""
    values, log_jacobian = mixture.model.observation.standardize(mixture.y.detach())
    median = values.where(mixture.observed, math.nan).nanmedian(1, keepdim=True).values.nan_to_num()
    log_density = -((values - median) / _OUTLIER_SCALE).square().log1p() - math.log(math.pi * _OUTLIER_SCALE)
    return math.log(_FURTHER_OUTLIER_ODDS) + log_density + log_jacobian


def _perturb_nodes(fixed: MixturePosterior, nodes: Nodes, noise_factor: Tensor | None) -> Nodes:
    """Append the basis's further coordinates to `nodes`, which end in copies of those of `fixed`.

    They continue the Sobol points where the noise factor exceeds 1, and are zero elsewhere.
    """
    count = fixed.model.basis.num_perturbations
    if not count or noise_factor is None:
        return nodes
    _, num_fixed, u_dim = fixed.nodes.u.shape
    point_index = torch.arange(-nodes.u.shape[1], 0) % num_fixed
    perturbations = make_normal_sobol_points(num_fixed, u_dim + count)[point_index, u_dim:].to(nodes.u)
    is_noisy = noise_factor.view(*nodes.log_weights.shape, 1) > 1
    return nodes._replace(u=torch.cat([nodes.u, perturbations * is_noisy], dim=2))


def _search_scenarios(mixture: MixturePosterior, probes: Tensor, probe_mask: Tensor) -> Scenarios:
    """Alternate between scoring every noise factor at the `probes` of u, and revising the outliers at the best."""
    num_tasks = mixture.num_tasks
    factors = mixture.y.new_tensor(NOISE_FACTORS if mixture.noise_scale is None else NOISE_FACTORS[:1])
    factor_log_odds = math.log(_NOISE_ODDS) * (factors > 1)
    entry_log_weights = compute_outlier_log_weights(mixture)
    outliers = torch.zeros_like(mixture.observed)
    stalled_rounds = torch.zeros(num_tasks, dtype=torch.long, device=factors.device)
    best_scores = factors.new_full((num_tasks,), -math.inf)
    visited_outliers: list[Tensor] = []
    visited_log_weights = []
    visited_scores = []
    for _ in range(_MAX_ROUNDS):
        is_searching = stalled_rounds < _MAX_STALLED_ROUNDS
        for earlier in visited_outliers:
            is_searching &= (earlier != outliers).flatten(1).any(1)
        stalled_rounds[~is_searching] = _MAX_STALLED_ROUNDS
        if not is_searching.any():
            break
        first_outlier_cost = math.log(_FIRST_OUTLIER_ODDS / _FURTHER_OUTLIER_ODDS) * outliers.flatten(1).any(1)
        outlier_log_weight = entry_log_weights.where(outliers, 0).sum((1, 2)) + first_outlier_cost
        log_weights = outlier_log_weight[:, None] + factor_log_odds
        grid = _make_probe_grid(mixture, probes, factors, outliers)
        active = (is_searching[:, None] & probe_mask).repeat(1, len(factors))
        log_evidence = grid.compute_grid_evidence(active).nan_to_num(-math.inf, neginf=-math.inf)
        scores = log_evidence.view(num_tasks, len(factors), -1) + log_weights[..., None]
        visited_outliers.append(outliers)
        visited_log_weights.append(log_weights)
        visited_scores.append(scores.amax(2))

        round_scores, best_index = scores.flatten(1).max(1)
        stalled_rounds = (stalled_rounds + 1).where(round_scores <= best_scores, 0)
        best_scores = best_scores.maximum(round_scores)
        searching = is_searching.nonzero()[:, 0]
        residuals = grid.compute_residuals(grid.problems.select(searching * active.shape[1] + best_index[searching]))
        outliers = outliers.clone()
        outliers[searching] = _revise_outliers(
            outliers[searching], mixture.observed[searching], residuals, entry_log_weights[searching]
        )

    all_scores = torch.cat(visited_scores, dim=1)
    all_scores[:, 0] = -math.inf  # The clean scenario, whose nodes the mixture has already.
    top_scores, index = all_scores.topk(min(_NUM_SCENARIOS, all_scores.shape[1]))
    is_kept = top_scores > best_scores[:, None] - _SCORE_MARGIN
    log_weight = torch.cat(visited_log_weights, dim=1).gather(1, index).where(is_kept, -math.inf)
    tasks = torch.arange(num_tasks, device=index.device)[:, None]
    return Scenarios(
        factors[index % len(factors)], torch.stack(visited_outliers)[index // len(factors), tasks], log_weight
    )


def _revise_outliers(outliers: Tensor, observed: Tensor, residuals: Residuals, entry_log_weights: Tensor) -> Tensor:
    """Readmit the entries that are more probable as inliers, and exclude the worst of the others.

    The very worst is tried even where it does not pay at this noise factor, since it may at a smaller one.
    """
    prefers_outlier = entry_log_weights > residuals.log_density
    squared_z = residuals.z_score.square().where(observed & ~outliers, -math.inf)
    largest = squared_z.amax((1, 2), keepdim=True)
    is_new = (squared_z == largest) | (prefers_outlier & (squared_z >= _ADMISSION_FRACTION * largest))
    revised = observed & ((outliers & prefers_outlier) | is_new)
    max_count = observed.sum((1, 2), keepdim=True) // _ENTRIES_PER_OUTLIER
    for candidate in outliers | (squared_z == largest), outliers:
        revised = revised.where(revised.sum((1, 2), keepdim=True) <= max_count, candidate)
    return revised


def _make_probe_grid(mixture: MixturePosterior, probes: Tensor, factors: Tensor, outliers: Tensor) -> MixturePosterior:
    """A node for each factor and each probe, in that order."""
    u = torch.cat([probes] * len(factors), dim=1)
    noise_factor = factors.repeat_interleave(probes.shape[1]).expand(len(u), -1)
    return _apply_one_scenario(replace(mixture, nodes=Nodes(u, torch.zeros_like(noise_factor))), noise_factor, outliers)


def _apply_one_scenario(mixture: MixturePosterior, noise_factor: Tensor, outliers: Tensor) -> MixturePosterior:
    """Every node of a task gets that task's `outliers`, and `noise_factor` `[tasks]` or `[tasks, nodes]`."""
    shape = mixture.nodes.log_weights.shape
    outlier_set = torch.arange(len(outliers), device=outliers.device)[:, None].expand(shape)
    return replace(
        mixture, contamination=Contamination(noise_factor.reshape(shape[0], -1).expand(shape), outlier_set, outliers)
    )
