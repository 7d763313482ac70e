"""Reference posteriors by long adaptive importance sampling. It shares no code with `ProgramNP`, and no vmap.

It takes programs whose latents are independent scalars, and that broadcast when given them as `[count, 1, 1]`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, MixtureSameFamily, MultivariateNormal, Normal
lazy from sklearn.mixture import GaussianMixture

CHUNK_SIZE = 5000
NUM_PRIOR_DRAWS = 60_000
NUM_ADAPTATION_DRAWS = 15_000
MAX_ADAPTATIONS = 12
#: A proposal is fitted to weights that are raised to a power until their ESS is at least this.
ADAPTATION_ESS = 300
NUM_COMPONENTS = 5
#: The proposal is the prior, and the fitted mixture with its covariances multiplied by these, in these proportions.
INFLATIONS = (1.3, 5.0)
PROPORTIONS = (0.15, 0.6, 0.25)
TARGET_ESS = 10_000
MAX_DRAWS = 600_000


class Reference(NamedTuple):
    samples: dict[str, Tensor]
    weights: Tensor
    log_evidence: float
    ess: float

    def compute_distance(self, name: str, draws: Tensor) -> float:
        """The Kolmogorov-Smirnov distance of `draws` from the reference's marginal."""
        values, order = self.samples[name].sort()
        cdf = torch.nn.functional.pad(self.weights[order].cumsum(0), (1, 0))
        draws = draws.to(values).sort().values
        distances = [
            cdf[torch.searchsorted(values, draws, side=side)] - torch.searchsorted(draws, draws, side=side) / len(draws)
            for side in ("left", "right")
        ]
        return torch.cat(distances).abs().max().item()


def compute_reference(program: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Reference:
    """Particles are the latents' normal scores under their priors."""
    nodes = poutine.trace(program).get_trace(x).nodes
    priors = {name: site["fn"] for name, site in nodes.items() if site["type"] == "sample" and name != "y"}
    standard = MultivariateNormal(torch.zeros(len(priors)), torch.eye(len(priors)))

    def to_values(scores: Tensor) -> dict[str, Tensor]:
        levels = Normal(0, 1).cdf(scores.double()).clamp(1e-12, 1 - 1e-12).unbind(1)
        return {
            name: (level < prior.probs).float() if isinstance(prior, Bernoulli) else prior.icdf(level).float()
            for (name, prior), level in zip(priors.items(), levels, strict=True)
        }

    def weigh(proposal: torch.distributions.Distribution, count: int) -> tuple[Tensor, Tensor]:
        scores = proposal.sample((count,))
        log_likelihoods = []
        for chunk in scores.split(CHUNK_SIZE):
            values = {name: value[:, None, None] for name, value in to_values(chunk).items()}
            site = poutine.trace(poutine.condition(program, values | {"y": y})).get_trace(x).nodes["y"]
            log_likelihoods.append(site["fn"].log_prob(y))
        log_weights = torch.cat(log_likelihoods).double() + standard.log_prob(scores) - proposal.log_prob(scores)
        return scores, log_weights.nan_to_num(-math.inf, neginf=-math.inf)

    with pyro.validation_enabled(False):
        scores, log_weights = weigh(standard, NUM_PRIOR_DRAWS)
        for _ in range(MAX_ADAPTATIONS):
            was_tempered = _compute_ess(log_weights) < ADAPTATION_ESS
            proposal = _fit_proposal(scores, log_weights)
            scores, log_weights = weigh(proposal, NUM_ADAPTATION_DRAWS)
            if not was_tempered:
                break
        while _compute_ess(log_weights) < TARGET_ESS and len(scores) < MAX_DRAWS:
            more_scores, more_log_weights = weigh(proposal, 2 * NUM_ADAPTATION_DRAWS)
            scores = torch.cat([scores, more_scores])
            log_weights = torch.cat([log_weights, more_log_weights])
    log_evidence = log_weights.logsumexp(0).item() - math.log(len(scores))
    return Reference(to_values(scores), log_weights.softmax(0), log_evidence, _compute_ess(log_weights))


def _compute_ess(log_weights: Tensor) -> float:
    return 1 / log_weights.softmax(0).square().sum().item()


def _fit_proposal(scores: Tensor, log_weights: Tensor) -> MixtureSameFamily:
    while _compute_ess(log_weights) < ADAPTATION_ESS:
        log_weights = 0.8 * log_weights
    resampled = scores[log_weights.softmax(0).multinomial(4 * ADAPTATION_ESS, replacement=True)]
    fitted = GaussianMixture(NUM_COMPONENTS, tol=0.02, random_state=0).fit(resampled.double().numpy())
    weights, means, covariances = map(torch.from_numpy, (fitted.weights_, fitted.means_, fitted.covariances_))
    size = scores.shape[1]
    all_weights = torch.cat([torch.tensor(PROPORTIONS[:1]), *(proportion * weights for proportion in PROPORTIONS[1:])])
    all_means = torch.cat([torch.zeros(1, size), *(means for _ in INFLATIONS)])
    all_covariances = torch.cat([torch.eye(size)[None], *(inflation * covariances for inflation in INFLATIONS)])
    components = MultivariateNormal(all_means.float(), scale_tril=torch.linalg.cholesky(all_covariances).float())
    return MixtureSameFamily(Categorical(all_weights.float()), components)
