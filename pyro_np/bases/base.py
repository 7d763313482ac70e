"""The contract of a basis."""

from dataclasses import replace

import torch
from torch import Tensor

from ..checks import check_minimum
from ..configuration import ConfiguredModule
from ..likelihoods import Likelihood, Normal
from ..linear_gaussian import LinearPredictor, MixturePosterior
from ..ranges import Extrapolation


class Basis(ConfiguredModule):
    """A module from x and the task-level hyperparameters u to f = mean + features z, for z ~ N(0, I).

    A subclass passes its shapes to this constructor, and defines `forward`. It works in the network's units: training
    x fills [-`input_half_width`, `input_half_width`] in each input, and y is standardized. A point's result may depend
    on no other point.

    Args:
        u_dim: the size of u.
        num_features: the size of z.
        num_likelihood_parameters: how many inputs of the likelihood it gives beside f. Gaussian noise takes one, p, and
            has the standard deviation `min_scale + (1 - min_scale) softplus(p)`.
    """

    input_half_width = 2.0
    #: Where predictions stay calibrated beyond the training data. Elsewhere `predict` refuses.
    supported_extrapolation = Extrapolation.SMALL_CONTEXTS
    #: Whether it needs a likelihood with a noise scale beyond the training x, for its `residual_variance`.
    extrapolates_by_noise = False
    #: If set, u is the index of one of this many components, and the quadrature must be `LearnedComponents`.
    num_components: int | None = None
    #: Whether predictions allow for outliers and extra noise, unless the network turns that off.
    allows_contamination = True
    #: The class that conditions on a context.
    posterior_class: type[MixturePosterior] = MixturePosterior

    def __init__(
        self, x_dim: int, y_dim: int, *, u_dim: int, num_features: int, num_likelihood_parameters: int = 1
    ) -> None:
        super().__init__()
        check_minimum(1, x_dim=x_dim, y_dim=y_dim, num_features=num_features)
        check_minimum(0, u_dim=u_dim, num_likelihood_parameters=num_likelihood_parameters)
        self.x_dim = x_dim
        self.y_dim = y_dim
        self.u_dim = u_dim
        self.num_features = num_features
        self.num_likelihood_parameters = num_likelihood_parameters

    def forward(self, x: Tensor, u: Tensor) -> LinearPredictor:
        """From x `[problems, points, x_dim]` and u `[problems, u_dim]`. The result's tensors may broadcast."""
        return self.compute_shared(x, torch.arange(len(x), device=x.device), u, self.num_features)

    def compute_shared(self, x: Tensor, task_index: Tensor, u: Tensor, num_features: int) -> LinearPredictor:
        """An alternative to defining `forward`, which can compute once for each task whatever does not depend on u.

        x is `[tasks, points, x_dim]`, and `task_index` `[problems]` gives each problem's task. `num_features` is at
        least `count_active_features(x)`.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no forward(x, u)")

    def extend_posterior(self, posterior: MixturePosterior, fixed: MixturePosterior) -> MixturePosterior:
        """Add nodes for contamination of this basis's own. `fixed` is the clean posterior at the fixed nodes."""
        return posterior

    @property
    def num_perturbations(self) -> int:
        """How many further coordinates u may have, for a task that is noisier than training and so unlike it.

        They are standard normal under such contamination. Where they are zero or absent, they must change nothing.
        """
        return 0

    def count_active_features(self, x: Tensor) -> int:
        """How many of the leading features can be other than zero at these x."""
        return self.num_features

    def get_output_scale_ratio(self) -> Tensor:
        """The standard deviation of the training y in this basis's units: `[y_dim]`."""
        return torch.ones(self.y_dim)

    def build_likelihood(self, min_scale: float) -> Likelihood:
        """The likelihood that a network takes with this basis, unless it is given another class than `Normal`."""
        return Normal(self.y_dim, min_scale, "heteroskedastic")

    def compute_input_scaling(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The shift and scale that take training x `[rows, x_dim]` to this basis's units."""
        low, high = x.double().aminmax(dim=0)
        scale = (high - low) / (2 * self.input_half_width)
        return (low + high) / 2, scale.where(high > low, 1)

    @property
    def uses_shared_computation(self) -> bool:
        """Whether `compute_shared` may be called directly, since nothing overrides or hooks `forward`."""
        return type(self).forward is Basis.forward and not self._forward_hooks and not self._forward_pre_hooks

    def evaluate(self, x: Tensor, task_index: Tensor, u: Tensor, num_features: int) -> LinearPredictor:
        """What the solver calls, with the arguments of `compute_shared`. It checks the shapes that `forward` gives."""
        if self.uses_shared_computation:
            return self.compute_shared(x, task_index, u, num_features)
        predictor = self(x[task_index], u)
        if not isinstance(predictor, LinearPredictor):
            raise ValueError(f"{type(self).__name__} returned a {type(predictor).__name__}; expected a LinearPredictor")
        shape = (len(task_index), x.shape[1], self.y_dim)
        features = self._broadcast("features", predictor.features, shape, self.num_features)
        parameter_count = self.num_likelihood_parameters
        return replace(
            predictor,
            mean=self._broadcast("mean", predictor.mean, shape),
            features=features[..., :num_features].contiguous(),
            likelihood_parameters=self._broadcast(
                "likelihood_parameters", predictor.likelihood_parameters, shape, parameter_count
            ),
        )

    def _broadcast(self, name: str, values: Tensor, shape: tuple[int, ...], size: int | None = None) -> Tensor:
        """Axes of size one are expanded. A missing axis is refused, since it would broadcast against the wrong one."""
        expected = shape if size is None else (*shape, size)
        fits = values.dim() == len(expected) and all(
            actual in (1, full) for actual, full in zip(values.shape, expected, strict=True)
        )
        if not fits or (size is not None and values.shape[-1] != size):
            axes = "[problems, points, y_dim]" if size is None else f"[problems, points, y_dim, {size}]"
            raise ValueError(
                f"{type(self).__name__} gave {name} of shape {tuple(values.shape)}; expected {axes}, here {expected}"
            )
        return values.expand(expected)
