"""Fig. 8: the score against the number of particles, for the networks of Table 2 and on RBF curves."""

from dataclasses import replace
from functools import partial

from ..figures import Figures, Panels, average_over_seeds, draw_grid, draw_sweep
from ..records import NOT_RUN, Result, format_seed_mean, get_seed_means, markdown, select_runs
from ..run import Run, Scoring
from .si_np import GP, IMAGES

PARTICLE_COUNTS = (1, 4, 8, 16, 32, 64, 96, 128)
#: The source name and the label of each row.
CELLS = [(data, label) for data in (*IMAGES.published, "gp-rbf") for label in ("SI-NP", "ML-NP")]


def get_runs(published: bool) -> list[Run]:
    image_options = {"num_batches": 625} if published else {"num_batches": 16, "batch_size": 8}

    def make_scorings(data: str) -> dict[str, Scoring]:
        options = {} if data == "gp-rbf" else image_options
        return {str(count): Scoring({"num_particles": count} | options) for count in PARTICLE_COUNTS}

    return [
        replace(run, scores=make_scorings(run.source.name), examples={})
        for run in IMAGES.get_runs(published) + GP.get_runs(published)
        if (run.source.name, run.label) in CELLS and (published or run.seed == 0)
    ]


def format_table(results: list[Result]) -> str:
    def format_cells(runs: list[Result]) -> list[str]:
        if not runs:
            return [NOT_RUN]
        seed_means = [get_seed_means(runs, str(count), "joint/all") for count in PARTICLE_COUNTS]
        return [format_seed_mean(means, show_error=False) for means in seed_means]

    rows = [[data, label, *format_cells(select_runs(results, data, label))] for data, label in CELLS]
    return markdown(["Data", "Model", *map(str, PARTICLE_COUNTS)], rows)


def draw_figures(results: list[Result]) -> Figures:
    panels: Panels = {}
    for points in "all", "context":
        for data, label in CELLS:
            runs = select_runs(results, data, label)
            if runs:
                means = {count: average_over_seeds(runs, str(count), f"joint/{points}")[0] for count in PARTICLE_COUNTS}
                # Every count is evaluated on the same tasks, so error bars would overstate the noise of the curve.
                line = {count: (mean, 0.0) for count, mean in means.items()}
                panels.setdefault((f"{points} points", data), {})[label] = line
    return {"sweeps": draw_grid(panels, partial(draw_sweep, x_label="particles"), (3.2, 2.5))}
