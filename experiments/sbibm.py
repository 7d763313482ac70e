"""`ProgramNP` against the reference posteriors of "Benchmarking Simulation-Based Inference", beside sbi's NPE.

`data` is a directory of files TASK.npz with the benchmark's `observations` and `reference_samples`. Each part is one
task, method and observation. Trained networks and sbi's draws are kept under runs/sbibm, so that any part can resume.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
lazy from sbi.inference import NPE
lazy from sbi.neural_nets import posterior_nn
lazy from sklearn.model_selection import KFold, cross_val_score
lazy from sklearn.neural_network import MLPClassifier

import pyro_np as pnp
from pyro_np.seeding import use_seed

from .records import NOT_RUN, markdown
from .sbibm_programs import TASKS, Task

WORK_DIRECTORY = Path("runs/sbibm")
NUM_SIMULATIONS = 100_000
NUM_SAMPLES = 10_000
NUM_OBSERVATIONS = 10
METHODS = ("corrected", "amortized", "sbi")
#: The benchmark's mean C2ST of NPE with 10^5 simulations.
PUBLISHED_NPE = frozendict(two_moons=0.542, sir=0.585, lotka_volterra=0.981, slcp=0.831, bernoulli_glm_raw=0.607)


def parts(data: Path | None = None) -> dict[str, Callable[[], dict[str, Any]]]:
    return {
        f"observation {index + 1}: {name}, {method}": partial(_measure, data or Path(), name, method, index)
        for index in range(NUM_OBSERVATIONS)
        for name in TASKS
        for method in METHODS
        if (name, method) != ("two_moons", "corrected")  # It has no density.
    }


def compute_c2st(reference: Tensor, samples: Tensor) -> float:
    """The benchmark's classifier two-sample test: the 5-fold accuracy of an MLP. 0.5 is ideal."""
    inputs = (torch.cat([reference, samples]) - reference.mean(0)) / reference.std(0)
    labels = np.repeat([0, 1], [len(reference), len(samples)])
    width = 10 * reference.shape[1]
    classifier = MLPClassifier((width, width), activation="relu", solver="adam", max_iter=10_000, random_state=1)
    folds = KFold(5, shuffle=True, random_state=1)
    return float(cross_val_score(classifier, inputs.numpy(), labels, cv=folds, scoring="accuracy").mean())


def _measure(data: Path, name: str, method: str, index: int) -> dict[str, Any]:
    """Times are CPU seconds of this process."""
    task = _load_task(data, name)
    if method == "sbi":
        stored = _run_sbi(data, name)
        samples = stored["samples"][index]
        result: dict[str, Any] = {"training seconds": stored["seconds"].item(), "epochs": stored["epochs"].item()}
    else:
        net, training_seconds = _train(data, name)
        start = time.process_time()
        posterior = net.sample_posterior(task.x, task.observations[index], NUM_SAMPLES, correct=method == "corrected")
        result = {"training seconds": training_seconds, "seconds": time.process_time() - start, "by": posterior.method}
        samples = posterior.samples["theta"]
    return result | {"C2ST": compute_c2st(_load_arrays(data, name)["reference_samples"][index], samples)}


@cache
def _load_arrays(data: Path, name: str) -> dict[str, Tensor]:
    with np.load(data / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(values) for key, values in arrays.items()}


def _load_task(data: Path, name: str) -> Task:
    return TASKS[name](_load_arrays(data, name))


def _make_tasks(task: Task) -> pnp.data.ProgramTasks:
    return pnp.data.ProgramTasks(task.program, infer="theta", x=task.x, keep=NUM_SIMULATIONS)


@cache
def _train(data: Path, name: str) -> tuple[pnp.ProgramNP, float]:
    """The time includes the simulations."""
    tasks = _make_tasks(_load_task(data, name))
    directory = WORK_DIRECTORY / name
    with use_seed(0):
        net = pnp.ProgramNP(tasks)
    if directory.exists():
        pnp.load(directory, into=net)
    else:
        start = time.process_time()
        pnp.fit(net, tasks, progress=False)
        net.provenance["cpu_seconds"] = time.process_time() - start
        pnp.save(directory, net)
    return net, net.provenance["cpu_seconds"]


def _run_sbi(data: Path, name: str) -> dict[str, Tensor]:
    """sbi's NPE with its spline flow and default training, on the simulations that our network trains on."""
    path = WORK_DIRECTORY / f"{name}-sbi.safetensors"
    if path.exists():
        return safetensors.torch.load_file(path)
    task = _load_task(data, name)
    tasks = _make_tasks(task)
    simulated = tasks.get_simulations(kept=True).kept
    assert simulated is not None
    theta = tasks.program.compute_values(simulated.position, simulated.x)["theta"]
    start = time.process_time()
    trainer = NPE(task.prior, posterior_nn("nsf"), tracker=_SilentTracker(), show_progress_bars=False)
    trainer.append_simulations(theta, simulated.y.flatten(1)).train()
    seconds = time.process_time() - start
    posterior = trainer.build_posterior()
    samples = [posterior.sample((NUM_SAMPLES,), y.flatten(), show_progress_bars=False) for y in task.observations]
    stored = {"samples": torch.stack(samples), "seconds": torch.tensor(seconds), "epochs": torch.tensor(trainer.epoch)}
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(stored, path)
    return stored


class _SilentTracker:
    """Takes the place of sbi's TensorBoard log."""

    log_dir = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def table(results: dict[str, Any]) -> str:
    rows = []
    for name, published in PUBLISHED_NPE.items():
        measured = {
            method: [v for key, v in results.items() if key.endswith(f" {name}, {method}")] for method in METHODS
        }
        scores = [_format_c2st(measured[method]) for method in METHODS]
        if name == "two_moons":
            scores[0] = "no density"
        seconds = [f"{runs[0]['training seconds']:,.0f}" if runs else NOT_RUN for runs in list(measured.values())[1:]]
        correction = (
            f"{np.median([run['seconds'] for run in measured['corrected']]):.2g}" if measured["corrected"] else ""
        )
        rows.append([f"`{name}`", *scores, f"{published:.3f}", *seconds, correction])
    header = ["Task", "Corrected", "Amortized", "sbi's NPE", "Published NPE"]
    return markdown([*header, "Training, s", "sbi's, s", "A corrected data set, s"], rows)


def _format_c2st(runs: list[dict[str, Any]]) -> str:
    """The mean, and the number of observations in brackets."""
    return f"{np.mean([run['C2ST'] for run in runs]):.3f} ({len(runs)})" if runs else NOT_RUN
