"""A run's output directory: locked from start to end, and never left with less than it had."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, distributed

from .. import storage
from ..files import lock_directory, write_bytes_atomically
from .distributed import get_rank_and_world_size

#: The subdirectory for the checkpoints of a run that is to replace a model.
UNFINISHED = "unfinished"


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    checkpoint_path: Path
    resuming: bool

    def write(self, manifest: dict[str, Any], tensors: dict[str, Tensor], metrics: list[str], finished: bool) -> None:
        destination = self.path if finished else self.checkpoint_path
        storage.write(destination, manifest, tensors)
        write_bytes_atomically(destination / storage.METRICS, "".join(line + "\n" for line in metrics).encode())
        if destination != self.checkpoint_path and self.checkpoint_path.exists():
            # The manifest goes first, so that a kill leaves no partial run.
            (self.checkpoint_path / storage.MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(self.checkpoint_path, ignore_errors=True)


@contextmanager
def claim_directory(out: str | Path | None, resume: bool, overwrite: bool) -> Iterator[RunDirectory | None]:
    """The first process locks and inspects the directory, and broadcasts the result."""
    if resume and overwrite:
        raise ValueError("received both resume and overwrite; expected at most one")
    if out is None:
        if resume:
            raise ValueError("resume has no run to continue; expected its directory as out")
        yield None
        return
    rank, world_size = get_rank_and_world_size()
    with ExitStack() as stack:
        message: list[RunDirectory | Exception | None] = [None]
        try:
            if rank == 0:
                stack.enter_context(lock_directory(Path(out)))
                message = [_inspect_directory(Path(out), resume, overwrite)]
        except (ValueError, OSError) as error:
            message = [error]
        if world_size > 1:
            distributed.broadcast_object_list(message)
        (result,) = message
        if isinstance(result, Exception):
            raise result
        yield result


def _inspect_directory(path: Path, resume: bool, overwrite: bool) -> RunDirectory:
    unfinished_path = path / UNFINISHED
    if not storage.contains_model(path):
        if (path / storage.METRICS).exists():
            raise ValueError(
                f"{path} holds a {storage.METRICS} that is not from our run; expected a directory without one"
            )
        return RunDirectory(path, path, resuming=False)
    if resume:
        return RunDirectory(path, unfinished_path if storage.contains_model(unfinished_path) else path, resuming=True)
    if not overwrite:
        raise ValueError(f"{path} already holds a model; expected a new directory, or ask to resume or overwrite")
    for file in unfinished_path.glob("*"):
        if not (storage.is_model_file(file) or file.suffix == ".partial"):
            raise ValueError(f"{file} is where the new run's checkpoints go; expected nothing else in that directory")
    return RunDirectory(path, unfinished_path, resuming=False)
