"""Adaptive tempered SMC, after "Sequential Monte Carlo samplers", with the evidence refined by bridge sampling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..resampling import resample_systematic
from .mixture import StudentMixture
from .moves import move_hamiltonian, propose_differential_evolution

#: Maps positions `[particles, tasks, size]` to the normalized log density of the base distribution and the
#: unnormalized one of the target, each `[particles, tasks]`. NaN counts as zero density.
type LogDensityPair = Callable[[Tensor], tuple[Tensor, Tensor]]

#: Each stage raises the inverse temperature until the ESS is this fraction of the particles that the target allows.
ESS_FRACTION = 0.5
#: The increment is searched between exp(this) and 1, by bisection of its logarithm.
MIN_LOG_INCREMENT = -70.0
BISECTIONS = 11
MAX_STAGES = 300
#: A stage's moves stop when no coordinate has a higher quadrant correlation with its value at the stage's start.
STAGE_CORRELATION = 0.25
FINAL_CORRELATION = 0.05
MAX_SWEEPS = 20
#: At the target, moves go on until only this fraction of the particles have accepted no independent proposal.
MAX_STUCK_FRACTION = 0.03
MAX_SWEEPS_FOR_STUCK = 8
#: Failing that, they go on until the mean log evidence of this many rounds of moves gains less than this on that of
#: the rounds before.
STATIONARY_ROUNDS = 3
STATIONARY_GAIN = 0.005
MAX_FINAL_ROUNDS = 40
#: Gradients pay when fewer independent proposals than this are accepted, from this dimension on.
HAMILTONIAN_BELOW_ACCEPTANCE = 0.25
HAMILTONIAN_MIN_SIZE = 8
NUM_LEAPFROGS = 6
HAMILTONIAN_ACCEPTANCE = 0.7
BRIDGE_ITERATIONS = 10


class TemperingResult(NamedTuple):
    """Equally weighted particles `[particles, tasks, size]`, and estimates `[tasks]` of the target's log normalizer.

    `log_evidence` is by bridge sampling at the target. `path_log_evidence` is the product of the stages' mean weights:
    it is noisier, and falls short when the moves did not keep up with the tempering.
    """

    position: Tensor
    log_evidence: Tensor
    path_log_evidence: Tensor
    num_stages: int


def run_smc(compute_log_densities: LogDensityPair, position: Tensor, differentiable: bool = False) -> TemperingResult:
    """Move draws `[particles, tasks, size]` from a base distribution q to a target p, through q^(1 - beta) p^beta.

    Each task has its own temperatures. A stage reweights, resamples, and then alternates independent proposals from a
    fitted mixture with differential-evolution moves until the particles have decorrelated. If the densities are
    `differentiable`, Hamiltonian moves are added where the mixture fits badly. Independent populations of one problem
    are given as separate tasks. The number of particles must be even. Randomness is torch's global generator.
    """
    if len(position) % 2:
        raise ValueError(f"position holds {len(position)} particles; expected an even number")
    population = _Population(compute_log_densities, position.dtype, differentiable)
    with torch.no_grad():
        return population.run(position)


@dataclass
class _Particles:
    """Positions `[groups, count, size]` and their log densities `[groups, count]`. A group is half of a task's."""

    position: Tensor
    log_base: Tensor
    log_target: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return (self.log_target - self.log_base).where(self.log_target > -math.inf, -math.inf)

    def compute_tempered(self, beta: Tensor) -> Tensor:
        return beta * self.log_target + ((1 - beta) * self.log_base).where(beta < 1, 0)


class _Population:
    """The state of one run.

    Each task's particles form two groups, and each group's proposals are fitted to the other group. Proposals fitted
    to the particles that they move would bias the result, by an amount that grows with the dimension.
    """

    particles: _Particles
    #: Inverse temperatures `[groups, 1]`, and the Hamiltonian step `[groups, 1, 1]` in whitened coordinates.
    beta: Tensor
    step_size: Tensor

    def __init__(self, compute_log_densities: LogDensityPair, dtype: torch.dtype, differentiable: bool) -> None:
        self.compute_log_densities = compute_log_densities
        self.dtype = dtype
        self.differentiable = differentiable

    def run(self, position: Tensor) -> TemperingResult:
        _, num_tasks, size = position.shape
        self.particles = self._evaluate(_to_groups(position.double()))
        self.beta = self.particles.position.new_zeros(2 * num_tasks, 1)
        self.step_size = torch.full_like(self.beta[..., None], 0.5 * size**-0.25)
        path_log_evidence = self.beta.new_zeros(num_tasks)
        for stage in range(1, MAX_STAGES + 1):
            path_log_evidence += self._reweight_and_resample()
            if (self.beta < 1).any():
                self._move(STAGE_CORRELATION)
            else:
                log_evidence = self._equilibrate()
                position = _from_groups(self.particles.position).to(self.dtype)
                return TemperingResult(position, log_evidence, path_log_evidence, stage)
        raise ValueError(
            f"SMC reached an inverse temperature of {self.beta.min():.3g} in {MAX_STAGES} stages; expected 1. "
            "The data may be nearly impossible under the model, or its posterior improper"
        )

    def _evaluate(self, position: Tensor) -> _Particles:
        log_densities = self.compute_log_densities(_from_groups(position).to(self.dtype))
        log_base, log_target = (_to_groups(values.double()) for values in log_densities)
        log_base = log_base.where(log_base.isfinite(), -math.inf)
        log_target = log_target.where(log_target.isfinite() & log_base.isfinite(), -math.inf)
        return _Particles(position, log_base, log_target)

    def _reweight_and_resample(self) -> Tensor:
        """Advance `beta`, and return each task's log mean incremental weight."""
        num_tasks = len(self.beta) // 2
        log_ratio = self.particles.log_ratio.reshape(num_tasks, -1)
        count = log_ratio.shape[1]
        if not log_ratio.isfinite().any(1).all():
            raise ValueError(
                f"the data have zero density at all {count} particles; expected data that the model allows"
            )
        remaining = 1 - self.beta[::2]
        increment = _find_increment(log_ratio, remaining)
        log_weights = (increment * log_ratio).where(log_ratio.isfinite(), -math.inf)
        self.beta = (self.beta[::2] + increment).where(increment < remaining, 1).repeat_interleave(2, dim=0)

        # Shuffled first, since systematic resampling keeps the order: copies of a particle then share a group.
        order = torch.randperm(count, device=log_ratio.device)
        index = order[resample_systematic(log_weights[:, order].softmax(1), count)]
        index = index + count * torch.arange(num_tasks, device=index.device)[:, None]
        index = index.reshape(2 * num_tasks, -1)
        self.particles = _Particles(*(values.flatten(0, 1)[index] for values in vars(self.particles).values()))
        return log_weights.logsumexp(1) - math.log(count)

    def _equilibrate(self) -> Tensor:
        """Move at the target until the particles are stationary, and return the log evidence.

        Tails that the path reached late are filled only by moves. While that goes on, the particles there reject the
        mixture's proposals, and the bridge estimate, which counts only the mass that the particles cover, keeps rising.
        """
        estimates = []
        for _ in range(MAX_FINAL_ROUNDS):
            mixture, stuck_fraction = self._move(FINAL_CORRELATION, MAX_STUCK_FRACTION)
            estimates.append(self._estimate_by_bridge(mixture))
            if stuck_fraction < MAX_STUCK_FRACTION:
                break
            if len(estimates) >= 2 * STATIONARY_ROUNDS:
                earlier, recent = torch.stack(estimates[-2 * STATIONARY_ROUNDS :]).unflatten(0, (2, -1)).mean(1)
                if (recent - earlier).mean() < STATIONARY_GAIN:
                    return recent
        return estimates[-1]

    def _move(self, max_correlation: float, max_stuck_fraction: float = 1.0) -> tuple[StudentMixture, float]:
        """Move until the particles have decorrelated, and few are stuck: they have accepted no independent proposal.

        Returns the mixture that proposed, and the largest fraction of a task's particles that are stuck.
        """
        others = _swap_groups(self.particles.position)
        mixture = StudentMixture.fit(others)
        _, count, size = others.shape
        statistics = self._get_statistics()
        medians = statistics.median(1, keepdim=True).values
        initial_signs = (statistics - medians).sign()
        sampling_error = 2 / math.sqrt(2 * count)
        is_stuck = torch.ones_like(self.particles.log_target, dtype=torch.bool)
        for sweep in range(1, MAX_SWEEPS + 1):
            proposed = mixture.sample(count)
            log_proposal_ratio = mixture.log_prob(self.particles.position) - mixture.log_prob(proposed)
            accepted = self._accept_or_reject(proposed, log_proposal_ratio)
            is_stuck &= ~accepted
            self._accept_or_reject(propose_differential_evolution(self.particles.position, others), 0.0)
            fits_badly = accepted.double().mean() < HAMILTONIAN_BELOW_ACCEPTANCE
            if self.differentiable and size >= HAMILTONIAN_MIN_SIZE and fits_badly:
                self._move_hamiltonian(others)
            products = initial_signs * (self._get_statistics() - medians).sign()
            correlation = products.reshape(-1, 2 * count, size + 1).mean(1).max()
            stuck_fraction = is_stuck.reshape(-1, 2 * count).double().mean(1).max().item()
            waits_for_stuck = stuck_fraction > max_stuck_fraction and sweep < MAX_SWEEPS_FOR_STUCK
            if correlation < max_correlation + sampling_error and not waits_for_stuck:
                break
        return mixture, stuck_fraction

    def _get_statistics(self) -> Tensor:
        """What must decorrelate: each coordinate, and the log ratio that the next weights depend on."""
        return torch.cat([self.particles.position, self.particles.log_ratio[..., None]], dim=-1)

    def _accept_or_reject(self, position: Tensor, log_proposal_ratio: Tensor | float) -> Tensor:
        """The Metropolis-Hastings test. Returns which particles moved."""
        proposed = self._evaluate(position)
        log_ratio = proposed.compute_tempered(self.beta) - self.particles.compute_tempered(self.beta)
        return self._update(proposed, log_ratio + log_proposal_ratio)

    def _update(self, proposed: _Particles, log_ratio: Tensor) -> Tensor:
        current = self.particles
        accepted = torch.rand_like(log_ratio).log() < log_ratio
        self.particles = _Particles(
            proposed.position.where(accepted[..., None], current.position),
            proposed.log_base.where(accepted, current.log_base),
            proposed.log_target.where(accepted, current.log_target),
        )
        return accepted

    def _move_hamiltonian(self, others: Tensor) -> None:
        """One move in coordinates whitened by the covariance of `others`. It adapts `step_size` for the next."""
        metric = StudentMixture.fit(others, max_components=1)
        scale_tril = metric.scale_tril[:, 0]
        start = self.particles.position
        evaluated = [self.particles]

        @torch.enable_grad()
        def compute_gradient(offset: Tensor) -> tuple[Tensor, Tensor]:
            offset = offset.detach().requires_grad_()
            particles = self._evaluate(start + offset @ scale_tril.mT)
            log_density = particles.compute_tempered(self.beta)
            (gradient,) = torch.autograd.grad(log_density.sum(), offset)
            evaluated[0] = _Particles(*(values.detach() for values in vars(particles).values()))
            return log_density.detach(), gradient

        trajectory = move_hamiltonian(compute_gradient, torch.zeros_like(start), self.step_size, NUM_LEAPFROGS)
        acceptance = self._update(evaluated[0], trajectory.log_ratio).double().mean(1)
        self.step_size = self.step_size * (acceptance - HAMILTONIAN_ACCEPTANCE).exp()[:, None, None]

    def _estimate_by_bridge(self, mixture: StudentMixture) -> Tensor:
        """The optimal bridge of "Simulating ratios of normalizing constants via a simple identity", by iteration."""
        num_tasks = len(self.beta) // 2
        proposed = self._evaluate(mixture.sample(self.particles.position.shape[1]))
        at_target, at_proposal = (
            (particles.log_target - mixture.log_prob(particles.position)).reshape(num_tasks, -1)
            for particles in (self.particles, proposed)
        )
        log_evidence = at_target.median(1, keepdim=True).values
        for _ in range(BRIDGE_ITERATIONS):
            numerator = torch.nn.functional.logsigmoid(at_proposal - log_evidence).logsumexp(1, keepdim=True)
            denominator = torch.nn.functional.logsigmoid(log_evidence - at_target).logsumexp(1, keepdim=True)
            log_evidence = log_evidence + numerator - denominator
        return log_evidence[:, 0]


def _find_increment(log_ratio: Tensor, remaining: Tensor) -> Tensor:
    """The largest increment of beta, `[tasks, 1]` and at most `remaining`, that keeps `ESS_FRACTION`."""
    min_ess = ESS_FRACTION * log_ratio.isfinite().sum(1, keepdim=True)
    log_ratio = log_ratio - log_ratio.amax(1, keepdim=True)

    def keeps_ess(increment: Tensor) -> Tensor:
        weights = (increment * log_ratio).exp()
        return weights.sum(1, keepdim=True).square() >= min_ess * weights.square().sum(1, keepdim=True)

    low = torch.full_like(remaining, MIN_LOG_INCREMENT)
    high = torch.zeros_like(remaining)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        is_allowed = keeps_ess(middle.exp())
        low = middle.where(is_allowed, low)
        high = high.where(is_allowed, middle)
    return remaining.where(keeps_ess(remaining), low.exp().minimum(remaining))


def _to_groups(values: Tensor) -> Tensor:
    """`[particles, tasks, ...]` -> `[2 * tasks, particles / 2, ...]`."""
    return values.transpose(0, 1).reshape(2 * values.shape[1], len(values) // 2, *values.shape[2:])


def _from_groups(values: Tensor) -> Tensor:
    return values.reshape(len(values) // 2, 2 * values.shape[1], *values.shape[2:]).transpose(0, 1)


def _swap_groups(values: Tensor) -> Tensor:
    return values.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
