"""`LinearNP`'s amortized posteriors of two smooth programs, beside NUTS."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pyro import infer, poutine

import pyro_np as pnp

from .records import markdown
from .simulators import PROGRAMS
from .speed.contenders import timed

NUM_DATASETS = 100
NUM_POINTS = 20
NUM_DRAWS = 1000
NUTS_DATASETS = 6
NUTS_WARMUP = 200
_MEAN_ERROR = "RMS distance of the means from NUTS's, in its deviations"


def parts(data: Path | None = None) -> dict[str, Callable[[], dict[str, float]]]:
    return {name: partial(_measure_program, name) for name in PROGRAMS}


def _measure_program(name: str) -> dict[str, float]:
    program, sites = PROGRAMS[name]
    tasks = pnp.data.ProgramTasks(program, infer=sites)
    net = pnp.LinearNP(1, 1)
    training_seconds = timed(lambda: pnp.fit(net, tasks, progress=False))
    all_x, all_y, _ = tasks.simulate(NUM_DATASETS, 0, "test", NUM_POINTS)
    datasets = list(zip(all_x, all_y, strict=True))
    batched_seconds = timed(lambda: net.condition(all_x, all_y).draws(NUM_DRAWS, extrapolate=True))

    mean_errors = []
    width_ratios = []
    sample_sizes = []
    nuts_seconds = []
    for x, y in datasets[:NUTS_DATASETS]:
        start = time.perf_counter()
        kernel = infer.NUTS(poutine.condition(program, {"y": y}), full_mass=True)
        mcmc = infer.MCMC(kernel, NUM_DRAWS, NUTS_WARMUP, disable_progbar=True)
        mcmc.run(x)
        nuts_seconds.append(time.perf_counter() - start)
        reference = mcmc.get_samples()
        draws = net.condition(x, y).draws(10 * NUM_DRAWS, extrapolate=True)
        mean_errors += [(draws[site].mean() - reference[site].mean()) / reference[site].std() for site in sites]
        width_ratios.append([draws[site].std() / reference[site].std() for site in sites])
        sample_sizes.append(tasks.importance(net, x, y).get_ESS().item())

    nuts_mean = statistics.mean(nuts_seconds)
    rms_error = torch.tensor(mean_errors).square().mean().sqrt().item()
    mean_ratios = torch.tensor(width_ratios).mean(0).tolist()
    return {
        "seconds of training": training_seconds,
        _MEAN_ERROR: rms_error,
        **{f"width of {site} over NUTS's": ratio for site, ratio in zip(sites, mean_ratios, strict=True)},
        **{f"90% coverage of {site}": value for site, value in tasks.calibration(net, 1000).coverage().items()},
        "ESS of 1,000 as a guide": statistics.mean(sample_sizes),
        "NUTS's seconds for a data set": nuts_mean,
        "times as fast for 100 data sets, in one batch": NUM_DATASETS * nuts_mean / batched_seconds,
    }


def table(results: dict[str, Any]) -> str:
    def format_sites(result: dict[str, float], prefix: str) -> str:
        return ", ".join(f"{value:.2f}" for label, value in result.items() if label.startswith(prefix))

    rows = [
        [
            f"`{name}`",
            f"{result['seconds of training']:.0f}",
            f"{result[_MEAN_ERROR]:.2f}",
            format_sites(result, "width of"),
            format_sites(result, "90% coverage of"),
            f"{result['ESS of 1,000 as a guide']:.0f}",
            f"{round(result['times as fast for 100 data sets, in one batch'], -1):,.0f}",
        ]
        for name in PROGRAMS
        if (result := results.get(name))
    ]
    header = ["Program", "Training, s", "Error of the means", "Each site's width over NUTS's"]
    return markdown([*header, "Each site's 90% coverage", "ESS of 1,000 draws", "Times as fast as NUTS"], rows)
