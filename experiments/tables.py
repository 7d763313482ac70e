"""The default table model on public and simulated tables, beside a GP and the seasonal naive forecast."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import pyro_np as pnp
from pyro_np.tables.schema import get_table_schema

from .records import markdown
from .reference_gp import ReferenceGP

#: For each file: the task, x and y columns.
TABLES = {
    "gapminder": ("country", "year", "lifeExp"),
    "ChickWeight": ("Chick", "Time", "weight"),
    "sleepstudy": ("Subject", "Days", "Reaction"),
    "dietox": ("Pig", "Time", "Weight"),
}
CONTEXTS = ("three rows", "first half")
SEEDS = range(3)
#: txhousing is trained on the years before each of these, and forecasts that year. Its data end in July 2015.
FORECAST_YEARS = range(2010, 2016)
#: For each simulation: its two periods, the rows of a training series, and the horizon.
TWO_SEASONS = {"hourly": ((24.0, 168.0), 24 * 42, 48), "daily": ((7.0, 365.25), 1095, 28)}
_HELD_OUT_FRACTION = 0.3
_TRAINING_WEEKS = [1, 4, 8, 12]
_NUM_SAMPLES = 1000


def parts(data: Path | None) -> dict[str, Callable[[], Any]]:
    """`data` is the directory of the tables' CSV files."""

    def read(name: str) -> pd.DataFrame:
        return pd.read_csv((data or Path()) / f"{name}.csv")

    def compare(name: str) -> list[dict[str, Any]]:
        return [row for seed in SEEDS for row in compare_with_gp(read(name), name, seed)]

    return {
        **{f"gp {name}": partial(compare, name) for name in TABLES},
        **{f"txhousing {year}": lambda year=year: forecast_housing(read("txhousing"), year) for year in FORECAST_YEARS},
        **{f"seasons {name}": partial(forecast_two_seasons, name) for name in TWO_SEASONS},
        "check dietox": lambda: score_between_visits(read("dietox")),
        "check epil": lambda: score_counts(read("epil")),
    }


def compare_with_gp(frame: pd.DataFrame, name: str, seed: int) -> list[dict[str, Any]]:
    """One row of mean scores for each of `CONTEXTS`, on held-out series."""
    task, x, y = TABLES[name]
    train, test = _split_series(frame, task, seed)
    net = _fit(train, task, x, y)
    gp = ReferenceGP([(rows[x].to_numpy(float), rows[y].to_numpy(float)) for _, rows in train.groupby(task)])
    counts_from_first = get_table_schema(net).columns.origin == "first"
    test = test[test.groupby(task)[y].transform("size") > 3]
    rng = np.random.default_rng(seed)
    results = []
    for context in CONTEXTS:
        is_target = pd.Series(False, test.index)
        log_densities = []
        gp_log_densities = []
        for _, rows in test.groupby(task):
            t = rows[x].to_numpy(float)
            values = rows[y].to_numpy(float)
            indices = np.arange(len(rows))
            is_context = indices < len(rows) // 2
            if context == "three rows":
                is_context = np.isin(indices, rng.choice(indices, 3, replace=False))
            is_target[rows.index] = ~is_context
            inputs = t - t[0] if counts_from_first else t
            prediction = net.predict(inputs[is_context], values[is_context], inputs[~is_context], extrapolate=True)
            log_densities += prediction.marginal_log_prob(values[~is_context]).tolist()
            gp_prediction = gp.predict(t, values, is_context)
            gp_log_densities += gp_prediction.log_prob(torch.from_numpy(values[~is_context])).tolist()
        coverage = _predict_targets(net, test, y, is_target).is_covered.mean()
        result = dict(table=name, context=context, ours=np.mean(log_densities), gp=np.mean(gp_log_densities))
        if context == "first half":
            result["mean_coverage"] = _compute_coverage_of_means(net, test, task, y, is_target, seed)
        results.append(result | {"coverage": coverage})
    return results


def forecast_housing(frame: pd.DataFrame, year: int) -> dict[str, float]:
    """Every city's sales in `year`, from a model that was trained on the years before it.

    The seasonal naive forecast is Gaussian about the same month a year earlier, with the root mean square of the
    city's earlier such errors.
    """
    frame = frame[frame.year <= year].sort_values(["city", "date"])
    is_future = frame.year == year
    start = time.perf_counter()
    net = _fit(frame[~is_future], "city", "date", "sales")
    seconds = time.perf_counter() - start
    naive_error = frame.groupby("city").sales.diff(12)
    naive_stddev = (naive_error.mask(is_future) ** 2).groupby(frame.city).transform("mean") ** 0.5
    is_scored = is_future & naive_error.notna() & naive_stddev.notna()
    errors = []
    log_densities = []
    levels = []
    for _, rows in frame[frame.city.isin(frame.city[is_scored])].groupby("city"):
        origin = rows.date.iloc[0] if get_table_schema(net).columns.origin == "first" else 0
        past = rows[~is_future[rows.index]].dropna(subset="sales")
        future = rows[is_scored[rows.index]]
        x_context = (past.date - origin).to_numpy()
        prediction = net.predict(x_context, past.sales.to_numpy(), (future.date - origin).to_numpy(), extrapolate=True)
        errors += (prediction.mean[:, 0].numpy(force=True) - future.sales).tolist()
        log_densities += prediction.marginal_log_prob(future.sales.to_numpy()).tolist()
        levels += prediction.cdf(future.sales.to_numpy())[:, 0].tolist()
    naive = torch.distributions.Normal(0, torch.tensor(naive_stddev[is_scored].to_numpy()))
    return {
        "rows": len(errors),
        "seconds": seconds,
        "squared_error": float(np.mean(np.square(errors))),
        "naive_squared_error": float((naive_error[is_scored] ** 2).mean()),
        "log_density": float(np.mean(log_densities)),
        "naive_log_density": naive.log_prob(torch.tensor(naive_error[is_scored].to_numpy())).mean().item(),
        "coverage": float(np.mean(np.abs(np.array(levels) - 0.5) <= 0.45)),
    }


def forecast_two_seasons(name: str) -> dict[str, Any]:
    """New series with a skewed short season, a long one, a slow random walk and noise."""
    periods, length, horizon = TWO_SEASONS[name]
    rng = np.random.default_rng(0)

    def simulate(series_count: int) -> pd.DataFrame:
        t = np.arange(float(length))
        short_season, long_season = (np.sin(2 * np.pi * t / period) for period in periods)
        seasons = rng.normal(1, 0.2, (series_count, 1)) * (2 * np.exp(short_season) + 3 * long_season)
        walks = rng.normal(0, 3, (series_count, 1)) + rng.normal(0, 0.05, seasons.shape).cumsum(1)
        y = seasons + walks + rng.normal(0, 0.5, seasons.shape)
        return pd.DataFrame({"id": np.arange(series_count).repeat(length), "t": np.resize(t, y.size), "y": y.ravel()})

    train = simulate(5)
    test = simulate(4)
    result = {}
    for label, season in [("auto", "auto"), ("given", list(periods))]:
        net = _fit(train, "id", "t", "y", season=season)
        predictions = _predict_targets(net, test, "y", test.t >= length - horizon)
        result[label] = {"rmse": _compute_rms(predictions.error), "coverage": predictions.is_covered.mean()}
        result[label]["season"] = get_table_schema(net).season
    return result


def score_between_visits(frame: pd.DataFrame) -> dict[str, float]:
    entry_day = np.random.default_rng(0).integers(0, 365, frame.Pig.nunique())[frame.Pig.factorize()[0]]
    frame = frame.assign(Date=pd.Timestamp("2024-01-01") + pd.to_timedelta(entry_day + 7 * frame.Time, "D"))
    tables = []
    for seed in SEEDS:
        train, test = _split_series(frame, "Pig", seed)
        net = _fit(train[train.Time.isin(_TRAINING_WEEKS)], "Pig", "Date", "Weight")
        tables.append(_predict_targets(net, test, "Weight", ~test.Time.isin(_TRAINING_WEEKS)))
    predictions = pd.concat(tables)
    label = "dietox between four visits, with dates and staggered entry"
    return {f"{label}: RMSE": _compute_rms(predictions.error), f"{label}: coverage": predictions.is_covered.mean()}


def score_counts(frame: pd.DataFrame) -> dict[str, float]:
    tables = []
    for seed in SEEDS:
        train, test = _split_series(frame, "subject", seed)
        net = _fit(train, "subject", "period", "y", covariates=["trt", "base", "age"])
        tables.append(_predict_targets(net, test, "y", test.period > 2))
    predictions = pd.concat(tables)
    return {"epil: coverage": predictions.is_covered.mean(), "epil: lowest end of an interval": predictions.y_q05.min()}


def table(results: dict[str, Any]) -> str:
    """The Markdown tables of the parts that have been measured."""

    def select_parts(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in results.items() if name.startswith(prefix)}

    season_rows = [
        [name, f"{part['auto']['rmse']:.3f}", f"{part['given']['rmse']:.3f}", f"{part['auto']['coverage']:.2f}"]
        for name, part in select_parts("seasons ").items()
    ]
    seasons = markdown(["Series", "RMSE, periods detected", "RMSE, periods given", "90% coverage"], season_rows)
    checks = [markdown(list(part), [[f"{v:.3g}" for v in part.values()]]) for part in select_parts("check ").values()]
    comparison = _format_comparison(pd.DataFrame([*rows for rows in select_parts("gp ").values()]))
    forecasts = _format_forecasts(pd.DataFrame(select_parts("txhousing ")).T)
    return "\n\n".join([comparison, forecasts, seasons, *checks])


def _format_comparison(rows: pd.DataFrame) -> str:
    rows = rows.assign(gain=rows.ours - rows.gp)
    lines = []
    for names, part in [*rows.groupby(["table", "context"], sort=False), (("all", ""), rows)]:
        scores = [
            f"{part.ours.mean():.3f}",
            f"{part.gp.mean():.3f}",
            f"{part.gain.mean():+.3f} ± {part.gain.sem():.3f}",
        ]
        mean_coverage = f"{part.mean_coverage.mean():.2f}" if part.mean_coverage.notna().any() else ""
        lines.append([*names, *scores, f"{part.coverage.mean():.2f}", mean_coverage])
    header = ["Table", "Context", "`LinearNP`", "Reference GP", "Gain"]
    return markdown([*header, "90% coverage of rows", "90% coverage of a series' mean"], lines)


def _format_forecasts(years: pd.DataFrame) -> str:
    pooled = years.mul(years.rows, axis=0).sum() / years.rows.sum()
    lines = []
    for label, scores in [*years.iterrows(), ("all", pooled)]:
        errors = [f"{scores[name] ** 0.5:.1f}" for name in ("squared_error", "naive_squared_error")]
        others = [f"{scores[name]:.2f}" for name in ("log_density", "naive_log_density", "coverage")]
        lines.append([label, *errors, *others, f"{scores.seconds:.0f}"])
    header = ["Year", "RMSE", "RMSE, seasonal naive", "Log density", "Log density, seasonal naive"]
    header += ["90% coverage", "Training, s"]
    return markdown(header, lines)


def _split_series(frame: pd.DataFrame, task: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    names = np.random.default_rng(seed).permutation(frame[task].unique().tolist())
    is_held_out = frame[task].isin(names[: round(_HELD_OUT_FRACTION * len(names))])
    return frame[~is_held_out], frame[is_held_out]


def _fit(frame: pd.DataFrame, task: str, x: str, y: str, **options: Any) -> pnp.NeuralProcess:
    tasks = pnp.data.TableTasks(frame, task, x, y, **options)
    net = pnp.recipe(data=tasks).build_network(tasks)
    pnp.fit(net, tasks, progress=False)
    return net


def _predict_targets(net: pnp.NeuralProcess, test: pd.DataFrame, y: str, is_target: pd.Series) -> pd.DataFrame:
    predictions = pnp.predict_table(net, test.assign(**{y: test[y].mask(is_target)}))
    predictions["error"] = predictions[f"{y}_mean"] - test[y]
    predictions["is_covered"] = test[y].between(predictions[f"{y}_q05"], predictions[f"{y}_q95"])
    return predictions[is_target & test[y].notna()]


def _compute_coverage_of_means(
    net: pnp.NeuralProcess, test: pd.DataFrame, task: str, y: str, is_target: pd.Series, seed: int
) -> float:
    """How often a series' mean over its targets lies in the 90% interval of its samples' means."""
    samples = pnp.sample_table(net, test.assign(**{y: test[y].mask(is_target)}), _NUM_SAMPLES, seed=seed)
    sampled_means = samples[np.tile(is_target, _NUM_SAMPLES)].groupby([task, "draw"])[y].mean().groupby(task)
    actual_means = test[is_target].groupby(task)[y].mean()
    return float(actual_means.between(sampled_means.quantile(0.05), sampled_means.quantile(0.95)).mean())


def _compute_rms(errors: pd.Series) -> float:
    return float((errors**2).mean() ** 0.5)
