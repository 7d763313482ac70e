"""What is timed: a network, a task size and an operation."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle

import torch
from torch import Tensor

import pyro_np as pnp

#: The hidden width and the learning rate of the paper's recipe, which every implementation uses.
WIDTH = 128
LEARNING_RATE = 5e-4
#: The convolutional network's size. The paper has no convolutional network.
CONV_WIDTH = 64
CONV_LAYERS = 4
CONV_LATENT_DIM = 16
CONV_CELLS_PER_UNIT = 32


@dataclass(frozen=True)
class Case:
    """`operation` is "ml", "si" or "elbo" for a training step, "evaluate" or "predict"."""

    data: str
    model: str
    operation: str
    num_tasks: int
    num_particles: int
    #: Batches in one round. Every implementation gets the same ones, and generates them inside the timed region.
    num_batches: int = 6
    device: str = "cpu"

    @property
    def name(self) -> str:
        return f"{self.data}, {self.model}, {self.operation}"

    @property
    def is_training(self) -> bool:
        return self.operation not in ("evaluate", "predict")

    @property
    def dims(self) -> tuple[int, int]:
        """`x_dim` and `y_dim`."""
        return {"cifar": (2, 3), "wide": (5, 2)}.get(self.data, (1, 1))

    @property
    def layer_counts(self) -> tuple[int, int]:
        """The paper's number of hidden layers in the encoder and in the decoder."""
        return (4, 6) if self.data == "cifar" else (3, 2)


class UniformTasks(pnp.data.TaskSource):
    """Uniform random tasks of a fixed size, for timings that do not depend on the values."""

    def __init__(self, x_dim: int, y_dim: int, num_context: int, num_targets: int) -> None:
        self.shapes = [(num_context, x_dim), (num_context, y_dim), (num_targets, x_dim), (num_targets, y_dim)]

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> pnp.Batch:
        values = [torch.rand(num_tasks, *shape, generator=generator) for shape in self.shapes]
        x_context, y_context, x_target, y_target = values
        return pnp.Batch(4 * x_context - 2, y_context, 4 * x_target - 2, y_target)


class CyclicTasks(pnp.data.TaskSource):
    """Regenerates a case's batches in a cycle. They have no padding, which the baselines do not support."""

    standardized = True

    def __init__(self, case: Case) -> None:
        self.case = case
        self.source = get_source(case.data)
        self.seeds = cycle(range(case.num_batches))
        if case.device != "cpu":  # Generating a batch on the host would take longer than any implementation's step.
            self._generate_batch = cache(self._generate_batch)  # type: ignore[method-assign]

    def sample(self, num_tasks: int, generator: torch.Generator | None = None, split: str = "train") -> pnp.Batch:
        seed = 0 if split == "validation" else next(self.seeds)
        return self._generate_batch(num_tasks, seed)

    def _generate_batch(self, num_tasks: int, seed: int) -> pnp.Batch:
        return self.source.sample(num_tasks, torch.Generator().manual_seed(seed), "train")

    def sample_tensors(self) -> tuple[Tensor, ...]:
        """Return x and y of the next batch's context, and of its targets with the context included."""
        batch = self.sample(self.case.num_tasks).including_context().to(self.case.device)
        return batch.context.x, batch.context.y, batch.targets.x, batch.targets.y


@cache
def get_source(data: str) -> pnp.data.TaskSource:
    if data == "cifar":
        return pnp.data.ImageTasks(torch.randint(256, (100, 32, 32, 3), dtype=torch.uint8))
    if data == "gp":
        return pnp.data.GPTasks("rbf")
    sizes = {"tiny": (1, 1, 3, 4), "wide": (5, 2, 77, 134), "long": (1, 1, 900, 2100)}
    return UniformTasks(*sizes[data])


GP_CASE = Case("gp", "np", "ml", 100, 16)
_CIFAR_CASE = Case("cifar", "np", "si", 4, 8, num_batches=3)
_PAPER_CASES = (GP_CASE, _CIFAR_CASE)
CASES = [
    GP_CASE,
    replace(GP_CASE, operation="si"),
    _CIFAR_CASE,
    replace(_CIFAR_CASE, operation="ml", num_particles=16),
    *(replace(case, operation="evaluate", num_particles=32) for case in _PAPER_CASES),
    *(replace(case, operation="predict", num_particles=32) for case in _PAPER_CASES),
    *(replace(case, operation="elbo", num_particles=1) for case in _PAPER_CASES),
    *(replace(case, model="cnp", operation="ml", num_particles=1) for case in _PAPER_CASES),
    replace(GP_CASE, model="attn-np"),
    replace(GP_CASE, model="attn-np", operation="evaluate", num_particles=32),
    Case("gp", "conv-np", "ml", 16, 16, num_batches=3),
    Case("gp", "conv-np", "evaluate", 16, 32, num_batches=3),
    Case("tiny", "np", "ml", 4, 4, num_batches=20),
    Case("wide", "np", "ml", 23, 11, num_batches=3),
    Case("long", "attn-np", "ml", 2, 16, num_batches=2),
]
#: Batches large enough to saturate a GPU.
LARGE_CASES = [
    replace(_CIFAR_CASE, num_tasks=128, operation="ml", num_particles=16),
    replace(_CIFAR_CASE, num_tasks=128, operation="evaluate", num_particles=32),
    Case("long", "attn-np", "ml", 32, 16, num_batches=2),
]
