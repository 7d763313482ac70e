"""The inference gap, measured exactly: one `LinearNP`, trained by each estimator and scored by its exact evidence.

Every estimator maximizes log p(targets | context) on held-out targets, with alpha 0, the same initial weights and the
same number of steps.
"""

import copy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from pyro.infer import ELBO, Trace_ELBO
from torch import Tensor

import pyro_np as pnp
from pyro_np.bases import PixelBasis
from pyro_np.evaluation import Estimate
from pyro_np.infer.objective import Objective
from pyro_np.linear_gaussian import LearnedComponents
from pyro_np.ranges import Ranges
from pyro_np.seeding import use_seed

from .curves import SOURCES
from .records import Parts, format_estimate, markdown
from .verdicts import decide_verdict

DATA_SETS = ("rbf", "steps", "fashion-mnist")
NUM_SEEDS = 3
PARTICLE_COUNTS = (1, 16, 256)
RECIPE = pnp.Recipe(
    "gap",
    "linear-np",
    steps=200,
    batch_size=8,
    adam_rate=1e-2,
    muon_rate=0,
    max_targets=64,
    validations=1,
    validation_tasks=1,
)
MEAN_FIELD = "ELBO, mean-field guide"
EXACT_EM = "SI-NP, exact E-step"
EXACT_GRADIENT = "Exact gradient"
_IMAGE_SIZE = 28


class ExactConditional(Objective):
    """The exact log p(targets | context) on the fixed quadrature nodes: a difference of two log evidences."""

    def __init__(self) -> None:
        super().__init__()
        self.evidence_objective = pnp.Exact(grad_nodes=None, shifted=False)

    def differentiable_loss(self, model: Callable, guide: Callable | None, batch: pnp.Batch) -> Tensor:
        joint_loss = self.evidence_objective.differentiable_loss(model, guide, batch)
        context_only = batch.keep_targets(torch.zeros_like(batch.target_mask))
        context_loss = self.evidence_objective.differentiable_loss(model, guide, context_only)
        return joint_loss - context_loss


#: A function from the network to its objective and guide, by label.
ESTIMATORS: frozendict[str, Callable[[pnp.LinearNP], tuple[ELBO, Callable | None]]] = frozendict(
    {
        MEAN_FIELD: lambda net: (Trace_ELBO(max_plate_nesting=2), pnp.guides.Amortised(net)),
        **{f"ML-NP, {n}": lambda _, n=n: (pnp.MLNP(n), None) for n in PARTICLE_COUNTS},
        **{f"SI-NP, pathwise, {n}": lambda _, n=n: (pnp.SINP(n), None) for n in PARTICLE_COUNTS},
        **{f"SI-NP, Eq. 33, {n}": lambda _, n=n: (pnp.SINP(n, "em"), None) for n in PARTICLE_COUNTS},
        EXACT_EM: lambda net: (pnp.SINP(16, "em", grad_particles=None), net.guide),
        EXACT_GRADIENT: lambda _: (ExactConditional(), None),
    }
)
LABELS = ["Untrained", *ESTIMATORS]
#: For each claim, the label that it predicts to score higher, and the one that it predicts to score lower.
_NUM_MAIN_CLAIMS = 2
#: For each claim, the estimators that should score higher and lower. The main claims come first.
CLAIMS = {
    "The NP's ELBO underfits: the exact gradient does better": (EXACT_GRADIENT, MEAN_FIELD),
    "EM with an exact E-step does better than the ELBO": (EXACT_EM, MEAN_FIELD),
    "Exact EM leaves a gap: the exact gradient does better": (EXACT_GRADIENT, EXACT_EM),
    "SI-NP from the prior (pathwise, 16) beats the ELBO": ("SI-NP, pathwise, 16", MEAN_FIELD),
    "SI-NP (pathwise, 16) beats ML-NP": ("SI-NP, pathwise, 16", "ML-NP, 16"),
    "SI-NP (Eq. 33, 16) beats ML-NP": ("SI-NP, Eq. 33, 16", "ML-NP, 16"),
    "More particles help SI-NP (pathwise): 256 beat 1": ("SI-NP, pathwise, 256", "SI-NP, pathwise, 1"),
    "The prior is a poor proposal: an exact E-step beats Eq. 33 with 256": (EXACT_EM, "SI-NP, Eq. 33, 256"),
}


def parts(data: Path | None = None) -> Parts:
    return {
        _format_key(name, label, seed): partial(_train_and_score, name, label, seed, data)
        for seed in range(NUM_SEEDS)
        for name in DATA_SETS
        for label in LABELS
    }


def _format_key(name: str, label: str, seed: int) -> str:
    return f"{name} | {label} | {seed}"


@cache
def _load_tasks(name: str, data: Path | None) -> pnp.data.TaskSource:
    return SOURCES[name]() if name in SOURCES else pnp.data.load(name, data, max_context=0.1)


def _build_image_network() -> pnp.LinearNP:
    """Random initial weights: factor analysis solves most of the problem, and would leave nothing to compare."""
    basis = PixelBasis(_IMAGE_SIZE, _IMAGE_SIZE, 1, num_components=4, rank=16)
    quadrature = LearnedComponents(basis.num_components)
    initial_means = [(quadrature.logits, 0.0), (basis.means, 0.3), (basis.noise_scales, -1.5), (basis.loadings, 0.0)]
    for parameter, mean in initial_means:
        torch.nn.init.normal_(parameter, mean, 0.02)
    return pnp.LinearNP(2, 1, basis=basis, quadrature=quadrature, min_scale=0.1)


@cache
def _build_initial_network(name: str, seed: int, data: Path | None) -> pnp.LinearNP:
    tasks = _load_tasks(name, data)
    with use_seed(seed):
        net = pnp.LinearNP(1, 1, nodes=16, waves=24, seasonal=False) if name in SOURCES else _build_image_network()
        net.initialize_from_data(tasks)
    # A network with ranges counts as trained, so `fit` does not initialize it again.
    net.ranges = Ranges.from_batches([tasks.batch(64, "train")])
    return net


def _train_and_score(name: str, label: str, seed: int, data: Path | None) -> dict[str, float]:
    tasks = _load_tasks(name, data)
    net = copy.deepcopy(_build_initial_network(name, seed, data))
    seconds = 0.0
    if label in ESTIMATORS:
        with use_seed(seed):
            objective, guide = ESTIMATORS[label](net)
        seconds = pnp.fit(net, tasks, objective, guide, seed=seed, recipe=RECIPE, progress=False)[-1]["seconds"]
    with use_seed(0), torch.no_grad():
        batch = tasks.batch(256 if name in SOURCES else 96).packed(256)
        exact = net.prepare(batch).predict_targets().log_prob(batch.targets.y)
        sampled = pnp.TaskImportance(net.model, None, 32, keep_latents=False).run(batch).get_log_normalizer()
    num_targets = batch.target_mask.sum(1)
    return {
        "exact": (exact / num_targets).mean().item(),
        "eq39": (sampled / num_targets).mean().item(),
        "seconds": seconds,
    }


def _get_seed_scores(results: dict[str, Any], name: str, label: str, measure: str = "exact") -> np.ndarray:
    keys = [_format_key(name, label, seed) for seed in range(NUM_SEEDS)]
    return np.array([results[key][measure] for key in keys if key in results])


def _format_scores(results: dict[str, Any], name: str, label: str) -> list[str]:
    exact = Estimate.from_samples(_get_seed_scores(results, name, label, "exact"))
    sampled = Estimate.from_samples(_get_seed_scores(results, name, label, "eq39"))
    return [format_estimate(exact, ".2f"), f"{sampled.value:.2f}"]


def _estimate_gain(results: dict[str, Any], name: str, claim: str) -> Estimate:
    higher, lower = (_get_seed_scores(results, name, label) for label in CLAIMS[claim])
    return Estimate.from_samples(higher - lower)


def _format_verdict(gain: Estimate) -> str:
    return f"{decide_verdict(gain)}: {format_estimate(gain, '+.2f')}"


def decide_main_claims(results: dict[str, Any]) -> dict[str, list[str]]:
    """The verdict on each data set, for the claims on which the paper's argument rests."""
    main_claims = list(CLAIMS)[:_NUM_MAIN_CLAIMS]
    return {
        claim: [decide_verdict(_estimate_gain(results, name, claim)) for name in DATA_SETS] for claim in main_claims
    }


def table(results: dict[str, Any]) -> str:
    score_header = ["Trained by", *(column for name in DATA_SETS for column in (f"{name}: exact", f"{name}: Eq. 39"))]
    score_rows = [
        [label, *(cell for name in DATA_SETS for cell in _format_scores(results, name, label))] for label in LABELS
    ]
    claim_rows = [
        [claim, *(_format_verdict(_estimate_gain(results, name, claim)) for name in DATA_SETS)] for claim in CLAIMS
    ]
    return markdown(score_header, score_rows) + "\n\n" + markdown(["Claim", *DATA_SETS], claim_rows)


def figure(results: dict[str, Any]) -> Figure:
    fig = Figure((11, 4.2), layout="constrained")
    for ax, name in zip(fig.subplots(1, len(DATA_SETS), sharey=True), DATA_SETS, strict=True):
        exact = np.array([_get_seed_scores(results, name, label, "exact").mean() for label in LABELS])
        sampled = np.array([_get_seed_scores(results, name, label, "eq39").mean() for label in LABELS])
        untrained = exact[0]
        # Scores below `x_min` are clipped, and drawn as arrows at the left edge.
        x_min = exact.max() - 2.5 * max(exact.max() - untrained, 0.4)
        for scores, marker, legend_label in (exact, "o", "exact"), (sampled, "x", "Eq. 39, 32 particles"):
            color = pnp.plot.next_colour(ax)
            visible = scores > x_min
            ax.plot(np.where(visible, scores, np.nan), LABELS, marker, color=color, label=legend_label)
            ax.plot(np.where(visible, np.nan, x_min), LABELS, "<", color=color, alpha=0.6)
        ax.axvline(untrained, color="0.6", lw=0.8)
        ax.set(title=name, xlabel="log density per held-out point")
        ax.grid(axis="y", alpha=0.3)
    ax.invert_yaxis()
    fig.legend(*ax.get_legend_handles_labels(), loc="outside upper left", ncols=2, fontsize="small")
    return fig
