"""Lotka-Volterra simulations, and the Hudson's Bay hare and lynx series. Outputs are (predator, prey)."""

import hashlib
import urllib.request
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..files import write_bytes_atomically
from ..source import SPLITS, TaskSource, sample_sizes, split_points
from .image_sets import get_data_root

HARE_LYNX_URL = "http://people.whitman.edu/~hundledr/courses/M250F03/LynxHare.txt"
HARE_LYNX_SHA256 = "84941c89d561379860a33a9da2bf69e2e6d3c41446d63c61d2859b8a0ac43d6f"
_DOWNLOAD_TIMEOUT_SECONDS = 20
#: The file is about 2 KiB. The limit bounds what a wrong response can cost.
_MAX_DOWNLOAD_BYTES = 2**20

# The simulation and task sizes of "Bootstrapping Neural Processes", which the paper follows.
_INITIAL_POPULATIONS = (50, 100)
#: The rate per predator and prey of a predator's birth, and also of a prey's death.
_INTERACTION_RATE = 0.01
#: The rate per predator of a death. The rate per prey of a birth is 1.
_PREDATOR_DEATH_RATE = 0.5
_MAX_TASK_POINTS = 100
#: The minimum number of context points, and also of new target points.
_MIN_SET_SIZE = 15
#: Runs that are simulated at once. Their event histories take 234 MiB.
_RUNS_PER_BLOCK = 1024
#: The training split has this many times as many runs as each other split.
_TRAINING_RUN_RATIO = 4


def gillespie(num_runs: int, rng: np.random.Generator, num_events: int = 20_000, num_kept: int = 256) -> np.ndarray:
    """Simulate the Lotka-Volterra jump process by Gillespie's direct method, vectorized over runs.

    Predators X and prey Y start near 50 and 100. A predator is born at rate 0.01 XY and dies at 0.5 X; prey
    are born at 1.0 Y and eaten at 0.01 XY. A run ends after `num_events`, or when both are extinct.

    Returns (time, predators, prey) at `num_kept` random events of each run: `[num_runs, num_kept, 3]`.
    """
    time = np.zeros(num_runs)
    predators, prey = np.rint(rng.normal(_INITIAL_POPULATIONS, 1, (num_runs, 2))).T.copy()
    states = np.empty((num_events, 3, num_runs), np.float32)
    event_counts = np.zeros(num_runs, int)
    for state in states:
        # Cumulative rates of the four events: predator birth, predator death, prey birth and prey death.
        interaction_rate = _INTERACTION_RATE * predators * prey
        rate_through_predator_death = interaction_rate + _PREDATOR_DEATH_RATE * predators
        rate_through_prey_birth = rate_through_predator_death + prey
        total_rate = rate_through_prey_birth + interaction_rate
        is_active = total_rate > 0
        level = rng.random(num_runs) * total_rate
        # An active run's total rate is at least that of one predator's death, so the bound only avoids 0 / 0.
        time += rng.standard_exponential(num_runs) * is_active / np.maximum(total_rate, _PREDATOR_DEATH_RATE)
        is_predator_event = level < rate_through_predator_death
        # Each change is 2 * is_birth - is_event, which is +1, -1 or 0.
        predators += 2.0 * (level < interaction_rate) - is_predator_event
        is_prey_event = is_active & ~is_predator_event
        is_prey_birth = is_prey_event & (level < rate_through_prey_birth)
        prey += 2.0 * is_prey_birth - is_prey_event
        state[:] = time, predators, prey
        event_counts += is_active
    event_index = np.stack([_sample_event_indices(count, num_kept, rng) for count in event_counts])
    return states[event_index, :, np.arange(num_runs)[:, None]]


def _sample_event_indices(event_count: int, num_kept: int, rng: np.random.Generator) -> np.ndarray:
    """`num_kept` indices below `event_count`, without replacement. They repeat cyclically if there are too few."""
    return np.resize(rng.choice(event_count, min(event_count, num_kept), replace=False), num_kept)


@cache
def _simulate_split(split: str, num_runs: int) -> Tensor:
    rng = np.random.default_rng(SPLITS.index(split))
    blocks = [gillespie(min(_RUNS_PER_BLOCK, num_runs - start), rng) for start in range(0, num_runs, _RUNS_PER_BLOCK)]
    return torch.from_numpy(np.concatenate(blocks))


class PopulationTasks(TaskSource):
    """Up to 100 random points of a series, at least 15 as context and 15 new, standardized by the context."""

    family = "predator-prey"
    standardized = True

    def series(self, split: str) -> Tensor:
        """`[series, points, 3]`: time, predators, prey."""
        raise NotImplementedError

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> Batch:
        series = self.series(split)
        num_series, series_length, _ = series.shape
        num_points = min(_MAX_TASK_POINTS, series_length)
        context_sizes = sample_sizes(_MIN_SET_SIZE, num_points - _MIN_SET_SIZE, num_tasks, generator, split)
        target_sizes = sample_sizes(_MIN_SET_SIZE, num_points - context_sizes, num_tasks, generator, split)
        series_index = torch.randint(num_series, (num_tasks, 1), generator=generator)
        # The largest of uniform keys are a sample without replacement, in random order.
        point_index = torch.rand(num_tasks, series_length, generator=generator).topk(num_points).indices
        points = _standardize_by_context(series[series_index, point_index], context_sizes)
        return split_points(points[..., :1], points[..., 1:], context_sizes, target_sizes)


def _standardize_by_context(points: Tensor, context_sizes: Tensor) -> Tensor:
    """Standardize each column of `[tasks, points, 3]` by the moments of each task's first `context_sizes` points."""
    is_context = torch.arange(points.shape[1]) < context_sizes[:, None]
    context = points.where(is_context[..., None], torch.nan)
    mean = context.nanmean(1, keepdim=True)
    stddev = (context - mean).square().nanmean(1, keepdim=True).sqrt()
    return (points - mean) / stddev.where(stddev > 0, 1)


class LotkaVolterraTasks(PopulationTasks):
    """Tasks from `gillespie`. Each split simulates its runs once, on first use, and draws new points from them.

    There are `num_series` training runs, and a quarter as many in each other split.
    """

    name = "lotka-volterra"

    def __init__(self, num_series: int = 4096) -> None:
        self.num_series = num_series

    def series(self, split: str) -> Tensor:
        num_runs = self.num_series if split == "train" else max(1, self.num_series // _TRAINING_RUN_RATIO)
        return _simulate_split(split, num_runs)


class HareLynxTasks(PopulationTasks):
    """Real test data for a model trained on simulations: pelts traded from 1845 to 1935.

    `path` is `LynxHare.txt` (columns year, hare, lynx), or the directory that holds it or its download.
    """

    name = "hare-lynx"

    def __init__(self, path: str | Path | None = None) -> None:
        file = get_data_root(path)
        if not file.is_file():
            file = file / "LynxHare.txt"
            if not file.exists():
                _download_table(file)
        year, hare, lynx = _parse_table(file.read_bytes(), file).T
        #: `[years, 3]`: year, lynx, hare.
        self.table = torch.from_numpy(np.stack([year, lynx, hare], axis=1))

    def series(self, split: str) -> Tensor:
        if split != "test":
            raise ValueError(f"hare-lynx is one series, with no {split} split; train on lotka-volterra")
        return self.table[None]


def _download_table(file: Path) -> None:
    try:
        with urllib.request.urlopen(HARE_LYNX_URL, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_DOWNLOAD_BYTES)
    except OSError as error:
        raise ValueError(f"cannot download {HARE_LYNX_URL} ({error}); expected its copy at {file}") from error
    actual = checksum(_parse_table(content, HARE_LYNX_URL))
    if actual != HARE_LYNX_SHA256:
        raise ValueError(f"the values at {HARE_LYNX_URL} have checksum {actual}; expected {HARE_LYNX_SHA256}")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_bytes_atomically(file, content)


def checksum(table: np.ndarray) -> str:
    """The SHA-256 of the values as float32, which does not depend on the separators or line endings of their file."""
    return hashlib.sha256(table.astype("<f4").tobytes()).hexdigest()


def _parse_table(content: bytes, source: Path | str) -> np.ndarray:
    """Rows of year, hare and lynx, separated by spaces, commas or semicolons. Header lines are skipped."""
    try:
        rows = [line.replace(",", " ").replace(";", " ").split() for line in content.decode("utf-8-sig").splitlines()]
        table = np.array([row for row in rows if row and row[0][0].isdigit()], dtype=np.float32)
    except ValueError as error:
        raise ValueError(f"cannot read {source}; expected the numbers year, hare, lynx on each line") from error
    min_rows = 2 * _MIN_SET_SIZE
    if table.ndim != 2 or table.shape[1] != 3 or len(table) < min_rows or not np.isfinite(table).all():
        raise ValueError(f"{source} has shape {table.shape}; expected {min_rows} or more full rows of year, hare, lynx")
    return table
