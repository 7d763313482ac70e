"""Bayesian optimization of test functions in their own units: general Matern priors beside BoTorch's default GP."""

import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from botorch.acquisition import qLogNoisyExpectedImprovement
lazy from botorch.fit import fit_gpytorch_mll
lazy from botorch.models import SingleTaskGP
lazy from botorch.models.model import Model
lazy from botorch.models.transforms import Normalize, Standardize
lazy from botorch.optim import optimize_acqf
lazy from botorch.test_functions import Branin, Hartmann, SyntheticTestFunction
lazy from botorch.utils.sampling import draw_sobol_samples
lazy from gpytorch.mlls import ExactMarginalLogLikelihood

import pyro_np as pnp
from pyro_np.evaluation import Estimate
from pyro_np.seeding import use_seed
lazy from pyro_np.contrib.botorch import Surrogate

from .records import NOT_RUN, Parts, format_estimate, markdown

_RUN_COUNT = 20
_TIMED_RUN_COUNT = 1
_RESTART_COUNT = 4
_RAW_SAMPLE_COUNT = 256
#: A quarter of `Surrogate`'s default, for speed.
_MAX_NODES = 16


class Problem(NamedTuple):
    """A function to maximize, observed without noise, and the budget of one run."""

    #: Called late, since BoTorch is optional.
    make_function: Callable[[], SyntheticTestFunction]
    x_dim: int
    step_count: int

    @property
    def initial_count(self) -> int:
        """The size of the initial Sobol design: the usual 2 (d + 1)."""
        return 2 * (self.x_dim + 1)


PROBLEMS = frozendict(
    {
        "Branin": Problem(lambda: Branin(negate=True), x_dim=2, step_count=15),
        "Hartmann-3": Problem(lambda: Hartmann(3, negate=True), x_dim=3, step_count=15),
        "Hartmann-6": Problem(lambda: Hartmann(6, negate=True), x_dim=6, step_count=20),
    }
)

#: From the observed x and y, and the bounds of the search, to a model.
type ModelBuilder = Callable[[Tensor, Tensor, Tensor], Model]


def fit_gp(x: Tensor, y: Tensor, bounds: Tensor) -> Model:
    gp = SingleTaskGP(x, y, input_transform=Normalize(x.shape[1], bounds=bounds), outcome_transform=Standardize(1))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
    return gp


def build_surrogate(x: Tensor, y: Tensor, bounds: Tensor) -> Model:
    x_dim = x.shape[1]
    transforms = {"input_transform": Normalize(x_dim, bounds=bounds), "outcome_transform": Standardize(1)}
    return Surrogate(load_prior(x_dim), x, y, max_nodes=_MAX_NODES, **transforms)


METHODS: frozendict[str, ModelBuilder] = frozendict(Surrogate=build_surrogate, SingleTaskGP=fit_gp)


@cache
def load_prior(x_dim: int) -> pnp.NeuralProcess:
    return pnp.pretrained(f"gp-general-{x_dim}d/linear-np")


def optimize(problem: Problem, build_model: ModelBuilder, seed: int) -> tuple[float, float]:
    """One run of qLogNEI: the simple regret of the best point that it evaluated, and its CPU seconds."""
    function = problem.make_function()
    x = draw_sobol_samples(function.bounds, problem.initial_count, q=1, seed=seed)[:, 0]
    start = time.process_time()
    with use_seed(seed), warnings.catch_warnings(action="ignore"):
        for _ in range(problem.step_count):
            model = build_model(x, function(x)[:, None], function.bounds)
            acquisition = qLogNoisyExpectedImprovement(model, x)
            candidate, _ = optimize_acqf(acquisition, function.bounds, 1, _RESTART_COUNT, _RAW_SAMPLE_COUNT)
            x = torch.cat([x, candidate])
    return function.optimal_value - function(x).max().item(), time.process_time() - start


def measure_regrets(problem: Problem, build_model: ModelBuilder) -> dict[str, list[float]]:
    regrets, seconds = zip(*(optimize(problem, build_model, seed) for seed in range(_RUN_COUNT)), strict=True)
    return {"regrets": list(regrets), "seconds": list(seconds)}


def measure_interleaved_times(problem: Problem) -> dict[str, float]:
    """The mean CPU seconds of a step, from runs of the two methods in alternation, so that both meet the same load."""
    load_prior(problem.x_dim)
    seconds = dict.fromkeys(METHODS, 0.0)
    for seed in range(_TIMED_RUN_COUNT):
        for name, build_model in METHODS.items():
            seconds[name] += optimize(problem, build_model, seed)[1]
    return {name: total / (_TIMED_RUN_COUNT * problem.step_count) for name, total in seconds.items()}


def parts(data: Path | None = None) -> Parts:
    all_parts: Parts = {}
    for name, problem in PROBLEMS.items():
        for method, build_model in METHODS.items():
            all_parts[f"{name}, {method}"] = partial(measure_regrets, problem, build_model)
        all_parts[f"{name}, seconds per step"] = partial(measure_interleaved_times, problem)
    return all_parts


def table(results: dict[str, Any]) -> str:
    rows = []
    for name, problem in PROBLEMS.items():
        row = [name, f"{problem.initial_count} + {problem.step_count}"]
        if all(f"{name}, {method}" in results for method in METHODS):
            pairs = zip(*(results[f"{name}, {method}"]["regrets"] for method in METHODS), strict=False)
            ours, baseline = np.array(list(pairs)).T
            row += [format_estimate(Estimate.from_samples(regrets)) for regrets in (ours, baseline)]
            row.append(format_estimate(Estimate.from_samples(ours - baseline), "+.3f"))
            row.append(f"{(ours < baseline).sum()} of {len(ours)}")
            seconds = results.get(f"{name}, seconds per step")
            row += [f"{seconds[method]:.2f}" if seconds else NOT_RUN for method in METHODS]
        else:
            row.append(NOT_RUN)
        rows.append(row)
    regret_columns = [f"Regret, `{method}`" for method in METHODS]
    time_columns = [f"Seconds a step, `{method}`" for method in METHODS]
    return markdown(["Function", "Evaluations", *regret_columns, "Paired difference", "Runs won", *time_columns], rows)
