"""`LinearNP` away from its training tasks: contaminated contexts, and a different lengthscale on each input."""

import copy
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Normal

import pyro_np as pnp
from pyro_np.evaluation import Estimate

from .records import Parts, markdown
lazy from .speed.gpytorch_baseline import ExactGP

_NUM_TASKS = 192
_BATCH_SIZE = 16
_NUM_FUNCTIONS = 200
_TRAINING_NOISE = 0.02
#: A gross outlier is displaced by a uniform amount in this range, either way. The curves' amplitudes are 0.1 to 1.
_OUTLIER_SIZES = (0.5, 3.0)
#: For each kind of context: the fraction of outliers, and the factor on the noise of training.
_CONTEXTS = frozendict({"Clean": (0.0, 1), "5% gross outliers": (0.05, 1), "Ten times the noise": (0.0, 10)})
_ANISOTROPIC_TASKS: frozendict[str, Any] = frozendict(x_dim=5, lengthscale=(0.7, 20.0), noise=0.05)
_ANISOTROPIC_CONTEXT_SIZE = 40
_GP_STEPS = 100


def parts(data: Path | None = None) -> Parts:
    return {**{name: partial(_measure_contamination, name) for name in _CONTEXTS}, "anisotropic": _compare_with_gp}


def _measure_contamination(name: str) -> dict[str, dict[str, Estimate]]:
    """Score the intervals for the noise-free function, with and without the contamination model."""
    outlier_fraction, noise_factor = _CONTEXTS[name]
    noise_free = pnp.data.GPTasks("rbf", noise=1e-3).batch(_NUM_TASKS)
    x, f, mask = noise_free.context
    displacements = torch.empty_like(f).uniform_(*_OUTLIER_SIZES) * torch.randn_like(f).sign()
    y = f + noise_factor * _TRAINING_NOISE * torch.randn_like(f)
    y = y + displacements * (torch.rand_like(f) < outlier_fraction)
    batch = pnp.Batch(x, y, noise_free.x_target, noise_free.y_target, mask, noise_free.target_mask)
    net = cast(pnp.LinearNP, pnp.pretrained("gp-rbf/linear-np"))
    results = {}
    for label, enabled in ("default", None), ("contamination=False", False):
        net.contamination = enabled
        scores = [
            _score_functions(net, batch[start : start + _BATCH_SIZE]) for start in range(0, len(batch), _BATCH_SIZE)
        ]
        coverage, error = (Estimate.from_samples(torch.cat(values)) for values in zip(*scores, strict=True))
        results[label] = {"coverage": coverage, "error": error}
    return results


def _score_functions(net: pnp.NeuralProcess, batch: pnp.Batch) -> tuple[Tensor, Tensor]:
    """Return each task's coverage by 90% intervals and its mean absolute error."""
    prediction = net.prepare(batch).predict_targets()
    f = batch.targets.y
    fraction_below = (prediction.sample(_NUM_FUNCTIONS, noise=False) < f).double().mean(0)
    is_covered = (fraction_below - 0.5).abs() <= 0.45
    weights = batch.target_mask[..., None] / batch.target_mask.sum(1)[:, None, None]
    return (weights * is_covered).sum((1, 2)), (weights * (prediction.mean - f).abs().nan_to_num()).sum((1, 2))


def _compare_with_gp() -> dict[str, Estimate]:
    """Return the marginal log density of a held-out point under each model."""
    tasks = pnp.data.GPTasks("rbf", context=(3, 60), **_ANISOTROPIC_TASKS)
    net = pnp.LinearNP(tasks.x_dim, 1)
    pnp.fit(net, tasks, progress=False)
    fixed_net = copy.deepcopy(net)
    fixed_net.use_fixed_nodes()
    context_sizes = (_ANISOTROPIC_CONTEXT_SIZE, _ANISOTROPIC_CONTEXT_SIZE)
    batch = pnp.data.GPTasks("rbf", context=context_sizes, **_ANISOTROPIC_TASKS).batch(_NUM_TASKS).to(torch.float64)
    y = batch.targets.y
    gp = ExactGP(batch.x_context, batch.y_context[..., 0]).double()
    gp.set_hyperparameters(amplitude=0.5, lengthscale=3.0, noise_scale=0.05)
    gp.fit_hyperparameters(_GP_STEPS)
    assert batch.process is not None
    log_probs = {
        "`LinearNP`": net.prepare(batch).predict_targets().marginal_log_prob(y),
        "`LinearNP` at its 64 fixed nodes": fixed_net.prepare(batch).predict_targets().marginal_log_prob(y),
        "GPyTorch's GP, fitted to each task": Normal(*gp.predict(batch.x_target)).log_prob(y[..., 0]),
        "The GP that knows each task's hyperparameters": batch.process.marginals(batch).log_prob(y)[..., 0],
    }
    mask = batch.target_mask
    return {
        name: Estimate.from_samples(values.where(mask, 0).sum(1) / mask.sum(1)) for name, values in log_probs.items()
    }


def table(results: dict[str, Any]) -> str:
    format_estimate = "{:.3f} ± {:.3f}".format
    contamination_rows = [
        [name, label, format_estimate(*scores["coverage"]), format_estimate(*scores["error"])]
        for name in _CONTEXTS
        for label, scores in results.get(name, {}).items()
    ]
    anisotropic_rows = [[name, format_estimate(*score)] for name, score in results.get("anisotropic", {}).items()]
    return "\n\n".join(
        [
            markdown(["Context", "Network", "90% coverage", "Mean absolute error"], contamination_rows),
            markdown(["Model", "Log density of a held-out point"], anisotropic_rows),
        ]
    )
