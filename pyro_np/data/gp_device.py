"""Drawing a GP's training tasks on a GPU, where their Cholesky factors would otherwise take longer than the step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, islice
from typing import cast

import torch
from torch import Tensor

from ..batch import Batch
from ..source import TaskSource, split_points
from .gaussian_process import GaussianProcess
from .gp import GPTasks

#: A block has at most this many batches, and its covariances about this many entries: 128 MiB.
_MAX_BLOCK_BATCHES = 64
_MAX_BLOCK_ENTRIES = 2**24


class _WhiteNoiseTasks(TaskSource):
    """The batches of `tasks` with y replaced by the white noise from which it is computed."""

    def __init__(self, tasks: GPTasks) -> None:
        self.tasks = tasks

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> Batch:
        return split_points(*self.tasks.sample_white_noise(num_tasks, generator, split))


def draw_training_batches(
    tasks: TaskSource, batch_size: int, seed: int, start: int, device: torch.device
) -> Iterator[Batch]:
    """`tasks.batches` of the training split. The y of a named kernel's `GPTasks` is computed on a GPU `device`."""
    if device.type == "cpu" or type(tasks) is not GPTasks or tasks.user_kernel is not None:
        return tasks.batches(batch_size, "train", seed, start)
    return draw_in_blocks(tasks, batch_size, seed, start, device)


def draw_in_blocks(tasks: GPTasks, batch_size: int, seed: int, start: int, device: torch.device) -> Iterator[Batch]:
    """The same tasks as on the CPU, up to rounding, since the random numbers are the CPU's. One wait for each block."""
    block_size = max(1, min(_MAX_BLOCK_BATCHES, _MAX_BLOCK_ENTRIES // (batch_size * tasks.max_points**2)))
    # Blocks start at multiples of their size, so that a resumed run rounds as an unbroken one does.
    offset = start % block_size
    noise_batches = _WhiteNoiseTasks(tasks).batches(batch_size, "train", seed, start - offset)
    blocks = batched(noise_batches, block_size, strict=False)
    return islice((*_correlate_block(tasks, block, device) for block in blocks), offset, None)


def _correlate_block(tasks: GPTasks, block: Sequence[Batch], device: torch.device) -> list[Batch]:
    """Replace white noise by y. Padding comes last, and a Cholesky factor's earlier rows do not depend on it."""
    point_sets = [batch.get_all_points() for batch in block]  # Training tasks share their sizes, so none is masked.
    x = _concatenate_padded([points.x for points in point_sets], tasks.max_points).to(device)
    white_noise = _concatenate_padded([points.y for points in point_sets], tasks.max_points).to(device)
    process = _concatenate_processes([cast(GaussianProcess, batch.process) for batch in block], device)
    y = tasks.correlate_noise(process, x, white_noise).cpu()
    batches = []
    for batch, values in zip(block, y.chunk(len(block)), strict=True):
        num_context = batch.x_context.shape[1]
        y_target = values[:, num_context : num_context + batch.x_target.shape[1]]
        batches.append(batch.with_tensors({"y_context": values[:, :num_context], "y_target": y_target}))
    return batches


def _concatenate_padded(parts: list[Tensor], num_points: int) -> Tensor:
    return torch.cat([torch.constant_pad_nd(part, (0, 0, 0, num_points - part.shape[1])) for part in parts])


def _concatenate_processes(processes: list[GaussianProcess], device: torch.device) -> GaussianProcess:
    names = [name for name, value in vars(processes[0]).items() if isinstance(value, Tensor)]
    fields: dict = {name: torch.cat([getattr(process, name) for process in processes]).to(device) for name in names}
    return replace(processes[0], **fields)
