"""The contract of an estimator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyro.infer import ELBO
from torch import Tensor

from ...batch import Batch
from ...models import NeuralProcess
from ...ranges import Ranges
from ...seeding import derive_seed
from ...source import TaskSource
from ..distributed import get_rank_and_world_size
from ..recipes import Recipe

#: Reads a step's loss from the device, when the loop records it.
type DeferredLoss = Callable[[], float | None]


@dataclass(frozen=True)
class TrainingSetup:
    """The arguments of one `fit`, with its defaults filled in."""

    net: NeuralProcess
    tasks: TaskSource
    recipe: Recipe
    objective: ELBO
    guide: Callable | None
    seed: int
    m_steps: int
    train_model: bool
    #: The steps that the network had taken before this run.
    earlier_steps: int
    validation_batches: Sequence[Batch]


class Estimator:
    """Trains a network in steps. `fit` seeds, times, validates, reports and checkpoints them.

    A subclass sets `name` and defines `take_step`. A run can be resumed if `get_state` returns every tensor, other
    than the network's own, that one step leaves for the next.
    """

    name: str
    #: What it maximizes, if that is not `fit`'s `objective`.
    objective_name: str | None = None
    #: Set by `prepare`.
    setup: TrainingSetup
    num_steps: int
    #: A step may set this to end the run early.
    converged = False

    def describe(self) -> str:
        """What `provenance` records, and what must be the same for a run to be resumed."""
        return self.name

    def prepare(self, setup: TrainingSetup) -> None:
        """Called once, after the network has its scaling and parts. An override calls this, and may set `num_steps`."""
        self.setup = setup
        self.num_steps = setup.recipe.steps or 1
        self.converged = False

    def take_step(self, step: int) -> float | DeferredLoss | None:
        """Run the step with this index. Returns its loss per point, or None if it was skipped as not finite.

        On a GPU it may return a function that reads that result later, so that the step need not synchronize.
        """
        raise NotImplementedError

    def draw_batch(self, step: int) -> Batch:
        """This process's training batch for `step`. The network's `ranges` are widened to include it."""
        setup = self.setup
        rank, _ = get_rank_and_world_size()
        seed = derive_seed(setup.seed, rank) if rank else setup.seed
        batch = next(setup.tasks.batches(setup.recipe.batch_size, "train", seed, setup.earlier_steps + step))
        if setup.train_model:
            # The validation tasks show ranges that a short run would miss.
            batches = [batch, *setup.validation_batches] if step == 0 else [batch]
            setup.net.ranges = Ranges.from_batches(batches, setup.net.ranges)
        return batch

    def get_parameters(self) -> list[Tensor]:
        """What is trained. Early stopping restores their best values."""
        return [parameter for parameter in self.setup.net.parameters() if parameter.requires_grad]

    def get_state(self) -> list[Tensor]:
        """The tensors that a checkpoint stores, and that resuming overwrites in place."""
        return []
