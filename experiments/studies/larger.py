"""Larger networks, trained for about an hour each, where the ten-minute runs score below a published figure."""

from dataclasses import replace
from typing import Any

from ..figures import Figures
from ..published import TABLE_9, TUTORIAL
from ..records import NOT_RUN, Result, estimate_score, format_estimate, format_training_cost, markdown, select_runs
from ..run import Run
from . import si_np, tutorial

_CONV_OPTIONS = dict(width=48)
_ATTENTIVE_OPTIONS = dict(heads=8, attention_width=64, reach=(0.02, 0.4), width=128)
#: The network options and the recipe changes, by source name and label.
_OVERRIDES: frozendict[tuple[str, str], tuple[dict[str, Any], dict[str, Any]]] = frozendict(
    {
        ("gp-tutorial-rbf", "ConvLNP, ML"): (_CONV_OPTIONS, dict(steps=45_000, num_particles=16)),
        ("gp-tutorial-periodic", "ConvLNP, ML"): (_CONV_OPTIONS, dict(steps=40_000, num_particles=16)),
        ("mnist", "SI-ANP"): (_ATTENTIVE_OPTIONS, dict(steps=48_000, num_particles=2)),
    }
)


def get_runs(published: bool) -> list[Run]:
    """Each run keeps the test tasks and scorings of the standard run that it enlarges."""
    runs = []
    for run in tutorial.GP.get_runs(published=False) + si_np.IMAGES_ATTENTION.get_runs(published=False):
        if (run.source.name, run.label) in _OVERRIDES:
            network, changes = _OVERRIDES[run.source.name, run.label]
            runs.append(replace(run, network=run.network | network, changes=run.changes | changes))
    return runs


def format_table(results: list[Result]) -> str:
    def format_row(data: str, label: str) -> list[str]:
        is_tutorial = label in TUTORIAL.get(data, ())
        published = (TUTORIAL if is_tutorial else TABLE_9)[data][label]
        row = [data, label, f"{published:g}"]
        runs = select_runs(results, data, label)
        if not runs:
            return [*row, NOT_RUN]
        if is_tutorial:
            score = estimate_score(runs, "test", "summed/all")
            format_spec = ".1f"
        else:
            score = estimate_score(runs, data, "joint/all")
            format_spec = ".3f"
        gap = f"{score.value - published:+{format_spec}}"
        return [*row, format_estimate(score, format_spec), gap, format_training_cost(runs)]

    rows = [format_row(data, label) for data, label in _OVERRIDES]
    return markdown(["Data", "Model", "Published", "Ours", "Difference", "Training"], rows)


def draw_figures(results: list[Result]) -> Figures:
    tutorial_results = [run for run in results if "test" in run["scores"]]
    return {"curves": tutorial.GP.draw_figures(tutorial_results)["extrapolation"]}
