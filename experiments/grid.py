"""A grid of independent runs: finished runs are skipped, and interrupted runs resume."""

from collections.abc import Sequence
from pathlib import Path

from .examples import remove_public_data
from .records import Result, read_json, write_json
from .run import Run, TaskLoader
from .sources import DataUnavailableError


def execute_pending_runs(
    runs: Sequence[Run],
    shard_runs: Sequence[Run],
    results_path: Path,
    work_directory: Path,
    load_tasks: TaskLoader,
    device: str = "cpu",
) -> list[Result]:
    """Execute the unfinished runs of `shard_runs`, and store in `results_path` every finished run of `runs`.

    The examples of a returned result include their public data, if it was run under `work_directory`.
    `results_path` never does.
    """
    keys = [run.key for run in runs]

    def get_run_path(key: str) -> Path:
        # Each result also has its own file, since two shards may write `results_path` concurrently.
        return work_directory / "results" / f"{key}.json"

    def collect_results() -> dict[str, Result]:
        results = {result["key"]: result for result in read_json(results_path)}
        results |= {key: read_json(get_run_path(key)) for key in keys if get_run_path(key).exists()}
        return {key: results[key] for key in keys if key in results}

    def store_results() -> list[Result]:
        results = list(collect_results().values())
        if results:
            write_json(results_path, [remove_public_data(result) for result in results])
        return results

    for run in shard_runs:
        if run.key in collect_results():
            continue
        try:
            write_json(get_run_path(run.key), run.execute(work_directory, load_tasks, device))
        except DataUnavailableError as error:
            print(f"not run: {run}: {error}", flush=True)
        else:
            store_results()
            print(f"finished: {run}", flush=True)
    return store_results()
