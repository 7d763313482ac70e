"""Empirical Bayes for a table."""

from torch import Tensor

from ...models import LinearNP
from ...tables import TableTasks
from ...tables.mixed_model import MixedModelFit
from .base import Estimator, TrainingSetup


class VariationalEM(Estimator):
    """Variational EM for a `MixedEffectsBasis`, on all training series at once.

    `tables.mixed_model.variational_em` has the equations. A step is one round, by default of five, and further rounds
    stop once the evidence has converged. The seed fixes the subsample of a large table and the draws of the M-step.
    """

    name = "variational-em"
    objective_name = "variational EM on the marginal likelihood of the table"

    def __init__(self, max_series: int | None = None) -> None:
        """`max_series` limits how many series are solved together. By default only their memory does."""
        self.max_series = max_series

    def prepare(self, setup: TrainingSetup) -> None:
        super().prepare(setup)
        if not isinstance(setup.net, LinearNP) or not isinstance(setup.tasks, TableTasks):
            actual = f"{type(setup.net).__name__} and {setup.tasks.name}"
            raise ValueError(f"received a {actual}; the estimator {self.name!r} expects a LinearNP and a table")
        self.fit = MixedModelFit(setup.net, setup.tasks.panel(), setup.seed, setup.recipe.steps, self.max_series)
        self.num_steps = self.fit.num_rounds

    def get_state(self) -> list[Tensor]:
        return self.fit.get_state()

    def take_step(self, step: int) -> float:
        self.fit.run_round(step)
        self.converged = self.fit.converged
        return -float(self.fit.log_evidence) / self.fit.num_rows
