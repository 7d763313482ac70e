"""One data set's posterior as a density on a real vector space, and the proposals that are weighed by it."""

import math
from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..batch import Points
from ..tempering import StudentMixture
from .program import LogDensities, Program
from .protocols import PositionDistribution, SiteDistribution
from .sites import Site


def fill_missing(program: Program, points: Points) -> tuple[Tensor, Tensor | None]:
    """y with a valid value in place of each missing one, and which entries are observed, or None if all are."""
    structure = program.structure
    assert structure.example_y is not None
    observed = points.observed
    if not structure.example_y.is_floating_point() and (points.y != points.y.round())[observed].any():
        raise ValueError(f"y holds a fraction; expected whole numbers, as {program.name} gives at its site 'y'")
    if observed.all():
        return points.y, None
    is_incomplete = points.mask & ~observed.all(-1)
    if is_incomplete.any() and structure.terms_per_point != points.y.shape[-1]:
        raise ValueError(
            f"a point of y lacks some of its outputs, which are dependent in {program.name}; "
            "expected all of a point's outputs, or none"
        )
    placeholder = structure.example_y.reshape(-1, points.y.shape[-1])[0]
    return points.y.where(observed, placeholder.to(points.y)), observed


class Target:
    """The posterior of `program` given one task's `points`, which are in the program's order.

    Samplers work on embedded positions `[count, size]`, in which a discrete column with K categories is a real number
    u, with category floor(K Phi(u)). Within each category u is standard normal, so the evidence is unchanged.
    """

    def __init__(self, program: Program, points: Points) -> None:
        self.program = program
        self.structure = program.structure
        self.x = points.x
        self.y, self.observed = fill_missing(program, points)
        self.category_counts = torch.tensor(self.structure.category_counts, dtype=torch.float64)

    def embed(self, position: Tensor) -> Tensor:
        continuous, index = self._split(position)
        levels = (index + torch.rand_like(index)) / self.category_counts
        return torch.cat([continuous, torch.special.ndtri(levels)], dim=1)

    def to_position(self, embedded: Tensor) -> Tensor:
        continuous, real = self._split(embedded)
        index = (torch.special.ndtr(real.detach()) * self.category_counts).floor().minimum(self.category_counts - 1)
        return torch.cat([continuous, index.nan_to_num(0)], dim=1)

    def compute_log_embedding(self, embedded: Tensor) -> Tensor:
        """The log density of the embedded position given the position."""
        real = self._split(embedded)[1]
        return (self.category_counts.log() - (real.square() + math.log(2 * math.pi)) / 2).sum(1)

    def compute_terms(self, position: Tensor) -> LogDensities:
        count = len(position)
        observed = None if self.observed is None else self.observed.expand(count, -1, -1)
        return self.program.compute_log_densities(
            position, self.expand_x(count), self.y.expand(count, -1, -1), observed
        )

    def compute_log_densities(self, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """The log prior and log joint densities."""
        terms = self.compute_terms(self.to_position(embedded))
        log_prior = terms.log_prior + self.compute_log_embedding(embedded)
        return log_prior, log_prior + terms.log_likelihood

    def sample_prior(self, count: int) -> Tensor:
        position = self.program.sample_prior(self.expand_x(count))
        finite = position[position.isfinite().all(1)]
        if not len(finite):
            raise ValueError(f"{self.program.name} gave no finite latents at this x; expected some")
        return self.embed(finite[torch.arange(count) % len(finite)])

    def compute_values(self, embedded: Tensor, names: Collection[str] | None = None) -> dict[str, Tensor]:
        return self.program.compute_values(self.to_position(embedded), self.expand_x(len(embedded)), names)

    def expand_x(self, count: int) -> Tensor:
        return self.x.expand(count, -1, -1)

    def _split(self, position: Tensor) -> tuple[Tensor, Tensor]:
        size = self.structure.continuous_size
        return position[:, :size].double(), position[:, size:].double()


class Proposal(Protocol):
    """A normalized distribution over a `Target`'s embedded positions `[count, size]`."""

    def sample(self, count: int) -> Tensor: ...
    def log_prob(self, embedded: Tensor) -> Tensor: ...


class GuideProposal:
    """A `ProgramNP`'s amortized posterior for one task."""

    def __init__(self, target: Target, distribution: PositionDistribution) -> None:
        self.target = target
        self.distribution = distribution

    def sample(self, count: int) -> Tensor:
        return self.target.embed(self.distribution.sample(count)[:, 0].cpu())

    def log_prob(self, embedded: Tensor) -> Tensor:
        log_prob = self.distribution.log_prob(self.target.to_position(embedded)[:, None])[:, 0]
        return log_prob.cpu() + self.target.compute_log_embedding(embedded)


class MixtureProposal:
    """A mixture fitted to another proposal's draws. It needs no density of that one, and its own is cheap."""

    def __init__(self, embedded: Tensor) -> None:
        self.mixture = StudentMixture.fit(embedded[embedded.isfinite().all(1)][None])

    def sample(self, count: int) -> Tensor:
        return self.mixture.sample(count)[0]

    def log_prob(self, embedded: Tensor) -> Tensor:
        return self.mixture.log_prob(embedded[None])[0]


class SiteProposal:
    """A `LinearNP`'s posterior of its `sites`, with the program's other latents drawn from their prior.

    The network's coordinates are those of a site's declared support. A draw outside its exact support becomes NaN.
    """

    def __init__(self, target: Target, sites: Sequence[Site], distribution: SiteDistribution) -> None:
        self.target = target
        self.distribution = distribution
        self.size = sum(site.size for site in sites)
        #: For each proposed latent, the network's site and its columns. Deterministic sites follow from the others.
        self.proposed: dict[str, tuple[Site, slice]] = {}
        offset = 0
        for site in sites:
            latent = target.structure.by_name.get(site.name)
            if latent is not None and not latent.is_deterministic:
                if latent.site is None or not latent.is_fixed or list(latent.shape) != list(site.shape):
                    raise ValueError(f"the network infers another site {site.name!r} than {target.program.name} has")
                self.proposed[site.name] = (site, slice(offset, offset + site.size))
            offset += site.size

    def sample(self, count: int) -> Tensor:
        structure = self.target.structure
        draws = self.distribution.sample(count)[0][:, 0].cpu()
        position = torch.zeros(count, structure.size, dtype=torch.float64)
        for name, (site, columns) in self.proposed.items():
            latent = structure.by_name[name]
            values = site.to_constrained(draws[:, columns])[0]
            unconstrained = latent.transform.inv(values).reshape(count, -1)
            is_inside = latent.transform.codomain.check(values).reshape(count, -1).all(1, keepdim=True)
            position[:, latent.columns] = unconstrained.where(is_inside, math.nan)
        is_valid = position.isfinite().all(1, keepdim=True)
        position = self.target.program.sample_prior(self.target.expand_x(count), position.nan_to_num(0), self.proposed)
        return self.target.embed(position).where(is_valid, math.nan)

    def log_prob(self, embedded: Tensor) -> Tensor:
        structure = self.target.structure
        position = self.target.to_position(embedded)
        log_prob = self.target.compute_log_embedding(embedded)
        is_from_prior = torch.tensor([latent.name not in self.proposed for latent in structure.latents])
        if is_from_prior.any():
            log_prob = log_prob + self.target.compute_terms(position).log_priors[:, is_from_prior].sum(1)
        if not self.proposed:
            return log_prob
        draws = position.new_zeros(len(position), self.size)
        for name, (site, columns) in self.proposed.items():
            latent = structure.by_name[name]
            values, log_jacobian = latent.site.to_constrained(position[:, latent.columns])  # type: ignore[union-attr]
            draws[:, columns] = site.to_unconstrained(values)
            log_prob = log_prob + log_jacobian - site.to_constrained(draws[:, columns])[1]
        entries = torch.cat([torch.arange(self.size)[columns] for _, columns in self.proposed.values()])
        return log_prob + self.distribution.log_prob(draws, entries).cpu()
