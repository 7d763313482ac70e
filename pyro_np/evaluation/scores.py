"""Scoring a network on a source's held-out tasks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..batch import Batch
from ..checks import check_choice, check_minimum
from ..models import NeuralProcess, ProgramNP
from ..models.construction import unwrap_compiled
from ..modes import exit_inference_mode
from ..programs.tasks import ProgramTasks
from ..seeding import derive_seed, use_seed
from ..source import SPLITS, TaskSource, as_source
from .measures import Scorer
from .programs import compute_posterior_measures, compute_predictive_measures
from .report import POINTS, Report

#: The levels of the central intervals whose coverage a report holds.
LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def evaluate(
    net: NeuralProcess,
    tasks: TaskSource | Batch | Sequence[Batch],
    guide: Callable | None = None,
    *,
    num_particles: int = 32,
    annealing_steps: int | None = None,
    autoregressive: bool = False,
    summed: bool | None = None,
    points: Sequence[str] = POINTS,
    num_batches: int = 64,
    batch_size: int | None = None,
    split: str = "test",
    seed: int = 0,
) -> Report:
    """Scores, errors and diagnostics of `net` on a source's `split`, or on given batches.

    A `LinearNP`'s scores come from its quadrature, unless you give a guide or annealing steps. Otherwise
    joint scores use `num_particles` from the prior (Eq. 39), from `guide`, or as annealed chains of
    `annealing_steps`. Everything else describes Eq. 14, and uses the prior. `autoregressive` adds a
    conditional network's joint score by the chain rule. `summed` adds the tutorial's score, which is not
    divided by the number of points; it is on for networks trained by that recipe. `points` are the sets
    to score, each of which costs a run of the guide or the annealing; the weights described are the first's.

    A `ProgramNP`'s scores use `num_particles` from its guide, or from `guide`, and no SMC. On its program's tasks they
    include the guide's KL divergence from the posterior, "posterior_kl".

    >>> report = pnp.evaluate(pnp.pretrained("gp-rbf/linear-np"), pnp.data.GPTasks(), num_batches=4)
    >>> report["joint/held_out"].value > 1
    True
    """
    check_minimum(1, num_batches=num_batches, num_particles=num_particles)
    if guide is not None and annealing_steps is not None:
        raise ValueError("received both a guide and annealing_steps; expected one, as annealing starts at the prior")
    check_choice("split", split, SPLITS)
    net = unwrap_compiled(net)
    is_one_batch = isinstance(tasks, Batch)
    tasks = as_source(tasks)
    data_name = "a given batch" if is_one_batch else tasks.name
    if is_one_batch or (batch_size is None and tasks.family == "table"):
        batch_size = tasks.test_batch_size
    elif batch_size is None:
        batch_size = max(1, tasks.test_batch_size // net.evaluation_cost)
    check_minimum(1, batch_size=batch_size)
    if summed is None:
        summed = net.provenance.get("recipe") == "tutorial"
    points = [check_choice("set of points", name, POINTS) for name in ([points] if isinstance(points, str) else points)]
    scorer = Scorer(guide, num_particles, annealing_steps, autoregressive, summed, points)
    batch_means = defaultdict(list)

    def record(measures: Iterable[tuple[str, Tensor]]) -> None:
        for name, values in measures:
            if values.numel():
                batch_means[name].append(values.double().mean().item())

    seeded = use_seed(derive_seed("evaluate", seed), net.device)
    with seeded, torch.inference_mode(False), torch.no_grad(), net.evaluating():
        plan = tasks.plan_evaluation(net, split)
        if plan.cross_validated and guide is not None:
            raise ValueError("the guide belongs to a network that has seen every series; expected some that are new")
        batches_per_fold = math.ceil(num_batches / len(plan.folds))
        if isinstance(net, ProgramNP):
            if annealing_steps is not None or autoregressive:
                raise ValueError("received annealing_steps or autoregressive; a ProgramNP expects neither")
            simulations = tasks
            if isinstance(tasks, ProgramTasks):
                net.check_program(tasks.program)
                simulations = tasks.get_simulations()
            else:
                net.program.check_density("a score on observed data")
            for batch in simulations.iterate_evaluation_batches(num_batches, batch_size, split, seed):
                record(compute_posterior_measures(net, guide, batch.to(net.device), num_particles))
            if net.program.structure.has_density:
                for batch in tasks.iterate_evaluation_batches(num_batches, batch_size, split, seed):
                    record(compute_predictive_measures(net, guide, batch.to(net.device), num_particles, points))
        for fold in () if isinstance(net, ProgramNP) else plan.folds:
            for batch in fold.tasks.iterate_evaluation_batches(batches_per_fold, batch_size, split, seed):
                with exit_inference_mode(batch) as ordinary_batch:
                    record(scorer.compute_measures(fold, ordinary_batch.to(net.device)))
        record(plan.measures)
    main_measure = next(iter(batch_means), "") if isinstance(net, ProgramNP) else f"joint/{next(iter(points), '')}"
    if main_measure not in batch_means:
        raise ValueError(f"{data_name} holds no observed point among {points}; expected some to score")

    proposal = f"annealing, {annealing_steps} steps" if annealing_steps else describe_guide(guide)
    if isinstance(net, ProgramNP) and guide is None and net.trained:
        proposal = describe_guide(net.guide)
    settings = {
        "model": type(net).__name__,
        "objective": net.provenance.get("objective"),
        "data": data_name,
        "split": split,
        "seed": seed,
        "num_batches": len(batch_means[main_measure]),
        "batch_size": batch_size,
        "min_scale": net.min_scale,
        "num_particles": num_particles,
        "prior_draws": scorer.prior_draws,
        "proposal": "exact" if net.marginalizes_latents and "ess" not in batch_means else proposal,
        **net.describe_inference(),
    }
    if plan.cross_validated:
        settings["folds"] = len(plan.folds)
    latent_scales = torch.cat(scorer.prior_variances).mean(0).sqrt().tolist() if scorer.prior_variances else []
    return Report(settings, dict(batch_means), _compute_calibration(scorer), latent_scales, list(plan.notes))


def describe_guide(guide: Callable | None) -> str:
    return "prior" if guide is None else getattr(guide, "__qualname__", type(guide).__name__)


def _compute_calibration(scorer: Scorer) -> dict[float, float]:
    covering_levels = torch.cat([torch.empty(0), *(levels.cpu() for levels in scorer.covering_levels)])
    if not len(covering_levels):
        return {}
    return {level: (covering_levels <= level).double().mean().item() for level in LEVELS}
