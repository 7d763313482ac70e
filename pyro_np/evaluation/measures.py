"""The named measures of one batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..batch import Batch
from ..infer import AnnealedImportance, TaskImportance
from ..infer.equations import effective_sample_size, log_mean_weight
from ..infer.pareto import pareto_k, pareto_threshold
from ..infer.program import Particles
from ..infer.sites import remove_scale
from ..models import Conditioned, NeuralProcess, autoregressive, latents
from ..source import EvaluationFold
from .marginals import ExactMarginals, Marginals, SampledMarginals

#: Each is a name, and values whose mean is reported.
type Measures = Iterator[tuple[str, Tensor]]

COVERAGE_LEVEL = 0.9
#: Annealed chains are few, so the marginals then take at least this many draws from the prior.
_MIN_PRIOR_DRAWS = 32


@dataclass
class Scorer:
    """`evaluate`'s options, and the statistics that it pools over all batches."""

    guide: Callable | None
    num_particles: int
    annealing_steps: int | None
    autoregressive: bool
    summed: bool
    points: Sequence[str]
    #: For each held-out output, the mass of the smallest central interval that covers it.
    covering_levels: list[Tensor] = field(default_factory=list)
    prior_variances: list[Tensor] = field(default_factory=list)

    @property
    def prior_draws(self) -> int:
        return self.num_particles if self.annealing_steps is None else max(self.num_particles, _MIN_PRIOR_DRAWS)

    def compute_measures(self, fold: EvaluationFold[NeuralProcess], original: Batch) -> Measures:
        net = fold.net
        batch = original.including_context().packed()
        mask = batch.targets.mask
        if batch.target_in_context is None or not mask.any():
            return
        subsets = {"all": mask, "held_out": mask & ~batch.target_in_context, "context": mask & batch.target_in_context}
        known = net.prepare(batch)
        marginals = self._compute_marginals(known, subsets)
        for points in self.points:
            if subsets[points].any():
                yield from self._score_subset(known, marginals, points, subsets[points])
        yield from self._measure_errors(fold, batch, marginals, marginals.observed & subsets["held_out"][..., None])
        if net.latent_dim and not net.marginalizes_latents:
            self.prior_variances.append(_compute_prior_variance(known))
            yield "prior_trace", self.prior_variances[-1].sum(1)
        if self.autoregressive:
            yield (
                "autoregressive/held_out",
                _divide_by_points(autoregressive.log_prob(net, original), subsets["held_out"]),
            )
        if batch.process is not None:
            yield from _score_true_process(net, batch.to("cpu"), {name: mask.cpu() for name, mask in subsets.items()})

    def _compute_marginals(self, known: Conditioned, subsets: dict[str, Tensor]) -> Marginals:
        if known.net.marginalizes_latents:
            return ExactMarginals(known, {points: subsets[points] for points in self.points})
        marginals = SampledMarginals(known, subsets)
        _run_importance_sampling(known, None, self.prior_draws, marginals.add)
        return marginals

    def _score_subset(self, known: Conditioned, marginals: Marginals, points: str, subset: Tensor) -> Measures:
        net = known.net
        has_proposal = bool(net.latent_dim) and (self.guide is not None or self.annealing_steps is not None)
        divergences: list[Tensor] = []
        log_weights = self._propose(known, subset, divergences) if has_proposal else marginals.get_log_weights(points)
        joint = log_mean_weight(log_weights)
        yield f"joint/{points}", _divide_by_points(joint, subset)
        yield f"marginal/{points}", _divide_by_points(marginals.log_probs.where(subset, 0).sum(1), subset)
        if self.summed:
            yield f"summed/{points}", joint[subset.any(1)]
        if points == self.points[0] and net.latent_dim and (has_proposal or not net.marginalizes_latents):
            yield from _diagnose_weights(log_weights[:, subset.any(1)])
            if divergences:
                yield "guide_kl", torch.cat(divergences)

    def _propose(self, known: Conditioned, subset: Tensor, divergences: list[Tensor]) -> Tensor:
        """Log weights of the targets in `subset`, by annealing or from the guide, whose log ratios are appended."""
        net = known.net
        known = known.at(known.batch.keep_targets(subset).packed())
        if self.annealing_steps is not None:
            model, _ = net.share(net.frozen_model, None, known.batch, known)
            sampler = AnnealedImportance(remove_scale(model), self.num_particles, self.annealing_steps).run(known.batch)
            assert sampler.log_weights is not None
            return sampler.log_weights

        def record_divergence(chunk: Particles) -> None:
            densities = chunk.compute_log_densities()
            divergences.append(densities.log_likelihood - densities.log_weights)

        return _run_importance_sampling(known, self.guide, self.num_particles, record_divergence)

    def _measure_errors(
        self, fold: EvaluationFold[NeuralProcess], batch: Batch, marginals: Marginals, held_out: Tensor
    ) -> Measures:
        def compute_rmse(estimate: Tensor, output: int | slice) -> Tensor:
            errors = (estimate.to(held_out.device) - marginals.y)[..., output][held_out[..., output]]
            return errors.square().mean().sqrt() if len(errors) else errors

        yield "rmse", compute_rmse(marginals.mean, slice(None))
        cpu_batch = batch.to("cpu")
        estimates = {"model": marginals.mean} | fold.tasks.predict_baselines(cpu_batch)
        held_out_points = held_out.any(2).cpu()
        for name, baseline in fold.baseline_models.items():
            prediction = baseline.prepare(cpu_batch).predict_targets()
            estimates[name] = prediction.mean
            # A density and a probability cannot be compared.
            if baseline.likelihood.support.is_discrete == fold.net.likelihood.support.is_discrete:
                total = prediction.marginal_log_prob(cpu_batch.targets.y).where(held_out_points, 0).sum(1)
                yield f"{name}/marginal/held_out", _divide_by_points(total, held_out_points)
        for output, column in enumerate(fold.tasks.outputs):
            for name, estimate in estimates.items():
                yield f"rmse/{column}/{name}", compute_rmse(estimate, output)
        if marginals.pit is not None:
            self.covering_levels.append((2 * marginals.pit[held_out] - 1).abs())
            yield "coverage", self.covering_levels[-1] <= COVERAGE_LEVEL
        if fold.net.latent_dim:
            fraction = marginals.latent_variance / (marginals.latent_variance + marginals.noise_variance)
            yield "latent_share", fraction[held_out if held_out.any() else marginals.observed]


def _run_importance_sampling(
    known: Conditioned, guide: Callable | None, num_particles: int, on_chunk: Callable[[Particles], None]
) -> Tensor:
    model, guide = known.net.share(known.net.model, guide, known.batch, known)
    sampler = TaskImportance(
        remove_scale(model), remove_scale(guide), num_particles, keep_latents=False, on_chunk=on_chunk
    )
    return sampler.run(known.batch).log_weights


def _diagnose_weights(log_weights: Tensor) -> Measures:
    yield "ess", effective_sample_size(log_weights)
    tail_shapes = pareto_k(log_weights)
    if not tail_shapes.isnan().all():
        yield "pareto_k", tail_shapes.nanmedian()
        yield "heavy_tailed", tail_shapes > pareto_threshold(len(log_weights))


def _compute_prior_variance(known: Conditioned) -> Tensor:
    """`[tasks, latent_dim]`. For a latent function, the mean over the task's grid cells."""
    variance = latents.variance(known.prior).flatten(1, -2)
    grid = known.task.grid
    cell_mask = torch.ones_like(variance) if grid is None else grid.mask().flatten(1)[..., None]
    return (variance * cell_mask).sum(1) / cell_mask.sum(1)


def _score_true_process(net: NeuralProcess, batch: Batch, subsets: dict[str, Tensor]) -> Measures:
    """Its marginals get the network's lower bound on the scale. Its joint density counts only if that never binds."""
    assert batch.process is not None
    min_scale = net.min_scale * net.scaling.y_scale.cpu()
    exact = batch.process.marginals(batch)
    log_probs = torch.distributions.Normal(exact.loc, exact.scale.maximum(min_scale)).log_prob(batch.targets.y)
    for points, subset in subsets.items():
        yield f"exact_gp/marginal/{points}", _divide_by_points(log_probs.sum(2).where(subset, 0).sum(1), subset)
    if batch.process.noise.min() >= min_scale.max():
        joint = batch.process.log_prob(batch.keep_targets(subsets["held_out"]))
        yield "exact_gp/joint/held_out", _divide_by_points(joint, subsets["held_out"])


def _divide_by_points(totals: Tensor, subset: Tensor) -> Tensor:
    """Each task's total over its number of points, leaving out tasks that have none."""
    return (totals / subset.sum(1))[subset.any(1)]
