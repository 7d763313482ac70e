"""Fault injection: after a kill, a full disk or a concurrent write, a directory holds its old or its new content."""

import errno
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import c_int
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch

import pyro_np as pnp
from pyro_np.training import run

from .records import Parts, markdown

#: Writes into a directory, and tags what it writes with a version number.
Job = Callable[[Path, int], None]
#: Runs a job with a fault, and leaves the last version that it started in the shared integer.
Fault = Callable[[Job, Path, c_int, random.Random], None]

_NUM_ROWS = 20_000
_NUM_STEPS = 8
_TRIALS_PER_JOB = 70
_NUM_LOADS = 2000
_MAX_KILL_DELAY_SECONDS = 0.3
_CORRUPT_VERSION = -1


def parts(data: Path | None = None) -> Parts:
    return {
        "kills": partial(_count_outcomes, _run_until_killed),
        "full disks": partial(_count_outcomes, _run_until_disk_full),
        "loads": _load_during_training,
    }


def _make_network(version: int) -> pnp.NeuralProcess:
    net = pnp.CNP(1, 1, width=32)
    net.provenance["version"] = version
    return net


def _train_model(directory: Path, version: int, steps: int = _NUM_STEPS) -> None:
    recipe = pnp.Recipe("kills", "cnp", steps=steps, batch_size=2, validations=1, validation_tasks=1)
    net = _make_network(version)
    with patch.object(run.Run, "is_checkpoint_due", lambda _: True):
        pnp.fit(net, pnp.data.GPTasks(), recipe=recipe, out=directory, overwrite=True, progress=False)


def _save_model(directory: Path, version: int) -> None:
    pnp.save(directory, _make_network(version))


def _write_table(directory: Path, version: int) -> None:
    pnp.write_table(pd.DataFrame({"version": [version] * _NUM_ROWS}), directory / "predictions.csv")


#: For each job, the exclusive upper bound on the `fsync` calls that succeed before the disk fills.
_FSYNC_BOUNDS: dict[Job, int] = {_train_model: 33, _save_model: 3, _write_table: 2}


def _read_version(directory: Path, job: Job) -> int:
    """Return the version that `job` left in `directory`, or `_CORRUPT_VERSION` if its content is incomplete."""
    if job is _write_table:
        versions = pd.read_csv(directory / "predictions.csv").version
        is_complete = len(versions) == _NUM_ROWS and versions.nunique() == 1
        return int(versions[0]) if is_complete else _CORRUPT_VERSION
    provenance = pnp.load(directory).provenance
    is_complete = provenance.get("steps", _NUM_STEPS) == _NUM_STEPS
    return provenance["version"] if is_complete else _CORRUPT_VERSION


def _repeat_job(job: Job, directory: Path, started_version: c_int) -> None:
    torch.set_num_threads(1)
    while True:
        started_version.value += 1
        job(directory, started_version.value)


def _run_until_killed(job: Job, directory: Path, started_version: c_int, rng: random.Random) -> None:
    previous_version = started_version.value
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    process = context.Process(target=_repeat_job, args=(job, directory, started_version))
    process.start()
    while started_version.value == previous_version:
        time.sleep(0.001)
    time.sleep(_MAX_KILL_DELAY_SECONDS * rng.random())
    process.kill()
    process.join()


def _run_until_disk_full(job: Job, directory: Path, started_version: c_int, rng: random.Random) -> None:
    started_version.value += 1
    successful_calls = iter(range(rng.randrange(_FSYNC_BOUNDS[job])))
    with patch.object(os, "fsync", partial(_fsync_until_full, successful_calls)), suppress(OSError):
        job(directory, started_version.value)


def _fsync_until_full(successful_calls: Iterator[int], descriptor: int) -> None:
    if next(successful_calls, None) is None:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        raise OSError(errno.ENOSPC, "No space left on device")


def _count_outcomes(inject_fault: Fault) -> dict[str, int]:
    rng = random.Random(0)
    outcomes = Counter[str]()
    for job in _FSYNC_BOUNDS:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            job(directory, 0)
            started_version = multiprocessing.RawValue(c_int, 0)
            for _ in range(_TRIALS_PER_JOB):
                old_version = _read_version(directory, job)
                first_new_version = started_version.value + 1
                inject_fault(job, directory, started_version, rng)
                version = _read_version(directory, job)
                if version == old_version:
                    outcomes["old"] += 1
                elif first_new_version <= version <= started_version.value:
                    outcomes["new"] += 1
                else:
                    outcomes["neither"] += 1
    return {f"{outcome} content": outcomes[outcome] for outcome in ("old", "new", "neither")}


def _load_during_training() -> dict[str, int]:
    """Load a model repeatedly while another process writes a checkpoint after every step."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        process = multiprocessing.get_context("spawn").Process(target=_train_model, args=(directory, 0, 10**7))
        process.start()
        while not (directory / "model.json").exists():
            time.sleep(0.01)
        steps = []
        for _ in range(_NUM_LOADS):
            with suppress(ValueError):
                steps.append(pnp.load(directory).provenance["steps"])
        process.kill()
        process.join()
    return {"tried": _NUM_LOADS, "failed": _NUM_LOADS - len(steps), "different checkpoints seen": len(set(steps))}


def table(results: dict[str, Any]) -> str:
    faults = [name for name in parts() if name != "loads"]
    fault_rows = [[name, *map(str, results[name].values())] for name in faults]
    load_row = [f"{count:,}" for count in results["loads"].values()]
    fault_table = markdown(["Fault", *(f"Trials that left {outcome}" for outcome in results[faults[0]])], fault_rows)
    return fault_table + "\n\n" + markdown(["Loads", "Failed loads", "Distinct checkpoints loaded"], [load_row])
