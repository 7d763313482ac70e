"""The base class of task sources."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .batch import Batch, Process
from .checks import check_choice, check_minimum
from .likelihoods import Likelihood
from .ranges import Ranges
from .seeding import derive_seed, use_cpu

SPLITS = ("train", "validation", "test")
#: Each split takes its batches' seeds from a range of its own, of this size.
_SEEDS_PER_SPLIT = 2**30
#: A network learns its scaling from this many batches of this many tasks.
_SCALING_BATCH_COUNT = 16
_SCALING_BATCH_SIZE = 16


class Schema:
    """What a network must remember of its source in order to work, such as a table's columns. It is saved as JSON."""

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError


class Network(Protocol):
    """What a source may ask of the network that is trained or scored on it: part of `NeuralProcess`."""

    likelihood: Likelihood
    schema: Schema | None

    @property
    def needs_initialization(self) -> bool: ...


class EvaluationFold[T: Network](NamedTuple):
    """A network, the source to score it on, and baseline models by name."""

    net: T
    tasks: TaskSource
    baseline_models: Mapping[str, T] = frozendict()


class EvaluationPlan[T: Network](NamedTuple):
    """One fold, or those of a cross-validation; notes for the report; and further named measures."""

    folds: Sequence[EvaluationFold[T]]
    notes: Sequence[str] = ()
    measures: Iterable[tuple[str, Tensor]] = ()
    cross_validated: bool = False


class TaskSource:
    """A distribution over tasks. Subclasses define `sample`.

    `fit` reads the train and validation splits, and `evaluate` the test split. A simulator may ignore
    `split`: each one is drawn from a random stream of its own.
    """

    #: Which recipes apply: "gp", "image", "predator-prey", "table", "inference" or "other".
    family = "other"
    #: Whether the data already suit a network, so that `fit` does not standardize them.
    standardized = False
    #: Tasks in each batch that `evaluate` scores.
    test_batch_size = 64
    #: The options that `load` was given, with which it can make the source again.
    options: dict[str, Any] | None = None
    #: The file or directory that the data came from, so that a saved network can find them again.
    path: Path | None = None
    #: The names of the outputs, if reports should give each one's error separately.
    outputs: Sequence[str] = ()

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> Batch:
        """Draw a batch, taking all randomness from `generator`."""
        raise NotImplementedError

    def batches(self, batch_size: int, split: str = "train", seed: int = 0, start: int = 0) -> Iterator[Batch]:
        """An endless stream of independent batches, from index `start` on."""
        check_minimum(1, batch_size=batch_size)
        first_seed = SPLITS.index(check_choice("split", split, SPLITS)) * _SEEDS_PER_SPLIT
        for index in count(derive_seed(seed) + start):
            with use_cpu():
                generator = torch.Generator().manual_seed(first_seed + index % _SEEDS_PER_SPLIT)
                batch = self.sample(batch_size, generator, split)
            yield batch

    def batch(self, num_tasks: int = 16, split: str = "test", seed: int = 0) -> Batch:
        """The first of `batches`."""
        return next(self.batches(num_tasks, split, seed))

    @property
    def name(self) -> str:
        return type(self).__name__

    # Training

    def prepare_for_training(self, net: Network) -> TaskSource:
        """The source as `fit` gives it to this network."""
        return self

    def get_network_options(self, model: str) -> dict[str, Any]:
        """Constructor options that these data call for, in the network that a recipe names `model`."""
        return {}

    def get_training_rows(self) -> tuple[Tensor, Tensor]:
        """x and y, `[rows, features]`, from which a network learns its scaling."""
        return _concatenate_rows(islice(self.batches(_SCALING_BATCH_SIZE), _SCALING_BATCH_COUNT))

    def get_ranges(self) -> Ranges | None:
        """The ranges of the training x and y, if they are known. Otherwise `fit` records those of its batches."""
        return None

    def get_schema(self) -> Schema | None:
        """What becomes `net.schema` of a network that is trained on this source."""
        return None

    def get_identity(self) -> dict[str, Any]:
        """What distinguishes this source from others of its name, as JSON. Resuming a run checks it."""
        return {"options": self.options}

    # Evaluation

    def plan_evaluation[T: Network](self, net: T, split: str) -> EvaluationPlan[T]:
        """What `evaluate` scores in order to judge this network."""
        return EvaluationPlan([EvaluationFold(net, self)])

    def iterate_evaluation_batches(self, num_batches: int, batch_size: int, split: str, seed: int) -> Iterator[Batch]:
        """At most `num_batches` for `evaluate`, which takes them to be independent."""
        return islice(self.batches(batch_size, split, seed), num_batches)

    def predict_baselines(self, batch: Batch) -> dict[str, Tensor]:
        """Simple predictions `[tasks, points, y_dim]`, which a report compares with the model's."""
        return {}


class BatchList(TaskSource):
    """Existing batches. Training passes through them as they are, in a new order in each epoch.

    Every split has all of them, so scores on them are not held out.
    """

    name = "a list of batches"

    def __init__(self, batches: Sequence[Batch]) -> None:
        self.items = list(batches)
        if not self.items:
            raise ValueError("the list is empty; expected one Batch or more")
        for batch in self.items:
            if not isinstance(batch, Batch) or batch.y_target is None:
                raise ValueError(f"the list holds {batch!r}; expected only batches with y_target")
        self.test_batch_size = self.items[0].num_tasks

    def batches(self, batch_size: int, split: str = "train", seed: int = 0, start: int = 0) -> Iterator[Batch]:
        first_epoch, offset = divmod(start, len(self.items))
        for epoch in count(first_epoch):
            generator = torch.Generator().manual_seed(derive_seed(seed, epoch))
            order = torch.randperm(len(self.items), generator=generator, device="cpu")
            yield from (self.items[index] for index in order[offset:])
            offset = 0

    def iterate_evaluation_batches(self, num_batches: int, batch_size: int, split: str, seed: int) -> Iterator[Batch]:
        return islice(self.items, num_batches)

    def get_training_rows(self) -> tuple[Tensor, Tensor]:
        return _concatenate_rows(self.items)


def as_source(tasks: TaskSource | Batch | Sequence[Batch]) -> TaskSource:
    if isinstance(tasks, Batch | list | tuple):
        return BatchList([tasks] if isinstance(tasks, Batch) else tasks)
    if not isinstance(tasks, TaskSource):
        raise ValueError(f"the tasks are a {type(tasks).__name__}; expected a TaskSource or a list of batches")
    return tasks


def sample_sizes(low: int, high: int | Tensor, num_tasks: int, generator: torch.Generator, split: str) -> Tensor:
    """A size for each task, uniform from `low` to `high` inclusive.

    Training tasks share one, which needs no padding. Scored tasks each draw their own, which gives the same
    mean score with a much smaller standard error.
    """
    uniform = torch.rand(1 if split == "train" else num_tasks, generator=generator, dtype=torch.float64)
    return (low + uniform * (high - low + 1)).long().expand(num_tasks)


def split_points(
    x: Tensor, y: Tensor, context_sizes: Tensor, target_sizes: Tensor, process: Process | None = None
) -> Batch:
    """Make each task's first `context_sizes` points its context, and the next `target_sizes` its targets."""
    context_length = int(context_sizes.max())
    target_offsets = torch.arange(int(target_sizes.max()))
    context_mask = torch.arange(context_length) < context_sizes[:, None]
    target_mask = target_offsets < target_sizes[:, None]
    rows = torch.arange(len(x))[:, None]
    columns = (context_sizes[:, None] + target_offsets).clamp(max=x.shape[1] - 1)
    context = x[:, :context_length], y[:, :context_length]
    return Batch(*context, x[rows, columns], y[rows, columns], context_mask, target_mask, process=process)


def _concatenate_rows(batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
    point_sets = [batch.get_all_points() for batch in batches]
    x = torch.cat([points.x[points.mask] for points in point_sets])
    return x, torch.cat([points.y[points.mask] for points in point_sets])
