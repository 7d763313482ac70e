"""A network's predictions on a few test tasks, stored in a result file so that figures need no network."""

import base64
import io
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

import pyro_np as pnp

from .records import Result
from .sources import Source

#: Examples are the tasks with the most points among this many.
_NUM_CANDIDATE_TASKS = 16
_CURVE_RESOLUTION = 200
#: The rows of `plot.completions` besides the samples: original, context, mean and standard deviation.
_NUM_FIXED_ROWS = 4
_PUBLIC_DATA_ROWS = ("original", "context")
#: Bins of width 0.025, centered on -0.5, -0.475, ..., 1.5.
_HISTOGRAM_EDGES = torch.linspace(-0.5125, 1.5125, 82)


@dataclass(frozen=True)
class Example:
    """One task for each context size in `contexts`. A size of None keeps the source's own context."""

    contexts: tuple[int | None, ...]
    source: Source | None = None
    samples: int = 0
    #: Whether to add the predictive histogram of one pixel of the first image.
    histogram: bool = False

    def record_predictions(self, net: pnp.NeuralProcess, tasks: pnp.data.TaskSource) -> dict[str, Any]:
        batch = tasks.batch(_NUM_CANDIDATE_TASKS)
        point_counts = batch.get_all_points().mask.sum(1)
        task_indices = point_counts.argsort(descending=True, stable=True).tolist()
        selected = [
            batch[index] if num_context is None else resplit_task(batch[index], num_context)
            for index, num_context in zip(task_indices, self.contexts, strict=False)
        ]
        if batch.x_dim == 1:
            return {"curves": [_record_curve(net, task, self.samples) for task in selected]}
        record = _record_completions(net, selected, self.samples)
        if self.histogram:
            record |= _record_histogram(net, selected[0])
        return record


def resplit_task(task: pnp.Batch, num_context: int) -> pnp.Batch:
    """Return the single `task` with its first `num_context` points as the context and the rest as targets."""
    points = task.get_all_points()
    x = points.x[points.mask][None]
    y = points.y[points.mask][None]
    return pnp.Batch(
        x[:, :num_context], y[:, :num_context], x[:, num_context:], y[:, num_context:], process=task.process
    )


def remove_public_data(result: Result) -> Result:
    """Return `result` without the values that its examples copy from a public data set, which we cannot license."""

    def strip_example(name: str, example: dict[str, Any]) -> dict[str, Any]:
        if "png" in example:
            keep = [label not in _PUBLIC_DATA_ROWS for label in example["rows"]]
            image_rows = np.vsplit(decode_png(example["png"]), len(keep))
            pixels = np.vstack(list(compress(image_rows, keep)))
            return example | {"png": _encode_png(pixels), "rows": list(compress(example["rows"], keep))}
        source = result["settings"]["examples"][name]["source"]
        if source and source["name"] == "hare-lynx":
            return {"curves": [curve | {"context": [], "held_out": []} for curve in example["curves"]]}
        return example

    return result | {"examples": {name: strip_example(name, example) for name, example in result["examples"].items()}}


def decode_png(base64_text: str) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(base64_text))))


def _encode_png(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def _record_curve(net: pnp.NeuralProcess, task: pnp.Batch, num_samples: int) -> dict[str, Any]:
    """Values are `[outputs, points]`, and x is evenly spaced over "range"."""
    x_context = task.x_context[task.context_mask]
    y_context = task.y_context[task.context_mask]
    x_target = task.x_target[task.target_mask]
    y_target = task.targets.y[task.target_mask]
    x_min, x_max = torch.cat([x_context, x_target]).aminmax()
    x = torch.linspace(x_min.item(), x_max.item(), _CURVE_RESOLUTION)[:, None]
    prediction = net.predict(x_context, y_context, x, extrapolate=True)
    values = {
        "mean": prediction.mean,
        "stddev": prediction.stddev,
        "context": torch.cat([x_context, y_context], 1),
        "held_out": torch.cat([x_target, y_target], 1),
    }
    if num_samples and net.latent_dim:
        values["samples"] = prediction.functions()[:num_samples]
    if task.process is not None:
        values["exact"] = task.process.marginals(pnp.Batch(x_context[None], y_context[None], x[None])).mean[0]
    rounded = {name: value.mT.double().round(decimals=3).tolist() for name, value in values.items()}
    return rounded | {"range": [x_min.item(), x_max.item()]}


def _record_completions(net: pnp.NeuralProcess, tasks: list[pnp.Batch], num_samples: int) -> dict[str, Any]:
    """Tile the panels of `plot.completions` into one PNG."""
    columns = Figure().subplots(_NUM_FIXED_ROWS + num_samples, len(tasks), squeeze=False).T
    for task, column in zip(tasks, columns, strict=True):
        pnp.plot.completions(net, task, column, samples=num_samples)
    pixels = np.hstack([np.vstack([ax.images[0].get_array() for ax in column]) for column in columns])
    return {
        "png": _encode_png((255 * pixels).round().astype(np.uint8)),
        "rows": [ax.get_ylabel() for ax in columns[0]],
        "known": [int(task.context_mask.sum()) for task in tasks],
    }


def _record_histogram(net: pnp.NeuralProcess, task: pnp.Batch) -> dict[str, Any]:
    """Record the predictive mass in each bin, at the target pixel with the largest latent variance."""
    x_context = task.x_context[task.context_mask]
    y_context = task.y_context[task.context_mask]
    x_target = task.x_target[task.target_mask]
    latent_variance = net.predict(x_context, y_context, x_target, extrapolate=True).latent_variance[:, 0]
    x_pixel = x_target[latent_variance.argmax()].expand(len(_HISTOGRAM_EDGES), -1)
    prediction = net.predict(x_context, y_context, x_pixel, num_samples=128, extrapolate=True)
    mass = prediction.cdf(_HISTOGRAM_EDGES[:, None].expand(-1, task.y_dim))[:, 0].diff()
    return {"edges": _HISTOGRAM_EDGES.tolist(), "mass": mass.double().round(decimals=5).tolist()}
