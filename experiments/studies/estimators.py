"""Objectives and proposals at equal steps on RBF tasks, evaluated by Eq. 39 and by annealed importance sampling."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..figures import Figures
from ..records import Result, format_seed_mean, get_seed_means, group_by_label, markdown
from ..run import Run, Scoring
from ..sources import Source

_OPTIONS: dict[str, Any] = {"num_batches": 6}
_ANNEALING_OPTIONS = _OPTIONS | {"num_particles": 4, "annealing_steps": 60}
_SCORINGS = {
    "prior": Scoring(_OPTIONS | {"points": ["held_out", "all"]}),
    "prior, all": Scoring(_OPTIONS | {"points": ["all"]}),
    "annealed": Scoring(_ANNEALING_OPTIONS | {"points": ["held_out"]}),
}
_GUIDE_SCORINGS = {
    "guide": Scoring(_OPTIONS | {"points": ["held_out"]}, proposal="guide"),
    "guide, all": Scoring(_OPTIONS | {"points": ["all"]}, proposal="guide"),
}
_STANDARD_CHANGES = {"steps": 1500, "batch_size": 32, "validations": 5, "validation_tasks": 64}
_BASE = Run("SI-NP", Source("gp-rbf"), changes=_STANDARD_CHANGES, network={"min_scale": 0.1}, scores=_SCORINGS)
#: Also annealed on all points, to compare the rankings of the two estimators.
_RANKED = replace(_BASE, scores=_SCORINGS | {"annealed, all": Scoring(_ANNEALING_OPTIONS | {"points": ["all"]})})
_GUIDED = replace(_BASE, scores=_SCORINGS | _GUIDE_SCORINGS)


def _make_guided_run(label: str, guide: str, update: str, gradient: str = "pathwise", **changes: Any) -> Run:
    options = {"gradient": gradient, "guide_update": update}
    return replace(_GUIDED, label=label, guide=guide, objective_options=options, **changes)


_RUNS = [
    _RANKED,
    _make_guided_run("SI-NP, OnPrior, iwae", "on-prior", "iwae"),
    replace(_RANKED, label="ML-NP", objective="ml"),
    replace(_RANKED, label="NP (ELBO)", objective="elbo"),
    *(replace(_BASE, label=f"SI-NP, alpha {alpha}", objective_options={"alpha": alpha}) for alpha in (0.9, 0.98)),
    _make_guided_run("SI-NP, OnPrior, wake", "on-prior", "wake"),
    _make_guided_run("SI-NP, OnPrior, dreg", "on-prior", "dreg"),
    _make_guided_run("SI-NP, OnPrior unrefined, iwae", "on-prior", "iwae", guide_options={"refinements": 0}),
    _make_guided_run("SI-NP, Flow, iwae", "flow", "iwae"),
    _make_guided_run("SI-NP, Amortised, iwae", "amortised", "iwae"),
    replace(_BASE, label="Eq. 33", objective_options={"gradient": "em"}),
    _make_guided_run("Eq. 33, Amortised, wake", "amortised", "wake", "em"),
    _make_guided_run("Eq. 33, OnPrior, wake", "on-prior", "wake", "em"),
    _make_guided_run(
        "Eq. 33, Amortised, wake, 3 M-steps",
        "amortised",
        "wake",
        "em",
        m_steps=3,
        changes=_STANDARD_CHANGES | {"steps": 500},
    ),
    replace(_GUIDED, label="Exact ELBO, Amortised", objective="elbo", guide="amortised"),
]


#: The first two runs differ little, so they get more seeds than the rest.
_SEED_COUNTS = [5, 5] + [3] * (len(_RUNS) - 2)
_PAPER_STEPS = 100_000


def get_runs(published: bool) -> list[Run]:
    runs = [replace(run, seed=seed) for run, count in zip(_RUNS, _SEED_COUNTS, strict=True) for seed in range(count)]
    if published:
        return [replace(run, recipe="paper", changes={"steps": _PAPER_STEPS // run.m_steps}) for run in runs]
    return runs


def draw_figures(results: list[Result]) -> Figures:
    return {}


def format_table(results: list[Result]) -> str:
    groups = group_by_label(results)
    return _format_proposals(groups) + "\n\n" + _format_ranking(groups)


def _format_proposals(groups: dict[str, list[Result]]) -> str:
    rows = [
        [
            label,
            f"{sum('diverged' not in run for run in runs)} of {len(runs)}",
            *(_format_score(runs, scoring, "joint/held_out") for scoring in ("prior", "guide", "annealed")),
            _format_annealed_gain(runs, groups.get("SI-NP", [])) if label != "SI-NP" else "",
            _format_ess(runs, "prior", "guide"),
            _format_ess(runs, "prior, all", "guide, all"),
            format_seed_mean(get_seed_means(runs, "prior", "latent_share"), ".2f", show_error=False),
        ]
        for label, runs in groups.items()
    ]
    header = [
        "Training",
        "Seeds finished",
        "Eq. 39",
        "From the guide",
        "Annealed",
        "Annealed, minus SI-NP's",
        "ESS, held out",
        "ESS, all points",
        "Variance from z",
    ]
    return markdown(header, rows)


def _format_ranking(groups: dict[str, list[Result]]) -> str:
    rows = [
        [label, _format_score(runs, "prior, all", "joint/all"), _format_score(runs, "annealed, all", "joint/all")]
        for label, runs in groups.items()
        if get_seed_means(runs, "annealed, all", "joint/all")
    ]
    return markdown(["Training", "Eq. 39, all points", "Annealed, all points"], rows)


def _format_score(runs: list[Result], scoring: str, measure: str) -> str:
    return format_seed_mean(get_seed_means(runs, scoring, measure))


def _format_annealed_gain(runs: list[Result], baseline: list[Result]) -> str:
    """Format the annealed score of `runs` minus that of `baseline`, paired by seed."""

    def get_scores_by_seed(group: list[Result]) -> dict[int, float]:
        return {run["settings"]["seed"]: run["scores"]["annealed"]["joint/held_out"][0] for run in group}

    scores = get_scores_by_seed(runs)
    baseline_scores = get_scores_by_seed(baseline)
    gains = [scores[seed] - baseline_scores[seed] for seed in scores if seed in baseline_scores]
    return format_seed_mean(gains, "+.3f")


def _format_ess(runs: list[Result], *scorings: str) -> str:
    seed_means = [get_seed_means(runs, scoring, "ess") for scoring in scorings]
    return " / ".join(f"{np.mean(means):.1f}" for means in seed_means if means)
