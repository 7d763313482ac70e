"""Each implementation of a case, as a function that runs one round and returns its duration."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import pyro
import torch
from torch import nn

import pyro_np as pnp

from .cases import CONV_CELLS_PER_UNIT, CONV_LATENT_DIM, CONV_LAYERS, CONV_WIDTH, LEARNING_RATE, Case, CyclicTasks
from .plain import PlainNP, make_round
lazy from . import peer

BASELINES = ("plain", "peer")


class Implementation(NamedTuple):
    net: nn.Module
    #: Runs one round, and returns its seconds.
    time_round: Callable[[], float]


def timed(function: Callable[[], object]) -> float:
    """Return the wall-clock seconds of `function()`, including any GPU work that it queues."""
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def get_builders(case: Case) -> dict[str, Callable[[], Implementation]]:
    """Return a builder for each implementation: pyro_np's first, then the baselines "plain" and "peer"."""
    builders: dict[str, Callable[[], Implementation]] = {}
    if case.is_training:
        builders["fit"] = partial(_build_fit, case)
        builders["svi"] = partial(_build_svi, case)
        if case.num_particles > 1:
            builders["fit, all particles"] = partial(_build_fit, case, grad_particles=None)
    else:
        builders[case.operation] = partial(_build_inference, case)
    if case.model in ("np", "cnp"):
        builders["plain"] = partial(_build_plain, case)
    if find_spec("neuralprocesses"):
        builders["peer"] = partial(_build_peer, case)
    return builders


def make_recipe(case: Case) -> pnp.Recipe:
    """Return the paper's recipe for one round of `case`. The paper has no convolutional network."""
    is_convolutional = case.model == "conv-np"
    data = "cifar10" if case.data == "cifar" else "gp-rbf"
    recipe = pnp.recipe("paper", "np" if is_convolutional else case.model, data)
    recipe = replace(recipe, steps=case.num_batches, batch_size=case.num_tasks, validation_tasks=1, validations=1)
    if not is_convolutional:
        return recipe
    options = dict(
        width=CONV_WIDTH,
        decoder_width=CONV_WIDTH,
        dilations=(1,) * CONV_LAYERS,
        decoder_dilations=(1,) * CONV_LAYERS,
        latent_dim=CONV_LATENT_DIM,
        spacing=1 / CONV_CELLS_PER_UNIT,
    )
    return replace(recipe, model=case.model, network=options)


def build_network(case: Case) -> pnp.NeuralProcess:
    return make_recipe(case).build_network(CyclicTasks(case)).to(case.device)


def _build_fit(case: Case, **options: Any) -> Implementation:
    net = build_network(case)
    recipe = make_recipe(case)
    source = CyclicTasks(case)
    objective = recipe.build_objective(case.operation, num_particles=case.num_particles, **options)
    return Implementation(net, lambda: pnp.fit(net, source, objective, recipe=recipe, progress=False)[-1]["seconds"])


def _build_svi(case: Case) -> Implementation:
    net = build_network(case)
    source = CyclicTasks(case)
    objective = make_recipe(case).build_objective(case.operation, num_particles=case.num_particles)
    guide = net.guide if case.operation == "elbo" else None
    svi = pyro.infer.SVI(net.model, guide, pyro.optim.Adam({"lr": LEARNING_RATE}), objective)

    def run_round() -> None:
        for _ in range(case.num_batches):
            svi.step(source.sample(case.num_tasks).including_context())

    return Implementation(net, partial(timed, run_round))


def _build_inference(case: Case) -> Implementation:
    net = build_network(case)
    source = CyclicTasks(case)

    def run_evaluate() -> None:
        pnp.evaluate(
            net, source, num_particles=case.num_particles, num_batches=case.num_batches, batch_size=case.num_tasks
        )

    def run_predict() -> None:
        for _ in range(case.num_batches):
            x_context, y_context, x_target, _y_target = source.sample_tensors()
            _ = net.predict(x_context, y_context, x_target, case.num_particles).stddev

    return Implementation(net, partial(timed, run_evaluate if case.operation == "evaluate" else run_predict))


def _build_plain(case: Case) -> Implementation:
    net = PlainNP(case).to(case.device)
    return Implementation(net, partial(timed, make_round(case, net, net)))


def _build_peer(case: Case) -> Implementation:
    net = peer.build_network(case).to(case.device)
    return Implementation(net, partial(timed, make_round(case, net, partial(peer.run_operation, case, net))))
