"""Training and evaluation tasks from a table."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import pandas as pd

from ..batch import Batch
from ..checks import check_choice
from ..likelihoods import OUTCOMES
from ..ranges import Ranges, compute_bounds
from ..seeding import use_cpu
from ..source import SPLITS, EvaluationPlan, Network, TaskSource
from . import selection, validation
from .augmentation import Augmentation
from .baselines import Baselines
from .fingerprints import compute_fingerprints, decode_fingerprints, encode_fingerprints
from .mixed_model import Panel
from .sampling import MAX_POINTS, sample_context_and_targets, split_series
from .schema import Outcome, Season, TableSchema, list_outcomes, list_periods
from .table import Columns, Table, TableSource, pad_indices, to_list
from .training_range import find_gaps

#: Up to this many series, the default network is fitted to all of them, and cross-validated.
MAX_CROSS_VALIDATED_SERIES = 200
_DEFAULT_TEST_FRACTION = 0.1
_MIN_SERIES = 3
#: `evaluate` draws about this many tasks in all, within these bounds for each series.
_EVALUATION_TASKS = 400
_TASKS_PER_SERIES = (8, 32)


class TableTasks(TaskSource):
    """Related series in long form: a DataFrame or a file, with one row for each measurement.

    Each sampled task hides random rows of a series (gap filling) or its end along the first x (forecasting).

    Args:
        task: the column, or columns, that name a series.
        x: the inputs: numbers, dates or times. The first is time.
        y: the outputs.
        covariates: numbers, booleans or categories, which may change along a series.
        outcome: "real", "positive", "zero-inflated", "count", "binary", "share" or "bounded". A list, or a dict by
            column, gives each y its own. "auto" selects each y's by the evidence.
        origin: time is "shared" between series, or counts from each one's "first" row. "auto" selects by the evidence.
        season: the period of a season in the first x's units (days for dates), a list of them, None, or "auto".
        validation, test: the fractions of whole series that are held out, a tenth by default. Unless `test` is given,
            `LinearNP` trains on all series of a small table, and `evaluate` cross-validates it.
        blend: for the other networks, train also on blends of series, and with few series on added noise.
        decimal, day_first: the decimal mark, and whether 01/02/2024 is in February, where the text is ambiguous.

    >>> frame = pandas.DataFrame({"id": [1, 1, 2, 2, 3, 3], "day": [0, 7] * 3, "kg": [20, 25, 22, 29, 21, 24]})
    >>> pnp.data.TableTasks(frame, task="id", x="day", y="kg").origin
    'shared'
    """

    family = "table"
    options: dict[str, Any]
    #: The encoded fingerprints of the series in a network's earlier tables.
    earlier_fingerprints = ""

    def __init__(
        self,
        table: TableSource,
        task: str | Sequence[str],
        x: str | Sequence[str],
        y: str | Sequence[str],
        *,
        covariates: str | Sequence[str] = (),
        outcome: Outcome | Mapping[str, str] = "auto",
        origin: str = "auto",
        season: Season | str = "auto",
        validation: float = 0.1,
        test: float | None = None,
        blend: bool = True,
        decimal: str | None = None,
        day_first: bool | None = None,
    ) -> None:
        test_fraction = _DEFAULT_TEST_FRACTION if test is None else test
        if not (validation > 0 and test_fraction >= 0 and validation + test_fraction < 1):
            raise ValueError(f"validation is {validation} and test {test}; expected fractions that sum to less than 1")
        check_choice("origin", origin, ("auto", "shared", "first"))
        self.requested_periods = _check_season(season)
        task_columns = to_list(task)
        task = task_columns[0] if len(task_columns) == 1 else task_columns
        columns = Columns(task, to_list(x), to_list(y), covariates=dict.fromkeys(to_list(covariates)))
        self._load_table(table, columns, decimal, day_first)
        self.requested_outcomes = self._check_outcome(outcome)
        self.blend = blend
        self.splits = split_series(self.table, validation, test_fraction)
        self.is_cross_validated = test is None and len(self.all_series) <= MAX_CROSS_VALIDATED_SERIES
        self.table.set_origin(self._select_origin() if origin == "auto" else origin)

    @classmethod
    def unseen_by(
        cls, schema: TableSchema, table: TableSource, decimal: str | None = None, day_first: bool | None = None
    ) -> TableTasks:
        """Test tasks for a network with this `schema`: the series that it has not been trained on."""
        tasks = cls.__new__(cls)
        tasks._load_table(table, schema.columns, decimal, day_first)
        tasks.blend = tasks.is_cross_validated = False
        tasks.splits = split_series(tasks.table, _DEFAULT_TEST_FRACTION, _DEFAULT_TEST_FRACTION)
        series = tasks.all_series
        is_seen = tasks.find_seen(schema)
        return tasks.with_choices(schema).with_splits(
            train=series[is_seen], validation=series[:0], test=series[~is_seen]
        )

    def with_splits(self, **splits: np.ndarray) -> TableTasks:
        """The same table and choices, with other series in these splits."""
        tasks = copy.copy(self)
        tasks.splits = self.splits | splits
        for name in ("_augmentation", "_baselines"):
            vars(tasks).pop(name, None)
        return tasks

    def with_choices(self, schema: TableSchema) -> TableTasks:
        """The same table, with the outcome and season of a trained network."""
        tasks = self.with_splits()
        tasks.requested_outcomes = tasks.outcomes = list_outcomes(schema.outcome, len(self.outputs))
        tasks.requested_periods = tasks.periods = list_periods(schema.season)
        return tasks

    def find_seen(self, schema: TableSchema) -> np.ndarray:
        """Which of `all_series` a network with this `schema` has been trained on."""
        return np.isin(compute_fingerprints(self.table, self.all_series), decode_fingerprints(schema.seen))

    def _load_table(self, table: TableSource, columns: Columns, decimal: str | None, day_first: bool | None) -> None:
        self.table = Table(table, columns, decimal, day_first)
        self.outputs = list(columns.y)
        self.options = {"decimal": decimal, "day_first": day_first}
        self.path = Path(table).resolve() if isinstance(table, str | Path) else None
        fewest, most = _TASKS_PER_SERIES
        self.test_batch_size = min(max(_EVALUATION_TASKS // len(self.table.ids), fewest), most)

    def _check_outcome(self, outcome: Outcome | Mapping[str, str]) -> list[str]:
        if isinstance(outcome, Mapping):
            for name in outcome:
                check_choice("output", name, self.outputs)
            outcome = [outcome.get(name, "auto") for name in self.outputs]
        outcomes = list_outcomes(outcome, len(self.outputs))
        for name, requested, values in zip(self.outputs, outcomes, self.table.y.T, strict=True):
            allowed = ["auto", *selection.list_allowed_outcomes(values)]
            if check_choice("outcome", requested, ("auto", *OUTCOMES)) not in allowed:
                raise ValueError(f"the values of {name!r} cannot be {requested!r}; expected an outcome among {allowed}")
        return outcomes

    # The options, with "auto" resolved

    @property
    def origin(self) -> str:
        return self.table.columns.origin

    @property
    def outcome(self) -> Outcome:
        """One name if all outputs have the same, and else a list."""
        return _collapse_outcomes(self.outcomes)

    @property
    def season(self) -> Season:
        """None, one period, or a list of several."""
        return _collapse_periods(self.periods)

    @cached_property
    def outcomes(self) -> list[str]:
        if "auto" not in self.requested_outcomes:
            return self.requested_outcomes
        panel = self._make_selection_panel()._replace(periods=self.periods)
        return [
            selection.select_outcome(panel, output) if requested == "auto" else requested
            for output, requested in enumerate(self.requested_outcomes)
        ]

    @cached_property
    def periods(self) -> list[float]:
        if self.requested_periods is None:
            return selection.select_periods(self._make_selection_panel())
        return self.requested_periods

    def panel(self) -> Panel:
        """The training rows, for a network that is fitted to all of them at once."""
        return self._make_panel(self._get_series("train"))._replace(outcome=self.outcome, periods=self.periods)

    def _make_panel(self, series: np.ndarray) -> Panel:
        table = self.table
        rows = table.get_observed_rows(series)
        for name, values in zip(self.outputs, table.y[rows].T, strict=True):
            if np.isnan(values).all():
                raise ValueError(f"column {name!r} is empty in every training series; expected some values")
        x, y, series_index = (torch.from_numpy(values[rows]) for values in (table.inputs, table.y, table.series_index))
        return Panel(x, y, series_index)

    def _make_selection_panel(self) -> Panel:
        return self._make_panel(self.all_series if self.is_cross_validated else self._seen_series)

    def _select_origin(self) -> str:
        first_times = self.table.x[self.table.row_offsets[:-1], 0]
        if not np.ptp(first_times) or len(self.all_series) < _MIN_SERIES:
            return "shared"
        panels = {}
        for origin in ("shared", "first"):
            self.table.set_origin(origin)
            panels[origin] = self._make_selection_panel()
        return selection.select_panel(panels)

    # As a source

    @property
    def name(self) -> str:
        return "a DataFrame" if self.path is None else self.path.name

    @property
    def all_series(self) -> np.ndarray:
        return pd.unique(np.concatenate([self.splits[split] for split in SPLITS[::-1]]))

    def ids(self, split: str) -> list[str]:
        """The names of the series in a split."""
        return list(self.table.ids[self.splits[check_choice("split", split, SPLITS)]])

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> Batch:
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        return self._sample_tasks(rng.choice(self._get_series(split), num_tasks), rng, split == "train" and self.blend)

    def iterate_evaluation_batches(self, num_batches: int, batch_size: int, split: str, seed: int) -> Iterator[Batch]:
        """A batch for each series, since only different series are independent."""
        for series in self._get_series(split)[:num_batches]:
            yield self._sample_tasks(np.full(batch_size, series), np.random.default_rng([abs(seed), series]), False)

    def get_training_rows(self) -> tuple[Tensor, Tensor]:
        panel = self._make_panel(self._get_series("train"))
        return panel.x, panel.y

    def get_ranges(self) -> Ranges:
        x, y = (compute_bounds(values.numpy()).tolist() for values in self.get_training_rows())
        return Ranges(x, y, [0, MAX_POINTS])

    def get_network_options(self, model: str) -> dict[str, Any]:
        outcomes = set(self.requested_outcomes)
        if model == "linear-np" or outcomes <= {"auto", "real"}:  # A mixed model builds its own likelihood.
            return {}
        if len(outcomes) > 1:
            raise ValueError(f"outcome is {self.requested_outcomes}; the model {model!r} expects one for all outputs")
        return {"likelihood": OUTCOMES[outcomes.pop()]}

    def prepare_for_training(self, net: Network) -> TableTasks:
        tasks = self.with_splits()
        tasks.blend = self.blend and net.likelihood.additive
        tasks.earlier_fingerprints = net.schema.seen if isinstance(net.schema, TableSchema) else ""
        return tasks

    def prepare_for_mixed_model(self) -> TableTasks:
        """Without augmentation or a validation split of its own, and with the options on "auto" resolved."""
        trains_on_all = self.is_cross_validated and len(self._get_series("train"))
        outcomes = self.outcomes  # Resolved before the copy, so that both have them.
        tasks = self.with_splits(train=self.all_series if trains_on_all else self._seen_series)
        tasks.blend = False
        tasks.requested_outcomes = outcomes
        tasks.requested_periods = self.periods
        return tasks

    def plan_evaluation[T: Network](self, net: T, split: str) -> EvaluationPlan[T]:
        return validation.plan_evaluation(self, net, split)

    def predict_baselines(self, batch: Batch) -> dict[str, Tensor]:
        x_scale, baselines = self._baselines
        x_context, y_context, context_mask = (values.numpy() for values in batch.context)
        x_context = x_context[..., : len(x_scale)] / x_scale
        x_target = batch.x_target.numpy()[..., : len(x_scale)] / x_scale
        predictions = [
            [baseline.predict(x[mask], y[mask, output], targets) for output, baseline in enumerate(baselines)]
            for x, y, mask, targets in zip(x_context, y_context, context_mask, x_target, strict=True)
        ]
        names = [name for name in predictions[0][0] if all(name in output for output in predictions[0])]
        return {
            name: torch.tensor(np.array([[output[name] for output in task] for task in predictions])).mT
            for name in names
        }

    def get_schema(self) -> TableSchema:
        fingerprints = compute_fingerprints(self.table, self._seen_series)
        earlier = np.setdiff1d(decode_fingerprints(self.earlier_fingerprints), fingerprints)
        return TableSchema(
            columns=self.table.columns,
            read_options=self.options,
            outcome=_collapse_outcomes(["real" if name == "auto" else name for name in self.requested_outcomes]),
            season=_collapse_periods(self.requested_periods or []),
            x_gaps=find_gaps(self.get_training_rows()[0].numpy()),
            seen=encode_fingerprints(np.concatenate([fingerprints, earlier])),
        )

    def get_identity(self) -> dict[str, Any]:
        """Checkpoints hold this, so its form does not change."""
        table = self.table
        columns = table.columns
        column_fields: list[object] = [columns.task, columns.x, columns.y, columns.x_types]
        if columns.covariates or columns.origin != "shared":
            column_fields += [dict(columns.covariates), columns.origin]
        content = np.hstack([table.inputs, table.y]).tobytes() + self._seen_series.tobytes()
        checksum = hashlib.sha256(content).hexdigest()[:16]
        identity = {"columns": column_fields, "checksum": checksum, "blend": self.blend, "options": self.options}
        if set(self.requested_outcomes) != {"auto"}:
            identity["outcome"] = _collapse_outcomes(self.requested_outcomes)
        if self.requested_periods is not None:
            identity["season"] = _collapse_periods(self.requested_periods)
        return identity

    def _get_series(self, split: str) -> np.ndarray:
        if not len(self.splits[split]):
            count = sum(map(len, self.splits.values()))
            raise ValueError(
                f"{self.name} has {count} series with values in column {self.table.columns.task!r}, and none is left "
                f"for the {split} split; expected 3 or more to train, and to score, some that were not trained on"
            )
        return self.splits[split]

    @use_cpu()
    def _sample_tasks(self, series: np.ndarray, rng: np.random.Generator, blend: bool) -> Batch:
        contexts, targets = zip(*(sample_context_and_targets(self.table, index, rng) for index in series), strict=True)
        batch = self.table.make_batch(contexts, targets)
        if not blend:
            return batch
        rows, mask = (np.hstack(pair) for pair in zip(pad_indices(contexts), pad_indices(targets), strict=True))
        y = self._augmentation.blend_series(rows, mask, rng) + self._augmentation.sample_noise(series, rows, rng)
        y_context, y_target = np.split(y, [batch.x_context.shape[1]], axis=1)
        return Batch(batch.x_context, y_context, batch.x_target, y_target, batch.context_mask, batch.target_mask)

    @property
    def _seen_series(self) -> np.ndarray:
        return pd.unique(np.concatenate([self.splits["train"], self.splits["validation"]]))

    @cached_property
    def _augmentation(self) -> Augmentation:
        return Augmentation(self.table, self.splits["train"])

    @cached_property
    def _baselines(self) -> tuple[np.ndarray, list[Baselines]]:
        """The scale of x, and the baselines of each output on x divided by it."""
        rows = self.table.get_observed_rows(self._seen_series)
        x = self.table.inputs[:, : self.table.x.shape[1]]
        x_scale = np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)
        periods = [period / x_scale[0] for period in self.requested_periods or []]
        return x_scale, [Baselines(x[rows] / x_scale, values, periods) for values in self.table.y[rows].T]


def _check_season(season: Season | str) -> list[float] | None:
    """The periods, or None for "auto"."""
    if isinstance(season, str) and season == "auto":
        return None
    periods: list[Any] = [season] if isinstance(season, str) else list_periods(season)
    if not all(isinstance(period, Real) and 0 < float(period) < np.inf for period in periods):
        raise ValueError(f"season is {season!r}; expected 'auto', None, a positive period or a list of them")
    return list(map(float, periods))


def _collapse_outcomes(outcomes: Sequence[str]) -> Outcome:
    return outcomes[0] if len(set(outcomes)) == 1 else list(outcomes)


def _collapse_periods(periods: Sequence[float]) -> Season:
    return list(periods) if len(periods) > 1 else next(iter(periods), None)
