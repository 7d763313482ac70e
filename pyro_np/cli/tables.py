"""The commands that fill in a table."""

from pathlib import Path
from typing import Literal

lazy import pandas as pd

from .. import plot, storage
from ..tables import predict_table, sample_table, write_table
from ..tables.predictions import RANGE_FLAG_COLUMN
from .common import create_figure, given, save_figure


def predict(
    directory: Path,
    table: Path,
    /,
    out: Path,
    level: float = 0.9,
    grid: tuple[str, ...] | None = None,
    picture: Path | None = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Predict every row of a table. Rows that have a y are the context of their task.

    Args:
        directory: The directory of a model that was trained on a table.
        table: A file with the same columns.
        out: The file to write: .csv, .csv.gz, .xlsx or .parquet.
        level: The mass of the intervals.
        grid: Further x for each series, or one number: how many to spread over the training range.
        picture: Also draw the population, and the first 12 tasks with samples, into this image file.
        decimal: As in train.
        day_first: As in train.
        overwrite: Replace those files if they exist.
    """
    _check_outputs(directory, table, overwrite, out, picture)
    net = storage.load(directory)
    parse_options = given(decimal=decimal, day_first=day_first)
    frame = predict_table(net, table, level, _parse_grid(grid), **parse_options)
    if picture is not None:
        figure = create_figure(11, 10.5)
        top, bottom = figure.subfigures(2, height_ratios=(1, 2), squeeze=False)[:, 0]
        plot.population(net, frame, top.subplots(), **parse_options)
        plot.series(net, frame, bottom, **parse_options)
        save_figure(figure, picture)
    _write_and_report(frame, out)


def sample(
    directory: Path,
    table: Path,
    /,
    out: Path,
    draws: int = 100,
    noise_free: bool = False,
    grid: tuple[str, ...] | None = None,
    seed: int = 0,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Draw whole curves: a table's rows several times, with drawn values where y is empty.

    Args:
        directory: The directory of a model that was trained on a table.
        table: A file with the same columns.
        out: The file to write.
        draws: Curves for each series.
        noise_free: Leave out the noise of measurement.
        grid: As in predict.
        seed: Fixes the draws.
        decimal: As in train.
        day_first: As in train.
        overwrite: Replace the file if it exists.
    """
    _check_outputs(directory, table, overwrite, out)
    net = storage.load(directory)
    parse_options = given(decimal=decimal, day_first=day_first)
    frame = sample_table(net, table, draws, not noise_free, grid=_parse_grid(grid), seed=seed, **parse_options)
    _write_and_report(frame, out)


def _check_outputs(directory: Path, table: Path, overwrite: bool, *outputs: Path | None) -> None:
    files = [path.resolve() for path in outputs if path is not None]
    input_files = [table, *(file for file in directory.glob("*") if storage.is_model_file(file))]
    if len(set(files)) < len(files) or any(file in files for file in map(Path.resolve, input_files)):
        raise ValueError("an output would replace the table, the model or the other output; expected a new file")
    for file in files:
        if file.is_dir() or (file.exists() and not overwrite):
            raise ValueError(f"{file} exists already; expected a new file, or --overwrite to replace one")


def _parse_grid(values: tuple[str, ...] | None) -> int | tuple[str, ...] | None:
    """One whole number is a count, and anything else is values of x."""
    if values and len(values) == 1 and values[0].isdigit():
        return int(values[0])
    return values or None


def _write_and_report(frame: pd.DataFrame, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    write_table(frame, out)
    print(f"Wrote {len(frame)} rows to {out}")
    flagged_count = frame[RANGE_FLAG_COLUMN].sum()
    if flagged_count:
        print(f"{flagged_count} of them lie outside the training range: see the column {RANGE_FLAG_COLUMN}")
