"""`LinearNP` with default settings: its scores, and the calibration of its uncertainty."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pyro_np as pnp
from pyro_np.seeding import use_seed

from .curves import SOURCES, DiscreteGPTasks
from .records import Parts, markdown
from .sources import Source, load_tasks

IMAGES = ("mnist", "fashion-mnist", "cifar10")
#: The training time of the TNP baseline.
TNP_SECONDS = 120
#: Sources with published baselines, for which no TNP is trained.
_PUBLISHED_SOURCES = ("rbf", "matern", "periodic")
#: The probability of the central interval whose coverage is measured.
_INTERVAL_PROBABILITY = 0.9
#: Evaluation batches hold about this many (task, quadrature node) pairs, which bounds their memory.
_NODES_PER_BATCH = 2048
_DEFAULT_NODES = 64
_NUM_TEST_TASKS = 512
#: Standard errors are over batches.
_MIN_TEST_BATCHES = 32
#: Periodic curves are trained from these seeds too. They have 2,048 nodes, and so are scored on fewer tasks.
_FURTHER_PERIODIC_SEEDS = (1, 2)
_NUM_PERIODIC_TEST_TASKS = 128
_NUM_POPULATION_TEST_TASKS = 32
_DISCRETE_LIKELIHOODS = ("poisson", "bernoulli")


def parts(data: Path | None) -> Parts:
    return {
        **{name: partial(_score_curves, name) for name in SOURCES},
        **{f"periodic, seed {seed}": partial(_score_curves, "periodic", seed) for seed in _FURTHER_PERIODIC_SEEDS},
        "lotka-volterra": _score_populations,
        **{f"tnp {name}": partial(_score_tnp, name) for name in SOURCES if name not in _PUBLISHED_SOURCES},
        **{name: partial(_score_images, name, data) for name in IMAGES},
        "calibration": _measure_calibration,
        **{name: partial(_check_likelihood, name) for name in _DISCRETE_LIKELIHOODS},
    }


def _train_network(tasks: pnp.data.TaskSource, seed: int = 0, **options: Any) -> tuple[pnp.LinearNP, float]:
    """Return the trained network and the CPU seconds of the whole call to `fit`."""
    batch = tasks.batch(1)
    with use_seed(seed):
        net = pnp.LinearNP(batch.x_dim, batch.y_dim, **options)
    start = time.process_time()
    pnp.fit(net, tasks, seed=seed, progress=False)
    return net, time.process_time() - start


def _train_tnp(tasks: pnp.data.TaskSource) -> tuple[pnp.NeuralProcess, float]:
    """Train a TNP for about `TNP_SECONDS`, with the step count from a pilot run, and return it with its seconds."""
    recipe = pnp.recipe("tuned", "tnp", tasks)
    pilot_recipe = replace(recipe, steps=200, validations=1, validation_tasks=1)
    pilot_history = pnp.fit(recipe.build_network(tasks), tasks, recipe=pilot_recipe, progress=False)
    seconds_per_step = pilot_history[-1]["seconds"] / pilot_recipe.steps
    net = recipe.build_network(tasks)
    history = pnp.fit(net, tasks, steps=round(TNP_SECONDS / seconds_per_step), progress=False)
    return net, history[-1]["seconds"]


def _evaluate_curves(
    net: pnp.NeuralProcess,
    tasks: pnp.data.TaskSource,
    num_nodes: int = _DEFAULT_NODES,
    num_tasks: int = _NUM_TEST_TASKS,
) -> pnp.Report:
    batch_size = max(2, _NODES_PER_BATCH // num_nodes)
    num_batches = max(_MIN_TEST_BATCHES, num_tasks // batch_size)
    return pnp.evaluate(net, tasks, points="held_out", batch_size=batch_size, num_batches=num_batches)


def _score_curves(name: str, seed: int = 0) -> dict[str, Any]:
    num_tasks = _NUM_PERIODIC_TEST_TASKS if name == "periodic" else _NUM_TEST_TASKS
    tasks = SOURCES[name]()
    net, seconds = _train_network(tasks, seed)
    report = _evaluate_curves(net, tasks, net.nodes, num_tasks)
    result: dict[str, Any] = {"seconds": seconds, "coverage": report["coverage"].value}
    return result | {key: report[key] for key in ("joint/held_out", "exact_gp/joint/held_out") if key in report.batches}


def _score_populations() -> dict[str, Any]:
    tasks = load_tasks(Source("lotka-volterra"), None)
    net, seconds = _train_network(tasks)
    report = pnp.evaluate(net, tasks, points="held_out", batch_size=2, num_batches=_NUM_POPULATION_TEST_TASKS // 2)
    return {"seconds": seconds, "coverage": report["coverage"].value, "joint/held_out": report["joint/held_out"]}


def _score_tnp(name: str) -> dict[str, Any]:
    tasks = SOURCES[name]()
    tnp, seconds = _train_tnp(tasks)
    return {"tnp": _evaluate_curves(tnp, tasks)["joint/held_out"], "tnp_seconds": seconds}


def _score_images(name: str, data: Path | None) -> dict[str, Any]:
    tasks = load_tasks(Source(name), data)
    net, seconds = _train_network(tasks, min_scale=0.1)
    report = pnp.evaluate(net, tasks, points=["all"], num_batches=32)
    return {
        "seconds": seconds,
        "coverage": report["coverage"].value,
        "joint/all": report["joint/all"],
    }


def _compute_cdf_values(net: pnp.NeuralProcess, batch: pnp.Batch) -> Tensor:
    """Return the probability integral transform of each unmasked target."""
    prediction = net.predict(
        batch.x_context, batch.y_context, batch.x_target, context_mask=batch.context_mask, target_mask=batch.target_mask
    )
    return prediction.cdf(batch.targets.y)[batch.target_mask]


def _compute_coverage(cdf_values: Tensor) -> float:
    """Return the fraction of observations that lie in their central interval."""
    return ((cdf_values - 0.5).abs() < _INTERVAL_PROBABILITY / 2).double().mean().item()


def _measure_calibration() -> dict[str, dict[str, float]]:
    net = pnp.pretrained("gp-rbf/linear-np")
    return {
        "context sizes": _measure_coverage_by_context_size(net),
        "other": {
            "The largest of 20 targets, given 4 points": _measure_maximum_coverage(net),
            **_measure_extrapolation_coverage(net),
        },
    }


def _measure_maximum_coverage(net: pnp.NeuralProcess) -> float:
    """The maximum of 20 targets depends on their joint distribution, which marginal coverage does not test."""
    num_context = 4
    points = pnp.data.GPTasks(context=(24, 24)).batch(1024).context
    sampled_maxima = [
        net.predict(x[:, :num_context], y[:, :num_context], x[:, num_context:]).sample(500).amax(2)
        for x, y in zip(points.x.split(16), points.y.split(16), strict=True)
    ]
    true_maxima = points.y[:, num_context:].amax(1)
    return _compute_coverage((torch.cat(sampled_maxima, 1) < true_maxima).double().mean(0))


def _measure_coverage_by_context_size(net: pnp.NeuralProcess) -> dict[str, float]:
    results = {}
    for num_context, num_tasks in (0, 512), (5, 512), (50, 256), (500, 128), (5000, 48):
        batch_size = 1 if num_context > 500 else 16
        tasks = pnp.data.GPTasks(context=(num_context, num_context))
        batches = tasks.iterate_evaluation_batches(num_tasks // batch_size, batch_size, "test", 0)
        cdf_values = torch.cat([_compute_cdf_values(net, batch) for batch in batches])
        results[f"{num_context:,}"] = _compute_coverage(cdf_values)
    return results


def _measure_extrapolation_coverage(net: pnp.NeuralProcess) -> dict[str, float]:
    """Targets lie outside the training range [-2, 2]. The context is either restricted to that range or not."""
    batch = pnp.data.GPTasks(x_range=(-6, 6), context=(100, 100)).batch(512)
    distances = batch.x_target[..., 0].abs()
    in_range = batch.x_context[..., 0].abs() <= 2
    results = {}
    for lower, upper in (2, 3), (3, 6):
        unrestricted = batch.keep_targets((lower < distances) & (distances <= upper))
        targets = unrestricted.targets
        restricted = pnp.Batch(batch.x_context, batch.y_context, targets.x, targets.y, in_range, targets.mask)
        for context_bound, test_batch in (2, restricted), (6, unrestricted):
            coverage = _compute_coverage(_compute_cdf_values(net, test_batch))
            results[f"Targets at {lower} < abs(x) < {upper}, context at abs(x) < {context_bound}"] = coverage
    return results


def _check_likelihood(name: str) -> dict[str, float]:
    """Compare the Laplace approximation of the evidence with annealed importance sampling."""
    tasks = DiscreteGPTasks(name)
    net, seconds = _train_network(tasks, likelihood=name)
    # With an empty context, annealing uses no Laplace approximation, so it is an independent reference.
    x, y, mask = tasks.batch(8).get_all_points().packed()
    batch = pnp.Batch(x[:, :0], y[:, :0], x, y, None, mask)
    reference = pnp.AnnealedImportance(net.frozen_model, 32, 300, 4).run(batch).get_log_normalizer()
    errors = (net.prepare(batch).predict_targets().log_prob(y) - reference).abs()
    report = pnp.evaluate(net, tasks, points=["held_out"], num_batches=8, batch_size=16)
    return {"seconds": seconds, "coverage": report["coverage"].value, "evidence error": errors.mean().item()}


def _format_score_row(name: str, result: dict[str, Any]) -> list[str]:
    def format_score(key: str) -> str:
        return "{:.3f} ± {:.3f}".format(*result[key]) if key in result else ""

    score = format_score("joint/held_out") or format_score("joint/all")
    baseline_scores = format_score("exact_gp/joint/held_out"), format_score("tnp")
    return [name, score, f"{result['coverage']:.2f}", f"{result['seconds']:.0f}", *baseline_scores]


def table(results: dict[str, Any]) -> str:
    periodic_names = [f"periodic, seed {seed}" for seed in _FURTHER_PERIODIC_SEEDS]
    curve_names = sorted([*SOURCES, *periodic_names], key=lambda name: [*SOURCES].index(name.partition(",")[0]))
    names = [name for name in (*curve_names, "lotka-volterra", *IMAGES) if name in results]
    score_rows = [_format_score_row(name, results[name] | results.get(f"tnp {name}", {})) for name in names]
    score_header = ["Tasks", "Score", "90% coverage", "Training, s", "Exact GP's score", "TNP's score"]
    by_size = results["calibration"]["context sizes"]
    other_rows = [[label, f"{value:.3f}"] for label, value in results["calibration"]["other"].items()]
    likelihood_rows = [
        [name, f"{run['seconds']:.0f}", f"{run['coverage']:.3f}", f"{run['evidence error']:.3f}"]
        for name in _DISCRETE_LIKELIHOODS
        if (run := results.get(name))
    ]
    tables = [
        markdown(score_header, score_rows),
        markdown(["Context points", *by_size], [["90% coverage", *(f"{value:.3f}" for value in by_size.values())]]),
        markdown(["Predicted", "90% coverage"], other_rows),
        markdown(["Likelihood", "Training, s", "90% coverage", "Error of a task's log evidence"], likelihood_rows),
    ]
    return "\n\n".join(tables)
