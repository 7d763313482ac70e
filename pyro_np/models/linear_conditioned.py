"""`LinearNP` given a context."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor

from ..batch import Array, Batch, as_tensor
from ..likelihoods import LocationScale
from ..linear_gaussian import Latent, MixturePosterior, Nodes
from ..linear_gaussian.contamination import apply_best_scenario
from ..linear_gaussian.distributions import HyperparameterDistribution, NodeDistribution
from ..resampling import invert_cdf
from ..seeding import sample_keyed_normal
from .conditioned import Conditioned
from .function import SingleTaskDistribution, sample_site
from .linear_prediction import LinearPrediction, unpack_context
from .linear_sites import SitePosterior, compute_site_posterior, sample_sites
from .prediction import Prediction, SampledPrediction
from .weights import Snapshot
lazy from .linear import LinearNP

#: Keeps a known noise of zero apart from an unknown one.
_MIN_KNOWN_SCALE = 1e-12


@dataclass(frozen=True, eq=False, repr=False)
class LinearConditioned(Conditioned):
    """`encoded` is the `MixturePosterior` given the context, at the fixed nodes. A latent is a `Latent`."""

    net: LinearNP
    encoded: MixturePosterior = None  # type: ignore[assignment]
    #: The known noise of the context, `[tasks, points, y_dim]` in the user's units, with NaN where it is learned.
    noise_variance: Tensor | None = None
    #: `LinearNP.adapt_posterior` of `encoded` as constants, once a prediction has needed it.
    adapted: MixturePosterior | None = None

    def condition(
        self, x: Array, y: Array, *, context_mask: Array | None = None, noise_variance: Array | float | None = None
    ) -> Conditioned:
        """The process given these points too, whose noise is as in `LinearNP.condition`."""
        known = super().condition(x, y, context_mask=context_mask)
        if noise_variance is None and self.noise_variance is None:
            return known
        assert isinstance(known, LinearConditioned)
        old_y = self.batch.y_context
        new_y = known.batch.y_context[:, old_y.shape[1] :]
        variances = self._expand_variance(self.noise_variance, old_y), self._expand_variance(noise_variance, new_y)
        return known.with_noise_variance(torch.cat(variances, dim=1))

    def with_noise_variance(self, noise_variance: Array | float) -> Self:
        net = self.net
        if not (isinstance(net.likelihood, LocationScale) and net.likelihood.additive):
            raise ValueError(
                f"a {type(net.likelihood).__name__} likelihood has no additive noise; expected no noise_variance"
            )
        variance = self._expand_variance(noise_variance, self.batch.y_context)
        scale = (variance.to(net.device).sqrt() / net.scaling.y_scale).clamp(min=_MIN_KNOWN_SCALE).nan_to_num(0)
        noise_scale = torch.zeros_like(self.encoded.y)
        noise_scale[self.encoded.observed.any(2)] = scale[self.batch.context_mask.to(net.device)]
        return replace(self, encoded=replace(self.encoded, noise_scale=noise_scale), noise_variance=variance)

    def without_contamination(self) -> Self:
        """For predictions under the current weights that allow for no outlier and no extra noise."""
        with torch.no_grad():
            return replace(self, adapted=self.net.quadrature.adapt(self.encoded).detach())

    def _expand_variance(self, noise_variance: Array | float | None, y: Tensor) -> Tensor:
        variance = as_tensor("noise_variance", math.nan if noise_variance is None else noise_variance)
        variance = variance.detach().to(y.device, torch.float64)
        if self.one_task and variance.dim() == 1:
            variance = variance[:, None]
        if variance.dim() and variance.shape not in (y.shape, y.shape[self.one_task :]):
            raise ValueError(f"noise_variance has shape {tuple(variance.shape)}; expected a number, or the shape of y")
        if ((variance < 0) | variance.isinf()).any():
            raise ValueError("noise_variance holds a negative or infinite value; expected variances, or NaN")
        return variance.expand(y.shape)

    # A simulator's sites

    def draws(self, n: int, seed: int = 0, x: Array | None = None, *, extrapolate: bool = False) -> dict[str, Tensor]:
        return sample_sites(self, n, seed, x, extrapolate)

    def site_posterior(self, x: Array | None = None, extrapolate: bool = False) -> SitePosterior:
        """Of the unconstrained inferred sites, followed by f at `x`."""
        return compute_site_posterior(self, x, extrapolate)

    # For the programs

    @property
    def dtype(self) -> torch.dtype:
        """Of the results."""
        return torch.promote_types(self.batch.y_context.dtype, self.net.dtype)

    def sample_noncentered(self, prefix: str = "", one_task: bool = False) -> Latent:
        """Continuous sites "u" and "e", with z = m(u) + L(u) e. Components stay a discrete site "node".

        Their batch shape is `[tasks, 1]`, or with `one_task` is empty.
        """
        mixture = self.encoded
        batch_shape = () if one_task else (mixture.num_tasks, 1)
        node_draws: list[bool] = []
        if self.net.quadrature.approximates_normal:
            node, _ = sample_site(prefix + "u", self._get_hyperparameter_distribution(batch_shape))
            event_shape = node.shape[-1:]
        else:
            logits = mixture.compute_log_joint().reshape(*batch_shape, -1).to(mixture.x)
            node_distribution = NodeDistribution(logits=logits, validate_args=False)
            node_distribution.on_sample = lambda: node_draws.append(True)
            node, _ = sample_site(prefix + "node", node_distribution, infer={"enumerate": "parallel"})
            event_shape = torch.Size()
        noise, is_conditioned = sample_site(prefix + "e", self._make_standard_normal(batch_shape, self.net.latent_dim))
        if node_draws and is_conditioned:
            raise ValueError(
                f"site '{prefix}e' is conditioned but '{prefix}node' is not. '{prefix}e' is whitened relative to one "
                "mixture component, so condition on both: pyro.infer.infer_discrete draws the node"
            )
        shape = torch.broadcast_shapes(node.shape[: node.dim() - len(event_shape)], noise.shape[:-1])
        z = mixture.unwhiten(node, noise.expand(*shape, -1)).z.reshape(*shape, -1)
        return Latent(node.expand((*shape, *event_shape)), z)

    def compute_outputs(self, z: Any, sizes: tuple[int, ...], x: Tensor) -> Tensor:
        x_index = torch.arange(x.shape[:-2].numel(), device=x.device).view(*x.shape[:-2], 1)
        latent = Latent(*(values.unsqueeze(len(sizes)) for values in z))
        return self.encoded.decode(latent, x.reshape(-1, *x.shape[-2:]), x_index)

    def _get_hyperparameter_distribution(self, batch_shape: tuple[int, ...]) -> dist.TorchDistribution:
        net = self.net
        mixture = self.encoded
        if not mixture.x.shape[1]:
            return self._make_standard_normal(batch_shape, net.basis.u_dim)
        was_frozen = net.is_frozen

        def compute_log_ratio(u: Tensor) -> Tensor:
            problems, index = mixture.find_distinct_problems(u)
            # Pyro asks for a density after the program has returned, when the weights are no longer frozen.
            with net.frozen() if was_frozen else nullcontext():
                log_normalizer = mixture.compute_log_joint().logsumexp(1, keepdim=True)
                return mixture.compute_log_evidence(problems)[index] - log_normalizer

        distribution = HyperparameterDistribution(
            mixture.nodes.u[0], mixture.get_node_distribution(), compute_log_ratio
        )
        return distribution if batch_shape else SingleTaskDistribution(distribution)

    def _make_standard_normal(self, batch_shape: tuple[int, ...], size: int) -> dist.TorchDistribution:
        return dist.Normal(self.encoded.x.new_zeros(*batch_shape, size), 1.0, validate_args=False).to_event(1)

    def _sample_sites(self, prefix: str) -> tuple[Any, tuple[int, ...]]:
        latent = self._decontaminated.sample_noncentered(prefix, self.one_task)
        return latent, latent.z.shape[:-1]

    def _encode(self) -> Self:
        return replace(self, encoded=self.net.compute_posterior(self.batch.context))

    def _recompute(self) -> Self:
        known = super()._recompute()
        return known if self.noise_variance is None else known.with_noise_variance(self.noise_variance)

    def _detach(self) -> Self:
        nodes = Nodes(*(values.detach() for values in self.encoded.nodes))
        adapted = self.adapted or self._constant_posterior
        return replace(self, encoded=replace(self.encoded, nodes=nodes), adapted=adapted)

    @cached_property
    def _constant_posterior(self) -> MixturePosterior:
        with torch.no_grad():
            return self.net.adapt_posterior(self.encoded).detach()

    @cached_property
    def _decontaminated(self) -> Self:
        """At the fixed nodes, under the context's most probable contamination."""
        return replace(self, encoded=apply_best_scenario(self.encoded)) if self.net.contamination else self

    def _check_ranges(self, batch: Batch) -> None:
        """A y far outside the training range is accepted if it is taken for an outlier."""
        try:
            super()._check_ranges(batch)
        except ValueError:
            if not self.net.contamination:
                raise
            with self.net.evaluating():
                current = self if self.version == self.net.version() else self._recompute()
                is_outlier = (
                    unpack_context(current._constant_posterior.compute_outlier_probability(), batch.context_mask) > 0.5
                )
            y_context = batch.y_context.masked_fill(is_outlier.to(batch.y_context.device), math.nan)
            inliers = Batch(batch.x_context, y_context, batch.x_target, None, batch.context_mask, batch.target_mask)
            super()._check_ranges(inliers)

    def _decode(self, z: Any) -> Tensor:
        return self.encoded.decode(z, self.features).flatten(-2).to(self.dtype)

    # For predictions

    def _make_prediction(self, snapshot: Snapshot, differentiable: bool, count: int, seed: int, z: Any) -> Prediction:
        def run[T](function: Callable[[], T]) -> T:
            return snapshot.run(function, differentiable)

        if z is not None:
            latents = run(lambda: self._check_latents(z))
            decode = self._make_decoder(snapshot, differentiable)
            return SampledPrediction(decode, self.net.likelihood, self._describe_targets(), latents)
        known = replace(self, encoded=self.adapted or run(lambda: self.net.adapt_posterior(self.encoded)))

        def sample_latents(count: int, seed: int | None) -> Latent:
            noise = known._sample_noise(count, seed)
            return snapshot.run(lambda: known._transform_noise(noise), differentiable and torch.is_grad_enabled())

        return LinearPrediction(
            known.encoded,
            self.task.x_target,
            self._describe_targets(),
            self.dtype,
            context_mask=self.batch.context_mask,
            run=run,
            decode=known._make_decoder(snapshot, differentiable),
            sample_latents=sample_latents,
            seeded_draws=(count, seed),
        )

    def _sample_noise(self, count: int, seed: int | None) -> Tensor:
        """Standard normal `[count, tasks, 1, 1 + latent_dim]`. With a `seed`, all tasks have the same."""
        keys = torch.arange(1 + self.net.latent_dim, device=self.net.device)[None, None]
        if seed is None:
            return torch.randn(count, self.encoded.num_tasks, *keys.shape[1:], device=keys.device)
        return sample_keyed_normal(keys, count, seed).expand(-1, self.encoded.num_tasks, -1, -1)

    def _transform_noise(self, noise: Tensor) -> Latent:
        """The first coordinate selects the node by inverse CDF, and the others are unwhitened into z."""
        weights = self.encoded.compute_log_joint().detach().softmax(1)
        node = invert_cdf(weights, torch.special.ndtr(noise[..., 0, 0].double()).T)
        return self.encoded.unwhiten(node.T[..., None], noise[..., 1:])

    def _check_latents(self, z: Any) -> Any:
        """The functions that a dict of sites stands for, as `MCMC`, `Predictive` and `resample` give them."""
        sites = z if isinstance(z, Mapping) else {}
        node_name = "u" if "u" in sites else "node"
        coefficient_name = "z" if "z" in sites else "e"
        if node_name not in sites or coefficient_name not in sites:
            raise ValueError(
                "z alone is no function of a LinearNP; expected a dict of sites with 'node' or 'u', and 'z' or 'e'"
            )

        def check_site(name: str, *event_shape: int) -> Tensor:
            values = as_tensor(name, sites[name]).to(self.net.device)
            shape = (self.batch.num_tasks, 1, *event_shape)
            if values.shape[-len(shape) :] != shape:
                raise ValueError(f"{name} has shape {tuple(values.shape)}; expected {('samples', *shape)}")
            return values.reshape(-1, *shape).clone()

        node = check_site("u", self.net.basis.u_dim) if node_name == "u" else check_site("node")
        coefficients = check_site(coefficient_name, self.net.latent_dim)
        return Latent(node, coefficients) if coefficient_name == "z" else self.encoded.unwhiten(node, coefficients)
