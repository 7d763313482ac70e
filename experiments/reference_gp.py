"""The model that a statistician would fit to a table: an empirical-Bayes GP, dense and apart from pyro_np.

A cubic spline mean, a random intercept and slope, a Matern 3/2 term, and an amplitude and noise that are log-linear
in x. The mean is fitted by generalised least squares, and the rest by maximum likelihood.
"""

import numpy as np
import torch
from scipy.interpolate import BSpline
from torch import Tensor
from torch.distributions import Normal
from torch.nn.utils.rnn import pad_sequence

#: In the order that `_compute_covariance` unpacks them. Scales are logarithms.
_INITIAL_HYPERPARAMETERS = (-0.7, -1.5, 0, -1.3, 0, -0.2, -2, 0)
#: Of a weak Gaussian prior that keeps the hyperparameters finite.
_PRIOR_SCALE = 5
_MAX_KNOTS = 6


class ReferenceGP:
    def __init__(self, series: list[tuple[np.ndarray, np.ndarray]]) -> None:
        x, y = (np.concatenate(values) for values in zip(*series, strict=True))
        self.x_min = x.min()
        self.x_span = np.ptp(x)
        self.shift = y.mean()
        self.scale = y.std()
        time_points = np.unique(self._scale_x(x))
        inner_knots = np.quantile(time_points, np.linspace(0, 1, max(2, min(len(time_points) - 2, _MAX_KNOTS))))
        self.knots = np.concatenate([[-1.0] * 3, inner_knots, [1.0] * 3])
        t, values, design = (
            pad_sequence([torch.from_numpy(part) for part in parts], batch_first=True)
            for parts in zip(
                *((self._scale_x(a), self._standardize_y(b), self._compute_spline_basis(a)) for a, b in series),
                strict=True,
            )
        )
        mask = torch.arange(t.shape[1]) < torch.tensor([len(a) for a, _ in series])[:, None]
        self.hyperparameters = torch.tensor(_INITIAL_HYPERPARAMETERS, dtype=torch.float64, requires_grad=True)

        def compute_loss() -> Tensor:
            self.hyperparameters.grad = None
            covariance = self._compute_covariance(t).where(mask[:, None] & mask[..., None], torch.eye(t.shape[1]))
            factor = torch.linalg.cholesky(covariance)
            columns = torch.cat([design, values[..., None]], dim=-1)
            whitened = torch.linalg.solve_triangular(factor, columns, upper=False).flatten(0, 1)
            self.mean = torch.linalg.lstsq(whitened[:, :-1].detach(), whitened[:, -1:].detach()).solution[:, 0]
            quadratic_form = (whitened[:, -1] - whitened[:, :-1] @ self.mean).square().sum() / 2
            total = (
                quadratic_form
                + factor.diagonal(dim1=1, dim2=2).log().sum()
                + self.hyperparameters.square().sum() / (2 * _PRIOR_SCALE**2)
            )
            total.backward()
            return total.detach()

        torch.optim.LBFGS([self.hyperparameters], max_iter=100, line_search_fn="strong_wolfe").step(compute_loss)
        compute_loss()  # Sets the mean at the final hyperparameters.

    @torch.no_grad()
    def predict(self, x: np.ndarray, y: np.ndarray, is_context: np.ndarray) -> Normal:
        """Of one series' other rows, given those in `is_context`."""
        covariance = self._compute_covariance(torch.from_numpy(self._scale_x(x)))
        mean = torch.from_numpy(self._compute_spline_basis(x)) @ self.mean
        gain = torch.linalg.solve(covariance[is_context][:, is_context], covariance[is_context][:, ~is_context]).T
        loc = mean[~is_context] + gain @ (torch.from_numpy(self._standardize_y(y)) - mean)[is_context]
        variance = covariance.diag()[~is_context] - (gain * covariance[~is_context][:, is_context]).sum(1)
        return Normal(self.shift + self.scale * loc, self.scale * variance.sqrt())

    def _compute_covariance(self, t: Tensor) -> Tensor:
        intercept, slope, coupling, amplitude, amplitude_trend, lengthscale, noise, noise_trend = self.hyperparameters
        line = torch.stack([intercept.exp() + coupling * t, slope.exp() * t], dim=-1)
        distance = 3**0.5 * (t[..., None] - t[..., None, :]).abs() / lengthscale.exp()
        scale = (amplitude + amplitude_trend * t).exp()
        matern = scale[..., None] * scale[..., None, :] * (1 + distance) * (-distance).exp()
        return line @ line.mT + matern + ((noise + noise_trend * t).exp().square() + 1e-6).diag_embed()

    def _scale_x(self, x: np.ndarray) -> np.ndarray:
        return 2 * (x - self.x_min) / self.x_span - 1

    def _standardize_y(self, y: np.ndarray) -> np.ndarray:
        return (y - self.shift) / self.scale

    def _compute_spline_basis(self, x: np.ndarray) -> np.ndarray:
        return BSpline.design_matrix(self._scale_x(x), self.knots, 3, extrapolate=True).toarray()
