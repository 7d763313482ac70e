"""`Report`: scores with their settings and standard errors, diagnostic notes, and their text form."""

import math
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from ..checks import get_choice
from ..infer.pareto import pareto_threshold

POINTS = ("all", "held_out", "context")

#: A latent dimension is active if its prior scale exceeds `min_latent_scale` by more than this.
_ACTIVE_SCALE_MARGIN = 0.01
#: The latent counts as ignored if it explains less than this fraction of the predictive variance.
_MIN_LATENT_VARIANCE_FRACTION = 0.01
# Importance weights count as degenerate if the effective sample size is under 2 or under a tenth of the particles, or
# if Pareto k is above its threshold in most tasks.
_MIN_ESS = 2
_MAX_PARTICLES_PER_ESS = 10
_MAX_HEAVY_TAILED_FRACTION = 0.5
#: With fewer held-out series, the standard errors are themselves unreliable.
_MIN_RELIABLE_SERIES = 10

# The text layout, in characters.
_LABEL_WIDTH = 26
_CELL_WIDTH = 21
_NOTE_WIDTH = 88
#: The label of each kind of log density, in the order printed.
_SCORE_LABELS = {
    "joint": "joint",
    "marginal": "marginal",
    "summed": "joint, summed instead",
    "autoregressive": "autoregressive",
    "exact_gp/joint": "exact GP, joint",
    "exact_gp/marginal": "exact GP, marginal",
    "mixed model/marginal": "mixed model, marginal",
    "GP/marginal": "GP, marginal",
}
_MEASURE_LABELS = {
    "rmse": "RMSE, held out",
    "coverage": "90% coverage, held out",
    "ess": "effective sample size",
    "pareto_k": "Pareto k, median",
    "prior_trace": "prior trace",
    "latent_share": "share of variance from z",
    "guide_kl": "KL(guide || prior)",
    "posterior_kl": "KL(posterior || guide)",
    "log_guide": "log guide at true latents",
    "log_evidence": "log evidence per point",
}
#: Measures at the time points of a table that were held out of training.
_HELD_OUT_TIME_LABELS = {
    "marginal/visits_left_out": "log density per point",
    "rmse_visits_left_out": "RMSE",
    "coverage_visits_left_out": "90% coverage",
}


class Estimate(NamedTuple):
    """A mean over independent batches, and its standard error (NaN for a single batch)."""

    value: float
    error: float

    @classmethod
    def from_samples(cls, samples: ArrayLike) -> Estimate:
        values = np.asarray(samples, dtype=float)
        with np.errstate(invalid="ignore"):
            error = values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
        return cls(float(values.mean()), float(error))

    def __str__(self) -> str:
        return f"{self.value:.3f} +- {self.error:.3f}"


@dataclass
class Report:
    """What `evaluate` measured. `report["joint/all"]` is an `Estimate`, and so is `report["rmse"]`.

    `batches` holds each measure's mean in every batch. Reports with the same seed scored the same tasks,
    so `difference` can pair them.
    """

    settings: dict[str, Any]
    batches: dict[str, list[float]]
    #: For each level, the fraction of held-out outputs inside the central interval of that mass.
    calibration: dict[float, float] = field(default_factory=dict)
    #: The prior's root mean square scale in each latent dimension.
    latent_scales: list[float] = field(default_factory=list)
    #: The task source's notes on how the network was fitted and scored.
    remarks: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Estimate:
        values = get_choice("measure", name, self.batches)
        if not name.startswith("rmse"):
            return Estimate.from_samples(values)
        # Average the squared errors. The delta method then gives the standard error of their root.
        mse, mse_error = Estimate.from_samples(np.square(values))
        rmse = math.sqrt(mse)
        return Estimate(rmse, mse_error / (2 * rmse) if mse else mse_error)

    def score(self, kind: str = "joint", points: str = "all") -> Estimate:
        """The log density per point of one `kind`, on one of `POINTS`."""
        return self[f"{kind}/{points}"]

    def difference(self, other: Report, name: str) -> Estimate:
        """The paired difference: this report's measure `name` minus that of `other`, batch by batch."""
        keys = ("data", "split", "seed", "num_batches", "batch_size")
        settings = [self.settings[key] for key in keys]
        other_settings = [other.settings[key] for key in keys]
        if settings != other_settings:
            raise ValueError(f"the reports' {keys} are {settings} and {other_settings}; expected the same tasks")
        values = get_choice("measure", name, self.batches)
        other_values = get_choice("measure", name, other.batches)
        return Estimate.from_samples(np.subtract(values, other_values))

    @property
    def active_dimensions(self) -> int:
        """The number of latent dimensions whose prior scale exceeds `min_latent_scale` by more than 0.01."""
        return sum(scale > self.settings["min_latent_scale"] + _ACTIVE_SCALE_MARGIN for scale in self.latent_scales)

    @property
    def notes(self) -> list[str]:
        """Caveats on the scores: the source's remarks, baselines that win, prior collapse and weight degeneracy."""
        notes = [*self.remarks, *self._diagnose_baselines()]
        if self.latent_scales:
            notes += self._diagnose_prior_collapse()
            notes += self._diagnose_weight_degeneracy()
        return notes

    def to_frame(self) -> pd.DataFrame:
        """A DataFrame with the `value` and standard `error` of each measure."""
        return pd.DataFrame([self[name] for name in self.batches], index=list(self.batches))

    def to_dict(self) -> dict[str, Any]:
        """The settings, estimates and notes, for JSON. Values that are not finite become None."""
        measures = {
            name: {key: value if math.isfinite(value) else None for key, value in self[name]._asdict().items()}
            for name in self.batches
        }
        latent = {"active_dimensions": self.active_dimensions} if self.latent_scales else {}
        return {"settings": self.settings, "measures": measures, **latent, "notes": self.notes}

    def __repr__(self) -> str:
        lines = [*self._format_settings(), "", *self._format_scores(), "", *self._format_measures()]
        for note in self.notes:
            lines += ["", textwrap.fill(note, _NOTE_WIDTH)]
        return "\n".join(lines)

    # Diagnostics

    @property
    def _ignores_latent(self) -> bool:
        return self["latent_share"].value < _MIN_LATENT_VARIANCE_FRACTION

    def _group_rmse_by_output(self) -> dict[str, dict[str, float]]:
        """The measures "rmse/OUTPUT/PREDICTOR" as `{output: {predictor: rmse}}`. The network is "model"."""
        grouped: dict[str, dict[str, float]] = {}
        for measure in self.batches:
            if measure.startswith("rmse/"):
                output, predictor = measure.removeprefix("rmse/").rsplit("/", 1)
                grouped.setdefault(output, {})[predictor] = self[measure].value
        return grouped

    def _diagnose_baselines(self) -> Iterator[str]:
        rmse_by_output = self._group_rmse_by_output()
        for output, rmse_by_predictor in rmse_by_output.items():
            model_rmse = rmse_by_predictor.pop("model")
            if not rmse_by_predictor:
                continue
            baseline, baseline_rmse = min(rmse_by_predictor.items(), key=lambda item: item[1])
            if baseline_rmse <= model_rmse:
                comparison = f"RMSE {model_rmse:.4g} against {baseline_rmse:.4g}"
                yield f"The model does not beat the baseline '{baseline}' on {output}: {comparison}."
        num_series = self.settings["num_batches"]
        if rmse_by_output and num_series < _MIN_RELIABLE_SERIES:
            yield f"These figures rest on {num_series} held-out series, so they are rough."

    def _diagnose_prior_collapse(self) -> Iterator[str]:
        if self.active_dimensions == 0 and self._ignores_latent:
            yield "The prior has collapsed: no latent dimension's scale is above min_latent_scale (Definition 3.1)."
        elif self.active_dimensions == 0:
            yield "The prior's scale is at min_latent_scale in every dimension: only that lower bound keeps z in use."
        if self._ignores_latent and self.settings["prior_draws"] > 1:
            fraction = self["latent_share"].value
            yield f"The latent is all but ignored: it gives {fraction:.1%} of the predictive variance."

    def _diagnose_weight_degeneracy(self) -> Iterator[str]:
        ess = self["ess"].value
        num_particles = self.settings["num_particles"]
        heavy_tailed_fraction = self["heavy_tailed"].value if "heavy_tailed" in self.batches else 0
        has_low_ess = ess < max(_MIN_ESS, num_particles / _MAX_PARTICLES_PER_ESS)
        is_degenerate = has_low_ess or heavy_tailed_fraction > _MAX_HEAVY_TAILED_FRACTION
        if self._ignores_latent or not is_degenerate:
            return
        evidence = f"the effective sample size is {ess:.1f} of {num_particles}"
        if heavy_tailed_fraction:
            threshold = f"{pareto_threshold(num_particles):.2f}, the limit for that many"
            evidence += f", and in {heavy_tailed_fraction:.0%} of tasks Pareto k is above {threshold}"
        remedy = "more annealing steps" if "annealing" in self.settings["proposal"] else "annealing"
        yield f"The joint scores may be only loose lower bounds: {evidence}. Try {remedy}."

    # The text form. Each method yields lines.

    def _format_settings(self) -> Iterator[str]:
        yield "{model} on {data}: {num_batches} {split} batches of {batch_size} tasks".format_map(self.settings)
        if self.settings["objective"]:
            yield f"trained by {self.settings['objective']}"
        details = [] if self.settings["min_scale"] is None else [f"min_scale {self.settings['min_scale']}"]
        is_sampled = "ess" in self.batches
        if is_sampled:
            details.append(f"{self.settings['num_particles']} particles, proposal: {self.settings['proposal']}")
        if "nodes" in self.settings:
            nodes = f"{self.settings['nodes']} nodes"
            details.append(nodes if is_sampled else f"quadrature on {nodes}")
        yield ", ".join(details)

    def _format_scores(self) -> Iterator[str]:
        yield _format_row("log density per point", POINTS)
        for kind, label in _SCORE_LABELS.items():
            names = [f"{kind}/{points}" for points in POINTS]
            cells = [str(self[name]) if name in self.batches else "" for name in names]
            if any(cells):
                yield _format_row(label, cells)

    def _format_measures(self) -> Iterator[str]:
        for name, label in _MEASURE_LABELS.items():
            if name in self.batches:
                yield self._format_measure(label, name)
        if self.latent_scales:
            yield _format_row("active latent dimensions", [f"{self.active_dimensions} of {len(self.latent_scales)}"])
        if "marginal/visits_left_out" in self.batches:
            yield ""
            yield "At visits left out of training"
            for name, label in _HELD_OUT_TIME_LABELS.items():
                yield self._format_measure(f"  {label}", name)
        for output, predictors in self._group_rmse_by_output().items():
            yield ""
            yield f"RMSE of {output}, held out"
            for predictor in predictors:
                yield self._format_measure(f"  {predictor}", f"rmse/{output}/{predictor}")

    def _format_measure(self, label: str, name: str) -> str:
        value, error = self[name]
        return _format_row(label, [f"{value:.4g} +- {error:.2g}"])


def _format_row(label: str, cells: Iterable[str]) -> str:
    row = label.ljust(_LABEL_WIDTH) + "".join(cell.rjust(_CELL_WIDTH) for cell in cells)
    return row.rstrip()
