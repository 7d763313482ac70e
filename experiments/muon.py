"""Muon on every matrix, as in `fit`, against Adam on the input and output layers, as Muon's authors advise."""

from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor, nn

import pyro_np as pnp
from pyro_np.evaluation import Estimate
from pyro_np.training import optimizer

from .records import Parts, format_estimate, markdown

_STEPS = frozendict({"np": 1200, "tnp": 600})
_NUM_SEEDS = 3


def parts(data: Path | None = None) -> Parts:
    return {model: partial(_compare_variants, model) for model in _STEPS}


def _compare_variants(model: str) -> dict[str, list[float]]:
    return {
        "all": [_train_and_score(model, seed, hidden_only=False) for seed in range(_NUM_SEEDS)],
        "hidden": [_train_and_score(model, seed, hidden_only=True) for seed in range(_NUM_SEEDS)],
    }


def _train_and_score(model: str, seed: int, hidden_only: bool) -> float:
    tasks = pnp.data.GPTasks()
    net = pnp.recipe("tuned", model, tasks).build_network(tasks, seed)
    adam_weights = _find_input_and_output_weights(net, tasks.batch()) if hidden_only else set()
    uses_muon = optimizer.uses_muon
    with patch.object(optimizer, "uses_muon", lambda weight: uses_muon(weight) and weight not in adam_weights):
        pnp.fit(net, tasks, steps=_STEPS[model], seed=seed, batch_size=32, progress=False)
    return pnp.evaluate(net, tasks, split="validation", num_batches=16)["joint/held_out"].value


def _find_input_and_output_weights(net: pnp.NeuralProcess, batch: pnp.Batch) -> set[Tensor]:
    """Return the weights whose input is data, and those that output the latent's or the likelihood's parameters."""
    heads = [module for name, module in net.named_modules() if name.endswith("head")]
    weights = {head.last.weight for head in heads}

    def record_input_layer(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        if not inputs[0].requires_grad:
            weights.add(layer.weight)

    layers = [module for module in net.modules() if isinstance(module, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(record_input_layer) for layer in layers]
    net.model(batch)
    for hook in hooks:
        hook.remove()
    return weights


def table(results: dict[str, Any]) -> str:
    rows = []
    for model, steps in _STEPS.items():
        if model in results:
            all_scores = results[model]["all"]
            hidden_scores = results[model]["hidden"]
            difference = Estimate.from_samples(np.subtract(all_scores, hidden_scores))
            means = [f"{np.mean(scores):.3f}" for scores in (all_scores, hidden_scores)]
            rows.append([model, str(steps), *means, format_estimate(difference)])
    return markdown(["Network", "Steps", "Muon on all layers", "Muon on hidden layers only", "Difference"], rows)
