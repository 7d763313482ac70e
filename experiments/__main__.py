"""The command line: `python -m experiments NAME`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro

from . import grid, manual, pictures, pretrained, sources
from .manual import MULTIPART_EXPERIMENTS
from .records import RESULTS, measure_parts, read_json, write_json
from .run import Run
from .speed import run as speed
from .studies import STUDIES, Study

_NAMES = (*STUDIES, *MULTIPART_EXPERIMENTS, "speed", "pretrained", "pictures", "manual")


def main(
    name: Annotated[str, tyro.conf.arg(constructor=tyro.extras.literal_type_from_choices(_NAMES))],
    /,
    size: Literal["smoke", "standard", "paper"] = "standard",
    shard: int = 0,
    shards: int = 1,
    only: str = "",
    data: Path | None = None,
    work: Path = Path("runs/experiments"),
    show: bool = False,
    device: str = "cpu",
) -> None:
    """Run a study, write experiments/results/NAME.json, and print its table and draw its figures from that file.

    Args:
        name: The study. manual regenerates the tables and figures in docs/ from the stored results.
        size: smoke takes seconds, and writes only under the work directory. paper is the published protocol, and
            writes NAME-paper.json.
        shard: The index of this process's shard of the runs, from 0.
        shards: The number of shards.
        only: Select the runs whose names, such as "gp-rbf SI-NP seed 0", contain all of these words.
        data: The root directory of the data sets. For tables, the directory of gapminder.csv and the other tables.
        work: The directory for checkpoints, and for figures that show real data beside the predictions.
        show: Run nothing, and show the stored results.
        device: cpu, or a GPU such as cuda, for a study or for speed, which then writes speed-gpu.json.
    """
    if not 0 <= shard < shards:
        raise SystemExit(f"shard is {shard}; expected a number from 0 to {shards - 1}")
    is_smoke = size == "smoke"
    if name not in STUDIES and size != "standard" and not (is_smoke and name == "speed"):
        raise SystemExit(f"{name} has no {size} size")
    _check_device(name, device, must_exist=not show)
    stem = _get_results_stem(name, size, device)
    results_path = (work if is_smoke else RESULTS) / f"{stem}.json"

    if name in STUDIES:
        study = STUDIES[name]
        runs = _get_runs(study, size)
        shard_runs = _filter_runs(runs, only)[shard::shards]
        figure_paths = []
        if not show:
            load_tasks = sources.make_synthetic_tasks if is_smoke else partial(sources.load_tasks, root=data)
            results_with_data = grid.execute_pending_runs(runs, shard_runs, results_path, work, load_tasks, device)
            if results_with_data != read_json(results_path):
                figure_paths += manual.save_study_figures(study, results_with_data, work / "with-data" / stem)
        results = read_json(results_path)
        print(study.format_table(results))
        figure_paths += manual.save_study_figures(study, results, (work if is_smoke else pictures.DIRECTORY) / stem)
        for path in figure_paths:
            print(f"drew {path}")
    elif name == "speed":
        on_gpu = device != "cpu"
        if not show:
            write_json(results_path, speed.measure_gpu(size, device) if on_gpu else speed.measure_cpu(size))
        format_table = speed.format_gpu_table if on_gpu else speed.format_table
        print(format_table(read_json(results_path)))
    elif name in MULTIPART_EXPERIMENTS:
        module = MULTIPART_EXPERIMENTS[name]
        if not show:
            measure_parts(results_path, module.parts(data), only)
        if not only:
            print(module.table(read_json(results_path)))
            manual.save_multipart_figure(name)
    elif name == "pretrained":
        if not show:
            model_names = [model_name for model_name in pretrained.NAMES if only in model_name]
            pretrained.train_models(work / name, model_names[shard::shards])
        if shards == 1:
            print(pretrained.format_table())
    elif name == "pictures":
        pictures.draw_all()
    else:
        manual.regenerate_docs()


def _check_device(name: str, device: str, must_exist: bool) -> None:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise SystemExit(f"device is {device!r}; expected cpu, cuda, or cuda and a number, as in cuda:1")
    if device == "cpu":
        return
    if name not in (*STUDIES, "speed"):
        raise SystemExit(f"{name} runs on the CPU only")
    if must_exist and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise SystemExit(f"cannot use the device {device!r}: torch detects {torch.cuda.device_count()} GPU(s)")


def _get_results_stem(name: str, size: str, device: str) -> str:
    stem = name
    if name == "speed" and device != "cpu":
        stem += "-gpu"
    if size != "standard":
        stem += f"-{size}"
    return stem


def _get_runs(study: Study, size: str) -> list[Run]:
    runs = study.get_runs(published=size == "paper")
    if size == "smoke":
        return [run.to_smoke_size() for run in runs if run.seed == 0]
    return runs


def _filter_runs(runs: list[Run], only: str) -> list[Run]:
    selected = [run for run in runs if _split_words(only) <= _split_words(str(run))]
    if not selected:
        raise SystemExit(f"no run name matches {only!r}; expected words of a name such as {str(runs[0])!r}")
    return selected


def _split_words(text: str) -> set[str]:
    return set(text.lower().replace(",", " ").split())


if __name__ == "__main__":
    tyro.cli(main)
