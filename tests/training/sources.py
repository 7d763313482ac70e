"""One small source for each default estimator of `LinearNP`."""

from dataclasses import replace

import torch

import pyro_np as pnp
from tests.support import SineTasks, make_panel


def make_table_tasks(series=12, **options):
    options = dict(outcome="real", origin="shared", season=None) | options
    return pnp.data.TableTasks(make_panel(series), "id", "day", "level", **options)


def make_image_tasks():
    """Noisy copies of three random 4 x 4 images."""
    generator = torch.Generator().manual_seed(0)
    prototypes = 200 * torch.rand(3, 4, 4, 1, generator=generator)
    images = prototypes[torch.randint(3, (200,), generator=generator)]
    return pnp.data.ImageTasks((images + 20 * torch.rand(images.shape, generator=generator)).to(torch.uint8))


SOURCES = {"curves": SineTasks, "table": make_table_tasks, "images": make_image_tasks}


def make_linear_network(source, **options):
    """A new `LinearNP` for `SOURCES[source]`, with the same initial weights at each call."""
    torch.manual_seed(0)
    return pnp.LinearNP(2 if source == "images" else 1, 1, **options)


def fit_quickly(net, source, *arguments, **options):
    """`fit` with the default estimator and its default steps, except that curves take four small ones."""
    tasks = SOURCES[source]()
    changes = dict(steps=4, batch_size=2) if source == "curves" else {}
    recipe = replace(pnp.recipe("tuned", net, tasks), validations=2, validation_tasks=2, **changes)
    return pnp.fit(net, tasks, *arguments, recipe=recipe, progress=False, **options)


def predict_moments(net):
    """The mean and standard deviation at two inputs that every source covers."""
    x = torch.tensor([[0.0], [1.0]]).expand(-1, net.x_dim)
    prediction = net.predict(x[:1], [0.5], x, extrapolate=True)
    return torch.stack([prediction.mean, prediction.stddev])
