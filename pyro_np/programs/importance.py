"""`ProgramTasks.importance`: one data set's importance weights under the program's own density."""

import torch
from torch import Tensor

from ..batch import Array, Points
from ..checks import check_minimum
from ..infer import TaskImportance
from ..seeding import derive_seed
from .correction import DefensiveMixture, sample_corrected
from .datasets import read_datasets
from .program import Program
from .protocols import HasSitePosterior, ProgramNetwork, SiteNetwork
from .simulator import seed_all_generators
from .target import GuideProposal, Proposal, SiteProposal, Target

#: `resample` uses the weights only if their ESS is at least this, or half of the particles.
MIN_RESAMPLING_ESS = 100


class ProgramImportance(TaskImportance):
    """The first stage of `ProgramNP.sample_posterior`, with no prior mixed in, so that it measures the network.

    Where the program has further randomness, such as a latent for each point, each particle draws that from the prior.
    """

    def __init__(self, program: Program, net: SiteNetwork | ProgramNetwork, num_samples: int, seed: int) -> None:
        super().__init__(program.simulator.program, None, num_samples)
        self.program = program
        self.net = net
        self.seed = seed

    def run(self, x: Array, y: Array) -> ProgramImportance:
        program = self.program
        if program.structure.example_y is None:
            program.check_density("importance")
        datasets, _ = read_datasets(program, x, y)
        if len(datasets) > 1 or not datasets[0].mask.any():
            raise ValueError(f"received {len(datasets)} tasks or no observed point; expected one task with some points")
        (points,) = datasets
        with seed_all_generators(derive_seed("importance", self.seed)):
            self._target = Target(program, points)
            self._proposal: Proposal
            if isinstance(self.net, ProgramNetwork):
                self.net.check_program(program)
                self._proposal = GuideProposal(self._target, self.net.build_amortized_posterior(points))
            else:
                self._proposal = build_site_proposal(self._target, self.net, points)
            self._weighted = DefensiveMixture(self._target, self._proposal, prior_fraction=0.0).weigh(self.num_samples)
        self.log_weights = self._weighted.log_weights[:, None]
        return self

    def resample(self, n: int = 1) -> dict[str, Tensor]:
        """Corrected draws: site name -> `[n, ...]`. If the weights are degenerate, the draws come from SMC."""
        check_minimum(1, n=n)
        self._get_log_weights()
        weighted = self._weighted
        with seed_all_generators(int(torch.randint(2**32, (), device="cpu"))):
            if weighted.is_reliable(min(MIN_RESAMPLING_ESS, self.num_samples / 2)):
                embedded = weighted.resample(n)
            elif self.program.structure.has_density:
                embedded = sample_corrected(self._target, self._proposal, covers_modes=False, num_samples=n).embedded
            else:
                raise ValueError(
                    f"the effective sample size is {weighted.ess:.1f} of {self.num_samples} and Pareto k is "
                    f"{weighted.pareto_k:.2f}; expected {MIN_RESAMPLING_ESS}, with light tails. Raise num_samples"
                )
            return self._target.compute_values(embedded, self.program.structure.available)


def build_site_proposal(target: Target, net: SiteNetwork, points: Points) -> SiteProposal:
    conditioned = net.condition(points.x, points.y, context_mask=points.mask)
    assert isinstance(conditioned, HasSitePosterior)
    return SiteProposal(target, net.inferred, conditioned.site_posterior(extrapolate=True))
