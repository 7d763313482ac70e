"""Scoring a network on fixed validation tasks during training."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import islice

import torch
from pyro.infer import ELBO, Trace_ELBO
from torch import Tensor

from ..batch import Batch
from ..evaluation.programs import compute_posterior_measures
from ..infer import TaskImportance
from ..infer.objective import ImportanceObjective, Objective
from ..infer.sites import remove_scale
from ..models import NeuralProcess, ProgramNP
from ..models.linear_conditioned import LinearConditioned
from ..models.overrides import is_overridden
from ..seeding import use_seed
from ..source import TaskSource
from .recipes import Recipe
lazy from .estimators import TrainingSetup

#: Particles of the plain ELBO, for a model whose tasks share a site.
_ELBO_PARTICLES = 8
#: As many as `TaskImportance` takes for the other networks.
_PROGRAM_PARTICLES = 32


def draw_validation_batches(tasks: TaskSource, recipe: Recipe, device: torch.device) -> list[Batch]:
    size = min(tasks.test_batch_size, recipe.validation_tasks)
    with use_seed(0, device):
        batches = list(islice(tasks.batches(size, "validation"), recipe.validation_tasks // size))
    for batch in batches:
        _check_batch(batch)
    if not any(batch.target_mask.any() for batch in batches):
        raise ValueError("the validation tasks have no observed target; expected some to score")
    return batches


def prepare_batch(batch: Batch, recipe: Recipe, device: torch.device, max_targets: int | None = None) -> Batch:
    """With the targets that `recipe` scores."""
    _check_batch(batch)
    scored = batch.including_context() if recipe.points == "all" else batch
    return scored.packed(max_targets).to(device)


def get_guide(net: NeuralProcess, objective: ELBO, guide: Callable | None) -> Callable | None:
    """Without a guide, our objectives propose from the prior, and Pyro's take the network's own.

    So do ours for a `ProgramNP`, whose prior learns nothing from the context.
    """
    takes_own_guide = isinstance(net, ProgramNP) or not isinstance(objective, Objective)
    return net.guide if guide is None and takes_own_guide else guide


def validate(setup: TrainingSetup) -> dict[str, float]:
    """The estimated log-likelihood per point, and the effective sample size of 32 particles."""
    net = setup.net
    if isinstance(net, ProgramNP):
        return _validate_program(net, setup)
    scores = []
    sample_sizes = []
    with use_seed(0, net.device), net.evaluating(), torch.no_grad():
        for batch in setup.validation_batches:
            prepared = prepare_batch(batch, setup.recipe, net.device)
            point_counts = prepared.target_mask.sum(1)
            if point_counts.any():
                log_evidence, sample_size = _estimate_log_evidence(setup, prepared)
                scores.append((log_evidence / point_counts)[point_counts > 0])
                sample_sizes.append(sample_size[point_counts > 0])
    return {"log_likelihood": torch.cat(scores).mean().item(), "ess": torch.cat(sample_sizes).mean().item()}


def _validate_program(net: ProgramNP, setup: TrainingSetup) -> dict[str, float]:
    """On simulations, "log_likelihood" is the guide's log density of their latents, which the sleep phase maximizes."""
    measures = defaultdict(list)
    with use_seed(0, net.device), net.evaluating(), torch.no_grad():
        for batch in setup.validation_batches:
            for name, values in compute_posterior_measures(net, setup.guide, batch.to(net.device), _PROGRAM_PARTICLES):
                measures[name].append(values)
    means = {name: torch.cat(values).mean().item() for name, values in measures.items()}
    log_likelihood = means.pop("log_guide") if "log_guide" in means else means["log_evidence"]
    return {"log_likelihood": log_likelihood, "ess": math.nan} | means


def _estimate_log_evidence(setup: TrainingSetup, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each task's log evidence, and its effective sample size, which is NaN without importance weights."""
    net = setup.net
    no_sample_size = torch.full((batch.num_tasks,), math.nan, device=net.device)
    if net.marginalizes_latents and setup.guide is None and not is_overridden(net, "model"):
        known = net.prepare(batch)
        if isinstance(known, LinearConditioned):  # The model that is being trained has no contamination.
            known = known.without_contamination()
        return known.predict_targets().log_prob(batch.targets.y), no_sample_size
    model, proposal = net.share(net.model, setup.guide, batch)
    model = remove_scale(model)
    proposal = remove_scale(proposal)
    try:
        sampler = TaskImportance(model, proposal, keep_latents=False).run(batch)
    except ValueError:
        if isinstance(setup.objective, ImportanceObjective):
            raise
        # Pyro's ELBOs allow sites that tasks share, which leave no weight for each task: take the plain bound.
        point_counts = batch.target_mask.sum(1)
        guide = remove_scale(get_guide(net, setup.objective, setup.guide))
        bound = -Trace_ELBO(_ELBO_PARTICLES).loss(model, guide, batch)
        return bound * point_counts / point_counts.sum(), no_sample_size
    return sampler.get_log_normalizer(), sampler.get_ESS()


def _check_batch(batch: Batch) -> None:
    if not isinstance(batch, Batch) or batch.y_target is None:
        raise ValueError(f"the task source gave {batch!r}; expected a Batch with y_target")
