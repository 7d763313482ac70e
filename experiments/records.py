"""Result files, and the estimates and Markdown tables computed from them."""

import json
import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch

from pyro_np.evaluation import Estimate
from pyro_np.seeding import use_seed

RESULTS = Path(__file__).parent / "results"
NOT_RUN = "not run"
#: Floats are stored with this many significant digits, which is beyond every standard error.
_SIGNIFICANT_DIGITS = 5
_GPU_PREFIX = "GPU"
#: The JSON record of one run.
Result = dict[str, Any]
#: The named, independently stored measurements of an experiment.
Parts = dict[str, Callable[[], Any]]


def hardware(device: str = "cpu") -> str:
    """Describe the GPU if `device` is one, the processor, and the library versions."""
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    processor = match[1] if match else platform.processor()
    capability = torch.backends.cpu.get_cpu_capability()
    text = f"{processor} ({capability}), {os.cpu_count()} cores, torch {torch.__version__}, Pyro {pyro.__version__}"
    if torch.device(device).type == "cuda":
        return f"{_GPU_PREFIX} {torch.cuda.get_device_name(device)}; {text}"
    return text


def read_json(path: Path) -> Any:
    """Return the content of `path`, or an empty list if it does not exist."""
    return json.loads(path.read_text()) if path.exists() else []


def read_results(name: str) -> Any:
    """Return the stored results of the experiment `name`."""
    return read_json(RESULTS / f"{name}.json")


def write_json(path: Path, content: Any) -> None:
    """Write atomically, even if several shards write concurrently. Each entry of a list gets one line."""
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.{_SIGNIFICANT_DIGITS}g}"))
    if isinstance(rounded, list):
        text = "[\n" + ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in rounded) + "\n]"
    else:
        text = json.dumps(rounded, indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}.partial")
    temporary_path.write_text(text + "\n")
    temporary_path.replace(path)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table. A row shorter than `header` is padded with empty cells."""
    lines = []
    for row in [header, ["---"] * len(header), *rows]:
        padding = [""] * (len(header) - len(row))
        lines.append("| " + " | ".join([*row, *padding]) + " |")
    return "\n".join(lines)


def group_by_label(results: list[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result["settings"]["label"], []).append(result)
    return groups


def select_runs(results: list[Result], data: str, label: str) -> list[Result]:
    """Return the runs, one for each seed, that have `label` and were trained on the source `data`."""
    return [run for run in group_by_label(results).get(label, []) if run["settings"]["source"]["name"] == data]


def get_seed_means(runs: list[Result], scoring: str, measure: str) -> list[float]:
    """Return each run's mean of `measure`. A mean that was not finite is NaN."""
    means = [run["scores"][scoring][measure][0] for run in runs if scoring in run["scores"]]
    return [math.nan if mean is None else mean for mean in means]


def get_batch_scores(runs: list[Result], scoring: str, measure: str) -> np.ndarray:
    """Return `measure` on each test batch, `[seeds, batches]`."""
    return np.array([run["batches"][scoring][measure] for run in runs])


def estimate_mean(scores: np.ndarray) -> Estimate:
    """Return the mean of `[seeds, batches]`. The standard errors over seeds and over batches add in quadrature."""
    seed_error = Estimate.from_samples(scores.mean(1)).error if len(scores) > 1 else 0
    mean, batch_error = Estimate.from_samples(scores.mean(0))
    return Estimate(mean, math.hypot(seed_error, batch_error))


def estimate_score(runs: list[Result], scoring: str, measure: str) -> Estimate:
    """Return the mean of `measure` over seeds and test batches."""
    return estimate_mean(get_batch_scores(runs, scoring, measure))


def compute_paired_differences(runs: list[Result], baseline: list[Result], scoring: str, measure: str) -> np.ndarray:
    """Return `runs` minus `baseline` on the same test batches, `[seeds, batches]`, for the seeds that both have."""
    common_seeds = {run["settings"]["seed"] for run in runs} & {run["settings"]["seed"] for run in baseline}

    def get_common_scores(group: list[Result]) -> np.ndarray:
        return get_batch_scores([run for run in group if run["settings"]["seed"] in common_seeds], scoring, measure)

    return get_common_scores(runs) - get_common_scores(baseline)


def format_estimate(estimate: Estimate, format_spec: str = ".3f") -> str:
    return f"{estimate.value:{format_spec}} ± {estimate.error:{format_spec.lstrip('+')}}"


def format_seed_mean(means: Sequence[float], format_spec: str = ".3f", show_error: bool = True) -> str:
    """Format the mean over seeds, with its standard error if there are several."""
    if not means:
        return ""
    estimate = Estimate.from_samples(means)
    if show_error and len(means) > 1:
        return format_estimate(estimate, format_spec)
    return format(estimate.value, format_spec)


def format_training_cost(runs: list[Result]) -> str:
    """Format the seed count, the step count and the mean training time: core-minutes, or minutes on a GPU."""
    on_gpu = [run["hardware"].startswith(_GPU_PREFIX) for run in runs]
    seconds = [run["seconds"] * (1 if is_gpu else run["threads"]) for run, is_gpu in zip(runs, on_gpu, strict=True)]
    text = f"{len(runs)} x {runs[0]['steps']:,} steps, {np.mean(seconds) / 60:.1f} min"
    if all(on_gpu):
        return f"{text}, {_GPU_PREFIX}"
    if any(on_gpu):
        return f"{text}, partly {_GPU_PREFIX}"
    return text


def measure_parts(path: Path, parts: Mapping[str, Callable[[], Any]], only: str = "") -> None:
    """Run each part that is missing from `path` and whose name contains `only`, and write the file after each."""
    for name, measure_part in parts.items():
        if name not in read_json(path) and only in name:
            with use_seed(0):
                result = measure_part()
            print(name, result, flush=True)
            machine = {"hardware": hardware(), "threads": torch.get_num_threads()}
            write_json(path, dict(read_json(path)) | {name: result} | machine)
