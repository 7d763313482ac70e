"""A run's progress, and its checkpoints."""

import json
import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import storage
from ..seeding import use_seed
from ..source import TaskSource
from .directory import RunDirectory
from .distributed import get_rank_and_world_size
from .estimators import Estimator
from .validation import validate

CHECKPOINT_SECONDS = 10.0
#: On a slow disk the interval grows to this many times a checkpoint's duration, so that they cost under 2% of the time.
_CHECKPOINT_COST_FACTOR = 50
#: The relative difference between two summaries of one source that rounding can cause.
_SUMMARY_TOLERANCE = 1e-5


@dataclass
class Progress:
    """How far a run is. A step's random numbers follow from its index, so no generator state is kept."""

    #: What must be the same for a run to be resumed.
    settings: dict[str, Any]
    #: Steps that the network had taken before this run.
    earlier_steps: int
    step: int = 0
    seconds: float = 0.0
    skipped: int = 0
    #: Since the last validation.
    losses: list[float] = field(default_factory=list)
    records: list[dict[str, float]] = field(default_factory=list)
    best_score: float | None = None
    #: Validations since the best one.
    stale: int = 0
    finished: bool = False
    #: `compute_sample_summary` of the tasks.
    sample: list[float] | None = None
    #: Whether the run began by initializing the network.
    initialize: bool = False
    #: Whether its steps are compiled, which rounds differently from eager ones.
    compiled: bool = False

    @classmethod
    def read(cls, path: Path) -> Progress:
        manifest, _ = storage.read(path)
        if "run" not in manifest:
            raise ValueError(f"{path} holds a saved model; resume expects the checkpoint of a run")
        return cls(**manifest["run"])

    def check_resumable(self, settings: dict[str, Any], sample: list[float] | None) -> None:
        """Refuse to continue this run with other settings or other data."""
        for key, value in json.loads(json.dumps(settings)).items():
            if self.settings.get(key, value) != value:  # An older run has fewer settings.
                raise ValueError(f"cannot resume with {key}={value!r}; expected the run's {self.settings[key]!r}")
        if not (self.sample and sample):
            return
        if len(self.sample) != len(sample) or not np.allclose(self.sample, sample, _SUMMARY_TOLERANCE, 0):
            raise ValueError("cannot resume on tasks that differ from the run's; expected the same data")

    def add_loss(self, loss: float | None) -> None:
        """Record a step's loss, which is None if it was skipped."""
        if loss is None:
            self.skipped += 1
        else:
            self.losses.append(loss)


def compute_sample_summary(tasks: TaskSource) -> list[float] | None:
    """A few sums that distinguish sources and survive rounding. None if the source does not repeat its tasks."""

    def summarize() -> list[float]:
        with use_seed(0):
            rows = torch.cat([values.double().cpu() for values in tasks.get_training_rows()], dim=1).nan_to_num()
        weights = torch.arange(len(rows), device="cpu")[:, None].sin() + 2  # Positive, and sensitive to the order.
        terms = rows.relu(), (-rows).relu(), rows.diff(dim=0, prepend=rows[:1]).abs()
        return torch.cat([(weights * term).sum(0) for term in terms]).tolist()

    summary = summarize()
    return summary if summary == summarize() else None


class Run:
    """Keeps `Progress` and the best weights. A checkpoint is a saved model with the estimator's state beside it."""

    def __init__(self, estimator: Estimator, progress: Progress, directory: RunDirectory | None) -> None:
        self.estimator = estimator
        self.setup = estimator.setup
        self.progress = progress
        self.directory = directory
        self.parameters = estimator.get_parameters()
        #: The parameters that early stopping restores, and their best values.
        self._tracked = self.parameters if self.setup.recipe.keep_best else []
        self._best_values = [parameter.detach().clone() for parameter in self._tracked]
        self._next_checkpoint_time = time.monotonic() + CHECKPOINT_SECONDS

    @property
    def is_at_last_step(self) -> bool:
        return self.progress.step == self.estimator.num_steps or self.estimator.converged

    @property
    def is_checkpoint_due(self) -> bool:
        return self.directory is not None and time.monotonic() >= self._next_checkpoint_time

    def record_validation(self) -> dict[str, float]:
        """Validate, log, and decide whether the run is finished."""
        progress = self.progress
        loss = sum(progress.losses) / len(progress.losses) if progress.losses else math.nan
        record = {"step": progress.step, "seconds": progress.seconds, "loss": loss, "skipped": progress.skipped}
        record |= validate(self.setup)
        progress.records.append(record)
        progress.losses = []
        progress.stale += 1
        if record["log_likelihood"] > (-math.inf if progress.best_score is None else progress.best_score):
            progress.best_score = record["log_likelihood"]
            progress.stale = 0
            _copy_tensors(self._best_values, self._tracked)
        progress.finished = self.is_at_last_step or progress.stale == self.setup.recipe.patience
        if progress.finished and progress.best_score is not None:
            _copy_tensors(self._tracked, self._best_values)
        return record

    def write_checkpoint(self) -> None:
        start_time = time.monotonic()
        progress = self.progress
        net = self.setup.net
        net.provenance.update(steps=progress.earlier_steps + progress.step, history=progress.records)
        if self.directory is None or get_rank_and_world_size()[0] > 0:
            return
        manifest, tensors = storage.serialize(net, self._get_guide_module())
        tensors |= {f"run/{index}": tensor for index, tensor in enumerate(self._get_state())}
        metrics = [_format_record(record) for record in progress.records]
        self.directory.write(manifest | {"run": asdict(progress)}, tensors, metrics, progress.finished)
        now = time.monotonic()
        self._next_checkpoint_time = now + max(CHECKPOINT_SECONDS, _CHECKPOINT_COST_FACTOR * (now - start_time))

    def restore(self, path: Path) -> None:
        """Load the rest of the checkpoint whose network and progress have been loaded."""
        guide = self._get_guide_module()
        if guide is not None:
            storage.load_guide(path, self.setup.net, into=guide)
        _, tensors = storage.read(path)
        state = self._get_state()
        _copy_tensors(state, [tensors[f"run/{index}"] for index in range(len(state))])

    def _get_guide_module(self) -> nn.Module | None:
        return self.setup.guide if isinstance(self.setup.guide, nn.Module) else None

    def _get_state(self) -> list[Tensor]:
        """What the saved model lacks. A finished run needs only the `pyro.param` sites."""
        modules = [module for module in (self.setup.net, self._get_guide_module()) if module is not None]
        saved_ids = {id(parameter) for module in modules for parameter in module.parameters()}
        param_sites = [parameter for parameter in self.parameters if id(parameter) not in saved_ids]
        if self.progress.finished:
            return param_sites
        return [*param_sites, *self._best_values, *self.estimator.get_state()]


def _format_record(record: dict[str, float]) -> str:
    return json.dumps({key: value if math.isfinite(value) else None for key, value in record.items()})


@torch.no_grad()
def _copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
