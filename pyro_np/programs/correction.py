"""From a proposal to the program's exact posterior: importance sampling, and SMC where the weights show it failed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..infer.equations import effective_sample_size, log_mean_weight
from ..infer.pareto import pareto_k, pareto_threshold
from ..resampling import resample_systematic
from ..tempering import TemperingResult, run_smc
from .program import Strategy
from .target import MixtureProposal, Proposal, Target

#: The prior's weight in the proposal, which bounds the weights: "Weighted Average Importance Sampling and Defensive
#: Mixture Distributions".
PRIOR_FRACTION = 0.1
#: Importance sampling needs an ESS of the number of draws that were asked for, and at least this.
MIN_ESS = 1000
#: It starts with this multiple of that ESS as proposals, and may go up to the second, beyond which SMC is cheaper.
INITIAL_OVERSAMPLING = 2
MAX_OVERSAMPLING = 12
#: Within that limit it aims at this multiple of the ESS. At the ESS itself, a tenth of the resampled draws are repeats.
TARGET_ESS_FACTOR = 1.5
#: More proposals are drawn by this factor beyond what the ESS so far predicts, which is itself noisy.
OVERSAMPLING_MARGIN = 1.25

NUM_POPULATIONS = 4
#: The particles of a population: at least this many, and this many for each dimension.
MIN_PARTICLES = 500
PARTICLES_PER_DIMENSION = 50
#: SMC runs, in order: whether each starts from the proposal or else the prior, and its multiple of the particles.
ATTEMPTS = ((True, 1), (False, 2), (True, 4), (False, 8), (False, 32))
#: No later attempt is made whose positions have more entries than this, or whose loop has more particles.
MAX_POSITION_ENTRIES = 2**22
MAX_LOOP_PARTICLES = 16_000

#: Populations agree if their log evidences span at most this, and if each one's marginals are within this
#: Kolmogorov-Smirnov distance of those of all together.
MAX_EVIDENCE_SPREAD = 0.25
MAX_MARGINAL_DISTANCE = 0.09
#: The evidence along the path may fall short of the bridge estimate by this, plus as much again for each ten stages.
MAX_PATH_DISCREPANCY = 0.75
#: A proposal is checked against a run from the prior if the posterior's KL divergence from it exceeds this, plus
#: half a nat for each dimension.
MAX_TRUSTED_DIVERGENCE = 3.0
#: That run contradicts a result if it finds this much more log evidence, or other marginals with evidence that is not
#: negligible beside the result's.
MAX_MISSED_LOG_EVIDENCE = 0.12
MAX_CHECK_DISTANCE = 0.07
NEGLIGIBLE_LOG_EVIDENCE = 4.0


class Corrected(NamedTuple):
    """Equally weighted embedded positions. `ess` and `pareto_k` always describe the importance weights."""

    embedded: Tensor
    log_evidence: float
    method: str
    ess: float
    pareto_k: float


class Weighted(NamedTuple):
    """Embedded positions `[count, size]` and their log importance weights."""

    embedded: Tensor
    log_weights: Tensor

    @property
    def ess(self) -> float:
        return effective_sample_size(self.log_weights).nan_to_num(0).item()

    @property
    def pareto_k(self) -> float:
        return pareto_k(self.log_weights[:, None]).item()

    def is_reliable(self, min_ess: float) -> bool:
        # Where half of the draws are effective, k describes a tail that hardly weighs.
        has_light_tail = self.pareto_k < pareto_threshold(len(self.embedded)) or self.ess > len(self.embedded) / 2
        return self.ess >= min_ess and has_light_tail

    def resample(self, count: int) -> Tensor:
        index = resample_systematic(self.log_weights.softmax(0), count)
        return self.embedded[index[torch.randperm(count)]]


class DefensiveMixture:
    """The proposal, mixed with the target's prior. Without a proposal it is the prior."""

    def __init__(self, target: Target, proposal: Proposal | None, prior_fraction: float = PRIOR_FRACTION) -> None:
        self.target = target
        self.proposal = proposal
        self.prior_fraction = prior_fraction

    def sample(self, count: int) -> Tensor:
        """The proposal's draws come first."""
        if self.proposal is None:
            return self.target.sample_prior(count)
        num_from_prior = round(self.prior_fraction * count)
        proposed = self.proposal.sample(count - num_from_prior)
        return torch.cat([proposed, self.target.sample_prior(num_from_prior)]) if num_from_prior else proposed

    def compute_log_densities(self, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """Of the mixture and of the joint, at `[..., size]`. A position that is not finite has zero joint density."""
        batch_shape = embedded.shape[:-1]
        is_finite = embedded.isfinite().all(-1).flatten()
        embedded = embedded.flatten(0, -2).where(is_finite[:, None], 0)
        log_base, log_joint = self.target.compute_log_densities(embedded)
        if self.proposal is not None:
            log_proposal = self.proposal.log_prob(embedded) + math.log1p(-self.prior_fraction)
            log_base = log_proposal.logaddexp(log_base + torch.tensor(self.prior_fraction).log())
        return log_base.reshape(batch_shape), log_joint.where(is_finite, -math.inf).reshape(batch_shape)

    def weigh(self, count: int) -> Weighted:
        embedded = self.sample(count)
        log_base, log_joint = self.compute_log_densities(embedded)
        log_weights = log_joint - log_base
        return Weighted(embedded, log_weights.where(log_weights.isfinite(), -math.inf))


def sample_corrected(target: Target, proposal: Proposal | None, covers_modes: bool, num_samples: int) -> Corrected:
    """Draws from the target, or a ValueError if independent populations cannot be brought to agree.

    Weights cannot show a mode that the proposal misses altogether. So unless it `covers_modes`, as one does that was
    trained on simulations like these data, a result is also checked against a population that starts from the prior.
    """
    min_ess = max(num_samples, MIN_ESS)
    weighted = _sample_importance(DefensiveMixture(target, proposal), min_ess)
    diagnostics = (weighted.ess, weighted.pareto_k)
    smc = _CheckedSMC(target, num_samples)
    if weighted.is_reliable(min_ess):
        log_evidence = log_mean_weight(weighted.log_weights).item()
        if proposal is None or covers_modes or smc.is_confirmed_by_prior(weighted.resample(2 * min_ess), log_evidence):
            return Corrected(weighted.resample(num_samples), log_evidence, "importance", *diagnostics)
        proposal = None
    elif proposal is not None:
        num_proposed = round((1 - PRIOR_FRACTION) * INITIAL_OVERSAMPLING * min_ess)
        proposed = weighted.embedded[:num_proposed]
        proposal = MixtureProposal(proposed) if proposed.isfinite().all(1).sum() > MIN_PARTICLES else None
    embedded, log_evidence = smc.run(proposal, covers_modes)
    return Corrected(embedded[torch.randperm(len(embedded))[:num_samples]], log_evidence, "smc", *diagnostics)


def _sample_importance(base: DefensiveMixture, min_ess: int) -> Weighted:
    weighted = base.weigh(INITIAL_OVERSAMPLING * min_ess)
    target_ess = TARGET_ESS_FACTOR * min_ess
    max_count = MAX_OVERSAMPLING * min_ess
    while 0 < weighted.ess < target_ess:
        count = len(weighted.embedded)
        proposals_per_ess = OVERSAMPLING_MARGIN * count / weighted.ess
        needed = min(math.ceil(proposals_per_ess * target_ess), max_count)
        if proposals_per_ess * min_ess > max_count or needed <= count:
            break
        weighted = Weighted(*map(torch.cat, zip(weighted, base.weigh(needed - count), strict=True)))
    return weighted


class _CheckedSMC:
    """SMC runs of growing size, until independent populations agree."""

    def __init__(self, target: Target, num_samples: int) -> None:
        self.target = target
        self.num_samples = num_samples
        self.size = target.structure.size
        self.min_particles = max(MIN_PARTICLES, PARTICLES_PER_DIMENSION * self.size)
        self.takes_loop = target.program.density_strategy is Strategy.LOOP
        #: The most that any population has found. A result with much less has lost a mode.
        self.max_log_evidence = -math.inf

    def run(self, proposal: Proposal | None, covers_modes: bool) -> tuple[Tensor, float]:
        failure = ""
        for from_proposal, num_particles in self._iterate_attempts(proposal is not None):
            base = DefensiveMixture(self.target, proposal if from_proposal else None)
            try:
                result = self._run_populations(base, num_particles, NUM_POPULATIONS)
            except ValueError as error:
                failure = str(error)
                continue
            failure = self._find_disagreement(result)
            if failure:
                continue
            embedded = result.position.flatten(0, 1)
            log_evidence = log_mean_weight(result.log_evidence).item()
            if not from_proposal or (covers_modes and self._is_close(base, embedded, log_evidence)):
                return embedded, log_evidence
            if self.is_confirmed_by_prior(embedded, log_evidence):
                return embedded, log_evidence
            failure = "a population from the prior found mass that those from the proposal missed"
        raise ValueError(
            f"SMC found no reliable posterior for {self.target.program.name} with up to {num_particles} particles in "
            f"each of {NUM_POPULATIONS} populations: {failure}. Check that the program can give these data, train the "
            "guide on data like them, or reparameterize the program"
        )

    def is_confirmed_by_prior(self, embedded: Tensor, log_evidence: float) -> bool:
        try:
            check = self._run_populations(DefensiveMixture(self.target, None), NUM_POPULATIONS * self.min_particles, 1)
        except ValueError:  # The prior found nothing at all, so nothing that the result lacks.
            return True
        surplus = check.log_evidence.item() - log_evidence
        if surplus < -NEGLIGIBLE_LOG_EVIDENCE:
            return True
        distance = compute_marginal_distance(check.position[:, 0], embedded)
        return surplus < MAX_MISSED_LOG_EVIDENCE and distance < MAX_CHECK_DISTANCE

    def _iterate_attempts(self, has_proposal: bool) -> Iterator[tuple[bool, int]]:
        for index, (from_proposal, multiple) in enumerate(ATTEMPTS):
            needed = max(multiple * MIN_PARTICLES, math.ceil(multiple / 2) * self.min_particles)
            num_particles = max(needed, 2 * math.ceil(self.num_samples / NUM_POPULATIONS / 2))
            total = NUM_POPULATIONS * needed
            is_affordable = total <= (MAX_LOOP_PARTICLES if self.takes_loop else MAX_POSITION_ENTRIES / self.size)
            if (has_proposal or not from_proposal) and (index < 2 or is_affordable):
                yield from_proposal, num_particles

    def _run_populations(self, base: DefensiveMixture, num_particles: int, num_populations: int) -> TemperingResult:
        start = base.sample(num_particles * num_populations)
        start = start[torch.randperm(len(start))].unflatten(0, (num_particles, num_populations))
        result = run_smc(base.compute_log_densities, start, self.target.program.is_differentiable)
        # The lower of the two estimates, since either alone can overshoot in a population that has not mixed.
        best_log_evidence = result.log_evidence.minimum(result.path_log_evidence).max().item()
        self.max_log_evidence = max(self.max_log_evidence, best_log_evidence)
        return result

    def _find_disagreement(self, result: TemperingResult) -> str:
        log_evidence = result.log_evidence
        if not log_evidence.max() - log_evidence.min() <= MAX_EVIDENCE_SPREAD:
            return f"their log evidences differ: {[round(value, 2) for value in log_evidence.tolist()]}"
        if log_evidence.mean() < self.max_log_evidence - MAX_EVIDENCE_SPREAD:
            return f"their log evidence is {log_evidence.mean():.2f}, after an earlier {self.max_log_evidence:.2f}"
        shortfall = (log_evidence.mean() - log_mean_weight(result.path_log_evidence)).abs()
        if shortfall > MAX_PATH_DISCREPANCY * (1 + result.num_stages / 10):
            return f"two estimates of their log evidence differ by {shortfall:.2f}"
        pooled = result.position.flatten(0, 1)
        distance = max(compute_marginal_distance(population, pooled) for population in result.position.unbind(1))
        if distance > MAX_MARGINAL_DISTANCE:
            return f"their marginals differ by a Kolmogorov-Smirnov distance of {distance:.2f}"
        return ""

    def _is_close(self, base: DefensiveMixture, embedded: Tensor, log_evidence: float) -> bool:
        log_base, log_joint = base.compute_log_densities(embedded[: self.min_particles])
        divergence = (log_joint - log_base).mean().item() - log_evidence
        return divergence < MAX_TRUSTED_DIVERGENCE + self.size / 2


#: Marginal distributions are compared at this many quantiles.
NUM_COMPARED_QUANTILES = 49


def compute_marginal_distance(draws: Tensor, reference: Tensor) -> float:
    """The largest Kolmogorov-Smirnov distance over the columns, at some of the reference's quantiles."""
    ranks = torch.linspace(0, len(reference) - 1, NUM_COMPARED_QUANTILES + 2)[1:-1].long()
    quantiles = reference.sort(0).values[ranks].T.contiguous()
    first, second = (
        torch.searchsorted(values.T.sort(1).values.contiguous(), quantiles) / len(values)
        for values in (draws, reference)
    )
    return (first - second).abs().max().item()
