"""The trace of the prior's covariance with no lower bound on its scale: Proposition 3 and Remark 2."""

from ..figures import Figures
from ..records import NOT_RUN, Result, markdown, select_runs
from ..run import Run, Scoring
from ..sources import Source

_PARTICLE_COUNTS = (1, 4, 16, 64)
_ALPHAS = {"pathwise": (0.0, 0.5, 0.9, 1.0), "em": (0.0, 0.9)}
_OBJECTIVES = {
    f"{gradient}, alpha {alpha:g}": {"gradient": gradient, "alpha": alpha}
    for gradient, alphas in _ALPHAS.items()
    for alpha in alphas
}
_STANDARD_CHANGES = {"steps": 1000, "batch_size": 16, "validations": 5, "validation_tasks": 32}


def get_runs(published: bool) -> list[Run]:
    return [
        Run(
            label,
            Source("gp-rbf"),
            recipe="paper" if published else "tuned",
            changes={} if published else _STANDARD_CHANGES,
            network={"min_scale": 0.1, "min_latent_scale": 0.0},
            objective_options=options | {"num_particles": num_particles},
            scores={"prior": Scoring({"num_batches": 4, "points": ["all"]})},
        )
        for label, options in _OBJECTIVES.items()
        for num_particles in _PARTICLE_COUNTS
    ]


def format_table(results: list[Result]) -> str:
    def format_cell(label: str, num_particles: int) -> str:
        for run in select_runs(results, "gp-rbf", label):
            if run["settings"]["objective_options"]["num_particles"] == num_particles:
                scores = run["scores"]["prior"]
                text = f"{scores['prior_trace'][0]:.2g} ({scores['latent_share'][0]:.1%})"
                return f"{text}, stopped" if "diverged" in run else text
        return NOT_RUN

    rows = [[label, *(format_cell(label, count) for count in _PARTICLE_COUNTS)] for label in _OBJECTIVES]
    return markdown(["Gradient", *(f"B = {count}" for count in _PARTICLE_COUNTS)], rows)


def draw_figures(results: list[Result]) -> Figures:
    return {}
