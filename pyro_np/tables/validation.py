"""How a network is scored on a table: on series, and on time points, that it was not trained on."""

import copy
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..likelihoods import Normal
from ..models import LinearNP
from ..source import EvaluationFold, EvaluationPlan, Network
from .mixed_model import Panel, fit_mixed_model, is_mixed_model
from .schema import TableSchema
from .selection import MIN_SCALE
from .table import Columns
lazy from .tasks import TableTasks

_NUM_FOLDS = 5
#: The training times are cut into at most this many bins, of which every third is left out.
_MAX_TIME_BINS = 12
_LEFT_OUT_STRIDE = 3
#: The most series, and rows of each, that are scored in those bins.
_MAX_SCORED_SERIES = 64
_MAX_SCORED_ROWS = 400
_COVERAGE_LEVEL = 0.9
#: A baseline model keeps these outcomes, so that its scores are probabilities wherever the network's are.
_OUTCOMES_WITH_MASSES = ("count", "binary", "zero-inflated")


def plan_evaluation[T: Network](tasks: TableTasks, net: T, split: str) -> EvaluationPlan[T]:
    """Score the series that `net` has not seen. A mixed model that has seen all of them is cross-validated."""
    schema = net.schema
    if not isinstance(schema, TableSchema):
        return EvaluationPlan([EvaluationFold(net, tasks)])
    if _get_encoding(schema.columns) != _get_encoding(tasks.table.columns):
        tasks = tasks.unseen_by(schema, tasks.table.frame, **tasks.options)
    series = tasks.all_series
    is_seen = tasks.find_seen(schema)
    unseen = series[~is_seen]
    if split == "test" or is_mixed_model(net):
        held_out = tasks.splits["test"][np.isin(tasks.splits["test"], unseen)]
        tasks = tasks.with_splits(**{split: held_out if len(held_out) else unseen})
    tasks = tasks.with_splits(train=np.sort(series[is_seen])).with_choices(schema)
    if not is_mixed_model(net):
        return EvaluationPlan([_make_fold(net, tasks)])

    assert isinstance(net, LinearNP)
    notes = [_describe_choices(tasks, net)]
    measures = _score_left_out_times(tasks, net)
    if len(unseen):
        return EvaluationPlan([_make_fold(net, tasks)], notes, measures)
    folds: list[EvaluationFold[T]] = []
    for index in range(min(_NUM_FOLDS, len(series))):
        held_out = series[index::_NUM_FOLDS]
        splits = {"train": np.setdiff1d(series, held_out), "validation": held_out[:0], split: held_out}
        fold_tasks = tasks.with_splits(**splits)
        folds.append(_make_fold(_refit(net, fold_tasks.panel()), fold_tasks))
    notes.append(
        f"The model has seen all {len(series)} series, so these scores cross-validate it in {len(folds)} folds."
    )
    return EvaluationPlan(folds, notes, measures, cross_validated=len(folds) > 1)


def _get_encoding(columns: Columns) -> tuple[object, ...]:
    """What decides the inputs that a table gives a network."""
    return dict(columns.covariates), columns.origin, columns.x_types, columns.time_zones


def _describe_choices(tasks: TableTasks, net: LinearNP) -> str:
    outcome = f"The outcome is {tasks.outcome!r}"
    if net.config["likelihood"] not in ("normal", Normal):
        outcome = f"The likelihood is {type(net.likelihood).__name__}"
    origin = "counts from each series' first row" if tasks.origin == "first" else "is shared between series"
    season = " and ".join(f"a season of {period:.4g}" for period in tasks.periods) or "no season"
    return f"{outcome}. {tasks.table.columns.x[0]} {origin} (origin '{tasks.origin}'), with {season}."


def _refit[T: LinearNP](net: T, panel: Panel) -> T:
    refitted = copy.deepcopy(net)
    fit_mixed_model(refitted, panel)
    return refitted


def _make_fold[T: Network](net: T, tasks: TableTasks) -> EvaluationFold[T]:
    """With two restricted forms of the basis as baseline models, if there are series to fit them to."""
    training_y = tasks.table.y[tasks.table.get_observed_rows(tasks.splits["train"])]
    if len(tasks.splits["train"]) < 2 or np.isnan(training_y).all(0).any():
        return EvaluationFold(net, tasks)
    outcomes = [outcome if outcome in _OUTCOMES_WITH_MASSES else "real" for outcome in tasks.outcomes]
    panel = tasks.panel()._replace(outcome=outcomes)
    template = LinearNP(panel.x.shape[1], panel.y.shape[1], nodes=1, min_scale=MIN_SCALE)
    baseline_models = {form: cast("T", _refit(template, panel._replace(form=form))) for form in ("mixed model", "GP")}
    return EvaluationFold(net, tasks, baseline_models)


def _score_left_out_times(tasks: TableTasks, net: LinearNP) -> Iterator[tuple[str, Tensor]]:
    """Fit again without some time points of every series, and score each series there given its other rows."""
    if len(tasks.splits["train"]) < 2:
        return
    panel = tasks.panel()
    times, time_rank = panel.x[:, 0].unique(return_inverse=True)
    bin_count = min(len(times), _MAX_TIME_BINS)
    time_bin = time_rank * bin_count // len(times)
    is_interior = (time_bin > 0) & (time_bin < bin_count - 1)
    is_left_out = is_interior & (time_bin % _LEFT_OUT_STRIDE == min(_LEFT_OUT_STRIDE - 1, bin_count - 2))
    if not is_left_out.any():
        return
    refitted = _refit(net, panel.select_rows(~is_left_out))
    for series in panel.series_index[is_left_out].unique()[:_MAX_SCORED_SERIES]:
        context = panel.select_rows((panel.series_index == series) & ~is_left_out)
        targets = panel.select_rows((panel.series_index == series) & is_left_out)
        stride = 1 + len(targets.x) // _MAX_SCORED_ROWS
        y = targets.y[::stride].to(net.device)
        is_observed = ~y.isnan()
        prediction = refitted.predict(context.x, context.y, targets.x[::stride].to(net.device), extrapolate=True)
        pit = prediction.cdf(y.nan_to_num())
        if refitted.likelihood.support.is_discrete:  # The randomized probability integral transform.
            pit = pit.lerp(prediction.cdf(y.nan_to_num() - 1), torch.rand_like(pit))
        yield "marginal/visits_left_out", prediction.marginal_log_prob(y)
        yield "rmse_visits_left_out", (prediction.mean - y)[is_observed].square().mean().sqrt()
        yield "coverage_visits_left_out", (pit[is_observed] - 0.5).abs() <= _COVERAGE_LEVEL / 2
