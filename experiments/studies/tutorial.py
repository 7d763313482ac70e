"""The tutorial's three latent networks under both objectives, and its ConvCNP, with its bounds and summed score."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pyro_np.plot.canvas import BLUE

from ..examples import Example
from ..figures import Figures, Panels, draw_completions, draw_curve, draw_grid, iterate_examples
from ..published import TUTORIAL
from ..records import (
    NOT_RUN,
    Result,
    compute_paired_differences,
    estimate_mean,
    estimate_score,
    format_estimate,
    format_training_cost,
    markdown,
    select_runs,
)
from ..run import Run, Scoring
from ..sources import Source

_LATENT_NETWORKS = {"LNP": "np", "AttnLNP": "attn-np", "ConvLNP": "conv-np"}
#: The network and the objective, by label.
_MODELS = {
    f"{name}, {objective.upper()}": (model, objective)
    for name, model in _LATENT_NETWORKS.items()
    for objective in ("ml", "elbo")
} | {"ConvCNP": ("conv-cnp", "ml")}
_GP_PREFIX = "gp-tutorial-"
_MIXTURE = Source(f"{_GP_PREFIX}mixture")
_KERNELS = [Source(f"{_GP_PREFIX}{kernel}") for kernel in ("rbf", "periodic", "noisy-matern")]
#: The upper end of the training range of x.
_X_MAX = 2


@dataclass(frozen=True, kw_only=True)
class Tutorial:
    """Every model on every source. Each is also evaluated out of distribution, with `shift_options` for its source."""

    sources: list[Source]
    #: The standard size's recipe changes by network, and additional ones by "NETWORK on SOURCE".
    changes: dict[str, dict[str, Any]]
    evaluation_options: dict[str, int]
    shift_options: dict[str, Any]
    shift_title: str
    make_examples: Callable[[Source], dict[str, Example]]
    figure_function: Callable[[list[Result]], Figures]

    def get_runs(self, published: bool) -> list[Run]:
        return [self._make_run(source, label, published) for source in self.sources for label in _MODELS]

    def _make_run(self, source: Source, label: str, published: bool) -> Run:
        model, objective = _MODELS[label]
        has_latent = model != "conv-cnp"
        sizes = {"num_batches": 625, "batch_size": 16} if published else self.evaluation_options
        options = sizes | {"summed": True, "points": ["all", "held_out"]}
        scorings = {"test": Scoring(options), "shifted": Scoring(options, source.with_options(**self.shift_options))}
        examples = self.make_examples(source) if objective == "ml" and has_latent else {}
        run = Run(label, source, model, objective, recipe="tutorial", scores=scorings, examples=examples)
        if published and label == "ConvLNP, ELBO":  # The tutorial reports no learning with 128 latent channels.
            return replace(run, network={"latent_dim": 16})
        if published:
            return run
        lower_bounds = {"min_scale": 0.01}
        if has_latent:
            lower_bounds["min_latent_scale"] = 0.1
        changes = self.changes[model] | self.changes.get(f"{model} on {source.name}", {})
        changes |= {"points": "all", "validations": 4, "validation_tasks": 16}
        return replace(run, recipe="tuned", changes=changes, network=lower_bounds)

    def format_table(self, results: list[Result]) -> str:
        score_columns = ["Tutorial", "Ours", "Difference", "Gain over the ELBO", "Held out", self.shift_title]
        return markdown(["Data", "Model", *score_columns, "Training"], self._format_rows(results))

    def _format_rows(self, results: list[Result]) -> Iterator[list[str]]:
        for source in self.sources:
            title = source.name.removeprefix(_GP_PREFIX)
            if any(select_runs(results, source.name, label) for label in _MODELS):
                yield from ([title, label, *_format_scores(results, source.name, label)] for label in _MODELS)
            else:
                yield [title, "all", "", NOT_RUN]

    def draw_figures(self, results: list[Result]) -> Figures:
        return self.figure_function(results)


def _format_scores(results: list[Result], data: str, label: str) -> list[str]:
    published = TUTORIAL.get(data, {}).get(label)
    published_cell = "" if published is None else f"{published:g}"
    runs = select_runs(results, data, label)
    if not runs:
        return [published_cell, NOT_RUN]
    score = estimate_score(runs, "test", "summed/all")
    gap_cell = "" if published is None else f"{score.value - published:+.1f}"
    elbo_runs = select_runs(results, data, label.replace("ML", "ELBO")) if label.endswith("ML") else []
    gain_cell = ""
    if elbo_runs:
        gain = estimate_mean(compute_paired_differences(runs, elbo_runs, "test", "summed/all"))
        gain_cell = format_estimate(gain, "+.1f")
    return [
        published_cell,
        format_estimate(score, ".1f"),
        gap_cell,
        gain_cell,
        format_estimate(estimate_score(runs, "test", "joint/held_out"), ".2f"),
        format_estimate(estimate_score(runs, "shifted", "joint/held_out"), ".2f"),
        format_training_cost(runs),
    ]


def _make_curve_examples(source: Source) -> dict[str, Example]:
    if source == _MIXTURE:
        return {kernel.name: Example((40,), kernel, samples=2) for kernel in _KERNELS}
    return {"test": Example((25,), source.with_options(x_range=[-2, 4]), samples=2)}


def _draw_curves(results: list[Result]) -> Figures:
    extrapolation_panels = {
        (data.removeprefix(_GP_PREFIX), label): example["curves"][0]
        for data, label, example in iterate_examples(results, "test")
    }
    mixture_panels = {
        (kernel.name.removeprefix(_GP_PREFIX), label): example["curves"][0]
        for kernel in _KERNELS
        for _, label, example in iterate_examples(results, kernel.name)
    }
    return {
        "extrapolation": draw_grid(extrapolation_panels, _draw_curve_panel, (4.2, 2.1)),
        "mixture": draw_grid(mixture_panels, _draw_curve_panel, (4.2, 2.1)),
    }


def _draw_curve_panel(ax: Axes, example: dict[str, Any]) -> None:
    draw_curve(ax, example, num_stddevs=2)
    ax.set_ylim(-3.5, 3.5)
    if example["range"][1] > _X_MAX:
        ax.axvline(_X_MAX, color="0.3", ls=":", label="end of the training range")


def _make_image_examples(source: Source) -> dict[str, Example]:
    return {
        "random": Example((10, 100, 300), samples=2, histogram=True),
        "half": Example((None,) * 3, source.with_options(context="half"), samples=2),
    }


def _draw_images(results: list[Result]) -> Figures:
    def get_panels(name: str) -> Panels:
        return {(data, label): example for data, label, example in iterate_examples(results, name)}

    return {
        "random": draw_grid(get_panels("random"), draw_completions, (2.9, 4.3)),
        "half": draw_grid(get_panels("half"), draw_completions, (2.9, 4.3)),
        "histograms": draw_grid(get_panels("random"), _draw_histogram),
    }


def _draw_histogram(ax: Axes, example: dict[str, Any]) -> None:
    density = np.divide(example["mass"], np.diff(example["edges"]))
    ax.stairs(density, example["edges"], fill=True, color=BLUE)
    ax.set(xlabel="pixel value", ylabel="density")


GP = Tutorial(
    sources=[*_KERNELS, _MIXTURE],
    changes={
        "np": {"steps": 1000, "batch_size": 16},
        "attn-np": {"steps": 1000, "batch_size": 16},
        "conv-np": {"steps": 18_000},
        "conv-np on gp-tutorial-periodic": {"steps": 15_000},
        "conv-cnp": {"steps": 2000, "batch_size": 16},
    },
    evaluation_options={"num_batches": 32, "batch_size": 16},
    shift_options={"x_range": [4, 8]},
    shift_title="Held out, x in [4, 8]",
    make_examples=_make_curve_examples,
    figure_function=_draw_curves,
)
_SPARSE_CONTEXT = {"min_context": 0, "max_context": 0.3}
IMAGES = Tutorial(
    sources=[
        Source("mnist", _SPARSE_CONTEXT | {"size": 32}),
        Source("zsmm", _SPARSE_CONTEXT),
        Source("celeba", _SPARSE_CONTEXT),
    ],
    changes={
        "np": {"steps": 1000},
        "attn-np": {"steps": 1000},
        "conv-np": {"steps": 6000},
        "conv-cnp": {"steps": 1500},
    },
    evaluation_options={"num_batches": 32, "batch_size": 4},
    shift_options={"context": "half"},
    shift_title="Held out, half known",
    make_examples=_make_image_examples,
    figure_function=_draw_images,
)
