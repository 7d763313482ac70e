"""A trained neural process as a BoTorch model: `pip install 'pyro_np[botorch]'`."""

import copy
import math
from typing import Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor, nn

from ..checks import check_minimum
from ..models import Conditioned, LinearNP, NeuralProcess
from ..ranges import Extrapolation
from .moments import Moments, MomentSolver, make_moment_solver

#: The fraction of each variance that is added to the diagonal, so that a repeated point leaves a Cholesky factor.
_RELATIVE_JITTER = 1e-8


class Surrogate(Model, FantasizeMixin):
    """`net` given `train_X` `[..., n, d]` and `train_Y` `[..., n, m]`. There is nothing to fit.

    A posterior is the Gaussian with the prediction's mean and covariance. The surrogate keeps a copy of the weights, in
    `train_X`'s precision. After the transforms, the data must be in the network's units: see `net.rescale`.

    Args:
        train_Yvar: known noise variances, shaped like `train_Y`, in place of the learned noise of a `LinearNP`.
        input_transform: such as `Normalize`. Its own parameters, if it has any, are not trained.
        outcome_transform: such as `Standardize`. Both transforms are fitted to the training data, once.
        max_nodes: of a `LinearNP`'s quadrature, to which more are resampled. A posterior's cost is linear in them.
        extrapolate: accept data that are far outside the network's training ranges, or that fill very little of them.

    >>> model = Surrogate(pnp.LinearNP(2, 1), torch.rand(5, 2), torch.rand(5, 1))
    >>> model.posterior(torch.rand(10, 3, 2)).mean.shape
    torch.Size([10, 3, 1])
    """

    #: `FantasizeMixin` reads it.
    likelihood = None
    #: The data are stored transformed, as a GP's are in evaluation mode.
    _has_transformed_inputs = True
    train_X: Tensor
    train_Y: Tensor
    #: NaN where the network's learned noise applies.
    train_Yvar: Tensor | None

    def __init__(
        self,
        net: NeuralProcess,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        *,
        input_transform: InputTransform | None = None,
        outcome_transform: OutcomeTransform | None = None,
        max_nodes: int = 64,
        extrapolate: bool = False,
    ) -> None:
        super().__init__()
        if not net.latent_dim:
            raise ValueError(f"{type(net).__name__} has no latent; a surrogate expects a network with one")
        self.net = copy.deepcopy(net).to(train_X.device, train_X.dtype).requires_grad_(False)
        if isinstance(self.net, LinearNP):  # Fantasies and their gradients need nodes that do not move with the data.
            self.net.use_fixed_nodes()
        check_minimum(1, max_nodes=max_nodes)
        self.max_nodes = max_nodes
        self.extrapolate = extrapolate
        # BoTorch detects a transform by `hasattr`.
        if input_transform is not None:
            self.input_transform = input_transform.to(train_X).train()
            train_X = input_transform(train_X)
        if outcome_transform is not None:
            self.outcome_transform = outcome_transform.train()
            train_Y, train_Yvar = outcome_transform(train_Y, train_Yvar, X=train_X)
        self.train(False)
        self._set_data(train_X, train_Y, train_Yvar)
        #: The noise of a new observation, `[..., 1, m]`, if the noise is known: the mean, as in `SingleTaskGP`.
        self._mean_noise = None if train_Yvar is None else train_Yvar.nanmean(-2, keepdim=True)
        if not extrapolate:
            self._check_units()

    @property
    def num_outputs(self) -> int:
        return self.net.y_dim

    @property
    def batch_shape(self) -> torch.Size:
        return self.train_X.shape[:-2]

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The transformed X, as `SingleTaskGP` holds it: `[..., n, d]`, or `[..., m, n, d]` for several outputs."""
        if self.num_outputs == 1:
            return (self.train_X,)
        return (self.train_X.unsqueeze(-3).expand(*self.batch_shape, self.num_outputs, -1, -1),)

    @property
    def train_targets(self) -> Tensor:
        """The transformed Y, as `SingleTaskGP` holds it: `[..., n]`, or `[..., m, n]` for several outputs."""
        return self.train_Y.mT.squeeze(-2)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint distribution over each batch's `q` points of X `[..., q, d]`, with a gradient in X.

        A tensor of `observation_noise` holds variances after the outcome transform, as for BoTorch's own models.
        """
        X = self.transform_inputs(X)
        mean, covariance, learned_noise = self._compute_moments(X)
        diagonal = _RELATIVE_JITTER * covariance.diagonal(dim1=-2, dim2=-1).detach()
        if observation_noise is not False:
            noise = self._mean_noise if observation_noise is True else observation_noise
            noise = learned_noise if noise is None else noise.where(~noise.isnan(), learned_noise)
            diagonal = diagonal + noise.flatten(-2)
        outputs = list(range(self.num_outputs)) if output_indices is None else output_indices
        posterior = _make_posterior(mean, covariance + diagonal.diag_embed(), outputs)
        if hasattr(self, "outcome_transform"):
            transform = self.outcome_transform
            transform = transform if output_indices is None else transform.subset_output(output_indices)
            posterior = transform.untransform_posterior(posterior, X=X)
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def forward(self, X: Tensor) -> MultivariateNormal:
        """The noise-free posterior's distribution. GIBBON calls its model for the covariance with pending points."""
        return self.posterior(X).distribution

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> Self:
        """A new surrogate given these too. Batches broadcast, so Y may hold fantasies.

        `noise` holds their variances after the outcome transform, as for BoTorch's own models.
        """
        X = self.transform_inputs(X)
        if hasattr(self, "outcome_transform"):
            Y, _ = self.outcome_transform(Y, X=X)
        self._check_shapes("X", X, "Y", Y)
        batch_shape = torch.broadcast_shapes(self.batch_shape, X.shape[:-2], Y.shape[:-2])

        def concatenate(old: Tensor, new: Tensor) -> Tensor:
            return torch.cat([old.expand(*batch_shape, -1, -1), new.expand(*batch_shape, -1, -1)], dim=-2)

        noise = self._mean_noise if noise is None else noise
        all_noise = None
        if noise is not None:
            old_noise = torch.full_like(self.train_Y, math.nan) if self.train_Yvar is None else self.train_Yvar
            all_noise = concatenate(old_noise, noise.expand(*batch_shape, *Y.shape[-2:]))
        elif self.train_Yvar is not None:
            all_noise = concatenate(self.train_Yvar, torch.full_like(Y, math.nan))
        model = copy.copy(self)
        model._set_data(concatenate(self.train_X, X), concatenate(self.train_Y, Y), all_noise)
        return model

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode, in which the transforms keep their fitted values."""
        return nn.Module.train(self, False)

    def _set_data(self, X: Tensor, Y: Tensor, Yvar: Tensor | None) -> None:
        self._check_shapes("train_X", X, "train_Y", Y)
        if X.shape[:-2] != Y.shape[:-2]:
            raise ValueError(
                f"train_X has shape {tuple(X.shape)} and train_Y {tuple(Y.shape)}; expected one batch shape"
            )
        if Yvar is not None and not isinstance(self.net, LinearNP):
            raise ValueError(f"{type(self.net).__name__} has learned its own noise; known noise expects a LinearNP")
        if Yvar is not None and Yvar.shape != Y.shape:
            raise ValueError(f"train_Yvar has shape {tuple(Yvar.shape)}; expected {tuple(Y.shape)}, like train_Y")
        self.train_X = X
        self.train_Y = Y
        self.train_Yvar = Yvar
        self._solver: MomentSolver | None = None

    def _check_shapes(self, x_name: str, X: Tensor, y_name: str, Y: Tensor) -> None:
        if X.dim() < 2 or (X.shape[-1], Y.shape[-2:]) != (self.net.x_dim, (X.shape[-2], self.net.y_dim)):
            raise ValueError(
                f"{x_name} has shape {tuple(X.shape)} and {y_name} {tuple(Y.shape)}; "
                f"expected [..., n, {self.net.x_dim}] and [..., n, {self.net.y_dim}]"
            )

    def _check_units(self) -> None:
        ranges = self.net.ranges
        if ranges is None:
            return
        name = "the transformed train_X" if hasattr(self, "input_transform") else "train_X"
        rows = self.train_X.detach().flatten(0, -2)
        ranges.check_noise_free_inputs(name, rows, self.net.supported_extrapolation)
        ranges.check_input_span(name, rows)
        self._condition().check_context()

    def _condition(self) -> Conditioned:
        """The network given the data, with one task for each entry of `batch_shape`."""

        def flatten_batch(values: Tensor) -> Tensor:
            return values.reshape(self.batch_shape.numel(), *values.shape[-2:])

        options = {} if self.train_Yvar is None else {"noise_variance": flatten_batch(self.train_Yvar)}
        return self.net.condition(flatten_batch(self.train_X), flatten_batch(self.train_Y), **options)

    def _get_solver(self) -> MomentSolver:
        """It is cached unless the data need a gradient, whose graph a backward pass would free."""
        if any(values is not None and values.requires_grad for values in (self.train_X, self.train_Y, self.train_Yvar)):
            return make_moment_solver(self._condition(), self.max_nodes)
        if self._solver is None:
            self._solver = make_moment_solver(self._condition(), self.max_nodes)
        return self._solver

    def _compute_moments(self, X: Tensor) -> Moments:
        """At transformed X `[..., q, d]`. The results have the broadcast batch shape in place of tasks and groups."""
        net = self.net
        if X.dim() < 2 or X.shape[-1] != net.x_dim:
            raise ValueError(f"X has shape {tuple(X.shape)}; expected [..., q, {net.x_dim}]")
        if net.ranges is not None and not self.extrapolate and Extrapolation.X not in net.supported_extrapolation:
            net.ranges.check_inputs("X", X.detach().flatten(0, -2))
        batch_shape = torch.broadcast_shapes(X.shape[:-2], self.batch_shape)
        # The axes along which the data vary become the tasks, and those along which only X varies become the groups.
        first_axis = len(batch_shape) - len(self.batch_shape)
        task_axes = [axis for axis, size in enumerate(self.batch_shape, first_axis) if size > 1]
        leading_axes = list(range(len(task_axes)))
        x = X.to(self.train_X).expand(*batch_shape, -1, -1).movedim(task_axes, leading_axes)
        moments = self._get_solver().compute_moments(x.reshape(self.batch_shape.numel(), -1, *x.shape[-2:]))

        def restore_batch(values: Tensor) -> Tensor:
            return values.reshape(*x.shape[:-2], *values.shape[-2:]).movedim(leading_axes, task_axes)

        return Moments(*map(restore_batch, moments))


def _make_posterior(mean: Tensor, covariance: Tensor, outputs: list[int]) -> GPyTorchPosterior:
    """Of these `outputs`. Several are ordered output by output, which some of BoTorch's transforms require."""
    num_points, num_outputs = mean.shape[-2:]
    if num_outputs > 1:
        index = torch.arange(num_points * num_outputs, device=mean.device).view(num_points, num_outputs)
        index = index.T[outputs].flatten()
        covariance = covariance[..., index[:, None], index]
    mean = mean[..., outputs]
    operator = to_linear_operator(covariance)
    if len(outputs) == 1:
        return GPyTorchPosterior(MultivariateNormal(mean[..., 0], operator))
    return GPyTorchPosterior(MultitaskMultivariateNormal(mean, operator, interleaved=False))
