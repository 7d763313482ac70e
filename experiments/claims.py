"""The SI-NP paper's claims, each tested on the stored results by one decision rule."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pyro_np.evaluation import Estimate

from . import gap
from .records import (
    NOT_RUN,
    Result,
    compute_paired_differences,
    estimate_mean,
    format_estimate,
    get_batch_scores,
    get_seed_means,
    markdown,
    read_results,
    select_runs,
)
from .studies import particles, si_np
from .verdicts import CONTRADICTED, SUPPORTED, UNDECIDED, decide_verdict

#: The results of each study, by name.
Results = dict[str, list[Result]]
#: A table row's cells, and its verdict.
Row = tuple[list[str], str]

#: With one seed the variance between seeds is unmeasured, so a verdict also requires this margin for each output.
ONE_SEED_MARGIN = 0.03
#: A particle count is sufficient if four times as many particles add less than this to the score.
NEGLIGIBLE_GAIN = 0.01

#: The first column of Table 1, which is also run with the paper's own recipe.
PAPER_RECIPE = replace(si_np.GP, published={"gp-rbf": si_np.GP.published["gp-rbf"]})
_COMPARISONS = {
    "gp": si_np.GP,
    "gp-paper": PAPER_RECIPE,
    "gp-attention": si_np.GP_ATTENTION,
    "images": si_np.IMAGES,
    "images-attention": si_np.IMAGES_ATTENTION,
    "predator-prey": si_np.PREDATOR_PREY,
}


class _Case(NamedTuple):
    """An SI-NP or SI-ANP that was run on `data`, and all `results` of its study."""

    title: str
    comparison: si_np.Comparison
    results: list[Result]
    data: str
    label: str


def _iterate_cases(results: Results) -> Iterator[_Case]:
    for name, comparison in _COMPARISONS.items():
        for data, labels in comparison.published.items():
            for label in labels:
                if label.startswith("SI-") and comparison.select_runs(results[name], data, label):
                    title = data
                    if label == "SI-ANP":
                        title += ", attention"
                    if comparison is PAPER_RECIPE:
                        title += ", paper's recipe"
                    yield _Case(title, comparison, results[name], data, label)


def _compare_with_baseline(results: Results, baseline_prefix: str) -> Iterator[Row]:
    """Compare SI-NP with the model whose label has `baseline_prefix` instead of "SI-"."""
    for title, comparison, study_results, data, label in _iterate_cases(results):
        baseline_label = label.replace("SI-", baseline_prefix)
        published_gain = comparison.published[data][label] - comparison.published[data][baseline_label]
        row = [title, f"{published_gain:+.3f}"]
        runs = comparison.select_runs(study_results, data, label)
        baseline = comparison.select_runs(study_results, data, baseline_label)
        gains = compute_paired_differences(runs, baseline, data, "joint/all")
        num_seeds = len(gains)
        if num_seeds == 0:
            yield [*row, "", "", ""], NOT_RUN
            continue
        gain = estimate_mean(gains)
        held_out_gain = estimate_mean(compute_paired_differences(runs, baseline, data, "joint/held_out"))
        margin = ONE_SEED_MARGIN * runs[0]["network"]["y_dim"] if num_seeds == 1 else 0.0
        row += [format_estimate(gain, "+.3f"), format_estimate(held_out_gain, "+.3f"), str(num_seeds)]
        yield row, decide_verdict(gain, margin)


def _check_prior_collapse(results: Results) -> Iterator[Row]:
    """Test the claim that SI-NP's prior keeps active dimensions."""
    for title, comparison, study_results, data, label in _iterate_cases(results):
        if data == "hare-lynx":
            continue  # Its networks are those of lotka-volterra.
        runs = comparison.select_runs(study_results, data, label)
        config = runs[0]["network"]
        active_counts = [run["active_dimensions"] for run in runs]
        trace, trace_error = np.mean([run["scores"][data]["prior_trace"] for run in runs], 0)
        min_trace = config["latent_dim"] * config["min_latent_scale"] ** 2
        row = [
            title,
            format_estimate(Estimate(trace, trace_error), ".4f"),
            f"{min_trace:.4f}",
            f"{', '.join(map(str, active_counts))} of {config['latent_dim']}",
            f"{np.mean(get_seed_means(runs, data, 'latent_share')):.1%}",
        ]
        if all(active_counts):
            yield row, SUPPORTED
        elif any(active_counts):
            yield row, UNDECIDED
        else:
            yield row, CONTRADICTED


def _check_particle_count(results: Results) -> Iterator[Row]:
    """Test the claim that 32 particles are sufficient for evaluation."""
    for data, label in particles.CELLS:
        runs = select_runs(results["particles"], data, label)
        if runs:
            gain = estimate_mean(get_batch_scores(runs, "128", "joint/all") - get_batch_scores(runs, "32", "joint/all"))
            ess = np.mean(get_seed_means(runs, "32", "ess"))
            row = [f"{data}, {label}", format_estimate(gain, "+.4f"), f"{ess:.1f}"]
            yield row, decide_verdict(Estimate(NEGLIGIBLE_GAIN - gain.value, gain.error))


def _format_section(header: list[str], rows: Iterator[Row]) -> str:
    return markdown([*header, "Verdict"], [[*cells, verdict] for cells, verdict in rows])


def _format_summary(results: Results) -> str:
    """Count each claim's verdicts."""
    verdicts_by_claim = {
        "SI-NP beats the NP": [verdict for _, verdict in _compare_with_baseline(results, "")],
        "SI-NP beats ML-NP": [verdict for _, verdict in _compare_with_baseline(results, "ML-")],
        "SI-NP's prior does not collapse": [verdict for _, verdict in _check_prior_collapse(results)],
        "32 particles are enough for evaluation": [verdict for _, verdict in _check_particle_count(results)],
        **gap.decide_main_claims(read_results("gap")),
    }
    columns = SUPPORTED, CONTRADICTED, UNDECIDED
    rows = [
        [claim, *(str(verdicts.count(column)) for column in columns)] for claim, verdicts in verdicts_by_claim.items()
    ]
    return markdown(["Claim", *(f"Cases {column}" for column in columns)], rows)


_GAIN_HEADER = ["Case", "The paper's difference", "Our difference", "Ours on held-out points", "Seeds"]
_PRIOR_HEADER = ["Case", "Prior's trace", "Lower bound on the trace", "Active dimensions", "Variance from z"]
_PARTICLES_HEADER = ["Case", "Gain from 32 to 128 particles", "ESS of 32 particles"]
#: The formatter of each generated block in the manual.
SECTIONS: dict[str, Callable[[Results], str]] = {
    "claims": _format_summary,
    "beats-np": lambda results: _format_section(_GAIN_HEADER, _compare_with_baseline(results, "")),
    "beats-ml-np": lambda results: _format_section(_GAIN_HEADER, _compare_with_baseline(results, "ML-")),
    "keeps-prior": lambda results: _format_section(_PRIOR_HEADER, _check_prior_collapse(results)),
    "enough-particles": lambda results: _format_section(_PARTICLES_HEADER, _check_particle_count(results)),
    "gp-paper": lambda results: PAPER_RECIPE.format_table(results["gp-paper"]),
}
