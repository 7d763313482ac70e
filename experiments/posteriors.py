"""`ProgramNP`'s accuracy, speed and scaling. Trained networks are kept under runs/posteriors, for resuming."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import infer, poutine
from pyro.ops.stats import effective_sample_size
from torch import Tensor

import pyro_np as pnp
from pyro_np.seeding import use_seed

from .records import NOT_RUN, markdown
from .reference_posteriors import compute_reference
from .simulators import DENSITY_PROGRAMS, ricker
from .speed.limits import measure_added_mib

WORK_DIRECTORY = Path("runs/posteriors")
NUM_DATASETS = 30
SIZES = (5, 40, 400)
NUM_SAMPLES = 4000
#: Speed is measured at this many points, for this many effective draws.
SPEED_SIZE = 40
EFFECTIVE_DRAWS = 1000
NUM_TIMED_DATASETS = 5
#: NUTS runs on the first of those data sets, from the true latents. Its sampling time is scaled by its worst ESS.
NUTS_WARMUP = 150
NUTS_DRAWS = 250
COVERAGE_SIZES = (2, 10, 25, 50)
NUM_COVERAGE_TASKS = 1500


def parts(data: Path | None = None) -> dict[str, Callable[[], dict[str, Any]]]:
    per_program = {"training": _measure_training, "speed": _measure_speed, "NUTS": _measure_nuts}
    return {
        **{f"{kind}: {name}": partial(f, name) for kind, f in per_program.items() for name in DENSITY_PROGRAMS},
        "no density": _measure_coverage,
        "Algorithm 1": _measure_algorithm_1,
        **{f"scaling: {name}": partial(_measure_scaling, **sizes) for name, sizes in _SCALING_CASES.items()},
        **{
            f"accuracy {index + 1}: {name}": partial(_measure_accuracy, name, index)
            for index in range(NUM_DATASETS)
            for name in DENSITY_PROGRAMS
        },
    }


@cache
def _make_tasks(name: str) -> pnp.data.ProgramTasks:
    return pnp.data.ProgramTasks(*DENSITY_PROGRAMS[name])


@cache
def _get_network(name: str, trained: bool) -> pnp.ProgramNP:
    with use_seed(0):
        net = pnp.ProgramNP(_make_tasks(name))
    directory = WORK_DIRECTORY / name
    if trained and directory.exists():
        pnp.load(directory, into=net)
    elif trained:
        pnp.fit(net, _make_tasks(name), progress=False)
        pnp.save(directory, net)
    return net


def _simulate(name: str, index: int, size: int) -> tuple[Tensor, dict[str, Tensor]]:
    """x, and the values of all sites."""
    tasks = _make_tasks(name)
    with use_seed(size * NUM_DATASETS + index):
        x = tasks.design.sample(size)
        return x, {name: site["value"] for name, site in tasks.simulator.run(x, "a test task").sites.items()}


def _measure_training(name: str) -> dict[str, float]:
    record = _get_network(name, trained=True).provenance["history"][-1]
    return {"seconds": record["seconds"], "KL": record["posterior_kl"], "threads": torch.get_num_threads()}


def _measure_accuracy(name: str, index: int) -> dict[str, Any]:
    """For each size: the reference's ESS, then the worst distance and the evidence's error, trained and untrained."""
    results = {}
    for size in SIZES:
        x, values = _simulate(name, index, size)
        reference = compute_reference(DENSITY_PROGRAMS[name][0], x, values["y"])
        results[str(size)] = row = [reference.ess]
        for trained in True, False:
            posterior = _get_network(name, trained).sample_posterior(x, values["y"], NUM_SAMPLES, seed=index)
            row.append(max(reference.compute_distance(site, draws) for site, draws in posterior.samples.items()))
            row.append(abs(posterior.log_evidence - reference.log_evidence))
    return results


def _measure_speed(name: str) -> dict[str, float]:
    """Median seconds. The effective draws are n^2 / sum(m^2), where m counts each distinct draw's copies."""
    results = {}
    for label, trained in ("trained", True), ("from the prior", False):
        net = _get_network(name, trained)
        seconds = []
        for index in (0, *range(NUM_TIMED_DATASETS)):  # The first call also checks vmap against the loop.
            x, values = _simulate(name, index, SPEED_SIZE)
            start = time.perf_counter()
            samples = net.sample_posterior(x, values["y"], EFFECTIVE_DRAWS).samples
            elapsed = time.perf_counter() - start
            copies = torch.stack(list(samples.values()), 1).unique(dim=0, return_counts=True)[1]
            seconds.append(elapsed * copies.square().sum().item() / EFFECTIVE_DRAWS)
        results[label] = statistics.median(seconds[1:])
        results[f"{label}, first data set"] = seconds[1]
    return results


def _measure_nuts(name: str) -> dict[str, float]:
    x, values = _simulate(name, 0, SPEED_SIZE)
    model = poutine.condition(DENSITY_PROGRAMS[name][0], {"y": values["y"]})
    continuous = {site: value for site, value in values.items() if site not in ("y", "is_bump")}
    if "is_bump" in values:  # Held at its true value, which can only help NUTS.
        model = poutine.condition(model, {"is_bump": values["is_bump"]})
    kernel = infer.NUTS(model, full_mass=True, init_strategy=infer.autoguide.init_to_value(values=continuous))
    times = []
    mcmc = infer.MCMC(
        kernel, NUTS_DRAWS, NUTS_WARMUP, hook_fn=lambda *_: times.append(time.perf_counter()), disable_progbar=True
    )
    start = time.perf_counter()
    mcmc.run(x)
    ess = min(effective_sample_size(draws[None]).item() for draws in mcmc.get_samples().values())
    warmup_end = times[NUTS_WARMUP - 1]
    return {"seconds": warmup_end - start + (times[-1] - warmup_end) * EFFECTIVE_DRAWS / ess, "ESS": ess}


def _measure_coverage() -> dict[str, Any]:
    """Of each site's central 90% interval."""
    tasks = pnp.data.ProgramTasks(ricker, (0.0, 30.0))
    net = pnp.ProgramNP(tasks)
    results: dict[str, Any] = {"seconds": pnp.fit(net, tasks, progress=False)["seconds"][-1]}
    for size in COVERAGE_SIZES:
        ranks = pnp.data.ProgramTasks(ricker, (0.0, 30.0), points=size).calibration(net, NUM_COVERAGE_TASKS, 99)
        results[str(size)] = list(ranks.coverage().values())
    return results


def _simulate_random_effects(x: Tensor) -> Tensor:
    means = pyro.param("means", torch.zeros(2))
    scales = pyro.param("scales", torch.ones(2), constraint=dist.constraints.positive)
    noise = pyro.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
    intercept, slope = pyro.sample("effects", dist.Normal(means, scales).to_event(1))
    return pyro.sample("y", dist.Normal(intercept + slope * x, noise).to_event(2))


def _measure_algorithm_1() -> dict[str, list[float]]:
    """The means and scales of a random intercept and slope, and the noise, from 64 series of 6 points."""
    x = 4 * torch.rand(64, 6, 1) - 2
    design = torch.cat([torch.ones_like(x), x], dim=2)
    effects = torch.tensor([2.0, -1.0]) + torch.tensor([0.8, 0.4]) * torch.randn(64, 2)
    y = design @ effects[..., None] + 0.5 * torch.randn_like(x)

    def compute_loss(parameters: Tensor) -> Tensor:
        covariance = design * parameters[2:4].square() @ design.mT + parameters[4].square() * torch.eye(6)
        return -dist.MultivariateNormal(design @ parameters[:2], covariance).log_prob(y[..., 0]).sum()

    exact = torch.tensor([2.0, -1.0, 0.8, 0.4, 0.5])
    for _ in range(20):  # Newton's method.
        information = torch.autograd.functional.hessian(compute_loss, exact)
        exact = exact - torch.linalg.solve(information, torch.autograd.functional.jacobian(compute_loss, exact))
    with pyro.get_param_store().scope():
        net = pnp.ProgramNP(pnp.data.ProgramTasks(_simulate_random_effects))
        batches = [pnp.Batch(x[:, :0], y[:, :0], x, y)]
        pnp.fit(net, batches, pnp.SINP(64, "em", guide_update="wake"), net.guide, steps=300, progress=False)
        learned = torch.cat([pyro.param(name).detach().flatten() for name in ("means", "scales", "noise")])
    errors = information.inverse().diagonal().sqrt()
    return {"learned": learned.tolist(), "exact": exact.tolist(), "standard error": errors.tolist()}


_SCALING_CASES: frozendict[str, dict[str, int]] = frozendict(
    {
        "4,000 draws, 40 points, 3 parameters, 1 data set": {},
        "10 times the draws": {"num_samples": 40_000},
        "10 times the points": {"num_points": 400},
        "10 times the parameters": {"num_parameters": 30},
        "10 times the data sets": {"num_datasets": 10},
    }
)


def _measure_scaling(
    num_samples: int = 4000, num_points: int = 40, num_parameters: int = 3, num_datasets: int = 1
) -> dict[str, float]:
    seconds = _sample_regression(num_samples, num_points, num_parameters, num_datasets)
    return {
        "CPU seconds": seconds,
        "MiB": measure_added_mib(_sample_regression, num_samples, num_points, num_parameters, num_datasets),
    }


def _sample_regression(num_samples: int, num_points: int, num_parameters: int, num_datasets: int) -> float:
    """The CPU seconds of a linear regression by SMC from the prior, which is the costlier path."""

    def regression(x: Tensor) -> Tensor:
        weights = pyro.sample("weights", dist.Normal(torch.zeros(num_parameters), 1.0).to_event(1))
        return pyro.sample("y", dist.Normal(x @ weights, 1.0).to_event(1))

    tasks = pnp.data.ProgramTasks(regression, x_dim=num_parameters)
    net = pnp.ProgramNP(tasks)
    x, y, _ = tasks.simulate(num_datasets, 0, "test", num_points)
    start = time.process_time()
    net.sample_posterior(x, y, num_samples)
    return time.process_time() - start


def table(results: dict[str, Any]) -> str:
    formatters = _format_accuracy, _format_speed, _format_coverage, _format_algorithm_1, _format_scaling
    return "\n\n".join(format_table(results) for format_table in formatters)


def _format_accuracy(results: dict[str, Any]) -> str:
    rows = []
    for name in DENSITY_PROGRAMS:
        runs = [run for key, run in results.items() if key.startswith("accuracy") and key.endswith(name)]
        for size in SIZES if runs else ():
            ess, *errors = zip(*(run[str(size)] for run in runs), strict=True)
            rows.append([name, str(size), str(len(runs)), *(f"{max(e):.3f}" for e in errors), f"{min(ess):,.0f}"])
    errors_header = ["KS distance", "Evidence error", "KS distance, untrained", "Evidence error, untrained"]
    return markdown(["Program", "Points", "Data sets", *errors_header, "Reference's lowest ESS"], rows)


def _format_speed(results: dict[str, Any]) -> str:
    rows = []
    for name in DENSITY_PROGRAMS:
        training, speed, nuts = (results.get(f"{kind}: {name}") for kind in ("training", "speed", "NUTS"))
        if not (training and speed):
            rows.append([name, NOT_RUN])
            continue
        row = [name, f"{training['seconds']:.0f}", f"{training['KL']:.2f}"]
        row += [f"{speed['trained']:.3f}", f"{speed['from the prior']:.2f}"]
        rows.append(
            row + ([f"{nuts['seconds']:.0f}", f"{nuts['seconds'] / speed['trained']:,.0f}"] if nuts else [NOT_RUN])
        )
    return markdown(
        ["Program", "Training, s", "Guide's KL", "Trained, s", "SMC from the prior, s", "NUTS, s", "Times as fast"],
        rows,
    )


def _format_coverage(results: dict[str, Any]) -> str:
    coverage = results.get("no density")
    rows = [[str(size), *(f"{v:.3f}" for v in coverage[str(size)])] for size in COVERAGE_SIZES] if coverage else []
    return markdown(["Points", "Growth rate", "Capacity", "Process noise"], rows or [[NOT_RUN]])


def _format_algorithm_1(results: dict[str, Any]) -> str:
    rows = [[label, *(f"{v:.3f}" for v in values)] for label, values in results.get("Algorithm 1", {}).items()]
    return markdown(["", "Intercept", "Slope", "Intercept's scale", "Slope's scale", "Noise"], rows or [[NOT_RUN]])


def _format_scaling(results: dict[str, Any]) -> str:
    runs = {name: results.get(f"scaling: {name}") for name in _SCALING_CASES}
    rows = [
        [name, f"{run['CPU seconds']:.1f}", f"{run['MiB']:.0f}"] if run else [name, NOT_RUN]
        for name, run in runs.items()
    ]
    return markdown(["Case", "CPU seconds", "Added MiB"], rows)
