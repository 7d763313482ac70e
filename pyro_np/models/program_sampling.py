"""`ProgramNP.sample_posterior`: which proposal a data set gets, how far it is trusted, and what is refused."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor

from ..batch import Batch, Points
from ..infer.program import isolate_inference
from ..infer.sites import get_random_sites
from ..modes import exit_inference_mode
from ..programs.correction import Corrected, sample_corrected
from ..programs.distributions import CONTINUOUS_SITE, get_site_name, to_position
from ..programs.importance import build_site_proposal
from ..programs.posterior import Posterior
from ..programs.program import Program
from ..programs.protocols import SiteNetwork
from ..programs.simulator import seed_all_generators
from ..programs.target import GuideProposal, MixtureProposal, Proposal, Target
from ..ranges import Extrapolation
from ..seeding import derive_seed, use_cpu, use_seed
lazy from .program import ProgramNP

#: What `sample_posterior` takes as `proposal`: a guide of `ProgramNP.model`, or a `LinearNP`.
type ProposalSource = Callable[[Batch], object] | SiteNetwork

#: Draws of another guide, to which the mixture that proposes in its place is fitted.
NUM_GUIDE_DRAWS = 4000


class PositionDraws(NamedTuple):
    """One task's draws `[count, size]`, and how they were corrected, if they were."""

    position: Tensor
    corrected: Corrected | None


def sample_positions(
    net: ProgramNP,
    points: Points,
    num_samples: int,
    seed: int,
    *,
    correct: bool = True,
    proposal: ProposalSource | None = None,
    extrapolate: bool = False,
) -> PositionDraws:
    """The result depends on the seed and on this task's points alone."""
    program = net.program
    seed = derive_seed("posterior", seed)
    with (
        exit_inference_mode(tuple(points)) as values,
        use_seed(seed, net.device),
        seed_all_generators(seed),
        isolate_inference(),
        use_cpu(),
        net.evaluating(),
    ):
        points = Points(*values)
        if not (correct and program.structure.has_density):
            if proposal is not None:
                program.check_density("a proposal")
                raise ValueError("received a proposal and correct=False; expected one of them")
            _check_amortized(net, points, extrapolate)
            return PositionDraws(net.build_amortized_posterior(points).sample(num_samples)[:, 0].cpu(), None)
        target = Target(program, points)
        if proposal is None or proposal == net.guide or proposal is net:
            corrected = sample_corrected(target, *_select_own_proposal(net, target, points), num_samples)
        else:
            corrected = sample_corrected(target, _adapt_proposal(proposal, target, points), False, num_samples)
        return PositionDraws(target.to_position(corrected.embedded), corrected)


def to_posterior(
    program: Program, datasets: Sequence[Points], results: Sequence[PositionDraws], one_task: bool
) -> Posterior:
    posteriors = []
    for points, (position, corrected) in zip(datasets, results, strict=True):
        with seed_all_generators(0):
            samples = program.compute_values(position, points.x.expand(len(position), -1, -1))
        if corrected is None:
            posteriors.append(Posterior(samples, "amortized"))
        else:
            diagnostics = (corrected.log_evidence, corrected.ess, corrected.pareto_k)
            posteriors.append(Posterior(samples, corrected.method, *diagnostics))
    return posteriors[0] if one_task else Posterior.stack(posteriors)


def _check_amortized(net: ProgramNP, points: Points, extrapolate: bool) -> None:
    """Nothing checks an amortized posterior afterwards, so refuse what training has not covered."""
    program = net.program
    program.check_no_factors("an amortized posterior")
    if not net.trained:
        cause = program.structure.density_obstacle
        cause = f"{program.name} has no density, since {cause}" if cause else "correct is False"
        raise ValueError(f"the network is untrained, and {cause}; expected pnp.fit(net, tasks) first")
    difference = _find_difference_from_training(net, points)
    if difference and not extrapolate:
        raise ValueError(difference)


def _find_difference_from_training(net: ProgramNP, points: Points) -> str | None:
    advice = "Train on data sets like this one, or pass extrapolate=True if you will not rely on the uncertainty"
    size = int(points.mask.sum())
    min_size, max_size = net.data_sizes.tolist()
    if not min_size <= size <= max_size:
        return f"the context has {size} points; expected the {min_size} to {max_size} of training. {advice}"
    if not points.observed[points.mask].all():
        return f"a point of the context lacks some of its outputs; expected all of them, as in training. {advice}"
    if net.ranges is not None:
        try:
            batch = Batch(points.x, points.y, points.x[:, :0], context_mask=points.mask)
            net.ranges.check(batch, Extrapolation.SMALL_CONTEXTS | Extrapolation.LARGE_CONTEXTS)
        except ValueError as error:
            return str(error)
    return None


def _select_own_proposal(net: ProgramNP, target: Target, points: Points) -> tuple[Proposal | None, bool]:
    """The network's guide, or None for the prior, and whether it can be trusted to cover every mode."""
    program = net.program
    if not (net.trained and points.mask.any() and net.can_encode(points)):
        return None, False
    covers_modes = (
        net.is_sleep_trained
        and _find_difference_from_training(net, points) is None
        and not (program.structure.factors or program.structure.params)
    )
    # A longer context is cut to a random subset. The posterior given that is wider, which suits a proposal.
    ranks = torch.rand(points.mask.shape).where(points.mask, torch.inf).argsort(1).argsort(1)
    subset = points._replace(mask=points.mask & (ranks < int(net.data_sizes[1])))
    return GuideProposal(target, net.build_amortized_posterior(subset)), covers_modes


def _adapt_proposal(source: ProposalSource, target: Target, points: Points) -> Proposal:
    if isinstance(source, SiteNetwork):
        return build_site_proposal(target, source, points)
    if not callable(source):
        raise ValueError(f"proposal is {source!r}; expected a guide of the network's model, or a LinearNP")
    structure = target.structure
    batch = Batch(points.x[:, :0], points.y[:, :0], points.x, points.y, target_mask=points.mask)
    with poutine.trace() as tracer, pyro.plate("particles", NUM_GUIDE_DRAWS, dim=-3):
        source(batch)
    sites = {name: site["value"] for name, site in get_random_sites(tracer.trace).items()}
    expected_shape = (NUM_GUIDE_DRAWS, 1, 1, structure.continuous_size)
    if structure.continuous_size and getattr(sites.get(CONTINUOUS_SITE), "shape", None) != expected_shape:
        shapes = {name: tuple(values.shape[1:]) for name, values in sites.items()}
        raise ValueError(f"the proposal has the sites {shapes}; expected 'z' of shape {expected_shape[1:]}")
    given = [latent.name for latent in structure.latents if latent.site or get_site_name(latent) in sites]
    position = to_position(structure, sites, expected_shape[:3])[:, 0]
    return MixtureProposal(target.embed(target.program.sample_prior(target.expand_x(len(position)), position, given)))
