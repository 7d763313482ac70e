"""Measurements without a baseline: memory, scaling with size, start-up time, and the machine's peak throughput."""

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
lazy import resource

import numpy as np
import pandas as pd
import pyro
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
lazy import psutil

import pyro_np as pnp

from .cases import GP_CASE, Case, UniformTasks
from .contenders import build_network, get_builders, timed

_MEBIBYTE = 2**20
#: The steps of the pilot run that measures the time of one step.
_PILOT_STEPS = 150


def measure_min_seconds(num_repeats: int, function: Callable[[], object]) -> float:
    return min(timed(function) for _ in range(num_repeats))


def measure_peak_gflops() -> float:
    """Return the throughput of a large float32 matrix product."""
    num_rows = 4096
    width = 1024
    x = torch.randn(num_rows, width)
    layer = torch.nn.Linear(width, width)
    with torch.no_grad():
        seconds = measure_min_seconds(5, partial(layer, x))
    return 2 * num_rows * width**2 / seconds / 1e9


class _FlopCounter(TorchDispatchMode):
    """Counts matrix products and convolutions. torch's `FlopCounterMode` adds hooks, which disable tiling."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        output = func(*args, **kwargs or {})
        if func.overloadpacket in flop_registry:
            self.total += flop_registry[func.overloadpacket](*args, **kwargs or {}, out_val=output)
        return output


def count_gflop(case: Case, implementation: str) -> float:
    """Return the GFLOP of one batch. Training is counted under SVI, which runs no validation."""
    time_round = get_builders(case)["svi" if case.is_training else implementation]().time_round
    time_round()  # The first loss also traces the program to find its plates.
    with _FlopCounter() as counter:
        time_round()
    return counter.total / case.num_batches / 1e9


def measure_added_mib(function: Callable[..., object], *arguments: Any) -> float:
    """Return the MiB by which `function(*arguments)` raises the peak resident memory of a new process."""
    context: Any = multiprocessing.get_context(None if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", f"{__package__}.peer"])
    with context.Pool(1) as pool:
        return pool.apply(_measure_added_mib_in_process, (function, *arguments))


def _measure_added_mib_in_process(function: Callable[..., object], *arguments: Any) -> float:
    initial_bytes = _get_peak_bytes()
    function(*arguments)
    return (_get_peak_bytes() - initial_bytes) / _MEBIBYTE


def _get_peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def run_one_batch(case: Case, implementation: str) -> None:
    get_builders(replace(case, num_batches=1))[implementation]().time_round()


def predict_million_targets(model: str) -> None:
    net = build_network(replace(GP_CASE, model=model))
    x = torch.linspace(-2, 2, 10**6)[:, None]
    x_context = x[::40_000]
    prediction = net.predict(x_context, x_context.sin(), x)
    if not (prediction.stddev.isfinite().all() and prediction.sample().isfinite().all()):
        raise FloatingPointError("the prediction is not finite")


def evaluate_many_particles() -> None:
    pnp.evaluate(build_network(GP_CASE), pnp.data.GPTasks(), num_particles=10_000, num_batches=1)


def measure_million_rows() -> dict[str, float]:
    """Measure loading a CSV file in which one task has 100,000 rows and 9,000 have 100, and drawing a batch."""
    task = np.repeat(np.arange(9001), [100_000] + [100] * 9000)
    x, y = np.random.default_rng(0).normal(size=(2, len(task))).round(6)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        pd.DataFrame({"task": task, "x": x, "y": y}).to_csv(path, index=False)
        return {
            "seconds": timed(partial(load_table, path)),
            "mib": measure_added_mib(load_table, path),
            "file_mib": path.stat().st_size / _MEBIBYTE,
        }


def load_table(path: Path) -> None:
    pnp.data.TableTasks(path, "task", "x", "y").batch(64, "train")


def measure_scaling() -> dict[str, dict[str, float]]:
    """Return the factor by which each operation's time grows at ten times the tasks, targets or particles."""
    net = build_network(GP_CASE)
    base_sizes = {"tasks": 100, "targets": 38, "particles": 16}

    def time_operations(sizes: dict[str, int]) -> dict[str, float]:
        batch = UniformTasks(1, 1, 25, sizes["targets"]).batch(sizes["tasks"])
        num_particles = sizes["particles"]
        objective = pnp.SINP(num_particles)
        operations: dict[str, Callable[[], object]] = {
            "train": lambda: objective.differentiable_loss(net.model, None, batch).backward(),
            "evaluate": lambda: pnp.evaluate(net, batch, num_particles=num_particles),
            "predict": lambda: net.predict(batch.x_context, batch.y_context, batch.x_target, num_particles).stddev,
        }
        return {name: measure_min_seconds(4, operation) for name, operation in operations.items()}

    base_seconds = time_operations(base_sizes)
    factors = {}
    for axis, size in base_sizes.items():
        seconds = time_operations(base_sizes | {axis: 10 * size})
        factors[axis] = {name: seconds[name] / base_seconds[name] for name in base_seconds}
    return factors


def measure_importance_speedup(num_tasks: int = 16, num_particles: int = 32) -> float:
    """Return the time of Pyro's `Importance`, looped over the tasks, divided by that of `TaskImportance`."""
    net = build_network(GP_CASE)
    batch = pnp.data.GPTasks().batch(num_tasks, "train").including_context()

    @torch.no_grad()
    def run_looped() -> None:
        for index in range(num_tasks):
            pyro.infer.Importance(net.frozen_model, num_samples=num_particles).run(batch[index]).get_log_normalizer()

    def run_vectorized() -> None:
        pnp.TaskImportance(net.model, None, num_particles).run(batch).get_log_normalizer()

    return timed(run_looped) / measure_min_seconds(5, run_vectorized)


def measure_import_seconds() -> float:
    """Return the median time that importing pyro_np adds to importing Pyro."""
    code = "import pyro, time; start = time.perf_counter(); import pyro_np; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


def measure_command_line(steps: int) -> dict[str, float]:
    """Time the paper's GP recipe from the command line: each step, and the start-up and evaluation around them."""
    options = f"-m pyro_np train --data gp-rbf --recipe paper --steps {steps} --out".split()
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *options, directory]
        total_seconds = timed(partial(subprocess.run, command, check=True, capture_output=True))
        training_seconds = pnp.History.of(pnp.load(directory))[-1]["seconds"]
    return {"ms_per_step": 1000 * training_seconds / steps, "other_seconds": total_seconds - training_seconds}


def compare_at_equal_time(seconds: float) -> dict[str, dict[str, float]]:
    """Train the tuned SI-NP for about `seconds` with one gradient particle and with all, and evaluate each."""
    tasks = pnp.data.GPTasks()
    recipe = replace(pnp.recipe(), validations=1)
    results = {}
    for label, grad_particles in ("one", 1), ("all", None):
        objective = recipe.build_objective(grad_particles=grad_particles)
        train = partial(pnp.fit, tasks=tasks, objective=objective, recipe=recipe, progress=False)
        pilot_seconds = train(recipe.build_network(tasks, min_scale=0.1), steps=_PILOT_STEPS)[-1]["seconds"]
        net = recipe.build_network(tasks, min_scale=0.1)
        record = train(net, steps=max(1, round(_PILOT_STEPS * seconds / pilot_seconds)))[-1]
        score = pnp.evaluate(net, tasks)["joint/all"]
        results[label] = {"steps": record["step"], "seconds": record["seconds"], **score._asdict()}
    return results
