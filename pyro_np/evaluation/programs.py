"""A `ProgramNP`'s measures. They describe its guide, with importance weights and no SMC."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..batch import Batch, Points
from ..infer import TaskImportance
from ..infer.equations import effective_sample_size, log_mean_weight
from ..infer.program import Particles
from ..infer.sites import remove_scale
from ..models import ProgramNP
from ..programs.batches import TaskGroups
from ..programs.distributions import to_position
from ..programs.simulations import SimulatedBatch
from ..programs.sleep import compute_log_guide
from ..resampling import resample_systematic

type Measures = Iterator[tuple[str, Tensor]]

COVERAGE_LEVEL = 0.9


def weigh_particles(net: ProgramNP, guide: Callable | None, points: Points, count: int) -> tuple[Tensor, Tensor]:
    """Positions `[count, tasks, size]` from `guide`, or else the network's own, and their log weights."""
    if guide is None or guide == net.guide:
        return net.compute_log_weights(points, count)
    batch = Batch(points.x[:, :0], points.y[:, :0], points.x, points.y, target_mask=points.mask)
    chunks: list[Particles] = []
    sampler = TaskImportance(net.model, remove_scale(guide), count, keep_latents=False, on_chunk=chunks.append)
    log_weights = sampler.run(batch).log_weights.cpu()
    positions = [to_position(net.program.structure, chunk.latents, (len(batch), 1)) for chunk in chunks]
    return torch.cat(positions), log_weights


def compute_posterior_measures(net: ProgramNP, guide: Callable | None, batch: Batch, num_particles: int) -> Measures:
    """Of the guide given all of each task's points. Each measure is `[tasks]`.

    "log_guide" is its log density of the latents that gave a simulation. With a density, "posterior_kl" estimates
    KL(posterior || guide) = E[log p(z, y) - log q(z | y)] - log p(y). The evidence is by importance sampling, which
    falls short for a poor guide, so the estimate errs upwards.
    """
    structure = net.program.structure
    points = batch.get_all_points()
    is_simulated = isinstance(batch, SimulatedBatch) and not structure.factors
    if isinstance(batch, SimulatedBatch):
        log_guide = compute_log_guide(net, guide or net.guide, batch).cpu()
        yield "log_guide", log_guide
    if not structure.has_density:
        return
    _, log_weights = weigh_particles(net, guide, points, num_particles)
    log_evidence = log_mean_weight(log_weights)
    yield "log_evidence", (log_evidence / points.mask.sum(1).cpu())[points.mask.any(1).cpu()]
    yield "ess", effective_sample_size(log_weights).nan_to_num(0)
    if is_simulated:
        groups = TaskGroups(net.program, points.x, points.mask)
        log_joint = groups.compute_log_densities(batch.sites[None], points.y[None]).log_joint[0]  # type: ignore[index]
        divergence = log_joint - log_guide - log_evidence
        yield "posterior_kl", divergence[divergence.isfinite()]


def compute_predictive_measures(
    net: ProgramNP, guide: Callable | None, batch: Batch, num_particles: int, point_sets: Sequence[str]
) -> Measures:
    """Scores of the targets given the context, with draws resampled from the guide's particles.

    The joint score of the held-out points is a difference of two evidences, so it needs no independence of the points.
    """
    position, log_weights = weigh_particles(net, guide, batch.context, num_particles)
    held_out_count = (batch.get_all_points().mask.sum(1) - batch.context_mask.sum(1)).cpu()
    log_evidence = log_mean_weight(weigh_particles(net, guide, batch.get_all_points(), num_particles)[1])
    if "held_out" in point_sets:
        yield "joint/held_out", ((log_evidence - log_mean_weight(log_weights)) / held_out_count)[held_out_count > 0]
    if not net.program.structure.terms_per_point:
        return
    index = resample_systematic(log_weights.T.softmax(1).nan_to_num(1), num_particles).T
    position = position.take_along_dim(index[..., None], dim=0)
    batch = batch.including_context()
    conditioned = net.conditioned.from_batch(net, batch.drop_targets(), one_task=False)
    assert batch.target_in_context is not None
    is_held_out = batch.target_mask & ~batch.target_in_context
    subsets = {"all": batch.target_mask, "held_out": is_held_out, "context": batch.target_mask & ~is_held_out}
    prediction = conditioned.predict_at(position, num_particles, batch.x_target, batch.target_mask)
    y = batch.targets.y
    marginals = prediction.marginal_log_prob(y)
    for name in point_sets:
        counts = subsets[name].sum(1)
        yield f"marginal/{name}", (marginals.where(subsets[name], 0).sum(1) / counts)[counts > 0]
        if name != "held_out":
            joint = prediction.compute_joint_log_probs(y, [subsets[name]])[0]
            yield f"joint/{name}", (joint / counts)[counts > 0]
    entries = batch.targets.observed & is_held_out[..., None]
    if entries.any():
        yield "rmse", (prediction.mean - y)[entries].square().mean().sqrt()
        if not net.program.structure.has_discrete_y:
            yield "coverage", (2 * prediction.cdf(y.nan_to_num())[entries] - 1).abs() <= COVERAGE_LEVEL
