"""The time of `LinearNP`, of programs and of tables, through each interface and against GPyTorch."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.distributions import Normal

import pyro_np as pnp

from .. import published
from ..records import Parts, markdown
from ..simulators import growth
from .cases import UniformTasks
from .contenders import timed
from .limits import measure_added_mib, measure_min_seconds
lazy from .gpytorch_baseline import ExactGP

#: A predictive mean and standard deviation.
Moments = tuple[Tensor, Tensor]
#: A label and its seconds.
Timing = tuple[str, float]

_BASE_SIZES = frozendict(tasks=4, targets=30, context=30, nodes=64)
_OPERATIONS = ("train", "condition", "predict", "sample", "evaluate")
#: The model name and the step counts of each learning curve.
_LEARNING_CURVES = frozendict(
    {
        "LinearNP": ("linear-np", (10, 30, 100, 400)),
        "TNP": ("tnp", (50, 200, 800)),
        "ConvCNP": ("conv-cnp", (60, 250, 1000)),
        "SI-NP": ("np", (60, 250, 1000)),
    }
)


def parts(data: Path | None = None) -> Parts:
    return {
        "many tasks": _compare_on_many_tasks,
        "long context": _compare_on_long_context,
        "large inputs": _measure_large_inputs,
        "race": _measure_learning_curves,
        "growth": _measure_scaling,
        "interfaces": _time_interfaces,
    }


def _predict_moments(net: pnp.NeuralProcess, x_context: Tensor, y_context: Tensor, x_target: Tensor) -> Moments:
    prediction = net.predict(x_context, y_context, x_target)
    return prediction.mean[..., 0], prediction.stddev[..., 0]


def _time_prediction(predict: Callable[[], Moments]) -> tuple[float, Moments]:
    start = time.perf_counter()
    moments = predict()
    return time.perf_counter() - start, moments


def _compare_on_many_tasks() -> dict[str, list[float]]:
    """Each model's seconds and mean log density."""
    batch = pnp.data.GPTasks(context=(25, 25)).batch(1000, "train", 1).to(torch.float64)
    x_target = batch.x_target[:, :12]
    y_target = batch.targets.y[:, :12, 0]
    net = pnp.pretrained("gp-rbf/linear-np")
    small_net = cast(pnp.LinearNP, pnp.pretrained("gp-rbf/linear-np"))
    small_net.nodes = 16  # A quarter of the default, and so 4 proposed nodes.

    def predict_with_gpytorch() -> Moments:
        gp = ExactGP(batch.x_context, batch.y_context[..., 0]).double()
        gp.set_hyperparameters(amplitude=0.5, lengthscale=0.35, noise_scale=0.05)
        gp.fit_hyperparameters()
        return gp.predict(x_target)

    predictors: dict[str, Callable[[], Moments]] = {
        "GPyTorch": predict_with_gpytorch,
        "`LinearNP`": partial(_predict_moments, net, batch.x_context, batch.y_context, x_target),
        "`LinearNP`, `nodes = 16`": partial(_predict_moments, small_net, batch.x_context, batch.y_context, x_target),
    }
    results = {}
    for name, predict in predictors.items():
        seconds, (mean, stddev) = _time_prediction(predict)
        results[name] = [seconds, Normal(mean, stddev).log_prob(y_target).mean().item()]
    return results


def _compare_on_long_context() -> dict[str, list[float]]:
    """One function from an RBF process, drawn by random Fourier features. GPyTorch gets its true hyperparameters."""
    amplitude = 0.6
    lengthscale = 0.3
    noise_scale = 0.02
    num_features = 512
    num_targets = 100
    x = 4 * torch.rand(10_000 + num_targets, 1, dtype=torch.float64) - 2
    features = (x * torch.randn(num_features) / lengthscale + math.tau * torch.rand(num_features)).cos()
    f = amplitude * (2 / num_features) ** 0.5 * features @ torch.randn(num_features).double()
    y = f + noise_scale * torch.randn(len(f))
    x_target = x[:num_targets]
    x_context = x[num_targets:]
    y_context = y[num_targets:]
    net = pnp.pretrained("gp-rbf/linear-np")

    def predict_with_gpytorch() -> Moments:
        gp = ExactGP(x_context, y_context).double()
        gp.set_hyperparameters(amplitude, lengthscale, noise_scale)
        return gp.predict(x_target)

    predictors: dict[str, Callable[[], Moments]] = {
        "GPyTorch": predict_with_gpytorch,
        "`LinearNP`": partial(_predict_moments, net, x_context, y_context[:, None], x_target),
    }
    results = {}
    for name, predict in predictors.items():
        seconds, (mean, _) = _time_prediction(predict)
        results[name] = [seconds, (mean - f[:num_targets]).square().mean().sqrt().item()]
    return results


def _time_large_prediction(num_context: int, num_targets: int) -> float:
    net = pnp.pretrained("gp-rbf/linear-np")
    x = 4 * torch.rand(num_context) - 2
    y = 0.6 * (3 * x).sin() + 0.02 * torch.randn(num_context)
    return timed(lambda: net.predict(x, y, torch.linspace(-2, 2, num_targets)).stddev)


def _measure_large_inputs() -> list[list[float]]:
    """The sizes of the context and the targets, the seconds of a prediction, and its MiB."""
    return [
        [*sizes, _time_large_prediction(*sizes), measure_added_mib(_time_large_prediction, *sizes)]
        for sizes in ((100_000, 100), (25, 1_000_000))
    ]


def _measure_learning_curves() -> dict[str, list[list[float]]]:
    return {
        name: [_train_and_score(model, steps) for steps in step_counts]
        for name, (model, step_counts) in _LEARNING_CURVES.items()
    }


def _train_and_score(model: str, steps: int) -> list[float]:
    """Return `steps`, the seconds of the whole call to `fit`, and the joint score on 512 test tasks with its error."""
    tasks = pnp.data.GPTasks()
    recipe = pnp.recipe("tuned", model, tasks)
    if model != "linear-np":
        recipe = replace(recipe, validations=1)
    net = recipe.build_network(tasks)
    seconds = timed(partial(pnp.fit, net, tasks, steps=steps, recipe=recipe, progress=False))
    autoregressive = not net.latent_dim
    report = pnp.evaluate(net, tasks, points="held_out", num_batches=8, batch_size=64, autoregressive=autoregressive)
    return [steps, seconds, *report["autoregressive/held_out" if autoregressive else "joint/held_out"]]


def _prepare_operation(name: str, sizes: dict[str, int]) -> Callable[[], object]:
    net = pnp.LinearNP(1, 1, nodes=sizes["nodes"])
    batch = UniformTasks(1, 1, sizes["context"], sizes["targets"]).batch(sizes["tasks"])
    predict = partial(net.predict, batch.x_context, batch.y_context, batch.x_target)
    return {
        "train": lambda: pnp.Exact().differentiable_loss(net.model, None, batch).backward(),
        "condition": lambda: net.condition(batch.x_context, batch.y_context).predict(batch.x_target[:, :0]),
        "predict": lambda: predict().stddev,
        "sample": lambda: predict().sample(100),
        "evaluate": lambda: pnp.evaluate(net, batch, points="held_out"),
    }[name]


def _run_operation(name: str, sizes: dict[str, int]) -> None:
    _prepare_operation(name, sizes)()


def _measure_scaling() -> dict[str, dict[str, list[float]]]:
    """Return each operation's seconds and MiB at the base sizes, and with each size multiplied by ten."""
    cases = {"usual": dict(_BASE_SIZES)}
    cases |= {axis: dict(_BASE_SIZES) | {axis: 10 * size} for axis, size in _BASE_SIZES.items()}

    def measure_cost(name: str, sizes: dict[str, int]) -> list[float]:
        return [measure_min_seconds(2, _prepare_operation(name, sizes)), measure_added_mib(_run_operation, name, sizes)]

    return {name: {case: measure_cost(name, sizes) for case, sizes in cases.items()} for name in _OPERATIONS}


def _time_interfaces() -> dict[str, list[float]]:
    """Return the seconds of each job at a small size, and at ten times that size."""
    timings: list[Timing] = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for scale in 1, 10:
            timings += _time_training(scale, directory)
            timings += _time_programs(scale)
            timings += _time_tables(scale, directory)
        for name in "demo", "train", "evaluate", "predict", "sample":
            timings.append((f"Start-up: `pyro-np {name} --help`", _time_command(f"{name} --help", directory)))
    results: dict[str, list[float]] = {}
    for label, seconds in timings:
        results.setdefault(label, []).append(seconds)
    return results


def _time_command(arguments: str, directory: Path) -> float:
    command = [sys.executable, "-m", "pyro_np", *arguments.split()]
    return timed(partial(subprocess.run, command, cwd=directory, check=True, capture_output=True))


def _time_training(scale: int, directory: Path) -> Iterator[Timing]:
    label = "Ten training steps of 6 and 60 tasks"
    steps = 10
    batch_size = 6 * scale
    tasks = pnp.data.GPTasks("matern")
    net = pnp.LinearNP(1, 1)
    recipe = replace(pnp.recipe("tuned", net), steps=steps, batch_size=batch_size, validations=1)
    yield f"{label}: `fit`", pnp.fit(net, tasks, recipe=recipe, progress=False)[-1]["seconds"]

    svi = pyro.infer.SVI(net.model, None, pyro.optim.Adam({}), pnp.Exact())
    svi.step(tasks.batch(1))
    batches = tasks.batches(batch_size)
    yield f"{label}: `SVI`", sum(timed(partial(svi.step, next(batches))) for _ in range(steps))

    options = f"--model linear-np --nodes 64 --steps {steps} --batch-size {batch_size}"
    _time_command(f"train --data gp-matern {options} --out curves{scale}", directory)
    history = pnp.History.of(pnp.load(directory / f"curves{scale}"))
    yield f"{label}: command line, with three validations", history[-1]["seconds"]


def _time_programs(scale: int) -> Iterator[Timing]:
    yield "`ProgramTasks`, 100 and 1,000 tasks", timed(partial(pnp.data.ProgramTasks(growth).batch, 100 * scale))

    prior = pnp.pretrained("gp-rbf/linear-np")

    def poisson_regression(x: Tensor) -> None:
        f = prior.function("f")
        with pyro.plate("points", len(x)):
            pyro.sample("y", dist.Poisson(f(x)[..., 0].exp()), obs=torch.ones(len(x)))

    num_samples = 5
    kernel = pyro.infer.NUTS(poisson_regression, step_size=1e-3, adapt_step_size=False, max_tree_depth=5)
    mcmc = pyro.infer.MCMC(kernel, num_samples, 0, disable_progbar=True)
    seconds = timed(partial(mcmc.run, torch.linspace(-2, 2, 60 * scale)[:, None]))
    yield "A NUTS step of 31 leapfrogs through `function`, 60 and 600 points", seconds / num_samples


def _make_random_walks(num_series: int, length: int) -> pd.DataFrame:
    y = np.random.default_rng(1).normal(size=(num_series, length)).cumsum(1)
    ids = np.arange(num_series).repeat(length)
    return pd.DataFrame({"id": ids, "x": np.tile(range(length), num_series), "y": y.ravel()})


def _time_tables(scale: int, directory: Path) -> Iterator[Timing]:
    label = "a table of 500 and 5,000 rows"
    frame = _make_random_walks(50 * scale, 10)
    frame.to_csv(directory / "table.csv", index=False)
    net = pnp.LinearNP(1, 1)
    tasks = pnp.data.TableTasks(frame, "id", "x", "y")
    yield f"Fitting {label}: API", timed(partial(pnp.fit, net, tasks, progress=False))
    yield f"Predicting {label}: API", timed(partial(pnp.predict_table, net, frame))

    train_arguments = f"train --data table.csv --task id --x x --y y --out table{scale}"
    yield f"Fitting and scoring {label}: command line", _time_command(train_arguments, directory)
    predict_arguments = f"predict table{scale} table.csv --out predictions{scale}.csv"
    yield f"Predicting {label}: command line", _time_command(predict_arguments, directory)


def table(results: dict[str, Any]) -> str:
    def format_scaling(costs: dict[str, list[float]]) -> Iterator[str]:
        base_seconds, base_mib = costs["usual"]
        yield f"{base_seconds:.3f} s, {base_mib:.0f} MiB"
        for axis in _BASE_SIZES:
            seconds, mib = costs[axis]
            yield f"{seconds / base_seconds:.1f} times, {mib:.0f} MiB"

    def format_comparison(runs: dict[str, list[float]], measure: str) -> str:
        baseline_seconds, _ = runs["GPyTorch"]
        rows = [
            [name, f"{seconds:.2f}", f"{baseline_seconds / seconds:.1f}", f"{value:.3g}"]
            for name, (seconds, value) in runs.items()
        ]
        return markdown(["Model", "Seconds", "Times as fast as GPyTorch", measure], rows)

    large_rows = [
        [f"{num_context:,}", f"{num_targets:,}", f"{seconds:.1f}", f"{mib:.0f}"]
        for num_context, num_targets, seconds, mib in results["large inputs"]
    ]
    scaling_rows = [[name, *format_scaling(costs)] for name, costs in results["growth"].items()]
    interface_rows = [[label, *(f"{seconds:.2f}" for seconds in row)] for label, row in results["interfaces"].items()]
    return "\n\n".join(
        [
            format_comparison(results["many tasks"], "Log density of a target"),
            format_comparison(results["long context"], "RMSE"),
            markdown(["Context points", "Targets", "Seconds", "Added MiB"], large_rows),
            markdown(["Path", "Usual", *(f"Ten times the {axis}" for axis in _BASE_SIZES)], scaling_rows),
            markdown(["Seconds for", "Small", "Large"], interface_rows),
        ]
    )


def figure(results: dict[str, Any]) -> Figure:
    fig = Figure((7, 3.2), layout="constrained")
    ax = fig.subplots()
    for name, runs in results["race"].items():
        _, seconds, scores, errors = zip(*runs, strict=True)
        ax.errorbar(seconds, scores, errors, marker="o", ms=4, color=pnp.plot.next_colour(ax), label=name)
    ax.axhline(published.FLOWNP_ABLATION, color="0.4", ls=":", label="FlowNP, published")
    ax.set(xscale="log", xlabel="seconds of training, two cores", ylabel="log density per held-out point")
    ticks = [2, 5, 10, 30]
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()
    fig.legend(loc="outside right upper", fontsize="small")
    return fig
