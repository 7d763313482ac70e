"""A program's vectorized simulations, as the batches on which a `ProgramNP` is trained and scored."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
lazy import joblib

from ..batch import Batch
from ..checks import check_minimum
from ..seeding import derive_seed, use_cpu
from ..source import TaskSource
from .cache import load_or_simulate, read_cache
from .designs import FixedDesign, SampledDesign
from .program import Program, Strategy
from .simulator import seed_all_generators
from .sites import Site

#: Training batches are cut from blocks of this many, so that each vmap call is large and each batch mixes sizes.
BATCHES_PER_BLOCK = 16
#: A program that takes the loop costs more than the training step, so each block is then read this many times.
LOOP_EPOCHS = 4
#: The most distinct sizes among tasks that are simulated together. Each costs one vmap call.
MAX_SIZE_GROUPS = 12
#: Sizes are this power of a uniform number. Small data sets are cheap, and their posteriors change fastest with size.
SIZE_EXPONENT = 1.5
#: Kept tasks are simulated in chunks of this size, each with its own seed, so that no result depends on joblib.
LOOP_CHUNK_SIZE = 32
VMAP_CHUNK_SIZE = 8192


class Simulated(NamedTuple):
    """Tasks: x and y `[tasks, points, features]`, padded with a y of NaN, and the latents' position `[tasks, size]`."""

    x: Tensor
    y: Tensor
    position: Tensor

    @classmethod
    def join(cls, parts: Sequence[Simulated]) -> Simulated:
        length = max(part.x.shape[1] for part in parts)
        x = torch.cat([F.pad(part.x, (0, 0, 0, length - part.x.shape[1])) for part in parts])
        y = torch.cat([F.pad(part.y, (0, 0, 0, length - part.y.shape[1]), value=math.nan) for part in parts])
        return cls(x, y, torch.cat([part.position for part in parts]))

    def select(self, index: Tensor) -> Simulated:
        return Simulated(*(values[index] for values in self))


class SimulatedBatch(Batch):
    """Simulations: all points are targets, `sites` is the position, and the rest describes the source."""

    sites: Tensor

    def __init__(self, tasks: Simulated, source: Simulations) -> None:
        super().__init__(tasks.x[:, :0], tasks.y[:, :0], tasks.x, tasks.y)
        self.sites = tasks.position
        self.sizes = source.sizes
        self.signature = source.program.structure.signature

    def packed(self, limit: int | None = None) -> Batch:
        """Without a `limit` the points keep their indices, which are the rows of a fixed design."""
        return self if limit is None else super().packed(limit)


class Simulations(TaskSource):
    """Data sets of `sizes` points with the latents that gave them. Its random streams are not `ProgramTasks`'s."""

    family = "program"

    def __init__(self, program: Program, sizes: tuple[int, int]) -> None:
        self.program = program
        self.sizes = sizes
        self.kept: Simulated | None = None

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def num_kept(self) -> int | None:
        return None if self.kept is None else len(self.kept.x)

    def get_identity(self) -> dict[str, Any]:
        latents = self.program.structure.describe()
        return {"options": None, "latents": latents, "sizes": list(self.sizes), "keep": self.num_kept}

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> Batch:
        with seed_all_generators(derive_seed("simulations", split, int(torch.randint(2**62, (), generator=generator)))):
            if self.kept is None or split != "train":
                return SimulatedBatch(self._simulate(num_tasks), self)
            tasks = self.kept.select(torch.randint(len(self.kept.x), (num_tasks,)))
            if not isinstance(self.program.design, SampledDesign):
                tasks = self._subsample(tasks)
            return SimulatedBatch(tasks, self)

    def batches(self, batch_size: int, split: str = "train", seed: int = 0, start: int = 0) -> Iterator[Batch]:
        if split != "train" or self.kept is not None:
            yield from super().batches(batch_size, split, seed, start)
            return
        check_minimum(1, batch_size=batch_size)
        num_epochs = LOOP_EPOCHS if self.program.simulation_strategy is Strategy.LOOP else 1
        first_block, num_done = divmod(start, BATCHES_PER_BLOCK * num_epochs)
        for block_index in count(first_block):
            with seed_all_generators(derive_seed("block", seed, block_index)), use_cpu():
                block = self._simulate(BATCHES_PER_BLOCK * batch_size)
                order = torch.cat([torch.randperm(len(block.x)) for _ in range(num_epochs)])
            for index in order.split(batch_size)[num_done:]:
                yield SimulatedBatch(block.select(index), self)
            num_done = 0

    def keep(
        self, num_tasks: int, cache: Path | None, compute_fingerprint: Callable[[], Tensor], sites: Sequence[Site]
    ) -> None:
        """Simulate the tasks that training will read, or read them from `cache`.

        A cache that was written for a `LinearNP` serves too, if its `sites` are these latents.
        """
        if cache is None:
            self.kept = Simulated(**self._simulate_kept(num_tasks))
            return
        fingerprint = compute_fingerprint()
        if list(sites) == [latent.site for latent in self.program.structure.latents]:
            tensors = read_cache(cache, fingerprint)
            if tensors is not None:
                self.kept = Simulated(tensors["x"], tensors["y"].double(), tensors["sites"])
                return
        latents_key = torch.tensor([derive_seed(self.program.structure.describe())])
        fingerprint = torch.cat([fingerprint, latents_key])
        description = f"{num_tasks} of {self.name}"
        self.kept = Simulated(
            **load_or_simulate(cache, fingerprint, lambda: self._simulate_kept(num_tasks), description)
        )

    def _simulate_kept(self, num_tasks: int) -> dict[str, Tensor]:
        takes_loop = self.program.simulation_strategy is Strategy.LOOP
        chunk_size = LOOP_CHUNK_SIZE if takes_loop else VMAP_CHUNK_SIZE
        jobs = [
            joblib.delayed(_simulate_chunk)(self.program, min(chunk_size, num_tasks - start), self.sizes[1], start)
            for start in range(0, num_tasks, chunk_size)
        ]
        chunks = joblib.Parallel(n_jobs=None if takes_loop else 1)(jobs)
        return self._drop_non_finite([part for chunk in chunks for part in chunk])._asdict()

    def _simulate(self, num_tasks: int) -> Simulated:
        design = self.program.design
        if design.sizes is None:
            num_groups = min(MAX_SIZE_GROUPS, num_tasks, self.sizes[1] - self.sizes[0] + 1)
            sizes = self._to_sizes((torch.arange(num_groups) + torch.rand(num_groups)) / num_groups).tolist()
            counts = [len(group) for group in torch.arange(num_tasks).tensor_split(num_groups)]
            groups = [x for pair in zip(counts, sizes, strict=True) for x in design.sample_groups(*pair)]
        else:
            groups = design.sample_groups(num_tasks, self.sizes[1])
        tasks = self._drop_non_finite(_simulate_groups(self.program, groups))
        if len(tasks.x) < num_tasks:
            tasks = Simulated.join([tasks, self._simulate(num_tasks - len(tasks.x))])
        return self._subsample(tasks) if isinstance(design, FixedDesign) else tasks

    def _to_sizes(self, uniform: Tensor) -> Tensor:
        low, high = self.sizes
        return (low + (high - low + 1) * uniform**SIZE_EXPONENT).long().clamp(max=high)

    def _subsample(self, tasks: Simulated) -> Simulated:
        """A random subset of each task's points."""
        num_tasks, num_points, _ = tasks.x.shape
        if self.sizes[0] >= num_points:
            return tasks
        ranks = torch.rand(num_tasks, num_points).argsort(1)
        is_chosen = ranks < self._to_sizes(torch.rand(num_tasks, 1))
        return tasks._replace(y=tasks.y.where(is_chosen[..., None], math.nan))

    def _drop_non_finite(self, parts: Sequence[Simulated]) -> Simulated:
        finite = [part.select(part.y.isfinite().flatten(1).all(1) & part.position.isfinite().all(1)) for part in parts]
        num_tasks = sum(len(part.x) for part in parts)
        num_dropped = num_tasks - sum(len(part.x) for part in finite)
        simulator = self.program.simulator
        simulator.check_dropped(num_dropped, num_tasks, f"{self.name} failed or gave NaN or infinity")
        simulator.count_dropped(num_dropped)
        return Simulated.join(finite)


def _simulate_groups(program: Program, groups: Sequence[Tensor]) -> list[Simulated]:
    parts = []
    for x in groups:
        position, y = program.simulate(x)
        parts.append(Simulated(x, y, position))
    return parts


def _simulate_chunk(program: Program, num_tasks: int, num_points: int, index: int) -> list[Simulated]:
    with seed_all_generators(derive_seed("kept", index)), use_cpu():
        return _simulate_groups(program, program.design.sample_groups(num_tasks, num_points))
