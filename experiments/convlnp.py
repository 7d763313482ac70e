"""The ConvLNP on the tutorial's RBF validation tasks: three evidence estimators, and three choices of layers."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyro_np as pnp
from pyro_np.evaluation import Estimate

from .records import Parts, markdown

_TASKS = pnp.data.GPTasks("tutorial-rbf")
_TUNED_STEPS = 1500
#: Options that change the tuned network, each with the step count that takes about the same time.
_ARCHITECTURES: frozendict[str, tuple[dict[str, Any], int]] = frozendict(
    {
        "tuned: dense and dilated": ({}, _TUNED_STEPS),
        "the tutorial's layers, at the tuned width": (
            dict(kernel=19, dilations=(1,) * 4, decoder_dilations=(1,) * 4, global_latent=True),
            1400,
        ),
        "separable, with a short decoder": (dict(kernel=19, dilations=(1,) * 4, decoder_dilations=(1,)), 2300),
    }
)


def parts(data: Path | None = None) -> Parts:
    architectures: Parts = {name: partial(_score_architecture, *settings) for name, settings in _ARCHITECTURES.items()}
    return {"ELBO": _compare_evidence_estimators, **architectures}


def _train_network(objective: str, steps: int, options: dict[str, Any]) -> tuple[pnp.NeuralProcess, float]:
    """Return the trained network and its training time in seconds."""
    recipe = replace(pnp.recipe("tuned", "conv-np", _TASKS), steps=steps, validations=1, validation_tasks=8)
    net = recipe.build_network(_TASKS, **options)
    history = pnp.fit(net, _TASKS, objective, recipe=recipe, progress=False)
    return net, history[-1]["seconds"]


def _compute_summed_score(net: pnp.NeuralProcess, **options: Any) -> Estimate:
    return pnp.evaluate(net, _TASKS, split="validation", summed=True, points="all", **options)["summed/all"]


def _score_architecture(options: dict[str, Any], steps: int) -> dict[str, Estimate]:
    net, seconds = _train_network("ml", steps, options)
    return {f"{steps:,} steps in {seconds:.0f} s": _compute_summed_score(net, num_batches=16, batch_size=16)}


def _compare_evidence_estimators() -> dict[str, Estimate]:
    """Estimate the evidence of one ELBO-trained network on the same tasks in three ways."""
    net, _ = _train_network("elbo", _TUNED_STEPS, {})
    compute_score = partial(_compute_summed_score, net, num_batches=4, batch_size=4)
    return {
        "from the prior, 32 particles": compute_score(),
        "from its own guide": compute_score(guide=net.guide),
        "annealed, 2 chains of 100 steps": compute_score(num_particles=2, annealing_steps=100),
    }


def table(results: dict[str, Any]) -> str:
    def format_table(header: list[str], names: Iterable[str]) -> str:
        rows = [
            [name, method, f"{value:.1f} ± {error:.1f}"]
            for name in names
            for method, (value, error) in results[name].items()
        ]
        return markdown([*header, "Summed score"], rows)

    estimators = format_table(["Trained by", "Evidence estimated"], ["ELBO"])
    return estimators + "\n\n" + format_table(["Layers", "Training"], _ARCHITECTURES)
