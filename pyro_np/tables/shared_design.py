"""Many series with the same inputs and the same missing rows, as the columns of one regression.

They share each node's Cholesky factor, so a series costs O(nodes x rows^2) and no features. The results are those of
`net.predict` for a series without contamination. Any other series is left to `net.predict`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batch import Points
from ..linear_gaussian import MixturePosterior, SobolQuadrature, solve_dual
from ..linear_gaussian.contamination import flag_tasks
from ..linear_gaussian.level_shifts import MIN_JUMP
from ..linear_gaussian.model import HALF_LOG_TWO_PI
from ..models import LinearNP, NeuralProcess
from ..models.quantiles import bisect_quantile
from .table import Table

#: Sharing pays from this many series, of at most this many rows.
_MIN_SERIES = 64
_MAX_ROWS = 256
#: The most (node, series, row) entries that are held at once.
_MAX_ENTRIES = 2**19


class SharedPrediction(NamedTuple):
    """Of the series `series`, whose rows are `rows` `[series, rows]`. Statistics are `[..., series, rows, 1]`."""

    series: np.ndarray
    rows: np.ndarray
    mean: np.ndarray
    stddev: np.ndarray
    quantiles: np.ndarray
    log_density: np.ndarray


def iterate_shared_predictions(net: NeuralProcess, table: Table, levels: Sequence[float]) -> Iterator[SharedPrediction]:
    """Nothing, unless `net` is a `LinearNP` with one output, fixed nodes and independent Gaussian noise."""
    if type(net) is not LinearNP or net.y_dim > 1 or not net.likelihood.gaussian:
        return
    if type(net.quadrature) is not SobolQuadrature or net.basis.posterior_class is not MixturePosterior:
        return
    for series, rows in _group_by_design(table):
        chunk_size = max(_MIN_SERIES, _MAX_ENTRIES // (net.nodes * rows.shape[1]))
        for start in range(0, len(series), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield _predict(net, table, series[chunk], rows[chunk], levels)


def _group_by_design(table: Table) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of series that have some context, and their rows."""
    lengths = np.diff(table.row_offsets)
    has_context = np.diff(table.observed_offsets) > 0
    length_counts = np.bincount(lengths[has_context])[: _MAX_ROWS + 1]
    for length in np.flatnonzero(length_counts >= _MIN_SERIES):
        series = np.flatnonzero(has_context & (lengths == length))
        rows = table.row_offsets[series, None] + np.arange(length)
        designs = np.hstack([table.inputs[rows].reshape(len(rows), -1), table.is_observed[rows]])
        _, design_index, counts = np.unique(designs, axis=0, return_inverse=True, return_counts=True)
        for index in np.flatnonzero(counts >= _MIN_SERIES):
            yield series[design_index == index], rows[design_index == index]


def _predict(
    net: LinearNP, table: Table, series: np.ndarray, rows: np.ndarray, levels: Sequence[float]
) -> SharedPrediction:
    is_context = torch.from_numpy(table.is_observed[rows[0]])
    x = torch.from_numpy(table.inputs[rows[:1]])
    y = torch.from_numpy(table.y[rows]).to(net.device)
    prior = net.compute_posterior(
        Points(x, torch.full_like(x[..., :1], net.likelihood.placeholder), x[..., 0].isfinite())
    )
    observation = prior.model.observation
    predictor = prior.model.compute_predictor(prior.x, prior.problems, net.basis.num_features)
    features = predictor.features[:, :, 0].double()
    noise_scale = observation.compute_noise_scale(predictor)

    # From here on, tensors are `[nodes, rows, series]`.
    values, log_jacobian = torch.broadcast_tensors(*observation.standardize(y[:, is_context]))
    design = (features / noise_scale)[:, is_context]
    regression = solve_dual(design, (values[..., 0].T - predictor.mean[:, is_context]) / noise_scale[:, is_context])
    log_joint = regression.log_evidence - noise_scale[:, is_context].log().sum(1) + prior.nodes.log_weights.T
    log_weights = log_joint.log_softmax(0)[:, None]
    coefficients = torch.linalg.solve_triangular(regression.cholesky.mT, regression.whitened, upper=True)
    loc = predictor.mean + features @ design.mT @ coefficients
    scale = regression.compute_stddev(features)[..., None].hypot(noise_scale)

    # Leave-one-out residuals: equation 5.12 of "Gaussian Processes for Machine Learning".
    precision_root = torch.cholesky_inverse(regression.cholesky).diagonal(dim1=1, dim2=2).sqrt()[..., None]
    z_scores = coefficients / precision_root
    log_probs = (precision_root / noise_scale[:, is_context]).log() - z_scores.square() / 2 - HALF_LOG_TWO_PI
    log_density = torch.full_like(y, math.nan)
    log_density[:, is_context] = log_jacobian - (log_weights - log_probs).logsumexp(0).T[..., None]
    best_z_scores = z_scores.take_along_dim(log_weights.argmax(0, keepdim=True), dim=0).permute(2, 1, 0)
    is_suspicious = flag_tasks(best_z_scores, torch.ones_like(best_z_scores, dtype=torch.bool))
    is_suspicious |= (best_z_scores.diff(dim=1).abs() > MIN_JUMP).any(1)[:, 0]
    is_clean = (~is_suspicious | (not net.contamination)).numpy(force=True)

    def make_gaussian(loc: Tensor, scale: Tensor) -> torch.distributions.Distribution:
        arguments = loc[..., None], scale[..., None], observation.y_shift, observation.y_scale
        return observation.gaussian_likelihood.make_gaussian(*arguments)

    weights = log_weights.exp()
    components = make_gaussian(loc, scale)
    mean = (weights[..., None] * components.mean).sum(0)
    variance = (weights[..., None] * (components.variance + (components.mean - mean).square())).sum(0)
    standardized = torch.stack([_compute_quantile(weights, loc, scale, level, net.dtype) for level in levels]).double()
    quantiles = make_gaussian(standardized, torch.ones_like(standardized)).icdf(standardized.new_tensor(0.5))
    statistics = [value.transpose(-3, -2) for value in (mean, variance.sqrt(), quantiles)] + [log_density]
    return SharedPrediction(
        series[is_clean], rows[is_clean], *(value.numpy(force=True)[..., is_clean, :, :] for value in statistics)
    )


def _compute_quantile(weights: Tensor, loc: Tensor, scale: Tensor, level: float, dtype: torch.dtype) -> Tensor:
    """Of a Gaussian mixture over the first axis, in the network's units. Bisection runs in `dtype`."""
    mean = (weights * loc).sum(0)
    deviations = (loc - mean).to(dtype)
    half_weights = (weights / 2).to(dtype)
    inverse_width = (1 / (math.sqrt(2) * scale)).to(dtype)

    def compute_cdf(value: Tensor) -> Tensor:
        return (deviations - value).mul_(inverse_width).erfc_().mul_(half_weights).sum(0)

    low, high = (deviations + scale.to(dtype) * torch.special.ndtri(torch.tensor(level)).item()).aminmax(dim=0)
    return mean + bisect_quantile(compute_cdf, level, low, high, discrete=False)
