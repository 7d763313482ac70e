"""Figs. 5, 6 and 17: the networks of Table 2, evaluated at increasing context sizes."""

from dataclasses import replace
from functools import partial

from ..figures import Figures, Panels, average_over_seeds, draw_grid, draw_sweep
from ..records import NOT_RUN, Result, format_seed_mean, get_seed_means, markdown, select_runs
from ..run import Run, Scoring
from .si_np import IMAGES, LONGER_LABEL

#: For each panel: the template of its scoring's name, its measure, and the models that it shows.
_PANELS = {
    "score": ("{}", "joint/all", ("SI-NP", "ML-NP", "NP", "CNP")),
    "prior's trace": ("{}", "prior_trace", ("SI-NP", "ML-NP")),
    "KL": ("{}, own", "guide_kl", ("NP",)),
}


def _get_context_sizes(data: str) -> tuple[int, ...]:
    if data.endswith("mnist"):
        return (10, 100, 300, 500, 700)
    return (10, 100, 300, 500, 800, 1000)


def get_runs(published: bool) -> list[Run]:
    options = {"num_batches": 625} if published else {"num_batches": 16, "batch_size": 8}

    def make_scorings(run: Run) -> dict[str, Scoring]:
        scorings = {}
        for size in _get_context_sizes(run.source.name):
            # `max_context` is a fraction of the pixels. Half a pixel more makes it round down to `size`.
            source = run.source.with_options(min_context=size, max_context=(size + 0.5) / run.source.image_size**2)
            scorings[f"{size}"] = Scoring(options | {"points": ["all", "held_out"]}, source)
            if run.objective == "elbo":
                scorings[f"{size}, own"] = Scoring(options | {"points": ["all"], "num_particles": 4}, source, "own")
        return scorings

    runs = [run for run in IMAGES.get_runs(published) if run.label != LONGER_LABEL]
    return [replace(run, scores=make_scorings(run), examples={}) for run in runs]


def format_table(results: list[Result]) -> str:
    def format_cell(data: str, label: str, panel: str, sizes: tuple[int, int]) -> str:
        template, measure, labels = _PANELS[panel]
        runs = select_runs(results, data, label)
        if not runs or label not in labels:
            return NOT_RUN if panel == "score" else ""
        seed_means = [get_seed_means(runs, template.format(size), measure) for size in sizes]
        return " → ".join(format_seed_mean(means, ".3g", show_error=False) for means in seed_means)

    rows = []
    for data, labels in IMAGES.published.items():
        smallest, *_, largest = _get_context_sizes(data)
        for label in labels:
            cells = [format_cell(data, label, panel, (smallest, largest)) for panel in _PANELS]
            rows.append([data, label, f"{smallest} → {largest}", *cells])
    return markdown(["Data", "Model", "Known pixels", "Score", "Prior's trace", "KL from the NP's guide"], rows)


def draw_figures(results: list[Result]) -> Figures:
    panels: Panels = {}
    for panel, (template, measure, labels) in _PANELS.items():
        for data in IMAGES.published:
            sizes = _get_context_sizes(data)
            for label in labels:
                runs = select_runs(results, data, label)
                if runs:
                    line = {size: average_over_seeds(runs, template.format(size), measure) for size in sizes}
                    panels.setdefault((panel, data), {})[label] = line
    return {"sweeps": draw_grid(panels, partial(draw_sweep, x_label="known pixels"), (3.6, 2.6))}
