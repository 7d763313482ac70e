"""A simulator's sites as further outputs that are linear in z, so that the curve's own solve gives their posterior."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal
from torch.nn import functional as F

from ..bases.networks import shrink_layer
from ..batch import Array, Batch, as_points
from ..checks import check_minimum
from ..configuration import ConfiguredModule
from ..linear_gaussian import MixturePosterior, Problems, RegressionPosterior, solve_dual
from ..linear_gaussian.distributions import apply_by_group
from ..linear_gaussian.model import HALF_LOG_TWO_PI
from ..nn import MLP
from ..programs.sites import Site
from ..ranges import Extrapolation
from ..resampling import resample_multinomial
from ..seeding import derive_seed, use_seed
lazy from .linear_conditioned import LinearConditioned

_WIDTH = 64
#: In standard deviations of a site's prior: the lower bound on its residual noise.
_MIN_NOISE = 1e-3
_MIN_SCALE = 1e-12
#: The loadings on the Fourier features are divided by this, which lowers their effective learning rate.
_SHARED_LOADING_DIVISOR = 10
#: Each of the first sites starts with these weights on one coordinate of u and on one learned feature, and this noise
#: before its softplus. Their variances sum to about one.
_INITIAL_U_WEIGHT = 0.8
_INITIAL_LOADING = 0.4
_INITIAL_NOISE = -1
#: A node whose log weight is lower is never drawn.
_MIN_LOG_WEIGHT = -14.0
#: Up to this many entries, copying a covariance root for each draw is faster than grouping the draws.
_MAX_GATHERED_ENTRIES = 2**24
#: A draw outside a site's bounds is replaced at most this many times, and then clamped.
_MAX_REJECTION_ROUNDS = 50


class SiteMoments(NamedTuple):
    """sites = mean + root z' + noise e, for standard normal z' and e, in each problem."""

    mean: Tensor
    root: Tensor
    noise: Tensor

    def compute_log_prob(self, columns: Tensor) -> Tensor:
        """Of each column of `[(problems,) size, columns]`: `[problems, columns]`."""
        noise = self.noise[..., None]
        posterior = solve_dual(self.root / noise, (columns - self.mean[..., None]) / noise)
        return posterior.log_evidence - (self.noise.log() + HALF_LOG_TWO_PI).sum(1, keepdim=True)


class SiteHead(ConfiguredModule):
    """The regression  unconstrained sites = shift + scale (mean(u) + loadings(u) z + noise(u) e),  e ~ N(0, I).

    Args:
        sites: the fields of each `Site`.
        rank: the number of z's leading coordinates, those of the learned features, whose loadings depend on u.
        num_shared: the number of further coordinates, whose features mean the same at every u.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, sites: Sequence[Sequence[Any]], u_dim: int, rank: int, num_shared: int) -> None:
        super().__init__()
        self.sites = [Site(*fields) for fields in sites]
        size = sum(site.size for site in self.sites)
        outputs_per_site = 2 + rank
        self.linear_head = nn.Linear(u_dim, size * outputs_per_site)
        self.mlp_head = MLP(u_dim, _WIDTH, size * outputs_per_site)
        self.shared_loadings = nn.Parameter(torch.zeros(size, num_shared))
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        shrink_layer(self.mlp_head.last)
        with torch.no_grad():
            weight = self.linear_head.weight.zero_().view(size, outputs_per_site, u_dim)
            bias = self.linear_head.bias.zero_().view(size, outputs_per_site)
            weight[:, 0] = _INITIAL_U_WEIGHT * torch.eye(size, u_dim)
            bias[:, 1] = _INITIAL_NOISE
            bias[:, 2:] = _INITIAL_LOADING * torch.eye(size, rank)

    def initialize_from_data(self, values: Tensor) -> None:
        """Standardize by unconstrained draws from the prior, `[draws, size]`."""
        self.shift.copy_(values.mean(0))
        self.scale.copy_(values.std(0).clamp(min=_MIN_SCALE))

    def forward(self, u: Tensor, posterior: RegressionPosterior | None = None) -> SiteMoments:
        """Under z's prior, or under `posterior`."""
        outputs = (self.linear_head(u) + self.mlp_head(u)).unflatten(1, (len(self.shift), -1)).double()
        shared_loadings = self.shared_loadings.expand(len(u), -1, -1) / _SHARED_LOADING_DIVISOR
        loadings = torch.cat([outputs[..., 2:], shared_loadings], dim=-1) * self.scale[:, None]
        mean = self.shift + self.scale * outputs[..., 0]
        noise = self.scale * (_MIN_NOISE + F.softplus(outputs[..., 1]))
        if posterior is None:
            return SiteMoments(mean, loadings, noise)
        loadings = F.pad(loadings, (0, posterior.mean.shape[1] - loadings.shape[-1]))
        return SiteMoments(mean + (loadings @ posterior.mean)[..., 0], posterior.multiply_by_root(loadings), noise)

    def observe(self, values: Tensor) -> ObservedSites:
        return ObservedSites(self, values)


class ObservedSites(NamedTuple):
    """Each task's unconstrained sites `[tasks, size]`, as `AuxiliaryObservations` of the marginal distribution."""

    head: SiteHead
    values: Tensor

    def compute_prior_log_prob(self, u: Tensor) -> Tensor:
        return self.head(u).compute_log_prob(self.values.T).T

    def compute_log_prob(self, problems: Problems, posterior: RegressionPosterior) -> Tensor:
        return self.head(problems.u, posterior).compute_log_prob(self.values[problems.task_index, :, None])[:, 0]


class SitePosterior(NamedTuple):
    """For each task, a Gaussian mixture over the unconstrained sites followed by the centered f at some points."""

    #: `[tasks, nodes]`, and each node's index among `means` and `roots`.
    log_weights: Tensor
    component_index: Tensor
    means: Tensor
    roots: Tensor
    #: The likelihood's inputs at the posterior mean of f.
    outputs: Tensor

    @classmethod
    def from_mixture(cls, mixture: MixturePosterior, head: SiteHead, x: Tensor) -> SitePosterior:
        log_weights = mixture.compute_log_joint().log_softmax(1)
        active = log_weights > _MIN_LOG_WEIGHT
        num_features = max(map(mixture.model.basis.count_active_features, (x, mixture.x)))
        problems = mixture.problems.select(active.flatten())
        tiles = []
        for tile, posterior in mixture.iterate_posteriors(problems, num_features, num_target_points=x.shape[1]):
            mean, root, noise = head(tile.u, posterior)
            root = torch.cat([root, noise.diag_embed()], dim=-1)
            outputs = mean.new_empty(len(mean), 0)
            if x.shape[1]:
                curve = mixture.compute_target_predictor(x, tile, num_features).condition(posterior)
                outputs = curve.get_outputs()
                root = torch.cat([root, F.pad(curve.features.flatten(1, 2), (0, noise.shape[1]))], dim=1)
            square_root = torch.linalg.qr(root.mT, "r").R.mT
            tiles.append((F.pad(mean, (0, root.shape[1] - mean.shape[1])), square_root, outputs))
        component_index = (active.flatten().cumsum(0) - 1).clamp(min=0).view_as(active)
        return cls(log_weights.where(active, -math.inf), component_index, *map(torch.cat, zip(*tiles, strict=True)))

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Draws `[count, tasks, size]`, and the index of each one's Gaussian."""
        index = self.component_index.gather(1, resample_multinomial(self.log_weights.exp(), count)).T
        noise = torch.randn(*index.shape, self.roots.shape[-1], dtype=self.roots.dtype, device=index.device)
        if index.numel() * self.roots[0].numel() < _MAX_GATHERED_ENTRIES:
            return self.means[index] + (self.roots[index] * noise[..., None, :]).sum(-1), index
        return self.means[index] + apply_by_group(torch.matmul, noise, self.roots.mT, index), index

    def log_prob(self, values: Tensor, entries: Tensor) -> Tensor:
        """Of some `entries` of the first task's sites: `[count, size]` -> `[count]`."""
        index = self.component_index[0]
        roots = self.roots[index][:, entries]
        components = MultivariateNormal(self.means[index][:, entries], roots @ roots.mT, validate_args=False)
        return (components.log_prob(values[:, None, entries]) + self.log_weights[0]).logsumexp(1)


@torch.no_grad()
def compute_site_posterior(known: LinearConditioned, x: Array | None, extrapolate: bool) -> SitePosterior:
    net = known.net
    if net.site_head is None:
        raise ValueError("the network infers no sites; expected one fitted to ProgramTasks(..., infer=[...])")
    if x is not None and "f" in (site.name for site in net.inferred):
        raise ValueError("a site is called 'f', which is the curve's entry; expected no x")
    x_context, y_context, mask = known.batch.context
    x_target = x_context[:, :0] if x is None else as_points("x", x, known.one_task)
    batch = Batch(x_context, y_context, x_target, None, mask).to(net.device)
    if net.ranges is not None and not extrapolate:  # The sites were regressed on z only within these.
        size = int(mask.sum(1).max())
        max_size = net.ranges.context[1] + 1  # Training reads a task's targets too, of which there is at least one.
        if size > max_size:
            raise ValueError(
                f"a context has {size} points; expected at most the {max_size:.0f} of training, beyond which the draws "
                "are too confident. Train with more points=, use a ProgramNP, or pass extrapolate=True"
            )
        net.ranges.check(batch.drop_targets(), Extrapolation.SMALL_CONTEXTS)
    mixture = known.encoded if known.version == net.version() else net.compute_posterior(batch.context)
    scaled_x = net.scaling.inputs(batch.x_target, batch.target_mask, net.dtype)
    return SitePosterior.from_mixture(mixture, net.site_head, scaled_x)


@torch.no_grad()
def sample_sites(known: LinearConditioned, n: int, seed: int, x: Array | None, extrapolate: bool) -> dict[str, Tensor]:
    """`Conditioned.draws`. The posterior is truncated to the sites' bounds by rejection."""
    check_minimum(1, n=n)
    net = known.net
    sites = net.inferred
    posterior = compute_site_posterior(known, x, extrapolate)
    sizes = [site.size for site in sites]

    def constrain(values: Tensor) -> list[Tensor]:
        parts = values[..., : sum(sizes)].split(sizes, dim=-1)
        return [site.to_constrained(part)[0] for site, part in zip(sites, parts, strict=True)]

    with use_seed(derive_seed("draws", seed), net.device):
        values, index = posterior.sample(n)
        for _ in range(_MAX_REJECTION_ROUNDS):
            is_rejected = torch.zeros_like(index, dtype=torch.bool)
            for site, value in zip(sites, constrain(values), strict=True):
                is_rejected |= (site.clamp_to_bounds(value) != value).reshape(*index.shape, -1).any(-1)
            if not is_rejected.any():
                break
            new_values, new_index = posterior.sample(n)
            values = new_values.where(is_rejected[..., None], values)
            index = new_index.where(is_rejected, index)
    samples = {site.name: site.clamp_to_bounds(value) for site, value in zip(sites, constrain(values), strict=True)}
    offsets = values[..., sum(sizes) :]
    if offsets.shape[-1]:
        outputs = posterior.outputs[index]
        outputs[..., 0] += offsets.unflatten(-1, (-1, net.y_dim))
        samples["f"] = net.make_observation_model().make_distribution(outputs).mean
    return {name: (value[:, 0] if known.one_task else value).to(known.dtype) for name, value in samples.items()}
