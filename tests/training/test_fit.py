"""`fit`: learning, reproducibility, early stopping and non-finite steps."""

import copy
import math
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch

import pyro_np as pnp
from tests.support import OBJECTIVES, SMALL_CONFIGS, fit_briefly, flatten_parameters, make_network, make_random_batch

TASKS = pnp.data.GPTasks()
SOURCES = {
    "gp": lambda: TASKS,
    "image": lambda: pnp.data.ImageTasks(torch.randint(256, (4, 6, 6, 3), dtype=torch.uint8)),
    "predator-prey": lambda: pnp.data.LotkaVolterraTasks(4),
    "other": lambda: LineTasks(),
}


class LineTasks(pnp.data.TaskSource):
    """A user-defined source of straight lines, far from unit scale. The standard deviation of y is 173."""

    def sample(self, num_tasks, generator, split="train"):
        x = torch.rand(num_tasks, 10, 1, generator=generator, dtype=torch.float64)
        y = 5000 + 300 * torch.randn(num_tasks, 1, 1, generator=generator) * x
        return pnp.Batch(1e9 + x[:, :5], y[:, :5], 1e9 + x[:, 5:], y[:, 5:])


@pytest.mark.parametrize("objective", ["elbo", "ml", "si"])
def test_unscaled_source_is_learned_in_its_own_units(objective):
    net = make_network(width=32, frequencies=0)
    history = fit_briefly(net, LineTasks(), objective, steps=200, batch_size=16)
    assert history["log_likelihood"][-1] > history["log_likelihood"][0]
    assert pnp.evaluate(net, LineTasks(), num_batches=2)["rmse"].value < 173 / 3


def test_second_fit_continues_with_new_tasks():
    seeds = []

    class SeedRecordingTasks(LineTasks):
        def sample(self, num_tasks, generator, split="train"):
            if split == "train" and num_tasks == 4:
                seeds.append(generator.initial_seed())
            return super().sample(num_tasks, generator, split)

    net = make_network()
    fit_briefly(net, SeedRecordingTasks())
    fit_briefly(net, SeedRecordingTasks())
    assert len(set(seeds)) == len(seeds) == net.provenance["steps"] == 12


@pytest.mark.parametrize(
    "corrupt_loss",
    [lambda loss: loss * math.nan, lambda loss: loss + (loss - loss.detach()).sqrt()],
    ids=["loss", "gradient"],
)
def test_non_finite_step_leaves_the_parameters_unchanged(corrupt_loss):
    class NonFiniteObjective(pnp.MLNP):
        def differentiable_loss(self, *arguments):
            return corrupt_loss(super().differentiable_loss(*arguments))

    net = make_network()
    initial_parameters = flatten_parameters(net)
    with pytest.raises(FloatingPointError, match="not finite"):
        fit_briefly(net, TASKS, NonFiniteObjective())
    with pytest.raises(FloatingPointError, match="not finite"):
        pyro.infer.SVI(net.model, None, pyro.optim.Adam({}), NonFiniteObjective()).step(make_random_batch())
    assert torch.equal(flatten_parameters(net), initial_parameters)


def test_early_stopping_restores_the_best_parameters():
    net = make_network()
    snapshots = []
    recipe = dict(steps=200, validations=200, keep_best=True, patience=3, adam_rate=0.5, schedule="constant")
    history = fit_briefly(net, TASKS, recipe=recipe, callback=lambda _: snapshots.append(flatten_parameters(net)))
    best_index = np.argmax(history["log_likelihood"])
    assert len(history) == best_index + 4
    assert torch.equal(flatten_parameters(net), snapshots[best_index])


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_seed_determines_the_trained_parameters(objective):
    initial_net = make_network()

    def train_copy(seed):
        net = copy.deepcopy(initial_net)
        fit_briefly(net, TASKS, OBJECTIVES[objective](), seed=seed)
        return flatten_parameters(net)

    parameters = train_copy(seed=1)
    assert torch.equal(train_copy(seed=1), parameters)
    assert not torch.equal(train_copy(seed=2), parameters)


@pytest.mark.parametrize("family", SOURCES)
@pytest.mark.parametrize("model", SMALL_CONFIGS)
@pytest.mark.parametrize("name", ["tuned", "paper", "tutorial"])
def test_recipe_trains_or_names_the_unsupported_model(name, model, family):
    tasks = SOURCES[family]()
    is_tuned_only = model in ("tnp", "linear-np")
    if (name != "tuned" and is_tuned_only) or (name == "paper" and model.startswith("conv")):
        with pytest.raises(ValueError, match=f"has no {model}"):
            pnp.recipe(name, model, tasks)
        return
    recipe = replace(pnp.recipe(name, model, tasks), steps=1, batch_size=2, validation_tasks=1)
    net = recipe.build_network(tasks)
    initial_parameters = flatten_parameters(net)
    history = pnp.fit(net, tasks, recipe=recipe, progress=False)
    assert math.isfinite(history[-1]["log_likelihood"])
    assert not torch.equal(flatten_parameters(net), initial_parameters)
