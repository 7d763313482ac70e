"""One training run, and what is measured on it.

The field names of `Run`, `Scoring`, `Example` and `Source` are hashed into each stored result's key.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

import pyro_np as pnp
from pyro_np.evaluation import Report
from pyro_np.seeding import use_seed

from .examples import Example
from .records import Result, hardware
from .sources import Source

#: Measures whose value on each test batch is stored, so that runs can be paired.
_PAIRED_MEASURES = ("joint/all", "joint/held_out", "summed/all")
#: Fields of `Run` that do not affect the weights, or do so only through the resolved recipe.
_NON_TRAINING_FIELDS = ("label", "recipe", "changes", "network", "scores", "examples")
_KEY_LENGTH = 12
_SMOKE_WIDTH = 8

TaskLoader = Callable[[Source], pnp.data.TaskSource]


@dataclass(frozen=True)
class Scoring:
    """One call to `evaluate`, on `source` or else the training source. The proposal "own" is `net.guide`."""

    options: dict[str, Any] = field(default_factory=dict)
    source: Source | None = None
    proposal: Literal["prior", "guide", "own"] = "prior"

    def to_smoke_size(self) -> Scoring:
        options = self.options | {"num_batches": 2, "batch_size": 1, "num_particles": 2}
        if "annealing_steps" in options:
            options["annealing_steps"] = 2
        return replace(self, options=options)


@dataclass(frozen=True)
class Run:
    """A recipe with `changes` to its fields, and options for its network, objective and guide."""

    label: str
    source: Source
    model: str = "np"
    objective: str = "si"
    seed: int = 0
    recipe: str = "tuned"
    changes: dict[str, Any] = field(default_factory=dict)
    network: dict[str, Any] = field(default_factory=dict)
    objective_options: dict[str, Any] = field(default_factory=dict)
    guide: str | None = None
    guide_options: dict[str, Any] = field(default_factory=dict)
    m_steps: int = 1
    scores: dict[str, Scoring] = field(default_factory=dict)
    examples: dict[str, Example] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.source.name} {self.label} seed {self.seed}"

    @property
    def resolved_recipe(self) -> pnp.Recipe:
        """The named recipe, with `changes` and `network` applied."""
        recipe = pnp.recipe(self.recipe, self.model, self.source.name)
        return replace(recipe, network={**recipe.network, **self.network}, **self.changes)

    @property
    def training_settings(self) -> dict[str, Any]:
        """Everything that determines the weights. Runs that agree on it share a checkpoint, across studies too."""
        recipe = self.resolved_recipe
        settings = {name: value for name, value in asdict(self).items() if name not in _NON_TRAINING_FIELDS}
        return settings | {"recipe": vars(recipe) | {"network": dict(recipe.network)}}

    @property
    def settings(self) -> dict[str, Any]:
        return {name: asdict(self)[name] for name in ("label", "scores", "examples")} | self.training_settings

    @property
    def key(self) -> str:
        return _hash_settings(self.settings)

    def get_model_directory(self, work_directory: Path) -> Path:
        return work_directory / "models" / _hash_settings(self.training_settings)

    def to_smoke_size(self) -> Run:
        """Return this run with one step, a narrow network and minimal evaluation."""
        network = self.network | {"width": _SMOKE_WIDTH}
        if self.model == "attn-np":
            network |= {"attention_width": _SMOKE_WIDTH, "heads": 2}
        if self.model == "conv-np":
            network |= {"decoder_width": _SMOKE_WIDTH}
        return replace(
            self,
            changes={"steps": 1, "batch_size": 1, "validations": 1, "validation_tasks": 1},
            network=network,
            scores={name: scoring.to_smoke_size() for name, scoring in self.scores.items()},
            examples={name: replace(example, contexts=example.contexts[:1]) for name, example in self.examples.items()},
        )

    def execute(self, work_directory: Path, load_tasks: TaskLoader, device: str = "cpu") -> Result:
        """Train, or resume from the checkpoint under `work_directory`, then evaluate and record the examples."""
        tasks = load_tasks(self.source)
        recipe = self.resolved_recipe
        net = recipe.build_network(tasks, self.seed).to(device)
        with use_seed(self.seed + 1):
            guide = pnp.guides.GUIDES[self.guide](net, **self.guide_options) if self.guide else None
        result: Result = {"key": self.key, "settings": self.settings, "hardware": hardware(device)}
        try:
            pnp.fit(
                net,
                tasks,
                recipe.build_objective(self.objective, **self.objective_options),
                guide,
                seed=self.seed,
                recipe=recipe,
                m_steps=self.m_steps,
                out=self.get_model_directory(work_directory),
                resume=True,
                progress=False,
            )
        except FloatingPointError as error:  # The last finite weights are evaluated.
            result["diverged"] = str(error)

        def get_test_tasks(source: Source | None) -> pnp.data.TaskSource:
            return load_tasks(source) if source else tasks

        proposals = {"prior": None, "guide": guide, "own": net.guide}
        reports = {
            name: pnp.evaluate(net, get_test_tasks(scoring.source), proposals[scoring.proposal], **scoring.options)
            for name, scoring in self.scores.items()
        }
        if isinstance(tasks, pnp.data.ImageTasks):
            result["training_images"] = len(tasks.images["train"])
        result |= _summarize_training(net)
        result |= _summarize_reports(reports)
        result["examples"] = {
            name: example.record_predictions(net.cpu(), get_test_tasks(example.source))
            for name, example in self.examples.items()
        }
        return result


def replicate_with_seeds(runs: list[Run], num_seeds: int) -> list[Run]:
    """Return each run with `num_seeds` seeds. Only seed 0 records examples."""
    return [
        replace(run, seed=seed, examples=run.examples if seed == 0 else {}) for seed in range(num_seeds) for run in runs
    ]


def _summarize_training(net: pnp.NeuralProcess) -> Result:
    history = pnp.History.of(net)
    last_record: dict[str, float] = history[-1] if history else {}
    return {
        "network": net.config,
        "objective": net.provenance["objective"],
        "steps": net.provenance["steps"],
        "skipped_steps": last_record.get("skipped"),
        "seconds": last_record.get("seconds"),
        "threads": torch.get_num_threads(),
    }


def _summarize_reports(reports: dict[str, Report]) -> Result:
    scores = {}
    batches = {}
    for name, report in reports.items():
        measures = report.to_dict()["measures"]
        scores[name] = {measure: list(estimate.values()) for measure, estimate in measures.items()}
        batches[name] = {measure: report.batches[measure] for measure in _PAIRED_MEASURES if measure in report.batches}
    first_report = next(iter(reports.values()))
    return {"active_dimensions": first_report.active_dimensions, "scores": scores, "batches": batches}


def _hash_settings(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:_KEY_LENGTH]
