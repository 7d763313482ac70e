"""Running the speed benchmark, and formatting its tables."""

import statistics
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..records import hardware, markdown
from . import compiled, limits
from .cases import CASES, LARGE_CASES, Case
from .contenders import BASELINES, get_builders

_SAMPLING_MODELS = ("np", "attn-np", "conv-np")
_TIME_COLUMNS = ("Ours, ms", "Plain, ms", "Peer, ms", "Ratio", "Ratio, `SVI`", "Ratio, all particles")


def measure_cpu(size: str) -> dict[str, Any]:
    """Time every case on one thread and on two. The standard size also measures arithmetic, memory and limits."""
    is_smoke = size == "smoke"
    cases = _resize_cases(CASES, size)
    results: dict[str, Any] = {"hardware": hardware(), "cases": [], "peak_gflops": {}}
    for num_threads in 1, 2:
        torch.set_num_threads(1 if is_smoke else num_threads)
        num_rounds = 1 if is_smoke else 2 * num_threads
        results["peak_gflops"][str(num_threads)] = limits.measure_peak_gflops()
        results["cases"] += [_time_case(case, num_threads, num_rounds) for case in cases]
    if is_smoke:
        return results

    two_thread_rows = results["cases"][len(cases) :]
    for row, case in zip(two_thread_rows, cases, strict=True):
        default_name = _get_default_name(row["ms"])
        names = [name for name in row["ms"] if name in (default_name, *BASELINES)]
        row["gflop"] = limits.count_gflop(case, default_name)
        row["mib"] = {name: limits.measure_added_mib(limits.run_one_batch, case, name) for name in names}
    return results | {
        "mib_for_a_million_targets": {
            model: limits.measure_added_mib(limits.predict_million_targets, model) for model in _SAMPLING_MODELS
        },
        "mib_for_10000_particles": limits.measure_added_mib(limits.evaluate_many_particles),
        "million_rows": limits.measure_million_rows(),
        "growth": limits.measure_scaling(),
        "importance_ratio": limits.measure_importance_speedup(),
        "import_seconds": limits.measure_import_seconds(),
        "command_line": limits.measure_command_line(500),
        "equal_time": {str(seconds): limits.compare_at_equal_time(seconds) for seconds in (10, 30)},
    }


def measure_gpu(size: str, device: str) -> dict[str, Any]:
    num_threads = 2
    num_rounds = 1 if size == "smoke" else 4
    torch.set_num_threads(num_threads)
    torch.cuda.set_device(device)
    cases = [replace(case, device=device) for case in _resize_cases(CASES + LARGE_CASES, size)]
    rows = [_time_case(case, num_threads, num_rounds) | {"tasks": case.num_tasks} for case in cases]
    variants = {} if size == "smoke" else compiled.get_variants([replace(case, device=device) for case in CASES])
    compiled_rows = {name: compiled.measure_with_empty_cache(*variant) for name, variant in variants.items()}
    return {"hardware": hardware(device), "cases": rows, "compiled": compiled_rows}


def _resize_cases(cases: list[Case], size: str) -> list[Case]:
    if size != "smoke":
        return cases
    return [replace(case, num_tasks=2, num_particles=min(case.num_particles, 2), num_batches=1) for case in cases]


def _time_case(case: Case, num_threads: int, num_rounds: int) -> dict[str, Any]:
    """Return each implementation's median milliseconds for one batch. Rounds are interleaved, after one warm-up."""
    implementations = {name: build() for name, build in get_builders(case).items()}
    if num_threads == 1:  # Our slowest variant is timed only on two threads, to shorten the run.
        implementations.pop("fit, all particles", None)

    def time_round() -> dict[str, float]:
        return {name: implementation.time_round() for name, implementation in implementations.items()}

    time_round()
    rounds = [time_round() for _ in range(num_rounds)]
    milliseconds = {
        name: 1000 * statistics.median(seconds[name] for seconds in rounds) / case.num_batches
        for name in implementations
    }
    parameter_counts = {
        name: sum(parameter.numel() for parameter in implementation.net.parameters())
        for name, implementation in implementations.items()
    }
    print(case.name, num_threads, milliseconds, flush=True)
    return {"case": case.name, "threads": num_threads, "ms": milliseconds, "weights": parameter_counts}


def format_table(results: dict[str, Any], omitted_cases: Collection[str] = ()) -> str:
    one_thread_rows = [row for row in results["cases"] if row["threads"] == 1]
    two_thread_rows = [row for row in results["cases"] if row["threads"] == 2]
    lines = []
    for one_thread_row, row in zip(one_thread_rows, two_thread_rows, strict=True):
        if row["case"] in omitted_cases:
            continue
        default_name = _get_default_name(row["ms"])
        gflops = row.get("gflop", 0) / row["ms"][default_name] * 1000
        fraction_of_peak = gflops / results["peak_gflops"]["2"]
        lines.append(
            [
                row["case"],
                *_format_times(row["ms"]),
                _format_speedup(one_thread_row["ms"], default_name),
                f"{fraction_of_peak:.0%}" if fraction_of_peak else "",
                " / ".join(f"{mib:.0f}" for mib in row.get("mib", {}).values()),
            ]
        )
    batch_table = markdown(["Case", *_TIME_COLUMNS, "Ratio, one thread", "Of peak FLOP/s", "MiB"], lines)
    return "\n\n".join([batch_table, *(_format_limits(results) if "growth" in results else ())])


def _format_limits(results: dict[str, Any]) -> Iterator[str]:
    """The tables of the measurements that have no baseline."""
    equal_time_rows = [
        [label, f"{run['seconds']:.0f}", f"{run['steps']:,}", f"{run['value']:.3f} ± {run['error']:.3f}"]
        for runs in results["equal_time"].values()
        for label, run in runs.items()
    ]
    yield markdown(["Gradient particles", "Training, s", "Steps", "Score"], equal_time_rows)
    growth_rows = [[axis, *(f"{f:.1f}" for f in factors.values())] for axis, factors in results["growth"].items()]
    yield markdown(["Ten times the", "Training", "Evaluation", "Prediction"], growth_rows)
    target_mib = results["mib_for_a_million_targets"]
    memory_rows = [[f"`{model}` at a million targets", f"{target_mib[model]:.0f}"] for model in _SAMPLING_MODELS]
    memory_rows.append(["Evaluating 64 tasks with 10,000 particles", f"{results['mib_for_10000_particles']:.0f}"])
    memory_rows.append(["Loading a CSV file of a million rows", f"{results['million_rows']['mib']:.0f}"])
    yield markdown(["Job", "Added MiB"], memory_rows)


def format_gpu_table(results: dict[str, Any]) -> str:
    lines = [[row["case"], str(row["tasks"]), *_format_times(row["ms"])] for row in results["cases"]]
    return markdown(["Case", "Tasks", *_TIME_COLUMNS], lines) + "\n\n" + compiled.table(results["compiled"])


def _get_default_name(milliseconds: dict[str, float]) -> str:
    """Return the name of pyro_np's default implementation, which is listed first."""
    return next(iter(milliseconds))


def _format_times(milliseconds: dict[str, float]) -> list[str]:
    default_name = _get_default_name(milliseconds)
    times = [f"{milliseconds[name]:.1f}" if name in milliseconds else "" for name in (default_name, *BASELINES)]
    speedups = [_format_speedup(milliseconds, name) for name in (default_name, "svi", "fit, all particles")]
    return times + speedups


def _format_speedup(milliseconds: dict[str, float], name: str) -> str:
    """Format the time of the fastest baseline divided by that of the implementation `name`."""
    if name not in milliseconds or not any(baseline in milliseconds for baseline in BASELINES):
        return ""
    return f"{compiled.compute_ratio(milliseconds, name):.1f}"
