"""The SI-NP paper's score tables, with its metric and its lower bound on the noise, and its prediction figures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyro_np as pnp

from .. import published, records
from ..examples import Example
from ..figures import Figures, draw_completions, draw_curve, draw_grid, iterate_examples
from ..published import Scores
from ..records import (
    NOT_RUN,
    Result,
    estimate_score,
    format_estimate,
    format_seed_mean,
    format_training_cost,
    get_seed_means,
    markdown,
)
from ..run import Run, Scoring, replicate_with_seeds
from ..sources import Source

#: The network, the objective and the network options, by label.
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "SI-NP": ("np", "si", {}),
    "ML-NP": ("np", "ml", {}),
    "NP": ("np", "elbo", {}),
    "CNP": ("cnp", "ml", {}),
    "SI-ANP": ("attn-np", "si", {}),
    "ML-ANP": ("attn-np", "ml", {}),
    "ANP": ("attn-np", "elbo", {}),
    **{f"latent {size}": ("np", "si", {"latent_dim": size}) for size in (32, 64, 128, 256)},
}
LONGER_SUFFIX = ", longer"
LONGER_LABEL = f"SI-NP{LONGER_SUFFIX}"
#: The training source of each data set that is used only for testing.
_TRAINING_SOURCES = {"hare-lynx": "lotka-volterra"}
#: The paper's lower bound on the observation noise.
_MIN_SCALE = 0.1
#: With 16 images in each, these batches cover a test set of 10,000.
_NUM_FULL_TEST_BATCHES = 625


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Each model of a published table on each of its data sets. All objectives of a network get equal steps."""

    published: Scores
    #: The step count of the standard size, by network and then by training data.
    steps: dict[str, dict[str, int]]
    num_standard_seeds: int
    num_paper_seeds: int
    figure_function: Callable[[list[Result]], Figures] = lambda results: {}
    examples: dict[str, Example] = field(default_factory=dict)
    published_context: Scores = field(default_factory=dict)
    #: The step count of an additional SI-NP run, by data. It is compared with the paper, not with other objectives.
    longer_steps: dict[str, int] = field(default_factory=dict)

    def get_runs(self, published: bool) -> list[Run]:
        runs = [
            self._make_run(data, label, published)
            for data, labels in self.published.items()
            for label in labels
            if data not in _TRAINING_SOURCES
        ]
        if published:
            return replicate_with_seeds(runs, self.num_paper_seeds)
        for data, steps in self.longer_steps.items():
            runs.append(replace(self._make_run(data, "SI-NP", published), label=LONGER_LABEL, changes={"steps": steps}))
        return replicate_with_seeds(runs, self.num_standard_seeds)

    def _make_run(self, data: str, label: str, published: bool) -> Run:
        model, objective, network = MODELS[label]
        is_image = pnp.data.get_family(data) == "image"
        options = {"num_batches": _NUM_FULL_TEST_BATCHES} if published and is_image else {}
        scorings = {data: Scoring(options)}
        for test_data, training_data in _TRAINING_SOURCES.items():
            if training_data == data:
                scorings[test_data] = Scoring(options, Source(test_data))
        run = Run(
            label,
            Source(data),
            model,
            objective,
            recipe="paper",
            network=network | {"min_scale": _MIN_SCALE},
            scores=scorings,
            examples=self.examples,
        )
        if published:
            return run
        changes = {"steps": self.steps["np" if model == "cnp" else model][data]}
        if not is_image:
            changes |= {"validations": 4, "validation_tasks": 64}
        return replace(run, recipe="tuned", changes=changes)

    def select_runs(self, results: list[Result], data: str, label: str) -> list[Result]:
        """Return the runs with `label` that were evaluated on `data`."""
        return records.select_runs(results, _TRAINING_SOURCES.get(data, data), label)

    def format_table(self, results: list[Result]) -> str:
        context_column = ["Context: paper, ours"] if self.published_context else []
        header = ["Data", "Model", "Paper", "Ours", "Difference", "Held out", *context_column, "Training"]
        return markdown(header, self._format_rows(results))

    def _format_rows(self, results: list[Result]) -> Iterator[list[str]]:
        for data, published_scores in self.published.items():
            labels = list(published_scores)
            if data in self.longer_steps:
                labels.insert(0, LONGER_LABEL)
            for label in labels:
                published_label = label.removesuffix(LONGER_SUFFIX)
                published_score = published_scores[published_label]
                row = [data, label, f"{published_score:g}"]
                runs = self.select_runs(results, data, label)
                if not runs:
                    yield [*row, NOT_RUN]
                    continue
                score = estimate_score(runs, data, "joint/all")
                held_out_score = estimate_score(runs, data, "joint/held_out")
                gap = score.value - published_score
                row += [format_estimate(score), f"{gap:+.3f}", format_estimate(held_out_score)]
                if self.published_context:
                    context_score = format_seed_mean(get_seed_means(runs, data, "joint/context"), show_error=False)
                    row.append(f"{self.published_context[data][published_label]:g}, {context_score}")
                yield [*row, "as above" if data in _TRAINING_SOURCES else format_training_cost(runs)]

    def draw_figures(self, results: list[Result]) -> Figures:
        return self.figure_function(results)


def _draw_curves(results: list[Result]) -> Figures:
    panels = {(data, label): example["curves"][0] for data, label, example in iterate_examples(results, "test")}
    return {"curves": draw_grid(panels, draw_curve)}


def _draw_images(results: list[Result]) -> Figures:
    # A longer run comes later in `results`, so it replaces the standard run's panel.
    panels = {
        (label.removesuffix(LONGER_SUFFIX), data): example
        for data, label, example in iterate_examples(results, "test")
        if label.startswith("SI")
    }
    return {"completions": draw_grid(panels, draw_completions, (4.2, 3.0))}


def _draw_populations(results: list[Result]) -> Figures:
    panels = {}
    for data in "simulated", "hare-lynx":
        for _, label, example in iterate_examples(results, data):
            if label.startswith("SI"):
                for index, species in enumerate(("predator", "prey")):
                    draw_panel = partial(draw_curve, example=example["curves"][0], num_stddevs=1, output_index=index)
                    panels[f"{label}, {data}", species] = draw_panel
    return {"populations": draw_grid(panels, lambda ax, draw_panel: draw_panel(ax), (5.0, 1.9))}


_CURVE_EXAMPLES = {"test": Example((20,))}
_IMAGE_EXAMPLES = {"test": Example((10, 100, 300, 500, 700))}
GP = Comparison(
    published=published.TABLE_1,
    steps={"np": {"gp-rbf": 3500, "gp-matern": 3500, "gp-periodic": 2000}},
    num_standard_seeds=3,
    num_paper_seeds=5,
    figure_function=_draw_curves,
    examples=_CURVE_EXAMPLES,
)
GP_ATTENTION = Comparison(
    published=published.TABLE_8,
    steps={"attn-np": {"gp-rbf": 3500, "gp-matern": 2000, "gp-periodic": 1500}},
    num_standard_seeds=1,
    num_paper_seeds=5,
    figure_function=_draw_curves,
    examples=_CURVE_EXAMPLES,
)
IMAGES = Comparison(
    published=published.TABLE_2,
    steps={"np": dict.fromkeys(published.TABLE_2, 3000)},
    num_standard_seeds=1,
    num_paper_seeds=5,
    figure_function=_draw_images,
    examples=_IMAGE_EXAMPLES,
    published_context=published.TABLE_2_CONTEXT,
    longer_steps=dict.fromkeys(("mnist", "fashion-mnist", "cifar10"), 24_000),
)
IMAGES_ATTENTION = Comparison(
    published=published.TABLE_9,
    steps={"attn-np": dict.fromkeys(published.TABLE_9, 15_000)},
    num_standard_seeds=1,
    num_paper_seeds=4,
    figure_function=_draw_images,
    examples=_IMAGE_EXAMPLES,
)
PREDATOR_PREY = Comparison(
    published=published.TABLES_7_AND_10,
    steps={"np": {"lotka-volterra": 1500}, "attn-np": {"lotka-volterra": 2200}},
    num_standard_seeds=1,
    num_paper_seeds=4,
    figure_function=_draw_populations,
    examples={"simulated": Example((45,)), "hare-lynx": Example((45,), Source("hare-lynx"))},
)
LATENT_SIZE = Comparison(
    published=published.TABLE_6,
    steps={"np": {"fashion-mnist": 1500}},
    num_standard_seeds=1,
    num_paper_seeds=5,
    published_context=published.TABLE_6_CONTEXT,
)
