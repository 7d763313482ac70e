"""`LinearNP`: a neural process whose latent enters linearly, so that conditioning is Bayes' rule."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyro
from pyro.infer import ELBO, TraceMeanField_ELBO
from torch import Tensor, nn

from ..bases import Basis
from ..batch import Array, Batch, Points
from ..infer import Exact
from ..likelihoods import Likelihood
from ..linear_gaussian import (
    Latent,
    LinearGaussianModel,
    MarginalDistribution,
    MixturePosterior,
    Nodes,
    ObservationModel,
    Quadrature,
)
from ..linear_gaussian.contamination import add_contamination
from ..linear_gaussian.distributions import MEAN_FIELD_ERROR
from ..linear_gaussian.importance import NUM_PRIOR_NODES, ImportanceQuadrature
from ..nn import Fourier, MeanEncoder
from ..source import TaskSource
from .conditioned import Conditioned
from .linear_conditioned import LinearConditioned
from .linear_options import PartOptions
from .linear_parts import Description, LinearParts
from .overrides import check_model, is_overridden

#: One task costs `evaluate` as much as an ordinary network's task does for every this many nodes.
_NODES_PER_TASK = 8
#: A learned guide's encoder: its frequencies and their band, its width, and its layers before and after pooling.
_GUIDE_FEATURES = (32, (0.5, 64.0))
_GUIDE_SIZES = (128, 2, 1)


class LinearNP(LinearParts):
    """A mixture of Bayesian linear regressions on a learned basis. Its samples carry its uncertainty.

        u ~ N(0, I)    task-level hyperparameters: lengthscale, amplitude, noise and shape
        z ~ N(0, I)    the coefficients of one function
        y ~ likelihood(mean(x, u) + features(x, u) z, noise(x, u))

    Given u, z is integrated out: exactly under Gaussian noise, and otherwise by a Laplace approximation. u is
    integrated by quadrature. The first `fit` selects whichever of the basis, quadrature and estimator is not given,
    and writes them to `config`. An option that the selected parts do not use is an error.

    Args:
        basis: a `bases.Basis`. None builds a `FourierBasis`, which the first `fit` may replace.
        quadrature: a `linear_gaussian.Quadrature`.
        estimator: the name of the first `fit`'s estimator: "gradient", "variational-em" or "factor-analysis".
        site_head: the description of a `SiteHead`, which `fit` writes when a simulator's sites are to be inferred.
        contamination: whether predictions allow for outliers and extra noise in a context. By default they do, unless
            the likelihood is discrete or the data are images. Set `net.contamination` to change it later.
        nodes: the number of quadrature nodes. By default 64, or more for a period that differs between tasks.
        u_dim: the size of u. With several inputs, the first `fit` adds a coordinate for each one's lengthscale.
        components: the number of learned mixture components that replace the nodes. Images have them by default.
        waves: the number of Fourier frequencies. By default 64; 96 with a period, and 128 for several inputs.
        rank: the number of learned features: 4 beside the Fourier features, and for images a tenth of their values.
        width: of the hidden layers.
        seasonal: whether the basis is a `PeriodicBasis`. By default, if the training tasks show a period.

    `NeuralProcess` describes the last three options.

    >>> known = pnp.LinearNP(1, 1).condition([0.0, 1.0], [0.3, 0.5])
    >>> known.predict([0.2, 0.4, 0.6]).sample(100, noise=False).shape
    torch.Size([100, 3, 1])
    """

    # The Pyro programs

    def model(self, batch: Batch, known: Conditioned | None = None) -> Tensor | None:
        """Sites "node" `[tasks, 1]`, "z" `[tasks, 1, latent_dim]` and "y" `[tasks, points, y_dim]`."""
        self.register()
        known = self.prepare(batch, known)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            return self.sample_targets(known, _sample_latent(known.encoded))

    def guide(self, batch: Batch, known: Conditioned | None = None) -> None:
        """Eq. 7's guide, the same conditioning on context and targets. Here that is the posterior itself."""
        self.register()
        posterior = self.prepare(batch, known, query=False).proposal(self)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            _sample_latent(posterior)

    def collapsed_model(self, batch: Batch) -> Tensor:
        """One site, "y" `[tasks, 1, points, y_dim]`, whose distribution has u and z integrated out.

        It observes each point of the context and the targets once. Without `y_target`, it samples the targets given
        the context.
        """
        self.check_shapes(batch)
        self.register()
        if is_overridden(self, "model") and not is_overridden(self, "collapsed_model"):
            check_model(self, batch)
        batch = batch.to(self.device)
        y = auxiliary = None
        if batch.y_target is None and batch.x_target.shape[1]:
            context = self.compute_posterior(batch.context)
            x = self.scaling.inputs(batch.x_target, batch.target_mask, self.dtype)
            observed = batch.target_mask[..., None].expand(-1, -1, self.y_dim)
        else:
            full = self.compute_posterior(batch.get_all_points())
            context = replace(full, x=full.x[:, :0], y=full.y[:, :0], observed=full.observed[:, :0])
            x = full.x
            y = full.y[:, None]
            observed = full.observed
            if self.site_head is not None and batch.sites is not None:
                auxiliary = self.site_head.observe(batch.sites)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            return pyro.sample("y", MarginalDistribution(context, x, observed, self.quadrature, auxiliary), obs=y)

    @property
    def continuous_model(self) -> Callable[..., Tensor | None]:
        """`model` with the sites "u" and "e" in place of "node" and "z": z = m(u) + L(u) e, with e ~ N(0, I)."""
        return self._noncentered_model

    def _noncentered_model(self, batch: Batch, known: Conditioned | None = None) -> Tensor | None:
        self.register()
        known = self.prepare(batch, known)
        assert isinstance(known, LinearConditioned)
        with pyro.plate("tasks", batch.num_tasks, dim=-2):
            return self.sample_targets(known, known.sample_noncentered())

    def sample_unguided_sites(self, known: Conditioned) -> None:
        pyro.sample("node", known.encoded.get_node_distribution())

    # Conditioning

    def condition(
        self,
        x_context: Array,
        y_context: Array,
        *,
        context_mask: Array | None = None,
        noise_variance: Array | float | None = None,
    ) -> Conditioned:
        """`NeuralProcess.condition`. `noise_variance`, like y or a number, replaces the learned noise of the context.

        Where it is NaN, the learned noise stays. `min_scale` is still the lower bound.
        """
        known = super().condition(x_context, y_context, context_mask=context_mask)
        assert isinstance(known, LinearConditioned)
        return known if noise_variance is None else known.with_noise_variance(noise_variance)

    def adapt_posterior(self, posterior: MixturePosterior) -> MixturePosterior:
        """What predictions use: `posterior` at the nodes that the quadrature proposes, and under contamination."""
        adapted = self.quadrature.adapt(posterior)
        if not self.contamination:
            return adapted
        return self.basis.extend_posterior(add_contamination(adapted, posterior), posterior)

    def compute_posterior(self, points: Points) -> MixturePosterior:
        """p(node, z | points), for points in the user's units."""
        points = points.to(self.device).packed()
        observed = points.observed
        y = points.y.double().where(observed, self.likelihood.placeholder)
        self.likelihood.check(y)
        x = self.scaling.inputs(points.x, points.mask, self.dtype)
        model = LinearGaussianModel(self.basis, self.make_observation_model())
        return self.basis.posterior_class(model, self.get_nodes().to(x).expand(len(x)), x, y, observed)

    def make_observation_model(self) -> ObservationModel:
        return ObservationModel(self.likelihood, self.scaling.y_shift.clone(), self.scaling.y_scale.clone())

    def get_nodes(self) -> Nodes:
        """The quadrature's fixed nodes, with normalized weights."""
        u, log_weights = self.quadrature(self.basis.u_dim)
        count = self.quadrature.num_nodes
        expected_shape = (count, self.basis.u_dim) if self.basis.num_components is None else (count,)
        if u.shape != expected_shape or log_weights.shape != (count,):
            raise ValueError(
                f"{type(self.quadrature).__name__} gave u of shape {tuple(u.shape)} and log_weights of shape "
                f"{tuple(log_weights.shape)}; {type(self.basis).__name__} expects {expected_shape} and {(count,)}"
            )
        return Nodes(u, log_weights.double().log_softmax(0))

    def posterior(self, known: Conditioned) -> Any:
        """The mixture given context and targets. A target that repeats the context is a second measurement."""
        batch = known.batch
        return known.encoded if batch.y_target is None else self.compute_posterior(batch.context.join(batch.targets))

    def prior(self, batch: Batch) -> Any:
        raise ValueError("LinearNP's z depends on its node, so it has no prior of z alone; expected a trace of model")

    def set_encoder(self, y_dim: int, outputs: int) -> nn.Module:
        return MeanEncoder(Fourier(self.x_dim, *_GUIDE_FEATURES), y_dim, *_GUIDE_SIZES, outputs)

    # Construction

    conditioned = LinearConditioned
    marginalizes_latents = True
    has_discrete_latents = True

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        *,
        basis: Basis | Description | None = None,
        quadrature: Quadrature | Description | None = None,
        estimator: str | None = None,
        site_head: Description | None = None,
        contamination: bool | None = None,
        nodes: int | None = None,
        u_dim: int = 3,
        components: int | None = None,
        waves: int | None = None,
        rank: int | None = None,
        width: int = 32,
        seasonal: bool | None = None,
        min_scale: float = 0.01,
        likelihood: str | type[Likelihood] = "normal",
        noise: str = "heteroskedastic",
    ) -> None:
        super().__init__(x_dim, y_dim, min_scale=min_scale, likelihood=likelihood, noise=noise)
        options = PartOptions(nodes, u_dim, components, waves, rank, width, seasonal, noise)
        self._initialize_parts(options, basis, quadrature, site_head)
        self.contamination = contamination

    # What training, evaluation and storage ask of a network

    def initialize_from_data(self, tasks: TaskSource) -> None:
        super().initialize_from_data(tasks)
        self.initialize_input_scaling(tasks.get_training_rows()[0])
        self.scaling.y_scale /= self.basis.get_output_scale_ratio().to(self.scaling.y_scale)

    def initialize_input_scaling(self, x: Tensor) -> None:
        shift, scale = self.basis.compute_input_scaling(x)
        self.scaling.x_shift.copy_(shift)
        self.scaling.x_scale.copy_(scale)

    def check_objective(self, objective: ELBO, train_model: bool) -> None:
        if isinstance(objective, TraceMeanField_ELBO):
            raise ValueError(MEAN_FIELD_ERROR)
        if self.inferred and train_model and not isinstance(objective, Exact):
            names = [site.name for site in self.inferred]
            raise ValueError(f"{objective!r} would learn nothing of {names}; infer expects the objective 'exact'")

    def check_rescalable(self) -> None:
        super().check_rescalable()
        if self.inferred:
            raise ValueError(
                "the network infers a program's sites, in that program's units; rescale expects one without"
            )

    def describe_inference(self) -> dict[str, Any]:
        return {"min_latent_scale": None, "nodes": self.nodes}

    @property
    def evaluation_cost(self) -> int:
        # A proposal's refinement adds as many nodes from the prior, however few the fixed ones are.
        min_nodes = NUM_PRIOR_NODES if isinstance(self.quadrature, ImportanceQuadrature) else _NODES_PER_TASK
        return max(self.nodes, min_nodes) // _NODES_PER_TASK


def _sample_latent(posterior: MixturePosterior) -> Latent:
    node = pyro.sample("node", posterior.get_node_distribution())
    return Latent(node, pyro.sample("z", posterior.get_coefficient_distribution(node)))
